"""The shapes of a standard node's results, and what the node demands of the sizes of its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE, REDUCTIONS, Unknown
from ort_attention.analysis.symbolic.elements import scalar, shape_slice
from ort_attention.analysis.symbolic.expressions import Integer, Poly, as_poly, divide, factors, has_kind
from ort_attention.analysis.symbolic.geometry import (
    Dims,
    Reader,
    cuts,
    numbers,
    pads,
    permutation,
    reduced_axes,
    volume,
)
from ort_attention.analysis.symbolic.scalars import whole_number
from ort_attention.graph.reading import attribute, op, operands, optional_input


class Learner(Reader, Protocol):
    opset: int
    residuals: dict[ir.Value, ir.Value]

    def equate(self, a: Integer, b: Integer) -> Integer: ...

    def assume(self, a: Integer, b: Integer, *, unless_one: bool = True) -> Integer: ...

    def require(self, number: Integer) -> None: ...

    def has_dims(self, value: ir.Value) -> bool: ...

    def constant(self, value: ir.Value, limit: int = ...) -> np.ndarray | None: ...


Shape = Sequence[Integer | None]  # None: a size that depends on data
Rule = Callable[[Learner, ir.Node], Sequence[Shape]]


def first(graph: Learner, node: ir.Node) -> Dims:
    return graph.dims(operands(node)[0])


def same(graph: Learner, node: ir.Node) -> list[Shape]:
    return [first(graph, node)]


def _is_ratio(size: Integer) -> bool:
    """One size over another may well be 1."""
    return any(atom.kind == "floor" and not isinstance(atom.args[1], int) for atom in factors(size))


def broadcast(graph: Learner, *shapes: Dims) -> Dims:
    """Two sizes that vary are assumed to be equal, although either might be 1 in some call."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        wide = [size for size in dict.fromkeys(sizes) if size != 1]
        if len(wide) > 1:
            wide = [size for size in wide if not (graph.algebra.proves(1 - size) or _is_ratio(size))] or wide[:1]
        size = wide[0] if wide else 1
        for other in wide[1:]:
            size = graph.assume(size, other)
        result.append(size)
    return tuple(reversed(result))


def _elementwise(graph: Learner, node: ir.Node) -> list[Shape]:
    inputs = sorted(operands(node), key=lambda value: not graph.facts[value].opaque)
    known = [value for value in inputs if graph.has_dims(value)]
    # A residual connection: what an unknown operator adds to it leaves its shape as it is.
    if op(node) == "Add" and len(known) == 1 and not graph.facts[known[0]].from_shapes:
        dims = graph.dims(known[0])
        may_stretch = 1 in dims[1:] or (1 in dims and not graph.facts[known[0]].is_activation)  # as a bias does
        if len(dims) == 3 and not may_stretch:
            inputs, graph.residuals[node.outputs[0]] = known, known[0]
    return [broadcast(graph, *map(graph.dims, inputs))]


def _by_name(number: Integer) -> dict[object, Integer]:
    sizes = (atom for atom in factors(number) if atom.kind == "size" and atom.args[0].is_graph_input())
    return {atom.args[0].shape[atom.args[1]]: as_poly(atom) for atom in sizes}


def _reshape(graph: Learner, node: ir.Node) -> list[Shape]:
    source, target = operands(node)[0], graph.vector(operands(node)[1])
    copies = not attribute(node, "allowzero", 0)
    if not graph.has_dims(source):  # explicit sizes end a stretch of unknown ones, such as routing among experts
        return [[None if size == -1 or (size == 0 and copies) else size for size in target]]
    dims = graph.dims(source)
    target = [dims[axis] if size == 0 and copies else size for axis, size in enumerate(target)]
    if any(has_kind(size, "element") for size in target):
        return [[None if size == -1 or has_kind(size, "element") else size for size in target]]
    before, after = list(dims), []
    for size in target:
        if size in before and size != 0:
            before.remove(size)
        elif size != -1:
            after.append(size)
    have, want = volume(before), volume(after)
    if -1 in target and want != 0 and divide(have, want)[1] != 0:
        # As in keys.view(batch, -1, heads, size), with the batch of another input. The names suggest what to assume.
        own, given = _by_name(have), _by_name(want)
        for name in (name for name in own if name in given):
            graph.assume(own[name], given[name], unless_one=False)
    rest = graph.algebra.floor(have, want) if -1 in target else 1
    graph.equate(have, rest * want)
    return [[rest if size == -1 else size for size in target]]


