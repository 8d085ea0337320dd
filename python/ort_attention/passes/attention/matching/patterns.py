"""Puts the condition under which a query sees a key into the operators' terms, and proves the two equivalent."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Choice,
    Expr,
    Integer,
    Poly,
    Test,
    as_atom,
    as_poly,
    factors,
    has_kind,
    leaves,
    linear_in,
    polynomial,
    terms_of,
    tests,
    variables,
)
from ort_attention.graph.reading import attribute, made_by, operands
from ort_attention.passes.attention.matching.readings import Reading


@dataclass(frozen=True, eq=False)
class Pattern:
    """Which keys a query sees: those that every part allows. Expressions are in the indices of a `Reading`."""

    key_mask: Expr = 1  # of the entry and the key
    behind: int | None = None  # the most keys before the query's own that it sees
    ahead: int | None = None  # and after it
    starts: Expr | None = None  # of the entry and the query
    ends: Expr | None = None
    segments: tuple[Expr, Expr] | None = None  # ids of queries and of keys, which must be equal
    segment_union: int = 0  # or which, if equal, lift 1: all bounds; 2: the upper ones
    blocks: np.ndarray | None = None  # [layout, block row, block column]
    block_size: int | None = None

    @property
    def causal(self) -> bool:
        return self.ahead == 0

    @property
    def window(self) -> int | None:
        return self.behind + 1 if self.causal and self.behind is not None else None

    def visible(self, reading: Reading) -> Expr:
        """Leaving blocks aside."""
        algebra, key, position = reading.algebra, reading.key, reading.position
        lower = [self.starts, None if self.behind is None else position - self.behind]
        upper = [self.ends, None if self.ahead is None else position + self.ahead + 1]
        above = algebra.all(*(algebra.at_least(key, each) for each in lower if each is not None))
        below = algebra.all(*(algebra.at_least(each, key + 1) for each in upper if each is not None))
        same = 1 if self.segments is None else algebra.equal(*self.segments)
        if self.segment_union:
            within = algebra.all(above, algebra.any(below, same))
            return algebra.all(self.key_mask, algebra.any(within, same if self.segment_union == 1 else 0))
        return algebra.all(self.key_mask, above, below, same)


def rebuilt(reading: Reading, expr: Expr, rule: Callable[[Test], Expr | None]) -> Expr:
    """With a condition in the place of each test. Where `rule` gives None, either outcome will do."""
    algebra, done = reading.algebra, dict[Expr, Expr]()

    def visit(node: Expr) -> Expr:
        if isinstance(node, Choice) and node not in done:
            sides, holds = (visit(node.then), visit(node.otherwise)), rule(node.test)
            done[node] = algebra.any(*sides) if holds is None else algebra.where(holds, *sides)
        return done.get(node, node)

    return visit(expr)


def _given(reading: Reading, visible: Expr, outcomes: Mapping[Test, int]) -> Expr:
    return rebuilt(reading, visible, lambda test: outcomes.get(test, reading.algebra.at_least(test.poly, 0)))


def without_redundant_tests(reading: Reading, visible: Expr) -> Expr:
    """Such as a triangle from the top left corner, within one that ends at the last key."""
    for test in tests(visible):
        plainer = (_given(reading, visible, {test: outcome}) for outcome in (0, 1))
        visible = next((each for each in plainer if reading.algebra.equivalent(each, visible)), visible)
    return visible


def only(reading: Reading, visible: Expr, keeps: Callable[[Poly], bool]) -> Expr:
    """What `visible` demands of some of its tests."""
    return rebuilt(reading, visible, lambda test: reading.algebra.at_least(test.poly, 0) if keeps(test.poly) else None)


def _bound(reading: Reading, number: Integer) -> tuple[bool, Integer] | None:
    """`number` >= 0 as a bound on the key: whether it is an upper one, and the first key past it."""
    line = None if (key := as_atom(reading.key)) is None else linear_in(number, key)
    if line is None or not isinstance(slope := line[0], int) or slope == 0:
        return None
    steps = reading.algebra.floor(line[1], abs(slope))
    return (True, steps + 1) if slope < 0 else (False, -steps)


def _without_rounding(reading: Reading, test: Test) -> Expr:
    """A comparison with the key's chunk is one with the key: floor(x / z) >= n just if x >= n z."""
    number: Integer = test.poly
    inner = [atom for atom in factors(number) if reading.mentions(as_poly(atom), reading.key)]
    if len(inner) == 1 and inner[0].kind == "floor" and isinstance(size := inner[0].args[1], int):
        slope, rest = linear_in(number, inner[0]) or (0, 0)
        if slope in (1, -1) and _bound(reading, numerator := inner[0].args[0]):
            number = numerator + rest * size if slope == 1 else (rest + 1) * size - 1 - numerator
    return reading.algebra.at_least(number, 0)


