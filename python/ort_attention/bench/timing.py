"""Times several contenders in turn, so that a change in the machine's load falls on all of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_ROUNDS = 5


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # the median
    spread: float  # the interquartile range, as a share of the median
    runs: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Timing:
        low, median, high = np.percentile(seconds, [25, 50, 75])
        return cls(float(median) * 1e3, float((high - low) / median), len(seconds))


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def take_turns(contenders: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, Timing]:
    """Each contender returns one sample, and gets about `seconds` in all: at least one run in each round."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, sample in contenders.items():
            deadline = time.perf_counter() + seconds / _ROUNDS
            samples[name].append(sample())
            while time.perf_counter() < deadline:
                samples[name].append(sample())
    return {name: Timing.of(values) for name, values in samples.items()}
