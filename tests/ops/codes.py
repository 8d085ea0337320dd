"""The codes of a quantised cache, as float64 numbers and as stored."""

import ml_dtypes
import numpy as np

INT8, INT4 = np.dtype(np.int8), np.dtype(np.uint8)
FP8, FP8_FNUZ = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e4m3fnuz)
RANGE = {INT8: (-128, 127), INT4: (-8, 7), FP8: (-448, 448), FP8_FNUZ: (-240, 240)}


def nearest(x, dtype):
    """The nearest code, ties to even, saturating. A type that is not quantised leaves x as it is."""
    if dtype not in RANGE:
        return x
    x = np.clip(x, *RANGE[dtype])
    return np.rint(x) if dtype in (INT8, INT4) else x.astype(dtype).astype(np.float64)


def decode(stored, channels):
    if stored.dtype != INT4:
        return stored.astype(np.float64)
    pairs = np.stack([stored & 15, stored >> 4], axis=-1)
    return pairs.reshape(*stored.shape[:-1], 2 * stored.shape[-1])[..., :channels] - 8.0


def encode(x, dtype):
    x = nearest(x, dtype)
    if dtype != INT4:
        return x.astype(dtype)
    nibbles = np.pad(x + 8, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)]).astype(np.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
