"""The float64 reference for every operator. It shares nothing with the library but docs/operators.md."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tests.ops import codes, rowwise_reference
from tests.ops.call import ACTIVATION, CACHE_INPUT, GQA, NORM, OUTPUTS, PAGED, PER_TOKEN, ROTARY, SPARSE, VARLEN


class Expected(NamedTuple):
    value: np.ndarray  # for a quantised cache, value / scale before rounding
    # What the rounding error of each element is proportional to: 0 where it must be exact, inf where unspecified.
    magnitude: np.ndarray
    uses_products: bool = False  # comes out of matrix products, and so has the attention tolerance


def evaluate(call, stored=None):
    """The outputs by name. With `stored`, attention reads those cache outputs in place of the reference's own."""
    if call.op in (NORM, ACTIVATION):
        results = (rowwise_reference.add_norm if call.op == NORM else rowwise_reference.bias_activation)(call)
        return {name: Expected(*results[name]) for name in call.outputs}
    if call.op == VARLEN:
        return _varlen(call)
    if "qkv_bias" in call.inputs:
        return _with_projection_bias(call, stored)
    return _rotary_embedding(call) if call.op == ROTARY else _attention(call, stored)


def _varlen(call):
    """It is GroupQueryAttention on the padded batch."""
    x, bounds = call.inputs, call.inputs["cumulative_sequence_length"]
    batch, length, tokens = len(bounds) - 1, x["total_sequence_length"].item(), bounds[-1]
    entry = np.repeat(np.arange(batch), np.diff(bounds))
    column = x["token_positions"].ravel() if "token_positions" in x else np.arange(tokens) - bounds[entry]

    def pad(packed, *channels):
        padded = np.zeros((batch, length, *channels), packed.dtype)
        padded[entry, column] = packed.reshape(tokens, *channels)
        return padded

    inputs = {"key_mask": pad(np.ones(tokens, bool)), "seqlens_k": np.full(batch, length - 1)}
    for name, array in x.items():
        if name in PER_TOKEN[:3] or (name.endswith("_cache") and array.ndim == 3):
            inputs[name] = pad(array, array.shape[-1])
        elif name in PER_TOKEN:
            inputs[name] = pad(array)
    output = evaluate(replace(call.with_inputs(**inputs), op=GQA))["output"]
    shape = (*x["query"].shape[:-1], output.value.shape[-1])
    return {"output": Expected(*(part[entry, column].reshape(shape) for part in output[:2]), uses_products=True)}


def _with_projection_bias(call, stored):
    """A backend may round the operands before it adds their biases or after, so the sizes of both count."""
    plain, start, sums = call.with_inputs(qkv_bias=None), 0, {}
    for name in filter(call.inputs.__contains__, ("query", "key", "value")):
        end = start + call.inputs[name].shape[-1]
        sums[name] = (_float64(call, name) + _float64(call, "qkv_bias")[start:end]).astype(call.dtype)
        start = end
    result = _attention(plain.with_inputs(**sums), stored)
    magnitude = np.maximum(result["output"].magnitude, _attention(plain, stored)["output"].magnitude)
    return result | {"output": result["output"]._replace(magnitude=magnitude)}


def _float64(call, name):
    return call.inputs[name].astype(np.float64) if name in call.inputs else None


def _rotate(x, cos, sin, interleaved, first=0):
    """Returns the rotated x [..., D], and the length of each channel's pair."""
    half = cos.shape[-1]
    left = first + (2 * np.arange(half) if interleaved else np.arange(half))
    right = left + (1 if interleaved else half)
    result, magnitude = x.copy(), np.zeros_like(x)
    result[..., left] = x[..., left] * cos - x[..., right] * sin
    result[..., right] = x[..., right] * cos + x[..., left] * sin
    magnitude[..., left] = magnitude[..., right] = np.hypot(x[..., left], x[..., right])
    return result, magnitude


