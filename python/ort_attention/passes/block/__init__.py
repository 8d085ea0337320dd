"""Fuses the rest of a block round our attention nodes: projections, biases, norms and activations."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.symbolic import Unknown
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import is_our_attention, our_nodes
from ort_attention.graph.reading import FLOATS, op, operands, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.block.activations import find_activations, write_activation
from ort_attention.passes.block.norms import fuse_norms
from ort_attention.passes.block.projections import Merge, Merger, users
from ort_attention.passes.block.qkv import Operands, absorb_norms, read_operands, write_operands
from ort_attention.passes.block.site import Site
from ort_attention.passes.options import Options
from ort_attention.passes.report import Change

__all__ = ["fuse_blocks"]

_SUMMARIES = {
    "projections": "merged projections for Q, K and V",
    "gates": "merged projections for gate and up",
    "biases": "attention nodes that add the biases of Q, K and V",
    "norms": "fused norms",
    "activations": "fused activations",
}


def _bypass_idle_casts(model: ir.Model) -> None:
    facts = Facts(model.graph)
    for node in list(model.graph.all_nodes()):
        if op(node) == "Cast" and not (result := node.outputs[0]).is_graph_output():
            source = operands(node)[0]
            if facts[source].dtype == facts[result].dtype in FLOATS:
                result.replace_all_uses_with(source)
    tidy(model)


def _without_copies(merges: Iterable[Merge | None]) -> set[Merge]:
    """Those after which no old weight is needed any more, so that the model does not grow."""
    alike: dict[object, list[Merge]] = defaultdict(list)
    for merge in filter(None, merges):
        alike[merge.key].append(merge)
    kept: set[Merge] = set()
    for group in alike.values():
        nodes = {part.node for merge in group for part in merge.parts}
        weights = [part.matrices[0] for part in group[0].parts]
        if all(users(weight) <= nodes and not weight.is_graph_output() for weight in weights):
            kept.update(group)
    return kept


def _operands(site: Site) -> list[Operands]:
    found = []
    for node in filter(is_our_attention, site.nodes):
        with contextlib.suppress(Unknown):
            found.append(read_operands(site, node))
    return list(filter(None, found))


def _sites(model: ir.Model, options: Options, counts: Counter[str]) -> list[Site]:
    build = Builder.of(model)
    sites = [Site(model, build.within(graph), options.shared_weights, counts) for graph in model.graphs()]
    for site in sites:
        for node in filter(is_our_attention, site.nodes):
            with contextlib.suppress(Unknown):
                absorb_norms(site, node)
    if not counts:
        return sites
    tidy(model)  # or the old norms would count as readers of the projections
    return [Site(model, build.within(graph), options.shared_weights, counts) for graph in model.graphs()]


def fuse_blocks(model: ir.Model, options: Options) -> list[Change]:
    if options.attention_only or not any(map(is_our_attention, our_nodes(model))):
        return []
    _bypass_idle_casts(model)
    counts, merger = Counter[str](), Merger(model.graph)
    sites = _sites(model, options, counts)
    plans = [(site, _operands(site), list(find_activations(site))) for site in sites]
    wanted = [layer.merge for _, layers, _ in plans for layer in layers]
    merges = _without_copies(wanted + [found.merge for _, _, activations in plans for found in activations])
    for site, layers, activations in plans:
        for layer in layers:
            write_operands(site, layer if layer.merge in merges else replace(layer, merge=None), merger)
        for found in activations:
            write_activation(site, found if found.merge in merges else replace(found, merge=None), merger)
        fuse_norms(site)
    for site in sites:
        nodes = [*site.nodes, *site.build.nodes]
        site.replacements |= cleanup.rewire_shapes(model, nodes, site.tensors.lengths, site.replacements, set())
        cleanup.replace(site.build, site.replacements)
    tidy(model)
    return [Change(kind, f"{text}: {counts[kind]}", counts[kind]) for kind, text in _SUMMARIES.items() if counts[kind]]
