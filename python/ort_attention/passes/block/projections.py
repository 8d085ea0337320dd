"""Reads products with a weight matrix, in float or quantised, and makes one of several that share their input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import product, static
from ort_attention.analysis.symbolic.geometry import cuts
from ort_attention.files.tensors import LARGE_BYTES, JoinedTensor
from ort_attention.graph.reading import MICROSOFT, attribute, constant_of, made_by, op, operands, optional_input
from ort_attention.passes.block.site import Site


@dataclass(frozen=True)
class _Form:
    """The inputs of an operator that have a part for each column of its result."""

    matrices: tuple[int, ...]
    vectors: tuple[int, ...] = ()  # or one number for all columns
    bias: int | None = None


_NBITS = f"{MICROSOFT}.MatMulNBits"
_FORMS = {
    "MatMul": _Form((1,)),
    "Gemm": _Form((1,), bias=2),
    "MatMulInteger": _Form((1,), (3,)),
    f"{MICROSOFT}.DynamicQuantizeMatMul": _Form((1,), (2, 3), 4),
    f"{MICROSOFT}.MatMulIntegerToFloat": _Form((1,), (3, 5), 6),
    _NBITS: _Form((1, 2, 3), bias=5),
}


@dataclass(frozen=True, eq=False)
class Projection:
    """`node(...) * input_scale * weight_scale + bias`."""

    node: ir.Node
    width: int
    scales: tuple[ir.Value, ir.Value] | None = None  # of the input and of the weights, after an integer product
    bias: ir.Value | None = None
    inner: tuple[ir.Value, ...] = ()  # the results on the way

    @property
    def form(self) -> _Form:
        return _FORMS[op(self.node)]

    @property
    def matrices(self) -> list[ir.Value]:
        return [_origin(value) for slot in self.form.matrices if (value := optional_input(self.node, slot))]


@dataclass(frozen=True, eq=False)
class Columns:
    """Each token's features are these columns of its row in `source`."""

    source: ir.Value
    picked: np.ndarray
    width: int  # of a row
    path: tuple[ir.Value, ...] = ()  # from the value that was asked about, up to the source

    @property
    def is_whole(self) -> bool:
        return np.array_equal(self.picked, np.arange(self.width))


def _origin(value: ir.Value) -> ir.Value:
    while (node := made_by(value, "Identity")) is not None:
        value = operands(node)[0]
    return value


def users(weight: ir.Value) -> set[ir.Node]:
    copies = (users(node.outputs[0]) if op(node) == "Identity" else {node} for node in weight.consumers())
    return set().union(*copies)


def _earlier(site: Site, columns: Columns) -> Columns | None:
    survey, value = site.survey, columns.source
    node = made_by(value, "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather")
    if node is None or node.graph is not site.graph or not survey.has_dims(source := operands(node)[0]):
        return None
    columns = replace(columns, source=source, path=(*columns.path, value))
    if op(node) not in ("Slice", "Split", "Gather"):
        return columns
    old, new = survey.dims(source), survey.dims(value)
    first = next((axis for axis in range(len(new))[::-1] if product(*new[axis:]) == columns.width), None)
    if first is None or len(sizes := [dim for dim in old[first:] if isinstance(dim, int)]) < len(old[first:]):
        return None
    row = np.arange(math.prod(sizes)).reshape(sizes)
    if op(node) == "Gather":
        axis, indices = attribute(node, "axis", 0) % len(old), survey.constant(operands(node)[1])
        if axis < first or indices is None:
            return None
        kept = row.take(indices, axis - first)
    else:
        taken = cuts(survey, value)
        if taken[:first] != [(0, 1, dim) for dim in old[:first]] or any(static(cut.start) is None for cut in taken):
            return None
        kept = row[np.ix_(*(np.arange(static(cut.size) or 0) * cut.step + static(cut.start) for cut in taken[first:]))]  # type: ignore[operator]
    return replace(columns, picked=kept.ravel()[columns.picked], width=row.size)


