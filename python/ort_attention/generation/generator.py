"""One sequence through a decoder, with its cache kept on the device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import check_decoder
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError, describe_error
from ort_attention.files import ModelSource, as_model
from ort_attention.generation.prepare import drop_padding, expose_logits, fix_sizes
from ort_attention.generation.tables import tabulate_rotary
from ort_attention.graph.reading import drop_unused_inputs
from ort_attention.graph.stamp import is_safe_in_place
from ort_attention.passes.pipeline import rewrite_model
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind
from ort_attention.runtime.installation import onnxruntime
from ort_attention.verification import verify_models

# "growing": each call returns a longer copy. "in place": past and present are one buffer. "static": in place, and
# each decode step has the same shapes and addresses, so that CUDA can replay it as a graph.
Cache = Literal["growing", "in place", "static"]

_NOT_CAPTURED, _CAPTURED = "-1", "1"
_ALIGNMENT = 256


class Generator:
    """Runs the model as it is, fused or not, with the fastest kind of cache that it allows unless `cache` names one."""

    def __init__(
        self,
        model: ModelSource,
        *,
        capacity: int,
        device: str = "cpu",
        threads: int = 0,
        cache: Cache | None = None,
        every_token: bool = False,
    ) -> None:
        self.notes: list[str] = []
        decoder, self.cache = (as_model(model), cache) if cache else _choose_cache(as_model(model), device, self.notes)
        self.capacity = capacity
        self.device = device
        self._every_token = every_token
        self._always_wide = Signature(decoder).find(Role.USED_LENGTH) is not None
        self._signature, self._logits = self._prepare(decoder)
        self.replays = self.cache == "static" and device == "cuda"
        self._session = self._create_session(decoder, threads)
        self._tokens: list[int] = []
        self._pasts = self._allocate()
        self._vocabulary = 0
        self._fixed: _FixedStep | None = None

    def prefill(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """Starts a new sequence. Returns the logits after its last token, or with `every_token` after each."""
        self._tokens = []
        if self.cache == "growing":
            self._pasts = self._allocate()
        return self.extend(tokens)

    def step(self, token: int) -> np.ndarray:
        return self.extend([token])

    def extend(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        new = np.ravel(tokens).tolist()
        if not 0 < len(new) <= self.capacity - len(self._tokens):
            raise InputError(f"cannot add {len(new)} tokens to {len(self._tokens)} in a cache of {self.capacity}")
        if not self._signature.pasts:
            logits = self._run(self._feeds(self._tokens + new, 0))[-len(new) :]
        elif self.cache == "static" and len(new) == 1 and self._tokens:
            logits = self._run_fixed(self._feeds(new, len(self._tokens), wide=True))
        else:
            logits = self._run(self._feeds(new, len(self._tokens)))
        self._tokens += new
        return logits if self._every_token else logits[-1]

    def cache_arrays(self) -> dict[str, np.ndarray]:
        """The rows of each past that are in use."""
        return {
            past.name: sessions.to_array(self._pasts[past.name]).take(
                range(len(self._tokens)), past.axes.index(Axis.PAST)
            )
            for past in self._signature.pasts
        }

    def _prepare(self, decoder: ir.Model) -> tuple[Signature, str]:
        """Returns the inputs that are left to feed, and the name of the logits."""
        check_decoder(signature := Signature(decoder))
        logits = expose_logits(decoder, last_only=not self._every_token)
        drop_padding(decoder, signature)
        if self._always_wide:
            tabulate_rotary(decoder, self.capacity)
            fix_sizes(decoder, signature, {Axis.BATCH: 1, Axis.PAST: self.capacity, Axis.TOTAL: self.capacity})
        drop_unused_inputs(decoder)
        signature.inputs = [entry for entry in signature.inputs if entry.value.is_graph_input()]
        return signature, logits.name or ""

    def _create_session(self, decoder: ir.Model, threads: int) -> Any:
        if self.replays:
            try:
                return sessions.create_session(decoder, sessions.quiet_options(threads), self.device, cuda_graph=True)
            except InputError:
                raise
            except Exception as error:  # some other node of the model has no CUDA kernel
                self.replays = False
                self.notes.append(f"decode steps are not replayed as a CUDA graph: {describe_error(error)}")
        return sessions.create_session(decoder, sessions.quiet_options(threads), self.device)

    def _allocate(self) -> dict[str, Any]:
        rows, device = (0, "cpu") if self.cache == "growing" else (self.capacity, self.device)
        sizes = {Axis.BATCH: 1, Axis.PAST: rows}
        return {
            past.name: sessions.empty_value(past.shape(sizes), past.dtype, device) for past in self._signature.pasts
        }

    def _feeds(self, tokens: list[int], past: int, *, wide: bool = False) -> dict[str, np.ndarray]:
        total = past + len(tokens)
        width = self.capacity if wide or self._always_wide else total
        values = {
            Role.TOKENS: np.array(tokens),
            Role.POSITIONS: np.arange(past, total),
            Role.MASK: np.arange(width) < total if self._signature.find(Role.MASK) else np.empty(0),
            Role.USE_CACHE: np.array(past > 0),
            Role.USED_LENGTH: np.array(total),
        }
        sizes = {Axis.BATCH: 1, Axis.NEW: len(tokens), Axis.TOTAL: width}
        feeds = {}
        for entry in self._signature.inputs:
            if entry.role != Role.PAST:
                shape = entry.shape(sizes)
                if entry.role == Role.TOKENS and shape[-1] != len(tokens):
                    raise InputError(f"'{entry.name}' takes exactly {shape[-1]} tokens; export with dynamic lengths")
                feeds[entry.name] = np.broadcast_to(values[entry.role], shape).astype(entry.dtype.numpy(), order="C")
        return feeds

    def _bind(self, feeds: dict[str, np.ndarray], logits: Any = None) -> Any:
        presents = {past.present or "": self._pasts[past.name] for past in self._signature.pasts}
        buffers = ({} if self.cache == "growing" else presents) | ({} if logits is None else {self._logits: logits})
        return bind(self._session, self._pasts | feeds, [self._logits, *presents], buffers, self.device)

    def _run_options(self, graph: str) -> Any:
        options = onnxruntime().RunOptions()
        if self.replays:
            options.add_run_config_entry("gpu_graph_id", graph)
        return options

    def _call(self, binding: Any, options: Any) -> None:
        try:
            self._session.run_with_iobinding(binding, options)
        except RuntimeError as error:
            raise InputError(
                f"the model fails after {len(self._tokens)} tokens, perhaps because the text is too long for it "
                f"or the tokenizer is not its own: {describe_error(error)}"
            ) from error

    def _run(self, feeds: dict[str, np.ndarray]) -> np.ndarray:
        binding = self._bind(feeds)
        binding.synchronize_inputs()
        self._call(binding, self._run_options(_NOT_CAPTURED))
        logits, *presents = binding.get_outputs()
        if self.cache == "growing":
            self._pasts = dict(zip(self._pasts, presents, strict=True))
        result = np.array(logits.numpy()[0])
        self._vocabulary = result.shape[-1]
        return result

    def _run_fixed(self, feeds: dict[str, np.ndarray]) -> np.ndarray:
        if self._fixed is None:
            logits = sessions.empty_value([1, 1, self._vocabulary], ir.DataType.FLOAT, self.device)
            binding = self._bind({}, logits)
            inputs = _InputBuffer(feeds, binding, self.device)
            self._fixed = _FixedStep(inputs, logits, binding, self._run_options(_CAPTURED))
        self._fixed.inputs.upload(feeds)
        self._call(self._fixed.binding, self._fixed.options)
        result = self._fixed.logits.numpy()[0]
        return result.copy() if self.device == "cpu" else result  # on the CPU it is a view of the buffer


class _InputBuffer:
    """All inputs of a step, end to end in one device buffer, since each copy to a GPU costs several kernels' time."""

    def __init__(self, feeds: dict[str, np.ndarray], binding: Any, device: str) -> None:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in feeds.values()]
        self._host = np.zeros(sum(sizes), np.uint8)
        self._device = sessions.to_value(self._host.copy(), device)
        self._views = {}
        for (name, array), offset in zip(feeds.items(), itertools.accumulate(sizes, initial=0), strict=False):
            self._views[name] = np.ndarray(array.shape, array.dtype, self._host, offset)
            binding.bind_input(name, device, 0, array.dtype, list(array.shape), self._device.data_ptr() + offset)

    def upload(self, feeds: dict[str, np.ndarray]) -> None:
        for name, array in feeds.items():
            self._views[name][...] = array
        self._device.update_inplace(self._host)


class _FixedStep(NamedTuple):
    """The buffers of a decode step. A captured graph holds their addresses, so they are refilled, never replaced."""

    inputs: _InputBuffer
    logits: Any
    binding: Any
    options: Any


def _choose_cache(model: ir.Model, device: str, notes: list[str]) -> tuple[ir.Model, Cache]:
    """On a GPU, the model that is returned has a static cache, if it can have one and still gives the same answers."""
    signature = Signature(model)
    if signature.find(Role.USED_LENGTH):
        return model, "static"
    if not is_safe_in_place(model) or not signature.find(Role.MASK):
        return model, "growing"
    static = model.clone()
    if device == "cuda" and rewrite_model(static, static_cache=True, attention_only=True).static_cache:
        verification = verify_models(model, static, is_rewrite=True, whole=False)
        if verification.status == "equal":
            return static, "static"
        why = verification.first_failure.describe() if verification.failures else "; ".join(verification.notes)
        notes.append(f"decode steps are not replayed as a CUDA graph, since a static cache is not verified: {why}")
    return model, "in place"
