"""The rows that `bench` measures by default, and the target of each."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ort_attention.bench.shapes import Shape

PEERS = ("ort", "unfused", "plain")
PREFILL_MEAN_TARGET = 1.4  # over ORT, in geometric mean


@dataclass(frozen=True)
class Row:
    """A target is the least speed-up over "ort" or over "plain", or the least share of the "limit"."""

    shape: Shape
    targets: dict[str, float] = field(default_factory=dict)

    @property
    def plain(self) -> Shape | None:
        """The same call in float32, with a contiguous cache and no window, where it differs in those."""
        plain = replace(self.shape, window=0, page=0, dtype="float32", cache="")
        return None if plain == self.shape else plain


def _rows(*texts: str, **targets: float) -> list[Row]:
    return [Row(Shape.parse(text), targets) for text in texts]


GROUPS = {
    "prefill": [*_rows("s512", ort=1.25), *_rows("s2048", "s4096 h9/3 d64", ort=1.25, limit=0.7)],
    "decode": [*_rows("t512", ort=1.5), *_rows("t4096", "t4096 h9/3 d64", "t16384 h8/1", limit=0.85)],
    "sparse": _rows("sparse s4096 h8/2", "s3000 w256", ort=4),
    "rotary": _rows("rotary s2048 h32", limit=0.9),
    "small": _rows("s16", "s16 h9/3 d64", "t16 h9/3 d64", "rotary s16 h32", ort=1),
    "types": [*_rows("s2048 bfloat16", plain=1.5), *_rows("t4096 float16", "t4096 bfloat16", plain=1.6)],
    "caches": [
        *_rows("t32768 int8", "t32768 fp8", plain=2.5),
        *_rows("t32768 int4"),
        *_rows("t32768 page16", "t32768 page256", plain=1 / 1.1),
    ],
    "neighbours": [
        *_rows("s2051 h28/4", "s2049 h8/8 d80", "s2500 h12/4 d96", "s2048 h8/4 d256", ort=1.25, limit=0.7),
        *_rows("t4099 h28/4", "t5001 h32/32 d80", "t4500 h12/4 d96", "t4096 h8/4 d256", limit=0.85),
    ],
}
