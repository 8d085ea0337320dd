"""The [batch, token] grid of a padded batch, and where it lies in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_attention.analysis.symbolic import Integer, Shapes
from ort_attention.analysis.symbolic.expressions import as_poly, terms_of
from ort_attention.analysis.symbolic.geometry import Dims, volume
from ort_attention.graph.operators import named_inputs
from ort_attention.graph.reading import made_by, operands


class Axes(NamedTuple):
    """Counted from the end, so that broadcasting keeps them. One axis may hold both."""

    batch: int
    token: int
    # Of an axis that holds both:
    batch_is_inner: bool = False
    copies: int = 1  # adjacent places for each token; the whole may repeat too
    listing: ir.Node | None = None  # the axis holds the tokens that this NonZero lists, and not all in their order

    @property
    def is_flat(self) -> bool:
        return self.batch == self.token


RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
MATRIX = Axes(-2, -1)  # of [batch, token]
VECTORS = Axes(-3, -2)  # of [batch, token, feature]


def with_grid(row: Sequence[int], axes: Axes, batch: object, token: object) -> list:
    """A row's sizes, with those of the batch and the tokens in their places. A flat axis takes `token`."""
    sizes, given = iter(row), {axes.batch: batch, axes.token: token}
    return [given[axis] if axis in given else next(sizes) for axis in range(-len(row) - len(given), 0)]


class Grid:
    """The tokens of an attention node.

    A token's *row* of a tensor is all that lies at its place on the tensor's `Axes`. Sizes suggest where those are,
    but that is only a convention: what is proved, node by node, is that a row is made from the same token's rows.
    With a cache, some tensors have rows for the past too. The new tokens are then the last.
    """

    def __init__(self, shapes: Shapes, attention: ir.Node) -> None:
        inputs = named_inputs(attention)
        self.shapes, self.total = shapes, inputs["total_sequence_length"]
        self._mask = inputs.get("key_mask") or inputs.get("attention_bias")
        self.batch, self.length = shapes.dims(inputs["query"])[:2]
        self.count = self.batch * self.length
        self.keys = shapes.vector(self.total)[0]
        self._lengths = {self.length, self.keys, *(shapes.dims(self._mask)[-1:] if self._mask else ())}
        self._pasts = {as_poly(size) for size in shapes.free_sizes if size.args[0].is_graph_input() and not size.low}
        self._listings: dict[Integer, ir.Node] = {}
        self._axes: dict[ir.Value, Axes | None] = {}

    @property
    def mask(self) -> ir.Value:
        """The node's `key_mask`, or else its `attention_bias`."""
        assert self._mask is not None
        return self._mask

    def is_length(self, dim: Integer) -> bool:
        if isinstance(dim, int):
            return dim in self._lengths
        # The graph need not demand that all of its caches are equally long.
        is_cached = self.keys != self.length and dim - self.length in self._pasts
        return is_cached or self.shapes.algebra.substitute(dim, {}) in self._lengths

    def _is_multiple(self, dim: Integer) -> bool:
        if isinstance(self.count, int) or isinstance(dim, int):
            return dim == self.count
        return any(dim == factor * self.count for factor in terms_of(dim).values())

    def axes(self, value: ir.Value) -> Axes | None:
        """None unless the value has a row for each token."""
        if value not in self._axes:
            self._axes[value] = self._find(value, self.shapes.dims(value)) if self.shapes.has_dims(value) else None
        return self._axes[value]

    def _find(self, value: ir.Value, dims: Dims) -> Axes | None:
        rank = len(dims)
        if rank >= 2 and dims[0] == self.batch and self.is_length(dims[1]):
            return Axes(-rank, 1 - rank)
        batches = [axis for axis in range(-rank, 0) if dims[axis] == self.batch]
        tokens = [axis for axis in range(-rank, 0) if self.is_length(dims[axis])]
        if batches and len(tokens) == 1 and batches[0] != tokens[0]:
            return Axes(batches[0], tokens[0])
        return self._find_flat(value, dims)

    def _find_flat(self, value: ir.Value, dims: Dims) -> Axes | None:
        node = value.producer()
        # The producer's inputs were asked first, or this would recurse through the whole graph.
        source = next(filter(None, map(self._axes.get, operands(node) if node else ())), None)
        if node and made_by(value, "NonZero") and source and source == Axes(source.token, source.token):
            self._listings[dims[1]] = node
        flat = [axis for axis in range(-len(dims), 0) if dims[axis] in self._listings or self._is_multiple(dims[axis])]
        if len(flat) != 1:
            return None
        (axis,) = flat
        if dims[axis] in self._listings:
            return Axes(axis, axis, listing=self._listings[dims[axis]])
        if node is None or source is None or source.listing is not None:
            return Axes(axis, axis)
        found = Axes(axis, axis, source.batch_is_inner or source.token < source.batch, source.copies)
        if made_by(value, *RESHAPES) and self._axes.get(operands(node)[0]):
            before, after = self.strides(operands(node)[0], source)[1], self.strides(value, found._replace(copies=1))[1]
            if isinstance(before, int) and isinstance(after, int) and 0 < after <= before:
                return found._replace(copies=before // after)
            return found._replace(copies=1)
        return found

    def fits(self, value: ir.Value, axes: Axes) -> bool:
        """Whether the value has the grid on these axes, or broadcasts along them."""
        if not self.shapes.has_dims(value):
            return False
        batch, token = (self.size(value, axis) for axis in axes[:2])
        if axes.is_flat:
            return batch == 1 or self.axes(value) == axes or (batch == self.count and axes.copies == 1)
        return batch in (1, self.batch) and (token == 1 or self.is_length(token))

    def size(self, value: ir.Value, axis: int) -> Integer:
        dims = self.shapes.dims(value)
        return dims[axis] if -axis <= len(dims) else 1

    def row(self, value: ir.Value, axes: Axes) -> list[int] | None:
        """The sizes of a row, if they are fixed. A value that broadcasts counts as having `axes`."""
        if axes.is_flat and self.size(value, axes.token) not in (1, self.count):
            return None
        rank = max(len(self.shapes.dims(value)), -axes.batch, -axes.token)
        sizes = [self.size(value, axis) for axis in range(-rank, 0) if axis not in axes[:2]]
        fixed = [size for size in sizes if isinstance(size, int) and size > 0]
        return fixed if len(fixed) == len(sizes) else None

    def strides(self, value: ir.Value, axes: Axes) -> tuple[Integer, Integer]:
        """Elements from one batch entry to the next, and from one token to the next."""
        dims = self.shapes.dims(value)
        batch, token = (volume(dims[len(dims) + axis + 1 :]) for axis in axes[:2])
        if axes.is_flat:
            batch = token = token * axes.copies
            batch, token = (batch, token * self.batch) if axes.batch_is_inner else (batch * self.length, token)
        return (0 if self.batch == 1 else batch), token
