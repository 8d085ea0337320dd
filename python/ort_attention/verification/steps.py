"""Chooses the calls on which two models are compared."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from ort_attention.analysis.decoder import counts_the_mask
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.files.tensors import all_tensors
from ort_attention.graph.reading import all_nodes, attribute, constant_of
from ort_attention.graph.stamp import takes_left_padding
from ort_attention.verification.feeds import Padding, Step, has_other_values
from ort_attention.verification.readers import convolution_of

# No two lengths of a step are equal, so that an output's axes can be told apart.
_PROMPT, _PAST, _CONTINUED = 13, 19, 7
_FEW = ((1, Padding.NONE), (1, Padding.RIGHT), (_CONTINUED, Padding.HOLES))  # of the steps with a past
_EXTENTS = (224, 384, 3000, 16000)  # usual sizes of images, spectrograms and waveforms
_LATENT_EXTENTS = (8, 16, 32, 64)  # where a pixel may be a token
_SMALL_IMAGE = 96
_ENOUGH_KEYS = 32
_MOST_EXTENTS = 8  # from position tables
_LONG_LENGTHS = (1100, 500, 250, 120, 50)  # many models have a table of 1024, 512, 256 or 128 positions
_PAST_A_WINDOW = 37
_PLAUSIBLE_WINDOWS = range(4, (1 << 17) + 1)
_LONGEST_PROMPT = 600
_USUAL_BYTES, _WINDOW_BYTES = 96 << 20, 1536 << 20  # of outputs or scores: for any long call, and to get past a window
_MASK_ARITHMETIC = {"Add", "Sub", "Div", "Mod", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Trilu"}


class Plan:
    def __init__(self, signature: Signature, models: list[ir.Model], *, pasts: bool, padding: bool) -> None:
        nodes = [node for model in models for node in all_nodes(model)]
        self.windows = sorted({size for node in nodes if (size := _window_of(node)) > 0})
        self._suspects = sorted({size for node in nodes for size in _possible_windows(node)})
        self._heads = max((attribute(node, "num_heads", 0) for node in nodes), default=0) or 16
        self._extents = _extents(signature, models[0])
        self._signature = signature
        self._fixed = signature.fixed_sizes()
        symbolic = [(d, a) for e in signature.inputs for d, a in zip(e.dims, e.axes, strict=True) if isinstance(d, str)]
        self._unknown_dims = len({dim for dim, axis in symbolic if axis is None})
        if all(axis == Axis.BATCH for _, axis in symbolic) and Axis.TOTAL not in self._fixed:
            self._fixed.setdefault(Axis.NEW, _PROMPT)  # no length can vary, so one will do
        self._cached = bool(signature.pasts) and pasts
        self._masked = padding and any(entry.role in (Role.MASK, Role.LENGTHS) for entry in signature.inputs)
        self._paddings = [Padding.RIGHT] * self._masked
        if self._masked and any(entry.role == Role.MASK for entry in signature.inputs):
            self._paddings = [Padding.LEFT] * all(map(takes_left_padding, models)) + [Padding.RIGHT, Padding.HOLES]
        self._varied = padding and any(map(has_other_values, signature.inputs))
        # A fused model may refuse other values than 0 and 1 in what it takes for a mask.
        self._binary = any(attribute(node, "binary_key_mask") for node in nodes)
        # These nodes take each length from the mask's sum, and continue a prefill only for a batch of one.
        self._limited = any(map(counts_the_mask, all_nodes(models[0])))

    def short_steps(self, most_keys: Callable[[Step], int | None], *, few: bool) -> Iterator[list[Step]]:
        """Groups of steps at ever less likely sizes. The first of which the original accepts any is enough."""
        # The smallest image or sound at which attention has enough to do.
        ladder = (2**power for power in range(3, 15) if self._extents)
        enough = (size for size in ladder if (most_keys(Step(_PROMPT, extent=size)) or 0) >= _ENOUGH_KEYS)
        extents = dict.fromkeys([*itertools.islice(enough, 1), *self._extents])
        sizes = [(_PROMPT, extent) for extent in extents] or [(length, 0) for length in (_PROMPT, *_EXTENTS)]
        paddings = [Padding.NONE, *self._paddings]
        earlier: list[Step] = []
        for length, extent in sizes:
            phases = [Step(length), *([Step(1, _PAST), Step(_CONTINUED, _PAST)] if self._cached else [])]
            steps = [dataclasses.replace(step, padding=pad, extent=extent) for pad in paddings for step in phases]
            steps = [step for step in steps if not (few and step.past) or (step.new, step.padding) in _FEW]
            if self._unknown_dims > 1:
                steps.append(Step(length, extent=extent, uneven=True))
            for kinds in ((2,) if self._binary else (2, 4)) if self._varied else ():
                steps += [dataclasses.replace(step, extent=extent, kinds=kinds) for step in phases[::2]]
            yield (steps := [step for step in self._fit(steps) if step not in earlier])
            earlier += steps

    def is_text(self, accepted: Step) -> bool:
        """Whether the model took a short sequence, so that other lengths are worth trying."""
        return not accepted.extent and (accepted.new <= _PROMPT or Axis.NEW in self._fixed)

    def single_token(self) -> list[Step]:
        return [] if Axis.NEW in self._fixed else self._fit([Step(1, batch=1)])

    def long_pasts(self) -> Iterator[list[Step]]:
        """Groups of steps, longest first. The first that the original accepts is enough."""
        if not self._cached or Axis.PAST in self._fixed:
            return
        per_token = sum(
            math.prod(dim for dim in past.dims if isinstance(dim, int)) * past.dtype.itemsize
            for past in self._signature.pasts
        )
        for past in self._lengths(math.inf):
            if past * per_token <= self._budget(past):
                edges = tuple(window for window in self._suspects + self.windows if window < past) or (past // 2,)
                steps = [Step(_CONTINUED, past, 1, windows=edges), Step(1, past, 1, windows=edges)]
                yield self._fit(steps + [Step(_CONTINUED, past, 1, Padding.SPARSE, edges)] * self._masked)

    def long_prompts(self, bytes_per_token: float, most_bytes: int) -> Iterator[list[Step]]:
        if Axis.NEW in self._fixed or Axis.TOTAL in self._fixed:
            return
        has_long_past = self._cached and Axis.PAST not in self._fixed
        for length in self._lengths(_LONGEST_PROMPT if has_long_past else math.inf):
            if max(length * bytes_per_token, 4 * self._heads * length**2) <= min(self._budget(length), most_bytes):
                yield self._fit([Step(length, batch=1)])

    def _lengths(self, most: float) -> list[int]:
        lengths = {*_LONG_LENGTHS, *(window + _PAST_A_WINDOW for window in self.windows + self._suspects)}
        lengths |= {window + _CONTINUED for window in self.windows}  # for a position table that ends soon after
        return sorted((length for length in lengths if _LONG_LENGTHS[-1] <= length <= most), reverse=True)

    def _budget(self, length: int) -> int:
        return _WINDOW_BYTES if any(0 < length - window <= _PAST_A_WINDOW for window in self.windows) else _USUAL_BYTES

    def _fit(self, steps: list[Step]) -> list[Step]:
        """Bends steps to the sizes that the model fixes, and drops those that it gives no meaning."""
        fitted = []
        for step in steps:
            past = self._fixed.get(Axis.PAST, step.past)
            new = self._fixed.get(Axis.NEW, max(self._fixed.get(Axis.TOTAL, past + step.new) - past, 1))
            batch = self._fixed.get(Axis.BATCH, 1 if self._limited and past and new > 1 else step.batch)
            if not self._limited or step.padding == Padding.NONE or (step.padding == Padding.RIGHT and not past):
                fitted.append(dataclasses.replace(step, past=past, new=new, batch=batch))
        return list(dict.fromkeys(fitted))


def _extents(signature: Signature, model: ir.Model) -> list[int]:
    """Sizes to try for an image or a spectrogram of free size: first those whose patches fill a position table."""
    free = [
        e for e in signature.inputs if any(isinstance(d, str) and not a for d, a in zip(e.dims, e.axes, strict=True))
    ]
    if not (convolutions := [node for entry in free if (node := convolution_of(entry.value))]):
        return []
    kernel = constant_of(convolutions[0].inputs[1])
    strides = attribute(convolutions[0], "strides", [1] * (2 if kernel is None else len(kernel.shape) - 2))
    rows = {tensor.shape.numpy()[-2] for tensor in all_tensors(model) if len(tensor.shape) in (2, 3)}
    # A table may have rows for class tokens too, and such a one is the surest sign.
    patches = [count - extra for extra in (1, 2, 0) for count in sorted(rows) if count - extra > 1]
    sides = [math.isqrt(count) for count in patches if len(strides) == 2 and math.isqrt(count) ** 2 == count]
    if len(strides) == 1:
        return [_SMALL_IMAGE, *_EXTENTS]
    if strides[0] == 1:
        return [*_LATENT_EXTENTS, *_EXTENTS[:2]]
    return list(dict.fromkeys([*(side * strides[0] for side in sides[:_MOST_EXTENTS]), _SMALL_IMAGE, *_EXTENTS[:2]]))


def _window_of(node: ir.Node) -> int:
    return int(attribute(node, "local_window_size", attribute(node, "left_window_size", -1) + 1))


def _possible_windows(node: ir.Node) -> Iterator[int]:
    """Integers in index arithmetic. Trying them finds a window that the fuser overlooked."""
    for value in node.inputs if node.op_type in _MASK_ARITHMETIC else ():
        tensor = constant_of(value)
        is_integer = tensor is not None and tensor.size == 1 and tensor.dtype.is_integer()
        if tensor is not None and is_integer and (size := abs(int(tensor.numpy().item()))) in _PLAUSIBLE_WINDOWS:
            yield size
