"""Decides whether a fused model may have each past and its present bound to one preallocated buffer."""

from __future__ import annotations

import re

import onnx_ir as ir

from ort_attention.analysis.pasts import find_pasts
from ort_attention.graph.operators import is_our_attention, named_inputs
from ort_attention.graph.reading import ancestry, node_name, optional_output
from ort_attention.passes.cache import states
from ort_attention.passes.report import Report

_PRESENT_LENGTH = "present_cache_rows"


def _caches(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    inputs = named_inputs(node)
    pairs = [(inputs.get(name), optional_output(node, index)) for index, name in ((1, "past_key"), (2, "past_value"))]
    return [(past, present) for past, present in pairs if past is not None and present is not None]


def _role(value: ir.Value) -> list[str]:
    """What a cache's name says about its layer and its kind, which is how callers pair pasts with presents."""
    return sorted(re.findall(r"\d+|key|value|encoder|decoder", str(value.name).replace("key_values", "")))


def _obstacle(graph: ir.Graph, nodes: list[ir.Node], pasts: set[ir.Value]) -> str | None:
    if any(node.graph is not graph for node in nodes):
        return "its cache is updated inside a branch or a loop"
    pairs = [pair for node in nodes for pair in _caches(node)]
    roles = [_role(past) for past, _ in pairs]
    for past, present in pairs:
        if not past.is_graph_input() or not present.is_graph_output():
            return f"the graph changes a cache on its way in or out, at '{past.name}'"
        if _role(past) != _role(present) and _role(present) in roles:
            return f"'{present.name}' continues '{past.name}', not the past that its name suggests"
        for value in (past, present):
            if users := [node for node in value.consumers() if not is_our_attention(node)]:
                return f"node '{node_name(users[0])}' takes the whole of '{value.name}' for the tokens so far"
        rows = [None if value.shape is None else value.shape[2] for value in (past, present)]
        if isinstance(rows[0], int) and rows[0] != rows[1]:
            return f"the length of '{past.name}' is fixed"
    if others := pasts - {past for past, _ in pairs}:
        return f"the graph itself still appends to '{min(str(value.name) for value in others)}'"
    return None


def judge_in_place(model: ir.Model, report: Report) -> None:
    graph, carried = model.graph, states.find_states(model)
    nodes = [node for node in graph.all_nodes() if is_our_attention(node) and _caches(node)]
    pasts = {value for value in find_pasts(graph.inputs, set(graph.all_nodes())) if value.const_value is None}
    pasts -= carried.keys()
    pasts -= {
        value for value in pasts if all(is_our_attention(node) and not _caches(node) for node in value.consumers())
    }
    if not nodes:
        report.in_place_reason = "no fused layer updates its cache" if pasts else None
        return
    totals = [total for node in nodes if (total := named_inputs(node).get("total_sequence_length")) is not None]
    if pasts & set(ancestry(totals)) and all(node.graph is graph for node in nodes):
        report.in_place_reason = "it has no attention mask, so only the cache's shape says how many tokens it holds"
    else:
        report.in_place_reason = _obstacle(graph, nodes, pasts) or states.obstacle(carried)
    report.in_place = report.in_place_reason is None
    if report.in_place and states.read_copies(model, carried):
        report.changed = True
    if report.in_place and report.changed:
        # The memory planner trusts names, and a present bound in place is longer than past plus new.
        for _, present in (pair for node in nodes for pair in _caches(node)):
            if present.shape is not None and not isinstance(present.shape[2], int):
                present.shape = ir.Shape([*present.shape[:2], _PRESENT_LENGTH, *present.shape[3:]])