def trace_columns(site: Site, value: ir.Value, width: int) -> Columns:
    """Back through the nodes that only cut and reorder the `width` features of each token."""
    columns = Columns(value, np.arange(width), width)
    while (earlier := _earlier(site, columns)) is not None:
        columns = earlier
    return columns


def _dequantised(site: Site, value: ir.Value) -> tuple[ir.Value, tuple[ir.Value, ir.Value], ir.Value] | None:
    """The integer product, its two scales and its cast."""
    node = made_by(value, "Mul")
    for floats, scale in (operands(node), operands(node)[::-1]) if node else ():
        cast, scaling = made_by(floats, "Cast"), made_by(scale, "Mul")
        if cast and scaling and made_by(cast.inputs[0], "MatMulInteger"):
            of_input, of_weights = sorted(operands(scaling), key=lambda each: site.survey.facts[each].from_shapes)
            if site.survey.has_dims(of_input) and site.survey.dims(of_input) in ((), (1,)):
                return operands(cast)[0], (of_input, of_weights), floats
    return None


def read_projection(site: Site, result: ir.Value) -> Projection | None:
    value, bias = site.without_bias(result)
    inner, scales = [value] if bias else [], None
    if found := _dequantised(site, value):
        value, scales, floats = found
        inner += [value, floats]
    node = value.producer()
    if node is None or op(node) not in _FORMS or node.graph is not site.graph or not site.survey.has_dims(result):
        return None
    width, weight = static(site.survey.dims(result)[-1]), operands(node)[1]
    if not width or (op(node) == "MatMulInteger") != bool(scales) or site.survey.facts[weight].is_activation:
        return None
    return Projection(node, width, scales, bias, tuple(inner))


def _vectors(projection: Projection) -> list[ir.Value | None]:
    slots = [*projection.form.vectors, *filter(None, [projection.form.bias])]
    return [*(optional_input(projection.node, slot) for slot in slots), projection.bias, *(projection.scales or ())[1:]]


def _kind(site: Site, projection: Projection) -> object:
    """Equal for projections that differ only in their columns. None if those cannot be copied."""
    node, form, survey = projection.node, projection.form, site.survey
    tensors = [constant_of(value) if site.is_frozen(value) else None for value in projection.matrices]
    sizes = [
        None if (data := site.vector(value)) is None else data.size for value in filter(None, _vectors(projection))
    ]
    if None in tensors or not set(sizes) <= {1, projection.width} or not all(map(site.is_private, projection.inner)):
        return None
    if (op(node) != _NBITS and len(survey.dims(projection.matrices[0])) != 2) or attribute(node, "weight_prepacked"):
        return None
    if op(node) == "Gemm" and (bias := optional_input(node, 2)) and product(*survey.dims(bias)[:-1]) != 1:
        return None
    layouts = [(t.dtype, len(t.shape), divmod(t.nbytes, projection.width)) for t in tensors if t is not None]
    if any(rest for _, _, (_, rest) in layouts):
        return None
    own = (*form.matrices, *form.vectors, form.bias)
    shared = [(slot, survey.key(v)) for slot, v in enumerate(node.inputs) if slot not in own and v is not None]
    attributes = sorted((name, str(each.value)) for name, each in node.attributes.items() if name != "N")
    return op(node), attributes, layouts, shared, projection.scales and survey.key(projection.scales[0])


@dataclass(frozen=True, eq=False)
class Merge:
    """Projections that become one, whose columns are `order` of all theirs end to end."""

    parts: tuple[Projection, ...]
    order: np.ndarray

    @property
    def key(self) -> object:
        return (*(value for part in self.parts for value in part.matrices), self.order.tobytes())


