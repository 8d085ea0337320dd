"""The same as `dimensions`, for attention nodes and for the operators of com.microsoft and of our own domain."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.symbolic.dimensions import Learner, Rule, Shape, broadcast, first, matmul, same
from ort_attention.analysis.symbolic.expressions import Integer, has_kind
from ort_attention.analysis.symbolic.geometry import Dims, volume
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.reading import MICROSOFT, attribute, operands, optional_input


def _given(graph: Learner, node: ir.Node, position: int) -> Dims | None:
    value = optional_input(node, position)
    return graph.dims(value) if value is not None and graph.has_dims(value) else None


def _by_head(graph: Learner, dims: Dims, heads: int) -> Dims:
    """As [batch, head, token, channel]."""
    if len(dims) == 4:
        return dims
    return dims[0], heads, dims[1], dims[4] if len(dims) == 5 else graph.algebra.floor(dims[2], heads)


def _presents(graph: Learner, node: ir.Node, batch: Integer, new: list[Dims], position: int) -> list[Dims]:
    """Keys and values, after the pasts that are the inputs from `position` on."""
    presents: list[Dims] = []
    for place, (entries, heads, rows, size) in enumerate(new):
        graph.equate(batch, entries)
        if past := _given(graph, node, position + place):
            for a, b in zip((batch, heads, size), (*past[:2], past[3]), strict=True):
                graph.equate(a, b)
            rows += past[2]
        presents.append((batch, heads, rows, size))
    graph.equate(presents[0][2], presents[1][2])
    return presents


def _standard_attention(graph: Learner, node: ir.Node) -> list[Shape]:
    counts = [attribute(node, name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    query, *new = (_by_head(graph, graph.dims(v), heads) for v, heads in zip(operands(node), counts, strict=False))
    (batch, heads, tokens, _), presents = query, _presents(graph, node, query[0], new, 4)
    scores, size = (batch, heads, tokens, presents[0][2]), presents[1][3]
    if mask := _given(graph, node, 3):  # one of a fixed width may be narrower than the keys
        broadcast(graph, scores, (*mask[:-1], 1) if isinstance(mask[-1], int) or _given(graph, node, 6) else mask)
    is_head_major = len(first(graph, node)) == 4
    return [(batch, heads, tokens, size) if is_head_major else (batch, tokens, heads * size), *presents, scores]


def _multi_head_attention(graph: Learner, node: ir.Node) -> list[Shape]:
    heads, query = attribute(node, "num_heads"), first(graph, node)
    key = _given(graph, node, 1) or query
    new = [_by_head(graph, each, heads) for each in (key, _given(graph, node, 2) or key)]
    presents = _presents(graph, node, query[0], new, 6)
    _tie_masks(graph, node, (query[0], heads, query[1], presents[0][2]), 4, 5)
    return [(*query[:2], heads * presents[1][3]), *presents]


def _tie_masks(graph: Learner, node: ir.Node, scores: Dims, mask_at: int, bias_at: int) -> None:
    if (mask := _given(graph, node, mask_at)) and len(mask) in (2, 3):
        broadcast(graph, scores, (mask[0], *(1,) * (4 - len(mask)), *mask[1:]))
    elif mask and len(mask) == 1 and not isinstance(mask[0], int) and len(scores) == 4:
        graph.equate(scores[0], mask[0])
    if bias := _given(graph, node, bias_at):
        broadcast(graph, scores, bias)


def _packed_attention(graph: Learner, node: ir.Node) -> list[Shape]:
    source, weights = map(graph.dims, operands(node)[:2])
    return [(*source[:2], attribute(node, "qkv_hidden_sizes", [graph.algebra.floor(weights[1], 3)])[-1])]


def _grouped_attention(graph: Learner, node: ir.Node) -> list[Shape]:
    """A present has as many rows as its past if the two share a buffer, so nothing is said about them."""
    algebra, heads, kv_heads = graph.algebra, attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    *tokens, width = first(graph, node)
    value = _given(graph, node, 2)
    size = algebra.floor(width, heads if value else heads + 2 * kv_heads)
    value_size = algebra.floor(value[-1], kv_heads) if value else size
    result: list[Shape] = [(*tokens, heads * value_size)]
    if node.op_type not in ("GroupQueryAttention", "SparseAttention"):
        return result
    is_sparse = node.op_type == "SparseAttention"
    for position in (1, 2, 3, 4, 11 if is_sparse else 17):
        if dims := _given(graph, node, position):
            graph.equate(tokens[0], dims[0])
    total = optional_input(node, 7 if is_sparse else 6)
    if total is not None and attribute(node, "causal", 1) and not has_kind(keys := graph.vector(total)[0], "element"):
        graph.require(keys - tokens[1])
    if (table := _given(graph, node, 9 if is_sparse else 7)) and len(table) == 3:
        broadcast(graph, tuple(tokens), table[:2])
    for position, each in ((3, size), (4, value_size)):
        past = _given(graph, node, position)
        result.append((tokens[0], kv_heads, None, past[3] if past else each))
    return result


def _linear_attention(graph: Learner, node: ir.Node) -> list[Shape]:
    heads, kv_heads = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    query, _, value = map(graph.dims, operands(node)[:3])
    width = graph.algebra.floor(value[2], kv_heads) * max(heads, kv_heads)
    return [(*query[:2], width), *filter(None, [_given(graph, node, 3)])]


def _rotary(graph: Learner, node: ir.Node) -> list[Shape]:
    dims = first(graph, node)
    rows = _given(graph, node, 1 if node.domain else 3)
    if not rows and (table := _given(graph, node, 2)) and len(table) == 3:
        rows = table[:2]
    if rows and len(rows) == 2:
        broadcast(graph, (dims[0], dims[-2]), rows)
    return [dims, *filter(None, [_given(graph, node, 4)])]


def _skip_norm(graph: Learner, node: ir.Node) -> list[Shape]:
    dims = broadcast(graph, first(graph, node), _given(graph, node, 1) or ())
    return [dims, dims] if node.domain == DOMAIN else [dims, (*dims[:-1], 1), (*dims[:-1], 1), dims]


def _activation(graph: Learner, node: ir.Node) -> list[Shape]:
    *tokens, width = first(graph, node)
    return [(*tokens, graph.algebra.floor(width, 2 if attribute(node, "gated", 0) else 1))]


def _embedding(graph: Learner, node: ir.Node) -> list[Shape]:
    tokens = broadcast(graph, first(graph, node), *(_given(graph, node, position) or () for position in (1, 7, 8)))
    dims = (*tokens, (_given(graph, node, 2) or (None,))[-1])
    return [dims, tokens[:1], dims]


def _quantised_gather(graph: Learner, node: ir.Node) -> list[Shape]:
    table, indices = map(graph.dims, operands(node)[:2])
    packing = 8 // attribute(node, "bits", 4) if graph.facts[operands(node)[0]].dtype == ir.DataType.UINT8 else 1
    return [(*indices, *table[1:-1], volume((table[-1], packing)))]


def _microsoft(*names: str) -> list[str]:
    return [f"{MICROSOFT}.{name}" for name in names]


def _in_both_domains(*names: str) -> list[str]:
    return [f"{domain}.{name}" for domain in (MICROSOFT, DOMAIN) for name in names]


_SHAPE_KEEPING = ("BiasGelu", "DequantizeLinear", "FastGelu", "Gelu", "MoE", "QLinearSoftmax", "QMoE", "QuickGelu")

RULES: dict[str, Rule] = {
    **dict.fromkeys(_microsoft(*_SHAPE_KEEPING, "QuantizeLinear"), same),
    **dict.fromkeys(_microsoft("DynamicQuantizeMatMul", "FusedMatMul", "MatMulIntegerToFloat"), matmul),
    **dict.fromkeys(
        _microsoft("MatMulNBits", "MatMulBnb4"), lambda graph, node: [(*first(graph, node)[:-1], attribute(node, "N"))]
    ),
    **dict.fromkeys(_microsoft("Attention", "QAttention"), _packed_attention),
    **dict.fromkeys(_microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(_in_both_domains("GroupQueryAttention", "PagedAttention", "SparseAttention"), _grouped_attention),
    **dict.fromkeys(["RotaryEmbedding", *_in_both_domains("RotaryEmbedding")], _rotary),
    f"{DOMAIN}.AddNorm": _skip_norm,
    f"{DOMAIN}.BiasActivation": _activation,
    f"{DOMAIN}.VarlenAttention": _grouped_attention,
    **dict.fromkeys(_microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embedding),
    f"{MICROSOFT}.GatherBlockQuantized": _quantised_gather,
    f"{MICROSOFT}.MultiHeadAttention": _multi_head_attention,
    **dict.fromkeys(["LinearAttention", *_microsoft("LinearAttention")], _linear_attention),
    "Attention": _standard_attention,
}
