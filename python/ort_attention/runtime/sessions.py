"""Hands models and arrays to ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.files import save_model
from ort_attention.files.save import ONE_FILE_BYTES, serialize
from ort_attention.files.tensors import LARGE_BYTES, FileTensor, all_tensors, weight_bytes
from ort_attention.runtime.installation import CUDA_PROVIDER, onnxruntime, overlap_problem, version_of
from ort_attention.runtime.library import get_library_path, register_operators

DEVICES = ("cpu", "cuda")

_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_DATA_FOLDER_SINCE = (1, 22)
_FATAL_ONLY = 4


def check_cuda() -> None:
    """Raises, saying why, unless both ONNX Runtime and our library were built for CUDA."""
    if CUDA_PROVIDER not in onnxruntime().get_available_providers():
        raise InputError(
            overlap_problem()
            or "this ONNX Runtime has no CUDA provider; run 'pip uninstall onnxruntime', 'pip install onnxruntime-gpu'"
        )
    get_library_path("cuda")


def check_started_on_cuda(session: Any) -> None:
    # ONNX Runtime only logs it when the provider fails to load, and carries on with the CPU.
    if CUDA_PROVIDER not in session.get_providers():
        raise InputError("ONNX Runtime's CUDA provider did not start; check the driver, CUDA and cuDNN")


def loadable(model: ir.Model, options: Any | None) -> tuple[bytes | str, object]:
    """What to give `onnxruntime.InferenceSession` for a model in memory, and an object to keep as long as the session.

    Weights are read from where they lie if `options` can be told where that is, and from a temporary copy otherwise.
    """
    on_disk = {id(t): t for t in all_tensors(model) if isinstance(t, FileTensor) and t.nbytes >= LARGE_BYTES}
    folders = {tensor.file.parent for tensor in on_disk.values()}
    fits = weight_bytes(model) - sum(tensor.nbytes for tensor in on_disk.values()) < ONE_FILE_BYTES
    if fits and not folders:
        return serialize(model, lambda _: None).SerializeToString(), None
    # ONNX Runtime takes paths as UTF-8, and Python marks other bytes with unprintable characters.
    nameable = all(str(tensor.file).isprintable() for tensor in on_disk.values())
    if fits and nameable and options is not None and version_of(onnxruntime()) >= _DATA_FOLDER_SINCE:
        root = Path(os.path.commonpath(list(folders)))

        def place(tensor: ir.TensorProtocol) -> tuple[Path, int] | None:
            found = on_disk.get(id(tensor))
            return None if found is None else (found.file.relative_to(root), found.offset or 0)

        options.add_session_config_entry(_DATA_FOLDER_KEY, str(root))
        return serialize(model, place).SerializeToString(), None
    folder = tempfile.TemporaryDirectory(prefix="ort-attention-")
    save_model(model, path := Path(folder.name, "model.onnx"))
    return str(path), folder


def quiet_options(threads: int = 0) -> Any:
    """Options for a session whose errors we report ourselves."""
    options = onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    return options


def create_session(model: ir.Model, options: Any, device: str = "cpu", *, cuda_graph: bool = False) -> Any:
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        check_cuda()
        providers.insert(0, (CUDA_PROVIDER, {"enable_cuda_graph": str(int(cuda_graph))}))
    source, keep = loadable(model, register_operators(options))
    session = onnxruntime().InferenceSession(source, options, providers=providers, enable_fallback=False)
    session.files = keep
    if device == "cuda":
        check_started_on_cuda(session)
    return session


def _is_numpy_type(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def to_value(array: np.ndarray, device: str = "cpu") -> Any:
    """An OrtValue, which on the CPU shares the memory of a contiguous array."""
    array = np.require(array, requirements="C")
    if _is_numpy_type(array.dtype):
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, device, 0)
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ir.DataType.from_numpy(array.dtype).value)


def empty_value(shape: Sequence[int], dtype: ir.DataType, device: str) -> Any:
    if device == "cpu":
        return to_value(np.zeros(shape, dtype.numpy()))
    element = dtype.numpy() if _is_numpy_type(dtype.numpy()) else dtype.value
    return onnxruntime().OrtValue.ortvalue_from_shape_and_type(list(shape), element, device, 0)


def to_array(value: Any) -> np.ndarray:
    """The content of an OrtValue. Types that numpy lacks are read from host memory only."""
    dtype = ir.DataType(value.element_type()).numpy()
    if _is_numpy_type(dtype):
        return np.asarray(value.numpy())
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
