"""Labels elements so that equal labels mean equal values in every run, and opposite labels opposite values.

That tells whether both channels of a rotary pair get the same angle, and whether Q and K get the same table, at any
position and without evaluating the angles.
"""

from __future__ import annotations

import zlib
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE
from ort_attention.analysis.survey import Survey
from ort_attention.analysis.symbolic.geometry import cuts
from ort_attention.analysis.symbolic.interpreter import MAX_TABLE
from ort_attention.analysis.views import Array, View, compact, pull
from ort_attention.graph.reading import attribute, op, operands

_DEPTH = 60  # nodes to look back through; what lies behind is a tensor of unrelated elements


def _hash(salt: int, numbers: Array) -> Array:
    """Floats in [1, 2), scattered by the SplitMix64 finaliser."""
    with np.errstate(over="ignore"):
        mixed = np.atleast_1d(numbers).astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return 1 + (mixed >> np.uint64(12)) / 2**52


class Fingerprints:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._columns: dict[int, Array] = {}
        self._cuts: dict[object, int] = {}

    def __call__(self, view: View, depth: int = _DEPTH) -> Array:
        value, node = view.value, view.value.producer()
        if self.survey.facts[value].constant is not None:
            return self._of_constant(view)
        if node is None or depth == 0:
            return self._unrelated(view)
        if parts := pull(view):
            return sum(np.where(where, self(part, depth - 1), 0.0) for part, where in parts)  # type: ignore[return-value]
        if op(node) in ELEMENTWISE:
            return self._combined(node, [self(view.operand(each), depth - 1) for each in operands(node)])
        if op(node) in ("Slice", "Split"):
            return self._cut(view, operands(node)[0], depth - 1)
        if self._looks_up_rows(node):
            return self._rows(view, operands(node)[0], depth - 1)
        if op(node) == "If" and (branch := self.survey.taken_branch(node)) is not None:
            return self(replace(view, value=branch.outputs[value.index() or 0]), depth - 1)
        return self._unrelated(view)

    def _combined(self, node: ir.Node, labels: list[Array]) -> Array:
        if op(node) == "Neg":
            return -labels[0]
        if op(node) == "Mul":
            return labels[0] * labels[1]
        salt = zlib.crc32(f"{node.op_type}{[each.value for each in node.attributes.values()]}".encode())
        if op(node) == "Cast":
            unchanged = self.survey.dtype(node.outputs[0]) == self.survey.dtype(operands(node)[0])
            return labels[0] if unchanged else labels[0] * _hash(salt, np.zeros(1))
        result = np.ones(1)
        for label in labels:
            result = _hash(salt, result.view(np.uint64) + np.uint64(3) * (label + 0.0).view(np.uint64))
        return result

    def _unrelated(self, view: View) -> Array:
        return _hash(self.survey.key(view.value), view.flat())

    def _looks_up_rows(self, node: ir.Node) -> bool:
        if op(node) not in ("Gather", "GatherND") or not self.survey.facts[operands(node)[0]].from_shapes:
            return False
        table, indices = (self.survey.dims(value) for value in operands(node))
        if op(node) == "GatherND":
            return len(table) > 1 and indices[-1] == 1 and not attribute(node, "batch_dims", 0)
        return attribute(node, "axis", 0) % len(table) < len(table) - 1

    def _in_row(self, view: View) -> Array:
        return _hash(self.survey.key(view.value), view.frame.ravel(view.at[:-1], view.dims[:-1]))

    def _rows(self, view: View, table: ir.Value, depth: int) -> Array:
        """Rows that were looked up: two elements are equal if they share a row and their columns agree throughout."""
        frame, dims = view.frame, self.survey.dims(table)
        rows = (frame.spread(dim, axis % 3) for axis, dim in enumerate(dims[:-1]))
        return self(View(frame, table, (*rows, view.at[-1])), depth) * self._in_row(view)

    def _cut(self, view: View, table: ir.Value, depth: int) -> Array:
        """Some of a table's rows: likewise, and they must begin at the same one at all sizes."""
        at, label = list(view.at), np.ones(1)
        for axis, (cut, dim) in enumerate(zip(cuts(self.survey, view.value), self.survey.dims(table), strict=True)):
            if isinstance(cut.start, int) and len(compact(at[axis])) == 1:
                at[axis] = cut.start + cut.step * at[axis]
            elif cut != (0, 1, dim):
                label = label * _hash(~self._cuts.setdefault((cut.start, cut.step), len(self._cuts)) - 1, at[axis])
                at[axis] = view.frame.spread(dim, axis % 3)
        return self(View(view.frame, table, tuple(at)), depth) * label

    def _of_constant(self, view: View) -> Array:
        key = self.survey.key(view.value)
        if key not in self._columns:
            if (data := self.survey.constant(view.value, MAX_TABLE)) is None or not data.size:
                return self._unrelated(view)
            self._columns[key] = _column_labels(data.reshape(-1, data.shape[-1] if data.ndim else 1))
        if not view.at:
            return self._columns[key]
        columns = self._columns[key][view.at[-1]]
        return columns if all(dim == 1 for dim in view.dims[:-1]) else columns * self._in_row(view)


def _column_labels(rows: Array) -> Array:
    if len(rows) == 1:
        return rows[0].astype(np.float64)
    total = np.zeros(rows.shape[1])
    for start in range(0, len(rows), 4096):
        chunk = rows[start : start + 4096].astype(np.float64)
        total += (chunk * _hash(0, np.arange(start, start + len(chunk)))[:, None]).sum(axis=0)
    return total
