"""Turns what a block adds to its scores into expressions in the batch entry, the head, the query and the key."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.analysis.facts import can_evaluate
from ort_attention.analysis.survey import Survey
from ort_attention.analysis.symbolic import Shapes
from ort_attention.analysis.symbolic.algebra import LONGEST
from ort_attention.analysis.symbolic.elements import reduced_index
from ort_attention.analysis.symbolic.evaluation import evaluate
from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Choice,
    Expr,
    Integer,
    Leaf,
    as_atom,
    factors,
    leaves,
    number_of,
    tests,
    variables,
)
from ort_attention.analysis.symbolic.geometry import reduced_axes
from ort_attention.graph.reading import ancestry, data_needs, made_by, op, operands
from ort_attention.passes.attention.matching.block import HIDDEN, Block, Term

_MAX_MASKS = 4  # tensors that are tried as the padding mask


@dataclass(frozen=True)
class TokenMask:
    """A [batch, keys] tensor of integers or truth values. The node gets all of it, and checks its shape."""

    value: ir.Value
    is_binary: bool = False  # taken to hold only 0 and 1, which the node checks too


def _hides(leaf: Leaf) -> bool:
    if isinstance(leaf, Atom) and leaf.kind == "call" and leaf.args[0].op_type == "Add":
        return any(map(_hides, leaf.args[1:]))
    return (number := number_of(leaf)) is not None and number <= HIDDEN


def _may_hide(survey: Shapes, expr: object) -> bool:
    if isinstance(expr, Choice):
        return any(_may_hide(survey, leaf) for leaf in leaves(expr))
    if not isinstance(expr, Atom):
        return False
    if expr.kind == "element":
        return any(source.dtype and source.dtype.is_floating_point() for source in survey.facts[expr.args[0]].inputs)
    number = number_of(expr)
    return any(_may_hide(survey, each) for each in expr.args) if number is None else abs(number) >= -HIDDEN


def _comparisons(expr: Expr, atom: Atom, low: float, high: float) -> dict[Atom, Expr]:
    """Those of a floating-point atom with a constant that come out the same from `low` to `high`."""
    decided: dict[Atom, Expr] = {}
    for call in (each for test in tests(expr) for each in factors(test.poly)):
        if call.kind != "call" or call.dtype != ir.DataType.BOOL or atom not in call.args:
            continue
        constants = [number_of(each) for each in call.args[1:] if each is not atom]
        if None not in constants:
            points = [low, high, *(each for each in constants if each is not None and low <= each <= high)]
            if len(outcomes := {int(evaluate(call, {atom: point})) for point in points}) == 1:
                decided[call] = outcomes.pop()
    return decided


class Reading:
    def __init__(self, survey: Survey, block: Block, mask: TokenMask | None = None) -> None:
        self.block, self.mask, self.algebra = block, mask, survey.algebra
        self.shapes = survey.with_stand_ins({} if mask is None else {mask.value: mask.is_binary})
        self.queries, self.keys = block.queries.length, block.keys.length
        self.entry = self.algebra.index("entry", block.queries.batch)
        self.head = self.algebra.index("head", block.heads)
        self.query = self.algebra.index("query", self.queries)
        self.key = self.algebra.index("key", self.keys)
        self.position = self.query + self.keys - self.queries  # the last query lies at the last key

    def in_force(self) -> contextlib.AbstractContextManager[None]:
        """The node refuses a mask that is narrower than the keys, so a proof may take it to be no narrower."""
        widths = [] if self.mask is None else [dim for dim in self.shapes.dims(self.mask.value) if dim != 1][-1:]
        return self.algebra.assuming(*(width - self.keys for width in widths))

    def mask_at(self, key: Integer) -> Atom:
        assert self.mask is not None
        dims, along = self.shapes.dims(value := self.mask.value), [self.entry, key]
        index = [0 if dim == 1 else along.pop() for dim in reversed(dims)][::-1]
        return self.algebra.atom("element", value, *index, dtype=self.shapes.facts[value].dtype)

    def element(self, term: Term) -> Expr:
        named = {"batch": self.entry, "head": self.head, "query": self.query, "key": self.key, "one": 0}
        named["batch*head"] = self.entry * self.block.heads + self.head
        expr = self.shapes.element(term.value, tuple(named[axis] for axis in term.axes))
        if term.part == "mask":
            return self.algebra.lift(lambda leaf: leaf if _hides(leaf) else 0, expr)
        return expr if term.part == "all" else next(leaf for leaf in leaves(expr) if not _hides(leaf))

    def is_masked_bias(self, term: Term) -> bool:
        """Whether a term hides some keys, and adds one expression to all others."""
        found = [_hides(leaf) for leaf in leaves(self.element(term))]
        return True in found and found.count(False) == 1

    def mentions(self, expr: Expr, index: Integer) -> bool:
        return as_atom(index) in variables(expr)

    def at(self, expr: Expr, index: Integer, place: Expr) -> Expr:
        return expr if (atom := as_atom(index)) is None else self.algebra.substitute(expr, {atom: place})

    def shown(self, terms: Sequence[Term]) -> Expr:
        """Where no term hides the key, whatever else they add."""
        return self.algebra.all(
            *(self.algebra.lift(lambda leaf: int(not _hides(leaf)), self.element(t)) for t in terms)
        )

    def only_hides(self, term: Term) -> bool:
        def is_bias(leaf: Leaf) -> int:
            return int(number_of(leaf) != 0 and not _hides(leaf))

        return self.algebra.never(self.algebra.lift(is_bias, self.element(term)))

    def hides_by_a_number(self, terms: Sequence[Term]) -> bool:
        return any(_hides(leaf) and number_of(leaf) != -math.inf for t in terms for leaf in leaves(self.element(t)))

    def may_hide(self, term: Term) -> bool:
        """Whether a caller can hide keys with a bias: it has floats from an input, or a number large enough."""
        return _may_hide(self.shapes, self.element(term))

    def with_a_key(self, expr: Expr) -> tuple[Expr, Expr]:
        """Exports test whether a row has any key by a reduction. Gives `expr` for a row with one, and such keys."""
        algebra, shapes = self.algebra, self.shapes
        known: dict[Atom, Expr] = {}
        witnesses = []
        for atom in sorted(variables(expr), key=lambda atom: atom.serial):
            node = made_by(atom.args[0], "ReduceMax", "ReduceMin", "ReduceSum") if atom.kind == "element" else None
            if node is None or len(axes := reduced_axes(shapes, node)) != 1:
                continue
            source = operands(node)[0]
            body = shapes.element(source, reduced_index(shapes, node, atom.args[1:], (self.key,)))
            numbers = {leaf: number for leaf in leaves(body) if (number := number_of(leaf)) is not None}
            if len(numbers) < len(leaves(body)) or not algebra.proves(shapes.dims(source)[axes[0]] - self.keys):
                continue
            extreme = (min if op(node) == "ReduceMin" else max)(numbers, key=numbers.__getitem__)
            is_sum = op(node) == "ReduceSum"
            if is_sum and min(numbers.values()) < 0:
                continue
            if isinstance(extreme, int):
                known[atom] = extreme + (algebra.index(f"count {atom.serial}", LONGEST) if is_sum else 0)
            else:
                known |= _comparisons(expr, atom, numbers[extreme], math.inf if is_sum else numbers[extreme])
            witnesses.append(algebra.lift(lambda leaf, extreme=extreme: int(leaf == extreme), body))
        return algebra.substitute(expr, known), algebra.all(*witnesses)


def _may_be_mask(survey: Survey, block: Block, value: ir.Value) -> bool:
    dtype = survey.dtype(value)
    if not (dtype.is_integer() or dtype == ir.DataType.BOOL) or survey.facts[value].from_shapes:
        return False
    dims = [dim for dim in survey.dims(value) if dim != 1] if survey.has_dims(value) else []
    wanted = [block.keys.batch, block.keys.length][len(dims) < 2 and block.keys.batch == 1 :]
    is_free = [(atom := as_atom(dim)) is not None and atom.kind == "size" and atom.args[0] is value for dim in dims]
    return len(dims) == len(wanted) and all(free or a == b for a, b, free in zip(dims, wanted, is_free, strict=True))


def readings(survey: Survey, block: Block, terms: Sequence[Term]) -> Iterator[Reading]:
    """With each tensor that may be the padding mask, and then with none."""

    def follow(node: ir.Node) -> list[ir.Value]:
        return data_needs(node) if can_evaluate(node) else []

    cone = sorted(ancestry([term.value for term in terms], follow), key=survey.depth)
    masks = [value for value in cone if _may_be_mask(survey, block, value)]
    copies = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
    masks = [value for value in masks if not ((node := made_by(value, *copies)) and node.inputs[0] in masks)]
    for value in masks[:_MAX_MASKS]:
        yield Reading(survey, block, TokenMask(value))
        if survey.dtype(value) != ir.DataType.BOOL:
            yield Reading(survey, block, TokenMask(value, is_binary=True))
    yield Reading(survey, block)
