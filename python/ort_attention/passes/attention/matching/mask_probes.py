"""Evaluates a mask at the lengths and paddings at which it could change its behaviour."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.plan import BATCH, Sizes, Symbol, is_mask
from ort_attention.analysis.probe import Probe
from ort_attention.analysis.sampling import sample
from ort_attention.analysis.shapes import Invalid, TooLarge, Unknown
from ort_attention.analysis.survey import Dim, Survey, plus, static
from ort_attention.analysis.views import Array, Frame, View
from ort_attention.graph.reading import ancestry, data_needs
from ort_attention.passes.attention.matching.block import HIDDEN, Block, Term

# The caps on probing. A mask that needs more is not classified, and fuses as a bias.
MAX_THRESHOLD = 2**20  # the largest constant that a length may be compared with
MAX_THRESHOLDS = 12
MAX_TABLE = 2**32  # elements of a mask that is read from a table, all of which are checked
_BUDGET = 2**19  # elements evaluated at a time

_FAR = 20_011  # tokens that every mask is probed at, if the graph allows
_SHORT = ((1, 1), (2, 2), (5, 5), (1, 6), (4, 9), (9, 4), (37, 37), (19, 70))  # queries and keys
_LARGE_BATCH, _MAX_BATCH = 7, 1024
_MEDIUM = ((521, 521), (3, 1100))
_PADDINGS: tuple[tuple[str, ...], ...] = (
    ("none",),
    ("left", "holes", "right"),
    ("right", "left", "none"),
)  # by batch entry


@dataclass(frozen=True, eq=False)
class Trial:
    """Some query rows of one run."""

    probe: Probe
    batch: int
    heads: int
    queries: int
    keys: int
    rows: Array
    padding: Array  # [batch, keys]; False at a padded key

    @property
    def positions(self) -> Array:
        return (self.rows + self.keys - self.queries).reshape(1, 1, -1, 1)

    def evaluate(self, term: Term) -> Array:
        """A term's values, in a shape that broadcasts to [batch, head, row, key]."""
        frame = Frame([self.probe], np.zeros((1, 1, 1, 1), np.int64))
        entry, head = np.arange(self.batch).reshape(-1, 1, 1, 1), np.arange(self.heads).reshape(1, -1, 1, 1)
        roles = {
            "one": (1, frame.zero),
            "batch": (self.batch, entry),
            "head": (self.heads, head),
            "batch*head": (self.batch * self.heads, entry * self.heads + head),
            "query": (self.queries, self.rows.reshape(1, 1, -1, 1)),
            "key": (self.keys, np.arange(self.keys).reshape(1, 1, 1, -1)),
        }
        if self.probe.shape(term.value) != tuple(roles[axis][0] for axis in term.axes):
            raise Unknown("the mask does not follow the lengths")
        values = np.asarray(sample(View(frame, term.value, tuple(roles[axis][1] for axis in term.axes))))
        return values.reshape((1,) * (4 - values.ndim) + values.shape)


@dataclass(frozen=True)
class KeyMask:
    """A [batch, keys] tensor of truth values, through which all data reaches a mask."""

    value: ir.Value
    inverted: bool = False  # true hides a key

    @property
    def is_padding(self) -> bool:
        """Whether it is the caller's own attention mask, so that the tokens which it hides are padding."""
        return self.value.is_graph_input() and is_mask(self.value) and not self.inverted


