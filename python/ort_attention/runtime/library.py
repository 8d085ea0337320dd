"""Finds the operator library and loads it into ONNX Runtime."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ort_attention.errors import InputError
from ort_attention.graph.domain import native
from ort_attention.runtime import installation, plugin

if TYPE_CHECKING:
    import onnxruntime

_BACKENDS = ("cpu", "cuda", "hip")
_HIP_FILE = "libort_attention_hip.so"  # it needs AMD's runtime to load, so it is a file of its own
_REGISTERED = "ort_attention.python.registered"
_NO_CUDA = (
    "this build of ort-attention has no CUDA kernels; on Linux, install the CUDA wheel of the same version, "
    "or reinstall it from source with nvcc on PATH and ORT_ATTENTION_CUDA=ON"
)
_NO_HIP = "this build of ort-attention has no HIP kernels; reinstall it with hipcc on PATH and ORT_ATTENTION_HIP=ON"


def get_library_path(backend: str | None = None) -> str:
    """The operator library's path, for `register_custom_ops_library` in any language.

    Naming a `backend` ("cpu", "cuda" or "hip") also checks that it was built. By default it is the file with this
    installation's GPU kernels; each has the CPU's too. ORT_ATTENTION_LIBRARY names another build to use instead.
    """
    if backend is not None and backend not in _BACKENDS:
        raise InputError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    if override := os.environ.get("ORT_ATTENTION_LIBRARY"):
        if not Path(override).is_file():
            raise InputError(f"ORT_ATTENTION_LIBRARY names {override!r}, which is not a file")
        return str(Path(override).absolute())
    if backend == "cuda" and backend not in native().backends:
        raise InputError(_NO_CUDA)
    if backend == "hip" or (backend is None and "cuda" not in native().backends):
        if path := native().installed(_HIP_FILE):
            return str(path)
        if backend:
            raise InputError(_NO_HIP)
    return str(native().path)


def register(
    session_options: onnxruntime.SessionOptions,
    *,
    tf32: bool | None = None,
    fast_math: bool = False,
    isa: str | None = None,
) -> onnxruntime.SessionOptions:
    """Makes the operators available to sessions created with these options, and returns them. May be repeated.

    `tf32` allows or forbids TF32 in float32 attention on a GPU; by default the provider's `use_tf32` decides.
    `fast_math` allows products of lower precision on the CPU, and `isa` names the CPU's instruction set to use.

    Where ONNX Runtime has MIGraphX, options without providers also get ours and then MIGraphX. Create the session
    without `providers`, which would replace them.
    """
    settings = {"tf32": None if tf32 is None else str(int(tf32)), "fast_math": "1" if fast_math else None, "isa": isa}
    for name, value in settings.items():
        if value is not None and plugin.config_entry(session_options, key := f"ort_attention.{name}") != value:
            # The library reads its settings as it is registered.
            if plugin.config_entry(session_options, _REGISTERED):
                raise InputError(f"these options are registered already, with another {name}; use new SessionOptions")
            if name == "isa" and isa not in (known := native().cpu_isas()):
                raise InputError(f"isa must be one that this CPU has ({', '.join(known)}), not {isa!r}")
            session_options.add_session_config_entry(key, value)
    register_operators(session_options)
    if plugin.is_needed(plugin.amd_providers()):
        try:
            path = get_library_path("hip")
            plugin.load(path)
            if not session_options.has_providers():
                plugin.add_providers(session_options, path, {plugin.MIGRAPHX_PROVIDER: {}})
        except InputError as error:
            warnings.warn(f"do not give a fused model to MIGraphX, which misreads it: {error}", RuntimeWarning, 2)
    return session_options


def register_operators(session_options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """`register` for a caller that chooses the providers itself."""
    # Options do not say which provider a session will ask for, so this is the last chance to speak up.
    if installation.CUDA_PROVIDER in installation.onnxruntime().get_available_providers():
        try:
            get_library_path("cuda")
        except InputError as error:
            warnings.warn(f"fused nodes will run on the CPU: {error}", RuntimeWarning, stacklevel=3)
    if not plugin.config_entry(session_options, _REGISTERED):
        session_options.register_custom_ops_library(get_library_path())
        session_options.add_session_config_entry(_REGISTERED, "1")
    return session_options
