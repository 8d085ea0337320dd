"""The attention operators in standard operators. They differ only in where tokens and cache rows lie."""

from __future__ import annotations

from ort_attention.passes.unfuse import rotary
from ort_attention.passes.unfuse.caches import Codec, ContiguousCache, Lengths, PagedCache
from ort_attention.passes.unfuse.scores import attend, visibility
from ort_attention.passes.unfuse.terms import Expansion, Term


def _split_heads(e: Expansion, ragged: bool) -> tuple[Term, Term, Term]:
    """Q, K and V as float32 [batch, token, head, channel]. Ragged tokens form one entry."""
    heads, kv_heads = e.attribute("num_heads"), e.attribute("kv_num_heads")

    def split(name: str, count: int, first_channel: Term | int = 0) -> Term:
        x = e[name].floats()
        if "qkv_bias" in e:
            bias = e["qkv_bias"].floats().part(0, first_channel, x.dim(-1) + first_channel)
            x = e.restore_type(x + bias).floats()
        return x.reshape(1 if ragged else x.dim(0), x.dim(-2), count, x.dim(-1) // count)

    if "key" in e:
        queries, keys = e["query"].dim(-1), e["key"].dim(-1)
        return split("query", heads), split("key", kv_heads, queries), split("value", kv_heads, queries + keys)
    packed = split("query", heads + 2 * kv_heads)
    return packed.part(2, 0, heads), packed.part(2, heads, heads + kv_heads), packed.part(2, heads + kv_heads)


def _norm_and_rotate(e: Expansion, x: Term, which: str, position: Term, is_real: Term) -> Term:
    """`which` is "q" or "k"; `position` and `is_real` are [batch, token]."""
    if f"{which}_norm_weight" in e:
        epsilon = float(e.attribute(f"{which}_norm_epsilon", e.attribute("qk_norm_epsilon", 1e-6)))
        mean_square = (x * x).op("ReduceSum", [3]) / x.dim(3).floats()
        x = x / (mean_square + epsilon).op("Sqrt") * e[f"{which}_norm_weight"].floats()
    if not e.attribute("do_rotary", 0):
        return x
    table = e["cos_cache"]
    if "position_ids" in e and e.attribute("microsoft_positions", 0):
        ids, batch, tokens = e["position_ids"].integers().reshape(-1), x.dim(0), x.dim(1)
        rows = ids.part(0, 0, batch * tokens).reshape(batch, tokens)
        if "query_seqlens" not in e:
            is_prompt = e["total_sequence_length"].integers().equals(e["query"].dim(1))
            rows = e.where(is_prompt, ids.part(0, 0, 1) + e.count(tokens), rows)
    elif "position_ids" in e:
        rows = e["position_ids"].integers().part(1, 0, x.dim(1))
    else:
        rows = e.where(table.has_rank(3), rotary.token_rows(e, table, x.dim(0), x.dim(1)), position)
    cos, sin = (rotary.look_up(e[name], e.where(is_real, rows, 0)).unsqueeze(2) for name in ("cos_cache", "sin_cache"))
    return rotary.rotate(x, cos, sin, e.attribute("rotary_interleaved", 0), e.attribute("rotary_offset", 0))


def _per_entry(x: Term) -> Term:
    return x.integers().reshape(-1, 1)


def expand_contiguous(e: Expansion) -> list[Term | None]:
    """GroupQueryAttention and SparseAttention."""
    query, key, value = _split_heads(e, ragged=False)
    tokens, key_tokens, total = query.dim(1), key.dim(1), e["total_sequence_length"].integers().reshape(1)
    keys = _per_entry(e["seqlens_k"]) + 1 if "seqlens_k" in e else _per_entry(e["key_total_sequence_lengths"])
    queries, new_keys = tokens, key_tokens
    if "query_seqlens" in e:
        queries = _per_entry(e["query_seqlens"])
        new_keys = queries.at_most(key_tokens)
    lengths = Lengths(keys, new_keys, new_position=(keys - new_keys).at_least(0))

    # Queries may lie before position 0 only beside keys of their own length. Otherwise they are padded on the right.
    in_step = key_tokens.equals(0) | key_tokens.equals(tokens)
    position = e.where(in_step, (keys - queries).at_least(0), keys - queries) + e.count(tokens)
    is_real = e.count(tokens).unsqueeze(0) < queries
    query = _norm_and_rotate(e, query, "q", position, is_real)
    key = _norm_and_rotate(e, key, "k", lengths.new_position + e.count(key_tokens), e.count(key_tokens) < new_keys)

    caches = [
        ContiguousCache(e, past, Codec(e, scale, new.dim(3)), new, lengths)
        for past, scale, new in (("past_key", "k_scale", key), ("past_value", "v_scale", value))
    ]
    visible = visibility(e, position, is_real, keys, total)
    output, qk = attend(e, query, caches[0].values(total), caches[1].values(total), position, visible)
    return [
        e.restore_type(output),
        *(cache.present(total) if e.has_output(index) else None for index, cache in enumerate(caches, 1)),
        e.restore_type(qk),
    ]


def _locate_tokens(e: Expansion, count: Term) -> tuple[Term, Term, Term, Term]:
    """Of a ragged batch: where each entry starts and ends, and each token's entry and its index there."""
    bounds = e["cumulative_sequence_length"].integers()
    starts, ends, token = bounds.part(0, 0, -1), bounds.part(0, 1), e.count(count)
    entry = (token.unsqueeze(1) >= ends).integers().op("ReduceSum", [1], keepdims=0)
    return starts, ends, entry, token - starts.take(entry)


def expand_varlen(e: Expansion) -> list[Term]:
    """Attention on the padded batch. A column that has no token reads a spare one, of zeros."""
    query, key, value = _split_heads(e, ragged=True)
    tokens, total = query.dim(1), e["total_sequence_length"].integers().reshape(1)
    starts, _, entry, index = _locate_tokens(e, tokens)
    column = e["token_positions"].integers().reshape(tokens) if "token_positions" in e else index
    position = column.unsqueeze(0)
    query, key = (_norm_and_rotate(e, x, which, position, position >= 0) for x, which in ((query, "q"), (key, "k")))

    batch, place = starts.dim(0), entry * total + column
    source = e.filled(tokens, [batch * total]).op("ScatterElements", place, e.count(tokens)).reshape(batch, total)
    is_real = source < tokens
    e["key_mask"] = e["key_mask"] if "key_mask" in e else e.filled(1, [tokens])
    for name in filter(e.__contains__, ("key_mask", "key_starts", "key_ends", "query_segments", "key_segments")):
        e[name] = e[name].integers().reshape(tokens).join([0], axis=0).take(source)
    query, key, value = (
        x.take(0).join(e.filled(0.0, [1, x.dim(2), x.dim(3)]), axis=0).take(source) for x in (query, key, value)
    )
    position = e.count(total).unsqueeze(0)
    output, _ = attend(e, query, key, value, position, visibility(e, position, is_real, total.unsqueeze(0), total))
    shape = e["query"].op("Shape").part(0, 0, -1).join(output.dim(2), axis=0)
    return [e.restore_type(output.op("Flatten", axis=2).take(place).op("Reshape", shape, allowzero=1))]


def expand_paged(e: Expansion) -> list[Term]:
    query, key, value = _split_heads(e, ragged=True)
    past = e["past_seqlens"].integers().reshape(-1)
    starts, ends, entry, index = _locate_tokens(e, query.dim(1))
    position = (past.take(entry) + index).unsqueeze(0)
    query, key = (_norm_and_rotate(e, x, which, position, position >= 0) for x, which in ((query, "q"), (key, "k")))

    # The slot of every position of every entry. One that is unmapped gets the spare slot, -1.
    keys = past + ends - starts
    pages, size = map(e["key_cache"].floats().dim, (0, 1))  # not every runtime has Shape for float8
    total = keys.op("ReduceMax")
    page = e["block_table"].integers().take(e.count(total) // size, axis=1)
    slots = e.where((page >= 0) & (page < pages), page * size + e.count(total) % size, -1)
    if "slot_mapping" in e:
        new_slots = e["slot_mapping"].integers()
    else:
        new_slots = slots.reshape(-1).take(entry * total + position.reshape(-1))
    caches = [
        PagedCache(e, name, Codec(e, scale, new.dim(3)), new.take(0), new_slots)
        for name, scale, new in (("key_cache", "k_scale", key), ("value_cache", "v_scale", value))
    ]

    # Attention runs on a batch that is padded to its longest entry.
    longest = (ends - starts).op("ReduceMax")
    padded_token = starts.unsqueeze(1) + e.count(longest)
    is_real = padded_token < ends.unsqueeze(1)
    position = past.unsqueeze(1) + e.count(longest)
    visible = visibility(e, position, is_real, keys.unsqueeze(1), total)
    query = query.take(0).take(e.where(is_real, padded_token, 0))
    output, _ = attend(e, query, caches[0].values(slots), caches[1].values(slots), position, visible)
    output = output.op("Flatten", axis=2).take(entry * longest + index)
    return [e.restore_type(output), *(cache.present() for cache in caches)]
