"""Finds the operator library and loads it into ONNX Runtime."""

from __future__ import annotations

import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import ort_attention
from ort_attention import installation
from ort_attention.errors import InputError

if TYPE_CHECKING:
    import onnxruntime

DOMAIN = "ai.ort_attention"
OPSET = 1

# The HIP build needs AMD's runtime to load, so it is a file of its own.
_FILES = {"cpu": "libort_attention.so", "cuda": "libort_attention.so", "hip": "libort_attention_hip.so"}
_REGISTERED = "ort_attention.python.registered"
_NO_CUDA = "this build of ort-attention has no CUDA kernels; reinstall it with nvcc on PATH and ORT_ATTENTION_CUDA=ON"


def native() -> ModuleType:
    """The compiled module that describes this build."""
    try:
        return importlib.import_module("ort_attention._native")
    except ImportError as error:
        raise InputError(f"ort-attention's compiled part does not load ({error}); install it with pip") from error


def version() -> str:
    return str(native().version)


def get_library_path(backend: str | None = None) -> str:
    """The operator library's path, for `register_custom_ops_library` in any language.

    Naming a `backend` ("cpu", "cuda" or "hip") also checks that it was built. ORT_ATTENTION_LIBRARY names another
    build to use instead.
    """
    if backend is not None and backend not in _FILES:
        raise InputError(f"backend must be one of {', '.join(_FILES)}, not {backend!r}")
    if override := os.environ.get("ORT_ATTENTION_LIBRARY"):
        if not Path(override).is_file():
            raise InputError(f"ORT_ATTENTION_LIBRARY names {override!r}, which is not a file")
        return str(Path(override).absolute())
    if backend == "cuda" and backend not in native().backends:
        raise InputError(_NO_CUDA)
    name = _FILES[backend or "cpu"]
    # An editable install keeps the sources and the compiled files in different folders of one package.
    for folder in ort_attention.__path__:
        if (path := Path(folder, name)).is_file():
            return str(path)
    raise InputError(f"{name} is not part of this installation of ort-attention; build and install it with pip")


def register(session_options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """Makes the operators available to sessions created with these options, and returns them. May be repeated."""
    # Options do not say which provider a session will ask for, so this is the last chance to speak up.
    if installation.CUDA_PROVIDER in installation.onnxruntime().get_available_providers():
        try:
            get_library_path("cuda")
        except InputError as error:
            warnings.warn(f"fused nodes will run on the CPU: {error}", RuntimeWarning, stacklevel=2)
    if not _is_registered(session_options):
        session_options.register_custom_ops_library(get_library_path())
        session_options.add_session_config_entry(_REGISTERED, "1")
    return session_options


def _is_registered(session_options: onnxruntime.SessionOptions) -> bool:
    try:
        return bool(session_options.get_session_config_entry(_REGISTERED))
    except RuntimeError:
        return False
