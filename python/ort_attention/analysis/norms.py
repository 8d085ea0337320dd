"""Reads a LayerNorm or an RMS norm over the last axis, as a node or in any spelling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Survey, static
from ort_attention.analysis.symbolic.geometry import reduced_axes
from ort_attention.graph.reading import FLOATS, MICROSOFT, attribute, made_by, op, operands, optional_input

MAX_CHANNELS = 2**17
_NODES = {"LayerNormalization": False, "RMSNormalization": True, "SimplifiedLayerNormalization": True}  # is it RMS?
_SKIP_NODES = {f"{MICROSOFT}.SkipLayerNormalization": False, f"{MICROSOFT}.SkipSimplifiedLayerNormalization": True}


@dataclass(frozen=True)
class Norm:
    """`norm(source + residual + bias) * factor * weights + shift`."""

    source: ir.Value
    rms: bool
    epsilon: float
    factor: float = 1.0
    weights: tuple[ir.Value, ...] = ()  # each has one number for each channel
    shift: ir.Value | None = None
    residual: ir.Value | None = None
    bias: ir.Value | None = None
    total: ir.Value | None = None  # the sum, where a node gives it out

    def weight(self, survey: Survey, channels: int) -> np.ndarray | None:
        """All the factors in one, in float64, if they are constants."""
        total = np.full(channels, self.factor)
        for value in self.weights:
            if (data := survey.constant(value, MAX_CHANNELS)) is None:
                return None
            total = total * data.astype(np.float64).ravel()
        return total


@dataclass(frozen=True)
class _Spread:
    """`factor * (mean(source ** 2) + epsilon) ** power`."""

    source: ir.Value
    factor: float = 1.0
    epsilon: float = 0.0
    power: float = 1.0

    def to_the(self, power: float) -> _Spread | None:
        return replace(self, factor=self.factor**power, power=self.power * power) if self.factor > 0 else None


def is_for_each_channel(survey: Survey, value: ir.Value, like: ir.Value) -> bool:
    """Whether it is a vector along the last axis of `like`, and no activation."""
    if not survey.has_dims(value) or survey.facts[value].is_activation or survey.facts[value].sized:
        return False
    dims, whole = survey.dims(value), survey.dims(like)
    return 0 < len(dims) <= len(whole) and dims[-1] == whole[-1] and all(dim == 1 for dim in dims[:-1])


class _Reader:
    def __init__(self, survey: Survey, dtype: ir.DataType) -> None:
        self.survey, self.dtype = survey, dtype

    def uncast(self, value: ir.Value) -> ir.Value:
        """Before the casts that lose nothing which a node working in our type would keep."""
        while (node := made_by(value, "Cast", "CastLike", "Identity")) is not None:
            before, after = self.survey.dtype(source := operands(node)[0]), self.survey.dtype(value)
            if before not in FLOATS or after not in (before, self.dtype, ir.DataType.FLOAT):
                break
            value = source
        return value

    def widened(self, value: ir.Value) -> ir.Value:
        """What was cast up to give `value`, or `value` itself."""
        source = self.uncast(value)
        while self.survey.dtype(value) != self.dtype and value is not source:
            value = operands(value.producer())[0]  # type: ignore[arg-type]
        return value

    def _are_alike(self, a: ir.Value, b: ir.Value) -> bool:
        return self.survey.key(self.uncast(a)) == self.survey.key(self.uncast(b))

    def _over_channels(self, node: ir.Node) -> bool:
        last = len(self.survey.dims(operands(node)[0])) - 1
        return reduced_axes(self.survey, node) == [last] and bool(attribute(node, "keepdims", 1))

    def _squared(self, value: ir.Value) -> ir.Value | None:
        if (node := made_by(self.uncast(value), "Mul", "Pow")) is None:
            return None
        a, b = operands(node)
        return a if (self._are_alike(a, b) if op(node) == "Mul" else self.survey.scalar(b) == 2) else None

    def _spread(self, value: ir.Value) -> _Spread | None:
        if (node := self.uncast(value).producer()) is None:
            return None
        kind, inputs, survey = op(node), operands(node), self.survey
        if kind in ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2"):
            source = self._squared(inputs[0]) if kind in ("ReduceMean", "ReduceSum") else inputs[0]
            if source is None or not self._over_channels(node) or not (count := static(survey.dims(source)[-1])):
                return None
            return _Spread(source, 1.0 if kind == "ReduceMean" else count).to_the(0.5 if kind == "ReduceL2" else 1)
        if kind in ("Sqrt", "Reciprocal"):
            return (inner := self._spread(inputs[0])) and inner.to_the(0.5 if kind == "Sqrt" else -1)
        if kind not in ("Add", "Mul", "Div", "Pow"):
            return None
        side = int(survey.scalar(inputs[1]) is None)
        if (number := survey.scalar(inputs[1 - side])) is None or (inner := self._spread(inputs[side])) is None:
            return None
        if kind == "Add":
            return replace(inner, epsilon=inner.epsilon + number / inner.factor) if inner.power == 1 else None
        if kind == "Pow":
            return None if side else inner.to_the(number)
        if kind == "Div" and side and (inner := inner.to_the(-1)) is None:
            return None
        scale = 1 / number if kind == "Div" and not side and number else number
        return replace(inner, factor=inner.factor * scale) if scale > 0 else None

    def _centred(self, value: ir.Value) -> ir.Value | None:
        """The x of x - mean(x)."""
        node = made_by(self.uncast(value), "Sub")
        mean = node and made_by(self.uncast(operands(node)[1]), "ReduceMean")
        if node is None or mean is None or not self._are_alike(operands(mean)[0], operands(node)[0]):
            return None
        return operands(node)[0] if self._over_channels(mean) else None

    def _spelled_out(self, node: ir.Node) -> Norm | None:
        pairs = [operands(node), operands(node)[::-1]] if op(node) == "Mul" else [operands(node)]
        for source, divisor in pairs:
            spread = self._spread(divisor)
            spread = spread and (spread if op(node) == "Mul" else spread.to_the(-1))
            if spread and spread.power == -0.5 and spread.epsilon > 0 and self._are_alike(source, spread.source):
                whole = self._centred(source)
                return Norm(whole or source, whole is None, spread.epsilon, spread.factor)
        return None

    def _of_node(self, node: ir.Node) -> Norm | None:
        source, used = operands(node)[0], [each for each in node.outputs[1:3] if each.uses() or each.is_graph_output()]
        if op(node) in _NODES:
            if attribute(node, "axis", -1) not in (-1, len(self.survey.dims(source)) - 1):
                return None
            norm = Norm(source, _NODES[op(node)], attribute(node, "epsilon", 1e-5), shift=optional_input(node, 2))
            norm = replace(norm, weights=(operands(node)[1],))
        else:
            rms = _SKIP_NODES[op(node)]
            norm = Norm(source, rms, attribute(node, "epsilon", 1e-12), weights=(operands(node)[2],))
            norm = replace(norm, residual=node.inputs[1], total=node.outputs[3] if len(node.outputs) > 3 else None)
            norm = replace(norm, shift=None if rms else optional_input(node, 3), bias=optional_input(node, 4 - rms))
        vectors = filter(None, (*norm.weights, norm.shift, norm.bias))
        return None if used or not all(is_for_each_channel(self.survey, each, source) for each in vectors) else norm

    def read(self, result: ir.Value, may_pass: Callable[[ir.Value], bool], steps: int = 6) -> Norm | None:
        node, survey = result.producer(), self.survey
        if node is None or result.index() or not steps or not all(map(survey.has_dims, operands(node))):
            return None
        if op(node) in _NODES or op(node) in _SKIP_NODES:
            return self._of_node(node)
        if op(node) in ("Mul", "Div") and (norm := self._spelled_out(node)):
            return norm
        if op(node) not in ("Add", "Mul", "Cast", "CastLike", "Identity"):
            return None
        inner, *others = sorted(operands(node), key=lambda value: not survey.facts[value].is_activation)
        if op(node) not in ("Add", "Mul"):
            inner, others = operands(node)[0], []
        number = survey.scalar(others[0]) if op(node) == "Mul" else None
        is_step = (
            (number or is_for_each_channel(survey, others[0], inner)) if others else self.uncast(result) is not result
        )
        if not is_step or survey.dims(inner) != survey.dims(result) or not may_pass(inner):
            return None
        if (norm := self.read(inner, may_pass, steps - 1)) is None or (others and norm.shift is not None):
            return None
        if op(node) == "Add":
            return replace(norm, shift=others[0])
        return replace(norm, factor=norm.factor * number) if number else replace(norm, weights=(*norm.weights, *others))


def read_norm(
    survey: Survey, result: ir.Value, dtype: ir.DataType, may_pass: Callable[[ir.Value], bool] = lambda value: True
) -> Norm | None:
    """The norm that gives `result`, for a node that works in `dtype`. `may_pass` allows each step before it."""
    reader = _Reader(survey, dtype)
    if not survey.has_dims(result) or not survey.dims(result) or not static(survey.dims(result)[-1]):
        return None
    if (norm := reader.read(result, may_pass)) is None or survey.dims(norm.source) != survey.dims(result):
        return None
    return replace(norm, source=reader.widened(norm.source))
