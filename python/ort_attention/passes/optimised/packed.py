"""com.microsoft's packing mode, which has only CUDA kernels, as standard nodes and our attention over packed tokens."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.symbolic import Shapes
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import add_operator
from ort_attention.graph.reading import attribute, operands, optional_input
from ort_attention.passes.attention.matching.nodes import check_known
from ort_attention.passes.optimised.padded import INT32, INT64, project, split_qkv
from ort_attention.passes.padding.packing import row_numbers, running_sum, scatter_rows


def _attend(build: Builder, node: ir.Node, inputs: dict[str, ir.Value | None], first: int) -> list[ir.Value]:
    """From slot `first` on, the node has the tokens' offsets, the running sum of lengths and a bias."""
    offsets, cumulative, bias = (optional_input(node, first + slot) for slot in range(3))
    assert offsets is not None
    inputs |= {"cumulative_sequence_length": cumulative, "attention_bias": bias}
    inputs["total_sequence_length"] = build.cast(build.dimension(offsets, 1), INT32)
    heads = attribute(node, "num_heads")
    attributes = {"num_heads": heads, "kv_num_heads": heads, "causal": 0, "scale": attribute(node, "scale", 0.0)}
    given = {name: value for name, value in inputs.items() if value is not None}
    return list(add_operator(build, "VarlenAttention", given, attributes, 1).outputs)


def attention(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    check_known(node, 6, 1, {"num_heads", "qkv_hidden_sizes", "scale"})
    projected = project(build, node)
    is_even = len(set(attribute(node, "qkv_hidden_sizes", ()))) <= 1
    parts = [projected] if is_even else split_qkv(build, shapes, node, projected)
    return _attend(build, node, dict(zip(("query", "key", "value"), parts, strict=False)), 3)


def multi_head_attention(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    check_known(node, 7, 1, {"mask_filter_value", "num_heads", "scale"})
    inputs = {name: optional_input(node, slot) for slot, name in enumerate(("query", "key", "value", "qkv_bias"))}
    if inputs["key"] is None:  # [token, head, which, channel]
        inputs["query"] = build("Flatten", build.transpose(operands(node)[0], (0, 2, 1, 3)), axis=1)
    return _attend(build, node, inputs, 4)


def remove_padding(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    tokens, counts = operands(node)
    columns = build.count(build.dimension(tokens, 1))
    is_real = build("Less", columns, build.unsqueeze(build.cast(counts, INT64), 1))
    flat = build("Reshape", is_real, [-1])
    real, padding = (build.squeeze(build("NonZero", each), 0) for each in (flat, build("Not", flat)))
    offsets = build("Reshape", build("Concat", real, padding, axis=0), build("Shape", is_real))
    rows = build("Gather", build("Flatten", tokens, axis=2), real)
    return [rows, build.cast(offsets, INT32), running_sum(build, counts), build("ReduceMax", counts)]


def restore_padding(build: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    rows, offsets = operands(node)
    real = build("Slice", build("Reshape", offsets, [-1]), [0], build.dimension(rows, 0))
    zero = build("ReduceSum", build("Slice", rows, [0, 0], [0, 0]))  # of the rows' type, which may not be declared
    zeros = build("Expand", zero, build.vector([1, build.dimension(rows, 1)]))
    numbers = row_numbers(build, real, build.unsqueeze(build("Size", offsets), 0))
    return [scatter_rows(build, rows, zeros, numbers, build("Shape", offsets))]
