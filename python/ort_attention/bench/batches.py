"""The inputs that a model is timed on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ort_attention.analysis.signature import Role, Signature
from ort_attention.errors import InputError
from ort_attention.verification.feeds import FeedMaker, Feeds, Step, given_feeds


@dataclass(frozen=True)
class Batch:
    """Entries of these `lengths`, padded to `width` tokens."""

    lengths: tuple[int, ...]
    width: int
    left: bool = False  # where the padding is
    texts: tuple[tuple[int, ...], ...] = ()  # each entry's tokens; random ones if there are none

    @classmethod
    def spread(cls, size: int, shortest: int, longest: int, width: int | None = None, left: bool = False) -> Batch:
        """With lengths that are evenly spread."""
        return cls(tuple(np.linspace(longest, shortest, size).round().astype(int).tolist()), width or longest, left)

    @classmethod
    def of_texts(cls, texts: Sequence[Sequence[int]], width: int | None = None) -> Batch:
        return cls(tuple(map(len, texts)), width or max(map(len, texts)), texts=tuple(map(tuple, texts)))

    @property
    def is_padded(self) -> bool:
        return min(self.lengths) < self.width

    def feeds(self, signature: Signature) -> Feeds:
        step = Step(self.width, batch=len(self.lengths))
        feeds = FeedMaker(signature.inputs, signature.fixed_sizes()).make(step)
        if not self.is_padded and not self.texts:
            return feeds
        real = np.arange(self.width) < np.array(self.lengths)[:, None]
        real = real[:, ::-1] if self.left else real
        arrays, mask, tokens = dict(feeds.arrays), signature.find(Role.MASK), signature.find(Role.TOKENS)
        if self.is_padded:
            if mask is None or arrays[mask.name].shape != real.shape:
                raise InputError("entries of different lengths need a model that takes a [batch, tokens] mask")
            full = arrays[mask.name]
            arrays[mask.name] = np.where(real, full, full == 0).astype(full.dtype)
        if self.texts:
            if tokens is None or arrays[tokens.name].shape != real.shape:
                raise InputError("texts need a model that takes token ids")
            arrays[tokens.name] = np.zeros_like(arrays[tokens.name])
            arrays[tokens.name][real] = np.concatenate(self.texts)
        return given_feeds(signature, arrays)


def real_share(batches: Sequence[Batch]) -> float:
    return sum(sum(batch.lengths) for batch in batches) / sum(len(batch.lengths) * batch.width for batch in batches)
