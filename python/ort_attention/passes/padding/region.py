"""Chooses the nodes that run on packed tokens."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.geometry import broadcast_index, cuts
from ort_attention.analysis.token_rows import Demand
from ort_attention.graph.operators import is_our_attention, named_inputs, schema
from ort_attention.graph.reading import ancestry, data_needs, op, operands, optional_output

OPERATOR = "VarlenAttention"
# What the packed operator has no use for: the lengths, and positions, which become rows of the rotary tables.
REPLACED_INPUTS = ("seqlens_k", "position_ids")
# These say nothing about a node without a cache or an output of scores.
_IDLE_ATTRIBUTES = {"binary_key_mask", "exact_total", "qk_output"}
_PER_TOKEN = ("query", "key", "value", "position_ids", "key_starts", "key_ends", "query_segments", "key_segments")


def _is_plain_self_attention(demand: Demand, node: ir.Node) -> bool:
    """No cache, and as many keys as queries in every entry."""
    grid, inputs, ours = demand.grid, named_inputs(node), schema(OPERATOR)
    shapes, names = grid.shapes, schema(node.op_type)["inputs"]
    if node.op_type != "GroupQueryAttention" or inputs.get("key_mask") is not grid.mask:
        return False
    if set(inputs) - {*ours["inputs"], *REPLACED_INPUTS} or any(optional_output(node, at) for at in (1, 2, 3)):
        return False
    if set(node.attributes) - {*ours["attributes"], *_IDLE_ATTRIBUTES}:
        return False
    if any(names.index(name) not in demand.sources[node] for name in _PER_TOKEN if name in inputs):
        return False
    tables = (name for name in ("cos_cache", "sin_cache") if name in inputs and len(shapes.dims(inputs[name])) != 2)
    if any(names.index(name) not in demand.sources[node] for name in tables):
        return False
    lengths = shapes.dims(inputs["seqlens_k"])
    entry = broadcast_index((shapes.algebra.index("entry", grid.batch),), lengths[:1])
    last = shapes.algebra.integer(shapes.element(inputs["seqlens_k"], entry)) if len(lengths) == 1 else None
    keys = shapes.dims(inputs.get("key", inputs["query"]))[1]
    return last == keys - 1 and keys == grid.length == shapes.vector(inputs["total_sequence_length"])[0]


def _can_be_packed(demand: Demand, node: ir.Node) -> bool:
    grid, sources = demand.grid, demand.sources[node]
    held = [(value, sources[at]) for at, value in enumerate(node.inputs) if value is not None and at in sources]
    results = [(value, axes) for value in node.outputs if (axes := grid.axes(value)) is not None]
    if any(grid.row(value, axes) is None for value, axes in (*held, *results)):
        return False
    if any(grid.shapes.facts[value].dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) for value, _ in results):
        return False
    if all(grid.size(value, axes.token) == 1 for value, axes in held):
        return False
    try:
        if op(node) == "Slice":
            found = cuts(grid.shapes, node.outputs[0])
            others = [cut for axis, cut in enumerate(found, -len(found)) if axis not in sources[0][:2]]
            return all(isinstance(cut.start, int) and cut.step > 0 for cut in others)
        return not is_our_attention(node) or _is_plain_self_attention(demand, node)
    except Unknown:
        return False


def choose_region(demand: Demand) -> list[ir.Node]:
    """The attention nodes that can be packed, and all else that can and that is connected to them, in order."""
    grid = demand.grid
    if grid.length != grid.keys or grid.length == 1:
        return []
    # The choice of tokens must be made first.
    early = {*ancestry([grid.mask, grid.total])}
    early.update(ancestry([value for pick in demand.picks for value in operands(pick)[1:]], data_needs))
    able = {node for node in demand.sources if not early.intersection(node.outputs) and _can_be_packed(demand, node)}
    region: set[ir.Node] = set()
    frontier = {node for node in able if is_our_attention(node)}
    while frontier:
        region |= frontier
        frontier = {other for node in frontier for other in (*node.predecessors(), *node.successors())} & able - region
    return [node for node in reversed(demand.sources) if node in region]
