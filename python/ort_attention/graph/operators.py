"""Nodes of our operators, with their inputs by name. The names come from the library, so there is no second copy."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN, native
from ort_attention.graph.reading import all_nodes

# The model input that a static cache adds: int32 [1], the cache rows in use after the call (past plus new tokens).
LENGTH_INPUT = "used_cache_length"


@functools.cache
def schema(operator: str) -> Mapping[str, list[str]]:
    """The names of its `inputs`, `outputs` and `attributes`."""
    return native().operators()[operator]


def our_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model) if node.domain == DOMAIN]


def is_our_attention(node: ir.Node) -> bool:
    """Whether it is one of the two operators with a contiguous cache."""
    return node.domain == DOMAIN and node.op_type in ("GroupQueryAttention", "SparseAttention")


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    pairs = zip(schema(node.op_type)["inputs"], node.inputs, strict=False)
    return {name: value for name, value in pairs if value is not None}


def set_input(node: ir.Node, name: str, value: ir.Value | None) -> None:
    index = schema(node.op_type)["inputs"].index(name)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    while node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)


def add_operator(
    build: Builder, operator: str, inputs: Mapping[str, ir.Value], attributes: dict[str, Any], outputs: int
) -> ir.Node:
    slots = schema(operator)["inputs"]
    assert set(inputs) <= set(slots)
    return build.node(operator, [inputs.get(name) for name in slots], attributes, outputs, DOMAIN)
