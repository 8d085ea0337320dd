"""Decides whether integer inequalities can hold together. "No" is a proof; "yes" may only mean that none was found.

It is Fourier-Motzkin elimination, with each monomial as an unknown of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from ort_attention.analysis.symbolic.expressions import (
    Integer,
    Monomial,
    Poly,
    Terms,
    as_poly,
    factors,
    linear_in,
    terms_of,
)

_MAX_ROWS = 300


def lowest(number: Integer) -> int | None:
    """A lower bound from the ranges of the atoms alone."""
    total = 0
    for monomial, factor in terms_of(number).items():
        if len(monomial) > 1 and any(atom.low is None or atom.low < 0 for atom in monomial):
            return None
        ends = [end for atom in monomial if (end := atom.low if factor > 0 else atom.high) is not None]
        if len(ends) < len(monomial):
            return None
        total += factor * math.prod(ends)
    return total


def is_plainly_nonnegative(number: Integer) -> bool:
    """With each index at its worst end, which also serves where one is multiplied by a size."""
    if (low := lowest(number)) is not None and low >= 0:
        return True
    for atom in reversed(factors(number)):
        if atom.kind == "index" and (line := linear_in(number, atom)):
            slope, rest = line
            if is_plainly_nonnegative(slope):
                return is_plainly_nonnegative(rest)
            return is_plainly_nonnegative(-slope) and is_plainly_nonnegative(slope * (atom.args[1] - 1) + rest)
    return False


def definition(monomial: Monomial) -> Iterator[Integer]:
    """What is at least 0 by the nature of a monomial."""
    whole = Poly({monomial: 1})
    if (low := lowest(whole)) is not None:
        yield whole - low
    if len(monomial) > 1:
        for place, atom in enumerate(monomial if low is not None else ()):
            yield (as_poly(atom) - (atom.low or 0)) * Poly({monomial[:place] + monomial[place + 1 :]: 1})
        return
    (atom,) = monomial
    if atom.high is not None:
        yield atom.high - whole
    if atom.kind == "index":
        yield atom.args[1] - 1 - whole
    elif atom.kind == "least":
        yield from (each - whole for each in atom.args)
    elif atom.kind == "floor":
        numerator, divisor = atom.args
        yield from (numerator - divisor * whole, divisor * whole + divisor - 1 - numerator)


def _related(claims: Iterable[Integer], facts: Sequence[Poly]) -> list[Terms]:
    rows, waiting = list(dict.fromkeys(claims)), list(facts)
    met: set[Monomial] = {()}
    for row in rows:
        for monomial in terms_of(row):
            if monomial not in met and len(rows) < _MAX_ROWS:
                met.add(monomial)
                near = [fact for fact in waiting if monomial in fact.terms or monomial[0] in fact.variables]
                rows += [*definition(monomial), *near]
                waiting = [fact for fact in waiting if fact not in near] if near else waiting
    return [terms_of(row) for row in rows]


def _tightened(rows: Iterable[Terms]) -> list[Terms] | None:
    """The strongest of each set of parallel rows, rounded as integers allow. None if one is false."""
    best: dict[frozenset[tuple[Monomial, int]], Terms] = {}
    for row in rows:
        unknowns = {monomial: factor for monomial, factor in row.items() if monomial and factor}
        if not unknowns:
            if row.get((), 0) < 0:
                return None
            continue
        common = math.gcd(*unknowns.values())
        unknowns = {monomial: factor // common for monomial, factor in unknowns.items()}
        key, constant = frozenset(unknowns.items()), row.get((), 0) // common
        if key not in best or constant < best[key][()]:
            best[key] = unknowns | {(): constant}
    return list(best.values())


def may_hold(claims: Iterable[Integer], facts: Sequence[Poly]) -> bool:
    """Whether all `claims` may be at least 0, where all `facts` are."""
    rows = _tightened(_related(claims, facts))
    while rows and len(rows) <= _MAX_ROWS:
        signs: dict[Monomial, list[int]] = {}
        for row in rows:
            for monomial, factor in row.items():
                if monomial:
                    signs.setdefault(monomial, [0, 0])[factor > 0] += 1
        gone = min(signs, key=lambda monomial: math.prod(signs[monomial]))
        kept = [row for row in rows if gone not in row]
        for above in (row for row in rows if row.get(gone, 0) > 0):
            for below in (row for row in rows if row.get(gone, 0) < 0):
                a, b = -below[gone], above[gone]
                kept.append({each: a * above.get(each, 0) + b * below.get(each, 0) for each in {**above, **below}})
        rows = _tightened(kept)
    return rows is not None
