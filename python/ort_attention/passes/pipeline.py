"""Runs the passes over a model, in order."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN, OPSET
from ort_attention.graph.operators import LENGTH_INPUT, our_nodes
from ort_attention.graph.reading import inline_functions, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.attention.contrib import move_contrib_nodes
from ort_attention.passes.attention.fuser import fuse_graph
from ort_attention.passes.cache.in_place import judge_in_place
from ort_attention.passes.cache.static import make_static
from ort_attention.passes.report import Layer, Refusal, Report
from ort_attention.passes.respelling import respell

__all__ = ["Layer", "Report", "rewrite_model"]


def _simplify(model: ir.Model) -> None:
    """A layer may be spread over local functions or pass through sequences, and so may the shapes that reach it."""
    inline_functions(model)
    for build in list(map(Builder.of(model).within, model.graphs())):
        if replacements := respell(build):
            cleanup.replace(build, replacements)
    tidy(model)  # a dead node would count as a second reader


def rewrite_model(model: ir.Model, *, static_cache: bool = False, exact_padding: bool = False) -> Report:
    """Rewrite `model` in place, without reading its large weights.

    What a decoder computes for padding tokens may change. If the model mixes that into real tokens, by other means
    than attention, `exact_padding` keeps it as it was, at the price of a [queries, keys] bias.
    """
    _simplify(model)
    report = Report(already_fused=len(our_nodes(model)))
    build = Builder.of(model)
    for graph in list(model.graphs()):
        report.layers += fuse_graph(model, build.within(graph), exact_padding=exact_padding)
    report.layers += move_contrib_nodes(model.graph)
    report.changed = bool(report.fused)
    if report.changed:
        model.opset_imports[DOMAIN] = OPSET
    judge_in_place(model.graph, report)

    report.static_cache = any(value.name == LENGTH_INPUT for value in model.graph.inputs)
    if static_cache and not report.static_cache:
        try:
            if not report.in_place:
                raise Refusal(report.in_place_reason or "it has no cache")
            make_static(model, build)
            report.static_cache = report.changed = True
        except Refusal as refusal:
            report.static_cache_reason = refusal.reason
    return report
