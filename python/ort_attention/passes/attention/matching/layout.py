"""Where a logical [batch, token, head, channel] tensor lies in a value of the graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Dim, Survey, product, quotient, static
from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.views import Array, Frame, View, compact, pull_one, same
from ort_attention.graph.reading import FLOATS, op, operands


def along_heads(count: int) -> Array:
    return np.arange(count).reshape(1, -1, 1)


def along_channels(count: int) -> Array:
    return np.arange(count).reshape(1, 1, -1)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Sampled positions among `batch` sequences of `length` tokens."""

    frame: Frame
    batch: Dim
    length: Dim
    entry: Array
    position: Array

    @classmethod
    def sampled(cls, frame: Frame, batch: Dim, length: Dim, *, keys: bool = False) -> Tokens:
        def spread(dim: Dim, index: int) -> Array:
            if static(dim) is None and frame.typical(dim) < 2:
                raise Unknown("no input sizes were found that give more than one token")
            return frame.spread(dim, index)

        return cls(frame, batch, length, spread(batch, 0), spread(length, 2 if keys else 1))

    def head_major(self, value: ir.Value, heads: int, size: int) -> View:
        """All of a [batch, head, token, channel] tensor."""
        return View(self.frame, value, (self.entry, along_heads(heads), self.position, along_channels(size)))

    def token_major(self, value: ir.Value, heads: int, size: int) -> View:
        """All of a [batch, token, head * channel] tensor."""
        return View(self.frame, value, (self.entry, self.position, along_heads(heads) * size + along_channels(size)))

    def is_head_major(self, view: View, heads: int, size: int) -> bool:
        expected = self.head_major(view.value, heads, size)
        return view.dims == (self.batch, heads, self.length, size) and all(map(same, view.at, expected.at))


Factor = str | int  # "batch", "token", or the size of an axis of heads or channels


@dataclass(frozen=True, eq=False)
class Layout:
    """A value whose axes are the batch, the tokens and some fixed ones, from which `features` picks."""

    value: ir.Value
    axes: tuple[tuple[Factor, ...], ...]  # an axis with two factors has both folded into it; a factor may span axes
    features: Array  # [head, channel]: an index into the fixed axes, flattened
    tokens: Tokens = field(repr=False)

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def dims(self) -> list[Dim]:
        """One for each factor."""
        named: dict[Factor, Dim] = {"batch": self.tokens.batch, "token": self.tokens.length}
        return [factor if isinstance(factor, int) else named[factor] for factor in self.factors]

    @property
    def width(self) -> int:
        return math.prod(factor for factor in self.factors if isinstance(factor, int))

    @property
    def is_folded(self) -> bool:
        return any(len(axis) > 1 for axis in self.axes)

    @property
    def has_features_last(self) -> bool:
        """Whether each token's features lie together, as a projection writes them."""
        fixed_axes = [isinstance(factor, int) for factor in self.factors if factor != 1]
        return fixed_axes == sorted(fixed_axes)

    @property
    def is_token_major(self) -> bool:
        return self.has_features_last and not self.is_folded

    def view(self, tokens: Tokens) -> View:
        """The elements at other samples."""
        sizes = [factor for factor in self.factors if isinstance(factor, int)]
        features = iter(tokens.frame.unravel(self.features[None], sizes))
        named = {"batch": tokens.entry, "token": tokens.position}
        at = (next(features) if isinstance(factor, int) else named[factor] for factor in self.factors)
        return View(tokens.frame, self.value, tokens.frame.reshape(tuple(at), self.dims, tokens.frame.dims(self.value)))


