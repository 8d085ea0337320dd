"""Finds the products of an activation with a weight, and the nodes that round an activation to 8 bits."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.graph.reading import attribute, constant_of, optional_input

_SMALLEST_WEIGHT = 16  # narrower products compute angles or positions
_INT8_ACCURACY_LEVEL = 4
# These round their first input, which is float32, as they run.
_DYNAMIC_QUANTISERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}


@dataclass(frozen=True)
class Projection:
    input: ir.Value
    output: ir.Value
    width: int
    dtype: ir.DataType
    weight: ir.TensorProtocol

    @property
    def adds_bias(self) -> bool:
        node = self.output.producer()
        index = node and {"Gemm": 2, "MatMulNBits": 5}.get(node.op_type)
        return bool(node and index and optional_input(node, index))


def projection_of(node: ir.Node) -> Projection | None:
    if node.op_type not in ("MatMul", "Gemm", "MatMulNBits", "MatMulInteger") or attribute(node, "transA"):
        return None
    x, value = node.inputs[:2]
    output, transposed, dtype = node.outputs[0], bool(attribute(node, "transB")), None
    while value is not None and (source := value.producer()) and source.op_type != "Constant":
        if source.op_type not in ("Cast", "DequantizeLinear", "Identity", "Transpose"):
            return None
        transposed ^= source.op_type == "Transpose"
        dtype = dtype or attribute(source, "to") or (source.op_type == "DequantizeLinear" and _type_of(source, 1))
        value = source.inputs[0]
    if x is None or (weight := constant_of(value)) is None:
        return None
    if node.op_type == "MatMulNBits":
        dtype = _type_of(node, 2)
        return Projection(x, output, attribute(node, "N"), dtype, weight) if dtype else None
    if len(weight.shape) != 2 or min(weight.shape.numpy()) < _SMALLEST_WEIGHT:
        return None
    width = weight.shape.numpy()[not transposed]
    if node.op_type == "MatMulInteger":
        return _dynamically_quantised(x, output, width, weight)
    dtype = ir.DataType(dtype or weight.dtype)
    return Projection(x, output, width, dtype, weight) if dtype.is_floating_point() else None


def _type_of(node: ir.Node, index: int) -> ir.DataType | None:
    tensor = constant_of(node.inputs[index])
    return None if tensor is None else tensor.dtype


def _dynamically_quantised(x: ir.Value, output: ir.Value, width: int, weight: ir.TensorProtocol) -> Projection | None:
    """DynamicQuantizeLinear, MatMulInteger, Cast and Mul together are one projection."""
    for op_type in ("Cast", "Mul"):
        if [reader.op_type for reader in output.consumers()] != [op_type]:
            return None
        output = output.consumers()[0].outputs[0]
    source = x.producer()
    if source is None or source.op_type != "DynamicQuantizeLinear" or source.inputs[0] is None:
        return None
    return Projection(source.inputs[0], output, width, ir.DataType.FLOAT, weight)


def rounds_to_8_bits(node: ir.Node) -> bool:
    if node.op_type == "QuantizeLinear":
        return constant_of(node.inputs[0]) is None
    return node.op_type in _DYNAMIC_QUANTISERS or attribute(node, "accuracy_level") == _INT8_ACCURACY_LEVEL


def activation_type(node: ir.Node) -> ir.DataType | None:
    """The type of the first input of a projection, a convolution or a quantiser. None for any other node."""
    if node.op_type in _DYNAMIC_QUANTISERS:
        return ir.DataType.FLOAT
    if node.op_type in ("QuantizeLinear", "Conv") and constant_of(node.inputs[0]) is None:
        return _type_of(node, 1)
    projection = projection_of(node)
    return projection.dtype if projection and projection.input is node.inputs[0] else None
