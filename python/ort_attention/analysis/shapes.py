"""The output shapes of one node, from concrete input shapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE, VIEWS
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.reading import MICROSOFT, attribute, op, operands, optional_input

if TYPE_CHECKING:
    from ort_attention.analysis.probe import Probe

Shape = tuple[int, ...]
Rule = Callable[["Probe", ir.Node], list[Shape]]


class Unknown(Exception):
    """A shape or a value that probing cannot give."""


class TooLarge(Unknown):
    pass


class Invalid(Unknown):
    """The graph itself fails at these sizes."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(f"{node.op_type} node '{node.name}' accepts none of the input sizes that were tried")
        self.node = node


@functools.lru_cache(maxsize=4096)
def _hollow(shape: Shape) -> np.ndarray:
    return np.broadcast_to(np.False_, shape)


@functools.lru_cache(maxsize=4096)
def _broadcast(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def _shapes(probe: Probe, node: ir.Node) -> list[Shape]:
    return [probe.shape(value) for value in operands(node)]


def _first(probe: Probe, node: ir.Node) -> Shape:
    return probe.shape(operands(node)[0])


def _same(probe: Probe, node: ir.Node) -> list[Shape]:
    return [_first(probe, node)] * len(node.outputs)


def _elementwise(probe: Probe, node: ir.Node) -> list[Shape]:
    try:
        return _broadcasting(probe, node)
    except Invalid:
        raise
    except Unknown:
        # A residual connection: what an unknown operator adds to it leaves its shape as it is.
        known = [probe.shape(v) for v in operands(node) if probe.has_shape(v) and not probe.facts[v].from_shapes]
        if op(node) == "Add" and known and len(known[0]) == 3:
            return known
        raise


def _broadcasting(probe: Probe, node: ir.Node) -> list[Shape]:
    shapes = _shapes(probe, node)
    if node in probe.pinned:
        # Any run that succeeds has the constant's sizes here, whatever inputs it takes to get them.
        fixed, free = shapes if probe.facts[operands(node)[0]].from_shapes else shapes[::-1]
        fixed = (1,) * (len(free) - len(fixed)) + fixed
        return [tuple(size if size > 1 else other for size, other in zip(fixed, free, strict=True))]
    return [_broadcast(*shapes)]


def _view(probe: Probe, node: ir.Node) -> list[Shape]:
    settings = [value if value is None else probe.data(value) for value in node.inputs[1:]]
    try:
        source = _first(probe, node)
    except Invalid:
        raise
    except Unknown:
        # A Reshape to explicit sizes ends a stretch whose shapes depend on data, such as routing among experts.
        if op(node) == "Reshape" and (target := probe.data(operands(node)[1])).min() > 0:
            return [tuple(target.tolist())]
        raise
    result = VIEWS[node.op_type](node, _hollow(source), *settings)
    return [part.shape for part in (result if isinstance(result, list) else [result])]


def _concat(probe: Probe, node: ir.Node) -> list[Shape]:
    shapes = _shapes(probe, node)
    axis = range(len(shapes[0]))[attribute(node, "axis")]
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise ValueError("the parts of a Concat differ")
    return [(*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])]


def _gather(probe: Probe, node: ir.Node) -> list[Shape]:
    source, indices = _shapes(probe, node)
    axis = range(len(source))[attribute(node, "axis", 0)]
    return [source[:axis] + indices + source[axis + 1 :]]


def _matmul(probe: Probe, node: ir.Node) -> list[Shape]:
    def oriented(name: str, shape: Shape) -> Shape:
        if attribute(node, f"transBatch{name}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], shape[-1], shape[-2]) if attribute(node, f"trans{name}") else shape

    a, b = map(oriented, "AB", _shapes(probe, node))
    if a[-1] != b[-2:][0]:
        raise ValueError("the inner sizes of a MatMul differ")
    return [_broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())]


def _range(probe: Probe, node: ir.Node) -> list[Shape]:
    start, end, step = (probe.data(value).item() for value in operands(node))
    return [(max(math.ceil((end - start) / step), 0),)]


def _non_zero(probe: Probe, node: ir.Node) -> list[Shape]:
    if not probe.facts[source := operands(node)[0]].from_shapes:
        return []
    return [(len(probe.shape(source)), int(np.count_nonzero(probe.data(source))))]


def _sliding(probe: Probe, node: ir.Node) -> list[Shape]:
    """ONNX's inference gives a convolution one output even where its kernel does not fit."""
    extents = _first(probe, node)[2:]
    kernel = attribute(node, "kernel_shape") or _shapes(probe, node)[1][2:]
    pads = np.reshape(attribute(node, "pads", [0, 0] * len(extents)), (2, -1)).sum(axis=0)
    if not attribute(node, "auto_pad", "").startswith("SAME") and (pads + extents < kernel).any():
        raise Invalid(node)
    return infer_with_onnx(probe, node)


def _branch(probe: Probe, node: ir.Node) -> list[Shape]:
    try:
        taken = bool(probe.data(operands(node)[0]).item())
    except Unknown:
        taken = True
    return [probe.shape(value) for value in attribute(node, "then_branch" if taken else "else_branch").outputs]


