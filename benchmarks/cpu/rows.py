"""The calls of `ort-attention bench --groups`, with their targets."""

from __future__ import annotations

from collections.abc import Mapping

from benchmarks.masks import mask_rows
from benchmarks.rows import Goal, Mean, Row
from ort_attention.bench.shapes import Shape
from ort_attention.bench.table import GROUPS

MEANS = [Mean("prefill", "ort", 1.4)]


def _rows(group: str, *targets: Mapping[str, float | None]) -> list[Row]:
    """One set of targets for each call of the group. That over the "limit" is a share."""
    return [
        Row(group, "", shape, tuple(Goal(*goal) for goal in {"limit": None, **goals}.items()))
        for shape, goals in zip(GROUPS[group], targets, strict=True)
    ]


def _noncausal(limit: float, ort: float) -> dict[str, float]:
    return {"ort": ort, "torch": 1, "openvino": 1, "limit": limit}


def _scaling(shape: Shape, speedup: float) -> Row:
    return Row("scaling", "", shape, (Goal("serial", speedup), Goal("ort"), Goal("limit")), threads=16)


_LONG_PREFILL = {"ort": 1.25, "limit": 0.88}
_LONG_DECODE = {"ort": 1.6, "limit": 0.85}

ROWS = [
    *_rows("noncausal", *map(_noncausal, (0.5, 0.75, 0.8, 0.9, 0.75), (1.8, 1.45, 1.3, 1.12, 1.4))),
    *_rows("prefill", {"ort": 1.25}, *[_LONG_PREFILL] * 2),
    *_rows("decode", {"ort": 1.6}, *[_LONG_DECODE] * 3),
    *_rows("sparse", {"ort": 4}, {"ort": 4}),
    *_rows("rotary", {"ort": None, "limit": 0.9}),
    *_rows("small", *[{"ort": 1}] * 4),
    *_rows("types", *[{"plain": 1.6}] * 3),
    *_rows("caches", {"plain": 2.5}, {"plain": 2.5}, {"plain": None}, {"plain": 1 / 1.1}, {"plain": 1 / 1.1}),
    *_rows("neighbours", *[_LONG_PREFILL] * 4, *[_LONG_DECODE] * 4),
    *mask_rows(4096, 1024),
    _scaling(GROUPS["prefill"][1], 12),
    *(_scaling(shape, 10) for shape in GROUPS["noncausal"][:3]),
]
