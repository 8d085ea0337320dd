"""Finds a bias that has far fewer values than there are scores: one for each key, or for each distance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.analysis.symbolic.expressions import Expr, Integer
from ort_attention.passes.attention.matching.block import Term
from ort_attention.passes.attention.matching.readings import Reading


@dataclass(frozen=True, eq=False)
class Formula:
    """A tensor, as an expression in one index for each of its axes. An axis of size 1 has 0."""

    expr: Expr
    axes: tuple[Integer, ...]
    dtype: ir.DataType


def relative_bias(reading: Reading, terms: Sequence[Term]) -> list[Formula]:
    """The terms as [head, distance], if each depends on nothing else. The first distance is the last query's."""
    distance = reading.algebra.index("distance", reading.queries + reading.keys - 1)
    found = []
    for term in terms:
        expr = reading.at(reading.element(term), reading.key, distance + reading.query - reading.queries + 1)
        if "query" not in term.axes or any(reading.mentions(expr, each) for each in (reading.query, reading.entry)):
            return []
        head = reading.head if reading.mentions(expr, reading.head) else 0
        found.append(Formula(expr, (head, distance), reading.shapes.facts[term.value].dtype))
    return found


def for_each_key(reading: Reading, term: Term) -> Term | Formula:
    """A term that the graph spreads over the queries, as it was before that."""
    expr = reading.element(term)
    if "query" not in term.axes or reading.mentions(expr, reading.query):
        return term
    outer = (each if reading.mentions(expr, each) else 0 for each in (reading.entry, reading.head))
    return Formula(expr, (*outer, 0, reading.key), reading.shapes.facts[term.value].dtype)
