"""Sequences through a decoder-only model, with its cache and its states kept on the device."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import check_decoder, counts_the_mask, depends_on_the_call
from ort_attention.analysis.signature import Axis, Input, Role, Signature
from ort_attention.errors import InputError, describe_error
from ort_attention.generation.prepare import drop_padding, expose_logits, fix_sizes
from ort_attention.generation.replay import FixedStep, InputBuffer
from ort_attention.generation.tables import tabulate_rotary
from ort_attention.graph.operators import our_nodes
from ort_attention.graph.reading import all_nodes, drop_unused_inputs
from ort_attention.graph.stamp import VERSION_KEY, is_safe_in_place
from ort_attention.passes.pipeline import rewrite_model
from ort_attention.passes.pooling import shorten_tails
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind
from ort_attention.runtime.installation import onnxruntime
from ort_attention.verification import verify_models

# "growing": each call returns a longer copy. "in place": past and present are one buffer. "static": in place, and
# each decode step has the same shapes and addresses, so that CUDA can replay it as a graph.
Cache = Literal["growing", "in place", "static"]

_NOT_CAPTURED = -1
_FED = (Role.TOKENS, Role.POSITIONS, Role.MASK, Role.USE_CACHE, Role.USED_LENGTH)


@dataclass
class Rows:
    """Sequences that run in one call, padded on the left."""

    tokens: np.ndarray  # [rows, capacity]
    padding: np.ndarray  # [rows, 1]: the columns before each one's first token
    carried: dict[str, Any]  # the pasts and the states
    given: dict[str, Any] = field(default_factory=dict)  # inputs that are the same in every step
    length: int = 0
    binding: Any = None  # of the last call, if the next one has the same buffers
    fixed: FixedStep | None = None

    def feed(self, entry: Input, start: int, end: int, width: int) -> np.ndarray:
        """For a call on these columns. It broadcasts to the input's shape."""
        match entry.role:
            case Role.TOKENS:
                value = self.tokens[:, start:end]
            case Role.POSITIONS:
                value = np.maximum(np.arange(start, end) - self.padding, 0)
            case Role.MASK:
                value = ((columns := np.arange(width)) >= self.padding) & (columns < end)
            case _:
                value = np.array(start > 0 if entry.role == Role.USE_CACHE else end)
        return value.ravel() if len(entry.dims) == 1 else value


