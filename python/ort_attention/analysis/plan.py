"""Guesses what a graph's input dimensions mean.

Dimension names prove little: one length may go by three names. So every name starts with sizes of its own, and caches
and masks get the roles that their use suggests. `scenarios` then corrects the guess wherever the graph rejects it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ort_attention.analysis.shapes import Shape
from ort_attention.graph.reading import attribute, leaves_graph, op, readers

Symbol = Hashable  # a dimension's name, or (input, axis) if it has none
Sizes = Mapping[Symbol, int]
BATCH, PAST = ("role", "batch"), ("role", "past")
# A cache that is cut to a window on its way out has a length of its own, and the mask also covers what it dropped.
_KEPT, DROPPED = ("role", "kept"), ("role", "dropped")

_LONG_BATCH = 4099  # the first axis may turn out to hold tokens, so it is long too

# The inputs of attention nodes that are caches.
_PAST_INPUTS = {"Attention": (4, 5), "MultiHeadAttention": (6, 7), "GroupQueryAttention": (3, 4)}
_PAST_INPUTS["SparseAttention"] = _PAST_INPUTS["GroupQueryAttention"]


def is_mask(value: ir.Value) -> bool:
    """Whether a model input is a mask. An integer one is taken to hold only 0 and 1."""
    if value.shape is None or len(value.shape) < 2:
        return False
    users = readers(value)
    only_tested = bool(users) and all(
        op(user) == "Cast" and attribute(user, "to") == ir.DataType.BOOL for user in users
    )
    return value.dtype == ir.DataType.BOOL or "mask" in str(value.name).lower() or only_tested


def _symbol(value: ir.Value, axis: int) -> Symbol | int:
    assert value.shape is not None
    dim = value.shape[axis]
    if isinstance(dim, int) and dim >= 0:
        return dim
    return (None if isinstance(dim, int) else dim.value) or (value, axis)


def _past_axis(value: ir.Value, used: set[ir.Node], rank: int) -> int | None:
    """The axis along which new tokens are appended to an input, if it is a cache."""
    for node in readers(value):
        if node not in used:
            continue
        if op(node) == "Concat" and node.inputs[0] is value and len(node.inputs) == 2:
            return attribute(node, "axis") % rank
        if any(value in node.inputs[index : index + 1] for index in _PAST_INPUTS.get(node.op_type, ())):
            return 2
        if op(node) in ("Cast", "Identity", "Slice", "Split"):
            for output in node.outputs:
                if (axis := _past_axis(output, used, rank)) is not None:
                    return axis
    return None


def find_pasts(inputs: Iterable[ir.Value], used: set[ir.Node]) -> dict[ir.Value, int]:
    """The inputs that the `used` nodes treat as caches, each with the axis of its tokens."""
    ranks = {value: len(value.shape or ()) for value in inputs}
    return {value: axis for value, rank in ranks.items() if rank >= 3 and (axis := _past_axis(value, used, rank))}


@dataclass(frozen=True)
class Plan:
    """Each input dimension as a sum of numbers and free symbols, and each symbol's size in the three scenarios."""

    dims: dict[ir.Value, list[tuple[Symbol | int, ...]]]
    sizes: dict[Symbol, tuple[int, ...]] = field(default_factory=dict)
    lengths: frozenset[Symbol] = frozenset()  # the symbols that count tokens and may take any size
    pinned: frozenset[ir.Node] = frozenset()

    def scenario(self, index: int) -> dict[Symbol, int]:
        return {symbol: sizes[index] for symbol, sizes in self.sizes.items()}

    def shapes(self, sizes: Sizes) -> dict[ir.Value, Shape]:
        return {
            value: tuple(sum(term if isinstance(term, int) else sizes[term] for term in dim) for dim in dims)
            for value, dims in self.dims.items()
        }

    def tied(self, symbol: Symbol, *terms: Symbol | int) -> Plan:
        dims = {
            value: [tuple(new for old in dim for new in (terms if old == symbol else (old,))) for dim in dims]
            for value, dims in self.dims.items()
        }
        sizes = {other: sizes for other, sizes in self.sizes.items() if other != symbol}
        return replace(self, dims=dims, sizes=sizes, lengths=self.lengths - {symbol})

    def resized(self, sizes: Mapping[Symbol, tuple[int, ...]]) -> Plan:
        return replace(self, sizes={**self.sizes, **sizes}, lengths=self.lengths - set(sizes))

    def with_longest(self, total: int) -> Plan:
        """The long scenario with at most `total` tokens, past and new together."""
        sizes = dict(self.sizes)
        pasts = {
            symbol: total // share for symbol, share in ((PAST, 3), (_KEPT, 5), (DROPPED, 8)) if symbol in self.lengths
        }
        others = (symbol for symbol in sizes if symbol in self.lengths and symbol not in pasts)
        longest = {symbol: total - (total // 3 if pasts else 0) - rank for rank, symbol in enumerate(others)}
        for symbol, size in (longest | pasts | {BATCH: min(_LONG_BATCH, total - 1)}).items():
            if symbol in sizes:
                sizes[symbol] = (*sizes[symbol][:2], max(size, 1))
        return replace(self, sizes=sizes)


def _is_trimmed(past: ir.Value) -> bool:
    joined = [node.outputs[0] for node in readers(past) if op(node) == "Concat"]
    cuts = [node.outputs[0] for value in joined for node in readers(value) if op(node) == "Slice"]
    cuts += [node.outputs[0] for value in cuts for node in readers(value) if op(node) == "Slice"]
    return any(map(leaves_graph, cuts)) and not any(map(leaves_graph, joined))


def _main_input(candidates: list[ir.Value]) -> ir.Value | None:
    """The input whose first axes are the batch and the new tokens."""
    texts = (value for value in candidates if any(word in str(value.name) for word in ("input_ids", "embeds")))
    return next(texts, candidates[0] if candidates else None)


def guess_plan(inputs: Sequence[ir.Value], used: set[ir.Node], *, widen_masks: bool) -> Plan:
    dims: dict[ir.Value, list[tuple[Symbol | int, ...]]]
    dims = {value: [(_symbol(value, axis),) for axis in range(len(value.shape or ()))] for value in inputs}
    pasts = find_pasts(inputs, used)
    masks = [value for value in inputs if is_mask(value)]
    main = _main_input(
        [value for value in inputs if value not in pasts and value not in masks and len(dims[value]) > 1]
    )

    past: tuple[Symbol | int, ...] = ()
    for value in sorted(pasts, key=_is_trimmed, reverse=True):
        if not isinstance(dims[value][pasts[value]][0], int):
            dims[value][pasts[value]] = (_KEPT if _is_trimmed(value) else PAST,)
        past = dims[value][pasts[value]] + (DROPPED,) * _is_trimmed(value)
    plan = Plan(dims)
    if main is not None:
        if not isinstance(batch := dims[main][0][0], int):
            plan = plan.tied(batch, BATCH)
        plan = _tie_to_main_input(plan, main, list(pasts), masks if widen_masks else [], past)

    symbols = dict.fromkeys(term for dims in plan.dims.values() for dim in dims for term in dim)
    free = [symbol for symbol in symbols if not isinstance(symbol, int) and symbol not in (BATCH, PAST)]
    sizes: dict[Symbol, tuple[int, ...]] = {BATCH: (2, 3, 2), PAST: (4, 6, 4)}
    sizes |= {symbol: (3, 5, 3) if rank == 0 else (7 + rank, 11 + 2 * rank, 9) for rank, symbol in enumerate(free)}
    sizes = {symbol: size for symbol, size in sizes.items() if symbol in symbols}
    return replace(plan, sizes=sizes, lengths=frozenset(sizes) - {BATCH})


def _tie_to_main_input(
    plan: Plan, main: ir.Value, pasts: list[ir.Value], masks: list[ir.Value], past: tuple[Symbol | int, ...]
) -> Plan:
    """Caches and masks share the main input's batch, and a mask is as wide as the keys unless its name is another's."""
    dims = plan.dims
    named_elsewhere = {dim for value in dims if value not in masks for dim in dims[value]}
    tokens = dims[main][-2 if len(dims[main]) == 4 else 1]
    for value in pasts + masks:
        first = dims[value][0]
        if not isinstance(first[0], int) and len(dims[value]) != 3 and (value in pasts or first not in named_elsewhere):
            dims[value][0] = dims[main][0]
    for value in masks:
        width = dims[value][-1]
        of_encoder = "encoder" in str(value.name)
        if not isinstance(width[0], int) and not of_encoder and (width not in named_elsewhere or width == tokens):
            dims[value][-1] = past + tokens
    return plan
