"""Calls that are not causal and have a mask or a bias of their own, and the rows that compare them with dense ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from benchmarks.rows import Goal, Row
from ort_attention.bench.shapes import Shape


@dataclass(frozen=True)
class Masked(Shape):
    """One entry, in which a query sees about `width` keys. A ragged one is the texts of a batch, end to end."""

    kind: Literal["window", "ranges", "segments", "ragged", "relative bias"] = "window"
    width: int = 0

    def bounds(self) -> NDArray[np.int64]:
        """Where the texts start and end. Their lengths lie between a quarter of `width` and seven quarters."""
        lengths = np.random.default_rng(0).integers(self.width // 4, 7 * self.width // 4, self.total)
        return np.unique(np.minimum(np.cumsum([0, *lengths]), self.total))

    def key_ranges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        query = np.arange(self.total)
        if self.kind == "relative bias":
            return 0 * query, 0 * query + self.total
        if self.kind == "window":
            return np.maximum(query - self.width // 2, 0), np.minimum(query + self.width // 2 + 1, self.total)
        bounds = self.bounds()
        text = np.searchsorted(bounds, query, side="right")
        return bounds[text - 1], bounds[text]

    def visible(self, queries: NDArray[np.int64]) -> NDArray[np.bool_]:
        starts, ends = (bound[queries, None] for bound in self.key_ranges())
        return ((starts <= np.arange(self.total)) & (np.arange(self.total) < ends))[None]

    def flops(self) -> float:
        starts, ends = self.key_ranges()
        return 4.0 * self.heads * self.head_size * float((ends - starts).sum())

    def mask_inputs(self) -> tuple[dict[str, NDArray[np.int32]], dict[str, Any]]:
        """The node's integer inputs and its attributes, beyond those of a dense call."""
        starts, ends = (bound[None].astype(np.int32) for bound in self.key_ranges())
        if self.kind == "window":
            return {}, {"left_window_size": self.width // 2, "right_window_size": self.width // 2}
        if self.kind == "ragged":
            longest = np.array((ends - starts).max(), np.int32)
            return {"cumulative_sequence_length": self.bounds().astype(np.int32), "total_sequence_length": longest}, {}
        by_kind = {"ranges": {"key_starts": starts, "key_ends": ends}}
        by_kind["segments"] = {"query_segments": starts, "key_segments": starts}
        return by_kind.get(self.kind, {}), {}


def mask_rows(tokens: int, biased_tokens: int) -> list[Row]:
    """Each is compared with dense attention on texts of equal length, for as many visible scores."""
    base = Masked(tokens, tokens, heads=12, kv_heads=12, head_size=64, causal=False)
    kinds = "window", "ranges", "segments", "ragged"
    shapes = [replace(base, kind=kind, width=width) for kind in kinds for width in (128, 512)]  # type: ignore[arg-type]
    shapes.append(replace(base, new=biased_tokens, total=biased_tokens, kind="relative bias", width=biased_tokens))
    rows = []
    for shape in shapes:
        plain = Shape.parse(f"noncausal b{shape.total // shape.width} s{shape.width} h12 d64")
        goal = Goal("plain", 1 / (1.15 if shape.kind in ("ragged", "relative bias") else 1.2))
        label = shape.kind if shape.kind == "relative bias" else f"{shape.kind} of {shape.width}"
        rows.append(Row("masks", label, shape, (goal,), plain, shape.flops() / plain.flops()))
    return rows