def _flatten(graph: Learner, node: ir.Node) -> list[Shape]:
    dims, axis = first(graph, node), attribute(node, "axis", 1)
    return [(volume(dims[:axis]), volume(dims[axis:]))]


def _transpose(graph: Learner, node: ir.Node) -> list[Shape]:
    dims = first(graph, node)
    return [[dims[axis] for axis in permutation(node, len(dims))]]


def _squeeze(graph: Learner, node: ir.Node) -> list[Shape]:
    dims, axes = first(graph, node), numbers(graph, node, 1, "axes")
    if not axes:
        return [[dim for dim in dims if dim != 1]]
    for axis in axes:
        graph.equate(dims[axis], 1)
    return [[dim for axis, dim in enumerate(dims) if axis not in axes and axis - len(dims) not in axes]]


def _unsqueeze(graph: Learner, node: ir.Node) -> list[Shape]:
    dims, axes = list(first(graph, node)), numbers(graph, node, 1, "axes") or []
    rank = len(dims) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        dims.insert(axis, 1)
    return [dims]


def _cut(graph: Learner, node: ir.Node) -> list[Shape]:
    shapes = [[cut.size for cut in cuts(graph, value)] for value in node.outputs]
    if node.op_type == "Split":
        axis = attribute(node, "axis", 0)
        graph.equate(first(graph, node)[axis], sum(shape[axis] for shape in shapes))
    return list(shapes)


def _concat(graph: Learner, node: ir.Node) -> list[Shape]:
    shapes = [graph.dims(value) for value in operands(node)]
    axis = range(len(shapes[0]))[attribute(node, "axis")]
    result = list(shapes[0])
    for shape in shapes[1:]:
        pairs = enumerate(zip(result, shape, strict=True))
        result = [a + b if place == axis else graph.equate(a, b) for place, (a, b) in pairs]
    return [result]


def _require_in_range(graph: Learner, indices: ir.Value, size: Integer, *column: int) -> None:
    """The last of the indices that the sizes decide says how long a text may be, or how wide a mask must be."""
    fact, dims = graph.facts[indices], graph.dims(indices)
    if fact.from_shapes and fact.sized and all(graph.algebra.proves(dim - 1) for dim in dims):
        last = graph.element(indices, (*(dim - 1 for dim in dims[: len(dims) - len(column)]), *column))
        if isinstance(last, Poly) and not has_kind(last, "element") and max(map(len, last.terms)) == 1:
            graph.require(size - 1 - last)


def _gather(graph: Learner, node: ir.Node) -> list[Shape]:
    source, indices = map(graph.dims, operands(node))
    axis = range(len(source))[attribute(node, "axis", 0)]
    _require_in_range(graph, operands(node)[1], source[axis])
    return [source[:axis] + indices + source[axis + 1 :]]


def _gather_nd(graph: Learner, node: ir.Node) -> list[Shape]:
    source, indices = map(graph.dims, operands(node))
    batch, depth = attribute(node, "batch_dims", 0), indices[-1]
    if not isinstance(depth, int):
        raise Unknown(f"the rank of what GatherND node '{node.name}' gives varies")
    for column in range(depth):
        _require_in_range(graph, operands(node)[1], source[batch + column], column)
    return [indices[:-1] + source[batch + depth :]]


