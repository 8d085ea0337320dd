"""Finds the inputs that a graph treats as caches."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from ort_attention.graph.reading import attribute, leaves_graph, op, readers

# The inputs of attention nodes that are caches.
_PAST_INPUTS = {"Attention": (4, 5), "MultiHeadAttention": (6, 7), "GroupQueryAttention": (3, 4)}
_PAST_INPUTS["SparseAttention"] = _PAST_INPUTS["GroupQueryAttention"]
_NO_CACHE_TYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def _past_axis(value: ir.Value, used: set[ir.Node], rank: int) -> int | None:
    """The axis along which new tokens are appended to an input, if it is a cache."""
    for node in readers(value):
        if node not in used:
            continue
        if op(node) == "Concat" and node.inputs[0] is value and len(node.inputs) == 2:
            return attribute(node, "axis") % rank
        if any(value in node.inputs[index : index + 1] for index in _PAST_INPUTS.get(node.op_type, ())):
            return 2
        if op(node) in ("Cast", "Identity", "Slice", "Split"):
            for output in node.outputs:
                if (axis := _past_axis(output, used, rank)) is not None:
                    return axis
    return None


def find_pasts(inputs: Iterable[ir.Value], used: set[ir.Node]) -> dict[ir.Value, int]:
    """The inputs that the `used` nodes treat as caches, each with the axis of its tokens."""
    ranks = {value: len(value.shape or ()) for value in inputs if value.dtype not in _NO_CACHE_TYPES}
    return {value: axis for value, rank in ranks.items() if rank >= 3 and (axis := _past_axis(value, used, rank))}


def is_trimmed(past: ir.Value) -> bool:
    """Whether a cache is cut to a window on its way out."""
    joined = [node.outputs[0] for node in readers(past) if op(node) == "Concat"]
    cuts = [node.outputs[0] for value in joined for node in readers(value) if op(node) == "Slice"]
    cuts += [node.outputs[0] for value in cuts for node in readers(value) if op(node) == "Slice"]
    return any(map(leaves_graph, cuts)) and not any(map(leaves_graph, joined))