def _hull(reading: Reading, visible: Expr) -> tuple[Expr, Expr]:
    """The first key that a query may see, and the one after the last."""
    algebra = reading.algebra
    starts: Expr = reading.keys
    ends: Expr | None = None
    for count, case in enumerate(algebra.cases(visible)):
        holds = algebra.all(*(algebra.at_least(each, 0) for each in case if not reading.mentions(each, reading.key)))
        limits: dict[bool, Expr] = {}
        for is_upper, limit in filter(None, (_bound(reading, each) for each in case)):
            limits[is_upper] = (algebra.smaller if is_upper else algebra.larger)(limits.get(is_upper, limit), limit)
        first, last = limits.get(False, 0), limits.get(True, reading.keys)
        starts = algebra.where(holds, algebra.smaller(starts, first) if count else first, starts)
        ends = algebra.where(holds, last if ends is None else algebra.larger(ends, last), ends or 0)
    return starts, ends or 0


def _bounded(reading: Reading, visible: Expr, within: Expr, found: Pattern) -> Pattern | None:
    """`found` with the plainest bounds that make it `visible`. `within` has only the bounds."""
    algebra, position = reading.algebra, reading.position

    def holds(pattern: Pattern) -> bool:
        return algebra.equivalent(visible, pattern.visible(reading))

    def steps(bound: Expr, sign: int, shift: int) -> list[int]:
        gaps = (sign * (algebra.integer(leaf) - position) + shift for leaf in leaves(bound))
        return [gap for gap in gaps if isinstance(gap, int) and gap >= 0 and algebra.proves(position)]

    starts, ends = _hull(reading, within)
    found = replace(found, starts=starts, ends=ends)
    if not holds(found):
        return None
    plainer = [replace(found, starts=None, behind=behind) for behind in (None, *steps(starts, -1, 0))]
    found = next(filter(holds, plainer), found)
    plainer = [replace(found, ends=None, ahead=ahead) for ahead in (None, *steps(ends, 1, -1))]
    return next(filter(holds, plainer), found)


def _sides(reading: Reading, difference: Poly) -> tuple[Integer, Integer] | None:
    """As f(query) - g(key)."""
    of_keys = polynomial(
        {m: -c for m, c in terms_of(difference).items() if reading.mentions(Poly({m: 1}), reading.key)}
    )
    sign = -1 if all(factor < 0 for factor in terms_of(of_keys).values()) else 1
    return None if reading.mentions(of_keys, reading.query) else (sign * (difference + of_keys), sign * of_keys)


