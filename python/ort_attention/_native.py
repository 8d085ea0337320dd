"""Finds the compiled library and reads what it says of itself. Through ctypes, one wheel serves every Python."""

from __future__ import annotations

import ctypes
import json
import math
import sys
from pathlib import Path
from typing import Any

_FILE = "libort_attention" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_ERROR_BYTES = 256


def installed(name: str) -> Path | None:
    # An editable install keeps the sources and the compiled files in different folders of one package.
    folders = sys.modules[__name__.partition(".")[0]].__path__
    return next((path for folder in folders if (path := Path(folder, name)).is_file()), None)


def _load(file: Path) -> tuple[Path, ctypes.CDLL, dict[str, Any]]:
    try:
        library = ctypes.CDLL(str(file))
        library.OrtAttentionDescribe.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise ImportError(str(error)) from error
    return file, library, json.loads(library.OrtAttentionDescribe())


def _choose() -> tuple[Path, ctypes.CDLL, dict[str, Any]]:
    """The CUDA wheel's library has the CPU's kernels too. It replaces the package's own if their versions agree."""
    if (file := installed(_FILE)) is None:
        raise ImportError(f"{_FILE} is missing")
    _, _, facts = own = _load(file)
    if not facts["cuda_architectures"] and (file := installed(f"cuda-{facts['version']}/{_FILE}")):
        return _load(file)
    return own


path, _library, _facts = _choose()
version: str = _facts["version"]
cuda_architectures: str = _facts["cuda_architectures"]
backends = ["cpu", "cuda"] if cuda_architectures else ["cpu"]


def operators() -> dict[str, dict[str, list[str]]]:
    """The names of each operator's `inputs`, `outputs` and `attributes`."""
    parts = ("inputs", "outputs", "attributes")
    return {each["name"]: {part: list(each[part]) for part in parts} for each in _facts["operators"]}


def cpu_isas() -> list[str]:
    """The instruction sets that can run here, best first."""
    return list(_facts["cpu_isas"])


def take_gpu_kernel() -> str | None:
    """The attention kernel that a node on a GPU has begun to use since the last call of this, if any."""
    _library.OrtAttentionTakeGpuKernel.restype = ctypes.c_char_p
    return (_library.OrtAttentionTakeGpuKernel() or b"").decode() or None


def measure_fma(isa: str, threads: int) -> float:
    """GFLOP/s of independent fused multiply-adds."""
    return _measure(_library.OrtAttentionMeasureFma, isa.encode(), threads)


def measure_read(bytes: int, threads: int) -> float:
    """GB/s of reading a buffer."""
    return _measure(_library.OrtAttentionMeasureRead, ctypes.c_size_t(bytes), threads)


def measure_copy(bytes: int, threads: int) -> float:
    """GB/s of copying a buffer."""
    return _measure(_library.OrtAttentionMeasureCopy, ctypes.c_size_t(bytes), threads)


def _measure(function: Any, subject: bytes | ctypes.c_size_t, threads: int) -> float:
    function.restype = ctypes.c_double
    if math.isnan(rate := function(subject, threads, error := ctypes.create_string_buffer(_ERROR_BYTES))):
        raise RuntimeError(error.value.decode())
    return float(rate)
