"""Each way to compute a workload."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.chains import ORT_DOMAIN, Chain, Operand
from benchmarks.gpu.workloads import DEVICE, AttentionWorkload, RotaryWorkload
from benchmarks.masks import Masked
from ort_attention import layouts
from ort_attention.bench.shapes import CACHE_BITS, SPARSE_BLOCK
from ort_attention.bench.workloads import CACHE_SCALES
from ort_attention.graph.domain import DOMAIN, native

_TORCH_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@dataclass
class Contender:
    run: Callable[[], None]  # every node once; returns when the GPU is done
    outputs: list[Tensor]  # of the last node, each [batch, token, ...]; empty if there is no answer to check


def build(
    name: str, work: AttentionWorkload | RotaryWorkload, environment: Mapping[str, str], capture: bool
) -> Contender:
    """`name` is a peer that is not ours, or any other for ours under `environment`."""
    chain, domain = Chain(), ORT_DOMAIN if name == "ort" else DOMAIN
    if isinstance(work, RotaryWorkload):
        if name == "copy":
            return _copy(work, capture)
        outputs = _rotary(chain, work, domain)
    elif name in _TORCH_KERNELS:
        return _torch_attention(work, _TORCH_KERNELS[name], capture)
    else:
        attention = _attention if work.shape.causal else _noncausal
        outputs = [_unfused(chain, work) if name == "unfused" else attention(chain, work, domain)]
        # ONNX Runtime's SparseAttention synchronises, which a graph cannot hold.
        capture &= not (name == "ort" and work.shape.sparse)
    chain.start(environment, capture)
    return Contender(chain.run, outputs)


class TorchCalls:
    """Torch calls as a `Contender.run`. `result` is what they return."""

    def __init__(self, launch: Callable[[], Any], capture: bool = True) -> None:
        self._launch = self._step = launch  # kept, since a graph does not keep its inputs alive
        self.result = launch()
        if capture:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.result = launch()
            self._step = graph.replay

    def __call__(self) -> None:
        self._step()
        torch.cuda.synchronize()


def _int32(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _copy(work: RotaryWorkload, capture: bool) -> Contender:
    sources = list(torch.stack(work.operands, dim=1))
    targets = [torch.empty_like(source) for source in sources]
    return Contender(TorchCalls(lambda: list(map(Tensor.copy_, targets, sources)), capture), [])


def _rotary(chain: Chain, work: RotaryWorkload, domain: str) -> list[Tensor]:
    shape, outputs = work.shape, [torch.empty_like(operand) for operand in work.operands]
    ids = torch.arange(shape.new, device=DEVICE).repeat(shape.batch, 1)
    for node in range(work.nodes):
        sources, targets = [x[node] for x in work.operands], [x[node] for x in outputs]
        if shape.query_and_key and domain == DOMAIN:
            inputs = [sources[0], None, None, None, sources[1], work.angles]
            chain.add("RotaryEmbedding", inputs, targets, domain, num_heads=shape.heads)
            continue
        for source, target in zip(sources, targets, strict=True):
            chain.add("RotaryEmbedding", [source, ids, work.cos, work.sin], [target], domain)
    return [x[-1] for x in outputs]


def _torch_attention(work: AttentionWorkload, kernel: SDPBackend, capture: bool) -> Contender:
    """It reads a cache that already holds the new tokens, and so does less than the nodes do."""
    shape, keys, values = work.shape, work.keys, work.values
    if not shape.causal:  # there is no cache, so it reads what the nodes read
        keys, values = work.new_keys.transpose(2, 3), work.new_values.transpose(2, 3)

    def launch() -> list[Tensor]:
        with sdpa_kernel(kernel):
            return [
                torch.nn.functional.scaled_dot_product_attention(
                    q.transpose(1, 2), k, v, is_causal=shape.causal and shape.new > 1, enable_gqa=True
                )
                for q, k, v in zip(work.query, keys, values, strict=True)
            ]

    calls = TorchCalls(launch, capture)
    return Contender(calls, [calls.result[-1].transpose(1, 2)])


def _unfused(chain: Chain, work: AttentionWorkload) -> Tensor:
    """The standard operators at their best: no cache is concatenated, and no KV head is repeated."""
    shape, output = work.shape, torch.empty_like(work.query)
    scale = torch.full((1,), 1 / math.sqrt(shape.head_size), dtype=work.dtype, device=DEVICE)
    bias = work.causal_bias() if work.bias is None else work.bias

    def regroup(value: str, heads: int, width: int) -> str:
        return chain.add("Reshape", [value, np.array([shape.batch, heads, -1, width])])

    for node in range(work.nodes):
        query = chain.add("Transpose", [chain.add("Mul", [work.query[node], scale])], perm=[0, 2, 1, 3])
        keys = chain.add("Transpose", [work.keys[node]], perm=[0, 1, 3, 2])
        scores = chain.add("MatMul", [regroup(query, shape.kv_heads, shape.head_size), keys])
        weights = chain.add("Softmax", [chain.add("Add", [regroup(scores, shape.heads, shape.total), bias])], axis=-1)
        mixed = chain.add("MatMul", [regroup(weights, shape.kv_heads, shape.total), work.values[node]])
        chain.add("Transpose", [regroup(mixed, shape.heads, shape.head_size)], [output[node]], perm=[0, 2, 1, 3])
    return output[-1]


def _attributes(work: AttentionWorkload) -> dict[str, Any]:
    shape = work.shape
    options = {
        "do_rotary": int(shape.rotary_inside),
        "local_window_size": shape.window,
        "softcap": shape.softcap,
        "sparse_block_size": SPARSE_BLOCK if shape.sparse else 0,
    }
    attributes: dict[str, Any] = {name: value for name, value in options.items() if value}
    if shape.bias or not shape.causal:
        attributes["causal"] = 0
    if shape.cache:
        attributes |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
    if shape.cache and not shape.page:
        attributes["kv_cache_bit_width"] = CACHE_BITS[shape.cache]
    return attributes | {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads}


def _shared_inputs(work: AttentionWorkload) -> dict[str, Operand]:
    """What the three operators take after their caches, by name; each picks its own."""
    shape = work.shape
    inputs: dict[str, Operand] = {
        "total_sequence_length": np.array(shape.total, np.int32),
        "seqlens_k": _int32([shape.total - 1] * shape.batch),
        "key_total_sequence_lengths": _int32([shape.total] * shape.batch),
        "past_seqlens": _int32([work.past] * shape.batch),
        "cumulative_sequence_length": _int32([shape.new * entry for entry in range(shape.batch + 1)]),
        "attention_metadata": np.array([shape.new, shape.total, shape.total], np.int32),
        "attention_bias": work.bias,
        "head_sink": work.sinks,
        "q_norm_weight": work.norm_weight,
        "k_norm_weight": work.norm_weight,
    }
    if shape.rotary_inside:
        inputs |= {"cos_cache": work.cos, "sin_cache": work.sin}
    if shape.left_padding is not None:
        visible = torch.arange(shape.total, device=DEVICE) >= shape.left_padding
        inputs["key_mask"] = visible.long().repeat(shape.batch, 1)
    if shape.cache:
        inputs["k_scale"] = inputs["v_scale"] = torch.full((1,), CACHE_SCALES[shape.cache], device=DEVICE)
    if shape.sparse:
        inputs |= {name: _int32(part) for name, part in layouts.to_csr(shape.block_mask())._asdict().items()}
    return inputs


def _noncausal(chain: Chain, work: AttentionWorkload, domain: str) -> Tensor:
    output, shared = torch.empty_like(work.query), _shared_inputs(work)
    tokens = [x.flatten(-2) for x in (work.query, work.new_keys, work.new_values, output)]
    op, attributes = "GroupQueryAttention", _attributes(work)
    named = {name: shared[name] for name in ("seqlens_k", "total_sequence_length")}
    if isinstance(work.shape, Masked):
        op = "VarlenAttention" if work.shape.kind == "ragged" else op
        integers, more = work.shape.mask_inputs()
        named |= {name: _int32(x) if x.ndim else x for name, x in integers.items()}
        named["relative_bias"], attributes = work.relative_bias, attributes | more
    rest = [named.get(name) for name in native().operators()[op]["inputs"][3:]]
    for node in range(work.nodes):
        *inputs, result = (x[node] for x in tokens)
        if domain == ORT_DOMAIN:
            chain.add("MultiHeadAttention", inputs, [result], domain, num_heads=work.shape.heads)
        else:
            chain.add(op, [*inputs, *rest], [result], domain, **attributes)
    return output[-1]


def _attention(chain: Chain, work: AttentionWorkload, domain: str) -> Tensor:
    shape, output, shared = work.shape, torch.empty_like(work.query), _shared_inputs(work)
    op = "PagedAttention" if shape.page else "SparseAttention" if shape.sparse else "GroupQueryAttention"
    caches = [work.cache(work.keys), work.cache(work.values)]
    tokens = [x.flatten(-2) for x in (work.query, work.new_keys, work.new_values, output)]
    if shape.page:
        pages = shape.batch * shape.total // shape.page
        order = torch.from_numpy(np.random.default_rng(0).permutation(pages)).to(DEVICE)
        shared["block_table"] = order.argsort().int().reshape(shape.batch, -1)
        caches = [x.transpose(2, 3).reshape(work.nodes, pages, shape.page, shape.kv_heads, -1) for x in caches]
        caches = [x.index_select(1, order).contiguous() for x in caches]
        tokens = [x.flatten(1, 2) for x in tokens]
    rest = [shared.get(name) for name in native().operators()[op]["inputs"][5:]]
    for node in range(work.nodes):
        query, key, value, result, key_cache, value_cache = (x[node] for x in (*tokens, *caches))
        inputs = [query, key, value, key_cache, value_cache, *rest]
        chain.add(op, inputs, [result, key_cache, value_cache], domain, **_attributes(work))
    return output[-1]
