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
    return (tokens[0] for tokens in generate_batch(generator, [prompt], count, end_tokens, choose))


def generate_batch(
    generator: Generator,
    prompts: Sequence[Sequence[int]],
    count: int,
    end_tokens: Collection[int] = (),
    choose: Sampler = greedy,
) -> Iterator[dict[int, int]]:
    """Yields, up to `count` times, the next token of each prompt that has not ended, by its index."""
    tokens, going = [0] * len(prompts), list(range(len(prompts)))
    for index in range(count):
        logits = generator.step(tokens) if index else generator.prefill(prompts)
        for row in going:
            if not np.isfinite(logits[row].max()):
                length = len(prompts[row]) + index
                raise InputError(f"the logits are NaN or infinite after {length} tokens; float16 may overflow")
            tokens[row] = choose(logits[row])
        if not (going := [row for row in going if tokens[row] not in end_tokens]):
            return
        yield {row: tokens[row] for row in going}
