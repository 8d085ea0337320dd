"""What is measured, against whom, and the target of each row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ort_attention import layouts

# Besides ours: ONNX Runtime's operator, torch's two kernels, the graph of standard operators, a copy of as many bytes,
# ours on the row's `plain` twin, and ours forced onto its sm_80 path.
PEERS = ("ort", "cudnn", "flash", "unfused", "copy", "plain", "sm80")
SPARSE_BLOCK = 64


@dataclass(frozen=True)
class Goal:
    """`subject` must be at least `speedup` times as fast as `peer`. With no speedup, the peer is only shown."""

    peer: str
    speedup: float | None = None
    subject: str = "ours"


@dataclass(frozen=True)
class Attention:
    """Causal attention of `new` tokens, which bring a cache to `total`."""

    new: int
    total: int
    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    rotary: bool = False
    window: int = 0
    sinks: bool = False
    softcap: float = 0.0
    left_padding: int | None = None  # keys that a `key_mask` hides
    bias: bool = False  # per head, with the causal mask inside it
    sparse_layouts: int = 0
    cache_type: str = ""
    page: int = 0

    def __str__(self) -> str:
        length = f"s{self.new}" if self.new == self.total else f"s{self.new} " * (self.new > 1) + f"t{self.total}"
        return f"b{self.batch} " * (self.batch > 1) + f"{length} h{self.heads}/{self.kv_heads} d{self.head_size}"

    def block_mask(self) -> NDArray[np.bool_]:
        """Phi-3-small's layout: the last 16 blocks and every 8th."""
        return layouts.local_strided(-(-self.total // SPARSE_BLOCK), 16, 8, self.sparse_layouts)

    def scores(self) -> float:
        """Visible scores of one head of one entry."""
        position = np.arange(self.total - self.new, self.total)
        if self.sparse_layouts:
            earlier_blocks = self.block_mask().sum(axis=2).mean(axis=0)[position // SPARSE_BLOCK] - 1
            return float((earlier_blocks * SPARSE_BLOCK + position % SPARSE_BLOCK + 1).sum())
        return float(np.clip(position + 1 - (self.left_padding or 0), 0, self.window or None).sum())

    def keys_read(self) -> int:
        """Cache rows that one KV head must read. Its query heads may have different layouts."""
        if self.sparse_layouts and self.new == 1:
            group = np.arange(self.heads // self.kv_heads) % self.sparse_layouts
            return int(self.block_mask()[group, -1].any(axis=0).sum()) * SPARSE_BLOCK
        return min(self.total - (self.left_padding or 0), self.window + self.new - 1 if self.window else self.total)

    def flops(self) -> float:
        return 4.0 * self.batch * self.heads * self.head_size * self.scores()

    def traffic(self, item_size: int) -> float:
        """Bytes of Q, the output and the visible K and V."""
        cache_size = {"": item_size, "int4": 0.5}.get(self.cache_type, 1)
        per_channel = self.new * self.heads * item_size + self.keys_read() * self.kv_heads * cache_size
        return 2.0 * self.batch * self.head_size * per_channel


@dataclass(frozen=True)
class Rotary:
    tokens: int
    heads: int
    head_size: int
    batch: int = 1
    query_and_key: bool = False  # both in one node, from raw angles

    def __str__(self) -> str:
        return f"b{self.batch} " * (self.batch > 1) + f"s{self.tokens} h{self.heads} d{self.head_size}"

    def flops(self) -> float:
        return 0.0

    def traffic(self, item_size: int) -> float:
        return 2.0 * self.batch * self.tokens * self.heads * self.head_size * item_size * (1 + self.query_and_key)


@dataclass(frozen=True)
class Row:
    group: str
    label: str
    shape: Attention | Rotary
    goals: tuple[Goal, ...]
    plain: Attention | None = None
    plain_scale: float = 1.0  # brings the plain twin's time to the same number of visible scores
    read_share: float | None = None  # of the best read bandwidth seen in the run
    dtype: str | None = None  # in place of the run's

    @property
    def name(self) -> str:
        return f"{self.label} {self.shape}"


def prefill(tokens: int, **options: int) -> Attention:
    return Attention(tokens, tokens, **options)  # type: ignore[arg-type]


def decode(total: int, **options: int) -> Attention:
    return Attention(1, total, **options)  # type: ignore[arg-type]


def _phase(shape: Attention) -> str:
    return "decode" if shape.new == 1 else "prefill"


_BEAT_ORT = Goal("ort", 1.0)
_TORCH = Goal("cudnn"), Goal("flash")
_PREFILL, _DECODE = prefill(4096), decode(8192, batch=8)

# The geometric mean of each of these groups must reach this speedup over cuDNN.
MEAN_OVER_CUDNN = {"prefill": 1.0, "decode": 1.0}


def _core_rows() -> list[Row]:
    prompts = prefill(1024, batch=4), _PREFILL, prefill(16384), prefill(4096, head_size=64)
    steps = decode(1024), decode(8192), decode(65536), decode(4096, batch=32), decode(32768, heads=8, kv_heads=1)
    rows = [Row("prefill", "prefill", shape, (_BEAT_ORT, *_TORCH, Goal("flash", 0.9, "sm80"))) for shape in prompts]
    for shape in steps:
        share = 0.9 if shape in steps[2:4] else None
        rows.append(Row("decode", "decode", shape, (_BEAT_ORT, *_TORCH), read_share=share))
    for new, plain in ((2, decode(32768)), (4, decode(32768)), (8, decode(32768)), (8, _DECODE)):
        rows.append(Row("draft", "draft", replace(plain, new=new), (Goal("plain", 1 / 1.3),), plain))
    return rows


def _sparse_rows() -> list[Row]:
    rows = [Row("sparse", "sparse", prefill(8192, sparse_layouts=8), (Goal("ort", 1.8),))]
    for count in (1, 8):
        shape = decode(32768, batch=8, sparse_layouts=count)
        # "Time follows the visible keys": within a quarter of dense attention over as many keys.
        goals = Goal("plain", 1 / 1.25), Goal("ort")
        rows.append(Row("sparse", f"sparse x{count}", shape, goals, decode(shape.keys_read(), batch=8)))
    return rows


def _rotary_rows() -> list[Row]:
    single, both = (Goal("copy", 0.85), Goal("ort")), (Goal("copy", 0.8), Goal("ort", 2.0))
    return [
        Row("rotary", "rotary", Rotary(8192, 32, 128), single),
        Row("rotary", "rotary", Rotary(16384, 16, 80), single),
        Row("rotary", "angles q+k", Rotary(16384, 16, 80, batch=2, query_and_key=True), both),
    ]


def _option_rows() -> list[Row]:
    rows = []
    for plain in (_PREFILL, _DECODE):
        longer = plain.total + 1024
        shapes = {
            "rotary in": replace(plain, rotary=True),
            "window": replace(prefill(8192) if plain is _PREFILL else decode(32768, batch=8), window=plain.total),
            "sinks": replace(plain, sinks=True),
            "mask ones": replace(plain, left_padding=0),
            "mask left": replace(plain, new=longer if plain is _PREFILL else 1, total=longer, left_padding=1024),
            "softcap": replace(plain, softcap=50.0),
        }
        for label, shape in shapes.items():
            goals = (Goal("plain", 1 / (1.2 if shape.softcap else 1.1)),)
            rows.append(Row("options", label, shape, goals, plain, shape.scores() / plain.scores()))
    return rows


def _shape_rows() -> list[Row]:
    shapes = []
    for base in (prefill(2048), decode(8192, batch=4)):
        shapes += [replace(base, head_size=size) for size in (80, 96)]
        shapes.append(replace(base, heads=16, head_size=256))
        shapes += [replace(base, heads=heads, kv_heads=kv) for heads, kv in ((32, 32), (24, 8), (28, 4), (32, 2))]
    shapes += [prefill(333, batch=3), prefill(3001), Attention(500, 5003), decode(5003, batch=3)]
    return [Row("shapes", _phase(shape), shape, (_BEAT_ORT,)) for shape in shapes]


def _unfused_rows() -> list[Row]:
    rows, goals = [], (Goal("unfused", 1.0),)
    for shape in (prefill(2048), decode(8192)):
        rows.append(Row("unfused", "float32", shape, goals, dtype="float32"))
        rows.append(Row("unfused", "float32 bias", replace(shape, bias=True), goals, dtype="float32"))
        rows.append(Row("unfused", "bias", replace(shape, bias=True), goals))
    return rows


def _cache_rows() -> list[Row]:
    rows, long, wide = [], decode(32768, batch=8), decode(4096, batch=32)
    for kind, speedup in (("int8", 1.6), ("fp8", 1.6), ("int4", None)):
        rows.append(Row("quantised", kind, replace(long, cache_type=kind), (Goal("plain", speedup), _BEAT_ORT), long))
    goals = Goal("plain", 1 / 1.1), _BEAT_ORT
    for page, plain in ((16, wide), (256, wide), (16, decode(32768)), (256, replace(wide, cache_type="int8"))):
        rows.append(Row("paged", f"page {page} {plain.cache_type}".strip(), replace(plain, page=page), goals, plain))
    rows.append(Row("paged", "page 256", replace(_PREFILL, page=256), (Goal("plain"), _BEAT_ORT), _PREFILL))
    return rows


ROWS = [
    *_core_rows(),
    *_sparse_rows(),
    *_rotary_rows(),
    *_option_rows(),
    *_shape_rows(),
    *_unfused_rows(),
    *_cache_rows(),
]
GROUPS = tuple(dict.fromkeys(row.group for row in ROWS))
