"""com.microsoft's nodes on padded batches, as projections and a MultiHeadAttention with a mask of a plain form.

Each rule returns the values that take the place of a node's outputs. Where the providers differ, it follows the CPU's.
"""

from __future__ import annotations

import itertools

import onnx_ir as ir

from ort_attention.analysis.symbolic import Shapes
from ort_attention.analysis.symbolic.expressions import as_poly
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import MICROSOFT, attribute, made_by, operands, optional_input, optional_output
from ort_attention.passes.attention.matching.nodes import check_known
from ort_attention.passes.report import Refusal

INT32, INT64, FLOAT = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
_KEPT = ("mask_filter_value", "num_heads", "scale", "unidirectional")
_KNOWN = {*_KEPT, "do_rotary", "past_present_share_buffer", "qkv_hidden_sizes", "rotary_embedding_dim"}
_EMBEDDINGS = f"{MICROSOFT}.EmbedLayerNormalization", f"{MICROSOFT}.QEmbedLayerNormalization"


def split_qkv(build: Builder, shapes: Shapes, node: ir.Node, projected: ir.Value) -> list[ir.Value]:
    """Q, K and V from the product with the node's weight, which is its second input."""
    width = shapes.dims(operands(node)[1])[-1]
    if not isinstance(width, int):
        raise Refusal("the width of its projection is not fixed")
    edges = [0, *itertools.accumulate(attribute(node, "qkv_hidden_sizes") or [width // 3] * 3)]
    return [build("Slice", projected, [start], [end], [-1]) for start, end in itertools.pairwise(edges)]


def project(build: Builder, node: ir.Node) -> ir.Value:
    product, bias = build("MatMul", *operands(node)[:2]), optional_input(node, 2)
    return product if bias is None else build("Add", product, bias)


def _size(build: Builder, shapes: Shapes, value: ir.Value, axis: int) -> ir.Value:
    """From an input if one has it, so that all layers share one mask, which depends on none of them."""
    size = shapes.dims(value)[axis] if shapes.has_dims(value) else None
    if isinstance(size, int):
        return build.constant([size])
    source = next((atom.args for atom in shapes.free_sizes if as_poly(atom) == size), (value, axis))
    return build.dimension(*source) if source[0].is_graph_input() else build.dimension(value, axis)


def _has_only_ends(index: ir.Value) -> bool:
    """The optimizer makes an index by summing a mask."""
    cast = made_by(index, "Cast")
    return made_by(index if cast is None else cast.inputs[0], *_EMBEDDINGS, "ReduceSum") is not None


def _mask_from_index(build: Builder, index: ir.Value, batch: ir.Value, total: ir.Value) -> ir.Value:
    """The index begins with each entry's end. If it is twice as long as the batch, each entry's start follows."""
    has_only_ends = _has_only_ends(index)
    columns, index = build.count(total), build.cast(index, INT64)
    if has_only_ends:
        return build.cast(build("Less", columns, build.unsqueeze(index, 1)), INT32)
    double = build("Mul", batch, 2)
    twice = build("Concat", index, index, axis=0)
    has_starts = build.cast(build("Equal", build("Shape", index), double), INT64)
    starts = build("Mul", build("Slice", twice, batch, double), has_starts)
    before_end, before_start = (
        build("Less", columns, build.unsqueeze(edges, 1)) for edges in (build("Slice", index, [0], batch), starts)
    )
    return build.cast(build("And", before_end, build("Not", before_start)), INT32)


def _plain_mask(build: Builder, shapes: Shapes, mask: ir.Value, tokens: ir.Value, past: ir.Value | None) -> ir.Value:
    """As [batch, keys] or [batch, queries, keys]."""
    batch, total = (_size(build, shapes, tokens, axis) for axis in (0, 1))
    start = build.constant([0]) if past is None else _size(build, shapes, past, 3)
    total = total if past is None else build("Add", start, total)
    dims = shapes.dims(mask)
    if len(dims) == 1:
        return _mask_from_index(build, mask, batch, total)
    if len(dims) == 4:  # a square for the longest sequence
        corner = build("Slice", mask, build.vector([start, 0]), build.vector([total, total]), [2, 3])
        return build.squeeze(corner, 1)
    # A mask of two axes may have one column, which then holds for every key.
    return build("Expand", mask, build.vector([batch, total])) if len(dims) == 2 and dims[1] == 1 else mask


def _attend(
    build: Builder, shapes: Shapes, node: ir.Node, projected: ir.Value, slots: tuple[int, int], bias: ir.Value | None
) -> list[ir.Value]:
    """`slots` are those of the mask and the past."""
    if attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"):
        raise Refusal(
            f"this {node.op_type} node rotates, or shares its cache's buffer, as only its CUDA kernel defines",
            "fuse the model as it was before ONNX Runtime's optimizer ran",
        )
    mask, past = (optional_input(node, slot) for slot in slots)
    if (source := made_by(mask, *_EMBEDDINGS)) and optional_input(source, 7) is None:
        mask = None  # every length is 0, so every key gets the same offset
    if mask is not None:
        mask = _plain_mask(build, shapes, mask, operands(node)[0], past)
    pasts = [] if past is None else [build("Gather", past, index) for index in (0, 1)]
    inputs = [*split_qkv(build, shapes, node, projected), None, mask, bias, *pasts]
    attributes = {name: attribute(node, name) for name in _KEPT if name in node.attributes}
    has_present = optional_output(node, 1) is not None
    new = build.node("MultiHeadAttention", inputs, attributes, 3 if has_present else 1, MICROSOFT)
    if node.name:
        new.name, node.name = node.name, new.name  # the report then names the layer as its user knows it
    output, *presents = new.outputs
    return [output, build("Concat", *(build.unsqueeze(x, 0) for x in presents), axis=0)] if presents else [output]


def attention(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    check_known(node, 7, 2, _KNOWN)
    return _attend(build, shapes, node, project(build, node), (3, 4), optional_input(node, 5))


def quantised_attention(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    check_known(node, 9, 2, _KNOWN)
    tokens, weight, bias, *scales = operands(node)[:5]
    if bias.dtype not in (FLOAT, ir.DataType.FLOAT16):
        raise Refusal("the type of its bias is not known")
    zeros = [optional_input(node, slot) for slot in (6, 7)]
    product = build.cast(build.node("MatMulInteger", [tokens, weight, *zeros], {}, 1, "").outputs[0], FLOAT)
    if bias.dtype == FLOAT:
        product = build("Mul", product, build("Mul", *scales))
    else:
        scale = build("Mul", *(build.cast(each, FLOAT) for each in scales))
        product = build.cast(build("Mul", product, scale), bias.dtype)
    return _attend(build, shapes, node, build("Add", product, bias), (5, 8), None)


def multi_head_attention(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    """The attention pass reads this node itself, once an index holds nothing but the lengths."""
    mask, query = optional_input(node, 4), operands(node)[0]
    if mask is not None and shapes.has_dims(mask) and len(shapes.dims(mask)) == 1 and not _has_only_ends(mask):
        node.replace_input_with(4, build("Slice", mask, [0], _size(build, shapes, query, 0)))
    return []


def embeddings(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    """In the quantised node, a scale and a zero point for each of the inputs 2 to 6 follow the mask."""
    is_quantised = node.op_type.startswith("Q")
    check_known(node, 18 if is_quantised else 9, 3, {"epsilon", "mask_index_type"})
    ids, segments, mask = operands(node)[0], optional_input(node, 1), optional_input(node, 7)

    def read(slot: int, rows: ir.Value | None = None) -> ir.Value:
        given = [node.inputs[slot], *(node.inputs[slot + 6 :: 5] if is_quantised else ())]
        value, *quantisation = filter(None, given)
        value = value if rows is None else build("Gather", value, rows)
        return build("DequantizeLinear", value, *quantisation) if is_quantised else value

    positions = None if is_quantised else optional_input(node, 8)
    positions = positions or build.unsqueeze(build.count(build.dimension(ids, 1)), 0)
    total = build("Add", read(2, ids), read(3, positions))
    if segments is not None and optional_input(node, 4) is not None:
        total = build("Add", total, read(4, segments))
    # ONNX Runtime has this operator in every opset.
    output = build("LayerNormalization", total, read(5), read(6), axis=-1, epsilon=attribute(node, "epsilon", 1e-12))
    if mask is None:
        lengths = build("Expand", build.constant(0, INT32), build.dimension(ids, 0))
    else:
        lengths = build.sum(build.cast(build("Equal", mask, build.constant(1, INT32)), INT32), 1)
    return [output, lengths, total]
