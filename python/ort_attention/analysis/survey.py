"""A graph's symbolic shapes, with what the matchers ask besides: types, constants, and which values are alike."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.kernels import KERNELS
from ort_attention.analysis.symbolic import Integer, Shapes
from ort_attention.analysis.symbolic.elements import shape_slice
from ort_attention.analysis.symbolic.expressions import divide
from ort_attention.analysis.symbolic.geometry import volume
from ort_attention.analysis.symbolic.interpreter import SMALL
from ort_attention.graph.reading import in_order, op, operands

Dim = Integer


def static(dim: Dim | None) -> int | None:
    return dim if isinstance(dim, int) else None


def product(*dims: Dim) -> Dim:
    return volume(dims)


def quotient(a: Dim, b: Dim) -> Dim | None:
    """If the division is exact."""
    whole, rest = divide(a, b) if b != 0 else (0, 1)
    return whole if rest == 0 else None


class Survey(Shapes):
    def __init__(self, graph: ir.Graph, opset: int, facts: Facts | None = None) -> None:
        super().__init__(graph, opset, facts)
        self._keys: dict[ir.Value, int] = {}
        self._meanings: dict[object, int] = {}

    def dtype(self, value: ir.Value) -> ir.DataType:
        return self.facts[value].dtype

    def depth(self, value: ir.Value) -> int:
        return self.facts[value].depth

    def scalar(self, value: ir.Value) -> float | None:
        data = self.constant(value, limit=1)
        return None if data is None or data.size != 1 else float(data.astype(np.float64).item())

    def key(self, value: ir.Value) -> int:
        """Equal for values that are computed alike, such as the copies of one mask that each layer makes."""
        if value not in self._keys:
            for each in in_order(value, self._keys.__contains__):
                self._keys[each] = self._meanings.setdefault(self._meaning(each), len(self._meanings))
        return self._keys[value]

    def _meaning(self, value: ir.Value) -> object:
        node = value.producer()
        if (constant := self.facts[value].constant) is not None:
            tensor = constant.tensor
            return (tensor.dtype, tensor.shape.numpy(), tensor.tobytes()) if tensor.size <= SMALL else value
        if node is not None and op(node) == "Shape" and self.has_dims(source := operands(node)[0]):
            return shape_slice(node, self.dims(source))
        if node is None or (op(node) not in KERNELS and op(node) not in ("DynamicQuantizeLinear", "MatMul")):
            return value
        attributes = [
            (name, each.value.tobytes() if each.type == ir.AttributeType.TENSOR else str(each.value))
            for name, each in node.attributes.items()
        ]
        inputs = [None if each is None else self.key(each) for each in node.inputs]
        return (node.op_type, self.dtype(value), value.index(), len(node.outputs), *attributes, *inputs)
