"""Masks composed at random are fused, and compared with the original near every constant in them and far beyond.

ORT_ATTENTION_RANDOM_MASKS=FIRST:LAST runs other seeds, such as 0:100000 for a long search.
"""

import os
import random

import numpy as np
import pytest

from tests.rewrite.compare import decoder_feeds, open_session, rewritten, run
from tests.rewrite.graphs import BOOL, FLOAT, INT64, LOWEST, Decoder

SEEDS = range(*map(int, os.environ.get("ORT_ATTENTION_RANDOM_MASKS", "0:24").split(":")))
TABLE = 300
INT32, FLOAT16 = 6, 10


class RandomMask(Decoder):
    heads, kv_heads, head_size, hidden = 2, 1, 4, 8

    def __init__(self, seed):
        super().__init__()
        self.dice, self.constants, self.has_table = random.Random(seed), [], False
        self.has_cache = self.dice.random() < 0.7

    def pick(self, *choices):
        return self.dice.choice(choices)()

    def number(self):
        self.constants.append(self.dice.choice([1, 2, 3, 5, 8, 16, 100, 257, 2049, 30_000, 70_000]))
        return self.constants[-1]

    def types(self, positions):
        """An integer input, looked up for each of the positions."""
        if not any(each.name == "types" for each in self.inputs):
            self.input("types", INT64, ["batch", "total"])
        picked = self.Gather("types", self.Reshape(positions, [-1]), axis=1)
        return self.Unsqueeze(picked, [1, 3 if positions == self.rows else 2])

    def size(self, *where):
        return (
            super().size(*where) if where else self.dice.choice([self.total, self.past_length, self.size(self.ids, 0)])
        )

    def shaping(self):
        """A function that can be applied to queries and keys alike."""
        n = self.number()
        return self.dice.choice(
            [
                lambda x: x,
                lambda x: x,
                lambda x: self.Div(x, n),
                lambda x: self.Div(self.Sub(x, 7), n),
                lambda x: self.Mod(x, n),
                lambda x: self.Mod(self.Sub(x, 7), n, fmod=1),
                lambda x: self.Min(x, n),
                lambda x: self.Max(self.Mul(x, 2), n),
                lambda x: self.Cast(self.Cast(x, to=INT32), to=INT64),
                lambda x: self.Cast(self.Cast(self.Min(x, 60_000), to=FLOAT16), to=INT64),
                self.types,
                lambda x: self.Where(self.Greater(self.types(x), 0), self.types(x), -1),
            ]
        )

    def table(self):
        self.has_table = True
        lag = np.subtract.outer(np.arange(TABLE), np.arange(TABLE))
        blocks = np.kron(self.random.random((TABLE // 4,) * 2) < 0.6, np.ones((4, 4), bool))
        table = self.dice.choice([lag >= 0, (lag >= 0) & (lag < 9), abs(lag) < 6, (lag >= 0) & (blocks | (lag < 4))])
        if self.dice.random() < 0.3:
            table[self.dice.randrange(TABLE - 6, TABLE), self.dice.randrange(TABLE)] ^= True
        return self.Gather(self.Gather(table, self.Squeeze(self.rows, [1])), self.columns, axis=1)

    def comparison(self):
        compare = getattr(self, self.dice.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]))
        f, g = self.shaping(), self.shaping()
        return self.pick(
            lambda: compare(f(self.columns), f(self.rows)),
            lambda: self.Equal(f(self.columns), f(self.rows)),
            lambda: compare(f(self.columns), g(self.rows)),
            lambda: self.Less(self.Sub(f(self.rows), f(self.columns)), self.number()),
            lambda: self.Less(self.Abs(self.lag()), self.number()),
            lambda: compare(self.lag(), self.dice.choice([-1, 0, 1]) * self.number()),
            lambda: compare(f(self.dice.choice([self.rows, self.columns])), self.number()),
            lambda: compare(self.size(), self.number()),
            lambda: compare(self.Add(self.columns, self.number()), self.size()),
            self.causal,
            self.causal,
            self.table,
        )

    def condition(self, depth):
        if depth == 0:
            return self.comparison()
        a, b = (self.condition(self.dice.randrange(depth)) for _ in range(2))
        return self.pick(*[lambda: self.And(a, b)] * 3, *[lambda: self.Or(a, b)] * 2, lambda: self.And(a, self.Not(b)))

    def masked(self, scores):
        shown = self.condition(self.dice.randrange(3))
        shown = self.pick(
            lambda: shown, lambda: self.Or(shown, self.Equal(self.lag(), 0)), lambda: self.And(shown, self.causal())
        )
        wide = self.Expand(shown, self.Shape(self.lag()))
        visible = self.Cast(self.And(wide, self.padding()), to=FLOAT)
        self.output(self.ReduceMax(visible, [1, 2, 3], keepdims=0), "has_a_key", ["batch"])
        weight = self.Cast(self.Unsqueeze(self.mask, [1, 2]), to=FLOAT)
        return self.pick(
            lambda: self.Add(scores, self.Where(self.And(wide, self.padding()), 0.0, LOWEST)),
            lambda: self.Where(self.And(shown, self.Cast(weight, to=BOOL)), scores, -1e9),
            lambda: self.Add(self.Add(scores, self.Where(wide, 0.0, -1e9)), self.Mul(self.Sub(1.0, weight), -1e9)),
            lambda: self.Add(scores, self.Mul(self.Cast(self.Not(wide), to=FLOAT), LOWEST)),
        )

    def calls(self):
        """Past and new tokens."""
        edges = [edge for each in self.constants for edge in (each, 2 * each + 7)] + [140_001, TABLE - 3]
        calls = [(0, 1), (0, 21), (13, 1), (9, 8), *((max(edge - 3, 0), 6) for edge in edges), (TABLE - 6, 6)]
        calls = [(past, new) if self.has_cache else (0, past + new) for past, new in calls]
        return sorted({call for call in calls if call[1] <= 600 and (sum(call) <= TABLE or not self.has_table)})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_mask_keeps_its_answers(seed):
    source = RandomMask(seed)
    model = source.model()
    fused, report = rewritten(model, attention_only=True)
    assert report.layers[0].fused, report.layers[0].reason
    before, after = open_session(model), open_session(fused)
    for past, new in source.calls():
        feeds, real = decoder_feeds(model, past, new)
        if any(value.name == "types" for value in model.graph.inputs):
            changes = np.random.default_rng(past).random(real.shape) < 4 / real.shape[1]
            feeds["types"] = changes.cumsum(axis=1) % 4 - 1
        for name in [name for name in feeds if name.endswith("value")]:
            feeds[name][:, :, : past // 8] += 8  # or a long text would average a wrong key away
        expected, actual = run(before, feeds), run(after, feeds)
        rows = real[:, past:] & (expected["has_a_key"][:, None] > 0)  # an entry with no key at all gives zeros
        wanted, got = expected["logits"][rows], actual["logits"][rows]
        np.testing.assert_allclose(
            got, wanted, atol=2e-4 * max(np.abs(wanted).max(initial=0), 1), err_msg=f"{past}+{new}"
        )
