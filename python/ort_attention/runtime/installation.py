"""Finds ONNX Runtime, and explains an installation that cannot work."""

from __future__ import annotations

import functools
import importlib
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType

from ort_attention.errors import InputError

OLDEST_RUNTIME = (1, 20)
CUDA_PROVIDER = "CUDAExecutionProvider"

_INSTALL = "'pip install onnxruntime', or 'pip install onnxruntime-gpu' for CUDA"


@functools.cache
def onnxruntime() -> ModuleType:
    """The `onnxruntime` module, once it is known to be usable."""
    try:
        module = importlib.import_module("onnxruntime")
        found = module.__version__
    except (ImportError, AttributeError) as error:
        raise InputError(overlap_problem() or import_problem(error)) from error
    if version_of(module) < OLDEST_RUNTIME:
        raise InputError(
            f"ONNX Runtime {found} is too old: ort-attention needs {'.'.join(map(str, OLDEST_RUNTIME))} or later; "
            f"run 'pip install --upgrade {' '.join(runtime_distributions()) or 'onnxruntime'}'"
        )
    if problem := overlap_problem():
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return module


def version_of(module: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", module.__version__)[:2]))


def has_operator(domain: str, operator: str) -> bool:
    """Whether the installed ONNX Runtime, if there is one, knows an operator."""
    try:
        # Not the list of kernels: that starts every provider, which can crash onnxruntime-gpu.
        schemas = onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    except InputError:
        return False
    return any((schema.domain, schema.name) == (domain, operator) for schema in schemas)


def import_problem(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
        return f"ONNX Runtime is not installed; run {_INSTALL}"
    return f"ONNX Runtime is installed but broken ({error}); uninstall it, then run {_INSTALL}"


def runtime_distributions() -> list[str]:
    """The distributions that claim the `onnxruntime` module, in the first folder on the path that has any."""
    folders: dict[str, set[str]] = {}
    # Reading the metadata of every distribution would cost each start a tenth of a second.
    for record in (each for folder in sys.path for each in Path(folder).glob("onnxruntime*.dist-info/RECORD")):
        if b"onnxruntime/__init__.py," in record.read_bytes():
            name = record.parent.name.partition("-")[0].replace("_", "-")
            folders.setdefault(str(record.parents[1]), set()).add(name)
    return sorted(next(iter(folders.values()), ()))


def overlap_problem() -> str | None:
    if len(names := runtime_distributions()) < 2:
        return None
    return (
        f"{' and '.join(names)} are installed over each other; "
        f"run 'pip uninstall {' '.join(names)}', then install just one of them"
    )
