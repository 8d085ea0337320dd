"""Edits a decoder, in memory, for generating."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import find_logits
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError
from ort_attention.graph.builder import END, Builder
from ort_attention.graph.operators import named_inputs, our_nodes, set_input
from ort_attention.graph.reading import constant_of, operands, tidy

_PER_TOKEN = {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"}
_PROJECTIONS = {"MatMul", "MatMulNBits"}


def expose_logits(model: ir.Model, *, last_only: bool) -> ir.Value:
    """Replaces the logits with a float32 output, which is returned.

    The logits of a whole prompt can take gigabytes, and a fifth of its time, though only the last token's are needed.
    """
    logits, build = find_logits(model), Builder.of(model)
    shape, result = logits.shape, logits
    if shape is not None and len(shape) != 3:
        raise InputError(f"'{logits.name}' has shape {shape}, not [batch, tokens, vocabulary]")
    model.graph.outputs.remove(logits)
    if last_only and (head := _head(logits)):
        head[-1].replace_input_with(0, build("Slice", operands(head[-1])[0], [-1], [END], [1]))
        for node in head:
            node.outputs[0].shape = None
    elif last_only:
        result = build("Slice", logits, [-1], [END], [1])
    result = build("Cast", result, to=ir.DataType.FLOAT)
    result.dtype = ir.DataType.FLOAT
    model.graph.outputs.insert(0, result)
    tidy(model)
    return result


def _head(logits: ir.Value) -> list[ir.Node]:
    """The nodes from the logits back to the last projection, if each treats every token alike."""
    chain: list[ir.Node] = []
    value: ir.Value | None = logits
    while value is not None and (node := value.producer()) and len(value.uses()) == bool(chain):
        chain.append(node)
        if node.op_type in _PROJECTIONS:
            return chain
        variable = [x for x in node.inputs if (tensor := constant_of(x)) is None or len(tensor.shape) > 1]
        value = variable[0] if node.op_type in _PER_TOKEN and len(variable) == 1 else None
    return []


def drop_padding(model: ir.Model, signature: Signature) -> None:
    """One sequence has no padding, so our nodes need not read the mask."""
    mask = signature.find(Role.MASK)
    for node in our_nodes(model):
        if mask and named_inputs(node).get("key_mask") is mask.value:
            set_input(node, "key_mask", None)


def fix_sizes(model: ir.Model, signature: Signature, sizes: dict[Axis, int]) -> None:
    """Lets ONNX Runtime fold the arithmetic on these sizes, which would otherwise need copies from the host."""
    for entry in signature.inputs:
        dims = [sizes.get(axis, dim) if axis else dim for dim, axis in zip(entry.dims, entry.axes, strict=True)]
        entry.value.shape = ir.Shape(dims)
        # A mask that only gives its width need not be uploaded in every step.
        is_fixed_mask = entry.role == Role.MASK and entry.value.shape.is_static()
        if is_fixed_mask and all(node.op_type == "Shape" for node in entry.value.consumers()):
            model.graph.inputs.remove(entry.value)
            entry.value.const_value = ir.Tensor(np.ones(entry.shape(sizes), entry.dtype.numpy()), name=entry.name)
            model.graph.register_initializer(entry.value)
