"""What the nodes that read an input say about the values and sizes that it takes."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.signature import Input
from ort_attention.graph.reading import attribute, constant_of

_PASS_THROUGH = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def compared_with(value: ir.Value) -> list[int]:
    found = []
    for node, index in value.uses():
        if node.op_type in _PASS_THROUGH and index == 0:
            found += compared_with(node.outputs[0])
        elif node.op_type == "Equal" and (tensor := constant_of(node.inputs[1 - index])) is not None:
            found += [int(tensor.numpy().item())] if tensor.size == 1 and tensor.dtype.is_integer() else []
    return found


def table_rows(value: ir.Value) -> int | None:
    """The rows of the smallest table that `value` is looked up in."""
    sizes = []
    for node, index in value.uses():
        if node.op_type in _PASS_THROUGH and index == 0:
            sizes.append(table_rows(node.outputs[0]))
        elif node.op_type.startswith("Gather") and index == 1 and (table := node.inputs[0]) is not None:
            if (source := table.producer()) and source.op_type in ("Cast", "DequantizeLinear"):
                table = source.inputs[0]
            if (tensor := constant_of(table)) is not None and len(tensor.shape):
                sizes.append(tensor.shape.numpy()[0])
    return min(filter(None, sizes), default=None)


def convolution_of(value: ir.Value) -> ir.Node | None:
    for node, index in value.uses():
        if node.op_type == "Conv" and index == 0:
            return node
        if (
            node.op_type in ("Cast", "Unsqueeze", "Transpose")
            and index == 0
            and (found := convolution_of(node.outputs[0]))
        ):
            return found
    return None


def _is_moved(value: ir.Value) -> bool:
    return any(node.op_type in ("Unsqueeze", "Transpose") for node in value.consumers())


def size_from_reader(entry: Input, index: int, extent: int) -> int | None:
    """The channels of an image or a spectrogram, or the width of a hidden state, from the weight that meets them."""
    if convolution := convolution_of(entry.value):
        if _is_moved(entry.value):  # a waveform or a spectrogram, with no axis of channels in second place
            return extent if index else 2
        weight = constant_of(convolution.inputs[1])
        channels = 3 if weight is None else weight.shape.numpy()[1] * attribute(convolution, "group", 1)
        return channels if index == 1 else extent
    for node, position in entry.value.uses():
        weight = constant_of(node.inputs[1]) if node.op_type == "MatMul" and position == 0 else None
        if weight is not None and index == len(entry.dims) - 1:
            return weight.shape.numpy()[0]
    return 3 if "channel" in str(entry.dims[index]) else None
