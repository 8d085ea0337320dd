"""Which nodes treat each token separately, and from which of their inputs' axes they take its row."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE, REDUCTIONS
from ort_attention.analysis.symbolic import Shapes, Unknown
from ort_attention.analysis.symbolic.geometry import cuts, permutation, reduced_axes
from ort_attention.analysis.token_rows.grid import RESHAPES, Axes, Grid
from ort_attention.analysis.token_rows.routing import routed_sources
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.reading import MICROSOFT, attribute, op, operands, optional_input

# For an axis of the output, the axis of an input that runs along with it. An axis that the node mixes has no entry.
AxisMap = dict[int, int]
# The inputs that may hold rows, by position. The node reads all of each other input for every token.
Rule = Callable[[Shapes, ir.Node], dict[int, AxisMap]]

# These round each value to a scale that the values of all tokens decide.
QUANTISERS = ("DynamicQuantizeLinear", f"{MICROSOFT}.DynamicQuantizeMatMul")


def _rank(shapes: Shapes, node: ir.Node) -> int:
    return len(shapes.dims(node.outputs[0]))


def _all_but(shapes: Shapes, node: ir.Node, mixed: Iterable[int] = ()) -> AxisMap:
    rank = _rank(shapes, node)
    return {axis: axis for axis in set(range(-rank, 0)) - {axis % rank - rank for axis in mixed}}


def _elementwise(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    return dict.fromkeys(range(len(node.inputs)), _all_but(shapes, node))


def _first_only(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    return {0: _all_but(shapes, node)}


def _over_features(*positions: int) -> Rule:
    return lambda shapes, node: dict.fromkeys(positions, _all_but(shapes, node, [-1]))


def _from_axis_on(shapes: Shapes, node: ir.Node, axis: int) -> AxisMap:
    rank = _rank(shapes, node)
    return _all_but(shapes, node, range(axis % rank, rank))


def _norm(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    return dict.fromkeys(range(3), _from_axis_on(shapes, node, attribute(node, "axis", -1)))


def _softmax(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    if shapes.opset < 13:
        return {0: _from_axis_on(shapes, node, attribute(node, "axis", 1))}
    return {0: _all_but(shapes, node, [attribute(node, "axis", -1)])}


def _along_axis(default: int, *positions: int) -> Rule:
    return lambda shapes, node: dict.fromkeys(positions, _all_but(shapes, node, [attribute(node, "axis", default)]))


def _by_elements(*positions: int) -> Rule:
    """GatherElements and ScatterElements, whose operands do not broadcast, and may be shorter than the data."""

    def rule(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
        dims = [shapes.dims(value) for value in operands(node)]
        uneven = [axis for axis, sizes in enumerate(zip(*dims, strict=True)) if len(set(sizes)) > 1]
        return dict.fromkeys(positions, _all_but(shapes, node, [attribute(node, "axis", 0), *uneven]))

    return rule


def _concat(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    return dict.fromkeys(range(len(node.inputs)), _all_but(shapes, node, [attribute(node, "axis")]))


def _slice(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """An axis whose end is taken still runs along: those are the new tokens."""
    pairs = enumerate(zip(cuts(shapes, node.outputs[0]), shapes.dims(operands(node)[0]), strict=True))
    return {0: _all_but(shapes, node, [i for i, (cut, dim) in pairs if cut.step != 1 or cut.start + cut.size != dim])}


def _keeping(axes: list[int], rank: int) -> AxisMap:
    """The output has these axes of an input of `rank`."""
    return {place - len(axes): axis - rank for place, axis in enumerate(axes)}


def _transpose(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    return {0: _keeping(permutation(node, _rank(shapes, node)), _rank(shapes, node))}


def _reduction(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    rank = len(shapes.dims(operands(node)[0]))
    axes = [attribute(node, "axis", 0) % rank] if node.op_type.startswith("Arg") else reduced_axes(shapes, node)
    if attribute(node, "keepdims", 1):
        return {0: _all_but(shapes, node, axes)}
    return {0: _keeping([axis for axis in range(rank) if axis not in axes], rank)}


def _gather(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """Either the indices have the rows, as in an embedding, or the data has."""
    rank, picks = (len(shapes.dims(value)) for value in operands(node)[:2])
    after = rank - 1 - attribute(node, "axis", attribute(node, "gather_axis", 0)) % rank
    if picks > 1:
        return {1: {axis - after: axis for axis in range(-picks, 0)}}
    before = {axis + 1 - picks: axis for axis in range(-rank, -after - 1)}
    return {0: before | {axis: axis for axis in range(-after, 0)}} if not node.domain else {}


def _gather_nd(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """A look-up in a table, by indices that have the rows."""
    picks, rank = len(shapes.dims(operands(node)[1])), _rank(shapes, node)
    return {} if attribute(node, "batch_dims") else {1: {axis - rank: axis - picks for axis in range(picks - 1)}}


def _scatter_nd(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """Of whole slices of the first axis, as an assignment to a slice is exported."""
    return dict.fromkeys((0, 2), _all_but(shapes, node, [0])) if shapes.dims(operands(node)[1])[1:] == (1,) else {}


def _one_hot(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    rank = _rank(shapes, node)
    kept = [axis for axis in range(-rank, 0) if axis != attribute(node, "axis", -1) % rank - rank]
    return {0: dict(zip(kept, range(1 - rank, 0), strict=True))}


def _product(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """Of rows with a matrix, or with a stack of matrices that is the same for all tokens."""
    weight = shapes.dims(operands(node)[1])
    if len(weight) < 2 or any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB")):
        return {}
    if op(node) == "MatMulInteger" and (zero := optional_input(node, 2)) and set(shapes.dims(zero)) - {1}:
        return {}
    stacked = [axis for axis in range(-len(weight), -2) if weight[axis] != 1]
    return dict.fromkeys((0, 2) if op(node) == "Gemm" else (0,), _all_but(shapes, node, [-1, *stacked]))


def _integer_product(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    parameters = filter(None, (optional_input(node, position) for position in (2, 4)))
    return {} if any(set(shapes.dims(each)) - {1} for each in parameters) else _product(shapes, node)


def _quantise(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    scale = shapes.dims(operands(node)[1])
    if len(scale) > 1:
        return {}
    return {0: _all_but(shapes, node, [attribute(node, "axis", 1)] * (scale not in ((), (1,))))}


def _rotary(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """Each token's position or angles must be given, or its place in the tensor would count."""
    batch, positions = -_rank(shapes, node), optional_input(node, 1)
    turned = {position: {batch: batch, -2: -2} for position in (0, 4)}
    if positions is None:
        return turned | {position: {batch: -3, -2: -2} for position in (2, 3, 5)}
    return turned | {1: {batch: -2, -2: -1}} if shapes.dims(positions)[1:] not in ((), (1,)) else {}


