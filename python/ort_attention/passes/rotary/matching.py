"""Recognises a rotary embedding by multiplying it out.

However it is spelled, each element ends up as a sum of terms, sign * x[somewhere] * table[somewhere]. It is a
rotation if the terms of each pair of channels are (x c - y s, y c + x s).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import product, static
from ort_attention.analysis.views import RESHAPES, Array, View, compact, pull, same
from ort_attention.graph.reading import MICROSOFT, attribute, op, operands, optional_input
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layout import (
    Source,
    Stop,
    Tokens,
    cast_source,
    scaling,
    sources,
    walk_back,
)

ROTARY_NODES = ("RotaryEmbedding", f"{MICROSOFT}.RotaryEmbedding")
_KNOWN_ATTRIBUTES = {"interleaved", "num_heads", "rotary_embedding_dim", "scale", "is_packed_batching"}
_MAX_TERMS = 16
_MAX_STEPS = 48
_MOVES = (*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Cast", "Neg")


@dataclass(frozen=True, eq=False)
class Rotation:
    unrotated: View
    interleaved: bool
    cos: Source  # its scale is a sign
    sin: Source
    nodes: frozenset[ir.Node]

    @property
    def width(self) -> int:
        return 2 * self.cos.layout.features.size

    def turns_like(self, other: Rotation, context: Context) -> bool:
        tokens = self.cos.layout.tokens
        theirs = other.cos.layout.tokens
        is_shared = not any("batch" in each.layout.factors for each in (self.cos, self.sin, other.cos, other.sin))
        if (self.width, self.interleaved, tokens.length) != (other.width, other.interleaved, theirs.length):
            return False
        if tokens.batch != theirs.batch and not is_shared:
            return False
        return all(
            same(*(table.scale * context.fingerprints(table.layout.view(tokens)) for table in pair))
            for pair in ((self.cos, other.cos), (self.sin, other.sin))
        )


@dataclass(frozen=True, eq=False)
class _Term:
    x: View
    sign: Array  # per head and channel; 0 where the term is absent
    table: View | None = None


def _origin(context: Context, value: ir.Value) -> ir.Value:
    while node := value.producer():
        if op(node) in _MOVES:
            value = operands(node)[0]
        elif step := scaling(context.survey, node):
            value = step[0]
        else:
            break
    return value


def _table_likeness(context: Context, value: ir.Value) -> tuple[int, bool, int]:
    """Of two factors the table is the smaller or, with one head, the one that comes from angles or a look-up."""
    origin, survey, size = _origin(context, value), context.survey, context.frame.typical
    is_made_so = survey.facts[origin].from_shapes or op(origin.producer()).startswith(("Cos", "Sin", "Gather"))
    return -size(product(*survey.dims(value))), is_made_so, -size(product(*survey.dims(origin)))


def _expand_product(context: Context, term: _Term, node: ir.Node) -> list[_Term] | None:
    x, factor = sorted(operands(node), key=lambda value: _table_likeness(context, value))
    table = term.x.operand(factor)
    if (data := context.survey.constant(factor)) is not None:
        signs = compact(data[table.at].astype(np.float64) + context.frame.zero)
        if signs.shape[0] == 1 and same(np.abs(signs), 1):
            return [_Term(term.x.operand(x), term.sign * signs, term.table)]
    return [_Term(term.x.operand(x), term.sign, table)] if term.table is None else None


def _expand_permutation(context: Context, term: _Term, node: ir.Node) -> list[_Term] | None:
    """A product with a matrix that only swaps channels and signs."""
    x, matrix = operands(node)
    data = context.survey.constant(matrix, limit=256 * 256)
    if data is None or data.ndim != 2 or not np.isin(data, (-1, 0, 1)).all() or (np.abs(data).sum(axis=0) != 1).any():
        return None
    channel = compact(term.x.at[-1])
    if channel.shape[0] > 1:
        return None
    source = np.abs(data).argmax(axis=0)[channel]
    return [_Term(term.x.moved(x, -1, source), term.sign * data[source, channel].astype(np.int64), term.table)]


def _node_tables(context: Context, node: ir.Node, token_axis: int) -> list[ir.Value]:
    """A RotaryEmbedding node's cos and sin, with a row for each token."""
    build, inputs = context.build, operands(node)
    tables, ids = (inputs[1:3], optional_input(node, 3)) if op(node) == ROTARY_NODES[0] else (inputs[2:4], inputs[1])
    if ids is None:
        return tables
    if len(context.survey.dims(ids)) < 2:
        ids = build("Add", ids, build.count(build.dimension(inputs[0], token_axis)))
    return [build("Gather", table, ids) for table in tables]


