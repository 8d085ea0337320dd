"""One element of a node's result, in terms of the elements of its inputs. A rule gives None for what it cannot say."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE
from ort_attention.analysis.symbolic.expressions import Call, Expr, Integer, has_kind
from ort_attention.analysis.symbolic.geometry import (
    Index,
    Reader,
    broadcast_index,
    cuts,
    pads,
    permutation,
    reduced_axes,
    reshaped_index,
    volume,
)
from ort_attention.analysis.symbolic.scalars import elementwise, from_number
from ort_attention.graph.reading import attribute, operands, optional_input

Rule = Callable[[Reader, ir.Node, ir.Value, Index], Expr | None]
_MAX_REDUCED = 8
_FOLDS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def _broadcast(reader: Reader, value: ir.Value, index: Index) -> Expr:
    return reader.element(value, broadcast_index(index, reader.dims(value)))


def scalar(reader: Reader, value: ir.Value) -> Expr:
    return reader.element(value, (0,) * len(reader.dims(value)))


def _call(reader: Reader, op_type: str, dtype: ir.DataType, *arguments: Expr) -> Expr:
    call = Call(op_type, (), (dtype,) * len(arguments), ir.node(op_type, []))
    return elementwise(reader.algebra, call, dtype, arguments)


def _elementwise(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    dtype, inputs = reader.facts[value].dtype, operands(node)
    if node.op_type == "CastLike":
        node, inputs = ir.node("Cast", [], {"to": int(dtype)}), inputs[:1]
    attributes = tuple((name, each.value) for name, each in node.attributes.items())
    call = Call(node.op_type, attributes, tuple(reader.facts[each].dtype for each in inputs), node)
    return elementwise(reader.algebra, call, dtype, [_broadcast(reader, each, index) for each in inputs])


def _clip(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    result = reader.element(operands(node)[0], index)
    for op_type, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
        if bound is not None:
            result = _call(reader, op_type, reader.facts[value].dtype, result, scalar(reader, bound))
    return None if node.attributes else result


def _reshape(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    source = operands(node)[0]
    return reader.element(source, reshaped_index(reader.algebra, index, reader.dims(value), reader.dims(source)))


def _transpose(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    order = permutation(node, len(index))
    return reader.element(operands(node)[0], tuple(index[order.index(axis)] for axis in range(len(index))))


def _cut(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    pairs = zip(cuts(reader, value), index, strict=True)
    return reader.element(operands(node)[0], tuple(cut.start + cut.step * at for cut, at in pairs))


def _tile(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    pairs = zip(index, reader.dims(source := operands(node)[0]), strict=True)
    return reader.element(source, tuple(at - dim * reader.algebra.floor(at, dim) for at, dim in pairs))


def _concat(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    algebra, axis = reader.algebra, attribute(node, "axis") % len(index)
    parts, at = [], index[axis]
    for source in operands(node):
        size = reader.dims(source)[axis]
        if size != 0 and (within := algebra.at_least(size - 1, at)) != 0:
            parts.append((within, reader.element(source, (*index[:axis], at, *index[axis + 1 :]))))
            if within == 1:
                break
        at -= size
    result = parts.pop()[1] if parts else None
    for within, part in reversed(parts):
        result = None if result is None else algebra.where(within, part, result)
    return result


def _pad(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    if attribute(node, "mode", "constant") != "constant":
        return None
    algebra, source, fill = reader.algebra, operands(node)[0], optional_input(node, 2)
    index = tuple(at - before for at, (before, _) in zip(index, pads(reader, node, len(index)), strict=True))
    margins = [each for at, dim in zip(index, reader.dims(source), strict=True) for each in (at, dim - 1 - at)]
    zero = from_number(algebra, attribute(node, "value", 0), reader.facts[value].dtype)
    inside = algebra.all(*(algebra.at_least(each, 0) for each in margins))
    return algebra.where(inside, reader.element(source, index), zero if fill is None else scalar(reader, fill))


def _picked(reader: Reader, source: ir.Value, index: list[Expr], picked: range) -> Expr:
    """A Gather counts a negative index from the end, and so does an element that is not looked into."""
    algebra, dims = reader.algebra, reader.dims(source)
    at = [algebra.integer(each) for each in index]
    for axis in picked:
        if algebra.proves(-at[axis] - 1):
            at[axis] += dims[axis]
        elif not algebra.proves(at[axis]):
            return algebra.opaque("element", source, *at, dtype=reader.facts[source].dtype)
    return reader.element(source, tuple(at))


def _gather(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    source, indices = operands(node)
    axis = attribute(node, "axis", 0) % len(reader.dims(source))
    end = axis + (1 if node.op_type == "GatherElements" else len(reader.dims(indices)))
    pick = reader.element(indices, index if node.op_type == "GatherElements" else index[axis:end])
    return _picked(reader, source, [*index[:axis], pick, *index[end:]], range(axis, axis + 1))


def _gather_nd(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    source, indices = operands(node)
    *outer, depth = reader.dims(indices)
    if not isinstance(depth, int):
        return None
    batch = attribute(node, "batch_dims", 0)
    picks = [reader.element(indices, (*index[: len(outer)], column)) for column in range(depth)]
    return _picked(reader, source, [*index[:batch], *picks, *index[len(outer) :]], range(batch, batch + depth))


def _scatter_nd(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    """An assignment to a box of adjacent elements."""
    algebra, (source, indices, updates) = reader.algebra, operands(node)
    *extents, depth = reader.dims(indices)
    if depth != len(extents) or attribute(node, "reduction", "none") != "none":
        return None
    anywhere = [algebra.index(f"update {axis}", extent) for axis, extent in enumerate(extents)]
    local: list[Integer] = []
    for axis, at in enumerate(anywhere):
        start = algebra.integer(reader.element(indices, (*anywhere, axis))) - at
        if has_kind(start, "index", "element") or not algebra.proves(start):
            return None
        local.append(index[axis] - start)
    margins = [each for at, extent in zip(local, extents, strict=True) for each in (at, extent - 1 - at)]
    inside = algebra.all(*(algebra.at_least(each, 0) for each in margins))
    return algebra.where(inside, reader.element(updates, (*local, *index[len(local) :])), reader.element(source, index))


def _trilu(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    algebra, diagonal = reader.algebra, optional_input(node, 1)
    above = index[-1] - index[-2] - (0 if diagonal is None else algebra.integer(scalar(reader, diagonal)))
    kept = algebra.at_least(above if attribute(node, "upper", 1) else -above, 0)
    zero = from_number(algebra, 0, reader.facts[value].dtype)
    return algebra.where(kept, reader.element(operands(node)[0], index), zero)


def _range(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    if not reader.facts[value].dtype.is_integer():
        return None
    start, _, step = (reader.algebra.integer(scalar(reader, each)) for each in operands(node))
    return start + step * index[0]


def _cumulative_sum(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    """Of all zeros or all ones."""
    algebra, (source, given) = reader.algebra, operands(node)
    if not reader.facts[value].dtype.is_integer() or not isinstance(axis := scalar(reader, given), int):
        return None
    anywhere = list(index)
    anywhere[axis] = algebra.index("summand", reader.dims(source)[axis])
    summand = reader.element(source, tuple(anywhere))
    before = reader.dims(source)[axis] - 1 - index[axis] if attribute(node, "reverse", 0) else index[axis]
    count = before + 1 - attribute(node, "exclusive", 0)
    return next((each * count for each in (0, 1) if algebra.implies(1, algebra.equal(summand, each))), None)


def _outer_product(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    a, b = operands(node)
    if min(len(reader.dims(a)), len(reader.dims(b))) < 2 or reader.dims(a)[-1] != 1:
        return None
    return _call(reader, "Mul", reader.facts[value].dtype, _broadcast(reader, a, index), _broadcast(reader, b, index))


def _constant_of_shape(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr:
    fill = attribute(node, "value")
    return from_number(reader.algebra, 0 if fill is None else fill.numpy().reshape(()), reader.facts[value].dtype)


def shape_slice(node: ir.Node, dims: Index) -> Index:
    """What a Shape node gives."""
    return dims[attribute(node, "start", 0) : attribute(node, "end")]


def _shape(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    dims = shape_slice(node, reader.dims(operands(node)[0]))
    return dims[index[0]] if isinstance(index[0], int) and 0 <= index[0] < len(dims) else None


def reduced_index(reader: Reader, node: ir.Node, index: Index, along: Index) -> Index:
    """The index in a reduction's input that lies at `along` on the reduced axes."""
    axes, result = reduced_axes(reader, node), list(index)
    for axis, at in zip(axes, along, strict=True):
        result[axis : axis + attribute(node, "keepdims", 1)] = [at]
    return tuple(result)


