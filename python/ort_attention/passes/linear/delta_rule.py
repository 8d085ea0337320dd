"""Recognises the gated delta rule in its chunked form, with the loop over chunks unrolled.

With G the running sum of the decays within a chunk, and T the inverse of I + strictly lower(β K Kᵀ exp(Gᵢ - Gⱼ)):

    N = T βV - T (βK exp G) S
    output = (Q exp G) S + lower(Q Kᵀ exp(Gᵢ - Gⱼ)) N
    next S = S exp(G_last) + (K exp(G_last - G))ᵀ N

That equals S ← exp(g) S + β k (v - exp(g) Sᵀ k)ᵀ and output = Sᵀ q for each token in turn (Yang, Kautz and Hatamizadeh,
"Gated Delta Networks", 2025). Tokens that are all zeros, as the padding is, leave S as it was.
"""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ort_attention.analysis.survey import Dim
from ort_attention.analysis.symbolic import Unknown
from ort_attention.graph.reading import made_by, op, operands
from ort_attention.passes.linear.sums import Index, Sums, Term, expect, plus, times


class Operands(NamedTuple):
    """Each is [batch, head, token], and the first three have channels too."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    decay: ir.Value
    beta: ir.Value


class DeltaRule(NamedTuple):
    operands: Operands
    state: ir.Value
    next_state: ir.Value | None
    tokens: int  # that the unrolled chunks hold


@dataclass
class _Chunk:
    """The terms that one chunk should have, for one entry and head."""

    sums: Sums
    of: Operands
    state: ir.Value
    head: Index
    start: int
    size: int

    def _token(self, value: ir.Value, token: Dim, *channel: Dim) -> Term:
        return "given", value, (*self.head, self.start + token, *channel)

    def _state(self, *index: Dim) -> Term:
        return "given", self.state, (*self.head, *index)

    def _gate(self, i: Dim) -> Term:
        return *self.sums.bound("running sum", self.size, lambda j: self._token(self.of.decay, j)), i

    def _between(self, i: Dim, j: Dim) -> Term:
        return "Sub", self._gate(i), self._gate(j)

    def _scores(self, rows: ir.Value, i: Dim, j: Dim, *others: Term) -> Term:
        channels, key = self.sums.survey.dims(rows)[3], self.of.key
        products = self.sums.bound(
            "sum", channels, lambda c: times(self._token(rows, i, c), self._token(key, j, c), *others)
        )
        return times(products, ("Exp", ("lower", i, j, self._between(i, j))))

    def _solved(self, i: Dim, value: ir.Value, channel: Dim, *, decayed: bool) -> Term:
        bound, size, beta = self.sums.bound, self.size, self.of.beta

        def row(r: Dim) -> Term:
            return bound("row", size, lambda s: self._scores(self.of.key, r, s, self._token(beta, r)))

        def product(j: Dim) -> Term:
            factors = [("Exp", self._gate(j))] * decayed
            return times(
                (*bound("inverse", size, row), i, j), self._token(value, j, channel), self._token(beta, j), *factors
            )

        return bound("sum", size, product)

    def _new(self, i: Dim, e: Dim) -> Term:
        channels = self.sums.survey.dims(self.of.key)[3]
        known = self.sums.bound(
            "sum", channels, lambda c: times(self._solved(i, self.of.key, c, decayed=True), self._state(c, e))
        )
        return "Sub", self._solved(i, self.of.value, e, decayed=False), known

    def output(self, i: Dim, e: Dim) -> Term:
        query, bound = self.of.query, self.sums.bound
        channels = self.sums.survey.dims(query)[3]
        return plus(
            bound(
                "sum", channels, lambda c: times(self._token(query, i, c), ("Exp", self._gate(i)), self._state(c, e))
            ),
            bound("sum", self.size, lambda j: times(self._scores(query, i, j), self._new(j, e))),
        )

    def next_state(self, c: Dim, e: Dim) -> Term:
        last = self.size - 1

        def product(j: Dim) -> Term:
            return times(self._token(self.of.key, j, c), ("Exp", self._between(last, j)), self._new(j, e))

        return plus(times(self._state(c, e), ("Exp", self._gate(last))), self.sums.bound("sum", self.size, product))


def chunked_output(node: ir.Node) -> ir.Value | None:
    """If a node cuts the padding from chunks that were written one by one, those chunks."""
    joined = made_by(node.inputs[0], "Reshape") if op(node) == "Slice" else None
    value = None if joined is None else operands(joined)[0]
    while copy := made_by(value, "Identity"):
        value = operands(copy)[0]
    return value if made_by(value, "ScatterElements") else None


def _first_chunk(sums: Sums, output: ir.Value, index: Index) -> _Chunk:
    """Tries each value that may be the state, and each role for the inputs."""
    total, dims = sums.source(output, index)[0].producer(), sums.survey.dims
    products = [node for each in (operands(total) if total else ()) if (node := made_by(each, "MatMul"))]
    size = dims(output)[3]
    for state in (operands(node)[1] for node in products if not made_by(node.inputs[1], "Sub")):
        sums.given.add(state)
        sums.inputs.clear()
        actual = sums(output, index)
        expect(isinstance(size, int) and len(sums.inputs) == len(Operands._fields))
        for roles in itertools.permutations(sums.inputs):
            chunk = _Chunk(sums, Operands(*roles), state, index[:2], 0, size)  # type: ignore[arg-type]
            if [len(dims(each)) for each in roles] == [4, 4, 4, 3, 3] and chunk.output(*index[3:]) == actual:
                return chunk
    raise Unknown("it is not the gated delta rule")


def _next_state(chunk: _Chunk) -> ir.Value | None:
    sums = chunk.sums
    decayed = (node.outputs[0] for node in chunk.state.consumers() if op(node) == "Mul")
    for value in (node.outputs[0] for each in decayed for node in each.consumers() if op(node) == "Add"):
        index = (*chunk.head, *sums.anywhere(chunk.state)[2:])
        with contextlib.suppress(Unknown):
            is_alike = sums.survey.dims(value) == sums.survey.dims(chunk.state)
            if is_alike and sums(value, index) == chunk.next_state(*index[2:]):
                return value
    return None


def read_delta_rule(sums: Sums, cut: ir.Node, chunks: ir.Value) -> DeltaRule:
    """Raises Unknown unless `cut` gives the rule's output, for as many tokens as the chunks hold."""
    survey, outputs, value = sums.survey, [], chunks
    count = _writes(chunks)
    for place in reversed(range(count)):
        value, new = sums.written(value, 2, place)
        outputs.append(new)
    expect(len(index := sums.anywhere(outputs[-1])) == 5)
    chunk = _first_chunk(sums, outputs.pop(), index)
    first, state = chunk.state, _next_state(chunk)
    for output in reversed(outputs):
        expect(state)
        assert state is not None
        sums.given.add(state)
        chunk.state, chunk.start = state, chunk.start + chunk.size
        expect(sums(output, index) == chunk.output(*index[3:]))
        state = _next_state(chunk)

    batch, heads, tokens, size = survey.dims(chunk.of.value)
    channels = survey.dims(chunk.of.key)[3]
    wanted = [(channels,), (channels,), (size,), (), ()]
    expect([survey.dims(each) for each in chunk.of] == [(batch, heads, tokens, *last) for last in wanted])
    expect(
        survey.dims(first) == (batch, heads, channels, size)
        and all(isinstance(d, int) for d in (heads, channels, size))
    )
    _, all_heads, rows, width = survey.dims(operands(cut)[0])
    expect((all_heads, width) == (heads, size) and rows in (count * chunk.size, survey.dims(chunks)[2] * chunk.size))
    expect([survey.vector(each) for each in operands(cut)[1:]] in ([[0], [tokens], [2]], [[0], [tokens], [2], [1]]))
    return DeltaRule(chunk.of, first, state, count * chunk.size)


def _writes(value: ir.Value) -> int:
    node = made_by(value, "ScatterElements")
    return 0 if node is None else 1 + _writes(operands(node)[0])
