"""Times several contenders in turn, so that a change in the machine's load falls on all of them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Sample = TypeVar("Sample")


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


def take_turns(
    contenders: Mapping[str, Callable[[], Sample]],
    seconds: float,
    *,
    rounds: int = 5,
    pause: float = 0,
    patience: float = math.inf,
) -> dict[str, list[Sample]]:
    """Each contender returns one sample a call, and gets about `seconds` in all: at least one call in each round.

    `pause` seconds pass before each turn. No round begins once `patience` seconds have passed.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    end = time.perf_counter() + patience
    for _ in range(rounds):
        for name, sample in contenders.items():
            if pause:
                time.sleep(pause)
            deadline = time.perf_counter() + seconds / rounds
            samples[name].append(sample())
            while time.perf_counter() < deadline:
                samples[name].append(sample())
        if time.perf_counter() > end:
            break
    return samples
