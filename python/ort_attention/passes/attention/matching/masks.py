"""Proves what a mask is, for all lengths and all input values. What is not proved stays a bias."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import onnx_ir as ir

from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.expressions import Expr, as_poly, has_kind, tests, variables
from ort_attention.analysis.symbolic.geometry import cuts
from ort_attention.graph.reading import made_by, operands
from ort_attention.passes.attention.matching.biases import Formula, for_each_key, relative_bias
from ort_attention.passes.attention.matching.block import HIDDEN, Block, Term
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.patterns import Pattern, find_pattern, without_redundant_tests
from ort_attention.passes.attention.matching.readings import Reading, readings
from ort_attention.passes.attention.matching.tables import find_table_pattern
from ort_attention.passes.report import Premise

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Mask:
    reading: Reading
    pattern: Pattern = field(default_factory=Pattern)
    visible: Expr = 1
    premises: tuple[Premise, ...] = ()
    real: Expr | None = None  # of the entry and the key: the tokens that are no padding, if padding may see no key
    soft: frozenset[Expr] = frozenset()  # biases by key that may hide padding too, as a floating-point mask does
    bias: tuple[Term | Formula, ...] = ()
    relative_bias: tuple[Formula, ...] = ()

    @property
    def skips_padding(self) -> bool:
        """Whether a padding token's own result may differ from the original's."""
        return self.real is not None or bool(self.soft)


def _fits_reading(reading: Reading, pattern: Pattern) -> bool:
    """What a reading assumes of its mask, the node checks only if it is given that mask."""
    if reading.mask is None:
        return True
    algebra, own = reading.algebra, reading.mask_at(reading.key)
    if variables(pattern.key_mask) != own.variables:
        return False
    is_set = algebra.at_least(as_poly(own), 1)
    return not reading.mask.is_binary or pattern.key_mask in (is_set, algebra.negation(is_set))


def _real_tokens(reading: Reading, key_mask: Expr) -> Expr | None:
    """The key mask, if what it hides is padding: the zeros of an input, or all that lies past a length."""
    algebra = reading.algebra
    if reading.mask is None:
        is_prefix = algebra.implies(reading.at(key_mask, reading.key, reading.key + 1), key_mask)
        return key_mask if is_prefix and key_mask != 1 else None
    own = reading.mask_at(reading.key)
    outcomes = [algebra.substitute(key_mask, {own: number}) for number in (0, 1)]
    return key_mask if reading.mask.value.is_graph_input() and outcomes == [0, 1] else None


def _with_empty_rows(mask: Mask, terms: Sequence[Term], is_rescued: bool) -> Mask | None:
    """For a query that sees no key the node gives zeros, and the original the mean of V, as a rule."""
    reading, pattern, algebra = mask.reading, mask.pattern, mask.reading.algebra
    visible = pattern.visible(reading)
    own = reading.at(visible, reading.key, reading.position) if algebra.proves(reading.position) else 0
    if algebra.implies(1, own) or algebra.implies(1, reading.at(visible, reading.key, 0)):
        return mask
    if not is_rescued and algebra.implies(1, algebra.any(mask.visible, *map(reading.element, reading.block.guards))):
        return mask
    mask = replace(mask, premises=(*mask.premises, Premise.EMPTY_ROWS))
    if visible == pattern.key_mask and all(has_kind(test.poly, "element") for test in tests(visible)) and visible != 0:
        return mask  # only an entry that is all padding has such a query
    real = _real_tokens(reading, pattern.key_mask)
    if real is not None and algebra.implies(reading.at(real, reading.key, reading.position), own):
        return replace(mask, real=real)
    return None if is_rescued or reading.hides_by_a_number(terms) else mask


def _prove(reading: Reading, terms: Sequence[Term], sparse: bool) -> Mask | None:
    algebra, shown = reading.algebra, reading.shown(terms)
    if not all(map(reading.only_hides, terms)):
        return None
    premises = {
        Premise.LOW_OFFSETS: reading.hides_by_a_number(terms),
        Premise.BINARY_MASK: reading.mask is not None and reading.mask.is_binary,
    }
    for visible, witness in dict.fromkeys([reading.with_a_key(shown), (shown, 1)]):
        if not algebra.implies(visible, witness):
            continue
        plain = without_redundant_tests(reading, visible)
        pattern = find_table_pattern(reading, plain, sparse=sparse) or find_pattern(reading, plain)
        if pattern is not None and _fits_reading(reading, pattern):
            mask = Mask(reading, pattern, visible, tuple(premise for premise, used in premises.items() if used))
            return _with_empty_rows(mask, terms, is_rescued=visible != shown)
    return None


def _with_soft_padding(mask: Mask, terms: Sequence[Term]) -> Mask | None:
    """If a bias hides all that a query sees, the original shows it the keys that a finite offset hid.

    That is no worse than padding if the bias then hides the query's own key, and from all queries.
    """
    reading = mask.reading
    algebra, soft = reading.algebra, frozenset(reading.element(term) for term in terms if reading.may_hide(term))
    if not soft:
        return mask
    if any(reading.mentions(expr, index) for expr in soft for index in (reading.query, reading.head)):
        return None
    if mask.pattern.visible(reading) == mask.pattern.key_mask and mask.pattern.blocks is None:
        return mask  # only an entry that is all padding has such a query
    real, own = (reading.at(each, reading.key, reading.position) for each in (mask.pattern.key_mask, mask.visible))
    return replace(mask, soft=soft) if algebra.proves(reading.position) and algebra.implies(real, own) else None


def _first(candidates: Iterator[Reading], prove: Callable[[Reading], T]) -> T | None:
    """A proof that grows too large counts as none."""
    for reading in candidates:
        with contextlib.suppress(Unknown), reading.in_force():
            if found := prove(reading):
                return found
    return None


class MaskReader:
    """Layers mostly share their masks, so each is proved once."""

    def __init__(self, context: Context) -> None:
        self.survey, self.build = context.survey, context.build
        self._known: dict[object, Any] = {}

    def _once(self, question: object, block: Block, terms: Sequence[Term], answer: Callable[[], T]) -> T:
        sizes = (block.queries.batch, block.queries.length, block.keys.length, block.heads)
        key = (question, *sizes, *((self.survey.key(term.value), term.axes, term.part) for term in terms))
        if key not in self._known:
            self._known[key] = answer()
        return self._known[key]

    def _is_binary(self, block: Block, term: Term) -> bool:
        candidates = readings(self.survey, block, [term])
        return bool(self._once("binary", block, [term], lambda: _first(candidates, lambda r: r.only_hides(term))))

    def _addends(self, value: ir.Value) -> list[ir.Value]:
        """Two values whose sum is `value`, if the graph shows them."""
        survey, build = self.survey, self.build
        while (node := made_by(value, "Slice", "Identity")) and survey.dims(operands(node)[0]) == survey.dims(value):
            if node.op_type == "Slice" and any(cut.step != 1 for cut in cuts(survey, value)):
                break
            value = operands(node)[0]
        if (node := made_by(value, "Where")) is None:
            return operands(node) if (node := made_by(value, "Add")) else []
        condition, *choices = operands(node)
        for side in (0, 1):
            if (fill := survey.scalar(choices[side])) is not None and fill <= HIDDEN:
                bias, choices[1 - side] = choices[1 - side], build.constant(0, survey.dtype(value))
                return [] if survey.scalar(bias) is not None else [bias, build("Where", condition, *choices)]
        return []

    def _summands(self, block: Block, term: Term) -> list[tuple[Term, bool]]:
        """A bias and a mask may have been combined first. Each part comes with whether it is a mask."""
        if self._is_binary(block, term):
            return [(term, True)]
        parts = []
        for value in self._addends(term.value):
            dims = self.survey.dims(value)
            axes = term.axes[len(term.axes) - len(dims) :]
            part = Term(value, tuple("one" if dim == 1 else axis for axis, dim in zip(axes, dims, strict=True)))
            parts += self._summands(block, part)
        if any(is_binary for _, is_binary in parts):
            return parts
        if _first(iter([Reading(self.survey, block)]), lambda reading: reading.is_masked_bias(term)):
            return [(replace(term, part="mask"), True), (replace(term, part="bias"), False)]
        return [(term, False)]

    def as_bias(self, block: Block, terms: Sequence[Term], mask: Mask | None = None) -> Mask:
        """`mask` with these terms added to the scores, in the smallest form that they have."""
        plain = Reading(self.survey, block)

        def smallest(reading: Reading) -> tuple[tuple[Term | Formula, ...], tuple[Formula, ...]]:
            if not block.scores_output and (formulas := relative_bias(reading, terms)):
                return (), tuple(formulas)
            return tuple(for_each_key(reading, term) for term in terms), ()

        bias, relative = self._once("bias", block, terms, lambda: _first(iter([plain]), smallest)) or (terms, ())
        return replace(mask or Mask(plain), bias=tuple(bias), relative_bias=relative)

    def read(self, block: Block) -> Mask:
        if block.scores_output and block.scores_output[1] == 1:  # hidden keys would show as 0 there
            return self.as_bias(block, block.terms)
        parts = [part for term in block.terms for part in self._summands(block, term)]
        bias = [term for term, is_binary in parts if not is_binary]
        binary = [term for term, is_binary in parts if is_binary]
        plain = not (bias or block.softcap or block.scores_output) and block.sinks is None
        sparse = plain and block.head_size == block.value_size

        def prove() -> Mask | None:
            return _first(readings(self.survey, block, binary), lambda reading: _prove(reading, binary, sparse))

        mask = self._once(("mask", sparse, len(binary)), block, [*binary, *block.guards], prove)
        if mask is None:
            return self.as_bias(block, block.terms)
        # A bias that the caller supplies may hide all the keys that the pattern leaves a query.
        given = [t for t in bias if not self.survey.facts[t.value].opaque and self.survey.facts[t.value].inputs]
        if given and mask.visible != 1 and Premise.EMPTY_ROWS not in mask.premises:
            mask = replace(mask, premises=(*mask.premises, Premise.EMPTY_ROWS))
        if given and Premise.LOW_OFFSETS in mask.premises:
            mask = _first(iter([mask.reading]), lambda _, mask=mask: _with_soft_padding(mask, given))  # type: ignore[misc]
        return self.as_bias(block, block.terms if mask is None else bias, mask)

    def hides_padding(self, block: Block, padded: Mask) -> bool:
        """Whether real tokens see no padding token of an earlier layer, whatever else the mask does."""
        reading = Reading(self.survey, block, padded.reading.mask)

        def prove(reading: Reading) -> bool:
            assert padded.real is not None
            is_real = reading.at(padded.real, reading.key, reading.position)
            shown, witness = reading.with_a_key(reading.shown(block.terms))
            has_a_key = reading.algebra.implies(is_real, reading.at(witness, reading.key, reading.position))
            return has_a_key and reading.algebra.implies(reading.algebra.all(is_real, shown), padded.real)

        is_alike = (reading.entry, reading.key) == (padded.reading.entry, padded.reading.key)
        if padded.soft and not (is_alike and padded.soft <= self.read(block).soft):
            return False
        if padded.real is None:
            return True
        return is_alike and bool(self._once(padded.real, block, block.terms, lambda: _first(iter([reading]), prove)))

    def is_redundant(self, block: Block, mask: Mask, zeroed: Term) -> bool:
        """Whether a guard against NaN sets to zero only what the operator makes zero anyway."""

        def prove(reading: Reading) -> bool:
            condition, witness = reading.with_a_key(reading.element(zeroed))
            return reading.algebra.implies(
                mask.visible, reading.algebra.all(witness, reading.algebra.negation(condition))
            )

        question = ("guard", mask.visible, mask.reading.mask)
        return bool(self._once(question, block, [zeroed], lambda: _first(iter([mask.reading]), prove)))
