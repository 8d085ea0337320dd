"""Finds the nodes that own a decoder's cache."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.signature import Signature
from ort_attention.errors import InputError
from ort_attention.graph.domain import DOMAIN


def cache_owners(model: ir.Model, goal: str) -> list[ir.Node]:
    """The GroupQueryAttention nodes that append to the cache. Refuses unless only they touch its content."""
    pasts = Signature(model).pasts
    if not pasts:
        raise InputError(f"{goal} needs a decoder that was exported with its cache")
    owners: dict[ir.Node, None] = {}
    for past in pasts:
        readers = [node for node in past.value.consumers() if node.op_type != "Shape"]
        fused = [
            (node.domain, node.op_type, node.graph) == (DOMAIN, "GroupQueryAttention", model.graph) for node in readers
        ]
        if fused != [True] or past.present not in [value.name for value in readers[0].outputs]:
            raise InputError(f"{goal} needs every layer fused into GroupQueryAttention, and '{past.name}' is not")
        owners[readers[0]] = None
    for present in (value for node in owners for value in node.outputs[1:3]):
        if any(reader.op_type != "Shape" for reader in present.consumers()):
            raise InputError(f"{goal} needs caches that no other node reads, and one reads '{present.name}'")
    return list(owners)
