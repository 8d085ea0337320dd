"""Makes up seeded inputs for one call of a model."""

from __future__ import annotations

import dataclasses
import enum
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Input, Role, Signature
from ort_attention.errors import InputError
from ort_attention.verification.compare import Arrays
from ort_attention.verification.readers import compared_with, size_from_reader, table_rows
from ort_attention.verification.sizes import InputShapes

_ENCODER_LENGTH = 23
_COMMON_ROWS = 8  # of a table: they are about equally likely
_MOST_ELEMENTS = 1 << 27  # in one input
_LOWEST = -1e4  # hides a key in every float type


class Padding(enum.Enum):
    NONE = ""
    LEFT = "left padding"
    RIGHT = "right padding"
    HOLES = "holes"
    SPARSE = "most keys hidden"


@dataclass(frozen=True)
class Step:
    """One call. Its past is random, so that no call depends on another and a long past costs no long prompt."""

    new: int
    past: int = 0
    batch: int = 2
    padding: Padding = Padding.NONE
    windows: tuple[int, ...] = ()  # keys at the edges of these get extra weight
    extent: int = 0  # of an image or a spectrogram
    uneven: bool = False  # whether dimensions of unknown meaning get different sizes
    kinds: int = 0  # if set, integers of unknown meaning take this many values, and special tokens turn up

    def __str__(self) -> str:
        phase = f"prompt of {self.new}" if not self.past else f"{self.new} after {self.past}"
        phase = f"decode after {self.past}" if self.past and self.new == 1 else phase
        parts = [phase, f"size {self.extent}" * bool(self.extent), self.padding.value, "uneven sizes" * self.uneven]
        return ", ".join(filter(None, [*parts, f"{self.kinds} kinds of token" * bool(self.kinds)]))


@dataclass(frozen=True)
class Feeds:
    name: str
    arrays: Arrays
    real: list[np.ndarray]  # [batch, tokens] masks of the positions whose outputs count
    new: int  # tokens, or 0 if that is not known


def given_feeds(signature: Signature, arrays: Arrays) -> Feeds:
    """Checks the user's own inputs, and reads the padding from their mask."""
    if missing := [entry.name for entry in signature.inputs if entry.name not in arrays]:
        raise InputError(f"the inputs file lacks {', '.join(map(repr, missing[:5]))}; it has {sorted(arrays)[:8]}")
    for entry in signature.inputs:
        if entry.dims and (rank := arrays[entry.name].ndim) != len(entry.dims):
            raise InputError(f"the given '{entry.name}' has {rank} axes, but the model takes {list(entry.dims)}")
    real, tokens = [], signature.find(Role.TOKENS) or signature.find(Role.POSITIONS)
    new = arrays[tokens.name].shape[-1] if tokens else 0
    if (mask := signature.find(Role.MASK)) and arrays[mask.name].ndim == 2 and arrays[mask.name].dtype.kind in "biu":
        keep = (arrays[mask.name] != 0) ^ _hides_where_true(mask)
        real = [] if keep.all() else [keep[:, -new:], keep]
    return Feeds("given inputs", arrays, real, new)


def _hides_where_true(mask: Input) -> bool:
    return mask.dtype == ir.DataType.BOOL and "padding_mask" in mask.name  # as in torch.nn


