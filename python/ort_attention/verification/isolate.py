"""Cuts two models at the projections that they share, so that every layer is compared on its own.

A projection's input becomes an output, and its result becomes fixed noise. What is left needs no large weight, errors
do not grow from layer to layer, and attention sees strong, varied scores whatever the real weights are like.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Signature
from ort_attention.files.tensors import same_content
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import data_needs, inline_functions, operands, subgraphs, tidy
from ort_attention.verification.copies import repeat_rows
from ort_attention.verification.projections import Projection, activation_type, projection_of

PROBE = "input of "  # what the names of the added outputs begin with

_NOISE_ROWS = 61
_NOISE_TABLES = 4  # of each width, so that Q, K and V differ
_SAMPLED_CHANNELS = 16  # of an activation that no attention contributes to
_ATTENTION = re.compile("Attention|Rotary|Softmax")


@dataclass(frozen=True)
class Layers:
    models: list[ir.Model]
    attention: dict[str, int]  # for each output that attention contributes to, the last such layer, counted from 0


def isolate_layers(*originals: ir.Model) -> Layers | None:
    """None if the models share no projection."""
    models = [model.clone() for model in originals]
    for model in models:
        inline_functions(model)
    found = [_projections(model) for model in models]
    names = [name for name, first in found[0].items() if all(_same(first, other.get(name)) for other in found[1:])]
    if not names or min(model.opset_imports.get("", 0) for model in models) < 11:
        return None
    cuts = [{name: projections[name] for name in names} for projections in found]
    attended = [_fed_by_attention(model, projections) for model, projections in zip(models, cuts, strict=True)]
    # What follows the last projection, such as a vocoder, may cost far more than all the layers.
    kept = {name for each in attended for name in each} | {past.present for past in Signature(models[0]).pasts}
    for model, projections in zip(models, cuts, strict=True):
        _cut(model, projections, kept)
    return Layers(models, {name: layer for name, layer in attended[0].items() if layer >= 0})


def expose_inputs(*originals: ir.Model) -> list[ir.Model] | None:
    """The whole models, with the inputs of the projections and convolutions that they share as their only outputs."""
    models = [model.clone() for model in originals]
    found = []
    for model in models:
        inline_functions(model)
        weighted = [(node, dtype) for node in model.graph if (dtype := activation_type(node))]
        found.append({str(node.outputs[0].name): (operands(node)[0], dtype) for node, dtype in weighted})
    if not (names := [name for name in found[0] if all(name in other for other in found[1:])]):
        return None
    for model, inputs in zip(models, found, strict=True):
        build = Builder.of(model)
        model.graph.outputs.clear()
        for name in names:
            probe = build.unshared("Identity", inputs[name][0])
            probe.name, probe.dtype = PROBE + name, inputs[name][1]
            model.graph.outputs.append(probe)
        tidy(model)
    return models


def _branches(node: ir.Node) -> dict[str, ir.Graph]:
    names = ("then_branch", "else_branch") if node.op_type == "If" else ()
    return {name: node.attributes[name].as_graph() for name in names}


def _projections(model: ir.Model) -> dict[str, Projection]:
    """Those of the main graph, and those in the branches of a merged decoder."""
    graphs = [("", model.graph)]
    graphs += [(f" in {name}", branch) for node in model.graph for name, branch in _branches(node).items()]
    return {f"{p.output.name}{where}": p for where, graph in graphs for node in graph if (p := projection_of(node))}


def _same(first: Projection, second: Projection | None) -> bool:
    if second is None or any(getattr(first, key) != getattr(second, key) for key in ("width", "dtype", "adds_bias")):
        return False
    return same_content(first.weight, second.weight, start_only=True)


def _fed_by_attention(model: ir.Model, projections: dict[str, Projection]) -> dict[str, int]:
    """The outputs of the cut model that attention reaches, each with the last layer that does; -1 for rotary alone."""
    ends = {projection.output for projection in projections.values()}
    layers = itertools.count()
    reached: dict[ir.Value, int] = {}
    for node in model.graph.all_nodes():
        sources = [reached[value] for value in data_needs(node) if value in reached]
        if _ATTENTION.search(node.op_type):
            sources.append(-1 if "Rotary" in node.op_type else next(layers))
        if sources or subgraphs(node):  # whose nodes come later
            reached |= {value: max(sources, default=-1) for value in node.outputs if value not in ends}
    outputs = {PROBE + name: projection.input for name, projection in projections.items()}
    outputs |= {value.name or "": value for value in model.graph.outputs}
    return {name: reached[value] for name, value in outputs.items() if value in reached}


def _cut(model: ir.Model, projections: dict[str, Projection], kept: set[str | None]) -> None:
    for value in [value for value in model.graph.outputs if value.name not in kept]:
        model.graph.outputs.remove(value)
    root = Builder.of(model)
    builders = {graph: root.within(graph) for graph in model.graphs()}
    random = np.random.default_rng(0)
    tables: dict[tuple[int, ir.DataType, int], ir.Value] = {}
    noises = []
    for index, (name, projection) in enumerate(projections.items()):
        x, output = projection.input, projection.output
        assert isinstance(output.graph, ir.Graph)
        build = builders[output.graph]
        probe = build.unshared(
            "Identity", x if PROBE + name in kept else build("Slice", x, [0], [_SAMPLED_CHANNELS], [-1])
        )
        probe.dtype = projection.dtype
        _expose(model, probe, root).name = PROBE + name
        if output.graph is model.graph and output.is_graph_output():
            model.graph.outputs.remove(output)
        if not output.uses() and not output.is_graph_output():
            continue
        if (key := (projection.width, projection.dtype, index % _NOISE_TABLES)) not in tables:
            table = random.standard_normal((_NOISE_ROWS, projection.width), dtype=np.float32)
            tables[key] = root.constant(table.astype(projection.dtype.numpy()))
        noise = repeat_rows(build, tables[key], _NOISE_ROWS, build("Slice", build("Shape", x), [0], [-1]))
        noise.dtype = projection.dtype
        noises.append((output, noise))
    for output, noise in noises:
        output.replace_all_uses_with(noise, replace_graph_outputs=True)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)  # or the weights would stay
    model.ir_version = max(model.ir_version, 4)
    tidy(model)


def _expose(model: ir.Model, value: ir.Value, root: Builder) -> ir.Value:
    """Makes `value` an output of the model. If it lies in a branch, the other branch gives an empty tensor."""
    if value.graph is not model.graph:
        assert value.dtype is not None
        choice = next(node for node in model.graph if any(b is value.graph for b in _branches(node).values()))
        for branch in _branches(choice).values():
            result = value
            if branch is not value.graph:
                result = root.within(branch).unshared("Identity", np.zeros(0, value.dtype.numpy()))
                result.dtype = value.dtype
            branch.outputs.append(result)
        choice.resize_outputs(len(choice.outputs) + 1)
        choice.outputs[-1].dtype, value = value.dtype, choice.outputs[-1]
    model.graph.outputs.append(value)
    return value
