"""Turns logits into tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ort_attention.errors import InputError
from ort_attention.generation.generator import Generator

Sampler = Callable[[np.ndarray], int]


def greedy(logits: np.ndarray) -> int:
    return int(logits.argmax())


def sampler(temperature: float, top_p: float = 1.0, seed: int | None = None) -> Sampler:
    if temperature == 0:
        return greedy
    random = np.random.default_rng(seed)

    def sample(logits: np.ndarray) -> int:
        order = np.argsort(-logits)
        mass = np.exp((logits[order] - logits[order[0]]).astype(np.float64) / temperature).cumsum()
        kept = mass[: np.searchsorted(mass, top_p * mass[-1]) + 1]
        return int(order[np.searchsorted(kept, random.random() * kept[-1])])

    return sample


def generate(
    generator: Generator, prompt: Sequence[int], count: int, end_tokens: Collection[int] = (), choose: Sampler = greedy
) -> Iterator[int]:
    """Yields up to `count` tokens, and stops before an end token."""
    token = 0
    for index in range(count):
        logits = generator.step(token) if index else generator.prefill(prompt)
        if not np.isfinite(logits.max()):
            raise InputError(f"the logits are NaN or infinite after {len(prompt) + index} tokens; float16 may overflow")
        token = choose(logits)
        if token in end_tokens:
            return
        yield token
