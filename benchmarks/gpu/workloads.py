"""A row's data on the GPU, for each node of a chain, and the right answer."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from benchmarks.masks import Masked
from ort_attention.bench.shapes import Shape
from ort_attention.bench.workloads import CACHE_SCALES

DEVICE = "cuda"
CHECKED_TOKENS = 48


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [batch, token, head, channel]; the tables are [token, channel / 2]."""
    left, right = x.float().chunk(2, dim=-1)
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)


class Workload:
    """A tensor of which each node has its own has the chain as its first dimension."""

    def __init__(self, dtype: torch.dtype, nodes: int, tokens: int) -> None:
        self.dtype, self.nodes = dtype, nodes
        self.checked = torch.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS)).round().long().to(DEVICE)
        torch.manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=DEVICE)

    def make_tables(self, rows: int, head_size: int) -> None:
        frequencies = 10000.0 ** -(torch.arange(0, head_size, 2, device=DEVICE) / head_size)
        self.angles = torch.outer(torch.arange(rows, device=DEVICE).float(), frequencies)
        self.cos, self.sin = self.angles.cos().to(self.dtype), self.angles.sin().to(self.dtype)

    def expected(self) -> Tensor:
        """The last node's output for the checked tokens, [batch, token, head, channel] in float32."""
        raise NotImplementedError


class RotaryWorkload(Workload):
    def __init__(self, shape: Shape, dtype: torch.dtype, nodes: int) -> None:
        super().__init__(dtype, nodes, shape.new)
        self.shape = shape
        operand = nodes, shape.batch, shape.new, shape.heads * shape.head_size
        self.operands = [self.normal(*operand) for _ in range(1 + shape.query_and_key)]
        self.make_tables(shape.new, shape.head_size)

    def expected(self) -> Tensor:
        """The heads of K follow those of Q."""
        heads = torch.cat([operand[-1][:, self.checked] for operand in self.operands], dim=-1)
        return _rotate(heads.unflatten(-1, (-1, self.shape.head_size)), self.cos[self.checked], self.sin[self.checked])


class AttentionWorkload(Workload):
    def __init__(self, shape: Shape, dtype: torch.dtype, nodes: int) -> None:
        super().__init__(dtype, nodes, shape.new)
        self.shape, self.past = shape, shape.total - shape.new_keys
        self.query = self.normal(nodes, shape.batch, shape.new, shape.heads, shape.head_size)
        # Every token, the new ones included, as attention reads it.
        self.keys = self.normal(nodes, shape.batch, shape.kv_heads, shape.total, shape.head_size)
        self.values = torch.randn_like(self.keys)
        self.new_keys, self.new_values = (
            x[..., self.past :, :].transpose(2, 3).clone(memory_format=torch.contiguous_format)
            for x in (self.keys, self.values)
        )
        self.norm_weight = 1 + self.normal(shape.head_size) / 8 if shape.norm else None
        if shape.rotary_inside:
            self.make_tables(shape.total, shape.head_size)
        self.keys[..., self.past :, :] = self._transformed(self.new_keys, slice(self.past, None)).transpose(2, 3)
        self.sinks = self.normal(shape.heads) + 4 if shape.sinks else None
        self.bias = self.normal(1, shape.heads, shape.new, shape.total) + self.causal_bias() if shape.bias else None
        biased = isinstance(shape, Masked) and shape.kind == "relative bias"
        self.relative_bias = self.normal(shape.heads, 2 * shape.total - 1) if biased else None

    def _transformed(self, x: Tensor, positions: Tensor | slice) -> Tensor:
        """Queries or new keys, normed and rotated."""
        if self.norm_weight is not None:
            x = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], self.norm_weight.float(), eps=1e-6)
        return _rotate(x, self.cos[positions], self.sin[positions]) if self.shape.rotary_inside else x

    def causal_bias(self) -> Tensor:
        hidden = torch.full((self.shape.new, self.shape.total), -math.inf, dtype=self.dtype, device=DEVICE)
        return hidden.triu(self.past + 1)

    def _codes(self, x: Tensor) -> Tensor:
        x = x.to(torch.float32, copy=True).div_(CACHE_SCALES[self.shape.cache])
        if self.shape.cache == "fp8":
            return x.clamp_(-448, 448).to(torch.float8_e4m3fn)
        limit = 128 if self.shape.cache == "int8" else 8
        return x.round_().clamp_(-limit, limit - 1).to(torch.int8)

    def cache(self, tokens: Tensor) -> Tensor:
        """A fresh cache of `keys` or `values` that lacks the new tokens, so a node that does not append is wrong."""
        cache = self._codes(tokens) if self.shape.cache else tokens.clone()
        if self.shape.cache == "int4":
            nibbles = (cache + 8).to(torch.uint8)
            cache = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        cache.view(torch.uint8)[..., self.past :, :] = 0
        return cache

    def expected(self) -> Tensor:
        shape = self.shape
        query, keys, values = self.query[-1][:, self.checked].float(), self.keys[-1], self.values[-1]
        query = self._transformed(query, self.past + self.checked)
        if shape.cache:
            keys, values = (self._codes(x).float() * CACHE_SCALES[shape.cache] for x in (keys, values))
        by_group = shape.batch, shape.kv_heads, -1
        scores = query.transpose(1, 2).reshape(*by_group, shape.head_size) @ keys.float().mT
        scores = scores.reshape(shape.batch, shape.heads, -1, shape.total) / math.sqrt(shape.head_size)
        if shape.softcap:
            scores = shape.softcap * torch.tanh(scores / shape.softcap)
        if self.bias is not None:
            scores += self.bias[:, :, self.checked]
        if self.relative_bias is not None:
            scores += self.relative_bias[
                :, torch.arange(shape.total, device=DEVICE) - self.checked[:, None] + shape.total - 1
            ]
        scores = scores.masked_fill(torch.from_numpy(~shape.visible(self.checked.cpu().numpy())).to(DEVICE), -math.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if self.sinks is not None:
            total = torch.logaddexp(total, self.sinks.float()[:, None, None])
        weights = (scores - total).exp().nan_to_num()  # a padding row sees nothing
        output = weights.reshape(*by_group, shape.total) @ values.float()
        return output.reshape(shape.batch, shape.heads, -1, shape.head_size).transpose(1, 2)
