"""Times several contenders in turn, so that a change in the machine's load falls on all of them."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Sample = TypeVar("Sample")
_LONGEST_TURN = 0.1  # seconds; a shared host's speed changes within a few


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

    There are at least `rounds`, and more if `seconds` leave time.
    `pause` seconds pass before each turn. No round begins once `patience` seconds have passed.
    """
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    end, turn, spent = time.perf_counter() + patience, min(seconds / rounds, _LONGEST_TURN), 0.0
    for done in itertools.count(1):
        for name, sample in contenders.items():
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            samples[name].append(sample())
            while time.perf_counter() < start + turn:
                samples[name].append(sample())
            spent += time.perf_counter() - start
        if time.perf_counter() > end or (done >= rounds and spent >= seconds * len(contenders)):
            break
    return samples
