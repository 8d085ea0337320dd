"""Finds what depends on the row of a query that sees no key. Our nodes give zeros there, and originals anything."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.symbolic import Shapes, Unknown
from ort_attention.analysis.token_rows.demand import Demand, masked_attention
from ort_attention.analysis.token_rows.grid import Grid
from ort_attention.graph.operators import named_inputs
from ort_attention.graph.reading import attribute, readers, subgraphs

_LIMITS = {"key_starts", "key_ends", "query_segments", "block_row_indices"}


def _may_be_blind(node: ir.Node) -> bool:
    """Whether a padding token may see no key although its entry has real tokens."""
    has_window = any(attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    return bool(attribute(node, "causal", 1) or has_window or _LIMITS & set(named_inputs(node)))


def _final_outputs(graph: ir.Graph, outputs: list[ir.Value]) -> dict[ir.Graph, list[ir.Value]]:
    """For `graph` and each graph within it, the outputs that go straight to the caller."""
    found = {graph: outputs}

    def is_final(value: ir.Value) -> bool:
        leaves = value in outputs or not value.is_graph_output()
        return leaves and all(node.op_type == "Identity" and is_final(node.outputs[0]) for node in readers(value))

    for node in graph:
        for branch in subgraphs(node):
            pairs = zip(branch.outputs, node.outputs, strict=True) if node.op_type == "If" else ()
            found |= _final_outputs(branch, [inner for inner, outer in pairs if is_final(outer)])
    return found


def blind_row_reader(model: ir.Model, *, waive_picks: bool) -> ir.Node | ir.Value | None:
    """A node or an output that may depend on such a row, other than as that token's own row of an output.

    What the row adds to the range of a dynamic quantisation is rounding, and does not count. That later attention
    layers hide the row is for the attention pass to prove, which knows their masks.
    """
    for graph, outputs in _final_outputs(model.graph, list(model.graph.outputs)).items():
        groups = [blind for nodes in masked_attention(graph).values() if (blind := list(filter(_may_be_blind, nodes)))]
        shapes = Shapes(graph, model.opset_imports.get("", 0)) if groups else None
        for nodes in groups:
            assert shapes is not None
            try:
                grid = Grid(shapes, nodes[0])
            except Unknown:
                return nodes[0]
            demand = Demand(graph, grid, waived=outputs, waive_scales=True, keep_pooled=waive_picks, trust_biases=True)
            for node in reversed(nodes):
                if node.outputs[0] in demand.needed:
                    return demand.needed[node.outputs[0]]
    return None