def matmul(graph: Learner, node: ir.Node) -> list[Shape]:
    def oriented(name: str, value: ir.Value) -> Dims:
        dims = graph.dims(value)
        if attribute(node, f"transBatch{name}"):
            dims = (*dims[1:-1], dims[0], dims[-1])
        return (*dims[:-2], dims[-1], dims[-2]) if attribute(node, f"trans{name}") else dims

    a, b = map(oriented, "AB", operands(node)[:: 3 if node.op_type == "QLinearMatMul" else 1])
    graph.equate(a[-1], b[-2:][0])
    return [broadcast(graph, a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())]


def _einsum(graph: Learner, node: ir.Node) -> Sequence[Shape]:
    inputs, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        return infer_with_onnx(graph, node)
    sizes: dict[str, Dims] = {}
    for letters, value in zip(inputs.replace("...", ".").split(","), operands(node), strict=True):
        dims = graph.dims(value)
        for letter in letters:
            count = len(graph.dims(value)) - len(letters) + 1 if letter == "." else 1
            sizes[letter], dims = broadcast(graph, sizes.get(letter, ()), dims[:count]), dims[count:]
    return [[dim for letter in result.replace("...", ".") for dim in sizes.get(letter, ())]]


def _range(graph: Learner, node: ir.Node) -> list[Shape]:
    start, end, step = (whole_number(scalar(graph, value)) for value in operands(node))
    if start is None or end is None or not isinstance(step, int):
        bounds = [data for value in operands(node) if (data := graph.constant(value)) is not None]
        return [[len(np.arange(*(each.item() for each in bounds))) if len(bounds) == 3 else None]]
    span = graph.algebra.greatest(end - start if step > 0 else start - end, 0)
    return [[graph.algebra.floor(span + abs(step) - 1, abs(step))]]


def _reduction(graph: Learner, node: ir.Node) -> list[Shape]:
    axes, keeps = reduced_axes(graph, node), attribute(node, "keepdims", 1)
    return [[1 if axis in axes else dim for axis, dim in enumerate(first(graph, node)) if keeps or axis not in axes]]


def _sliding(graph: Learner, node: ir.Node) -> list[Shape]:
    batch, channels, *extents = first(graph, node)
    rank, padding, is_transposed = len(extents), attribute(node, "auto_pad", "NOTSET"), node.op_type == "ConvTranspose"
    kernel = attribute(node, "kernel_shape")
    if "Conv" in node.op_type:
        weight = graph.dims(operands(node)[3 if node.op_type == "QLinearConv" else 1])
        groups, kernel = attribute(node, "group", 1), weight[2:]
        graph.equate(channels, weight[0] if is_transposed else weight[1] * groups)
        channels = weight[1] * groups if is_transposed else weight[0]
    margins = attribute(node, "pads", [0] * 2 * rank)
    result: list[Integer | None] = [batch, channels]
    for axis, extent in enumerate(extents):
        stride = attribute(node, "strides", [1] * rank)[axis]
        reach = (kernel[axis] - 1) * attribute(node, "dilations", [1] * rank)[axis] + 1
        reach = 1 if padding.startswith("SAME") else reach - margins[axis] - margins[rank + axis]
        if attribute(node, "ceil_mode") or attribute(node, "output_shape") or (is_transposed and padding != "NOTSET"):
            return list(infer_with_onnx(graph, node))
        if is_transposed:
            result.append((extent - 1) * stride + reach + attribute(node, "output_padding", [0] * rank)[axis])
        else:
            graph.require(extent - reach)
            result.append(graph.algebra.floor(extent - reach, stride) + 1)
    return [result] * len(node.outputs)