def _reduction(reader: Reader, node: ir.Node, value: ir.Value, index: Index) -> Expr | None:
    """Of a few integers, as shape code has them."""
    source, dtype = operands(node)[0], reader.facts[value].dtype
    sizes = [reader.dims(source)[axis] for axis in reduced_axes(reader, node)]
    counts = [size for size in sizes if isinstance(size, int)]
    if len(counts) < len(sizes) or not 0 < math.prod(counts) <= (_MAX_REDUCED if dtype.is_integer() else 1):
        return None
    places = (reduced_index(reader, node, index, along) for along in itertools.product(*map(range, counts)))
    result, *others = (reader.element(source, place) for place in places)
    for other in others:
        result = _call(reader, _FOLDS[node.op_type], dtype, result, other)
    return result


RULES: dict[str, Rule] = {
    **dict.fromkeys([*ELEMENTWISE, "CastLike"], _elementwise),
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(("Slice", "Split"), _cut),
    **dict.fromkeys(_FOLDS, _reduction),
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "CumSum": _cumulative_sum,
    "Expand": lambda reader, node, value, index: _broadcast(reader, operands(node)[0], index),
    "GatherND": _gather_nd,
    "MatMul": _outer_product,
    "Pad": _pad,
    "Range": _range,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": lambda reader, node, value, index: volume(reader.dims(operands(node)[0])),
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
}
