"""Adds standard nodes to a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

END = 2**63 - 1  # of a Slice that runs to the end

Operand = ir.Value | np.ndarray | Sequence[int] | int


def _names_in(model: ir.Model) -> set[str]:
    named: list[ir.Node | ir.Value] = list(model.graph.all_nodes())
    named += [value for node in model.graph.all_nodes() for value in node.outputs]
    named += [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return {each.name for each in named if each.name}


class Builder:
    """Appends nodes to a graph, each distinct one once, so that layers share what they have in common.

    The graph is then out of order, until `graphs.tidy`.
    """

    def __init__(self, graph: ir.Graph, opset: int, taken: set[str]) -> None:
        self.graph = graph
        self.opset = opset
        self.nodes: dict[ir.Node, None] = {}  # in the order made
        self._taken = taken
        self._made: dict[object, ir.Value] = {}

    @classmethod
    def of(cls, model: ir.Model) -> Builder:
        return cls(model.graph, model.opset_imports.get("", 0), _names_in(model))

    def within(self, graph: ir.Graph) -> Builder:
        """A builder for any graph of the same model, which shares no node with this one."""
        return Builder(graph, self.opset, self._taken)

    def fresh_name(self, stem: str) -> str:
        number = len(self._taken)
        while (name := f"ort_attention/{stem}_{number}") in self._taken:
            number += 1
        self._taken.add(name)
        return name

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], outputs: int, domain: str
    ) -> ir.Node:
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = self.fresh_name(op_type)
        values = [ir.Value(name=self.fresh_name(op_type.lower())) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        self.graph.append(node)
        self.nodes[node] = None
        return node

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """One standard node. Arrays and integers among the inputs become constants."""
        values = list(map(self._value, inputs))
        key = (op_type, *values, repr(attributes))
        if key not in self._made:
            self._made[key] = self.unshared(op_type, *values, **attributes)
        return self._made[key]

    def unshared(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """A node of its own, whose result may be renamed."""
        return self.node(op_type, list(map(self._value, inputs)), attributes, 1, "").outputs[0]

    def _value(self, operand: Operand) -> ir.Value:
        return operand if isinstance(operand, ir.Value) else self.constant(operand)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """By default an array keeps its type, and plain numbers are int64."""
        with np.errstate(over="ignore"):
            array = np.array(data).astype(getattr(data, "dtype", np.int64) if dtype is None else dtype.numpy())
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.unshared("Constant", value=ir.tensor(array))
        return self._made[key]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self("Cast", value, to=int(dtype))

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        if not axes:
            return value
        return self("Unsqueeze", value, axes) if self.opset >= 13 else self("Unsqueeze", value, axes=list(axes))

    def squeeze(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Squeeze", value, [axis]) if self.opset >= 13 else self("Squeeze", value, axes=[axis])

    def sum(self, value: ir.Value, axis: int) -> ir.Value:
        if self.opset >= 13:
            return self("ReduceSum", value, [axis], keepdims=0)
        return self("ReduceSum", value, axes=[axis], keepdims=0)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self("Transpose", value, perm=list(order))

    def dimension(self, value: ir.Value, axis: int) -> ir.Value:
        """One dimension, as int64 [1]."""
        return self("Gather", self("Shape", value), [axis])

    def vector(self, parts: Sequence[ir.Value | int]) -> ir.Value:
        """Numbers and int64 [1] values, joined."""
        if all(isinstance(part, int) for part in parts):
            return self.constant(list(parts))
        values = [self.constant([part]) if isinstance(part, int) else part for part in parts]
        return values[0] if len(values) == 1 else self("Concat", *values, axis=0)

    def measure(self, node: ir.Node, dims: Sequence[ir.Value | int]) -> ir.Value:
        """What a Shape or a Size node gives for a tensor of these sizes."""
        if node.op_type == "Size":
            return self("ReduceProd", self.vector(dims), keepdims=0)
        return self.vector(dims[node.attributes.get_int("start") : node.attributes.get_int("end")])

    def count(self, size: ir.Value) -> ir.Value:
        """0, 1, ... up to an int64 [1] value."""
        return self("Range", 0, self("Gather", size, 0), 1)
