"""Makes one BiasActivation node of an activation, the projection's bias before it and the gate after it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from ort_attention.analysis.survey import static
from ort_attention.graph.reading import FLOATS, MICROSOFT, attribute, op, operands, optional_input, readers
from ort_attention.passes.block.projections import Columns, Merge, Merger, plan_merge, read_projection, trace_columns
from ort_attention.passes.block.site import Site

_CURVES = {"Erf": "gelu", "Tanh": "gelu_tanh", "Sigmoid": "silu"}
_NODES = {
    "Gelu": "gelu",
    "Relu": "relu",
    "Swish": "silu",
    f"{MICROSOFT}.BiasGelu": "gelu",
    f"{MICROSOFT}.FastGelu": "gelu_tanh",
    f"{MICROSOFT}.Gelu": "gelu",
    f"{MICROSOFT}.QuickGelu": "silu",
}
_ARGUMENTS = {"Erf": [0, math.sqrt(0.5)], "Tanh": np.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])}
_ROUNDING = {ir.DataType.FLOAT: 2e-6, ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 1.6e-2}  # of a few constants
_MAX_NODES = 14
_X, _ZERO = Polynomial([0, 1]), Polynomial([0])

_Formula = tuple[Polynomial, Polynomial]  # p(x) + q(x) * curve(...)


@dataclass(frozen=True, eq=False)
class Activation:
    source: ir.Value
    result: ir.Value
    nodes: frozenset[ir.Node]
    kind: str
    alpha: float = 1.0
    bias: ir.Value | None = None
    up: ir.Value | None = None
    halves: tuple[Columns, ...] = ()  # of the source and of `up`
    merge: Merge | None = None


def _region(site: Site, result: ir.Value, curve: ir.Node) -> tuple[ir.Value, list[ir.Node]] | None:
    """The nearest value from which arithmetic and `curve` make `result`; and those nodes, in order."""
    frontier, nodes = {result}, list[ir.Node]()
    while frontier and len(nodes) < _MAX_NODES:
        latest = max(frontier, key=site.survey.depth)
        if len(frontier) == 1 and curve in nodes:
            return latest, nodes[::-1]
        node = latest.producer()
        if node is None or not (node is curve or op(node) in ("Add", "Sub", "Mul", "Div", "Pow")):
            return None
        nodes.append(node)
        frontier = frontier - {latest} | {value for value in operands(node) if site.survey.scalar(value) is None}
    return None


def _step(kind: str, a: _Formula, b: _Formula) -> _Formula | None:
    number = b[0].coef[0] if b[1] == _ZERO and b[0].degree() == 0 else None
    if kind in ("Add", "Sub"):
        sign = 1 if kind == "Add" else -1
        return a[0] + sign * b[0], a[1] + sign * b[1]
    if kind == "Mul" and _ZERO in (a[1], b[1]):
        return a[0] * b[0], a[0] * b[1] + a[1] * b[0]
    if kind == "Div" and number:
        return a[0] / number, a[1] / number
    return (a[0] ** int(number), _ZERO) if kind == "Pow" and number in (2, 3) and a[1] == _ZERO else None


def _multiplied_out(site: Site, result: ir.Value, curve: ir.Node) -> Activation | None:
    if (region := _region(site, result, curve)) is None:
        return None
    source, nodes = region
    known, argument = {source: (_X, _ZERO)}, _ZERO
    for node in nodes:
        inputs = [known.get(value) or (Polynomial([site.survey.scalar(value) or 0]), _ZERO) for value in operands(node)]
        if node is curve:
            argument = inputs[0][0]
        if (formula := (_ZERO, _X**0) if node is curve else _step(node.op_type, *inputs)) is None:
            return None
        known[node.outputs[0]] = formula
    alpha = float(argument.deriv()(0)) if op(curve) == "Sigmoid" else 1.0
    wanted = [[0], [0, 1], [0, alpha]] if op(curve) == "Sigmoid" else [[0, 0.5], [0, 0.5], _ARGUMENTS[op(curve)]]
    for found, coefficients in zip((*known[result], argument), wanted, strict=True):
        tolerance = _ROUNDING[site.survey.dtype(result)]
        if len(found) != len(coefficients) or not np.allclose(found.coef, coefficients, tolerance, 0):  # type: ignore[arg-type]
            return None
    return Activation(source, result, frozenset(nodes), _CURVES[op(curve)], alpha)


def _plain(site: Site, node: ir.Node) -> Activation | None:
    result = node.outputs[0]
    if op(node) in _NODES:
        kind = "gelu_tanh" if attribute(node, "approximate") == "tanh" else _NODES[op(node)]
        alpha = attribute(node, "alpha", 1.702 if node.op_type == "QuickGelu" else 1.0)
        return Activation(operands(node)[0], result, frozenset([node]), kind, alpha, optional_input(node, 1))
    for _ in range(4):
        if not site.is_private(result):
            break
        if found := _multiplied_out(site, result := readers(result)[0].outputs[0], node):
            return found
    return None


def _with_gate(site: Site, found: Activation, width: int) -> Activation:
    survey = site.survey
    if not site.is_private(found.result) or op(gate := readers(found.result)[0]) != "Mul":
        return found
    up = operands(gate)[1 - operands(gate).index(found.result)]
    if up is found.result or not survey.has_dims(up) or survey.dims(up) != survey.dims(found.result):
        return found
    halves = tuple(trace_columns(site, value, width) for value in (found.source, up)) if found.bias is None else ()
    found = replace(found, result=gate.outputs[0], nodes=found.nodes | {gate}, up=up, halves=halves)
    is_needed = halves and not _gating(site, found)
    return replace(found, merge=plan_merge(site, set(found.nodes), halves) if is_needed else None)


def _gating(site: Site, found: Activation) -> int:
    """The attribute `gated`, if both halves lie in one tensor already."""
    if not found.halves or (source := found.halves[0].source) is not found.halves[1].source:
        return 0
    picks, width = [each.picked for each in found.halves], found.halves[0].width
    if site.survey.dims(source) != (*site.survey.dims(found.result)[:-1], width):
        return 0
    return next((n for n in (1, 2) if np.array_equal(np.concatenate(picks[:: 3 - 2 * n]), np.arange(width))), 0)


def find_activations(site: Site) -> Iterator[Activation]:
    """Those that follow a projection."""
    survey, taken = site.survey, set[ir.Value]()
    for node in site.nodes:
        if (op(node) not in _CURVES and op(node) not in _NODES) or survey.dtype(node.outputs[0]) not in FLOATS:
            continue
        found = _plain(site, node) if survey.has_dims(node.outputs[0]) else None
        dims = survey.dims(found.source) if found else ()
        if not found or not dims or dims != survey.dims(found.result) or not (width := static(dims[-1])):
            continue
        if read_projection(site, trace_columns(site, found.source, width).source) is None:
            continue
        gated = _with_gate(site, found, width)
        yield found if gated.result in taken else gated
        taken.add(gated.result)


def write_activation(site: Site, found: Activation, merger: Merger) -> None:
    survey, source, bias, up, gated = site.survey, found.source, found.bias, found.up, _gating(site, found)
    nodes = found.nodes
    if found.merge is not None:
        (source, bias), up, gated = merger.write(site, found.merge), None, 1
        wanted = (*survey.dims(found.result)[:-1], len(found.merge.order))
        source = site.tensors.lengths.reshape(source, survey.dims(source), wanted, found.source)
        site.counts["gates"] += 1
    else:
        if gated:
            source, up = found.halves[0].source, None
            nodes |= {node for half in found.halves for value in half.path if (node := value.producer())}
        if bias is None and not source.is_graph_output() and nodes.issuperset(readers(source)):
            source, bias = site.without_bias(source)
    if bias is None and len(nodes) == 1:  # it is one node already
        return
    inputs = {"input": source, "bias": bias and site.as_vector(bias, survey.dtype(found.result)), "up": up}
    attributes = {"activation": found.kind, "gated": gated} | ({"alpha": found.alpha} if found.alpha != 1 else {})
    site.add("BiasActivation", inputs, attributes, found.result)
    site.counts["activations"] += 1
