"""Turns arrays into OrtValues and back. It imports no `onnx`, so that the worker starts quickly."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from ort_attention.runtime.installation import onnxruntime

if TYPE_CHECKING:
    import onnx_ir as ir

# The types that numpy lacks, by their numbers in ONNX.
_NAMES = {16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}
_TYPES = {number: np.dtype(getattr(ml_dtypes, name)) for number, name in _NAMES.items()}
_NUMBERS = {dtype: number for number, dtype in _TYPES.items()}


def to_value(array: np.ndarray, device: str = "cpu") -> Any:
    """An OrtValue, which on the CPU shares the memory of a contiguous array."""
    array = np.require(array, requirements="C")
    if array.dtype not in _NUMBERS:
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, device, 0)
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _NUMBERS[array.dtype])


def empty_value(shape: Sequence[int], dtype: ir.DataType, device: str) -> Any:
    if device == "cpu":
        return to_value(np.zeros(shape, dtype.numpy()))
    element = dtype.value if dtype.value in _TYPES else dtype.numpy()
    return onnxruntime().OrtValue.ortvalue_from_shape_and_type(list(shape), element, device, 0)


def to_array(value: Any) -> np.ndarray:
    """The content of an OrtValue. Types that numpy lacks are read from host memory only."""
    if value.element_type() not in _TYPES:
        return np.asarray(value.numpy())
    array = np.empty(value.shape(), _TYPES[value.element_type()])
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
