"""Brings tensors from the layout that they have into the one that an operator takes, and back."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Dim
from ort_attention.analysis.symbolic.expressions import Atom, Expr, as_atom, variables
from ort_attention.analysis.views import Array
from ort_attention.passes.attention.matching.block import Block, Term
from ort_attention.passes.attention.matching.layout import Factor, Layout, Source
from ort_attention.passes.attention.writing.formulas import Formulas
from ort_attention.passes.attention.writing.lengths import Lengths

_SCORE_AXES = ("batch", "head", "query", "key")


def _token_major_order(layout: Layout) -> list[int] | None:
    """The permutation that puts batch and tokens first, or None if a Reshape does that too."""
    rank: dict[Factor, int] = {"batch": 0, "token": 1}
    order = sorted(range(len(layout.factors)), key=lambda axis: rank.get(layout.factors[axis], 2))
    moved = [axis for axis in order if layout.factors[axis] != 1]
    return None if moved == sorted(moved) else order


def _token_dims(layout: Layout, width: int) -> list[Dim]:
    return [layout.tokens.batch if "batch" in layout.factors else 1, layout.tokens.length, width]


def _is_wave(expr: Expr) -> bool:
    if not isinstance(expr, Atom) or expr.kind != "call":
        return False
    return expr.args[0].op_type in ("Cos", "Sin") or any(map(_is_wave, expr.args[1:]))


class Tensors:
    def __init__(self, lengths: Lengths) -> None:
        self.lengths, self.survey, self.build = lengths, lengths.survey, lengths.build
        self._first_of_kind: dict[int, ir.Value] = {}

    def shared(self, value: ir.Value) -> ir.Value:
        """The first of the copies that the layers make of one table or mask."""
        return self._first_of_kind.setdefault(self.survey.key(value), value)

    def cast(self, value: ir.Value, have: ir.DataType, want: ir.DataType) -> ir.Value:
        return value if have == want else self.build.cast(value, want)

    def read(self, layout: Layout, dtype: ir.DataType, features: Array | None = None, shared: bool = False) -> ir.Value:
        """The [batch, token, feature] tensor."""
        source = self.shared(layout.value) if shared else layout.value
        value, dims = source, list(self.survey.dims(source))
        if (order := _token_major_order(layout)) is not None:
            value = self.build.transpose(self.lengths.reshape(value, dims, layout.dims, source), order)
            dims = [layout.dims[axis] for axis in order]
        features = (layout.features if features is None else features).ravel()
        value = self._select(value, dims, layout, features)
        return self.cast(value, self.survey.dtype(source), dtype)

    def _select(self, value: ir.Value, dims: list[Dim], layout: Layout, features: Array) -> ir.Value:
        def reshape(value: ir.Value, have: list[Dim], want: list[Dim]) -> ir.Value:
            return self.lengths.reshape(value, have, want, layout.value)

        start, count = int(features[0]), len(features)
        if np.array_equal(features, np.arange(start, start + count)):
            value = reshape(value, dims, _token_dims(layout, layout.width))
            return value if count == layout.width else self.build("Slice", value, [start], [start + count], [2])
        # Gather copies a block at a time, so take the largest runs of adjacent features.
        breaks = np.flatnonzero(np.diff(features) != 1) + 1
        run = math.gcd(layout.width, count, start, *breaks.tolist(), *features[breaks].tolist())
        blocks = [*_token_dims(layout, layout.width // run), run]
        picked = self.build("Gather", reshape(value, dims, blocks), (features[::run] // run).tolist(), axis=2)
        return reshape(picked, [*_token_dims(layout, count // run), run], _token_dims(layout, count))

    def _from_its_formula(self, layout: Layout, dtype: ir.DataType) -> ir.Value | None:
        """Exports compute each angle twice, amid shape code. A cosine's formula has neither."""
        algebra, tokens, features = self.survey.algebra, layout.tokens, layout.features.ravel()
        is_plain = tuple(layout.dims) == self.survey.dims(layout.value) and layout.factors[-1] == layout.width
        if not is_plain or (np.diff(features) != 1).any():
            return None
        entry = algebra.index("entry", tokens.batch) if "batch" in layout.factors else 0
        token, column = algebra.index("token", tokens.length), algebra.index("column", len(features))
        named: dict[Factor, Dim] = {"batch": entry, "token": token}
        index = (*(named.get(factor, 0) for factor in layout.factors[:-1]), column + int(features[0]))
        expr = self.survey.element(layout.value, index)
        if not _is_wave(expr):
            return None
        formulas = Formulas(
            self.lengths, layout.value, (entry if as_atom(entry) in variables(expr) else 0, token, column)
        )
        return self.cast(formulas.whole(expr, self.survey.dtype(layout.value)), self.survey.dtype(layout.value), dtype)

    def table(self, source: Source, dtype: ir.DataType) -> ir.Value:
        value = self._from_its_formula(source.layout, dtype) or self.read(source.layout, dtype, shared=True)
        return value if source.scale > 0 else self.build("Neg", value)

    def write(self, value: ir.Value, dtype: ir.DataType, layout: Layout) -> ir.Value:
        """A [batch, token, feature] result, as the value of `layout` has it."""
        dims = _token_dims(layout, layout.width)
        self.describe(value, dtype, dims)
        near = value.producer().inputs[0]  # type: ignore[union-attr]
        assert near is not None
        if (order := _token_major_order(layout)) is not None:
            factors = layout.dims
            value = self.lengths.reshape(value, dims, [factors[axis] for axis in order], near)
            value, dims = self.build.transpose(value, np.argsort(order).tolist()), factors
        value = self.lengths.reshape(value, dims, self.survey.dims(layout.value), near)
        return self.cast(value, dtype, self.survey.dtype(layout.value))

    def describe(self, value: ir.Value, dtype: ir.DataType, dims: list[Dim]) -> None:
        """Our operators infer no shapes, so their outputs need value_info."""
        value.type, value.shape = ir.TensorType(dtype), ir.Shape([self.lengths.declared(dim) for dim in dims])

    def as_scores(self, term: Term, block: Block) -> ir.Value:
        """A term with four axes, in the order of the scores."""
        sizes = dict(zip(_SCORE_AXES, (block.queries.batch, block.heads), strict=False))
        sizes |= {"query": block.queries.length, "key": block.keys.length, "one": 1}
        source = self.shared(term.value)
        value, dims = source, list(self.survey.dims(source))
        names = [name for axis in term.axes for name in axis.split("*")]
        present = [name for name in _SCORE_AXES if name in names]
        if present != [name for name in names if name != "one"]:
            value = self.lengths.reshape(value, dims, [sizes[name] for name in names], source)
            order = sorted(range(len(names)), key=lambda axis: (*_SCORE_AXES, "one").index(names[axis]))
            value, dims = self.build.transpose(value, order), [sizes[names[axis]] for axis in order]
        want = [sizes[name] if name in names else 1 for name in _SCORE_AXES]
        if dims == want[4 - len(dims) :]:
            return self.build.unsqueeze(value, *range(4 - len(dims)))
        return self.lengths.reshape(value, dims, want, source)
