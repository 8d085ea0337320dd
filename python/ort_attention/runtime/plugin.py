"""Sets the library up as a plugin execution provider, which is how it reaches AMD GPUs on current ONNX Runtime."""

from __future__ import annotations

import ctypes
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ort_attention.errors import InputError
from ort_attention.runtime.installation import CUDA_PROVIDER, onnxruntime, version_of

PROVIDER = "OrtAttentionExecutionProvider"
MIGRAPHX_PROVIDER = "MIGraphXExecutionProvider"
ROCM_PROVIDER = "ROCMExecutionProvider"

Providers = dict[str, dict[str, str]]  # in order of precedence, each with its options

_OLDEST_RUNTIME = (1, 24)
_CPU_PROVIDER = "CPUExecutionProvider"
_ADDED = "ort_attention.python.providers"
_RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"
_loading = threading.Lock()


def normalise(providers: Sequence[Any] | None, provider_options: Sequence[Mapping[Any, Any]] | None) -> Providers:
    """From either of the two forms that `onnxruntime.InferenceSession` takes."""
    pairs: list[Any] = [(entry, {}) if isinstance(entry, str) else entry for entry in providers or ()]
    if provider_options is not None and len(provider_options) == len(pairs):
        pairs = [(name, options) for (name, _), options in zip(pairs, provider_options, strict=True)]
    return {name: {str(key): str(value) for key, value in options.items()} for name, options in pairs}


def captures_cuda_graph(providers: Providers) -> bool:
    return providers.get(CUDA_PROVIDER, {}).get("enable_cuda_graph", "0").lower() in ("1", "true")


def amd_providers() -> list[str]:
    return [name for name in (ROCM_PROVIDER, MIGRAPHX_PROVIDER) if name in onnxruntime().get_available_providers()]


def is_needed(providers: Collection[str]) -> bool:
    """MIGraphX goes by an operator's name alone and would misread our nodes, so someone must claim them before it."""
    first = next((name for name in providers if name in (PROVIDER, MIGRAPHX_PROVIDER, ROCM_PROVIDER)), None)
    return PROVIDER in providers or first == MIGRAPHX_PROVIDER


def add_providers(session_options: Any, library: str, providers: Providers) -> None:
    """Adds ours to the options, and then the others. A session must then be created without `providers`."""
    others = {name: options for name, options in providers.items() if name not in (PROVIDER, _CPU_PROVIDER)}
    named = [options["device_id"] for options in providers.values() if "device_id" in options]
    if len(set(named)) > 1:
        raise InputError(f"all providers must have the same device_id, but they have {' and '.join(named)}")
    index = named[0] if named else "0"
    others = {name: {**options, "device_id": index} if index != "0" else options for name, options in others.items()}

    devices, description = load(library), repr((index, others))
    if session_options.has_providers():
        if config_entry(session_options, _ADDED) != description:
            raise InputError(f"these session options already have other providers, and {PROVIDER} must come first")
        return
    if index not in devices:
        raise InputError(f"device_id must name one of the {len(devices)} GPUs that were found, but is {index!r}")
    if missing := [name for name in others if name not in onnxruntime().get_available_providers()]:
        raise InputError(f"this ONNX Runtime has no {missing[0]}")
    session_options.add_provider_for_devices([devices[index]], {})
    for name, options in others.items():
        session_options.add_provider(name, options)
    session_options.add_session_config_entry(_ADDED, description)
    if MIGRAPHX_PROVIDER in others and config_entry(session_options, _RECORD_PLACEMENT) is None:
        session_options.add_session_config_entry(_RECORD_PLACEMENT, "1")


def warn_if_migraphx_is_idle(session: Any, session_options: Any) -> None:
    """ONNX Runtime says nothing when MIGraphX declines a graph."""
    if config_entry(session_options, _RECORD_PLACEMENT) != "1":
        return
    used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    if _CPU_PROVIDER in used and MIGRAPHX_PROVIDER not in used:
        message = "MIGraphX took no part of this model, so only the fused nodes run on the GPU"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def load(library: str) -> dict[str, Any]:
    """Registers the provider with ONNX Runtime, once, and returns its devices by their device_id."""
    runtime = onnxruntime()
    if version_of(runtime) < _OLDEST_RUNTIME:
        raise InputError(
            f"{PROVIDER} needs ONNX Runtime 1.24 or later, but this is {runtime.__version__}; "
            f"upgrade it, or, up to 1.22, put {ROCM_PROVIDER} first"
        )
    with _loading:
        if not _devices():
            if not hasattr(ctypes.CDLL(library), "CreateEpFactories"):
                raise InputError(f"{library} is no execution provider; build it with ORT_ATTENTION_ORT_HEADERS set")
            runtime.register_execution_provider_library(PROVIDER, library)
            if not _devices():
                runtime.unregister_execution_provider_library(PROVIDER)
                raise InputError(f"{PROVIDER} found no GPU; check the driver")
        return _devices()


def _devices() -> dict[str, Any]:
    return {d.ep_metadata["device_id"]: d for d in onnxruntime().get_ep_devices() if d.ep_name == PROVIDER}


def config_entry(session_options: Any, key: str) -> str | None:
    try:
        return str(session_options.get_session_config_entry(key))
    except RuntimeError:
        return None