def _expand_rotary_node(context: Context, term: _Term, node: ir.Node) -> list[_Term] | None:
    if term.table is not None or len(node.inputs) > 4 or not set(node.attributes) <= _KNOWN_ATTRIBUTES:
        return None
    x = term.x.operand(operands(node)[0])
    token_axis = len(x.at) - 2
    cos, sin = _node_tables(context, node, token_axis)
    size, columns = static(x.dims[-1]), static(context.survey.dims(cos)[-1])
    if size is None or columns is None:
        return None
    if token_axis == 1:
        size = size // heads if (heads := attribute(node, "num_heads", 0)) else 2 * columns
    half = (attribute(node, "rotary_embedding_dim", 0) or size) // 2
    channel = compact(x.at[-1] % size)
    turned = channel < 2 * half
    interleaved = attribute(node, "interleaved", 0)
    second, column = (channel % 2, channel // 2 % half) if interleaved else (channel // half % 2, channel % half)
    partner = x.moved(x.value, -1, x.at[-1] + turned * (1 - 2 * second) * (1 if interleaved else half))
    rows = View(x.frame, cos, (x.at[0], x.at[token_axis], column))
    return [
        _Term(x, term.sign * turned, rows.operand(cos)),
        _Term(partner, term.sign * turned * (2 * second - 1), rows.operand(sin)),
        _Term(x, term.sign * ~turned),
    ]


def _expand(context: Context, term: _Term, dtype: ir.DataType) -> list[_Term] | None:
    """The same term, one node earlier."""
    view, node = term.x, term.x.value.producer()
    if node is None:
        return None
    if parts := pull(view):
        return [_Term(part, term.sign * compact(where), term.table) for part, where in parts]
    if (source := cast_source(context.survey, view.value, dtype)) is not None:
        return [replace(term, x=view.operand(source))]
    if op(node) in ("Add", "Sub", "Neg"):
        signs = {"Add": (1, 1), "Sub": (1, -1), "Neg": (-1,)}[op(node)]
        return [_Term(view.operand(v), term.sign * s, term.table) for v, s in zip(operands(node), signs, strict=True)]
    if op(node) == "Mul":
        return _expand_product(context, term, node)
    if op(node) == "MatMul":
        return _expand_permutation(context, term, node)
    return _expand_rotary_node(context, term, node) if op(node) in ROTARY_NODES else None


def _multiply_out(context: Context, view: View, dtype: ir.DataType) -> tuple[list[_Term], set[ir.Node]] | None:
    """Expand the latest value first, until all terms refer to one."""
    terms = [_Term(view, view.frame.zero + 1)]
    nodes: set[ir.Node] = set()
    for _ in range(_MAX_STEPS):
        latest = max((term.x.value for term in terms), key=context.survey.depth)
        if all(term.x.value is latest for term in terms) and sum(term.table is not None for term in terms) > 1:
            return terms, nodes
        expanded = [_expand(context, term, dtype) if term.x.value is latest else [term] for term in terms]
        if None in expanded or (node := latest.producer()) is None:
            return None
        nodes.add(node)
        terms = [term for parts in expanded for term in parts or () if term.sign.any()]
        if not 0 < len(terms) <= _MAX_TERMS:
            return None
    return None


def _channels(array: Array, chosen: Array) -> Array:
    return array if array.shape[-1] == 1 else array[..., chosen]


def _covering(terms: list[_Term], channels: Array) -> list[_Term] | None:
    """The terms of these channels, cut down to them, if all the channels have the same ones."""
    found = []
    for term in terms:
        sign = compact(_channels(term.sign, channels))
        if sign.size > 1:
            return None
        if sign.item():
            x, table = (
                view and replace(view, at=tuple(compact(_channels(each, channels)) for each in view.at))
                for view in (term.x, term.table)
            )
            assert x is not None
            found.append(_Term(x, sign, table))
    return found


def _pair_up(context: Context, terms: list[_Term], low: Array, high: Array) -> tuple[_Term, _Term] | None:
    """The terms x c and -y s of the first channel of each pair, if the second is y c + x s."""
    first, second = _covering(terms, low), _covering(terms, high)
    if not first or not second or len(first) != 2 or len(second) != 2:
        return None
    labels = {term: term.sign * context.fingerprints(term.table) for term in first + second if term.table}
    if len(labels) != 4:
        return None
    for xc, ys in (first, first[::-1]):
        for yc, xs in (second, second[::-1]):
            tables_agree = same(labels[xc], labels[yc]) and same(labels[ys], -labels[xs])
            if tables_agree and all(map(same, xc.x.at + ys.x.at, xs.x.at + yc.x.at)):
                return xc, ys
    return None


def _table(context: Context, term: _Term, sign: int, tokens: Tokens, half: int, dtype: ir.DataType) -> Source | None:
    assert term.table is not None
    view = term.table
    if any(each.shape[1] > 1 for each in view.at):  # a copy for each head, which must then all be the same
        if compact(context.fingerprints(view)).shape[1] > 1:
            return None
        view = replace(view, at=tuple(each[:, :1] for each in view.at))
    stops = walk_back(context.survey, Stop(view, sign * term.sign.item()), dtype, scaled=False)
    found = sources(context.survey, stops, tokens, (1, half), dtype, shared=True)
    return next((source for source in found if not source.layout.is_folded), None)


def find_rotation(context: Context, view: View, tokens: Tokens, size: int, dtype: ir.DataType) -> Rotation | None:
    """The rotation that gives the elements of `view`, heads of `size` channels, if there is one."""
    if (expanded := _multiply_out(context, view, dtype)) is None:
        return None
    terms, nodes = expanded
    channels = np.arange(size)
    turned = sum(np.abs(term.sign) for term in terms if term.table) + np.zeros(size)
    half = int(np.count_nonzero(turned[0, 0])) // 2
    rest = _covering(terms, channels[2 * half :]) if 2 * half < size else []
    if half == 0 or rest is None or len(rest) != (2 * half < size) or any(t.table or t.sign != 1 for t in rest):
        return None
    pairs = channels[: 2 * half]
    for interleaved, low, high in ((False, pairs[:half], pairs[half:]), (True, pairs[::2], pairs[1::2])):
        if (pair := _pair_up(context, terms, low, high)) is None:
            continue
        cos, sin = (_table(context, term, sign, tokens, half, dtype) for term, sign in zip(pair, (1, -1), strict=True))
        if cos and sin:
            parts = [
                (term.x, where) for term, where in zip([*pair, *rest], (low, high, channels[2 * half :]), strict=False)
            ]
            return Rotation(_joined(parts, size), interleaved, cos, sin, frozenset(nodes))
    return None


def _joined(parts: list[tuple[View, Array]], size: int) -> View:
    """Views of some channels each, as one."""
    at = []
    for coordinates in zip(*(view.at for view, _ in parts), strict=True):
        rows = np.broadcast_shapes(*(each.shape[:2] for each in coordinates))
        joined = np.empty((*rows, size), np.int64)
        for each, (_, channels) in zip(coordinates, parts, strict=True):
            joined[..., channels] = each
        at.append(compact(joined))
    return replace(parts[0][0], at=tuple(at))
