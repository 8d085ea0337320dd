"""The timing loop, on a clock that only the contenders move."""

import itertools
from types import SimpleNamespace

import pytest

from ort_attention.bench import timing


@pytest.mark.parametrize(
    ("call", "seconds", "patience", "rounds"),
    [(1 / 16, 0, 99, 5), (1 / 16, 0.5, 99, 5), (1 / 16, 4, 99, 32), (2, 4, 99, 5), (2, 20, 99, 10), (2, 4, 7, 2)],
)
def test_more_seconds_give_more_turns_and_not_longer_ones(monkeypatch, call, seconds, patience, rounds):
    order = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: call * len(order)))
    timing.take_turns({name: lambda name=name: order.append(name) for name in "ab"}, seconds, patience=patience)
    assert [name for name, _ in itertools.groupby(order)] == ["a", "b"] * rounds
