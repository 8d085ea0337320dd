"""Reads a mask that comes from a constant table. Every entry that a run can reach is checked, which is a proof."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ort_attention.analysis.symbolic.evaluation import evaluate
from ort_attention.analysis.symbolic.expressions import Atom, Expr, Poly, as_atom, as_poly, factors, variables
from ort_attention.analysis.symbolic.interpreter import MAX_TABLE
from ort_attention.analysis.symbolic.solver import lowest
from ort_attention.passes.attention.matching.patterns import Pattern, only, rebuilt
from ort_attention.passes.attention.matching.readings import Reading

MIN_BLOCK_SIZE = 4
MAX_ENTRIES = 2**32  # over all heads
_AT_A_TIME = 2**21


def _is_table(reading: Reading, atom: Atom) -> bool:
    return atom.kind == "element" and reading.shapes.facts[atom.args[0]].from_shapes


def _has_data(reading: Reading, expr: Expr) -> bool:
    return any(atom.kind == "element" and not _is_table(reading, atom) for atom in variables(expr))


class _Table:
    """A condition on the head, a row and a column."""

    def __init__(self, reading: Reading, expr: Expr, row: Atom, column: Atom, rows: range, columns: int) -> None:
        self.reading, self.expr, self.row, self.column = reading, expr, row, column
        self.rows, self.columns = rows, np.arange(columns, dtype=np.int32)
        self.head = as_atom(reading.head) if reading.mentions(expr, reading.head) else None
        self.heads = reading.block.heads if self.head else 1
        free = {atom for atom in variables(expr) if atom.kind != "element"} - {row, column, self.head}
        self.is_checkable = not free and self.heads * len(rows) * columns <= MAX_ENTRIES

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows, as [count, 1], and their entries, as [head, count, column]."""
        step = max(_AT_A_TIME // (self.heads * len(self.columns)), 1)
        for start in range(0, len(self.rows), step):
            rows = np.array(self.rows[start : start + step], np.int32)[:, None]
            given = {self.row: rows.astype(np.int64), self.column: self.columns.astype(np.int64)}
            given |= {self.head: np.arange(self.heads).reshape(-1, 1, 1)} if self.head else {}
            entries = evaluate(self.expr, given, lambda value: self.reading.shapes.constant(value, MAX_TABLE))
            yield rows, np.broadcast_to(np.asarray(entries, bool), (self.heads, len(rows), len(self.columns)))


def _as_band(table: _Table) -> Pattern | None:
    ends = []
    for rows, entries in table.pieces():
        first, count = entries.argmax(axis=-1), np.count_nonzero(entries, axis=-1)
        last = len(table.columns) - 1 - entries[..., ::-1].argmax(axis=-1)
        if (count != last - first + 1).any():
            return None
        ends.append(np.stack([rows[:, 0] - first, last - rows[:, 0]]))
    found, rows = np.concatenate(ends, axis=-1), np.array(table.rows)
    reaches: list[int | None] = []
    for gaps, room in zip(found, (rows, len(table.columns) - 1 - rows), strict=True):
        if gaps.min() < 0 or (gaps != np.minimum(gaps.max(), room)).any():
            return None
        reaches.append(None if (gaps == room).all() else int(gaps.max()))
    return Pattern(behind=reaches[0], ahead=reaches[1])


def _by_entries(table: _Table) -> tuple[np.ndarray, int] | None:
    """Blocks end wherever a row changes along itself, or differs from the one before it."""
    size, before = 0, None
    for rows, entries in table.pieces():
        if (entries & (table.columns > rows)).any():
            return None
        earlier = np.concatenate([entries[:, :1] if before is None else before, entries[:, :-1]], axis=1)
        along = ((entries[..., 1:] != entries[..., :-1]) & (table.columns[1:] <= rows)).any(axis=(0, 1))
        across = ((entries != earlier) & (table.columns < rows)).any(axis=(0, 2))
        size, before = math.gcd(size, *table.columns[1:][along].tolist(), *rows[across, 0].tolist()), entries[:, -1:]
        if 0 < size < MIN_BLOCK_SIZE:
            return None
    if not size or table.rows.start:
        return None
    table.rows = table.rows[::size]
    return np.concatenate([entries[..., ::size] for _, entries in table.pieces()], axis=1), size


def _divisors(expr: object) -> Iterator[int]:
    for atom in variables(expr):
        for inner in (inner for index in atom.args[1:] if atom.kind == "element" for inner in factors(index)):
            if inner.kind == "floor" and isinstance(inner.args[1], int):
                yield inner.args[1]


def _by_blocks(table: _Table) -> tuple[np.ndarray, int] | None:
    """A table with one entry a block, under a causal mask, is read as it is."""
    reading, algebra, lag = table.reading, table.reading.algebra, as_poly(table.row) - as_poly(table.column)
    if (size := math.gcd(*_divisors(table.expr))) < MIN_BLOCK_SIZE:
        return None
    causal = algebra.at_least(lag, 0)

    def if_causal(poly: Poly) -> Expr:
        holds = algebra.at_least(poly, 0)
        return 1 if holds == causal else 0 if holds == algebra.negation(causal) else holds

    layout = rebuilt(reading, table.expr, lambda test: if_causal(test.poly))
    count = -(-len(table.columns) // size)
    row, column = (algebra.atom("index", f"{name} block", count, low=0) for name in ("row", "column"))
    parts = {table.row: as_poly(row) * size + algebra.index("row within", size)}
    parts[table.column] = as_poly(column) * size + algebra.index("column within", size)
    coarse = _Table(reading, algebra.substitute(layout, parts), row, column, range(count), count)
    if not coarse.is_checkable or not algebra.equivalent(table.expr, algebra.all(causal, layout)):
        return None
    return np.concatenate([entries for _, entries in coarse.pieces()], axis=1) & np.tri(count, dtype=bool), size


def _as_blocks(found: tuple[np.ndarray, int] | None) -> Pattern | None:
    """Each query must see itself, so that only padding can leave one without a key."""
    if found is None or not found[0].diagonal(axis1=1, axis2=2).all():
        return None
    blocks, count = found[0], len(found[0])
    period = next(n for n in range(1, count + 1) if count % n == 0 and (blocks[n:] == blocks[: count - n]).all())
    return Pattern(ahead=0, blocks=blocks[:period], block_size=found[1])


def find_table_pattern(reading: Reading, visible: Expr, *, sparse: bool) -> Pattern | None:
    algebra, key, limit = reading.algebra, as_atom(reading.key), reading.algebra.upper_bound(reading.keys)
    past = reading.keys - reading.queries
    if (
        not limit
        or key is None
        or not algebra.proves(past)
        or not any(_is_table(reading, a) for a in variables(visible))
    ):
        return None
    key_mask = only(reading, visible, lambda poly: _has_data(reading, poly))
    rest = only(reading, visible, lambda poly: not _has_data(reading, poly))
    if any(reading.mentions(key_mask, each) for each in (reading.query, reading.head)):
        return None
    if not algebra.equivalent(visible, algebra.all(key_mask, rest)):
        return None
    row = algebra.atom("index", "position", reading.keys, low=0)
    rows = range(max(lowest(past) or 0, 0), limit)
    table = _Table(reading, reading.at(rest, reading.query, as_poly(row) - past), row, key, rows, limit)
    found = _as_blocks(_by_blocks(table)) if sparse else None
    if found is None and table.is_checkable:
        found = _as_band(table) or (_as_blocks(_by_entries(table)) if sparse else None)
    return found and replace(found, key_mask=key_mask)