def _cached_attention(probe: Probe, node: ir.Node) -> list[Shape]:
    heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    batch, tokens, width = _first(probe, node)
    table = optional_input(node, 7 if node.op_type == "GroupQueryAttention" else 9)
    if table is not None and probe.shape(table)[1:-1] not in ((), (tokens,)):
        raise ValueError("a per-token rotary table has run out of rows")
    value = optional_input(node, 2)
    size = width // (heads + 2 * kv_heads) if value is None else width // heads
    value_size = size if value is None else probe.shape(value)[2] // kv_heads
    rows = tokens if value is None else probe.shape(value)[1]
    if (past := optional_input(node, 4)) is not None:
        rows += probe.shape(past)[2]
    return [(batch, tokens, heads * value_size), *((batch, kv_heads, rows, each) for each in (size, value_size))]


def _multi_head_attention(probe: Probe, node: ir.Node) -> list[Shape]:
    query, heads = _first(probe, node), attribute(node, "num_heads")
    key, value = (optional_input(node, index) for index in (1, 2))
    if key is None or value is None:
        return [(*query[:2], math.prod(query[2:]) // (3 if len(query) == 5 else 1))]
    past = optional_input(node, 6)
    presents = []
    for shape in (probe.shape(key), probe.shape(value)):
        rows, size = shape[2:] if len(shape) == 4 else (shape[1], shape[2] // heads)
        presents.append((query[0], heads, rows + (0 if past is None else probe.shape(past)[2]), size))
    return [(*query[:2], heads * presents[1][3]), *presents]


def _packed_attention(probe: Probe, node: ir.Node) -> list[Shape]:
    source, weights = _shapes(probe, node)[:2]
    return [(*source[:2], attribute(node, "qkv_hidden_sizes", [weights[1] // 3])[-1])]


def _quantised_gather(probe: Probe, node: ir.Node) -> list[Shape]:
    table, indices = _shapes(probe, node)[:2]
    packing = 8 // attribute(node, "bits", 4) if probe.facts[operands(node)[0]].dtype == ir.DataType.UINT8 else 1
    return [(*indices, *table[1:-1], table[-1] * packing)]


def _microsoft(*names: str) -> list[str]:
    return [f"{MICROSOFT}.{name}" for name in names]


_SHAPE_KEEPING = [
    *("CastLike", "CumSum", "DequantizeLinear", "Dropout", "Erf", "Gelu", "LayerNormalization", "QuantizeLinear"),
    *("RMSNormalization", "RotaryEmbedding", "ScatterElements", "ScatterND", "Sigmoid", "Softmax", "Trilu"),
    "SimplifiedLayerNormalization",
    *_microsoft("BiasGelu", "DequantizeLinear", "FastGelu", "Gelu", "MoE", "QMoE", "QuantizeLinear", "QuickGelu"),
    *_microsoft("RotaryEmbedding", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
]

RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(VIEWS, _view),
    **dict.fromkeys(_SHAPE_KEEPING, _same),
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "MaxPool"), _sliding),
    **dict.fromkeys(
        ["MatMul", "MatMulInteger", *_microsoft("DynamicQuantizeMatMul", "FusedMatMul", "MatMulIntegerToFloat")],
        _matmul,
    ),
    **dict.fromkeys(
        _microsoft("MatMulNBits", "MatMulBnb4"), lambda probe, node: [(*_first(probe, node)[:-1], attribute(node, "N"))]
    ),
    **{
        f"{domain}.{name}": _cached_attention
        for domain in (MICROSOFT, DOMAIN)
        for name in ("GroupQueryAttention", "SparseAttention")
    },
    f"{DOMAIN}.RotaryEmbedding": lambda probe, node: [probe.shape(v) for v in node.inputs[::4] if v is not None],
    f"{MICROSOFT}.Attention": _packed_attention,
    f"{MICROSOFT}.EmbedLayerNormalization": lambda probe, node: [_first(probe, node) + _shapes(probe, node)[-2][-1:]],
    f"{MICROSOFT}.GatherBlockQuantized": _quantised_gather,
    f"{MICROSOFT}.MultiHeadAttention": _multi_head_attention,
    "Concat": _concat,
    "ConstantOfShape": lambda probe, node: [tuple(probe.data(operands(node)[0]).tolist())],
    "Gather": _gather,
    "If": _branch,
    "NonZero": _non_zero,
    "Range": _range,
    "Shape": lambda probe, node: [(len(shape_slice(node, _first(probe, node))),)],
    "Size": lambda probe, node: [()],
}


def shape_slice(node: ir.Node, shape: Shape) -> Shape:
    """What a Shape node gives."""
    return shape[attribute(node, "start", 0) : attribute(node, "end")]


def infer_with_onnx(probe: Probe, node: ir.Node) -> list[Shape]:
    """The rule for all other operators. Outputs after the first unknown one are left off."""
    unknown = Unknown(f"the shape of what {op(node)} node '{node.name}' gives is unknown")
    if node.domain or not onnx.defs.has(node.op_type):
        raise unknown
    types, data = {}, {}
    for value in operands(node):
        fact, shape = probe.facts[value], probe.shape(value)
        types[str(value.name)] = onnx.helper.make_tensor_type_proto(int(fact.dtype), shape)
        if fact.from_shapes and math.prod(shape) <= 16:
            data[str(value.name)] = onnx.numpy_helper.from_array(probe.data(value), value.name)
    try:
        schema = onnx.defs.get_schema(node.op_type, probe.opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except onnx.shape_inference.InferenceError as error:
        raise Invalid(node) from error
    except (onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise unknown from error
    shapes = []
    for output in node.outputs:
        tensor = found.get(str(output.name), onnx.TypeProto()).tensor_type
        if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            break
        shapes.append(tuple(dim.dim_value for dim in tensor.shape.dim))
    return shapes
