"""Masks, scores and the softmax in standard operators."""

from __future__ import annotations

import math

import numpy as np

from ort_attention.passes.unfuse.terms import Expansion, Term


def visibility(e: Expansion, position: Term, is_real: Term, keys: Term, total: Term) -> Term:
    """[batch, head or 1, query, key], from the queries' `position` and `is_real`, [batch, query], and each T."""
    key, query = e.count(total), position.unsqueeze(1, 3)
    after = before = is_real.unsqueeze(1, 3) & (key < keys.unsqueeze(1, 3))  # the lower bounds, and the upper ones
    exists = after
    if e.attribute("is_causal" if e.node.op_type == "PagedAttention" else "causal", 1):
        before &= key <= query
    if (window := e.attribute("local_window_size", -1)) >= 0:
        after &= query - key < window
    if (left := e.attribute("left_window_size", -1)) >= 0:
        after &= query - key <= left
    if (right := e.attribute("right_window_size", -1)) >= 0:
        before &= key - query <= right
    if "key_starts" in e:
        after &= key >= e["key_starts"].integers().unsqueeze(1, 3)
    if "key_ends" in e:
        before &= key < e["key_ends"].integers().unsqueeze(1, 3)
    visible = after & before
    if "query_segments" in e:
        same = e["query_segments"].unsqueeze(1, 3).equals(e["key_segments"].part(1, 0, total).unsqueeze(1, 2))
        union = e.attribute("segment_union", 0)
        visible = visible | (same & (exists if union == 1 else after)) if union else visible & same
    if "key_mask" in e:
        visible &= ~e["key_mask"].integers().part(1, 0, total).unsqueeze(1, 2).equals(0)
    if "block_row_indices" in e:
        size = e.attribute("sparse_block_size")
        layouts = _listed_blocks(e)
        by_head = layouts.take(e.op("Mod", np.arange(e.attribute("num_heads")), layouts.dim(0)))
        visible &= by_head.take(position // size, axis=1).take(key // size, axis=3).transpose(1, 0, 2, 3) > 0.0
    return visible


def _listed_blocks(e: Expansion) -> Term:
    """[layout, block row, block column], 1 where listed. Unused entries go to a spare column."""
    offsets, columns = e["block_row_indices"].integers(), e["block_col_indices"].integers()
    starts, ends = offsets.part(1, 0, -1), offsets.part(1, 1)
    layouts, blocks = starts.dim(0), starts.dim(1)
    longest = (ends - starts).op("ReduceMax").reshape(1).at_least(1)
    entry = starts.unsqueeze(2) + e.count(longest)
    entry = e.where(entry < ends.unsqueeze(2), entry, columns.dim(1))
    columns = columns.join(e.filled(blocks, [layouts, 1]), axis=1)
    listed = columns.op("GatherND", entry.unsqueeze(-1), batch_dims=1)
    ones = e.filled(1.0, [layouts, blocks, longest])
    return e.filled(0.0, [layouts, blocks, blocks + 1]).op("ScatterElements", listed, ones, axis=2)


def attend(e: Expansion, query: Term, keys: Term, values: Term, position: Term, visible: Term) -> tuple[Term, Term]:
    """Takes [batch, token, head, channel]. Returns the output, [batch, query, hidden], and `output_qk`."""
    heads, kv_heads = e.attribute("num_heads"), e.attribute("kv_num_heads")
    batch, queries, total = query.dim(0), query.dim(1), keys.dim(1)
    # The query heads of a group become more rows of one product, so that no KV head is repeated.
    by_group, by_head = (batch, kv_heads, queries * (heads // kv_heads)), (batch, heads, queries)

    query = query * float(scale) if (scale := e.attribute("scale", 0)) else query / query.dim(3).floats().op("Sqrt")
    scores = query.transpose(0, 2, 1, 3).reshape(*by_group, query.dim(3)).op("MatMul", keys.transpose(0, 2, 3, 1))
    scores = scores.reshape(*by_head, total)
    if (cap := float(e.attribute("softcap", 0))) > 0:
        scores = (scores / cap).op("Tanh") * cap
    if "attention_bias" in e:
        scores += e["attention_bias"].floats()
    if "relative_bias" in e:
        # The clamp is for hidden keys alone.
        index = (e.count(total) - position.unsqueeze(2) + total - 1).at_least(0).at_most(queries + total - 2)
        scores += e["relative_bias"].floats().take(index, axis=1).transpose(1, 0, 2, 3)
    weights = _softmax(e, e.where(visible, scores, -math.inf))

    # A key that nobody sees may hold NaN, which a weight of zero would not remove.
    seen = e.filled(visible.any(2), [batch, heads, 1, total]).reshape(batch, kv_heads, heads // kv_heads, total).any(2)
    values = e.where(seen.transpose(0, 1, 3, 2), values.transpose(0, 2, 1, 3), 0.0)
    output = weights.reshape(*by_group, total).op("MatMul", values).reshape(*by_head, values.dim(3))
    output = output.transpose(0, 2, 1, 3).reshape(batch, queries, values.dim(3) * heads)
    return output, weights if e.attribute("qk_output", 0) == 2 else e.where(visible, scores, 0.0)


def _softmax(e: Expansion, scores: Term) -> Term:
    """The sink is one more column. It also takes all the weight of a row that sees nothing, which so gives zeros."""
    sink: Term | float = 0.0 if e.attribute("smooth_softmax", -1) == 1 else -math.inf
    if "head_sink" in e:
        sink = e["head_sink"].floats().reshape(-1, 1, 1)
    column = e.where((~scores.equals(-math.inf)).any(3), sink, 0.0)
    return scores.join(column, axis=3).op("Softmax", axis=3).part(3, 0, -1)
