"""Turns the description of a case into a call with seeded data."""

import functools
import math
import zlib
from dataclasses import dataclass, fields

import ml_dtypes
import numpy as np

from tests.ops import codes, reference
from tests.ops.call import CACHE_INPUT, GQA, OUTPUTS, PAGED, ROTARY, SPARSE, Call

CACHE_TYPES = {"int8": codes.INT8, "int4": codes.INT4, "fp8": codes.FP8, "fp8_fnuz": codes.FP8_FNUZ}
# Scores spread this wide give a few keys most of the weight, so that one wrong key shows even among thousands.
SCORE_DEVIATION = 2.0


@functools.cache
def _normal_pool(dtype):
    """Drawing every tensor afresh would take a quarter of the suite's time. A prime length aligns with no stride."""
    return np.random.default_rng(0).standard_normal(4_194_301, np.float32).astype(dtype)


class Draw:
    def __init__(self, name, dtype):
        self.rng, self.dtype = np.random.default_rng(zlib.crc32(name.encode())), dtype

    def normal(self, *shape, deviation=1.0, mean=0.0):
        pool, count = _normal_pool(self.dtype), math.prod(shape)
        start = self.rng.integers(max(len(pool) - count, 1))
        values = np.resize(pool[start : start + count], shape)
        return (
            values if (deviation, mean) == (1, 0) else (values.astype(np.float32) * deviation + mean).astype(self.dtype)
        )

    def tables(self, *shape):
        angles = self.rng.uniform(-np.pi, np.pi, shape)
        return {"cos_cache": np.cos(angles).astype(self.dtype), "sin_cache": np.sin(angles).astype(self.dtype)}


