"""Our operators' inputs by name. The lists come from the library, so there is no second copy."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from ort_attention import _native
from ort_attention.rewrite.graphs import Builder, optional_input
from ort_attention.rewrite.report import DOMAIN

ATTENTION_OPERATORS = ("GroupQueryAttention", "SparseAttention")


@functools.cache
def signature(operator: str) -> Mapping[str, list[str]]:
    return _native.operators()[operator]


def add_operator(
    build: Builder, operator: str, inputs: Mapping[str, ir.Value], attributes: dict[str, Any], outputs: int
) -> ir.Node:
    slots = signature(operator)["inputs"]
    assert set(inputs) <= set(slots)
    return build.node(operator, [inputs.get(name) for name in slots], attributes, outputs, DOMAIN)


def slot(node: ir.Node, name: str) -> int | None:
    names = signature(node.op_type)["inputs"]
    return names.index(name) if name in names else None


def named_input(node: ir.Node, name: str) -> ir.Value | None:
    index = slot(node, name)
    return None if index is None else optional_input(node, index)


def is_our_attention(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in ATTENTION_OPERATORS
