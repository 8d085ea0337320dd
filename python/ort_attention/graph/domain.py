"""Our operators' domain, and the compiled library that describes them."""

from __future__ import annotations

import importlib
from types import ModuleType

from ort_attention.errors import InputError

DOMAIN = "ai.ort_attention"
OPSET = 1


def native() -> ModuleType:
    """What the compiled library says of this build."""
    try:
        return importlib.import_module("ort_attention._native")
    except ImportError as error:
        raise InputError(f"ort-attention's compiled part does not load ({error}); install it with pip") from error


def version() -> str:
    return str(native().version)