def _experts(shapes: Shapes, node: ir.Node) -> dict[int, AxisMap]:
    """The router's scores have one axis for all tokens, whatever the input has."""
    rank = _rank(shapes, node)
    return {0: _all_but(shapes, node, [-1]), 1: dict.fromkeys(range(-rank, -1), -2)}


_ACTIVATIONS = (
    *("Celu", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Mish", "PRelu", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "Tanh", "Mean", "Sum", "IsInf", "IsNaN", "Log", "Round"),
    *(f"{MICROSOFT}.{name}" for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")),
)
_SKIP_NORMS = (f"{MICROSOFT}.SkipLayerNormalization", f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
_RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, *_ACTIVATIONS), _elementwise),
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin", "ReduceL1", "ReduceLogSumExp"), _reduction),
    **dict.fromkeys(("CastLike", "DynamicQuantizeLinear", "Expand", "Tile"), _first_only),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantise),
    **dict.fromkeys(("Gather", f"{MICROSOFT}.GatherBlockQuantized"), _gather),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger", f"{MICROSOFT}.FusedMatMul", QUANTISERS[1]), _product),
    **dict.fromkeys((f"{MICROSOFT}.MatMulBnb4", f"{MICROSOFT}.MatMulNBits"), _over_features(0)),
    **dict.fromkeys((*_SKIP_NORMS, f"{DOMAIN}.AddNorm"), _over_features(0, 1)),
    **dict.fromkeys((f"{MICROSOFT}.MoE", f"{MICROSOFT}.QMoE"), _experts),
    "Concat": _concat,
    "GatherElements": _by_elements(0, 1),
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "LpNormalization": _along_axis(-1, 0),
    "ScatterElements": _by_elements(0, 1, 2),
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _along_axis(0, 0),
    "TopK": _along_axis(-1, 0),
    "Transpose": _transpose,
    f"{DOMAIN}.BiasActivation": _over_features(0, 2),
    f"{DOMAIN}.RotaryEmbedding": _rotary,
    f"{MICROSOFT}.MatMulIntegerToFloat": _integer_product,
}


def _reshaped(grid: Grid, node: ir.Node, axes: Axes) -> dict[int, Axes] | None:
    source, result = operands(node)[0], node.outputs[0]
    found = grid.axes(source)
    if found is None or found.listing is not axes.listing or grid.strides(source, found) != grid.strides(result, axes):
        return None
    return {0: found}


def _appended(grid: Grid, node: ir.Node, axes: Axes) -> dict[int, Axes] | None:
    """New rows after those of a cache."""
    is_last = grid.size(operands(node)[-1], axes.token) == grid.length and not axes.is_flat
    return {len(node.inputs) - 1: axes} if is_last and grid.length != grid.keys else None


def _is_stack(grid: Grid, value: ir.Value, axes: Axes) -> bool:
    return grid.fits(value, axes) and len(grid.shapes.dims(value)) > 1


def row_sources(grid: Grid, node: ir.Node, axes: Axes) -> dict[int, Axes] | None:
    """The inputs, by position, from whose rows the node makes the same token's row on `axes`. None if it mixes them."""
    try:
        if routed := routed_sources(grid, node, axes):
            return routed
        if op(node) == "MatMul" and (axes.token < -2 and axes.batch < -2):  # each token has matrices of its own
            return dict.fromkeys((0, 1), axes) if all(_is_stack(grid, x, axes) for x in operands(node)) else None
        if op(node) in RESHAPES:
            return _reshaped(grid, node, axes)
        if op(node) == "Concat" and axes.token not in _concat(grid.shapes, node)[0]:
            return _appended(grid, node, axes)
        maps = _RULES[op(node)](grid.shapes, node) if op(node) in _RULES else {}
    except Unknown:
        return None
    sources = {}
    for position, axis_map in maps.items():
        if (value := optional_input(node, position)) is None:
            continue
        if axes.batch not in axis_map or axes.token not in axis_map:
            return None
        sources[position] = axes._replace(batch=axis_map[axes.batch], token=axis_map[axes.token])
        if sources[position].is_flat and not axes.is_flat:
            sources[position] = sources[position]._replace(batch_is_inner=axes.token < axes.batch)
        if not grid.fits(value, sources[position]):
            return None
    return sources or None