@dataclass(frozen=True)
class Case:
    name: str  # seeds the data
    misaligned: bool = False
    smoke: bool = False

    def __str__(self):
        changed = [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        return f"{self.name}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


@dataclass(frozen=True)
class Rotary(Case):
    batch: int = 2
    tokens: int = 5
    heads: int = 3
    head_size: int = 64
    key_heads: int = 0  # of a second tensor to rotate
    rank: int = 3
    width: int = 0  # 0: the whole head
    interleaved: bool = False
    # ids, start, scalar_start; a table row per token: tables, shared_tables; angles, batch_angles, shared_angles
    positions: str = "ids"
    id_type: type = np.int64
    infer_heads: bool = False

    def call(self, dtype):
        draw, half = Draw(self.name, dtype), (self.width or self.head_size) // 2
        inputs = {"input": self._operand(draw, self.heads)}
        if self.key_heads:
            inputs["key"] = self._operand(draw, self.key_heads)
        leading = {"tables": (self.batch,), "batch_angles": (self.batch,), "angles": ()}.get(self.positions, (1,))
        if self.positions.endswith("angles"):
            # As far out as the angles of a long context, where a careless sine is wrong.
            inputs["angles"] = draw.rng.uniform(-100, 20000, (*leading, self.tokens, half)).astype(np.float32)
        elif self.positions.endswith("tables"):
            inputs |= draw.tables(*leading, self.tokens, half)
        else:
            inputs |= draw.tables(self.tokens + 9, half)
            ids = draw.rng.integers(self.tokens + 9, size=(self.batch, self.tokens))
            ids = {"ids": ids, "start": [9], "scalar_start": 9}[self.positions]
            inputs["position_ids"] = np.array(ids, self.id_type)
        attributes = {"interleaved": int(self.interleaved), "rotary_embedding_dim": self.width}
        attributes["num_heads"] = 0 if self.infer_heads else self.heads
        return Call(ROTARY, inputs, attributes, OUTPUTS[ROTARY][: 1 + bool(self.key_heads)], False, self.misaligned)

    def _operand(self, draw, heads):
        if self.rank == 4:
            return draw.normal(self.batch, heads, self.tokens, self.head_size)
        return draw.normal(self.batch, self.tokens, heads * self.head_size)


@dataclass(frozen=True)
class Attention(Case):
    """A GroupQueryAttention call; a SparseAttention call with `block`; a PagedAttention call with `page`."""

    new: int = 1  # S
    past: tuple = (0,)  # P of each entry
    real: tuple | None = None  # each entry's real tokens: `query_seqlens`, a ragged batch, or with `padded`, T
    padded: bool = False  # a first prompt, padded on the right
    new_keys: int | None = None  # L, if it is not S
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    value_head_size: int | None = None
    packed: bool = False
    # in_place, separate, growing, sliding, sliding_separate; unreturned: no present; no_past; none: neither
    cache: str = "in_place"
    spare: int = 3  # cache rows beyond the longest entry, or beyond the window of a sliding cache
    total_is_capacity: bool = False
    lengths_shape: tuple = (-1,)
    rotary: int | None = None  # the width; 0 is the whole head
    interleaved: bool = False
    rotary_offset: int = 0
    positions: str | None = None  # int64, int32: position_ids; tables, shared_tables: a table row per token
    norm: bool = False
    scale: float | None = None
    drift: tuple | None = None  # added to the scores, from the first key to the last
    causal: bool = True
    window: int = -1
    left: int | None = None  # left_window_size
    right: int | None = None
    ranges: str | None = None  # prefix, chunks, random, starts
    segments: str | None = None  # runs, scattered; images, scattered_images: they add to the visible keys
    window_bounds_images: bool = False
    shared_masks: bool = False  # ranges and segments broadcast over the batch
    qkv_bias: bool = False
    softcap: float | None = None
    bias: str | None = None  # random, infinite, lowest, relative, relative_infinite, relative_lowest_rows
    bias_broadcast: str = ""  # "b" over the batch, "h" over heads, "q" over queries
    sinks: str | None = None  # heads, smooth
    mask: str | None = None  # left, right, holes, ones, all
    mask_type: type = np.int64
    qk_output: int = 0
    quantised: str | None = None
    per_channel: str = ""  # which of "k" and "v" have a scale per channel
    block: int = 0
    layouts: int = 1
    pattern: str = "strided"  # strided, random, messy, empty_rows, dense
    page: int = 0
    shared_pages: int = 0  # leading pages that every entry shares
    slot_mapping: bool = False
    metadata: bool = True
    poison: bool = True  # NaN in every slot and token that must not reach the output

    @property
    def op(self):
        return PAGED if self.page else SPARSE if self.block else GQA

    @property
    def batch(self):
        return len(self.past)

    @property
    def key_tokens(self):
        return self.new if self.new_keys is None else self.new_keys

    @property
    def lengths(self):
        """T of each entry. Without new keys, the cache already holds the queries' tokens."""
        return np.array(self.past, np.int32) + np.array(self.real or self.new_keys or self.new, np.int32)

    @property
    def capacity(self):
        if self.cache.startswith("sliding"):
            return self.window + self.spare
        if self.cache in ("growing", "no_past", "none"):
            return max(self.past)
        return max(self.past) + (self.new_keys or self.new) + self.spare

    @property
    def total(self):
        if self.cache in ("growing", "no_past", "none"):
            return self.capacity + self.key_tokens
        if self.padded:
            return self.new
        return self.capacity if self.total_is_capacity else max(self.past) + (self.new_keys or self.new)

    def call(self, dtype):
        draw = Draw(self.name, dtype)
        inputs = self._tokens(draw) | self._scales(draw) | self._options(draw)
        inputs |= self._pages(draw, inputs) if self.page else self._contiguous(draw, inputs)
        if self.drift:
            self._add_drift(inputs)
        returned = OUTPUTS[self.op][: 1 if self.cache in ("unreturned", "none") else 3]
        outputs = returned + ("output_qk",) * bool(self.qk_output)
        in_place = self.cache in ("in_place", "sliding") or (self.op, self.cache) == (PAGED, "unreturned")
        call = Call(self.op, inputs, self._attributes(), outputs, in_place, self.misaligned)
        if self.poison:
            _poison_unseen(call)
        if not self.packed:
            return call
        packed = np.concatenate([inputs["query"], inputs["key"], inputs["value"]], axis=-1)
        return call.with_inputs(query=packed, key=None, value=None)

    def _attributes(self):
        attributes = {
            "num_heads": self.heads,
            "kv_num_heads": self.kv_heads,
            "scale": self.scale,
            "softcap": self.softcap,
            "is_causal" if self.page else "causal": None if self.causal else 0,
            "local_window_size": None if self.window == -1 else self.window,
            "left_window_size": self.left,
            "right_window_size": self.right,
            "segment_union": 1 + self.window_bounds_images if "images" in (self.segments or "") else None,
            "sliding_window_cache": 1 if self.cache.startswith("sliding") else None,
            "do_rotary": None if self.rotary is None else 1,
            "rotary_interleaved": 1 if self.interleaved else None,
            "rotary_offset": self.rotary_offset or None,
            "smooth_softmax": 1 if self.sinks == "smooth" else None,
            "qk_output": self.qk_output or None,
            "sparse_block_size": self.block or None,
        }
        if self.norm:  # large enough to matter
            attributes |= {"qk_norm_epsilon": 0.25, "k_norm_epsilon": None if self.page else 0.125}
        for which in "kv" if self.quantised else "":
            attributes[f"{which}_quant_type"] = "PER_CHANNEL" if which in self.per_channel else "PER_TENSOR"
            if not self.page:
                attributes["kv_cache_bit_width"] = 4 if self.quantised == "int4" else 8
            elif self.quantised == "int4":
                attributes[f"{which}_cache_dtype"] = "int4"
        return {name: value for name, value in attributes.items() if value is not None}

    def _channels(self, which):
        return self.head_size if which == "k" else self.value_head_size or self.head_size

    def _query_deviation(self):
        return SCORE_DEVIATION / (abs(self.scale) * self.head_size**0.5 if self.scale else 1)

    def _tokens(self, draw):
        ragged = (int((self.lengths - self.past).sum()),)
        queries, keys = (ragged, ragged) if self.page else ((self.batch, self.new), (self.batch, self.key_tokens))
        return {
            "query": draw.normal(*queries, self.heads * self.head_size, deviation=self._query_deviation()),
            "key": draw.normal(*keys, self.kv_heads * self._channels("k")),
            "value": draw.normal(*keys, self.kv_heads * self._channels("v")),
        }

    def _add_drift(self, inputs):
        """Through the first channel of every head, so that it needs no bias."""
        inputs["query"][..., :: self.head_size] = self.head_size**0.5
        drift = np.linspace(*self.drift, self.capacity)
        inputs["past_key"][..., 0] = drift
        for b, past in enumerate(self.past):
            inputs["key"][b, :, :: self.head_size] = drift[past : past + self.new, None]

    def _scales(self, draw):
        inputs = {}
        for which in "kv" if self.quantised else "":
            shape = (1,) * (not self.page) + (self.kv_heads, 1, self._channels(which))
            # Values beyond about three deviations saturate.
            scale = draw.rng.uniform(2, 4, shape if which in self.per_channel else 1)
            scale /= codes.RANGE[CACHE_TYPES[self.quantised]][1]
            if self.cache not in ("in_place", "separate", "growing"):
                # Not every code that attention read comes back, so none may be in doubt: divide exactly.
                scale = 2 ** np.round(np.log2(scale))
            inputs[f"{which}_scale"] = scale.astype(np.float32)
        return inputs

    def _options(self, draw):
        inputs = {}
        if self.rotary is not None:
            half, rows = (self.rotary or self.head_size) // 2, max(self.total, self.new)
            leading = {"tables": (self.batch, self.new), "shared_tables": (1, self.new)}.get(self.positions, (rows,))
            if self.page and self.positions:
                leading = 1, (self.lengths - self.past).sum()
            inputs |= draw.tables(*leading, half)
            if self.positions in ("int64", "int32"):
                inputs["position_ids"] = draw.rng.integers(rows, size=(self.batch, self.new)).astype(self.positions)
        if self.norm:
            size = self._query_deviation()
            inputs["q_norm_weight"] = draw.normal(self.head_size, mean=size, deviation=0.2 * size)
            inputs["k_norm_weight"] = draw.normal(self.head_size, mean=1, deviation=0.2)
        if self.sinks == "heads":
            inputs["head_sink"] = draw.normal(self.heads, mean=3, deviation=3)
        if self.bias and self.bias.startswith("relative"):
            inputs["relative_bias"] = self._relative_bias(draw)
        elif self.bias:
            inputs["attention_bias"] = self._bias(draw)
        if self.mask:
            inputs["key_mask"] = self._key_mask(draw)
        if self.qkv_bias:
            keys = self.kv_heads * (self._channels("k") + self._channels("v"))
            inputs["qkv_bias"] = draw.normal(self.heads * self.head_size + keys, deviation=0.5)
        masks = (self._ranges(draw.rng) if self.ranges else {}) | (self._segments(draw.rng) if self.segments else {})
        return inputs | {name: x[:1] if self.shared_masks else x for name, x in masks.items()}

    def _query_positions(self):
        return np.minimum(np.array(self.past)[:, None] + np.arange(self.new), self.total - 1)

    def _ranges(self, rng):
        position = self._query_positions()
        ranges = {
            "prefix": {"key_ends": np.maximum(position + 1, rng.integers(self.total, size=(self.batch, 1)))},
            "starts": {"key_starts": position // 50 * 50},
            "chunks": {"key_starts": (position // 24 - 3) * 24, "key_ends": (position // 24 + 1) * 24},
            "random": {name: rng.integers(-9, self.total + 9, position.shape) for name in ("key_starts", "key_ends")},
        }[self.ranges]
        return {name: x.astype(np.int32) for name, x in ranges.items()}

    def _segments(self, rng):
        shape = self.batch, self.total + self.spare
        keys = rng.integers(4, size=shape) if "scattered" in self.segments else (rng.random(shape) < 0.012).cumsum(1)
        queries = np.take_along_axis(keys, self._query_positions(), axis=1)
        if "images" in self.segments:  # every other run is text
            queries, keys = np.where(queries % 2, queries, -1), np.where(keys % 2, keys, -2)
        # In int64, ids that differ only in their high bits.
        ids = {"query_segments": queries, "key_segments": keys}
        return {name: x << 32 if self.mask_type == np.int64 else x.astype(np.int32) for name, x in ids.items()}

    def _relative_bias(self, draw):
        bias = draw.normal(1 if "h" in self.bias_broadcast else self.heads, self.new + self.total - 1)
        if self.bias != "relative":  # the last rows have no other value
            bias[:, : self.total + 20] = -np.inf if "infinite" in self.bias else ml_dtypes.finfo(draw.dtype).min
        return bias

    def _bias(self, draw):
        batch = 1 if "b" in self.bias_broadcast else self.batch
        bias = draw.normal(batch, 1 if "h" in self.bias_broadcast else self.heads, self.new, self.total)
        bias = bias[:, :, :1].copy() if "q" in self.bias_broadcast else bias
        if self.bias == "random":
            return bias
        hidden = draw.rng.random(bias.shape) < 0.3
        hidden[:, :, 0::3, : self.total * 2 // 3] = True  # whole tiles before the first finite score
        hidden[:, :, 1::5] = True
        if self.bias == "lowest":
            hidden[..., 0] = False
        bias[hidden] = -np.inf if self.bias == "infinite" else ml_dtypes.finfo(draw.dtype).min
        return bias

    def _key_mask(self, draw):
        mask = np.ones((self.batch, self.total + self.spare), bool)
        for b, keys in enumerate(self.lengths):
            padding = keys * (3, 0, 1, 4)[b % 4] // 5
            hidden = {"left": slice(padding), "right": slice(keys - padding, None), "ones": slice(0)}
            hidden |= {"holes": draw.rng.random(mask.shape[1]) < 0.3, "all": slice(None if b == 0 else padding)}
            mask[b, hidden[self.mask]] = False
        return mask.astype(self.mask_type)

    def _cache(self, draw, inputs, which, *leading):
        if not self.quantised:
            return draw.normal(*leading, self._channels(which))
        scale = inputs[f"{which}_scale"]
        scale = scale.reshape(self.kv_heads, -1) if self.page and scale.size > 1 else scale
        values = draw.normal(*leading, self._channels(which)).astype(np.float32)
        return codes.encode(values / scale, CACHE_TYPES[self.quantised])

    def _contiguous(self, draw, tokens):
        inputs = {"total_sequence_length": np.array(self.total, np.int32)}
        if self.cache not in ("no_past", "none"):
            inputs["past_key"] = self._cache(draw, tokens, "k", self.batch, self.kv_heads, self.capacity)
            inputs["past_value"] = self._cache(draw, tokens, "v", self.batch, self.kv_heads, self.capacity)
        if self.block:
            return inputs | {"key_total_sequence_lengths": self.lengths} | self._layout(draw.rng)
        if self.real and not self.padded:
            inputs["query_seqlens"] = np.array(self.real, np.int32)
        return inputs | {"seqlens_k": (self.lengths - 1).reshape(self.lengths_shape)}

    def _layout(self, rng):
        blocks = -(-max(self.total, self.capacity) // self.block)
        layout, row, col = np.ogrid[: self.layouts, :blocks, :blocks]
        chance = rng.random((self.layouts, blocks, blocks))
        listed = {
            "dense": (col <= row) & (chance >= 0),
            "strided": (col <= row) & ((row - col < 2) | ((col + layout) % 3 == 0)),
            "random": (col == row) | ((col < row) & (chance < 0.4)),
            "empty_rows": (col <= row) & (chance < 0.5) & ((row + layout) % 3 != 1),
            "messy": chance < 0.5,
        }[self.pattern]
        columns = [[np.flatnonzero(cells) for cells in rows] for rows in listed]
        if self.pattern == "messy":  # out of order, repeated, and above the diagonal
            columns = [[rng.permutation(np.r_[cols, cols[:1]])[:blocks] for cols in rows] for rows in columns]
        offsets = np.array([np.cumsum([0, *map(len, rows)]) for rows in columns], np.int32)
        cols = np.full((self.layouts, max(offsets.max(), 1)), 1 << 30 if self.pattern == "messy" else -1, np.int32)
        for index, rows in enumerate(columns):
            cols[index, : offsets[index, -1]] = np.concatenate(rows)
        return {"block_row_indices": offsets, "block_col_indices": cols}

    def _pages(self, draw, tokens):
        new = self.lengths - np.array(self.past, np.int32)
        width = -(-self.capacity // self.page)
        table = draw.rng.permutation(self.batch * width + 2)[2:].reshape(self.batch, width).astype(np.int32)
        table[:, : self.shared_pages] = table[0, : self.shared_pages]
        if not self.total_is_capacity:
            table[np.arange(width) * self.page >= self.lengths[:, None]] = -1
        if self.window > 0:  # a server frees the pages that have left the window
            table[(np.arange(width) + 1) * self.page <= np.array(self.past)[:, None] - self.window + 1] = -1
        inputs = {
            "key_cache": self._cache(draw, tokens, "k", self.batch * width + 2, self.page, self.kv_heads),
            "value_cache": self._cache(draw, tokens, "v", self.batch * width + 2, self.page, self.kv_heads),
            "cumulative_sequence_length": np.cumsum([0, *new]).astype(np.int32),
            "past_seqlens": np.array(self.past, np.int32),
            "block_table": table,
        }
        if self.slot_mapping:
            entry = np.repeat(np.arange(self.batch), new)
            position = np.concatenate([np.arange(*ends) for ends in zip(self.past, self.lengths, strict=True)])
            slots = table[entry, position // self.page] * self.page + position % self.page
            inputs["slot_mapping"] = np.where(draw.rng.random(len(slots)) < 0.25, -1, slots).astype(np.int32)
        if self.metadata:
            bounds = (self.new, self.capacity) if self.total_is_capacity else (new.max(), self.lengths.max())
            inputs["attention_metadata"] = np.array(bounds, np.int32)
        return inputs


def _poison_unseen(call):
    """Fills with NaN every cache slot and every new token that must not reach the output."""
    x, kv_heads = call.inputs, call.attributes["kv_num_heads"]
    caches = [x[CACHE_INPUT[name]] for name in OUTPUTS[call.op][1:3] if CACHE_INPUT[name] in x]
    caches = [cache if call.op == PAGED else cache.swapaxes(1, 2) for cache in caches]  # [block, row, head, channel]
    # A key that only ranges or segments hide must be a number, and segments that add keys undo the window.
    undone = ("local_window_size", "left_window_size") if call.attributes.get("segment_union") == 1 else ()
    call = call.with_inputs(key_starts=None, key_ends=None, query_segments=None)
    call = call.with_attributes(**dict.fromkeys(undone))
    needed = np.zeros(caches[0].shape[:3], bool) if caches else None
    for entry in reference.entries(call):
        seen = (
            reference.visibility(call, entry)
            .any(axis=1)
            .reshape(kv_heads, call.attributes["num_heads"] // kv_heads, -1)
        )
        seen = seen.any(axis=1).T  # [position, kv head]
        if caches:
            origin = reference.window_origin(call, entry.new_position)
            old = np.arange(origin, entry.keys if "slot_mapping" in x else entry.new_position)
            np.logical_or.at(needed, reference.slots(call, entry, old - origin), seen[old])
        if call.op == PAGED:
            continue
        x["query"][entry.index, entry.queries :] = np.nan
        for name in ("key", "value") if "k_scale" not in x else ():  # NaN has no integer code
            new = x[name][entry.index].reshape(-1, kv_heads, x[name].shape[-1] // kv_heads)
            unseen = np.ones(new.shape[:2], bool)
            unseen[: entry.keys - entry.new_position] = ~seen[entry.new_position :]
            new[unseen] = np.nan
    for cache in caches:
        if cache.dtype not in (codes.INT8, codes.INT4):
            cache[~needed] = np.nan


def emptied(call, batch, tokens):
    """The call with no entries or no new tokens. It must have 2 entries of 3 tokens, and no other such length."""
    if call.op == PAGED:
        inputs = {name: call.inputs[name][:0] for name in ("query", "key", "value")}
        inputs |= {name: call.inputs[name][:batch] for name in ("past_seqlens", "block_table")}
        return call.with_inputs(**inputs, cumulative_sequence_length=np.zeros(batch + 1, np.int32))
    sizes = {2: batch, 3: tokens}
    return call.with_inputs(**{k: np.resize(x, [sizes.get(n, n) for n in x.shape]) for k, x in call.inputs.items()})


@functools.lru_cache(maxsize=2)
def prepared(case, dtype):
    """A case's call and its expected outputs, shared by the consecutive tests that run it on each backend."""
    call = case.call(dtype)
    return call, reference.evaluate(call)
