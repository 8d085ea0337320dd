"""What a graph demands of its sizes. Equations are solved where they can be, so that equal sizes look alike."""

from __future__ import annotations

import math

from ort_attention.analysis.symbolic.algebra import Algebra
from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Choice,
    Integer,
    Poly,
    divide,
    factors,
    leading,
    linear_in,
    polynomial,
    terms_of,
    tests,
    variables,
)
from ort_attention.analysis.symbolic.solver import definition


class Relations:
    def __init__(self, algebra: Algebra) -> None:
        self.algebra = algebra
        self.solved: dict[Atom, Integer] = {}
        self.unsolved: list[Integer] = []  # each is 0, such as a length less the nearest multiple of 8
        self.version = 0
        self._resolved: dict[Integer, Integer] = {}

    def resolve(self, number: Integer) -> Integer:
        if isinstance(number, int):
            return number
        if not self.unsolved and all(atom.kind == "size" and atom not in self.solved for atom in factors(number)):
            return number
        if number not in self._resolved:
            solved = self.algebra.substitute(number, self.solved)  # a solution may be older than a fact
            plain = self.algebra.integer(self.algebra.substitute(solved, {}))
            for equation in filter(_fixes_a_product, self.unsolved):
                plain = divide(plain, equation)[1]
            self._resolved[number] = plain
        return self._resolved[number]

    def _changed(self) -> None:
        self.version += 1
        self._resolved = {}

    def require(self, number: Integer) -> None:
        """It is at least 0 in any run that succeeds."""
        algebra = self.algebra
        if not algebra.proves(number := self.resolve(number)) and not algebra.proves(-number - 1):
            algebra.know([*algebra.facts, number])
            self._changed()

    def equate(self, a: Integer, b: Integer) -> None:
        """They are equal in any run that succeeds."""
        algebra = self.algebra
        if isinstance(difference := self.resolve(a - b), int):
            return
        if isinstance(cases := algebra.spelled_out(difference), Choice):
            # A Slice of a table is as long as the text only if the text is no longer than the table.
            holds = algebra.equal(cases, 0)
            for poly in (test.poly for test in tests(cases)):
                bounds = (poly, -poly - 1, poly + 1, -poly)
                self.require(next((each for each in bounds if algebra.implies(holds, algebra.at_least(each, 0))), 0))
            difference = self.resolve(difference)
        if isinstance(difference, int) or algebra.proves(difference - 1) or algebra.proves(-difference - 1):
            return
        difference = _cancelled(difference)
        if (solution := _solve(difference)) is None:
            self.unsolved += [] if difference in self.unsolved else [difference]
            if _fixes_a_product(difference):
                self._changed()
            return
        atom, number = solution
        facts: list[Integer] = [*algebra.facts]
        if atom.kind != "size":  # what defines it still constrains the sizes within it
            self.unsolved.append(difference)
            facts += definition((atom,))
        elif atom.low:
            facts = [*facts, number - atom.low]

        def with_solution(expr: Integer) -> Integer:
            if atom.kind == "size" and atom not in variables(expr):
                return expr
            return algebra.integer(algebra.substitute(expr, {atom: number}))

        algebra.know([])  # or each fact would simplify itself away
        self.solved = {each: with_solution(old) for each, old in self.solved.items()} | {atom: number}
        if atom.kind == "size":
            self.unsolved = [new for old in self.unsolved if (new := with_solution(old)) != 0]
        algebra.know([new for old in facts if not algebra.proves(new := with_solution(old))])
        self._changed()


def _fixes_a_product(equation: Integer) -> bool:
    """As a position embedding does the number of an image's patches."""
    terms = terms_of(equation)
    return len(terms) == 2 and () in terms and len(head := leading(equation)) > 1 and abs(terms[head]) == 1


def _cancelled(poly: Poly) -> Integer:
    """Without the factors that all terms have, and that are never 0."""
    terms = dict(poly.terms)
    for atom in factors(poly):
        while (atom.low or 0) > 0 and all(atom in monomial for monomial in terms):
            terms = {m[: m.index(atom)] + m[m.index(atom) + 1 :]: factor for m, factor in terms.items()}
    common = math.gcd(*terms.values())
    return polynomial({monomial: factor // common for monomial, factor in terms.items()})


def _solve(difference: Integer) -> tuple[Atom, Integer] | None:
    """For the newest atom that is a sum of the others: a mask's width is past plus new, and not the other way."""
    found = []
    for atom in factors(difference):
        line = linear_in(difference, atom)
        if line and line[0] in (1, -1) and not any(_is_within(atom, each) for each in factors(line[1])):
            number = -line[0] * line[1]
            is_sum = all(factor > 0 for factor in terms_of(number).values())
            found.append(((is_sum, atom.kind == "size", atom.serial), atom, number))
    return max(found, key=lambda each: each[0])[1:] if found else None


def _is_within(atom: Atom, other: Atom) -> bool:
    return atom.kind != "size" and other.serial > atom.serial and other.variables >= atom.variables
