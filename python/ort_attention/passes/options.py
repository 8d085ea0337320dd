"""What a caller may ask of the pipeline."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    attention_only: bool = False  # rewrite nothing but attention and rotary
    skip_padding: bool | None = None  # None: only where that is proved invisible
    shared_weights: frozenset[str] = frozenset()  # initializers that others may use or replace, so they stay
    static_cache: bool = False
