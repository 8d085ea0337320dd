"""Recognises an RMS norm over a head's channels by running it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import apply
from ort_attention.analysis.survey import Survey
from ort_attention.analysis.views import Array, View, compact, same
from ort_attention.graph.reading import attribute, op, operands
from ort_attention.passes.attention.matching.layout import along_channels, cast_source

_NORM_NODES = ("RMSNormalization", "SimplifiedLayerNormalization")
_SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", *_NORM_NODES)
# Only smooth operators: what they do at a few magnitudes, they do at all.
_SMOOTH = ("Add", "Cast", "Div", "Identity", "Mul", "Pow", "Reciprocal", "Sqrt", *_SUMS)
_MAX_NODES = 20


@dataclass(frozen=True, eq=False)
class Norm:
    unnormed: View
    weight: Array
    epsilon: float


def _region(survey: Survey, result: ir.Value, dtype: ir.DataType) -> tuple[ir.Value, list[ir.Node]] | None:
    """The nearest value from which smooth operators, one of them a sum, make `result`; and those, in order."""
    frontier = {result}
    nodes: list[ir.Node] = []
    while frontier and len(nodes) < _MAX_NODES:
        latest = max(frontier, key=survey.depth)
        if len(frontier) == 1 and any(op(node) in _SUMS for node in nodes):
            return latest, nodes[::-1]
        node = latest.producer()
        if node is None or op(node) not in _SMOOTH or latest.index():
            return None
        if op(node) == "Cast" and cast_source(survey, latest, dtype) is None:
            return None
        nodes.append(node)
        frontier.remove(latest)
        for value in operands(node):
            if (data := survey.constant(value)) is None:
                frontier.add(value)
            elif data.size > 1 and data.size != data.shape[-1]:
                return None
    return None


def _run(survey: Survey, nodes: list[ir.Node], source: ir.Value, x: Array) -> Array:
    """In float64, so that the weight and epsilon can be read off the result."""
    known = {source: x}
    for node in nodes:
        inputs = [known[value] if value in known else np.asarray(survey.constant(value)) for value in operands(node)]
        inputs = [each if each.dtype.kind in "iu" else each.astype(np.float64) for each in inputs]
        if op(node) in _NORM_NODES:
            axes = tuple(range(attribute(node, "axis", -1) % x.ndim, x.ndim))
            mean_square = np.mean(inputs[0] ** 2, axis=axes, keepdims=True)
            result = inputs[0] * inputs[1] / np.sqrt(mean_square + attribute(node, "epsilon", 1e-5))
        else:
            result = inputs[0] if op(node) == "Cast" else apply(node, list(inputs))
        known[node.outputs[0]] = result
    return result


def find_norm(survey: Survey, view: View, size: int, dtype: ir.DataType) -> Norm | None:
    if not view.at or view.dims[-1] != size or not same(view.at[-1], along_channels(size)):
        return None
    if any(compact(each).shape[2] > 1 for each in view.at[:-1]):
        return None
    region = _region(survey, view.value, dtype)
    if region is None or survey.dims(region[0]) != view.dims:
        return None
    source, nodes = region
    x = np.random.default_rng(0).standard_normal((2,) * (len(view.at) - 1) + (size,))

    def root_mean_square(x: Array, epsilon: float = 0) -> Array:
        return np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon)

    def gains(x: Array) -> Array:
        return (_run(survey, nodes, source, x) * root_mean_square(x) / x).reshape(-1, size)[0]

    with np.errstate(all="ignore"):
        # Epsilon vanishes beside a huge input, and decides the result for a tiny one.
        weight, tiny = gains(x * 1e12), x * 1e-6
        strongest = np.argmax(np.abs(weight))
        epsilon = ((weight / gains(tiny))[strongest] ** 2 - 1) * root_mean_square(tiny).flat[0] ** 2
        if not epsilon > 1e-20:
            return None
        for scaled in (x * 1e-4, x * 1e-2, x, x * 1e3):
            expected = scaled * weight / root_mean_square(scaled, epsilon)
            if not np.allclose(_run(survey, nodes, source, scaled), expected, rtol=1e-7, atol=0):
                return None
    return Norm(view.operand(source), weight, float(epsilon))
