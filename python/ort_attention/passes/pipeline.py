"""Runs the passes over a model, in order."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN, OPSET
from ort_attention.graph.operators import LENGTH_INPUT, our_nodes
from ort_attention.graph.reading import inline_functions, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.attention.contrib import move_contrib_nodes
from ort_attention.passes.attention.fuser import fuse_graph
from ort_attention.passes.block import fuse_blocks
from ort_attention.passes.cache.in_place import judge_in_place
from ort_attention.passes.cache.static import static_graph
from ort_attention.passes.linear import fuse_linear_attention
from ort_attention.passes.optimised import respell_optimised
from ort_attention.passes.options import Options
from ort_attention.passes.padding import blind_rows_matter, limit_padding, skip_padding
from ort_attention.passes.pooling import pool_early
from ort_attention.passes.report import Change, Layer, Premise, Refusal, Report
from ort_attention.passes.respelling import respell
from ort_attention.passes.unnoticed import unnoticed_attention

__all__ = ["Layer", "Report", "rewrite_model"]

# A pass changes the model in place, leaves it tidy, and returns what it did and what it left.
Pass = Callable[[ir.Model, Options], Sequence[Layer | Change]]

_log = logging.getLogger(__name__)


def simplify(model: ir.Model, options: Options) -> list[Change]:
    """A layer may be spread over local functions or pass through sequences, and so may the shapes that reach it."""
    inline_functions(model)
    for build in list(map(Builder.of(model).within, model.graphs())):
        if replacements := respell(build):
            cleanup.replace(build, replacements)
    tidy(model)  # a dead node would count as a second reader
    return []


def _fuse_layers(model: ir.Model, *, exact_padding: bool) -> list[Layer]:
    build, layers = Builder.of(model), []
    for graph in list(model.graphs()):
        layers += fuse_graph(model, build.within(graph), exact_padding=exact_padding)
    return layers


def fuse_attention(model: ir.Model, options: Options) -> list[Layer | Change]:
    """A padding token that sees no key gets zeros from a `key_mask`. If anything reads that, its mask stays a bias."""
    unfused = model.graph.clone()
    layers, changes = _fuse_layers(model, exact_padding=False), []
    if any(Premise.EMPTY_ROWS in layer.premises for layer in layers):
        if change := blind_rows_matter(model, options):
            model.graph = unfused
            layers, changes = _fuse_layers(model, exact_padding=True), [change]
        else:
            changes = limit_padding(model, options)
    return [*layers, *move_contrib_nodes(model), *changes]


PASSES: tuple[Pass, ...] = (
    simplify,
    respell_optimised,
    fuse_linear_attention,
    fuse_attention,
    fuse_blocks,
    pool_early,
    skip_padding,
)


def rewrite_model(model: ir.Model, *, after_attention: Callable[[], None] | None = None, **options: Any) -> Report:
    """Rewrites `model` in place, without reading its large weights. `options` are the fields of `Options`."""
    chosen = Options(**options)
    report = Report(already_fused=sum(node.op_type not in ("AddNorm", "BiasActivation") for node in our_nodes(model)))
    for run in PASSES:
        _log.debug("running the pass %s", run.__name__)
        report.add(run(model, chosen))
        if report.changed and our_nodes(model):
            model.opset_imports[DOMAIN] = OPSET
        if run is fuse_attention:
            report.add(unnoticed_attention(model, report.left))
            if after_attention:
                after_attention()
    _settle_cache(model, chosen, report)
    return report


def _settle_cache(model: ir.Model, options: Options, report: Report) -> None:
    """Comes last, since it judges the graph as it will run."""
    judge_in_place(model, report)
    report.static_cache = any(value.name == LENGTH_INPUT for value in model.graph.inputs)
    if options.static_cache and not report.static_cache:
        try:
            model.graph = static_graph(model)
        except Refusal as refusal:
            report.static_cache_reason = refusal.reason
        else:
            report.static_cache = report.changed = True
            judge_in_place(model, report)
