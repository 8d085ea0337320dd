"""Nodes that read only some tokens' rows: they multiply the others by zero, or pick a few."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE, apply
from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.geometry import cuts
from ort_attention.analysis.token_rows.grid import MATRIX, RESHAPES, Axes, Grid
from ort_attention.analysis.token_rows.mapping import row_sources
from ort_attention.graph.reading import attribute, made_by, op, operands

_MOVES = (*RESHAPES, "Expand", "Identity", "Slice", "Transpose")
_MOST_STEPS = 24  # from a mask to the factor that is made of it


class Gate:
    """Knows what tensors hold in the rows of the tokens for which `mask`, of integers or booleans, is zero."""

    def __init__(self, grid: Grid, mask: ir.Value) -> None:
        self.grid, self.mask = grid, mask
        self._known: dict[ir.Value, np.ndarray] = {}
        self._content = functools.cache(self._derive)
        value, is_set = mask, False
        while True:
            dtype = grid.shapes.facts[value].dtype
            if not (dtype == ir.DataType.BOOL or (dtype.is_integer() and not is_set)):
                break
            self._known[value] = np.array(is_set, dtype.numpy())
            if (node := made_by(value, "Cast", "Identity", "Not")) is None:
                break
            value, is_set = operands(node)[0], is_set ^ (op(node) == "Not")

    def _derive(self, value: ir.Value, axes: Axes, steps: int) -> np.ndarray | None:
        """The one number that fills those rows."""
        if value in self._known:
            return self._known[value] if axes == MATRIX else None
        if (constant := self.grid.shapes.constant(value, limit=1)) is not None:
            return constant.reshape(()) if constant.size else None
        node = value.producer()
        if node is None or not steps or self.grid.axes(value) != axes or op(node) not in (*ELEMENTWISE, *_MOVES):
            return None
        sources = row_sources(self.grid, node, axes) or {}
        found = {at: self._content(node.inputs[at], each, steps - 1) for at, each in sources.items()}
        if op(node) in _MOVES:
            return found.get(0)
        factors = {"Mul": (0, 1), "And": (0, 1), "Div": (0,)}.get(op(node), ())
        if any(found.get(at) == 0 for at in factors):
            return np.zeros((), self.grid.shapes.facts[value].dtype.numpy())
        if not found or any(each is None for each in found.values()):
            return None
        try:
            return np.asarray(apply(node, [found.get(at) for at in range(len(node.inputs))]))
        except Unknown:
            return None

    def content(self, value: ir.Value, axes: Axes) -> np.ndarray | None:
        return self._content(value, axes, _MOST_STEPS)

    def shuts_out(self, node: ir.Node) -> dict[int, Axes]:
        """The inputs, by position, whose masked rows the node's result does not depend on."""
        if op(node) == "MatMul":
            return self._weighted_sum(node)
        axes = self.grid.axes(node.outputs[0]) if op(node) in ("Mul", "Where") else None
        if axes is None or row_sources(self.grid, node, axes) is None:
            return {}
        first, second = (self.content(value, axes) for value in operands(node)[:2])
        if op(node) == "Where":
            return {} if first is None else {2 if first else 1: axes}
        return {1: axes} if first == 0 else {0: axes} if second == 0 else {}

    def _weighted_sum(self, node: ir.Node) -> dict[int, Axes]:
        left, right = map(self.grid.axes, operands(node))
        if left is None or right is None or (left.token, right.token) != (-1, -2) or not left.batch == right.batch < -2:
            return {}
        if self.content(operands(node)[0], left) == 0:
            return {1: right}
        return {0: left} if self.content(operands(node)[1], right) == 0 else {}


def picks_rows(grid: Grid, node: ir.Node) -> bool:
    """Whether the node copies whole rows of its first input, chosen by its other inputs: a fixed number an entry."""
    shapes = grid.shapes
    if op(node) not in ("Gather", "GatherElements", "GatherND", "Slice") or not shapes.has_dims(node.outputs[0]):
        return False
    axes, result = grid.axes(operands(node)[0]), shapes.dims(node.outputs[0])
    if axes is None or axes.batch_is_inner or any(not isinstance(dim, int) and dim != grid.batch for dim in result):
        return False
    dims = shapes.dims(operands(node)[0])
    batch, token = axes.batch + len(dims), axes.token + len(dims)
    if batch != 0 or token > 1 or (axes.is_flat and dims[0] != grid.count):
        return False
    if op(node) == "GatherND":
        return attribute(node, "batch_dims", 0) + shapes.dims(operands(node)[1])[-1] == token + 1
    if op(node) == "Slice":
        return isinstance(result[token], int) and all(result[at] == dims[at] for at in range(len(dims)) if at != token)
    return attribute(node, "axis", 0) % len(dims) == token and (op(node) == "Gather" or token == 1)


def picks_last_token(grid: Grid, node: ir.Node) -> bool:
    """Of a node that picks rows."""
    source = operands(node)[0]
    if (axes := grid.axes(source)) is None or axes.is_flat:
        return False
    last = grid.size(source, axes.token) - 1
    try:
        if op(node) == "Slice":
            cut = cuts(grid.shapes, node.outputs[0])[1]
            return cut.start == last and cut.size == 1
        return op(node) == "Gather" and grid.shapes.vector(operands(node)[1]) in ([-1], [last])
    except Unknown:
        return False


def picked_columns(grid: Grid, node: ir.Node) -> np.ndarray | None:
    """The indices of a Gather along the tokens that does what the node does, if there is one and they are fixed."""
    if op(node) not in ("Gather", "Slice") or not picks_rows(grid, node):
        return None
    source, shapes = operands(node)[0], grid.shapes
    if (axes := grid.axes(source)) is None or axes.is_flat:
        return None
    if op(node) == "Gather":
        indices = shapes.constant(operands(node)[1])
        return None if indices is None or not indices.size else indices.astype(np.int64)
    try:
        found = cuts(shapes, node.outputs[0])
    except Unknown:
        return None
    cut = found.pop(1)
    start = cut.start if isinstance(cut.start, int) else cut.start - grid.size(source, axes.token)
    if not (isinstance(start, int) and isinstance(cut.size, int) and cut.size) or any(
        other.step != 1 for other in found
    ):
        return None
    return start + cut.step * np.arange(cut.size)