class FeedMaker:
    def __init__(self, inputs: list[Input], fixed: dict[Axis, int]) -> None:
        self._inputs = [entry for entry in inputs if entry.role != Role.USED_LENGTH]
        self._fixed = fixed
        self._random = np.random.default_rng(0)
        self._longest = 0  # what an input of lengths counts, in the call that is being made

    def shapes(self, step: Step) -> InputShapes:
        """By what each input is taken to be for."""
        sizes = {Axis.BATCH: step.batch, Axis.NEW: step.new, Axis.PAST: step.past, Axis.ENCODER: _ENCODER_LENGTH}
        sizes |= {Axis.TOTAL: step.past + step.new} | self._fixed
        other = self._other_sizes(step)
        return {entry.name: entry.shape(sizes, other) for entry in self._inputs}

    def make(self, step: Step, shapes: InputShapes | None = None) -> Feeds:
        shapes = shapes or self.shapes(step)
        entries = sorted(self._inputs, key=lambda entry: entry.role in (Role.TOKENS, Role.MASK))  # these decide
        sizes = {axis: size for e in entries for axis, size in zip(e.axes, shapes[e.name], strict=False)}
        step = dataclasses.replace(step, new=sizes.get(Axis.NEW, step.new), past=sizes.get(Axis.PAST, step.past))
        keep = self._keep(step, sizes.get(Axis.BATCH, step.batch), sizes.get(Axis.TOTAL, step.past + step.new))
        arrays = {}
        self._longest = _length_of_main_input(self._inputs, shapes) or step.new
        for entry in self._inputs:
            shape = shapes[entry.name]
            if math.prod(shape) > _MOST_ELEMENTS:
                raise InputError(f"'{entry.name}' would have shape {shape}")
            is_coded = entry.role == Role.PAST and entry.dtype.bitwidth <= 8  # `quantised` makes the codes
            dtype = np.float32 if is_coded else entry.dtype.numpy()
            arrays[entry.name] = np.array(self._array(entry, shape, step, keep), dtype, order="C")
        is_masked = not keep.all() and any(entry.role == Role.MASK for entry in self._inputs)
        return Feeds(str(step), arrays, [keep[:, -step.new :], keep] if is_masked else [], step.new)

    def _other_sizes(self, step: Step) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for entry in self._inputs:
            for index, (dim, axis) in enumerate(zip(entry.dims, entry.axes, strict=True)):
                if isinstance(dim, str) and axis is None and dim not in sizes:
                    # A multiple of an extent divides as often as it does.
                    extent = step.extent * (2 if step.uneven and index == len(entry.dims) - 1 > 2 else 1)
                    sizes[dim] = size_from_reader(entry, index, extent) or step.new + 2 * len(sizes) * step.uneven
        return sizes

    def _keep(self, step: Step, batch: int, total: int) -> np.ndarray:
        """The padding mask. Only the last entry is padded, so that the batch is ragged."""
        keep = np.ones((batch, total), bool)
        row, past = keep[-1], total - step.new
        if step.padding == Padding.LEFT:
            row[: min(5, total // 2)] = False
        elif step.padding == Padding.RIGHT:
            end = past if past > 1 else total  # after a right-padded prompt, new tokens follow the pads
            row[end - min(4, end // 2) : end] = False
        elif step.padding == Padding.HOLES:
            row[1 : total - 1 : 3] = False
        elif step.padding == Padding.SPARSE:
            row[:past] = _edges(step, past) | (self._random.random(past) < 8 / past)
        return keep

    def _array(self, entry: Input, shape: list[int], step: Step, keep: np.ndarray) -> np.ndarray:
        if entry.role == Role.MASK:
            return self._mask(entry, shape, step, keep)
        if entry.role == Role.POSITIONS:
            return self._positions(entry, shape, step, keep)
        if entry.role == Role.USE_CACHE:
            return np.full(shape, step.past > 0)
        if entry.role == Role.LENGTHS:
            lengths = np.full(shape, self._longest)
            lengths.reshape(-1)[-1:] -= self._longest // 3 * (step.padding != Padding.NONE)
            return lengths
        if entry.role == Role.OTHER and len(shape) <= 1 and entry.dtype.is_floating_point():
            return self._random.uniform(0.8, 1.25, shape)  # a speed, a scale or a time, which may set a length
        if entry.dtype == ir.DataType.BOOL:
            return self._random.random(shape) < 0.8
        if entry.dtype.is_integer() and entry.role != Role.PAST:
            return self._integers(entry, shape, step)
        values = self._random.standard_normal(shape, dtype=np.float32)
        if (
            entry.role == Role.OTHER
            and len(shape) == 2
            and (entry.axes[0] or shape[0] == 1)
            and isinstance(entry.dims[1], int)
        ):
            values /= 10  # a vector that conditions a model, such as a voice, is rarely normalised before it acts
        if entry.role == Role.PAST and "value" in entry.name.replace("key_values", "") and step.windows:
            # One key among thousands hardly moves a mean; this makes each at an edge count as much as all the rest.
            rows = np.moveaxis(values, entry.axes.index(Axis.PAST) if Axis.PAST in entry.axes else -2, 0)
            if step.padding == Padding.NONE and len(rows) == step.past:
                rows[_edges(step, step.past)] *= math.sqrt(step.past)
        return values

    def _mask(self, entry: Input, shape: list[int], step: Step, keep: np.ndarray) -> np.ndarray:
        if Axis.ENCODER in entry.axes or shape[-1] != keep.shape[1]:
            padding = Padding.NONE if step.windows else step.padding
            keep = self._keep(Step(shape[-1], padding=padding), len(keep), shape[-1])
        visible = np.resize(keep[::-1], (shape[0] if len(shape) > 1 else 1, shape[-1]))[::-1]
        if len(shape) <= 2:
            return visible.reshape(shape) ^ _hides_where_true(entry)
        # A mask with a row for each query may be anything, as long as each query sees itself.
        queries, keys = shape[-2:]
        own = np.arange(keys) == np.arange(keys - queries, keys)[:, None]
        visible = visible.reshape(-1, *[1] * (len(shape) - 2), keys) & (self._random.random(shape) < 0.7) | own
        return np.where(visible, 0, _LOWEST) if entry.dtype.is_floating_point() else visible

    def _positions(self, entry: Input, shape: list[int], step: Step, keep: np.ndarray) -> np.ndarray:
        positions = np.arange(step.past, step.past + shape[-1])
        if len(shape) > 1 and keep.shape == (shape[-2], step.past + shape[-1]):
            positions = np.maximum(keep.cumsum(axis=1) - 1, 0)[:, step.past :]
        if len(shape) == 3:  # multimodal: time, row and column
            positions = positions // np.arange(1, shape[0] + 1)[:, None, None]
        return np.broadcast_to(positions, shape)

    def _integers(self, entry: Input, shape: list[int], step: Step) -> np.ndarray:
        if rows := table_rows(entry.value):
            # As in a text, early rows are likelier. A vocabulary often ends in rows that were never trained.
            ids = _COMMON_ROWS * ((rows / _COMMON_ROWS + 1) ** self._random.random(shape) - 1)
            return self._with_special(np.minimum(ids, rows - 1).astype(np.int64), entry, step, rows)
        for node, index in entry.value.uses():
            if node.op_type == "Attention" and not node.domain and index == 6:  # nonpad_kv_seqlen
                keys = node.inputs[1].shape if node.inputs[1] is not None else None
                most = keys[-2] if keys and isinstance(keys[-2], int) else step.new
                return np.maximum(most - np.arange(math.prod(shape)), 1).reshape(shape)
            if node.domain and "Attention" in node.op_type:
                raise InputError(f"only the caller knows valid values for '{entry.name}'")
        if entry.role == Role.TOKENS:
            return self._with_special(self._random.integers(2, size=shape), entry, step, math.inf)
        if "len" in entry.name:
            return np.full(shape, step.past if "past" in entry.name else step.new)
        if not step.kinds:
            return np.ones(shape)
        return self._with_special(self._runs(shape, step.kinds), entry, step, math.inf if step.kinds > 2 else 0)

    def _runs(self, shape: list[int], kinds: int) -> np.ndarray:
        """Runs of equal values along the last axis, as types and segments of tokens have. Each row begins with 1."""
        if len(shape) < 2:
            return self._random.integers(kinds, size=shape)
        changes = self._random.random(shape) < 0.4
        changes[..., :1] = False
        return (changes.cumsum(axis=-1) + 1) % kinds

    def _with_special(self, values: np.ndarray, entry: Input, step: Step, rows: float) -> np.ndarray:
        """Mixes in the values that the graph looks for, such as the tokens of padding or of an image."""
        special = [value for value in compared_with(entry.value) if 0 <= value < rows]
        if step.kinds and special and values.ndim == 2:
            chosen = self._runs(list(values.shape), 2) == 0
            values[chosen] = self._random.choice(special, size=chosen.sum())
        return values


def has_other_values(entry: Input) -> bool:
    """Whether the usual calls leave values of an integer input untried."""
    if entry.role not in (Role.TOKENS, Role.OTHER) or not entry.dtype.is_integer():
        return False
    return bool(compared_with(entry.value)) or (entry.role == Role.OTHER and not table_rows(entry.value))


def _length_of_main_input(inputs: list[Input], shapes: dict[str, list[int]]) -> int | None:
    """The largest free size, after the batch, of the first input that has one: the frames or the tokens."""
    for entry in inputs:
        free = [size for dim, size in zip(entry.dims[1:], shapes[entry.name][1:], strict=True) if isinstance(dim, str)]
        if free and entry.role in (Role.TOKENS, Role.OTHER):
            return max(free)
    return None


def _edges(step: Step, past: int) -> np.ndarray:
    """The rows of the past that lie at its ends, or near where a window of one of the new tokens begins."""
    edges = np.zeros(past, bool)
    edges[:2] = edges[-2:] = True
    for window in step.windows:
        edges[max(past - window - 1, 0) : max(past - window + step.new + 2, 0)] = True
    return edges