def _rotary_embedding(call):
    x = call.inputs["input"]
    batch, tokens = x.shape[0], x.shape[-2]
    if "angles" in call.inputs:
        cos, sin = np.cos(_float64(call, "angles")), np.sin(_float64(call, "angles"))
    else:
        cos, sin = _float64(call, "cos_cache"), _float64(call, "sin_cache")
    if (ids := call.inputs.get("position_ids")) is not None:
        rows = ids if ids.ndim == 2 else ids.item() + np.arange(tokens)
        cos, sin = cos[rows], sin[rows]
    half = (call.attributes.get("rotary_embedding_dim", 0) or 2 * cos.shape[-1]) // 2
    cos, sin = (np.broadcast_to(table[..., :half], (batch, tokens, half))[:, :, None] for table in (cos, sin))
    heads = call.attributes.get("num_heads", 0)
    head_size = x.shape[-1] // heads if heads else 2 * half

    def rotated(operand):
        interleaved = call.attributes.get("interleaved", 0)
        if operand.ndim == 4:
            return Expected(*(part.swapaxes(1, 2) for part in _rotate(operand.swapaxes(1, 2), cos, sin, interleaved)))
        by_head = operand.reshape(batch, tokens, operand.shape[-1] // head_size, head_size)
        return Expected(*(part.reshape(operand.shape) for part in _rotate(by_head, cos, sin, interleaved)))

    operands = {"output": "input", "key_output": "key"}
    return {name: rotated(_float64(call, operands[name])) for name in call.outputs}


@dataclass(frozen=True)
class Entry:
    """One sequence of the batch."""

    index: int
    keys: int  # T
    queries: int
    query_position: int
    new_keys: int
    new_position: int
    first_token: int | None = None  # PagedAttention only, whose tokens are concatenated

    def tokens(self, count):
        """Indexes the entry's first `count` tokens in query, key, value or output."""
        if self.first_token is None:
            return self.index, slice(count)
        return (slice(self.first_token, self.first_token + count),)


def entries(call):
    x = call.inputs
    if call.op == PAGED:
        starts = x["cumulative_sequence_length"].tolist()
        counts = zip(x["past_seqlens"].tolist(), np.diff(starts).tolist(), strict=True)
        return [Entry(b, past + new, new, past, new, past, starts[b]) for b, (past, new) in enumerate(counts)]
    lengths = x["key_total_sequence_lengths"] if call.op == SPARSE else x["seqlens_k"] + 1
    tokens, key_tokens = x["query"].shape[1], x.get("key", x["query"]).shape[1]
    result = []
    for b, keys in enumerate(lengths.ravel().tolist()):
        queries = int(x["query_seqlens"][b]) if "query_seqlens" in x else tokens
        if key_tokens in (0, tokens):
            new_keys, position = queries if key_tokens else 0, max(keys - queries, 0)
        else:
            new_keys, position = key_tokens, keys - queries
        result.append(Entry(b, keys, queries, position, new_keys, max(keys - new_keys, 0)))
    return result


def visibility(call, entry):
    """[head, query, key]: which keys each query sees."""
    heads = call.attributes["num_heads"]
    position = entry.query_position + np.arange(entry.queries)[:, None]
    key = np.arange(entry.keys)
    after, before = np.ones((2, entry.queries, entry.keys), bool)  # the lower bounds, and the upper ones
    if call.attributes.get("is_causal" if call.op == PAGED else "causal", 1):
        before &= key <= position
    if (window := call.attributes.get("local_window_size", -1)) >= 0:
        after &= key > position - window
    if (left := call.attributes.get("left_window_size", -1)) >= 0:
        after &= key >= position - left
    if (right := call.attributes.get("right_window_size", -1)) >= 0:
        before &= key <= position + right

    def own(name, count):
        return call.inputs[name][entry.index % len(call.inputs[name]), :count]

    if "key_starts" in call.inputs:
        after &= key >= own("key_starts", entry.queries)[:, None]
    if "key_ends" in call.inputs:
        before &= key < own("key_ends", entry.queries)[:, None]
    visible = after & before
    if "query_segments" in call.inputs:
        same = own("query_segments", entry.queries)[:, None] == own("key_segments", entry.keys)
        visible = (visible & same, visible | same, after & (before | same))[call.attributes.get("segment_union", 0)]
    if "key_mask" in call.inputs:
        visible &= call.inputs["key_mask"][entry.index, : entry.keys] != 0
    if call.op != SPARSE:
        return np.broadcast_to(visible, (heads, *visible.shape))
    rows, cols = call.inputs["block_row_indices"], call.inputs["block_col_indices"]
    layouts, blocks, size = len(rows), rows.shape[1] - 1, call.attributes["sparse_block_size"]
    listed = np.zeros((layouts, blocks, blocks), bool)
    for layout, row in np.ndindex(layouts, blocks):
        listed[layout, row, cols[layout, rows[layout, row] : rows[layout, row + 1]]] = True
    return (visible & listed[:, position // size, key // size])[np.arange(heads) % layouts]


def window_origin(call, tokens):
    """The position in row 0 of a cache that has seen `tokens`."""
    if not call.attributes.get("sliding_window_cache"):
        return 0
    rows = call.inputs["past_key"].shape[2]
    step = rows - call.attributes["local_window_size"] + 1
    return 0 if tokens <= rows else step * -(-(tokens - rows) // step)


def slots(call, entry, positions):
    """(block, row) of each position, where a block is a batch entry or a page."""
    if call.op != PAGED:
        return np.full_like(positions, entry.index), positions
    size = call.inputs["key_cache"].shape[1]
    return call.inputs["block_table"][entry.index, positions // size], positions % size


def _split_heads(call):
    """Q, K and V as [..., token, head, channel]."""
    heads, kv_heads = call.attributes["num_heads"], call.attributes["kv_num_heads"]

    def split(name, count):
        x = _float64(call, name)
        return x.reshape(*x.shape[:-1], count, x.shape[-1] // count)

    if "key" in call.inputs:
        return split("query", heads), split("key", kv_heads), split("value", kv_heads)
    return np.split(split("query", heads + 2 * kv_heads), [heads, heads + kv_heads], axis=-2)


def _norm_and_rotate(call, x, which, entry, position):
    """x is [token, head, channel], and `which` is "q" or "k"."""
    attributes, magnitude = call.attributes, np.zeros_like(x)
    if (weight := _float64(call, f"{which}_norm_weight")) is not None:
        epsilon = attributes.get(f"{which}_norm_epsilon", attributes.get("qk_norm_epsilon", 1e-6))
        x = x * weight / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)
        magnitude = np.abs(x)
    if not attributes.get("do_rotary"):
        return x, magnitude
    tables = call.inputs["cos_cache"], call.inputs["sin_cache"]
    if tables[0].ndim == 3:
        rows = entry.index % len(tables[0]), (entry.first_token or 0) + np.arange(len(x))
    elif "position_ids" in call.inputs:
        rows = call.inputs["position_ids"][entry.index, : len(x)]
    else:
        rows = position + np.arange(len(x))
    cos, sin = (table[rows][:, None].astype(np.float64) for table in tables)
    x, pair = _rotate(x, cos, sin, attributes.get("rotary_interleaved", 0), attributes.get("rotary_offset", 0))
    return x, np.maximum(magnitude, pair)


class _Cache:
    """Keys or values as [block, row, head, channel] in units of the scale. A sliding cache is unrolled in full."""

    def __init__(self, call, output, scale_name, new):
        self.call, self.output, self.dtype = call, output, call.output_type(output)
        kv_heads, self.channels = new.shape[-2:]
        scale = _float64(call, scale_name)
        self.scale = 1.0 if scale is None else scale.item() if scale.size == 1 else scale.reshape(kv_heads, -1)
        past = call.inputs.get(CACHE_INPUT[output])
        past = np.zeros((len(new), 0, kv_heads, self.channels)) if past is None else self._decode(past)
        self.past_rows = past.shape[1]
        self.sliding = bool(call.attributes.get("sliding_window_cache"))
        self.value = past if self._keeps_every_row() else self._valid_rows(past)
        self.magnitude = np.zeros_like(self.value)

    def _swap(self, x):
        return x if self.call.op == PAGED else x.swapaxes(1, 2)

    def _decode(self, stored):
        return self._swap(codes.decode(stored, self.channels))

    def _keeps_every_row(self):
        only_read = "key" in self.call.inputs and self.call.inputs["key"].shape[1] == 0
        return self.call.op == PAGED or (not self.sliding and (self.call.in_place or only_read))

    def _valid_rows(self, past):
        rows = max(self.past_rows, self.call.inputs["total_sequence_length"].item())
        zero_bytes = -8.0 if self.dtype == codes.INT4 else 0.0
        result = np.full((len(past), rows, *past.shape[2:]), zero_bytes)
        for entry in entries(self.call):
            end = entry.new_position
            origin = window_origin(self.call, end)
            result[entry.index, origin:end] = past[entry.index, : end - origin]
        return result

    def append(self, entry, value, magnitude):
        block, row = slots(self.call, entry, entry.new_position + np.arange(entry.new_keys))
        if "slot_mapping" in self.call.inputs:
            block, row = np.divmod(self.call.inputs["slot_mapping"][entry.tokens(entry.new_keys)], self.past_rows)
        written = block >= 0
        self.value[block[written], row[written]] = (value / self.scale)[written]
        self.magnitude[block[written], row[written]] = (magnitude / self.scale)[written]

    def read(self, entry, stored):
        """[head, position, channel]"""
        source = self._decode(stored[self.output]) if stored and not self.sliding else self.value
        rows = source[slots(self.call, entry, np.arange(entry.keys))]
        return (codes.nearest(rows, self.dtype) * self.scale).swapaxes(0, 1)

    def expected(self):
        value, magnitude = self.value, self.magnitude
        if self.sliding:
            value = np.zeros_like(self.value[:, : self.past_rows])
            magnitude = np.full_like(value, np.inf)
            for entry in entries(self.call):
                origin = window_origin(self.call, entry.keys)
                value[entry.index, : entry.keys - origin] = self.value[entry.index, origin : entry.keys]
                magnitude[entry.index, : entry.keys - origin] = self.magnitude[entry.index, origin : entry.keys]
        return Expected(self._swap(value), self._swap(magnitude))


def _sink(call, head):
    if "head_sink" in call.inputs:
        return float(call.inputs["head_sink"][head])
    return 0.0 if call.attributes.get("smooth_softmax") == 1 else -np.inf


def _attend(call, entry, head, q, k, v, visible):
    """One head: q [query, D], k [key, D], v [key, Dv]. Returns (value, magnitude) of `output` and of `output_qk`."""
    seen = visible.any(axis=0)[:, None]
    k, v = np.where(seen, k, 0), np.where(seen, v, 0)
    q = q * (call.attributes.get("scale") or q.shape[-1] ** -0.5)
    scores = q @ k.T
    if cap := call.attributes.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if (bias := call.inputs.get("attention_bias")) is not None:
        scores += bias[entry.index % len(bias), head % bias.shape[1], : entry.queries, : entry.keys].astype(np.float64)
    if (bias := _float64(call, "relative_bias")) is not None:
        distance = np.arange(entry.keys) - (entry.query_position + np.arange(entry.queries))[:, None]
        scores += bias[head % len(bias)][distance + call.inputs["total_sequence_length"].item() - 1]

    masked = np.where(visible, scores, -np.inf)
    sink = _sink(call, head)
    top = masked.max(axis=-1, keepdims=True, initial=sink)
    top[top == -np.inf] = 0
    weights = np.exp(masked - top)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sink - top)
    weights /= np.where(total == 0, 1, total)
    output = weights @ v

    # To first order: rounding q and k moves a score by the root of its summed squared terms, rounding a weight counts
    # as one more term, and a score that moves by d moves the output by weight * d * (v - output).
    score_variance = 1 + (q * q) @ (k * k).T
    weight_variance = weights * weights * score_variance
    row_variance = weight_variance.sum(axis=-1, keepdims=True)
    result = output, np.sqrt(weight_variance @ (v * v) + (1 + row_variance) * output * output)
    if call.attributes.get("qk_output") == 1:
        size = np.sqrt(score_variance) + np.abs(np.nan_to_num(scores, neginf=0))
        return result, (np.where(visible, scores, 0), np.where(visible, size, 0))
    if call.attributes.get("qk_output") == 2:
        return result, (weights, weights * np.sqrt(score_variance + row_variance))
    return result, None


def _attention(call, stored):
    q, k, v = _split_heads(call)
    heads, group = q.shape[-2], q.shape[-2] // k.shape[-2]
    keys, values = _Cache(call, OUTPUTS[call.op][1], "k_scale", k), _Cache(call, OUTPUTS[call.op][2], "v_scale", v)
    for entry in entries(call):
        new = entry.tokens(entry.new_keys)
        keys.append(entry, *_norm_and_rotate(call, k[new], "k", entry, entry.new_position))
        values.append(entry, v[new], np.zeros_like(v[new]))

    # The leading axis of these two holds the value and the magnitude.
    output = np.zeros((2, *q.shape[:-1], v.shape[-1]))
    qk = None
    if "output_qk" in call.outputs:
        qk = np.zeros((2, len(q), heads, q.shape[1], call.inputs["total_sequence_length"].item()))
    for entry in entries(call):
        tokens = entry.tokens(entry.queries)
        queries, _ = _norm_and_rotate(call, q[tokens], "q", entry, entry.query_position)
        all_keys, all_values, visible = keys.read(entry, stored), values.read(entry, stored), visibility(call, entry)
        for head in range(heads):
            operands = queries[:, head], all_keys[head // group], all_values[head // group]
            output[:, *tokens, head], scores = _attend(call, entry, head, *operands, visible[head])
            if qk is not None:
                qk[:, entry.index, head, : entry.queries, : entry.keys] = scores

    result = {"output": Expected(*output.reshape(2, *q.shape[:-2], heads * v.shape[-1]), uses_products=True)}
    for cache in (keys, values):
        if cache.output in call.outputs or call.op == PAGED:  # which writes its cache, returned or not
            result[cache.output] = cache.expected()
    if qk is not None:
        result["output_qk"] = Expected(*qk, uses_products=True)
    return result
