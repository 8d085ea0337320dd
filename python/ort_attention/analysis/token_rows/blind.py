"""Finds what depends on the row of a query that sees no key. Our nodes give zeros there, and originals anything."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.symbolic import Shapes, Unknown
from ort_attention.analysis.token_rows.demand import Demand
from ort_attention.analysis.token_rows.grid import Grid
from ort_attention.analysis.token_rows.pooling import picked_columns
from ort_attention.graph.operators import is_our_attention, named_inputs
from ort_attention.graph.reading import attribute, readers, subgraphs

_LIMITS = {"key_starts", "key_ends", "query_segments", "block_row_indices"}


def _may_be_blind(node: ir.Node) -> bool:
    """Whether a padding token may see no key although its entry has real tokens."""
    has_window = any(attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    return bool(attribute(node, "causal", 1) or has_window or _LIMITS & set(named_inputs(node)))


def _blind_nodes(graph: ir.Graph) -> dict[tuple[ir.Value, bool], list[ir.Node]]:
    """By what holds their padding, and whether that is a `key_mask` and nothing else."""
    facts, found = Facts(graph), dict[tuple[ir.Value, bool], list[ir.Node]]()
    for node in filter(_may_be_blind, filter(is_our_attention, graph)):
        mask, bias = map(named_inputs(node).get, ("key_mask", "attention_bias"))
        sources = () if bias is None else facts[bias].inputs
        is_soft = any(mask is None or facts[source].dtype.is_floating_point() for source in sources)
        if padding := mask or (bias if is_soft else None):
            found.setdefault((padding, not is_soft), []).append(node)
    return found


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
    return _first_reader(model, waive_picks=waive_picks)[0]


def leading_pick(model: ir.Model) -> ir.Node | None:
    """A node that reads such a row under left padding, since it picks a token at a fixed place from the start."""
    reader, grid = _first_reader(model, waive_picks=False)
    if not isinstance(reader, ir.Node) or grid is None or (columns := picked_columns(grid, reader)) is None:
        return None
    return reader if (columns >= 0).any() else None


def _first_reader(model: ir.Model, *, waive_picks: bool) -> tuple[ir.Node | ir.Value | None, Grid | None]:
    for graph, outputs in _final_outputs(model.graph, list(model.graph.outputs)).items():
        groups = _blind_nodes(graph)
        shapes = Shapes(graph, model.opset_imports.get("", 0)) if groups else None
        for (_, is_whole), nodes in groups.items():
            assert shapes is not None
            try:
                grid = Grid(shapes, nodes[0])
            except Unknown:
                return nodes[0], None
            demand = Demand(
                graph,
                grid,
                waived=outputs,
                waive_scales=True,
                keep_pooled=waive_picks,
                trust_biases=True,
                trust_mask=is_whole,
            )
            for node in reversed(nodes):
                if node.outputs[0] in demand.needed:
                    return demand.needed[node.outputs[0]], grid
    return None, None
