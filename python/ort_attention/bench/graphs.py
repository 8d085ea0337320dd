"""A workload as a chain of fused operators, ours or ONNX Runtime's, or of the standard ones that exporters write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ort_attention import layouts
from ort_attention.bench.chain import ORT_DOMAIN, Chain
from ort_attention.bench.shapes import CACHE_BITS, SPARSE_BLOCK
from ort_attention.bench.workloads import CACHE_SCALES, Array, Workload
from ort_attention.graph.operators import schema

# Appends one copy of the call, given the name of its query, and names its output.
AddCall = Callable[[str], str]


def fused(workload: Workload, copies: int, domain: str) -> Chain:
    chain, shape = Chain(), workload.shape
    build = _rotary if shape.rotary else _paged if shape.page else _contiguous if shape.causal else _noncausal
    return _repeat(chain, workload, copies, build(chain, workload, domain))


def unfused(workload: Workload, copies: int) -> Chain:
    chain = Chain()
    build = _unfused_rotary if workload.shape.rotary else _unfused_attention
    return _repeat(chain, workload, copies, build(chain, workload))


def _repeat(chain: Chain, workload: Workload, copies: int, add_call: AddCall) -> Chain:
    query = _token_rows(workload, workload.query)
    # Each copy has a query of its own, or ONNX Runtime would merge those that have no other state.
    chain.outputs = [chain.keep(add_call(chain.input(query)), like=query) for _ in range(copies)]
    return chain


def _token_rows(workload: Workload, tokens: Array) -> Array:
    shape = workload.shape
    return tokens.reshape((shape.batch * shape.new, -1) if shape.page else (*tokens.shape[:2], -1))


def _new_keys_and_values(chain: Chain, workload: Workload) -> list[str]:
    return [chain.input(_token_rows(workload, workload.new_tokens(x))) for x in (workload.keys, workload.values)]


def _attributes(workload: Workload) -> dict[str, Any]:
    shape = workload.shape
    attributes: dict[str, Any] = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads}
    if shape.window:
        attributes["local_window_size"] = shape.window
    if shape.cache:
        attributes.update(k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR")
    return attributes


def _scales(chain: Chain, workload: Workload, after_absent: int) -> list[str]:
    if not workload.shape.cache:
        return []
    return [""] * after_absent + [chain.constant([CACHE_SCALES[workload.shape.cache]], np.float32)] * 2


def _rotary(chain: Chain, workload: Workload, domain: str) -> AddCall:
    shape = workload.shape
    others = chain.constant([shape.total - shape.new]), chain.input(workload.cos), chain.input(workload.sin)
    return lambda query: chain.add("RotaryEmbedding", query, *others, domain=domain)


def _noncausal(chain: Chain, workload: Workload, domain: str) -> AddCall:
    shape, new = workload.shape, _new_keys_and_values(chain, workload)
    if domain == ORT_DOMAIN:
        return lambda query: chain.add("MultiHeadAttention", query, *new, domain=domain, num_heads=shape.heads)
    op, inputs, attributes = workload.noncausal_node()
    others = [chain.input(inputs[name]) if name in inputs else "" for name in schema(op)["inputs"][3:]]
    while not others[-1]:  # an earlier build of the library knows fewer
        others.pop()
    return lambda query: chain.add(op, query, *new, *others, domain=domain, **_attributes(workload), **attributes)


def _contiguous(chain: Chain, workload: Workload, domain: str) -> AddCall:
    shape, attributes = workload.shape, _attributes(workload)
    new, pasts = _new_keys_and_values(chain, workload), [workload.past(x) for x in (workload.keys, workload.values)]
    total = chain.constant(shape.total, np.int32)
    if shape.sparse:
        op, attributes["sparse_block_size"] = "SparseAttention", SPARSE_BLOCK
        others = [*map(chain.input, layouts.to_csr(shape.block_mask())), total]
        others.append(chain.constant([shape.total] * shape.batch, np.int32))
    else:
        op = "GroupQueryAttention"
        others = [chain.constant([shape.total - 1] * shape.batch, np.int32), total, *_scales(chain, workload, 5)]
        if shape.cache:
            attributes["kv_cache_bit_width"] = CACHE_BITS[shape.cache]

    def add_call(query: str) -> str:
        caches = [chain.input(past) for past in pasts]
        return chain.add(op, query, *new, *caches, *others, domain=domain, in_place=caches, **attributes)

    return add_call


def _paged(chain: Chain, workload: Workload, domain: str) -> AddCall:
    """The pages are shuffled, as they are in a server that has run for a while."""
    shape, attributes = workload.shape, _attributes(workload)
    width = -(-shape.total // shape.page)
    table = np.random.default_rng(0).permutation(shape.batch * width)

    def paginate(past: Array) -> Array:
        rows = np.zeros((shape.batch, width * shape.page, shape.kv_heads, past.shape[-1]), past.dtype)
        rows[:, : shape.total] = past.transpose(0, 2, 1, 3)
        return rows.reshape(len(table), shape.page, *rows.shape[2:])[np.argsort(table)]

    new = _new_keys_and_values(chain, workload)
    pools = [paginate(workload.past(x)) for x in (workload.keys, workload.values)]
    lengths = np.arange(shape.batch + 1) * shape.new, [shape.total - shape.new] * shape.batch
    others = [chain.constant(x, np.int32) for x in (*lengths, table.reshape(shape.batch, width))]
    others += _scales(chain, workload, 6)
    if shape.cache == "int4":
        attributes.update(k_cache_dtype="int4", v_cache_dtype="int4")

    def add_call(query: str) -> str:
        caches = [chain.input(pool) for pool in pools]
        return chain.add("PagedAttention", query, *new, *caches, *others, domain=domain, in_place=caches, **attributes)

    return add_call


def _unfused_rotary(chain: Chain, workload: Workload) -> AddCall:
    shape = workload.shape
    cos, sin = (chain.input(np.tile(table[-shape.new :, None], 2)) for table in (workload.cos, workload.sin))

    def add_call(query: str) -> str:
        x = chain.add("Reshape", query, chain.constant(workload.query.shape))
        low, high = (
            chain.add("Slice", x, *(chain.constant([i]) for i in (start, start + shape.head_size // 2, 3)))
            for start in (0, shape.head_size // 2)
        )
        swapped = chain.add("Concat", chain.add("Neg", high), low, axis=3)
        rotated = chain.add("Add", chain.add("Mul", x, cos), chain.add("Mul", swapped, sin))
        return chain.add("Reshape", rotated, chain.constant([0, 0, -1]))

    return add_call


def _unfused_attention(chain: Chain, workload: Workload) -> AddCall:
    """The mask is an input, so building it, which a model does once for all its layers, is not timed."""
    shape, new = workload.shape, _new_keys_and_values(chain, workload)
    hidden = np.where(shape.visible(np.arange(shape.new)), np.float32(0), np.float32(-np.inf))
    mask = chain.input(hidden) if shape.causal else None

    def split_heads(tokens: str) -> str:
        heads = chain.add("Reshape", tokens, chain.constant([0, 0, -1, shape.head_size]))
        return chain.add("Transpose", heads, perm=[0, 2, 1, 3])

    def append_and_repeat(cache: Array, tokens: str) -> str:
        present = split_heads(tokens)
        if shape.causal:
            present = chain.add("Concat", chain.input(cache[:, :, : -shape.new]), present, axis=2)
            chain.keep(present, like=cache)
        grouped = chain.add("Unsqueeze", present, chain.constant([2]))
        repeated = chain.add("Expand", grouped, chain.constant([1, 1, shape.heads // shape.kv_heads, 1, 1]))
        return chain.add("Reshape", repeated, chain.constant([0, shape.heads, -1, shape.head_size]))

    def add_call(query: str) -> str:
        keys, values = map(append_and_repeat, (workload.keys, workload.values), new)
        dots = chain.add("MatMul", split_heads(query), chain.add("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = chain.add("Mul", dots, chain.constant(shape.head_size**-0.5, np.float32))
        scores = chain.add("Add", scores, mask) if mask else scores
        heads = chain.add("MatMul", chain.add("Softmax", scores, axis=-1), values)
        return chain.add("Reshape", chain.add("Transpose", heads, perm=[0, 2, 1, 3]), chain.constant([0, 0, -1]))

    return add_call