class Decoder:
    def __init__(
        self,
        model: ir.Model,
        *,
        capacity: int,
        device: str,
        threads: int,
        cache: Cache | None,
        every_token: bool = False,
        batched: bool = False,
        chunk: int = 1,
    ) -> None:
        self.notes: list[str] = []
        model, self.cache = (model, cache) if cache else _choose_cache(model, device, self.notes, batched)
        self.capacity, self.device, self._every_token = capacity, device, every_token
        self._check(signature := Signature(model))
        if self.cache != "growing" and (state := _state_off_device(signature, device)):
            raise InputError(f"'{state}' is bfloat16, so on a GPU the cache must be growing, but it is {self.cache}")
        self._always_wide = signature.find(Role.USED_LENGTH) is not None
        if cache:
            _check_cache(model, cache)
        is_steady = not depends_on_the_call(model)
        self._chunk = chunk if is_steady and signature.pasts else capacity
        self._pads = batched and is_steady and self.cache != "static" and _takes_left_padding(model, signature)
        self.replays = self.cache == "static" and device == "cuda"
        self._signature, self._logits = signature, self._prepare(model, signature)
        self._session = self._create_session(model, threads)
        self._groups: list[Rows] = []
        self._vocabulary, self._graphs = 0, itertools.count(1)

    def prefill(self, prompts: list[list[int]], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """For each prompt, its logits: [1, vocabulary], or with `every_token` a row for each token."""
        if inputs:
            raise InputError(f"the model has no encoder that could take '{next(iter(inputs))}'")
        batches = [prompts] if self._pads else [[prompt] for prompt in prompts]
        earlier, self._groups = next(iter(self._groups), None), []
        logits = []
        for batch in batches:
            width = max(map(len, batch))
            padding = np.array([[width - len(prompt)] for prompt in batch])
            self._groups.append(rows := self._begin(padding, None if self._groups else earlier))
            found = self._extend(rows, np.array([[0] * (width - len(prompt)) + prompt for prompt in batch]))
            logits += [each[-len(prompt) :] for each, prompt in zip(found, batch, strict=True)]
        return logits

    def extend(self, tokens: np.ndarray) -> list[np.ndarray]:
        """`tokens` has a row for each sequence."""
        parts = tokens.reshape(len(self._groups), len(tokens) // len(self._groups), tokens.shape[1])
        return [each for rows, new in zip(self._groups, parts, strict=True) for each in self._extend(rows, new)]

    def cache_arrays(self) -> dict[str, np.ndarray]:
        rows = self._groups[0]
        return {
            past.name: sessions.to_array(rows.carried[past.name]).take(range(rows.length), past.axes.index(Axis.PAST))
            for past in self._signature.pasts
        }

    def _check(self, signature: Signature) -> None:
        check_decoder(signature)

    def _static_sizes(self) -> dict[Axis, int]:
        return {Axis.BATCH: 1, Axis.PAST: self.capacity, Axis.TOTAL: self.capacity}

    def _note(self, rows: Rows, new: np.ndarray) -> tuple[int, int]:
        """Returns the columns that the new tokens begin and end at."""
        start, end = rows.length, rows.length + new.shape[1]
        if not start < end <= self.capacity:
            raise InputError(f"cannot add {end - start} tokens to {start} in a cache of {self.capacity}")
        rows.tokens[:, start:end] = new
        return start, end

    def _extend(self, rows: Rows, new: np.ndarray) -> np.ndarray:
        start, end = self._note(rows, new)
        if not self._signature.carried:
            pieces = [self._run(rows, self._feeds(rows, 0, end))[:, start - end :]]
        elif self.cache == "static" and 0 < start == end - 1 and rows is self._groups[0]:
            pieces = [self._run_fixed(rows, start)]
        else:
            spans = [(at, min(at + self._chunk, end)) for at in range(start, end, self._chunk)]
            pieces = [self._run(rows, self._feeds(rows, *span)) for span in spans]
        rows.length = end
        return np.concatenate(pieces, axis=1) if self._every_token else pieces[-1]

    def _prepare(self, model: ir.Model, signature: Signature) -> str:
        """Leaves in `signature` the inputs that must be fed, and returns the name of the logits."""
        logits = expose_logits(model, last_only=not self._every_token)
        if self._chunk > 1 and not self._every_token and not self.replays:  # a replayed step would pay a launch
            shorten_tails(model, with_caches=True)
        if not self._pads:
            drop_padding(model, signature)
        if self._always_wide:
            tabulate_rotary(model, self.capacity)
            fix_sizes(model, signature, self._static_sizes())
        drop_unused_inputs(model)
        signature.inputs = [entry for entry in signature.inputs if entry.value.is_graph_input()]
        return logits.name or ""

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

    def _begin(self, padding: np.ndarray, earlier: Rows | None) -> Rows:
        """The `earlier` buffers are used again, since they are large and a captured step holds their addresses."""
        length, device = (0, "cpu") if self.cache == "growing" else (self.capacity, self.device)
        rows = Rows(np.zeros((len(padding), self.capacity), np.int64), padding, {})
        if kept := earlier if earlier and length and len(earlier.padding) == len(padding) else None:
            rows.carried, rows.fixed = kept.carried, kept.fixed
        for entry in self._signature.carried:
            shape = entry.shape({Axis.BATCH: len(padding), Axis.PAST: length})
            if entry.role == Role.STATE and kept:
                rows.carried[entry.name].update_inplace(np.zeros(shape, entry.dtype.numpy()))
            elif entry.role == Role.PAST and not kept:
                rows.carried[entry.name] = sessions.empty_value(shape, entry.dtype, device)
            elif not kept:
                rows.carried[entry.name] = sessions.to_value(np.zeros(shape, entry.dtype.numpy()), device)
        return rows

    def _feeds(
        self, rows: Rows, start: int, end: int, *, wide: bool = False, signature: Signature | None = None
    ) -> dict[str, np.ndarray]:
        """For the decoder, or for another model of that `signature`."""
        width = self.capacity if not signature and (wide or self._always_wide) else end
        signature = signature or self._signature
        sizes = {Axis.BATCH: len(rows.tokens), Axis.NEW: end - start, Axis.TOTAL: width}
        feeds = {}
        for entry in signature.inputs:
            if entry.role in _FED and Axis.ENCODER not in entry.axes:
                shape = entry.shape(sizes)
                if entry.role == Role.TOKENS and shape[-1] != end - start:
                    raise InputError(f"'{entry.name}' takes exactly {shape[-1]} tokens; export with dynamic lengths")
                value = rows.feed(entry, start, end, width)
                feeds[entry.name] = np.broadcast_to(value, shape).astype(entry.dtype.numpy(), order="C")
        return feeds

    def _bind(self, rows: Rows, feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
        """`outputs` are the logits and any others but the presents, each with its buffer or None."""
        presents = {entry.present or "": rows.carried[entry.name] for entry in self._signature.carried}
        buffers = {name: buffer for name, buffer in outputs.items() if buffer is not None}
        buffers |= {} if self.cache == "growing" else presents
        given = {entry.name: rows.given[entry.name] for entry in self._signature.inputs if entry.name in rows.given}
        return bind(self._session, {**rows.carried, **given, **feeds}, [*outputs, *presents], buffers, self.device)

    def _run_options(self, graph: int) -> Any:
        options = onnxruntime().RunOptions()
        if self.replays:
            options.add_run_config_entry("gpu_graph_id", str(graph))
        return options

    def _call(self, rows: Rows, binding: Any) -> list[Any]:
        binding.synchronize_inputs()
        call(self._session, binding, self._run_options(_NOT_CAPTURED), rows.length)
        outputs = list(binding.get_outputs())
        if self.cache == "growing":
            rows.carried = dict(zip(rows.carried, outputs[len(outputs) - len(rows.carried) :], strict=True))
        return outputs

    def _read(self, logits: Any) -> np.ndarray:
        result = np.array(logits.numpy())
        self._vocabulary = result.shape[-1]
        return result

    def _run(self, rows: Rows, feeds: dict[str, np.ndarray]) -> np.ndarray:
        if rows.binding is None or self.cache == "growing":
            rows.binding = self._bind(rows, feeds, {self._logits: None})
        else:
            bind(self._session, feeds, [self._logits], device=self.device, binding=rows.binding)
        return self._read(self._call(rows, rows.binding)[0])

    def _run_fixed(self, rows: Rows, start: int) -> np.ndarray:
        step = rows.fixed = rows.fixed or self._fix_step(rows, start)
        step.inputs.upload({entry.name: rows.feed(entry, start, start + 1, self.capacity) for entry in step.fed})
        call(self._session, step.binding, step.options, rows.length)
        result = step.logits.numpy()
        return result.copy() if self.device == "cpu" else result  # on the CPU it is a view of the buffer

    def _fix_step(self, rows: Rows, start: int) -> FixedStep:
        feeds, flag = self._feeds(rows, start, start + 1, wide=True), self._signature.find(Role.USE_CACHE)
        on_host = {flag.name: feeds.pop(flag.name)} if flag else {}  # it decides shapes
        logits = sessions.empty_value([len(rows.tokens), 1, self._vocabulary], ir.DataType.FLOAT, self.device)
        binding = self._bind(rows, on_host, {self._logits: logits})
        fed = [entry for entry in self._signature.inputs if entry.name in feeds]
        inputs = InputBuffer(feeds, binding, self.device)
        step = FixedStep(fed, inputs, logits, binding, self._run_options(next(self._graphs)))
        self._capture(rows, step, feeds)
        return step

    def _capture(self, rows: Rows, step: FixedStep, feeds: dict[str, np.ndarray]) -> None:
        """The call that captures a graph runs it several times. A cache takes no notice, but a state moves on."""
        states = [rows.carried[entry.name] for entry in self._signature.carried if entry.role == Role.STATE]
        if self.replays and states:
            saved = [state.numpy() for state in states]
            step.inputs.upload(feeds)
            call(self._session, step.binding, step.options, rows.length)
            for state, array in zip(states, saved, strict=True):
                state.update_inplace(array)


def call(session: Any, binding: Any, options: Any, length: int) -> None:
    try:
        session.run_with_iobinding(binding, options)
    except RuntimeError as error:
        raise InputError(
            f"the model fails after {length} tokens, perhaps because the text is too long for it "
            f"or the tokenizer is not its own: {describe_error(error)}"
        ) from error


def _takes_left_padding(model: ir.Model, signature: Signature) -> bool:
    """A state would take the padding in, and positions that the model counts itself might include it."""
    positions = signature.find(Role.POSITIONS)
    has_inputs = signature.find(Role.MASK) is not None and positions is not None and Axis.BATCH in positions.axes
    is_free = signature.carried == signature.pasts and Axis.BATCH not in signature.fixed_sizes()
    return has_inputs and is_free and not any(map(counts_the_mask, all_nodes(model)))


def _state_off_device(signature: Signature, device: str) -> str | None:
    """A bfloat16 array becomes a value on the host, of which a binding would keep a stale copy on the GPU."""
    states = (entry for entry in signature.carried if entry.role == Role.STATE and device != "cpu")
    return next((entry.name for entry in states if entry.dtype == ir.DataType.BFLOAT16), None)


def _check_cache(model: ir.Model, cache: Cache) -> None:
    """Refuses a choice of the caller's that a fused model answers wrongly, and warns of one that it may."""
    if cache not in get_args(Cache):
        raise InputError(f"cache must be one of {', '.join(map(repr, get_args(Cache)))}, but is {cache!r}")
    if cache != "growing" and VERSION_KEY in model.metadata_props and not is_safe_in_place(model):
        warnings.warn(f"cache is {cache!r}, but this model is not safe in place; use 'growing'", RuntimeWarning, 4)
    if cache == "static" and any("exact_total" in node.attributes for node in our_nodes(model)):
        raise InputError(
            "cache is 'static', but the model takes its length from the width of its mask; fuse it with --static-cache"
        )


def _choose_cache(model: ir.Model, device: str, notes: list[str], batched: bool = False) -> tuple[ir.Model, Cache]:
    """On a GPU, the model that is returned has a static cache, if it can have one and still gives the same answers."""
    signature = Signature(model)
    if signature.find(Role.USED_LENGTH):
        return model, "static"
    if state := _state_off_device(signature, device):
        notes.append(f"each step copies the cache, since the state '{state}' is bfloat16")
        return model, "growing"
    may_replay = device == "cuda" and not batched and our_nodes(model)  # a captured step holds no padding
    if may_replay and rewrite_model(static := model.clone(), static_cache=True, attention_only=True).static_cache:
        verification = verify_models(model, static, is_rewrite=True, whole=False)
        if verification.status == "equal":
            return static, "static"
        why = verification.first_failure.describe() if verification.failures else "; ".join(verification.notes)
        notes.append(f"decode steps are not replayed as a CUDA graph, since a static cache is not verified: {why}")
    return model, "in place" if is_safe_in_place(model) and signature.find(Role.MASK) else "growing"
