"""Moves com.microsoft nodes whose namesakes we provide over to our domain."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.operators import named_inputs, schema, set_input
from ort_attention.graph.reading import MICROSOFT, attribute, node_name, optional_input, tidy
from ort_attention.passes.attention.matching.nodes import check_known
from ort_attention.passes.optimised import OWN_NODES
from ort_attention.passes.report import Layer, Refusal

# The inputs and outputs that each has in ONNX Runtime 1.32. The slots after them mean something else to us.
_NAMESAKES = {
    "GroupQueryAttention": (17, 4),
    "PagedAttention": (17, 3),
    "RotaryEmbedding": (4, 1),
    "SparseAttention": (11, 3),
}
_OTHERS = ("LinearAttention", "MultiHeadAttention", *OWN_NODES)  # other passes see to these
_ONLY_OURS = {
    "left_window_size",
    "right_window_size",
    "segment_union",
    "binary_key_mask",
    "exact_total",
    "microsoft_positions",
}


def _check(node: ir.Node) -> None:
    if node.op_type not in _NAMESAKES:
        raise Refusal(
            f"{MICROSOFT}.{node.op_type} has no counterpart in our operators",
            "fuse the model as it was before ONNX Runtime's optimizer ran",
        )
    check_known(node, *_NAMESAKES[node.op_type], set(schema(node.op_type)["attributes"]) - _ONLY_OURS)
    if attribute(node, "kv_cache_layout", "SEPARATE") != "SEPARATE":
        raise Refusal("our PagedAttention has no latent cache layout")
    if "float4e2m1" in (attribute(node, "k_cache_dtype"), attribute(node, "v_cache_dtype")):
        raise Refusal("our PagedAttention has no float4 cache")


def _narrow_tables(node: ir.Node, build: Builder) -> None:
    """For a partial rotation, ONNX Runtime reads a table that is as wide as a full one's as if its rows were short."""
    width = attribute(node, "rotary_embedding_dim", 0) // 2
    for name in ("cos_cache", "sin_cache") if width else ():
        table = named_inputs(node)[name]
        if table.shape is None or table.shape[-1] != width:
            rows = build("Slice", build("Reshape", table, [-1]), [0], build("Mul", build.dimension(table, 0), width))
            set_input(node, name, build("Reshape", rows, [-1, width]))


def _move(node: ir.Node, build: Builder) -> Layer:
    node.domain = DOMAIN
    node.version = None
    if node.op_type == "RotaryEmbedding":
        _narrow_tables(node, build)
        return Layer(node_name(node), "rotary", node.op_type, ("rotary",))
    inputs = named_inputs(node)
    if node.op_type == "GroupQueryAttention" and "position_ids" in inputs:
        # Release 0.1.0 would ignore the first of these, but it refuses the second, which changes nothing.
        node.attributes.add(ir.AttrInt64("microsoft_positions", 1))
        node.attributes.add(ir.AttrInt64("left_window_size", -1))
    window = max(attribute(node, "local_window_size", 0), 0) or None
    facts = {
        "packed QKV": optional_input(node, 1) is None,
        "Q/K norm": "q_norm_weight" in inputs,
        "rotary": attribute(node, "do_rotary"),
        "head repetition": attribute(node, "num_heads") != attribute(node, "kv_num_heads"),
        "cache": optional_input(node, 3) is not None,
        "softcap": attribute(node, "softcap"),
        "sinks": "head_sink" in inputs,
        "causal": attribute(node, "causal", attribute(node, "is_causal", 1)),
        f"window {window}": window,
        "bias": "attention_bias" in inputs,
    }
    absorbed = tuple(name for name, holds in facts.items() if holds)
    return Layer(
        node_name(node),
        "attention",
        node.op_type,
        absorbed,
        window=window,
        block_size=attribute(node, "sparse_block_size"),
    )


def move_contrib_nodes(model: ir.Model) -> list[Layer]:
    layers, build, count = [], Builder.of(model), len(list(model.graph.all_nodes()))
    for node in list(model.graph.all_nodes()):
        is_ours_to_judge = node.op_type in _NAMESAKES or node.op_type.endswith("Attention")
        if node.domain != MICROSOFT or not is_ours_to_judge or node.op_type in _OTHERS:
            continue
        try:
            _check(node)
        except Refusal as refusal:
            layers.append(
                refusal.about(node_name(node), "rotary" if node.op_type == "RotaryEmbedding" else "attention")
            )
        else:
            assert isinstance(node.graph, ir.Graph)
            layers.append(_move(node, build.within(node.graph)))
    if len(list(model.graph.all_nodes())) > count:
        tidy(model)
    return layers
