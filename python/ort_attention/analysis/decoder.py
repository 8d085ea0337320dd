"""Tells whether a model is a text decoder, and which output holds its logits."""

from __future__ import annotations

import re

import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError
from ort_attention.graph.operators import named_inputs, our_nodes
from ort_attention.graph.reading import all_nodes, ancestry, data_needs, op, operands

_CHOICES = ("ReduceMax", "Max", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def check_decoder(signature: Signature, *, has_encoder: bool = False) -> None:
    if signature.find(Role.TOKENS) is None:
        raise InputError("the model takes no 'input_ids', so it is not a text decoder")
    for entry in signature.inputs:
        if has_encoder and Axis.ENCODER in entry.axes:
            continue
        unknown = any(isinstance(dim, str) and axis is None for dim, axis in zip(entry.dims, entry.axes, strict=True))
        unpaired = entry.role in (Role.PAST, Role.STATE) and entry.present is None
        wide_mask = entry.role == Role.MASK and len(entry.dims) != 2
        if entry.role in (Role.OTHER, Role.LENGTHS) or Axis.ENCODER in entry.axes or unknown or unpaired or wide_mask:
            raise InputError(f"only decoder-only text models can generate; this one also needs '{entry.name}'")


def find_logits(model: ir.Model) -> ir.Value:
    return next((value for value in model.graph.outputs if value.name == "logits"), model.graph.outputs[0])


def check_gives_logits(model: ir.Model) -> None:
    """An export for feature extraction takes the same inputs as one for generating."""
    output = find_logits(model)
    if re.search("hidden|embedding", output.name or ""):
        raise InputError(f"the model gives '{output.name}', not logits; export it for text generation")


def counts_the_mask(node: ir.Node) -> bool:
    """Whether it takes each length from the sum of the mask, and so expects padding on the right."""
    if node.op_type not in ("GroupQueryAttention", "SparseAttention") or len(node.inputs) < 6:
        return False
    if node.domain == "com.microsoft":
        return True
    lengths = [node.inputs[5 if node.op_type == "GroupQueryAttention" else 8]]
    for _ in range(6):
        sources = [source for value in lengths if value is not None and (source := value.producer())]
        if any(source.op_type == "ReduceSum" for source in sources):
            return True
        lengths = [value for source in sources if source.op_type != "Shape" for value in source.inputs]
    return False


def depends_on_the_call(model: ir.Model) -> bool:
    """Whether a token's result may depend on what else is in its call, as LongRoPE's on the largest position."""
    nodes = list(all_nodes(model))
    angles = [value for node in nodes if op(node) in ("Cos", "Sin") for value in operands(node)]
    angles += [v for node in our_nodes(model) for name, v in named_inputs(node).items() if name == "cos_cache"]
    sources = {op(value.producer()) for value in ancestry(angles, data_needs)}
    return any(op(node) == "If" for node in nodes) or not sources.isdisjoint(_CHOICES)