def _explain_axis(coordinate: Array, dim: Dim, tokens: Tokens) -> tuple[tuple[Factor, ...], Array | None] | None:
    """The factors of one axis, and the coordinate along its fixed factor if it has one."""
    size = tokens.frame.size
    if (count := static(dim)) is not None and (feature := compact(coordinate)).shape[0] == 1:
        return (count,), feature
    named = [("batch", tokens.batch, tokens.entry), ("token", tokens.length, tokens.position)]
    for name, extent, index in named:
        if dim == extent and same(coordinate, index):
            return (name,), None
    for (outer, _, high), (inner, extent, low) in (named, named[::-1]):
        if dim == product(tokens.batch, tokens.length) and same(coordinate, high * size(extent) + low):
            return (outer, inner), None
    for name, extent, index in named:
        if (count := static(quotient(dim, extent))) is None:
            continue
        for factors, feature, rebuilt in (
            ((name, count), coordinate % count, coordinate // count),
            ((count, name), coordinate // size(extent), coordinate % size(extent)),
        ):
            if same(rebuilt, index) and compact(feature).shape[0] == 1:
                return factors, compact(feature)
    return None


def _joined_axes(view: View, tokens: Tokens) -> list[tuple[Array, Dim]]:
    """The batch may span adjacent axes, as with windows, and so may the tokens, as in an image."""
    axes = list(zip(view.at, view.dims, strict=True))
    for extent, index in ((tokens.batch, tokens.entry), (tokens.length, tokens.position)):
        for start, end in itertools.combinations(range(len(axes) + 1), 2):
            at, dims = zip(*axes[start:end], strict=True)
            is_span = len(dims) > 1 and 1 not in (dims[0], dims[-1]) and product(*dims) == extent
            if is_span and same(view.frame.ravel(at, dims), index):
                axes[start:end] = [(index, extent)]
                break
    return axes


def fit(view: View, tokens: Tokens, shape: tuple[int, int], *, shared: bool = False) -> Layout | None:
    """Describe a view of `shape` (heads, channels). If `shared`, one copy may serve the whole batch."""
    axes, features = [], view.frame.zero
    for coordinate, dim in _joined_axes(view, tokens):
        if (explained := _explain_axis(coordinate, dim, tokens)) is None:
            return None
        factors, feature = explained
        axes.append(factors)
        if feature is not None:
            features = features * next(factor for factor in factors if isinstance(factor, int)) + feature
    layout = Layout(view.value, tuple(axes), np.broadcast_to(features[0], shape), tokens)
    for name, optional in (("batch", shared or tokens.batch == 1), ("token", tokens.length == 1)):
        if layout.factors.count(name) not in ((0, 1) if optional else (1,)):
            return None
    return layout


@dataclass(frozen=True)
class Stop:
    """One tensor on the way back from an operand, which is `scale` times these elements."""

    view: View
    scale: float = 1.0

    def every(self, step: int) -> Stop:
        """Only every `step`th head."""
        return replace(self, view=replace(self.view, at=tuple(compact(each[:, ::step]) for each in self.view.at)))


def scaling(survey: Survey, node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """For a node that multiplies by a constant number, its operand and the number."""
    if node is None or op(node) not in ("Mul", "Div", "Neg"):
        return None
    if op(node) == "Neg":
        return operands(node)[0], -1.0
    first, second = operands(node)
    for operand, other in ((first, second), (second, first))[: 2 if op(node) == "Mul" else 1]:
        if (number := survey.scalar(other)) and math.isfinite(number):
            return operand, number if op(node) == "Mul" else 1 / number
    return None


def cast_source(survey: Survey, value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """The input of a Cast that loses nothing which a node working in `dtype` would keep."""
    node = value.producer()
    if node is None or op(node) not in ("Cast", "CastLike"):
        return None
    source = operands(node)[0]
    before, after = survey.dtype(source), survey.dtype(value)
    return source if before in FLOATS and after in (before, dtype, ir.DataType.FLOAT) else None


def walk_back(survey: Survey, start: Stop, dtype: ir.DataType, *, scaled: bool) -> list[Stop]:
    """Follow elements back for as long as they are only moved, cast or, if allowed, scaled."""
    stops = [start]
    while True:
        view, scale = stops[-1].view, stops[-1].scale
        if (earlier := pull_one(view)) is not None:
            stops.append(Stop(earlier, scale))
        elif (source := cast_source(survey, view.value, dtype)) is not None:
            stops.append(Stop(view.operand(source), scale))
        elif scaled and (step := scaling(survey, view.value.producer())):
            stops.append(Stop(view.operand(step[0]), scale * step[1]))
        else:
            return stops


@dataclass(frozen=True)
class Source:
    layout: Layout
    scale: float


def sources(
    survey: Survey,
    stops: Sequence[Stop],
    tokens: Tokens,
    shape: tuple[int, int],
    dtype: ir.DataType,
    shared: bool = False,
) -> Iterator[Source]:
    """The stops that an operand can be taken from, best first: no transposition, no cast, and as early as possible."""
    fitted = [(fit(stop.view, tokens, shape, shared=shared), stop.scale) for stop in reversed(stops)]
    found = [Source(layout, scale) for layout, scale in fitted if layout is not None]

    def effort(source: Source) -> tuple[bool, ...]:
        layout = source.layout
        return not layout.is_token_major, layout.is_folded, survey.dtype(layout.value) != dtype

    return iter(sorted(found, key=effort))
