"""Builds expressions in a normal form, simplified by the facts that are known about the sizes."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from ort_attention.analysis.kernels import Unknown
from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Choice,
    Expr,
    Integer,
    Kind,
    Poly,
    Test,
    as_atom,
    as_poly,
    divide,
    factors,
    leading,
    leaves,
    polynomial,
    terms_of,
    variables,
)
from ort_attention.analysis.symbolic.solver import is_plainly_nonnegative, lowest, may_hold

INT64 = ir.DataType.INT64
MAX_CASES = 4096  # of one operation on diagrams, and of one proof
LONGEST = 2**29  # our operators take no longer sequence


class Algebra:
    def __init__(self) -> None:
        self.facts: list[Poly] = []  # each at least 0
        self._atoms: dict[object, Atom] = {}
        self._tests: dict[Poly, Test] = {}
        self._branches: dict[object, Expr] = {}
        self._proved: dict[Poly, bool] = {}

    def know(self, facts: Iterable[Integer]) -> None:
        """Replace the facts."""
        self.facts = [fact for fact in dict.fromkeys(facts) if isinstance(fact, Poly)]
        self._proved = {}

    @contextlib.contextmanager
    def assuming(self, *facts: Integer) -> Iterator[None]:
        before = self.facts, self._proved
        self.know([*self.facts, *facts])
        try:
            yield
        finally:
            self.facts, self._proved = before

    def proves(self, number: Integer) -> bool:
        """Whether it is known to be at least 0."""
        if isinstance(number, int):
            return number >= 0
        if number not in self._proved:
            self._proved[number] = is_plainly_nonnegative(number) or (
                not is_plainly_nonnegative(-number - 1) and not may_hold([-number - 1], self.facts)
            )
        return self._proved[number]

    def upper_bound(self, number: Integer) -> int | None:
        """Of a size."""
        if isinstance(number, int) or not self.proves(LONGEST - number):
            return number if isinstance(number, int) else None
        low, high = -1, LONGEST
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.proves(middle - number) else (middle, high)
        return high

    # Atoms

    def atom(self, kind: Kind, *args: Any, dtype: ir.DataType = INT64, low: int | None = None) -> Atom:
        key = (kind, dtype, *args)
        if key not in self._atoms:
            atom = self._atoms[key] = Atom(kind, args, dtype, len(self._atoms), low)
            if dtype == ir.DataType.BOOL:
                atom.low, atom.high = 0, 1
            inner = () if kind == "index" else map(variables, args)
            atom.variables = frozenset([atom] if kind in ("size", "index", "element") else []).union(*inner)
        return self._atoms[key]

    def opaque(self, kind: Kind, *args: Any, dtype: ir.DataType) -> Expr:
        """An element or a call, in the form that its type has."""
        atom = self.atom(kind, *args, dtype=dtype)
        if dtype == ir.DataType.BOOL:
            return self.at_least(as_poly(atom), 1)
        return as_poly(atom) if dtype.is_integer() else atom

    def index(self, name: str, extent: Integer) -> Integer:
        return 0 if extent == 1 else as_poly(self.atom("index", name, extent, low=0))

    def real(self, number: float, dtype: ir.DataType) -> Atom:
        return self.atom("real", repr(number), dtype=dtype)

    def integer(self, expr: Expr) -> Integer:
        """A choice between integers as one number."""
        if isinstance(expr, Atom):
            raise Unknown("a size or an index is not an integer")
        if not isinstance(expr, Choice):
            return expr
        return as_poly(self.atom("choice", expr, low=_lowest_of(map(self.integer, leaves(expr)))))

    def least(self, a: Integer, b: Integer) -> Integer:
        if self.proves(b - a):
            return a
        if self.proves(a - b):
            return b
        ordered = sorted((a, b), key=lambda each: sorted(([f.serial for f in m], c) for m, c in terms_of(each).items()))
        return as_poly(self.atom("least", *ordered, low=_lowest_of(ordered)))

    def greatest(self, a: Integer, b: Integer) -> Integer:
        return a + b - self.least(a, b)

    def floor(self, number: Integer, divisor: Integer) -> Integer:
        """The quotient, rounded down, by a divisor that is positive."""
        if divisor == 0:
            raise Unknown("a size is divided by 0")
        quotient, rest = divide(number, divisor)
        if rest == 0:
            return quotient
        for step in (0, -1, 1):
            if self.proves(rest - step * divisor) and self.proves((step + 1) * divisor - 1 - rest):
                return quotient + step
        if isinstance(divisor, int):
            if all(factor < 0 for monomial, factor in terms_of(rest).items() if monomial):  # how exports round up
                return quotient - self.floor(divisor - 1 - rest, divisor)
            constant = terms_of(rest).get((), 0)
            inner = as_atom(rest - constant)
            if inner is not None and inner.kind == "floor" and isinstance(inner.args[1], int):
                return quotient + self.floor(inner.args[0] + constant * inner.args[1], divisor * inner.args[1])
            common = math.gcd(divisor, *terms_of(rest - constant).values())
            rest, divisor = polynomial({m: c // common for m, c in terms_of(rest).items()}), divisor // common
        low = 0 if is_plainly_nonnegative(rest) else None
        return quotient + as_poly(self.atom("floor", rest, divisor, low=low))

    # Diagrams

    def branch(self, test: Test, then: Expr, otherwise: Expr) -> Expr:
        if then == otherwise:
            return then
        key = (test, then, otherwise)
        if key not in self._branches:
            first = _first_test(then, otherwise)
            if first is None or first.serial > test.serial:
                within = variables(test.poly) | variables(then) | variables(otherwise)
                self._branches[key] = Choice(test, then, otherwise, within)
            elif first is test:
                self._branches[key] = self.branch(test, _side(then, test, True), _side(otherwise, test, False))
            else:
                sides = (self.branch(test, _side(then, first, s), _side(otherwise, first, s)) for s in (True, False))
                self._branches[key] = self.branch(first, *sides)
        return self._branches[key]

    def lift(self, function: Callable[..., Expr], *operands: Expr) -> Expr:
        """Apply a function of leaves in every case."""
        done: dict[tuple[Expr, ...], Expr] = {}

        def apply(exprs: tuple[Expr, ...]) -> Expr:
            if (test := _first_test(*exprs)) is None:
                return function(*exprs)
            if exprs not in done:
                if len(done) > MAX_CASES:
                    raise Unknown("an expression has too many cases")
                sides = (apply(tuple(_side(each, test, side) for each in exprs)) for side in (True, False))
                done[exprs] = self.branch(test, *sides)
            return done[exprs]

        return apply(operands)

    def where(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        return self.lift(lambda holds: then if holds else otherwise, condition)

    def negation(self, condition: Expr) -> Expr:
        return self.where(condition, 0, 1)

    def all(self, *conditions: Expr) -> Expr:
        return functools.reduce(lambda a, b: self.lift(operator.and_, a, b), conditions or [1])

    def any(self, *conditions: Expr) -> Expr:
        return functools.reduce(lambda a, b: self.lift(operator.or_, a, b), conditions or [0])

    def at_least(self, a: Expr, b: Expr) -> Expr:
        return self.lift(lambda a, b: self._is_nonnegative(a - b), a, b)

    def equal(self, a: Expr, b: Expr) -> Expr:
        return self.all(self.at_least(a, b), self.at_least(b, a))

    def _is_nonnegative(self, number: Integer) -> Expr:
        if self.proves(number):
            return 1
        if isinstance(number, int) or self.proves(-number - 1):
            return 0
        if number.terms[leading(number)] < 0:
            return self.negation(self._is_nonnegative(-number - 1))
        common = math.gcd(*(factor for monomial, factor in number.terms.items() if monomial))
        poly = polynomial({monomial: factor // common for monomial, factor in number.terms.items()})
        assert isinstance(poly, Poly)
        return self.branch(self._tests.setdefault(poly, Test(poly, len(self._tests))), 1, 0)

    def smaller(self, a: Expr, b: Expr) -> Expr:
        return self.lift(lambda a, b: b if self.proves(a - b) else self.where(self.at_least(b, a), a, b), a, b)

    def larger(self, a: Expr, b: Expr) -> Expr:
        return self.lift(lambda a, b: b if self.proves(b - a) else self.where(self.at_least(a, b), a, b), a, b)

    def cases(self, condition: Expr) -> Iterator[list[Integer]]:
        """The ways in which a condition may hold, each as numbers that are then at least 0."""
        stack: list[tuple[Expr, list[Integer]]] = [(condition, [])]
        for _ in range(MAX_CASES):
            if not stack:
                return
            node, path = stack.pop()
            if node == 0 or (path and not may_hold(path, self.facts)):
                continue
            if isinstance(node, Choice):
                stack += [(node.otherwise, [*path, -node.test.poly - 1]), (node.then, [*path, node.test.poly])]
            else:
                yield path
        raise Unknown("a condition has too many cases")

    def never(self, *conditions: Expr) -> bool:
        """Whether it is proved that they do not all hold at once."""
        return next(self.cases(self.all(*conditions)), None) is None

    def implies(self, condition: Expr, consequence: Expr) -> bool:
        return self.never(condition, self.negation(consequence))

    def equivalent(self, a: Expr, b: Expr) -> bool:
        return self.never(self.lift(operator.xor, a, b))

    # Rebuilding

    def substitute(self, expr: Expr, values: Mapping[Atom, Expr]) -> Expr:
        """With `values` for some atoms, and simplified afresh."""
        done: dict[Expr, Expr] = {}

        def rebuild(expr: Any) -> Any:
            if not isinstance(expr, Poly | Atom | Choice):
                return expr
            if expr not in done:
                if isinstance(expr, Choice):
                    holds = self.at_least(rebuild(expr.test.poly), 0)
                    done[expr] = self.where(holds, rebuild(expr.then), rebuild(expr.otherwise))
                elif isinstance(expr, Poly):
                    done[expr] = self._compose(expr, {atom: rebuild(atom) for atom in factors(expr)})
                else:
                    done[expr] = values[expr] if expr in values else self._remade(expr, rebuild)
            return done[expr]

        return rebuild(expr)

    def _compose(self, poly: Poly, parts: Mapping[Atom, Expr]) -> Expr:
        def total(*numbers: Integer) -> Integer:
            known = dict(zip(parts, numbers, strict=True))
            return sum(math.prod((known[a] for a in monomial), start=c) for monomial, c in poly.terms.items())  # type: ignore[misc]

        return self.lift(total, *parts.values())

    def _remade(self, atom: Atom, rebuild: Callable[[Any], Any]) -> Expr:
        if atom.kind in ("size", "index", "real"):
            return atom if atom.kind == "real" else as_poly(atom)
        args = [rebuild(each) for each in atom.args]
        if atom.kind == "call":
            return self.lift(lambda *rest: self.opaque("call", args[0], *rest, dtype=atom.dtype), *args[1:])
        if atom.kind == "element":
            return self.opaque("element", args[0], *map(self.integer, args[1:]), dtype=atom.dtype)
        numbers = [self.integer(each) for each in args]
        return numbers[0] if atom.kind == "choice" else (self.floor if atom.kind == "floor" else self.least)(*numbers)

    def spelled_out(self, number: Integer) -> Expr:
        """With the choices that its atoms stand for laid open."""
        if isinstance(number, int):
            return number
        parts: dict[Atom, Expr] = {}
        for atom in factors(number):
            if atom.kind == "least":
                parts[atom] = self.smaller(*map(self.spelled_out, atom.args))
            else:
                parts[atom] = atom.args[0] if atom.kind == "choice" else as_poly(atom)
        return self._compose(number, parts)


def _lowest_of(numbers: Iterable[Integer]) -> int | None:
    lows = [lowest(number) for number in numbers]
    return None if None in lows else min(low or 0 for low in lows)


def _first_test(*exprs: Expr) -> Test | None:
    return min((each.test for each in exprs if isinstance(each, Choice)), key=lambda test: test.serial, default=None)


def _side(expr: Expr, test: Test, holds: bool) -> Expr:
    if isinstance(expr, Choice) and expr.test is test:
        return expr.then if holds else expr.otherwise
    return expr