def _padding(kinds: Sequence[str], batch: int, keys: int) -> Array:
    columns, pads = np.arange(keys), keys // 3 + (keys > 1)
    rows = {
        "none": columns >= 0,
        "left": columns >= pads,
        "right": columns < keys - pads,
        "holes": (np.random.default_rng(keys).random(keys) < 0.6) | (columns == keys // 2),
    }
    return np.stack([rows[kinds[entry % len(kinds)]] for entry in range(batch)])


class MaskProber:
    """The trials for some terms."""

    def __init__(self, survey: Survey, block: Block, terms: Sequence[Term], key_mask: KeyMask | None) -> None:
        self.survey, self.block, self.terms, self.key_mask = survey, block, terms, key_mask
        self._per_head = any("head" in axis for term in terms for axis in term.axes)
        self._find_symbols()
        self.thresholds, self.has_table = self._read_constants()
        self.far = max(_FAR, 2 * max(self.thresholds, default=0) + 5)

    def _find_symbols(self) -> None:
        """Which input dimensions set the number of queries, and that of keys or of past keys."""
        plan, queries, keys = self.survey.plan, self.block.queries.length, self.block.keys.length
        free = plan.lengths | {BATCH}

        def symbol(dim: Dim, offset: Dim = (0, 0, 0)) -> Symbol | None:
            return next((each for each in plan.sizes if each in free and plus(plan.sizes[each], offset) == dim), None)

        self._queries, self._past = symbol(queries), symbol(keys, offset=queries)
        self._keys = None if keys == queries else symbol(keys)
        self._is_steerable = bool(self._queries or static(queries)) and bool(
            self._past or self._keys or static(keys) or keys == queries
        )

    def _read_constants(self) -> tuple[list[int], bool]:
        numbers, has_table = set(), False

        def follow(node: ir.Node) -> list[ir.Value]:
            return [] if self.key_mask and self.key_mask.value in node.outputs else data_needs(node)

        for value in ancestry([term.value for term in self.terms], follow):
            if (data := self.survey.constant(value, limit=8)) is None:
                has_table |= self.survey.facts[value].constant is not None
            elif data.dtype.kind in "iu":
                numbers |= {abs(number) for number in data.ravel().tolist() if abs(number) <= 2**30}
            else:  # a float may scale a position as well as bound it; a very low one is a fill
                sizes = [
                    abs(number) for number in data.astype(np.float64).ravel().tolist() if number > HIDDEN and number
                ]
                numbers |= {round(max(size, 1 / size)) for size in sizes if 1 / MAX_THRESHOLD < size < MAX_THRESHOLD}
        thresholds = sorted(number for number in numbers if number > 4)
        if len(thresholds) > MAX_THRESHOLDS or max(thresholds, default=0) > MAX_THRESHOLD:
            raise TooLarge("the mask has too many or too large constants to probe")
        return thresholds, has_table

    def sizes(self, queries: int, keys: int, batch: int = 2) -> Sizes:
        """Input sizes that give these lengths, as far as the graph lets them be chosen."""
        plan = self.survey.plan
        if not self._is_steerable:
            # The tokens come from samples or pixels, say: scale those as the long scenario suggests.
            longest = max((plan.sizes[symbol][2] for symbol in plan.lengths), default=1)
            sizes = plan.with_longest(min(keys * longest // self.block.keys.length[2], longest)).scenario(2)
            return sizes | {BATCH: batch} if BATCH in sizes and static(self.block.keys.batch) is None else sizes
        queries = static(self.block.queries.length) or queries
        alone = self.block.keys.length == self.block.queries.length
        wanted = {self._queries: keys if alone else queries, self._past: max(keys - queries, 0), self._keys: keys}
        return {symbol: ({BATCH: batch} | wanted).get(symbol, size) for symbol, size in plan.scenario(0).items()}

    def trial(self, sizes: Sizes, rows: Array | None = None, padding: Sequence[str] = ("none",)) -> Trial:
        probe = self.survey.probe_at(self.survey.plan, sizes)
        batch, queries, keys = self.block.extent(probe)
        if not batch * queries * keys:
            raise Invalid(self.block.anchor)
        kept, given = _padding(padding, batch, keys), {}
        if self.key_mask is not None:
            shape = probe.shape(value := self.key_mask.value)
            if math.prod(shape) != kept.size:
                raise Unknown("the padding mask does not follow the lengths")
            given[value] = (kept ^ self.key_mask.inverted).reshape(shape).astype(self.survey.dtype(value).numpy())
        rows = self._choose_rows(batch, queries, keys) if rows is None else rows % queries
        return Trial(probe.given(given), batch, self.block.heads, queries, keys, rows, kept)

    def _rows_at_a_time(self, batch: int, keys: int) -> int:
        return max(_BUDGET // (batch * keys * (self.block.heads if self._per_head else 1)), 2)

    def _choose_rows(self, batch: int, queries: int, keys: int) -> Array:
        count = self._rows_at_a_time(batch, keys)
        if queries <= count:
            return np.arange(queries)
        # A threshold may apply to a query's number or to its position.
        edges = [edge + step - past for edge in self.thresholds for step in (0, 1) for past in (0, keys - queries)]
        scattered = np.random.default_rng(queries).integers(0, queries, count).tolist()
        chosen = dict.fromkeys(
            row for row in [queries - 1, 0, queries - 2, *edges[::-1], *scattered] if 0 <= row < queries
        )
        return np.sort(list(chosen)[: max(count, 6)])

    def _accepts(self, length: int) -> bool:
        try:
            trial = self.trial(self.sizes(length, length, batch=1), rows=np.array([-1]))
            for term in self.terms:
                trial.evaluate(term)
        except Invalid:
            return False
        except TooLarge:
            pass
        return True

    @functools.cached_property
    def limit(self) -> int | None:
        """The most tokens that the graph takes, if a table ends before `far`."""
        if (keys := static(self.block.keys.length)) is not None:
            return keys
        if not self._is_steerable and self.has_table:
            raise Unknown("the end of the mask's table cannot be reached")
        if not self._is_steerable or self._accepts(self.far):
            return None
        low, high = 1, self.far
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._accepts(middle) else (low, middle)
        if low < self.block.keys.length[0]:
            raise Unknown("the lengths that the mask accepts are unclear")
        return low

    def cases(self) -> Iterator[tuple[Sizes, Sequence[str]]]:
        """Input sizes and paddings, short ones first."""
        plan, longest = self.survey.plan, self.limit or self.far
        paddings = _PADDINGS if self.key_mask is not None else _PADDINGS[:1]
        short = [plan.scenario(0), plan.scenario(1), self.sizes(3, 8, batch=1), *(self.sizes(*each) for each in _SHORT)]
        cases = [(sizes, padding) for sizes in short for padding in paddings]
        batches = [_LARGE_BATCH, *(edge + 2 for edge in self.thresholds if edge < _MAX_BATCH)]
        cases += [(self.sizes(3, 8, batch), paddings[0]) for batch in batches if self._is_steerable]
        lengths = [*_MEDIUM, (2, longest), (longest // 2, longest), (longest, longest)]
        for edge in self.thresholds:
            lengths += [(1, edge - 1), (1, edge), (1, edge + 1), (edge + 3, edge + 3), (edge + 3, 2 * edge + 5)]
        # The first entry has no padding, which could hide a difference.
        cases += [(self.sizes(*each), ("none", "holes")[: len(paddings)]) for each in lengths]
        return iter({(*sizes.values(), padding): (sizes, padding) for sizes, padding in cases}.values())

    def every_row(self, step: int = 1) -> Iterator[Trial]:
        """The longest prompt, in pieces: the last row of each `step`."""
        whole = self.trial(self.sizes(self.limit or self.far, self.limit or self.far, batch=1))
        if whole.queries * whole.keys * (whole.heads if self._per_head else 1) > MAX_TABLE:
            raise TooLarge("the mask's table is too large to check")
        rows = np.minimum(np.arange(step - 1, whole.queries + step - 1, step), whole.queries - 1)
        count = self._rows_at_a_time(whole.batch, whole.keys)
        for start in range(0, len(rows), count):
            piece = rows[start : start + count]
            yield Trial(whole.probe, whole.batch, whole.heads, whole.queries, whole.keys, piece, whole.padding)
