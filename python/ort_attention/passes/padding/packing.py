"""Gathers the rows that matter into tensors of one batch entry, and puts them back."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.token_rows import Axes, Demand
from ort_attention.analysis.token_rows.grid import with_grid
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import made_by, op, operands

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64


def running_sum(build: Builder, counts: ir.Value) -> ir.Value:
    """From 0, of int32 counts."""
    return build("CumSum", build("Concat", build.constant([0], INT32), counts, axis=0), 0)


def row_numbers(build: Builder, slots: ir.Value, count: ir.Value) -> ir.Value:
    """For each of `count` flat places, its index in `slots`, or -1. On CUDA, a CumSum would take quadratic time."""
    return build("ScatterElements", build("Expand", -1, count), slots, build("Range", 0, build("Size", slots), 1))


def scatter_rows(build: Builder, rows: ir.Value, zeros: ir.Value, numbers: ir.Value, grid: ir.Value) -> ir.Value:
    """[n, ...] as [batch, token, ...], by their `row_numbers`. `zeros` is one empty row.

    It is a Gather, which ONNX Runtime runs much faster than a ScatterND of rows.
    """
    return build("Gather", build("Concat", rows, zeros, axis=0), build("Reshape", numbers, grid))


def _apart(axes: Axes) -> Axes:
    """Where batch and token lie once a flat axis is cut in two."""
    if not axes.is_flat:
        return axes
    return Axes(axes.token, axes.token - 1) if axes.batch_is_inner else Axes(axes.token - 1, axes.token)


def _batch_first(axes: Axes, rank: int) -> list[int]:
    leading = [axis + rank for axis in axes[:2]]
    return [*leading, *(axis for axis in range(rank) if axis not in leading)]


class Packing:
    """In a packed tensor the batch axis has size 1, and the token axis holds the kept tokens of all entries."""

    def __init__(self, build: Builder, demand: Demand) -> None:
        self.build, self.grid, self._demand = build, demand.grid, demand
        total = self.grid.total
        if (cast := made_by(total, "Cast")) and self.grid.shapes.facts[operands(cast)[0]].dtype == INT64:
            total = operands(cast)[0]
        else:
            total = build.cast(total, INT64)
        self.batch = build.dimension(self.grid.mask, 0)
        self.length = total if self.grid.shapes.dims(self.grid.total) else build.unsqueeze(total, 0)
        self.sizes, self.count = build.vector([self.batch, self.length]), build("Mul", self.batch, self.length)
        self._name = build.fresh_name("packed_tokens")
        self.keeps_masked_rows = False

    def _picked(self, pick: ir.Node) -> ir.Value:
        """The flat places of the rows that a node picks: it runs on a tensor in which each row holds its place."""
        build, source = self.build, operands(pick)[0]
        rank, axes = len(self.grid.shapes.dims(source)), self.grid.axes(source)
        assert axes is not None
        places, others = build.count(self.count), operands(pick)[1:]
        leading = [self.count] if axes.is_flat else [self.batch, self.length]
        attributes = {name: each.value for name, each in pick.attributes.items()}
        if op(pick) == "GatherElements":
            others, attributes, rank = [build("Flatten", operands(pick)[1], axis=1)], {"axis": 1}, 2
        places = build("Reshape", places, build.vector([*leading, *[1] * (rank - len(leading))]))
        return build("Reshape", build(pick.op_type, places, *others, **attributes), [-1])

    def keep(self, picks: Sequence[ir.Node], other_masks: Sequence[ir.Value]) -> None:
        """Decides on the tokens: the real ones, and those that pooling reads."""
        build = self.build
        kept = build.cast(build("Reshape", self.grid.mask, self.count), BOOL)
        for mask in other_masks:
            kept = build("Or", kept, build.cast(build("Reshape", build("Expand", mask, self.sizes), self.count), BOOL))
        flags = build.cast(kept, INT32)
        for picked in dict.fromkeys(map(self._picked, picks)):
            ones = build("Expand", build.constant(1, INT32), build("Shape", picked))
            flags = build("ScatterElements", flags, picked, ones)
        self.keeps_masked_rows = bool(picks or other_masks)
        self.slots = build("NonZero", flags)  # [1, n]
        self.cumulative = running_sum(build, build.sum(build("Reshape", flags, self.sizes), 1))

    @functools.cached_property
    def columns(self) -> ir.Value:
        """[1, n]: each token's place in its entry."""
        return self.build("Mod", self.slots, self.length)

    @functools.cached_property
    def _numbers(self) -> ir.Value:
        return row_numbers(self.build, self.build.squeeze(self.slots, 0), self.count)

    def describe(self, packed: ir.Value, like: ir.Value, axes: Axes) -> ir.Value:
        """Names the count of tokens: the memory planner takes tensors of equal names to be of equal size."""
        if (dtype := self.grid.shapes.facts[like].dtype) != ir.DataType.UNDEFINED:
            packed.type = ir.TensorType(dtype)
            packed.shape = ir.Shape(with_grid(self.row(like, axes), axes, 1, self._name))
        return packed

    def row(self, value: ir.Value, axes: Axes) -> list[int]:
        row = self.grid.row(value, axes)
        assert row is not None
        return row

    def gather(self, value: ir.Value, axes: Axes) -> ir.Value:
        """The value may broadcast over the batch, over the tokens or over both."""
        build, grid, row = self.build, self.grid, self.row(value, axes)
        by_entry, by_token = (grid.size(value, axis) != 1 for axis in axes[:2])
        if not by_entry and not by_token:
            return value
        sizes = [self.batch if by_entry else 1, self.length if by_token else 1]
        apart, rank = _apart(axes), len(row) + 2
        order = _batch_first(apart, rank)
        if axes.is_flat:
            source = build("Reshape", value, build.vector(with_grid(row, apart, *sizes)))
        else:  # a caller may give one entry's positions for all
            source = build("Expand", value, build.vector(with_grid([1] * len(row), axes, *sizes)))
        count = self.count if by_entry and by_token else self.batch if by_entry else self.length
        rows = build("Reshape", build.transpose(source, order), build.vector([count, *row]))
        if not by_token:
            index = build("Div", self.slots, self.length)
        else:
            index = self.slots if by_entry or grid.batch == 1 else self.columns
        packed = build.transpose(build("Gather", rows, index), np.argsort(order).tolist())
        if axes.is_flat:
            packed = build("Reshape", packed, with_grid(row, axes, 1, -1))
        return self.describe(packed, value, axes)

    def scatter(self, packed: ir.Value, like: ir.Value, axes: Axes) -> ir.Value:
        """Rows that were not kept are zeros."""
        build, row, apart = self.build, self.row(like, axes), _apart(axes)
        order = _batch_first(apart, len(row) + 2)
        if axes.is_flat:
            packed = build("Reshape", packed, with_grid(row, apart, 1, -1))
        rows = build.squeeze(build.transpose(packed, order), 0)
        zero = build.constant(0, self.grid.shapes.facts[like].dtype)
        zeros = build("Expand", zero, [1, *row]) if math.prod(row) > 1 else build("Reshape", zero, [1, *row])
        padded = scatter_rows(build, rows, zeros, self._numbers, self.sizes)
        padded = build.transpose(padded, np.argsort(order).tolist())
        return build("Reshape", padded, with_grid(row, axes, 1, -1)) if axes.is_flat else padded

    def pick(self, packed: ir.Value, pick: ir.Node, axes: Axes) -> ir.Value:
        """What a Gather among the picks that `keep` was given takes from the value."""
        build = self.build
        rows = build("Gather", self._numbers, self._picked(pick))
        sizes = [dim if isinstance(dim, int) else self.batch for dim in self.grid.shapes.dims(pick.outputs[0])]
        return build.unshared("Reshape", build("Gather", packed, rows, axis=axes.token), build.vector(sizes))

    def padded_size(self, reader: ir.Node, axes: Axes) -> ir.Value:
        """What a Shape or a Size node gave for the value before it was packed."""
        row = self.row(operands(reader)[0], axes)
        return self.build.measure(reader, with_grid(row, axes, self.batch, self.count if axes.is_flat else self.length))