def plan_merge(site: Site, reader: set[ir.Node], wanted: Sequence[Columns]) -> Merge | None:
    """One projection that gives the `wanted` columns end to end, if nothing but `reader` needs the old ones."""
    sources = list(dict.fromkeys(columns.source for columns in wanted))
    parts = [part for source in sources if (part := read_projection(site, source))]
    if len(parts) < len(sources) or any(parts[sources.index(c.source)].width != c.width for c in wanted):
        return None
    first, *kinds = (_kind(site, part) for part in parts)
    values = [*sources, *(value for columns in wanted for value in columns.path)]
    allowed = {*reader, *(value.producer() for value in values)}
    if first is None or any(kind != first for kind in kinds) or any(value.is_graph_output() for value in values):
        return None
    results = [result for value in values for result in value.producer().outputs]  # type: ignore[union-attr]
    if any(node not in allowed and op(node) != "Shape" for value in results for node in value.consumers()):
        return None
    starts = np.cumsum([0, *(part.width for part in parts)])
    return Merge(tuple(parts), np.concatenate([c.picked + starts[sources.index(c.source)] for c in wanted]))


class Merger:
    """Layers that share their weights share the merged ones."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._made: dict[object, ir.Value] = {}

    def _matrix(self, site: Site, merge: Merge, slot: int) -> ir.Value | None:
        node = merge.parts[0].node
        values = [value for part in merge.parts if (value := optional_input(part.node, slot))]
        if values and (merge.key, slot) not in self._made:
            tensors = [tensor for value in values if (tensor := constant_of(_origin(value))) is not None]
            axis = 0 if op(node) == _NBITS or attribute(node, "transB") else 1
            name = site.build.fresh_name("merged_weight")
            joined = JoinedTensor(tensors, [part.width for part in merge.parts], merge.order, axis, name)
            tensor = joined if joined.nbytes >= LARGE_BYTES else ir.tensor(joined.numpy(), joined.dtype, name)
            self._made[merge.key, slot] = weight = ir.val(name, joined.dtype, joined.shape, const_value=tensor)
            self._graph.register_initializer(weight)
        return self._made.get((merge.key, slot))

    def _vector(self, site: Site, merge: Merge, values: Sequence[ir.Value | None], is_bias: bool) -> ir.Value | None:
        """A part that has none gets zeros."""
        if (given := next(filter(None, values), None)) is None:
            return None
        arrays = [0 if value is None else site.vector(value) for value in values]
        spread = [np.broadcast_to(np.asarray(a), part.width) for a, part in zip(arrays, merge.parts, strict=True)]
        data = np.concatenate([each.astype(np.float64) for each in spread])[merge.order]
        is_single = not is_bias and all(np.size(array) == 1 for array in arrays if array is not None)
        return site.build.constant(data[0] if is_single and (data == data[0]).all() else data, site.survey.dtype(given))

    def write(self, site: Site, merge: Merge) -> tuple[ir.Value, ir.Value | None]:
        """The product, and the bias that is still to be added to it."""
        build, first = site.build, merge.parts[0]
        node, form = first.node, first.form
        inputs = [optional_input(node, slot) for slot in range(max(len(part.node.inputs) for part in merge.parts))]
        for slot in range(len(inputs)):
            if slot in form.matrices:
                inputs[slot] = self._matrix(site, merge, slot)
            elif slot in form.vectors or slot == form.bias:
                values = [optional_input(part.node, slot) for part in merge.parts]
                inputs[slot] = self._vector(site, merge, values, slot == form.bias)
        attributes = {name: len(merge.order) if name == "N" else each.value for name, each in node.attributes.items()}
        result = build.node(node.op_type, inputs, attributes, 1, node.domain).outputs[0]
        if first.scales:
            scale = self._vector(site, merge, [part.scales and part.scales[1] for part in merge.parts], False)
            assert scale is not None
            floats = build.cast(result, site.survey.dtype(scale))
            result = build("Mul", floats, build.unshared("Mul", first.scales[0], scale))
        return result, self._vector(site, merge, [part.bias for part in merge.parts], True)
