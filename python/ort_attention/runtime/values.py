"""Turns arrays into OrtValues and back. The worker starts quickly, since `onnx` and `ml_dtypes` stay unloaded."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ort_attention.runtime.installation import onnxruntime

if TYPE_CHECKING:
    import onnx_ir as ir

# The types that numpy lacks, by their numbers in ONNX.
_NAMES = {16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}
_NUMBERS = {name: number for number, name in _NAMES.items()}


def to_value(array: np.ndarray, device: str = "cpu") -> Any:
    """An OrtValue, which on the CPU shares the memory of a contiguous array."""
    array = np.require(array, requirements="C")
    if array.dtype.name not in _NUMBERS:
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, device, 0)
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _NUMBERS[array.dtype.name])


def empty_value(shape: Sequence[int], dtype: ir.DataType, device: str) -> Any:
    if device == "cpu":
        return to_value(np.zeros(shape, dtype.numpy()))
    element = dtype.value if dtype.value in _NAMES else dtype.numpy()
    return onnxruntime().OrtValue.ortvalue_from_shape_and_type(list(shape), element, device, 0)


def to_array(value: Any) -> np.ndarray:
    """The content of an OrtValue. Types that numpy lacks are read from host memory only."""
    if value.element_type() not in _NAMES:
        return np.asarray(value.numpy())
    import ml_dtypes

    array = np.empty(value.shape(), getattr(ml_dtypes, _NAMES[value.element_type()]))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
