"""Makes up seeded inputs for one call of a model."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Input, Role, Signature
from ort_attention.errors import InputError
from ort_attention.graph.reading import attribute, constant_of
from ort_attention.verification.compare import Arrays

_ENCODER_LENGTH = 23
_MOST_ELEMENTS = 1 << 27  # in one input
_PASS_THROUGH = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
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

    def __str__(self) -> str:
        phase = f"prompt of {self.new}" if not self.past else f"{self.new} after {self.past}"
        phase = f"decode after {self.past}" if self.past and self.new == 1 else phase
        return ", ".join(
            filter(
                None,
                [phase, f"size {self.extent}" * bool(self.extent), self.padding.value, "uneven sizes" * self.uneven],
            )
        )


@dataclass(frozen=True)
class Feeds:
    name: str
    arrays: Arrays
    real: list[np.ndarray]  # [batch, tokens] masks of the positions whose outputs count


def given_feeds(signature: Signature, arrays: Arrays) -> Feeds:
    """Checks the user's own inputs, and reads the padding from their mask."""
    if missing := [entry.name for entry in signature.inputs if entry.name not in arrays]:
        raise InputError(f"the inputs file lacks {', '.join(map(repr, missing[:5]))}; it has {sorted(arrays)[:8]}")
    for entry in signature.inputs:
        if entry.dims and (rank := arrays[entry.name].ndim) != len(entry.dims):
            raise InputError(f"the given '{entry.name}' has {rank} axes, but the model takes {list(entry.dims)}")
    real = []
    if (mask := signature.find(Role.MASK)) and arrays[mask.name].ndim == 2 and arrays[mask.name].dtype.kind in "biu":
        keep = (arrays[mask.name] != 0) ^ _hides_where_true(mask)
        tokens = signature.find(Role.TOKENS) or signature.find(Role.POSITIONS)
        new = arrays[tokens.name].shape[-1] if tokens else keep.shape[1]
        real = [] if keep.all() else [keep[:, -new:], keep]
    return Feeds("given inputs", arrays, real)


def _hides_where_true(mask: Input) -> bool:
    return mask.dtype == ir.DataType.BOOL and "padding_mask" in mask.name  # as in torch.nn


class FeedMaker:
    def __init__(self, inputs: list[Input], fixed: dict[Axis, int]) -> None:
        self._inputs = [entry for entry in inputs if entry.role != Role.USED_LENGTH]
        self._fixed = fixed
        self._random = np.random.default_rng(0)

    def make(self, step: Step) -> Feeds:
        sizes = {Axis.BATCH: step.batch, Axis.NEW: step.new, Axis.PAST: step.past, Axis.ENCODER: _ENCODER_LENGTH}
        sizes |= {Axis.TOTAL: step.past + step.new} | self._fixed
        keep = self._keep(step, sizes[Axis.BATCH], sizes[Axis.TOTAL])
        other = self._other_sizes(step)
        arrays = {}
        for entry in self._inputs:
            shape = entry.shape(sizes, other)
            if math.prod(shape) > _MOST_ELEMENTS:
                raise InputError(f"'{entry.name}' would have shape {shape}")
            arrays[entry.name] = np.array(self._array(entry, shape, step, keep), entry.dtype.numpy(), order="C")
        return Feeds(str(step), arrays, [] if keep.all() else [keep[:, -step.new :], keep])

    def _other_sizes(self, step: Step) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for entry in self._inputs:
            for index, (dim, axis) in enumerate(zip(entry.dims, entry.axes, strict=True)):
                if isinstance(dim, str) and axis is None and dim not in sizes:
                    sizes[dim] = _size_from_reader(entry, index, step.extent) or step.new + 2 * len(sizes) * step.uneven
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
        if entry.dtype == ir.DataType.BOOL:
            return self._random.random(shape) < 0.8
        if entry.dtype.is_integer() and entry.role != Role.PAST:
            return self._integers(entry, shape, step)
        values = self._random.standard_normal(shape, dtype=np.float32)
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
            return self._random.integers(rows, size=shape)
        for node, index in entry.value.uses():
            if node.op_type == "Attention" and not node.domain and index == 6:  # nonpad_kv_seqlen
                keys = node.inputs[1].shape if node.inputs[1] is not None else None
                most = keys[-2] if keys and isinstance(keys[-2], int) else step.new
                return np.maximum(most - np.arange(math.prod(shape)), 1).reshape(shape)
            if node.domain and "Attention" in node.op_type:
                raise InputError(f"only the caller knows valid values for '{entry.name}'")
        if entry.role == Role.TOKENS:
            return self._random.integers(2, size=shape)
        return np.full(shape, (step.past if "past" in entry.name else step.new) if "len" in entry.name else 1)


def _edges(step: Step, past: int) -> np.ndarray:
    """The rows of the past that lie at its ends, or near where a window of one of the new tokens begins."""
    edges = np.zeros(past, bool)
    edges[:2] = edges[-2:] = True
    for window in step.windows:
        edges[max(past - window - 1, 0) : max(past - window + step.new + 2, 0)] = True
    return edges


def table_rows(value: ir.Value) -> int | None:
    """The rows of the smallest table that `value` is looked up in."""
    sizes = []
    for node, index in value.uses():
        if node.op_type in _PASS_THROUGH and index == 0:
            sizes.append(table_rows(node.outputs[0]))
        elif node.op_type.startswith("Gather") and index == 1 and (table := node.inputs[0]) is not None:
            if (source := table.producer()) and source.op_type in ("Cast", "DequantizeLinear"):
                table = source.inputs[0]
            if (tensor := constant_of(table)) is not None and len(tensor.shape):
                sizes.append(tensor.shape.numpy()[0])
    return min(filter(None, sizes), default=None)


def convolution_of(value: ir.Value) -> ir.Node | None:
    for node, index in value.uses():
        if node.op_type == "Conv" and index == 0:
            return node
        if node.op_type == "Cast" and (found := convolution_of(node.outputs[0])):
            return found
    return None


def _size_from_reader(entry: Input, index: int, extent: int) -> int | None:
    """The channels of an image or a spectrogram, or the width of a hidden state, from the weight that meets them."""
    if convolution := convolution_of(entry.value):
        weight = constant_of(convolution.inputs[1])
        channels = 3 if weight is None else weight.shape.numpy()[1] * attribute(convolution, "group", 1)
        return channels if index == 1 else extent
    for node, position in entry.value.uses():
        weight = constant_of(node.inputs[1]) if node.op_type == "MatMul" and position == 0 else None
        if weight is not None and index == len(entry.dims) - 1:
            return weight.shape.numpy()[0]
    return 3 if "channel" in str(entry.dims[index]) else None
