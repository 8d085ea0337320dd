"""The shape of one benchmarked call, written as in "s2048 h32/8 d128", and the work that it holds."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ort_attention import layouts
from ort_attention.errors import InputError

DATA_TYPES = {"float32": np.dtype("f4"), "float16": np.dtype("f2"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
CACHE_BITS = {"int8": 8, "fp8": 8, "int4": 4}
SPARSE_BLOCK = 64
SYNTAX = (
    "sN new tokens, tN tokens in all, bN batch, hN/M query and KV heads, dN head size, wN window, pageN, sparse, "
    "rotary, noncausal, float16 or bfloat16, and int8, fp8 or int4 for the cache"
)

_NUMBERS = {"b": "batch", "s": "new", "t": "total", "d": "head_size", "w": "window", "page": "page"}
_WORDS = {
    **{name: ("dtype", name) for name in DATA_TYPES},
    **{name: ("cache", name) for name in CACHE_BITS},
    **{name: (name, True) for name in ("sparse", "rotary")},
    "noncausal": ("causal", False),
}
_MAX_BYTES = 8 << 30


@dataclass(frozen=True)
class Shape:
    """Causal attention of `new` tokens that bring a cache to `total`; or, if `rotary`, only their rotation.

    Attention that is not `causal` has no cache: `new` queries see all `total` keys.
    """

    new: int
    total: int
    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    window: int = 0
    page: int = 0
    sparse: bool = False
    rotary: bool = False
    dtype: str = "float32"
    cache: str = ""
    most_layouts: int = 8
    causal: bool = True
    # These have no word, and only the GPU's workloads run them.
    left_padding: int | None = None  # keys that a `key_mask` hides
    rotary_inside: bool = False
    norm: bool = False
    sinks: bool = False
    softcap: float = 0.0
    bias: bool = False  # per head, with the causal mask inside it
    query_and_key: bool = False  # a rotation of both in one node, from raw angles

    @classmethod
    def parse(cls, text: str) -> Shape:
        fields: dict[str, Any] = {}
        for word in text.replace(",", " ").split():
            if match := re.fullmatch(r"(b|s|t|d|w|page)([1-9][0-9]{0,8})", word):
                fields[_NUMBERS[match[1]]] = int(match[2])
            elif match := re.fullmatch(r"h([1-9][0-9]{0,4})(?:/([1-9][0-9]{0,4}))?", word):
                fields.update(heads=int(match[1]), kv_heads=int(match[2] or match[1]))
            elif word in _WORDS:
                fields.update([_WORDS[word]])
            elif word not in ("prefill", "decode"):
                raise InputError(f"shape {text!r} has the unknown word {word!r}; a shape is made of: {SYNTAX}")
        if "new" not in fields and "total" not in fields:
            raise InputError(f"shape {text!r} needs a length: s512 for a prompt, t512 for decode, or both")
        shape = cls(**{"new": 1, "total": fields.get("new"), **fields})
        if broken := shape._broken_rule():
            raise InputError(f"shape {text!r} cannot be run: {broken}")
        return shape

    def _broken_rule(self) -> str | None:
        extras = self.window or self.page or self.cache
        rules = {
            "s must be at most t": self.new <= self.total or not self.causal,
            "the query heads must be a multiple of the KV heads": self.heads % self.kv_heads == 0,
            "d must be at most 512": self.head_size <= 512,
            "d must be even for rotary and int4": not (self.head_size % 2 and (self.rotary or self.cache == "int4")),
            "a page must be a power of two from 16": not self.page or (self.page >= 16 and self.page.bit_count() == 1),
            "sparse and rotary take no window, page or cache type": not ((self.sparse or self.rotary) and extras),
            "noncausal takes no other kind, window or cache": self.causal or not (extras or self.sparse or self.rotary),
            "it cannot be both sparse and rotary": not (self.sparse and self.rotary),
            f"its tensors must fit in {_MAX_BYTES >> 30} GiB as float32": self._float32_bytes() <= _MAX_BYTES,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)

    def _float32_bytes(self) -> int:
        rows = self.new * self.heads + max(self.total, self.page) * self.kv_heads
        return 8 * self.batch * self.head_size * rows

    def sizes(self) -> str:
        words = [
            f"b{self.batch}" * (self.batch > 1),
            f"s{self.new}" * (self.new > 1 or self.total == 1),
            f"t{self.total}" * (self.total != self.new),
            f"h{self.heads}" + f"/{self.kv_heads}" * (not self.rotary and (self.causal or self.kv_heads < self.heads)),
            f"d{self.head_size}",
        ]
        return " ".join(filter(None, words))

    def __str__(self) -> str:
        kinds = {"rotary": self.rotary, "sparse": self.sparse, "noncausal": not self.causal, "decode": self.new == 1}
        words = [
            next((kind for kind, holds in kinds.items() if holds), "prefill"),
            self.sizes(),
            f"w{self.window}" * bool(self.window),
            f"page{self.page}" * bool(self.page),
            self.dtype * (self.dtype != "float32"),
            self.cache,
        ]
        return " ".join(filter(None, words))

    @property
    def plain(self) -> Shape:
        """The same call in float32, with a contiguous cache and no window."""
        return replace(self, window=0, page=0, dtype="float32", cache="")

    @property
    def new_keys(self) -> int:
        return self.new if self.causal else self.total

    def block_mask(self) -> NDArray[np.bool_]:
        """Phi-3-small's layout: the last 16 blocks and every 8th, at an offset that differs between heads."""
        count = max(n for n in range(1, self.most_layouts + 1) if self.heads % n == 0)
        return layouts.local_strided(-(-self.total // SPARSE_BLOCK), 16, 8, count)

    def visible(self, queries: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[heads or 1, queries, total]: the keys that some of the new tokens see."""
        if not self.causal:
            return np.ones((1, len(queries), self.total), bool)
        position, key = (self.total - self.new + queries)[:, None], np.arange(self.total)
        seen = (key <= position) & (key > position - (self.window or self.total)) & (key >= (self.left_padding or 0))
        if not self.sparse:
            return seen[None]
        listed = self.block_mask()[:, position // SPARSE_BLOCK, key // SPARSE_BLOCK]
        return np.tile(seen & listed, (self.heads // len(listed), 1, 1))

    def flops(self) -> float:
        """Of both products, for visible scores only."""
        if self.rotary:
            return 0.0
        position = np.arange(self.total - self.new, self.total)
        if not self.causal:
            keys = np.full(self.new, self.total)
        elif self.sparse:
            earlier_blocks = self.block_mask().sum(axis=2).mean(axis=0)[position // SPARSE_BLOCK] - 1
            keys = earlier_blocks * SPARSE_BLOCK + position % SPARSE_BLOCK + 1
        else:
            keys = np.clip(position + 1 - (self.left_padding or 0), 0, self.window or self.total)
        return 4.0 * self.batch * self.heads * self.head_size * float(keys.sum())

    def bytes_read(self) -> int:
        """Of the visible keys and values; for rotary, of the input."""
        bits = CACHE_BITS.get(self.cache, 8 * DATA_TYPES[self.dtype].itemsize)
        if self.rotary:
            return self.batch * self.new * self.heads * self.head_size * bits // 8
        rows = self.kv_heads * min(self.total - (self.left_padding or 0), self.new - 1 + (self.window or self.total))
        if self.sparse and self.new == 1:
            rows = int(self.visible(np.arange(1)).reshape(self.kv_heads, -1, self.total).any(axis=1).sum())
        return 2 * self.batch * rows * self.head_size * bits // 8

    def traffic(self, dtype: str) -> int:
        """Bytes of the inputs and the output; of a cache, only the visible part."""
        tokens = replace(self, dtype=dtype, rotary=True, cache="").bytes_read()
        if self.rotary:
            return 2 * tokens * (1 + self.query_and_key)
        return 2 * tokens + replace(self, dtype=dtype).bytes_read()
