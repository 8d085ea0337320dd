"""Faster attention for any exported transformer, as an ONNX Runtime plugin."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ort_attention.errors import InputError, MismatchError
from ort_attention.runtime.library import get_library_path, register

if TYPE_CHECKING:
    from ort_attention.api import Fused, fuse, verify
    from ort_attention.generation import Generator
    from ort_attention.patching import disable, enable
    from ort_attention.session import InferenceSession
    from ort_attention.unfuse import unfuse_model

__all__ = [
    "Fused",
    "Generator",
    "InferenceSession",
    "InputError",
    "MismatchError",
    "disable",
    "enable",
    "fuse",
    "get_library_path",
    "register",
    "unfuse_model",
    "verify",
]

# A server that only loads a fused model should not pay for importing onnx and the fuser.
_LAZY = {
    "Fused": "api",
    "Generator": "generation",
    "InferenceSession": "session",
    "disable": "patching",
    "enable": "patching",
    "fuse": "api",
    "unfuse_model": "unfuse",
    "verify": "api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("ort_attention.graph.domain").version()
    if name not in _LAZY:
        raise AttributeError(f"module 'ort_attention' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ort_attention.{_LAZY[name]}"), name)
