"""A drop-in for `onnxruntime.InferenceSession`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ort_attention.api import Job, run_job_or_raise
from ort_attention.errors import InputError
from ort_attention.files import ModelSource, as_model
from ort_attention.graph.stamp import VERSION_KEY
from ort_attention.passes.options import Options
from ort_attention.runtime import plugin, sessions
from ort_attention.runtime.installation import CUDA_PROVIDER, onnxruntime
from ort_attention.runtime.library import get_library_path, register_operators


class InferenceSession(sessions.session_class()):  # type: ignore[misc]
    """Registers the operators, fuses the model in memory unless it is fused already, and acts like ONNX Runtime's.

    `report` says what was fused, or is None if nothing had to be. If the CUDA provider is asked for and cannot run
    our nodes, that is an error, not a fall back to the CPU. If MIGraphX is asked for, our own provider goes before it.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        attention_only: bool = False,
        skip_padding: bool | None = None,
        verify: bool = True,
        **kwargs: Any,
    ) -> None:
        wants_cuda = _names_cuda(providers)
        if wants_cuda:
            sessions.check_cuda()
            kwargs["enable_fallback"] = False
        options = register_operators(sess_options or onnxruntime().SessionOptions())
        chosen = plugin.normalise(providers, provider_options)
        if plugin.ROCM_PROVIDER in chosen or plugin.MIGRAPHX_PROVIDER in chosen:
            get_library_path("hip")
        if plugin.is_needed(chosen):
            plugin.add_providers(options, get_library_path(), chosen)
            providers = provider_options = None
            kwargs["enable_fallback"] = False

        model = as_model(path_or_bytes)
        self.report = None
        if VERSION_KEY not in model.metadata_props:
            if skip_padding is None and plugin.captures_cuda_graph(chosen):
                skip_padding = False
            # The caller's options may replace any weight by its name, and do not tell which.
            kept = frozenset(name for graph in model.graphs() for name in graph.initializers if sess_options)
            wanted = Options(attention_only=attention_only, skip_padding=skip_padding, shared_weights=kept)
            fused = run_job_or_raise(model, Job(options=wanted, verify=verify))
            model, self.report = fused.model, fused.report
        if not sess_options and any(node.op_type == "VarlenAttention" for node in model.graph):
            options.enable_mem_pattern = False  # it plans by the inputs' shapes, which do not tell the count of tokens
        unchanged = self.report is None or not self.report.changed
        if unchanged and isinstance(path_or_bytes, str | os.PathLike) and Path(path_or_bytes).is_file():
            source: bytes | str = os.fspath(path_or_bytes)
        else:
            # The caller's options may serve other models too, so they must not learn this one's folder.
            source, config, self._files = sessions.loadable(model, configurable=not sess_options)
            sessions.configure(options, config)

        super().__init__(source, options, providers, provider_options, **kwargs)
        if wants_cuda:
            sessions.check_started_on_cuda(self)
        if plugin.MIGRAPHX_PROVIDER in chosen:
            plugin.warn_if_migraphx_is_idle(self, options)

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        if plugin.is_needed(plugin.normalise(providers, provider_options)):
            raise InputError(f"{plugin.PROVIDER} cannot be added to a session; create a new one with these providers")
        if wants_cuda := _names_cuda(providers):
            sessions.check_cuda()
        super().set_providers(providers, provider_options)
        if wants_cuda:
            sessions.check_started_on_cuda(self)


def _names_cuda(providers: Sequence[Any] | None) -> bool:
    return any((entry if isinstance(entry, str) else entry[0]) == CUDA_PROVIDER for entry in providers or ())