def _with_segments(reading: Reading, visible: Expr, found: Pattern) -> Iterator[tuple[Expr, Pattern]]:
    """Each way to account for the tests that are no bounds, with what is left for the bounds to say."""
    algebra = reading.algebra
    pairs = [t for t in tests(visible) if all(reading.mentions(t.poly, each) for each in (reading.query, reading.key))]
    pairs = [test for test in pairs if not _bound(reading, test.poly)]
    if not pairs:
        yield visible, found
    if len(pairs) != 2 or (step := pairs[0].poly - pairs[1].poly) not in (1, -1):
        return
    at_least, above = pairs if step == 1 else pairs[::-1]
    if (ids := _sides(reading, at_least.poly)) is None:
        return

    inside, outside = (_given(reading, visible, {at_least: 1, above: outcome}) for outcome in (0, 1))
    if outside == 0:
        yield inside, replace(found, segments=ids)
        return
    # Only some queries may belong to a segment. The others get an odd id, which no key has.
    belongs = only(
        reading, algebra.all(inside, algebra.negation(outside)), lambda p: not reading.mentions(p, reading.key)
    )
    marked = (algebra.where(belongs, 2 * ids[0], 1), 2 * ids[1])
    for union in (1, 2):
        pattern = replace(found, segments=ids if belongs == 1 else marked, segment_union=union)
        yield outside, pattern


def _within_runs(reading: Reading, visible: Expr) -> Expr:
    """Packed documents are numbered by counting where positions do not go up by one.

    So two tokens of one document are as far apart as their positions, and comparing those is comparing indices.
    """
    algebra, shapes = reading.algebra, reading.shapes
    atoms = sorted((atom for atom in variables(visible) if atom.kind == "element"), key=lambda atom: atom.serial)
    by_key = [atom for atom in atoms if atom.args[-1] == reading.key]
    for count, place in itertools.permutations(by_key, 2):
        node = made_by(count.args[0], "CumSum")
        if node is None or attribute(node, "reverse") or attribute(node, "exclusive"):
            continue
        source, axis = operands(node)
        if not all(atom.dtype.is_integer() for atom in (count, place)):
            continue
        if shapes.vector(axis)[0] not in (-1, len(count.args) - 2) or not algebra.proves(reading.position):
            continue
        summand, step = shapes.element(source, count.args[1:]), as_poly(place) - _at(reading, place, reading.key - 1)
        counts_resets = algebra.any(algebra.at_least(summand, 1), algebra.equal(step, 1), algebra.equal(reading.key, 0))
        same = algebra.equal(as_poly(count), _at(reading, count, reading.position))
        if algebra.implies(1, algebra.all(algebra.at_least(summand, 0), counts_resets)) and algebra.implies(
            visible, same
        ):
            moved = _at(reading, place, reading.position) + reading.key - reading.position
            visible = algebra.all(same, algebra.substitute(visible, {place: moved}))
    return visible


def _at(reading: Reading, atom: Atom, key: Integer) -> Integer:
    return reading.algebra.integer(reading.at(as_poly(atom), reading.key, key))


def key_masks(reading: Reading, visible: Expr) -> Iterator[Expr]:
    """What the key alone may decide: first only by its data, for a bound is cheaper than a mask."""

    def is_of_keys(poly: Poly) -> bool:
        others = any(reading.mentions(poly, each) for each in (reading.query, reading.head))
        return not others and (reading.mentions(poly, reading.key) or reading.keys == 1)

    by_data = only(reading, visible, lambda poly: is_of_keys(poly) and has_kind(poly, "element"))
    yield from dict.fromkeys([by_data, only(reading, visible, is_of_keys)])


def find_pattern(reading: Reading, visible: Expr) -> Pattern | None:
    if reading.mentions(visible, reading.head):
        return None
    visible = rebuilt(reading, _within_runs(reading, visible), lambda test: _without_rounding(reading, test))
    for key_mask in key_masks(reading, visible):
        masked = set(tests(key_mask))
        for within, found in _with_segments(reading, visible, Pattern(key_mask)):
            bounds = only(reading, within, lambda poly, masked=masked: all(poly != test.poly for test in masked))  # type: ignore[misc]
            if (pattern := _bounded(reading, visible, bounds, found)) is not None:
                return pattern
    return None
