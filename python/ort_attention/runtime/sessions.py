"""Hands models and arrays to ONNX Runtime."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.files import save_model
from ort_attention.files.save import is_large, serialize, write_data
from ort_attention.files.tensors import FileTensor, all_tensors
from ort_attention.runtime.installation import CUDA_PROVIDER, onnxruntime, overlap_problem, version_of
from ort_attention.runtime.library import get_library_path, register_operators
from ort_attention.runtime.values import empty_value as empty_value
from ort_attention.runtime.values import to_array as to_array
from ort_attention.runtime.values import to_value as to_value

DEVICES = ("cpu", "cuda")

_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_DATA_FOLDER_SINCE = (1, 22)
_FATAL_ONLY = 4
_IN_MEMORY_BYTES = 64 << 20  # a proto is copied several times on its way into a session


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


class Loadable(NamedTuple):
    source: bytes | str  # for `onnxruntime.InferenceSession`
    config: dict[str, str]  # entries that the session's options need
    files: object  # to keep as long as the session


class _TemporaryFolder:
    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="ort-attention-")
        weakref.finalize(self, self._remove, self.name)

    @staticmethod
    def _remove(name: str) -> None:
        shutil.rmtree(name, ignore_errors=True)
        if Path(name).exists():  # Windows keeps a file for as long as a session has it mapped
            atexit.register(shutil.rmtree, name, ignore_errors=True)


def loadable(model: ir.Model, *, configurable: bool = True) -> Loadable:
    """Weights are read from where they lie if the options can say where that is, and else from a temporary copy."""
    large = {id(tensor): tensor for tensor in all_tensors(model) if is_large(tensor)}
    on_disk = {key: tensor for key, tensor in large.items() if isinstance(tensor, FileTensor)}
    others = {key: tensor for key, tensor in large.items() if key not in on_disk}
    few_others = sum(tensor.nbytes for tensor in others.values()) < _IN_MEMORY_BYTES
    if few_others and not on_disk:
        return Loadable(serialize(model, lambda _: None).SerializeToString(), {}, None)
    folder = _TemporaryFolder()
    spill = Path(folder.name, "weights").resolve()
    files = {tensor.file for tensor in on_disk.values()} | (set() if few_others else {spill})
    # ONNX Runtime takes paths as UTF-8, and Python marks other bytes with unprintable characters.
    nameable = all(str(file).isprintable() for file in files) and len({file.anchor for file in files}) == 1
    if not (configurable and nameable and version_of(onnxruntime()) >= _DATA_FOLDER_SINCE):
        save_model(model, path := Path(folder.name, "model.onnx"))
        return Loadable(str(path), {}, folder)
    for tensor in on_disk.values():
        tensor.check_unchanged()
    if not few_others:
        with spill.open("wb") as file:
            on_disk |= write_data(others, file, spill)
    root = Path(os.path.commonpath([file.parent for file in files]))

    def place(tensor: ir.TensorProtocol) -> tuple[Path, int] | None:
        found = on_disk.get(id(tensor))
        return None if found is None else (found.file.relative_to(root), found.offset or 0)

    return Loadable(serialize(model, place).SerializeToString(), {_DATA_FOLDER_KEY: str(root)}, folder)


def configure(options: Any, config: Mapping[str, str]) -> Any:
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    return options


def quiet_options(threads: int = 0) -> Any:
    """Options for a session whose errors we report ourselves."""
    options = onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    return options


@functools.cache
def session_class() -> Any:
    """The base of the sessions that we make."""

    class Session(onnxruntime().InferenceSession):  # type: ignore[misc, name-defined]
        ort_attention_as_given = True  # `enable` leaves it alone

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._never_falls_back = not kwargs.get("enable_fallback", True)
            super().__init__(*args, **kwargs)

        def _create_inference_session(self, *args: Any, **kwargs: Any) -> None:
            if self._never_falls_back:
                self.disable_fallback()  # older releases ignore the argument
            super()._create_inference_session(*args, **kwargs)

    return Session


def create_session(model: ir.Model, options: Any, device: str = "cpu", *, cuda_graph: bool = False) -> Any:
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        check_cuda()
        providers.insert(0, (CUDA_PROVIDER, {"enable_cuda_graph": str(int(cuda_graph))}))
    source, config, keep = loadable(model)
    configure(register_operators(options), config)
    session = session_class()(source, options, providers=providers, enable_fallback=False)
    session.files = keep
    if device == "cuda":
        check_started_on_cuda(session)
    return session
