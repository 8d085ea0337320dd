"""Writes an element of a chunked recurrence as sums and products of its inputs' elements.

Two such terms are equal if they differ only in layout, and in the order of factors and addends.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Dim, Survey
from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.elements import reduced_index
from ort_attention.analysis.symbolic.expressions import Atom
from ort_attention.analysis.symbolic.geometry import pads, reduced_axes
from ort_attention.analysis.symbolic.interpreter import MAX_TABLE
from ort_attention.graph.reading import attribute, made_by, op, operands, optional_input

Term = tuple[Any, ...]  # what is done, and to what
Index = tuple[Dim, ...]

_VIEWS = ("Constant", "Expand", "Gather", "Identity", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def expect(holds: object) -> None:
    if not holds:
        raise Unknown("it is not the recurrence that was looked for")


def times(*terms: Term) -> Term:
    factors = Counter[Hashable]()
    for term in terms:
        factors.update(dict(term[1]) if term[0] == "Mul" else [term])
    return "Mul", frozenset(factors.items())


def plus(a: Term, b: Term) -> Term:
    return "Add", frozenset([a, b])


class Sums:
    def __init__(self, survey: Survey, graph: ir.Graph) -> None:
        ends = [v for node in graph if op(node) not in _VIEWS for v in node.outputs if not survey.facts[v].from_shapes]
        self.survey, self._views = survey, survey.with_stand_ins(dict.fromkeys(ends, False))
        self.given: set[ir.Value] = set()  # values that are not looked into
        self.inputs: dict[ir.Value, None] = {}  # the padded ones that were met
        self._systems: dict[ir.Value, ir.Value] = {}
        self._depth = 0

    def bound(self, kind: str, extent: Dim, body: Callable[[Dim], Term]) -> Term:
        """A term with an index of its own, such as a sum."""
        self._depth += 1
        try:
            return kind, extent, body(self.survey.algebra.index(f"bound {self._depth}", extent))
        finally:
            self._depth -= 1

    def anywhere(self, value: ir.Value) -> Index:
        return tuple(self.survey.algebra.index(f"axis {axis}", dim) for axis, dim in enumerate(self.survey.dims(value)))

    def source(self, value: ir.Value, index: Index) -> tuple[ir.Value, Index]:
        """The element that this one is a copy of. `index` may be that of something which `value` is broadcast to."""
        dims = self.survey.dims(value)
        index = tuple(0 if dim == 1 else at for at, dim in zip(index[len(index) - len(dims) :], dims, strict=True))
        found = self._views.element(value, index)
        atom = found if isinstance(found, Atom) and found.kind == "element" else None
        expect(atom)
        assert atom is not None
        value, *places = atom.args
        pairs = zip(places, self.survey.dims(value), strict=True)
        return value, tuple(at + dim if isinstance(at, int) and at < 0 else at for at, dim in pairs)

    def __call__(self, value: ir.Value, index: Index) -> Term:
        value, index = self.source(value, index)
        if value in self.given or (node := value.producer()) is None:
            return "given", value, index
        inputs, dims = operands(node), self.survey.dims
        match op(node):
            case "Mul":
                return times(*(self(each, index) for each in inputs))
            case "Add" if len(index) > 1 and (solved := self._beside(inputs, np.eye)):
                return self._inverse(solved, index)
            case "Add":
                return plus(*(self(each, index) for each in inputs))
            case "Sub" | "Exp":
                return op(node), *(self(each, index) for each in inputs)
            case "MatMul" if min(len(dims(each)) for each in inputs) > 1:
                *outer, row, column = index

                def product(at: Dim) -> Term:
                    return times(self(inputs[0], (*outer, row, at)), self(inputs[1], (*outer, at, column)))

                return self.bound("sum", dims(inputs[0])[-1], product)
            case "ReduceSum" if len(axes := reduced_axes(self.survey, node)) == 1:
                extent = dims(inputs[0])[axes[0]]
                return self.bound(
                    "sum", extent, lambda at: self(inputs[0], reduced_index(self.survey, node, index, (at,)))
                )
            case "CumSum" if not attribute(node, "reverse", 0) and not attribute(node, "exclusive", 0):
                expect(self.survey.scalar(inputs[1]) in (-1, len(index) - 1))
                return *self.bound(
                    "running sum", dims(value)[-1], lambda at: self(inputs[0], (*index[:-1], at))
                ), index[-1]
            case "Where" if self.survey.scalar(inputs[1]) == -np.inf and self._is(inputs[0], lambda n: 1 - np.tri(n)):
                return "lower", *index[-2:], self(inputs[2], index)
            case "Reshape":  # into chunks
                old, new = dims(inputs[0]), dims(value)
                expect(len(new) == len(old) + 1 > 3 and (old[:2], old[3:]) == (new[:2], new[4:]))
                return self(inputs[0], (*index[:2], index[2] * new[3] + index[3], *index[4:]))
            case "Pad":  # with zeros, after the last token
                widths, fill = pads(self.survey, node, len(index)), optional_input(node, 2)
                expect(
                    attribute(node, "mode", "constant") == "constant" and (not fill or self.survey.scalar(fill) == 0)
                )
                expect(len(widths) > 2 and widths[2][0] == 0 and set(widths[:2] + widths[3:]) == {(0, 0)})
                self.inputs[inputs[0]] = None
                return "given", inputs[0], index
        raise Unknown(f"a recurrence has no {node.op_type}")

    def _is(self, value: ir.Value, square: Callable[[int], np.ndarray]) -> bool:
        data = self.survey.constant(value, MAX_TABLE)
        return data is not None and data.ndim == 2 and len(data) > 1 and np.array_equal(data, square(len(data)))

    def _beside(self, pair: list[ir.Value], square: Callable[[int], np.ndarray]) -> ir.Value | None:
        return next((other for one, other in (pair, pair[::-1]) if self._is(one, square)), None)

    def written(self, value: ir.Value, axis: int, place: int) -> tuple[ir.Value, ir.Value]:
        """What `value` was before one `place` along an `axis` was overwritten, and what was written there."""
        node = made_by(value, "ScatterElements")
        expect(node and attribute(node, "reduction", "none") == "none")
        assert node is not None
        (before, places, new), dims = operands(node), self.survey.dims(value)
        expect(attribute(node, "axis", 0) % len(dims) == axis)
        expect(self.survey.dims(places) == self.survey.dims(new) == (*dims[:axis], 1, *dims[axis + 1 :]))
        expect(self.survey.element(places, self.anywhere(places)) == place)
        return before, new

    def _inverse(self, solved: ir.Value, index: Index) -> Term:
        """The inverse of the identity plus the part of a matrix that lies below its diagonal."""
        if solved not in self._systems:
            self._systems[solved] = self._system(solved)
        size, system = self.survey.dims(solved)[-1], self._systems[solved]
        rows = self.bound(
            "inverse", size, lambda i: self.bound("row", size, lambda j: self(system, (*index[:-2], i, j)))
        )
        return *rows, *index[-2:]

    def _system(self, value: ir.Value) -> ir.Value:
        """Goes back through forward substitution, which rewrites one row after another."""
        *outer, _, size = self.survey.dims(value)
        expect(isinstance(size, int))
        for row in range(size - 1, 0, -1):  # type: ignore[arg-type]
            value, new = self.written(value, len(outer), row)
            self._check_row(value, new, row)
        lower = made_by(operands(negated)[0], "Trilu") if (negated := made_by(value, "Neg")) else None
        expect(lower and not attribute(lower, "upper", 1) and [*map(self.survey.scalar, operands(lower)[1:])] == [-1])
        assert lower is not None
        return operands(lower)[0]

    def _check_row(self, matrix: ir.Value, new: ir.Value, row: int) -> None:
        """The part of the row before the diagonal gains its product with the rows above."""
        *outer, _, column = self.anywhere(matrix)
        scattered, index = self.source(new, (*outer, 0, column))
        node = made_by(scattered, "ScatterND")
        expect(node and attribute(node, "reduction", "none") == "none" and index[0] == column)
        assert node is not None
        old, places, updates = operands(node)
        expect(np.array_equal(self.survey.constant(places), np.arange(row)[:, None]))  # type: ignore[arg-type]
        expect(self.source(old, index) == (matrix, (*outer, row, column)))

        def at(i: Dim, j: Dim) -> Term:
            return "given", matrix, (*outer, i, j)

        self.given.add(matrix)
        j = self.survey.algebra.index("column", row)
        wanted = plus(at(row, j), self.bound("sum", row, lambda m: times(at(row, m), at(m, j))))
        expect(self(updates, (j, *index[1:])) == wanted)
