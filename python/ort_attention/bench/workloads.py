"""A shape's random inputs, and its answer in float64 for a sample of the tokens."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ort_attention.bench.shapes import DATA_TYPES, Shape
from ort_attention.errors import MismatchError

Array = NDArray[Any]

# The codes of a quantised cache span four deviations of the data.
CACHE_SCALES = {"int8": 4 / 127, "fp8": 4 / 448, "int4": 4 / 7}
_CHECKED_TOKENS = 12
# Of a token's largest output: far above the type's rounding, and far below what a wrong key or mask does.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


class Workload:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.dtype = shape, DATA_TYPES[shape.dtype]
        self._random = np.random.default_rng(0)
        self._checked = np.unique(np.linspace(0, shape.new - 1, _CHECKED_TOKENS).astype(np.int64))
        self.query = self._draw(shape.batch, shape.new, shape.heads, shape.head_size).astype(self.dtype)
        if shape.rotary:
            angles = np.outer(np.arange(shape.total), 1e4 ** -np.linspace(0, 1, shape.head_size // 2))
            self.cos, self.sin = np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)
            self._expected = self._rotate()
        else:
            # [batch, kv head, token, channel], the new tokens included. In a quantised cache these are the codes.
            self.keys, self.values = self._draw_cache(), self._draw_cache()
            self._expected = self._attend()

    def _draw(self, *dims: int) -> Array:
        """Uniform, which is much quicker to draw than normal, with a deviation of 1."""
        values = self._random.random(dims, np.float32)
        values -= 0.5
        values *= 12**0.5
        return values

    def _draw_cache(self) -> Array:
        shape = self.shape
        values = self._draw(shape.batch, shape.kv_heads, shape.total, shape.head_size)
        if not shape.cache:
            return values.astype(self.dtype, copy=False)
        values /= CACHE_SCALES[shape.cache]
        return values.astype(ml_dtypes.float8_e4m3fn) if shape.cache == "fp8" else values.round().astype(np.int8)

    def _real(self, stored: Array) -> Array:
        return stored.astype(np.float64) * CACHE_SCALES.get(self.shape.cache, 1)

    def new_tokens(self, cache: Array) -> Array:
        """The new rows of `keys` or `values`, as a node takes them."""
        rows = cache[:, :, -self.shape.new_keys :].transpose(0, 2, 1, 3)
        return (self._real(rows) if self.shape.cache else rows).astype(self.dtype).reshape(*rows.shape[:2], -1)

    def past(self, cache: Array) -> Array:
        """`keys` or `values` as stored before the call. The new rows are blank, so a node must append to be right."""
        past = cache.copy()
        past[:, :, -self.shape.new :] = 0
        if self.shape.cache != "int4":
            return past
        nibbles = (past + 8).view(np.uint8)
        return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

    def bias(self, heads: slice, queries: Array) -> Array | float:
        """What is added to these scores."""
        return 0.0

    def noncausal_node(self) -> tuple[str, dict[str, Array], dict[str, Any]]:
        """Our operator for a call with no cache, its inputs beyond Q, K and V, and its attributes beyond the heads."""
        lengths = {"seqlens_k": [self.shape.total - 1] * self.shape.batch, "total_sequence_length": self.shape.total}
        return "GroupQueryAttention", {name: np.array(x, np.int32) for name, x in lengths.items()}, {"causal": 0}

    def _rotate(self) -> Array:
        x, y = np.split(self.query[:, self._checked].astype(np.float64), 2, axis=-1)
        positions = self.shape.total - self.shape.new + self._checked
        cos, sin = (table[positions, None].astype(np.float64) for table in (self.cos, self.sin))
        return np.concatenate([x * cos - y * sin, y * cos + x * sin], axis=-1)

    def _attend(self) -> Array:
        shape, group = self.shape, self.shape.heads // self.shape.kv_heads
        visible = np.broadcast_to(shape.visible(self._checked), (shape.heads, len(self._checked), shape.total))
        query = self.query[:, self._checked].astype(np.float64).transpose(0, 2, 1, 3)
        output = np.empty_like(query)
        for entry, kv_head in np.ndindex(shape.batch, shape.kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            # einsum and not BLAS, whose threads would go on spinning while we measure.
            scores = np.einsum("hqd,kd->hqk", query[entry, heads], self._real(self.keys[entry, kv_head]))
            weights = np.where(
                visible[heads], np.exp(scores / shape.head_size**0.5 + self.bias(heads, self._checked)), 0
            )
            weights /= weights.sum(axis=-1, keepdims=True)
            output[entry, heads] = np.einsum("hqk,kd->hqd", weights, self._real(self.values[entry, kv_head]))
        return output.transpose(0, 2, 1, 3)

    def check(self, output: Array, who: str) -> None:
        actual = output.reshape(self.query.shape)[:, self._checked].astype(np.float64)
        largest = np.abs(self._expected).max(axis=(2, 3), keepdims=True)
        error = (np.abs(actual - self._expected) / np.maximum(largest, 1e-3)).max()
        if not error <= _TOLERANCES[self.shape.dtype]:
            raise MismatchError(f"{who} gives a wrong answer for {self.shape}: off by {error:.2g} of the largest value")
