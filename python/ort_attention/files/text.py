"""Reads text as editors and shells write it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ort_attention.errors import InputError


def decode(content: bytes, subject: str) -> str:
    """Windows tools add a byte order mark and carriage returns, or write UTF-16."""
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeError as error:
        raise InputError(f"{subject} is not UTF-8 text; save it as that") from error


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), f"'{path}'")
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"'{path}' is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"'{path}' holds no JSON object")
    return content
