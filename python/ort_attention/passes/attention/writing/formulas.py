"""Builds the nodes that compute an expression for every value of its indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.evaluation import evaluate
from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Choice,
    Expr,
    Integer,
    Poly,
    as_atom,
    as_poly,
    polynomial,
    terms_of,
    variables,
)
from ort_attention.analysis.symbolic.interpreter import SMALL
from ort_attention.graph.reading import ancestry
from ort_attention.passes.attention.writing.lengths import Lengths, on_device

INT64, BOOL = ir.DataType.INT64, ir.DataType.BOOL


def _indices(expr: Expr) -> set[Atom]:
    return {atom for atom in variables(expr) if atom.kind == "index"}


class Formulas:
    """Results broadcast over `axes`, each an index or 0. `given` are atoms that have been computed already."""

    def __init__(
        self, lengths: Lengths, near: ir.Value, axes: Sequence[Integer], given: Mapping[Atom, ir.Value] | None = None
    ) -> None:
        self.lengths, self.near, self.survey, self.build = lengths, near, lengths.survey, lengths.build
        self.axes = [as_atom(axis) for axis in axes]
        self._atoms = dict(given or {})
        self._done: dict[tuple[Expr, ir.DataType], ir.Value] = {}

    def whole(self, expr: Expr, dtype: ir.DataType) -> ir.Value:
        """With every axis at its full size."""
        value = self(expr, dtype)
        if any(self.axes) and all(axis in variables(expr) for axis in self.axes if axis):
            return value
        extents = [1 if axis is None else self.lengths.size(axis.args[1], self.near) for axis in self.axes]
        return self.build("Expand", value, self.build.vector(extents))

    def __call__(self, expr: Expr, dtype: ir.DataType) -> ir.Value:
        if (expr, dtype) not in self._done:
            self._done[expr, dtype] = self._compute(expr, dtype)
        return self._done[expr, dtype]

    def _compute(self, expr: Expr, dtype: ir.DataType) -> ir.Value:
        build = self.build
        if isinstance(expr, int):
            return build.constant(expr, dtype)
        if (data := self._as_constant(expr)) is not None:
            return build.constant(data, dtype)
        if (atom := as_atom(expr)) is not None and atom.dtype == dtype:
            return self._atom(atom)
        if dtype != INT64 and dtype.is_integer():
            return build.cast(self(expr, INT64), dtype)
        if isinstance(expr, Choice):
            return self._choice(expr, dtype)
        assert isinstance(expr, Poly)
        return self._polynomial(expr)

    def _as_constant(self, expr: Expr) -> np.ndarray | None:
        used = {atom: atom.args[1] for atom in _indices(expr)}
        if not used or not all(isinstance(extent, int) for extent in used.values()) or math.prod(used.values()) > SMALL:
            return None
        grids = np.indices([used.get(axis, 1) if axis else 1 for axis in self.axes], sparse=True)
        given = {axis: grid for axis, grid in zip(self.axes, grids, strict=True) if axis}
        try:
            return np.asarray(evaluate(expr, given, self._table))
        except Unknown:
            return None

    def _table(self, value: ir.Value) -> np.ndarray | None:
        return None if any(each.is_graph_input() for each in ancestry([value])) else self.survey.constant(value)

    def _choice(self, choice: Choice, dtype: ir.DataType) -> ir.Value:
        build, poly = self.build, choice.test.poly
        truth = as_atom(poly + 1)
        if truth is not None and truth.dtype == BOOL:
            holds = self._atom(truth)
        else:
            constant = poly.terms.get((), 0)
            holds = build("Greater", self(poly - constant, INT64), -constant - 1)
        if dtype != BOOL:
            return build("Where", holds, self(choice.then, dtype), self(choice.otherwise, dtype))
        # ONNX Runtime has no Where for truth values.
        cases = [(holds, choice.then), (build("Not", holds), choice.otherwise)]
        parts = [case if then == 1 else build("And", case, self(then, BOOL)) for case, then in cases if then != 0]
        return functools.reduce(functools.partial(build, "Or"), parts)

    def _polynomial(self, poly: Poly) -> ir.Value:
        """Sizes are summed up first, as a length that a cache in place can supply."""
        build = self.build
        sizes = polynomial({m: c for m, c in terms_of(poly).items() if all(atom.kind == "size" for atom in m)})
        parts = [] if sizes == 0 else [build.vector([self.lengths.size(sizes, self.near)])]
        if isinstance(sizes, Poly) and _indices(poly) and not self.lengths.has_past:
            parts = [on_device(build, parts[0])]
        for monomial, factor in terms_of(poly - sizes).items():
            values = [self._atom(a) if a.dtype == INT64 else build.cast(self._atom(a), INT64) for a in monomial]
            parts.append(
                functools.reduce(functools.partial(build, "Mul"), values + [build.constant(factor)] * (factor != 1))
            )
        return functools.reduce(functools.partial(build, "Add"), parts)

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self._atoms:
            self._atoms[atom] = self._new_atom(atom)
        return self._atoms[atom]

    def _new_atom(self, atom: Atom) -> ir.Value:
        build = self.build
        if atom.kind == "real":
            return build.constant(np.array(float(atom.args[0])), atom.dtype)
        if atom.kind == "size":
            return build.vector([self.lengths.size(as_poly(atom), atom.args[0])])
        if atom.kind == "index":
            return self._placed(build.count(build.vector([self.lengths.size(atom.args[1], self.near)])), [atom])
        if atom.kind == "element":
            return self._element(atom.args[0], atom.args[1:])
        if atom.kind == "call":
            call, *operands = atom.args
            return build(call.op_type, *map(self, operands, call.types), **dict(call.attributes))
        numbers = [self(each, INT64) for each in atom.args]
        if atom.kind == "least":
            return build("Where", build("Less", *numbers), *numbers)
        if atom.kind == "floor" and not self.survey.algebra.proves(atom.args[0]):  # Div rounds towards 0
            numbers[0] = build("Sub", numbers[0], build("Mod", *numbers))
        return build("Div", *numbers) if atom.kind == "floor" else numbers[0]

    def _placed(self, value: ir.Value, along: Sequence[Atom]) -> ir.Value:
        """A tensor with one axis for each of `along`, with those where `axes` has them."""
        places = [self.axes.index(atom) for atom in along]
        value = self.build.transpose(value, np.argsort(places).tolist())
        return self.build.unsqueeze(value, *(axis for axis in range(len(self.axes)) if axis not in places))

    def _in_range(self, at: Integer, dim: Integer) -> Integer:
        """An index may be out of range in a case that is not chosen, but all cases are computed."""
        algebra = self.survey.algebra
        return at if algebra.proves(at + dim) and algebra.proves(dim - 1 - at) else at - dim * algebra.floor(at, dim)

    def _element(self, value: ir.Value, index: Sequence[Integer]) -> ir.Value:
        build, dims = self.build, self.survey.dims(value)
        index = [self._in_range(at, dim) for at, dim in zip(index, dims, strict=True)]
        along = [list(_indices(at)) for at in index]
        used = [atom for atoms in along for atom in atoms]
        if len(set(used)) < len(used) or any(len(atoms) > 1 for atoms in along):
            columns = [self(at, INT64) for at in index]
            shape = build("Shape", functools.reduce(functools.partial(build, "Add"), columns))
            stacked = [build.unsqueeze(build("Expand", column, shape), len(self.axes)) for column in columns]
            return build("GatherND", value, build("Concat", *stacked, axis=-1))
        for axis in reversed(range(len(index))):
            at, atoms = index[axis], along[axis]
            if not atoms and dims[axis] == 1:
                value = build.squeeze(value, axis)
            elif not atoms:
                value = build("Gather", value, build("Reshape", self(at, INT64), np.zeros(0, np.int64)), axis=axis)
            elif at != as_poly(atoms[0]) or atoms[0].args[1] != dims[axis]:
                picks = Formulas(self.lengths, self.near, [as_poly(atoms[0])])(at, INT64)
                value = build("Gather", value, picks, axis=axis)
        return self._placed(value, used)
