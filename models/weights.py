"""Seeded random weights that take no memory until they are written."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

_POOL_SIZE = 1_000_003  # a prime, so that no two rows of a matrix start at the same place


class RandomWeights:
    """Cuts every tensor from one pool of normal numbers: drawing billions of them would take minutes."""

    def __init__(self, dtype: ir.DataType, seed: int) -> None:
        self._dtype = dtype
        self._random = np.random.default_rng(seed)
        self._pool = self._random.standard_normal(_POOL_SIZE, dtype=np.float32)

    def tensor(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> ir.TensorProtocol:
        start, size = int(self._random.integers(_POOL_SIZE)), math.prod(shape)

        def make() -> ir.Tensor:
            period = self._pool.take(np.arange(start, start + min(size, _POOL_SIZE)), mode="wrap")
            return ir.Tensor(np.resize((period * deviation + mean).astype(self._dtype.numpy()), shape), self._dtype)

        return ir.LazyTensor(make, self._dtype, ir.Shape(shape), name=name)