def _resize(graph: Learner, node: ir.Node) -> Sequence[Shape]:
    dims: list[Integer | None] = list(source := first(graph, node))
    axes, sizes = attribute(node, "axes", range(len(dims))), optional_input(node, 3)
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch" or graph.opset < 11:
        return infer_with_onnx(graph, node)
    if sizes is not None and graph.dims(sizes) != (0,):
        for axis, size in zip(axes, graph.vector(sizes), strict=True):
            dims[axis] = size
        return [dims]
    given = optional_input(node, 2)
    scales = None if given is None else graph.constant(given)
    for place, axis in enumerate(axes):
        top, bottom = (0, 0) if scales is None else float(scales[place]).as_integer_ratio()
        dims[axis] = graph.algebra.floor(source[axis] * top, bottom) if 0 < bottom <= 64 else None
    return [dims]


def _pad(graph: Learner, node: ir.Node) -> list[Shape]:
    dims = first(graph, node)
    return [[before + dim + after for dim, (before, after) in zip(dims, pads(graph, node, len(dims)), strict=True)]]


def _non_zero(graph: Learner, node: ir.Node) -> list[Shape]:
    data = graph.constant(operands(node)[0])
    return [[len(first(graph, node)), None if data is None else int(np.count_nonzero(data))]]


def _top_k(graph: Learner, node: ir.Node) -> list[Shape]:
    dims = list(first(graph, node))
    dims[attribute(node, "axis", -1)] = attribute(node, "k") or graph.vector(operands(node)[1])[0]
    return [dims, dims]


def infer_with_onnx(graph: Learner, node: ir.Node) -> Sequence[Shape]:
    """The rule for all other operators. ONNX passes a size on by its name."""
    unknown = Unknown(f"the shape of what {op(node)} node '{node.name}' gives is unknown")
    if node.domain or not onnx.defs.has(node.op_type) or node.op_type in ("Loop", "Scan"):
        raise unknown
    types, data, names = {}, {}, dict[Integer, str]()
    for value in operands(node):
        shape = [
            dim if isinstance(dim, int) else names.setdefault(dim, f"size {len(names)}") for dim in graph.dims(value)
        ]
        types[str(value.name)] = onnx.helper.make_tensor_type_proto(int(graph.facts[value].dtype), shape)
        if (constant := graph.constant(value, limit=16)) is not None:
            data[str(value.name)] = onnx.numpy_helper.from_array(constant, value.name)
    try:
        schema = onnx.defs.get_schema(node.op_type, graph.opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise unknown from error
    sizes, shapes = {name: dim for dim, name in names.items()}, []
    for output in node.outputs:
        tensor = found.get(str(output.name), onnx.TypeProto()).tensor_type
        if not tensor.HasField("shape"):
            break
        shapes.append([d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param) for d in tensor.shape.dim])
    return shapes


_SHAPE_KEEPING = (
    *("CastLike", "CumSum", "DequantizeLinear", "Erf", "Gelu", "Identity", "LayerNormalization", "QuantizeLinear"),
    *("RMSNormalization", "ScatterElements", "ScatterND", "Sigmoid", "SimplifiedLayerNormalization", "Softmax"),
    *("Trilu", "Swish"),
)

RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(_SHAPE_KEEPING, same),
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool", "QLinearConv"), _sliding),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"), matmul),
    **dict.fromkeys(("Slice", "Split"), _cut),
    "Concat": _concat,
    "ConstantOfShape": lambda graph, node: [graph.vector(operands(node)[0])],
    "DynamicQuantizeLinear": lambda graph, node: [first(graph, node), (), ()],
    "Einsum": _einsum,
    "Expand": lambda graph, node: [broadcast(graph, tuple(graph.vector(operands(node)[1])), first(graph, node))],
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda graph, node: [graph.dims(operands(node)[1])],
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda graph, node: [[len(shape_slice(node, first(graph, node)))]],
    "Size": lambda graph, node: [()],
    "Squeeze": _squeeze,
    "Tile": lambda graph, node: [
        [a * b for a, b in zip(first(graph, node), graph.vector(operands(node)[1]), strict=True)]
    ],
    "TopK": _top_k,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
