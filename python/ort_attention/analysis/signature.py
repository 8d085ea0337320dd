"""Tells what each input of a transformer is for, by the conventions that exporters share.

Names count here, so this serves to make up inputs and to drive a model.
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, replace

import onnx_ir as ir

from ort_attention.analysis.pasts import find_pasts
from ort_attention.graph.operators import LENGTH_INPUT

_CARRIED = re.compile("past|cache|(conv|recurrent|ssm)_state")
_STATE = re.compile("conv|recurrent|ssm")
_TABLE = re.compile("(?<![a-z])(cos|sin)(?![a-z])")  # such as cos_cache


class Role(enum.Enum):
    TOKENS = enum.auto()
    MASK = enum.auto()
    POSITIONS = enum.auto()
    LENGTHS = enum.auto()  # of each entry of a padded batch
    PAST = enum.auto()
    STATE = enum.auto()  # of a convolution or a recurrence: carried like a past, but it does not grow
    USE_CACHE = enum.auto()  # chooses the branch of a merged decoder
    USED_LENGTH = enum.auto()  # of a static cache
    OTHER = enum.auto()


class Axis(enum.Enum):
    BATCH = enum.auto()
    NEW = enum.auto()
    PAST = enum.auto()
    TOTAL = enum.auto()
    ENCODER = enum.auto()


@dataclass(frozen=True)
class Input:
    value: ir.Value
    name: str
    dtype: ir.DataType
    role: Role
    dims: tuple[int | str, ...]  # a size, or the name of one
    axes: tuple[Axis | None, ...]  # what each dimension counts, where that is known
    present: str | None = None  # the output that continues a past or a state

    def shape(self, sizes: dict[Axis, int], other: dict[str, int] | None = None) -> list[int]:
        return [
            dim if isinstance(dim, int) else sizes[axis] if axis else (other or {})[dim]
            for dim, axis in zip(self.dims, self.axes, strict=True)
        ]


class Signature:
    """The inputs that a caller must feed."""

    def __init__(self, model: ir.Model) -> None:
        values = [value for value in model.graph.inputs if not value.is_initializer()]
        self.outputs = [value.name or "" for value in model.graph.outputs]
        has_both_sides = any((value.name or "").startswith("decoder_input") for value in values)
        appended = find_pasts(values, set(model.graph.all_nodes()))
        inputs = [_describe(value, self.outputs, has_both_sides, appended.get(value)) for value in values]
        self.inputs = _share_axes(_tell_states(inputs))
        self.pasts = [entry for entry in self.inputs if entry.role == Role.PAST and Axis.PAST in entry.axes]
        self.carried = self.pasts + [entry for entry in self.inputs if entry.role == Role.STATE]

    def find(self, role: Role) -> Input | None:
        return next((entry for entry in self.inputs if entry.role == role and Axis.ENCODER not in entry.axes), None)

    def fixed_sizes(self) -> dict[Axis, int]:
        pairs = (pair for entry in self.inputs for pair in zip(entry.axes, entry.dims, strict=True))
        sizes: dict[Axis, int] = {}
        for axis, dim in pairs:
            if axis and isinstance(dim, int):
                sizes[axis] = max(dim, sizes.get(axis, 0))
        return sizes


def _describe(value: ir.Value, outputs: list[str], has_both_sides: bool, appended_axis: int | None) -> Input:
    name, dtype = value.name or "", value.dtype or ir.DataType.UNDEFINED
    dims = [_dimension(dim, f"{name}[{axis}]") for axis, dim in enumerate(value.shape or ())]
    words = name.lower()
    role = role_of(value)
    on_encoder = bool(re.search("encoder|cross", words)) or (
        has_both_sides and role != Role.PAST and "decoder" not in words
    )
    axes = _axes(role, dims, on_encoder, appended_axis)
    if role == Role.MASK and len(dims) == 3 and "pixel" in words:
        axes[1:] = None, None
    if role == Role.PAST and not isinstance(dims[-1], int) and axes[-1] is None:
        dims[-1] = _head_size(value) or dims[-1]
    present = _present_of(value, outputs) if role == Role.PAST else None
    return Input(value, name, dtype, role, tuple(dims), tuple(axes), present)


def _dimension(dim: int | ir.SymbolicDim, default_name: str) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else default_name
    return str(dim.value or default_name)


def role_of(value: ir.Value) -> Role:
    """Of one input, on its own: a state counts as a past. That is a hint, on which no proof rests."""
    name, dtype, rank = (value.name or "").lower(), value.dtype or ir.DataType.UNDEFINED, len(value.shape or ())
    if name == LENGTH_INPUT:
        return Role.USED_LENGTH
    if dtype == ir.DataType.BOOL and "use_cache" in name:
        return Role.USE_CACHE
    if "mask" in name and rank >= 1:
        return Role.MASK
    if rank >= 3 and (_CARRIED.search(name) or _appended_output(value)) and not _TABLE.search(name):
        return Role.PAST
    if dtype.is_integer() and re.search(r"position|(^|_)pos($|_)", name) and 1 <= rank <= 3:
        return Role.POSITIONS
    if dtype.is_integer() and re.search(r"input_ids|^(ids|idx|tokens?|token_ids)$", name) and rank == 2:
        return Role.TOKENS
    if dtype.is_integer() and rank == 1 and re.search("(len|length)s?$", name) and not re.search("past|seqlen", name):
        return Role.LENGTHS
    return Role.OTHER


def _tell_states(inputs: list[Input]) -> list[Input]:
    """A past with no free length is a state, unless no past grows: a KV cache may be exported at one length."""

    def is_fixed(entry: Input) -> bool:
        pairs = zip(entry.dims, entry.axes, strict=True)
        return entry.role == Role.PAST and all(isinstance(dim, int) or axis == Axis.BATCH for dim, axis in pairs)

    grows = any(entry.role == Role.PAST and Axis.PAST in entry.axes and not is_fixed(entry) for entry in inputs)
    return [
        replace(entry, role=Role.STATE, axes=tuple(axis if axis == Axis.BATCH else None for axis in entry.axes))
        if is_fixed(entry) and Axis.ENCODER not in entry.axes and (grows or _STATE.search(entry.name.lower()))
        else entry
        for entry in inputs
    ]


def _axes(role: Role, dims: list[int | str], on_encoder: bool, appended_axis: int | None) -> list[Axis | None]:
    rank = len(dims)
    new, total = (Axis.ENCODER, Axis.ENCODER) if on_encoder else (Axis.NEW, Axis.TOTAL)
    axes: list[Axis | None] = [None] * rank
    if role in (Role.TOKENS, Role.POSITIONS):
        axes[-2:] = [Axis.BATCH, new][-rank:]
    elif role == Role.MASK:
        axes[0], axes[-1] = Axis.BATCH, total
        if rank > 2 and dims[-2] != 1:
            axes[-2] = Axis.NEW
    elif role == Role.PAST:
        unknown = [axis for axis in range(1, rank) if not isinstance(dims[axis], int)]
        batch = 1 if rank == 5 else 0  # keys and values stacked
        length = appended_axis or (unknown[0] if len(unknown) == 1 and unknown[0] != batch else rank - 2)
        axes[batch], axes[length] = Axis.BATCH, Axis.ENCODER if on_encoder else Axis.PAST
    elif on_encoder and rank == 3:
        axes[:2] = [Axis.BATCH, Axis.ENCODER]
    # A size of 1 may broadcast, and then says nothing about the other inputs.
    return [None if dim == 1 and role != Role.TOKENS else axis for dim, axis in zip(dims, axes, strict=True)]


def _share_axes(inputs: list[Input]) -> list[Input]:
    """Gives the dimensions of unknown meaning that of their namesakes."""
    known = {
        dim: axis
        for entry in reversed(inputs)
        for dim, axis in zip(entry.dims, entry.axes, strict=True)
        if axis and isinstance(dim, str)
    }

    # The first of three or more axes is a batch, and so is the one axis of lengths.
    for entry in inputs:
        if (len(entry.dims) > 2 or entry.role == Role.LENGTHS) and isinstance(dim := entry.dims[0], str):
            known.setdefault(dim, entry.axes[0] or Axis.BATCH)

    # A cache that no tokens feed is fed by their embeddings.
    if Axis.PAST in known.values() and Axis.NEW not in known.values():
        embedded = (entry.dims[1] for entry in inputs if entry.role == Role.OTHER and len(entry.dims) == 3)
        if isinstance(length := next(embedded, None), str):
            known.setdefault(length, Axis.NEW)

    def axis_of(entry: Input, index: int) -> Axis | None:
        dim = entry.dims[index]
        if entry.axes[index] or isinstance(dim, int):
            return entry.axes[index]
        return known.get(dim) or (Axis.BATCH if "batch" in dim.lower() else None)

    return [replace(entry, axes=tuple(axis_of(entry, i) for i in range(len(entry.dims)))) for entry in inputs]


def _appended_output(past: ir.Value) -> str | None:
    for node, index in past.uses():
        if node.op_type == "Concat" and index == 0 and node.outputs[0].is_graph_output():
            return node.outputs[0].name
        if node.op_type in ("GroupQueryAttention", "SparseAttention") and index in (3, 4):
            present = node.outputs[index - 2] if len(node.outputs) > index - 2 else None
            if present is not None and present.is_graph_output():
                return present.name
    return None


def _present_of(past: ir.Value, outputs: list[str]) -> str | None:
    name = past.name or ""
    spellings = (name.replace("past_key_values", "present"), name.replace("past", "present"), f"output.{name}")
    return _appended_output(past) or next((spelling for spelling in spellings if spelling in outputs), None)


def _head_size(past: ir.Value) -> int | None:
    """onnxruntime-genai's builder leaves this dimension symbolic, but the attention node gives it away."""
    for node in past.consumers():
        heads, kv_heads = node.attributes.get_int("num_heads"), node.attributes.get_int("kv_num_heads")
        if not heads or not kv_heads:
            continue
        packed = node.inputs[1] is None
        for value, count in ((node.outputs[0], heads), (node.inputs[0], heads + 2 * kv_heads * packed)):
            if value is not None and value.shape and isinstance(width := value.shape[-1], int):
                return width // count
    return None
