"""The one table of tolerances, and the comparison that uses it. Never widen one to make a test pass."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from tests.ops import codes, reference


class Precision(NamedTuple):
    """An element may be off by its factor times `Expected.magnitude`, plus `floor`."""

    name: str
    dtype: np.dtype
    products: float  # attention's output and scores
    elementwise: float  # norm and rotation; what is only copied must be exact
    floor: float  # where the type, or a weight held in it, underflows


# With u the unit roundoff, rounding Q, K and the weights once each leaves an error whose deviation is about 0.6 u times
# the magnitude. The worst of millions of elements lies 6 deviations out, and the result is rounded too: 6 u in all.
# Norm and rotation may round once each: 2 u.
FP16 = Precision("fp16", np.dtype(np.float16), 6 * 2**-11, 2 * 2**-11, 2**-20)
BF16 = Precision("bf16", np.dtype(ml_dtypes.bfloat16), 6 * 2**-8, 2 * 2**-8, 1e-30)
# Here the sums dominate: n additions leave about sqrt(n) u, over hundreds of channels and thousands of keys, and exp,
# tanh, rsqrt, sin and cos each cost a few units.
FP32 = Precision("fp32", np.dtype(np.float32), 256 * 2**-24, 32 * 2**-24, 1e-30)
# Tensor cores may truncate to TF32 instead of rounding, which doubles u, and V loses its low bits too.
TF32 = FP32._replace(name="tf32", products=8 * 2**-10)

PRECISIONS = (FP32, TF32, FP16, BF16)


def _bounds(expected, precision, dtype):
    if dtype == FP32.dtype != precision.dtype:  # a float32 output of a 16-bit node
        precision = FP32
    factor = precision.products if expected.uses_products else precision.elementwise
    slack = np.nan_to_num(expected.magnitude, posinf=np.inf) * factor + precision.floor * (expected.magnitude > 0)
    if dtype in codes.RANGE:
        slack = slack + np.abs(expected.value) * 2**-22  # x / scale may be computed as x * (1 / scale)
    return codes.nearest(expected.value - slack, dtype), codes.nearest(expected.value + slack, dtype)


def mismatch(name, stored, expected, precision):
    """One line about the worst element, or None if every element is within its bounds."""
    actual = codes.decode(stored, expected.value.shape[-1])
    if actual.shape != expected.value.shape:
        return f"{name}: shape {actual.shape}, expected {expected.value.shape}"
    agrees = (actual == expected.value) | (np.isnan(actual) & np.isnan(expected.value)) | np.isinf(expected.magnitude)
    doubtful = np.nonzero(~agrees)
    got, wanted = actual[doubtful], expected.value[doubtful]
    low, high = _bounds(
        expected._replace(value=wanted, magnitude=expected.magnitude[doubtful]), precision, stored.dtype
    )
    wrong = ~((low <= got) & (got <= high))
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        excess = np.where(wrong, np.nan_to_num(np.abs(got - wanted) / (high - low) * 2, nan=np.inf), 0)
    worst = excess.argmax()
    spans = ", ".join(f"{axis[wrong].min()}..{axis[wrong].max()}" for axis in doubtful)
    return (
        f"{name}{list(actual.shape)}: {wrong.sum()} wrong ({np.isnan(got[wrong]).sum()} NaN) within [{spans}]; "
        f"at {[int(axis[worst]) for axis in doubtful]} got {got[worst]:.6g}, expected {wanted[worst]:.6g}, "
        f"{excess[worst]:.3g}x the tolerance"
    )


def assert_matches(call, results, expected, precision, label=""):
    problems = {name: mismatch(name, results[name], wanted, precision) for name, wanted in expected.items()}
    if problems["output"] and "k_scale" in call.inputs and len(expected) > 2:
        # A near-tie may be stored as either code, so attention is judged on the cache that the backend wrote.
        for name, wanted in reference.evaluate(call, stored=results).items():
            problems[name] = mismatch(name, results[name], wanted, precision)
    if any(problems.values()):
        pytest.fail(f"{label} {' | '.join(filter(None, problems.values()))}".strip(), pytrace=False)
