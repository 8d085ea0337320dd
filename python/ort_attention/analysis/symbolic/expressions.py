"""What a size or a tensor's element is, for all inputs at once: polynomials in atoms, and choices between them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx_ir as ir

Kind = Literal[
    "size",  # (value, axis): a dimension that nothing decides
    "index",  # (name, extent): any position along an axis
    "floor",  # (numerator, denominator)
    "least",  # (a, b)
    "choice",  # (Choice,), taken as one number
    "element",  # (value, *index): of a tensor that is not looked into
    "call",  # (Call, *operands): an elementwise operator that is not reasoned about
    "real",  # (its repr,): a floating-point constant
]


@dataclass(eq=False)
class Atom:
    """Made by `Algebra`, each distinct one once. An integer atom only ever appears within a `Poly`."""

    kind: Kind
    args: tuple[Any, ...]
    dtype: ir.DataType
    serial: int
    low: int | None = None
    high: int | None = None
    variables: frozenset[Atom] = frozenset()  # the sizes, indices and elements in it

    def __repr__(self) -> str:
        if self.kind in ("index", "real"):
            return str(self.args[0])
        if self.kind in ("size", "element"):
            name, rest = self.args[0].name, ", ".join(map(repr, self.args[1:]))
            return f"{name}.shape[{rest}]" if self.kind == "size" else f"{name}[{rest}]"
        return f"{self.kind}({', '.join(map(repr, self.args))})"


@dataclass(frozen=True)
class Call:
    """An elementwise operator with its attributes, and the types that it takes."""

    op_type: str
    attributes: tuple[tuple[str, Any], ...]
    types: tuple[ir.DataType, ...]
    node: ir.Node = field(compare=False)  # any that does this

    def __repr__(self) -> str:
        return self.op_type


Monomial = tuple[Atom, ...]  # in the order of their serials; () is the constant term
Terms = Mapping[Monomial, int]


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda atom: atom.serial)) if a and b else a or b


class Poly:
    """A polynomial with integer coefficients, never a constant one: that is an `int`."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @functools.cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.variables for monomial in self.terms for atom in monomial))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Integer) -> Integer:
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return polynomial(terms)

    def __mul__(self, other: Integer) -> Integer:
        terms: dict[Monomial, int] = {}
        for first, a in self.terms.items():
            for second, b in terms_of(other).items():
                monomial = _times(first, second)
                terms[monomial] = terms.get(monomial, 0) + a * b
        return polynomial(terms)

    def __neg__(self) -> Poly:
        return Poly({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: int) -> Integer:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        parts = (" ".join([*([str(c)] if c != 1 or not m else []), *map(repr, m)]) for m, c in self.terms.items())
        return " + ".join(parts)


Integer = int | Poly


@dataclass(frozen=True, eq=False)
class Test:
    """Whether `poly` is at least 0."""

    poly: Poly
    serial: int


@dataclass(frozen=True, eq=False)
class Choice:
    """A node of an ordered decision diagram. A truth value is one whose leaves are 0 and 1."""

    test: Test
    then: Expr
    otherwise: Expr
    variables: frozenset[Atom]

    def __repr__(self) -> str:
        return f"({self.then!r} if {self.test.poly!r} >= 0 else {self.otherwise!r})"


Leaf = int | Poly | Atom  # an Atom is a floating-point value
Expr = Leaf | Choice


def terms_of(number: Integer) -> Terms:
    return number.terms if isinstance(number, Poly) else {(): number} if number else {}


def polynomial(terms: Terms) -> Integer:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Poly(terms) if any(terms) else terms.get((), 0)


def as_poly(atom: Atom) -> Poly:
    return Poly({(atom,): 1})


def as_atom(expr: Expr) -> Atom | None:
    """The atom that an expression consists of, if it is just one."""
    if isinstance(expr, Poly) and len(expr.terms) == 1:
        ((monomial, factor),) = expr.terms.items()
        return monomial[0] if len(monomial) == 1 and factor == 1 else None
    return expr if isinstance(expr, Atom) else None


def number_of(expr: Expr) -> int | float | None:
    if isinstance(expr, Atom) and expr.kind == "real":
        return float(expr.args[0])
    return expr if isinstance(expr, int) else None


def factors(number: Integer) -> list[Atom]:
    """The atoms that a polynomial is written in, oldest first."""
    return sorted({atom for monomial in terms_of(number) for atom in monomial}, key=lambda atom: atom.serial)


def variables(expr: object) -> frozenset[Atom]:
    return expr.variables if isinstance(expr, Poly | Atom | Choice) else frozenset()


def has_kind(expr: Expr, *kinds: Kind) -> bool:
    return any(atom.kind in kinds for atom in variables(expr))


def linear_in(number: Integer, atom: Atom) -> tuple[Integer, Integer] | None:
    """The slope and the rest, if `number` is slope * atom + rest and neither has the atom within."""
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, factor in terms_of(number).items():
        others = tuple(each for each in monomial if each is not atom)
        if len(monomial) - len(others) > 1 or any(atom in each.variables for each in others):
            return None
        (rest if len(others) == len(monomial) else slope)[others] = factor
    return polynomial(slope), polynomial(rest)


def leading(number: Integer) -> Monomial:
    return max(terms_of(number), key=lambda monomial: (len(monomial), [atom.serial for atom in monomial[::-1]]))


def divide(number: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """Long division: the quotient, and a remainder that may lie in any range."""
    head = leading(divisor)
    step = terms_of(divisor)[head]
    quotient: Integer = 0
    remainder: Integer = 0
    while number != 0:
        monomial = leading(number)
        factor, left = terms_of(number)[monomial], list(monomial)
        if (factor % step == 0 or not monomial) and all(head.count(atom) <= left.count(atom) for atom in head):
            for atom in head:
                left.remove(atom)
            part = polynomial({tuple(left): factor // step})
            quotient, number, factor = quotient + part, number - part * divisor, factor % step
        kept = polynomial({monomial: factor})
        remainder, number = remainder + kept, number - kept
    return quotient, remainder


def nodes(expr: Expr) -> Iterator[Expr]:
    """The choices and the leaves of a diagram, each once."""
    stack, seen = [expr], {expr}
    while stack:
        yield (node := stack.pop())
        for child in (node.then, node.otherwise) if isinstance(node, Choice) else ():
            if child not in seen:
                seen.add(child)
                stack.append(child)


def leaves(expr: Expr) -> list[Leaf]:
    return [node for node in nodes(expr) if not isinstance(node, Choice)]


def tests(expr: Expr) -> list[Test]:
    return sorted({node.test for node in nodes(expr) if isinstance(node, Choice)}, key=lambda test: test.serial)
