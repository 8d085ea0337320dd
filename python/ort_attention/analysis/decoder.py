"""Tells whether a model is a text decoder, and which output holds its logits."""

from __future__ import annotations

import re

import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError


def check_decoder(signature: Signature) -> None:
    if signature.find(Role.TOKENS) is None:
        raise InputError("the model takes no 'input_ids', so it is not a text decoder")
    for entry in signature.inputs:
        unknown = any(isinstance(dim, str) and axis is None for dim, axis in zip(entry.dims, entry.axes, strict=True))
        unpaired = entry.role == Role.PAST and entry.present is None
        wide_mask = entry.role == Role.MASK and len(entry.dims) != 2
        if entry.role == Role.OTHER or Axis.ENCODER in entry.axes or unknown or unpaired or wide_mask:
            raise InputError(f"only decoder-only text models can generate; this one also needs '{entry.name}'")


def find_logits(model: ir.Model) -> ir.Value:
    return next((value for value in model.graph.outputs if value.name == "logits"), model.graph.outputs[0])


def check_gives_logits(model: ir.Model) -> None:
    """An export for feature extraction takes the same inputs as one for generating."""
    output = find_logits(model)
    if re.search("hidden|embedding", output.name or ""):
        raise InputError(f"the model gives '{output.name}', not logits; export it for text generation")
