"""Measures how far two sets of outputs are apart, on real tokens only."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Difference:
    error: float
    output: str
    detail: str | None = None  # set where no number describes it


def has_answer(expected: np.ndarray) -> bool:
    return expected.dtype.kind in "OUS" or not expected.size or not np.isnan(expected).all()


def differences(expected: Arrays, actual: Arrays, real: list[np.ndarray]) -> list[Difference]:
    """Of the outputs that have something to compare. `real` holds [batch, tokens] masks of the positions that count."""
    return list(filter(None, (_difference(name, values, actual.get(name), real) for name, values in expected.items())))


def largest_difference(expected: Arrays, actual: Arrays, real: list[np.ndarray]) -> Difference | None:
    return max(differences(expected, actual, real), key=lambda difference: difference.error, default=None)


def _difference(
    name: str, expected: np.ndarray, actual: np.ndarray | None, real: list[np.ndarray]
) -> Difference | None:
    if actual is None:
        return Difference(np.inf, name, f"the second model has no output '{name}'")
    if actual.shape != expected.shape and (actual.size or expected.size):
        return Difference(np.inf, name, f"'{name}' has shape {list(actual.shape)}, not {list(expected.shape)}")
    if not expected.size:
        return None
    if expected.dtype.kind in "OUS":
        return Difference(0.0, name) if np.array_equal(expected, actual) else Difference(np.inf, name, "texts differ")
    counted = _real_elements(expected.shape, real)
    exact = expected.dtype.kind in "biu"
    wide = np.float64 if exact else np.float32
    expected, actual = expected[counted].astype(wide, copy=False), actual[counted].astype(wide, copy=False)
    # NaN is no answer to preserve. Masking constants must match, and must not set the scale for the rest.
    ordinary = np.abs(expected) < (np.inf if exact else 1e30)
    if not ordinary.all():
        huge = ~ordinary & ~np.isnan(expected)
        if not np.allclose(expected[huge], actual[huge], rtol=1e-2):
            return Difference(np.inf, name, f"'{name}' is infinite in other places")
        expected, actual = expected[ordinary], actual[ordinary]
    if not expected.size:
        return None
    if not np.isfinite(actual).all():
        return Difference(np.inf, name, f"'{name}' is NaN or infinite where it should not be")
    if exact and not np.array_equal(expected, actual):
        return Difference(np.inf, name, f"'{name}' differs in {np.count_nonzero(expected != actual)} places")
    return Difference(float(np.abs(expected - actual).max()) / max(float(np.abs(expected).max()), 1e-30), name)


def _real_elements(shape: tuple[int, ...], real: list[np.ndarray]) -> np.ndarray | tuple[()]:
    """Finds the batch and token axes by their sizes. Exporters disagree about the values at padded positions."""
    for mask in real:
        batch, tokens = mask.shape
        layout = [1] * len(shape)
        batch_axis = next((axis for axis in range(len(shape) - 1) if shape[axis] == batch), None)
        # From the back, since a count of heads may happen to equal the count of tokens.
        token_axes = [axis for axis in (*range(len(shape) - 2, -1, -1), len(shape) - 1) if axis >= 0]
        token_axis = next((axis for axis in token_axes if shape[axis] == tokens and axis != batch_axis), None)
        if len(shape) == 5 and shape[:2] == (2, batch):  # keys and values stacked
            batch_axis = 1
        if batch_axis is not None and token_axis is not None:
            layout[batch_axis], layout[token_axis] = batch, tokens
            return np.broadcast_to((mask if batch_axis < token_axis else mask.T).reshape(layout), shape)
        if mask.size in shape[:-1]:
            layout[shape.index(mask.size)] = mask.size
            return np.broadcast_to(mask.reshape(layout), shape)
    return ()
