"""Decides whether a fused model may have each past and its present bound to one preallocated buffer."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import onnx_ir as ir

from ort_attention.analysis.pasts import find_pasts
from ort_attention.analysis.signature import Signature
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import LENGTH_INPUT, is_our_attention, named_inputs
from ort_attention.graph.reading import ancestry, made_by, needs, node_name, op, optional_output, subgraphs, tidy
from ort_attention.passes.cache import states
from ort_attention.passes.report import Refusal, Report

_PRESENT_LENGTH = "present_cache_rows"
_GROW = "feed each present back as the next past"
_EXPORT = f"{_GROW}, or export a cache of free length that the graph only appends to"


class _Cache(NamedTuple):
    past: ir.Value
    written: ir.Value  # by the node
    present: ir.Value  # the same, or the output of the If that the node is in
    other: tuple[ir.Graph, int] | None = None  # what that If's other branch gives in its place


def _caches(graph: ir.Graph, node: ir.Node) -> list[_Cache]:
    inputs, found = named_inputs(node), []
    choice = next((each for each in graph if node.graph in subgraphs(each)), None) if node.graph is not graph else None
    for index, name in ((1, "past_key"), (2, "past_value")):
        if (past := inputs.get(name)) is None or (written := optional_output(node, index)) is None:
            continue
        if choice is not None and op(choice) == "If" and written.is_graph_output():
            own, other = sorted(subgraphs(choice), key=lambda branch: branch is not node.graph)
            place = own.outputs.index(written)
            found.append(_Cache(past, written, choice.outputs[place], (other, place)))
        else:
            found.append(_Cache(past, written, written))
    return found


def _role(value: ir.Value) -> list[str]:
    """What a cache's name says about its layer and its kind, which is how callers pair pasts with presents."""
    return sorted(re.findall(r"\d+|key|value|encoder|decoder", str(value.name).replace("key_values", "")))


def _first_calls(caches: list[_Cache]) -> list[_Cache]:
    """Those whose other branch begins the cache anew."""
    written = {(cache.past, cache.written) for cache in caches}
    return [c for c in caches if c.other and (c.past, c.other[0].outputs[c.other[1]]) not in written]


def _check(graph: ir.Graph, caches: list[_Cache], pasts: set[ir.Value], totals: list[ir.Value]) -> None:
    is_static = any(value.name == LENGTH_INPUT for value in graph.inputs)
    fillers = {made_by(c.other[0].outputs[c.other[1]], "Pad") for c in _first_calls(caches) if c.other}
    live = {v.producer() for v in ancestry(graph.outputs, lambda node: needs(node)[: 1 if node in fillers else None])}
    roles = [_role(cache.past) for cache in caches]
    for past, written, present, _ in caches:
        if present.graph is not graph:
            raise Refusal("its cache is updated inside a loop, or changed inside a branch", _EXPORT)
        if not past.is_graph_input() or not present.is_graph_output():
            raise Refusal(f"the graph changes a cache on its way in or out, at '{past.name}'", _EXPORT)
        if _role(past) != _role(present) and _role(present) in roles:
            raise Refusal(f"'{present.name}' continues '{past.name}', not the past that its name suggests", _GROW)
        rows = [None if value.shape is None else value.shape[2] for value in (past, present)]
        if isinstance(rows[0], int) and rows[0] != rows[1]:
            raise Refusal(f"the length of '{past.name}' is fixed", _EXPORT)
        for value in (past, written, present):
            for node in (node for node in value.consumers() if node in live and not is_our_attention(node)):
                if op(node) == "Shape" and value is past and is_static:
                    continue  # it asks for the capacity
                if op(node) == "Shape" and pasts & set(ancestry(totals)):
                    raise Refusal(
                        "it has no attention mask, so only the cache's shape says how many tokens it holds",
                        f"--static-cache gives it the input {LENGTH_INPUT} for that",
                    )
                reason = f"node '{node_name(node)}' takes the whole of '{value.name}' for the tokens so far"
                raise Refusal(reason, _EXPORT)
    if others := pasts - {cache.past for cache in caches}:
        raise Refusal(f"the graph itself still appends to '{min(str(value.name) for value in others)}'", _EXPORT)


def _fill_buffers(model: ir.Model, caches: list[_Cache]) -> bool:
    """A branch that begins a cache pads it to the past's rows, if those are more. Returns whether any needed that."""
    root, changed = Builder.of(model), False
    builders = {graph: root.within(graph) for graph in model.graphs()}
    for past, _, _, other in _first_calls(caches):
        assert other is not None
        build, new = builders[other[0]], other[0].outputs[other[1]]
        if not (made_by(new, "Pad") and past in ancestry([new])):
            spare = build("Sub", build.dimension(past, 2), build.dimension(new, 2))
            spare = build("Where", build("Less", spare, [0]), [0], spare)
            other[0].outputs[other[1]] = padded = build.unshared("Pad", new, build.vector([*[0] * 6, spare, 0]))
            padded.type, changed = past.type, True
    if changed:
        tidy(model)
    return changed


def _cost(model: ir.Model) -> str:
    pasts = Signature(model).pasts
    size = sum(math.prod(dim for dim in past.dims[1:] if isinstance(dim, int)) * past.dtype.itemsize for past in pasts)
    is_free = pasts and all(sum(isinstance(dim, str) for dim in past.dims[1:]) == 1 for past in pasts)
    return "each step copies it" + (f", {size * 1000 / 1e6:.3g} MB for every 1,000 tokens" if is_free else "")


def judge_in_place(model: ir.Model, report: Report) -> None:
    graph, carried = model.graph, states.find_states(model)
    found = {node: _caches(graph, node) for node in graph.all_nodes() if is_our_attention(node)}
    caches = [cache for each in found.values() for cache in each]
    pasts = {value for value in find_pasts(graph.inputs, set(graph.all_nodes())) if value.const_value is None}
    pasts -= carried.keys()
    pasts -= {
        value for value in pasts if all(op(node) == "Shape" or found.get(node) == [] for node in value.consumers())
    }
    report.in_place, report.in_place_reason, report.in_place_hint = False, None, None
    if not caches and not pasts:
        return
    try:
        if not caches:
            raise Refusal("no fused layer updates its cache", _EXPORT)
        _check(graph, caches, pasts, [named_inputs(node)["total_sequence_length"] for node in found if found[node]])
        if reason := states.obstacle(carried):
            raise Refusal(reason, _GROW)
    except Refusal as refusal:
        report.in_place_reason, report.in_place_hint = refusal.reason, f"{_cost(model)}; {refusal.hint}"
        return
    report.in_place = True
    report.changed |= states.read_copies(model, carried) | _fill_buffers(model, caches)
    # The memory planner trusts names, and a present bound in place is longer than past plus new.
    for present in (value for cache in caches for value in (cache.written, cache.present) if report.changed):
        if present.shape is not None and not isinstance(present.shape[2], int):
            present.shape = ir.Shape([*present.shape[:2], _PRESENT_LENGTH, *present.shape[3:]])
