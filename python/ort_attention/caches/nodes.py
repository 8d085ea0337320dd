"""Reads and sets the inputs of our nodes by name, and finds the nodes that own a decoder's cache."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.library import DOMAIN, native
from ort_attention.signature import Signature


def input_names(op_type: str) -> list[str]:
    return list(native().operators()[op_type]["inputs"])


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    pairs = zip(input_names(node.op_type), node.inputs, strict=False)
    return {name: value for name, value in pairs if value is not None}


def ordered_inputs(op_type: str, inputs: dict[str, ir.Value]) -> list[ir.Value | None]:
    names = input_names(op_type)
    return [inputs.get(name) for name in names[: max(map(names.index, inputs)) + 1]]


def set_input(node: ir.Node, name: str, value: ir.Value | None) -> None:
    index = input_names(node.op_type).index(name)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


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
