"""Runs a decoder on sample prompts, to find the scales of an 8-bit cache and what that cache changes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.files.text import read_text
from ort_attention.generation.generator import Generator
from ort_attention.generation.text import Text
from ort_attention.passes.cache.quantise import Peaks
from ort_attention.verification import Check, Progress
from ort_attention.verification.compare import Difference

Prompts = Sequence[Sequence[int]]
# A file with a prompt on each line, or the prompts themselves, as texts or as token ids.
Calibration = str | os.PathLike[str] | Sequence[str] | Prompts

_MOST_TOKENS = 512  # longer prompts are cut into pieces
_MOST_CHANGE = 0.25


@dataclass(frozen=True)
class LogitChange:
    """What a change of model does to the logits of some prompts."""

    tokens: int
    largest: float
    mean: float
    same_choice: float  # the share of positions whose likeliest token stays
    perplexity_before: float
    perplexity_after: float
    relative: float  # the root mean square of the change, over that of the logits about each token's mean

    def check(self) -> Check:
        return Check.of("cache", "calibration prompts", Difference(self.relative, "logits"), _MOST_CHANGE)


def read_prompts(calibration: Calibration, tokenizer: Callable[[], Path]) -> Prompts:
    """`tokenizer` gives the folder with tokenizer.json, and is not asked for token ids."""
    subject, lines = "the calibration", calibration
    if isinstance(lines, str | os.PathLike):
        subject, lines = f"'{lines}'", [line for line in read_text(Path(lines)).splitlines() if line.strip()]
    text = functools.cache(lambda: Text(tokenizer()))
    whole = [text().encode(line) if isinstance(line, str) else list(line) for line in lines]
    pieces = [line[at : at + _MOST_TOKENS] for line in whole for at in range(0, len(line), _MOST_TOKENS)]
    if not (prompts := [piece for piece in pieces if len(piece) > 1]):
        raise InputError(f"{subject} has no line of two or more tokens to calibrate on")
    return prompts


def channel_peaks(model: ir.Model, prompts: Prompts, progress: Progress = lambda _: None) -> Peaks:
    generator = Generator(model, capacity=max(map(len, prompts)))
    peaks: dict[str, np.ndarray] = {}
    for index, prompt in enumerate(prompts):
        progress(f"calibrating on prompt {index + 1} of {len(prompts)}")
        generator.prefill(prompt)
        for name, rows in generator.cache_arrays().items():
            peaks[name] = np.maximum(peaks.get(name, 0), np.abs(rows.astype(np.float32)).max(axis=2, keepdims=True))
    if not all(np.isfinite(peak).all() for peak in peaks.values()):
        raise InputError("the model's cache holds NaN or infinity on the calibration prompts")
    return peaks


def measure_change(before: ir.Model, after: ir.Model, prompts: Prompts) -> LogitChange:
    generators = [Generator(model, capacity=max(map(len, prompts)), every_token=True) for model in (before, after)]
    largest, gaps, same, losses, spreads = 0.0, [], [], [], []
    for prompt in prompts:
        old, new = (generator.prefill(prompt) for generator in generators)
        gap = np.abs(old - new)
        largest = max(largest, float(gap.max()))
        spreads += [(np.var(old - new, axis=1).sum(), np.var(old, axis=1).sum())]
        gaps += list(gap.mean(axis=1))
        same += list(old.argmax(axis=1) == new.argmax(axis=1))
        losses += list(zip(_losses(old, prompt), _losses(new, prompt), strict=True))
    perplexities = np.exp(np.mean(losses, axis=0)).tolist()
    moved, spread = np.sqrt(np.sum(spreads, axis=0)).tolist()
    relative = moved / max(spread, 1e-30)
    return LogitChange(
        len(same), largest, float(np.mean(gaps)), float(np.mean(same)), perplexities[0], perplexities[1], relative
    )


def _losses(logits: np.ndarray, prompt: Sequence[int]) -> np.ndarray:
    shifted = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(shifted)), prompt[1:]]
