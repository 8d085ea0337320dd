"""Small helpers for reading and extending a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

MICROSOFT = "com.microsoft"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def op(node: ir.Node | None) -> str:
    """A node's operator, with its domain in front unless that is the standard one."""
    if node is None:
        return ""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def node_name(node: ir.Node) -> str:
    return node.name or str(node.outputs[0].name)


def names_in(model: ir.Model) -> set[str]:
    named: list[ir.Node | ir.Value] = list(model.graph.all_nodes())
    named += [value for node in model.graph.all_nodes() for value in node.outputs]
    named += [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    return {each.name for each in named if each.name}


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if op(node) in ops else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def optional_output(node: ir.Node, index: int) -> ir.Value | None:
    """An output that something reads."""
    value = node.outputs[index] if index < len(node.outputs) else None
    return value if value is not None and (value.uses() or value.is_graph_output()) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def needs(node: ir.Node) -> list[ir.Value]:
    """A node's inputs and the results of its subgraphs."""
    return operands(node) + [value for graph in subgraphs(node) for value in graph.outputs]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read more of a value than its shape."""
    return [node for node in value.consumers() if op(node) not in ("Shape", "Size")]


def leaves_graph(value: ir.Value) -> bool:
    """Whether a value, or a copy of it, is an output."""
    copies = (node.outputs[0] for node in value.consumers() if op(node) in ("Identity", "Cast"))
    return value.is_graph_output() or any(map(leaves_graph, copies))


def ancestry(roots: Iterable[ir.Value], follow: Callable[[ir.Node], Iterable[ir.Value]] = needs) -> Iterator[ir.Value]:
    """`roots` and every value that `follow` leads to from them, each once."""
    stack = list(dict.fromkeys(roots))
    seen = set(stack)
    while stack:
        value = stack.pop()
        yield value
        if (node := value.producer()) is not None:
            for source in follow(node):
                if source not in seen:
                    seen.add(source)
                    stack.append(source)


def data_needs(node: ir.Node) -> list[ir.Value]:
    return [] if op(node) in ("Shape", "Size") else needs(node)


def in_order(root: ir.Value, done: Callable[[ir.Value], bool]) -> Iterator[ir.Value]:
    """The ancestors of `root` that are not `done`, sources first. The caller makes each one done."""
    stack = [root]
    while stack:
        value = stack[-1]
        if done(value):
            stack.pop()
            continue
        node = value.producer()
        pending = [source for source in needs(node) if not done(source)] if node is not None else []
        if pending:
            stack.extend(pending)
        else:
            yield stack.pop()


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node, still unread."""
    node = value.producer()
    if node is None:
        return value.const_value
    if op(node) != "Constant":
        return None
    ((name, held),) = node.attributes.items()
    if name == "value":
        return held.value
    if name.startswith(("value_int", "value_float")):
        return ir.tensor(np.array(held.value, np.int64 if "int" in name else np.float32))
    return None


class Builder:
    """Appends nodes to a graph, each distinct one once, so that layers share what they have in common."""

    def __init__(self, graph: ir.Graph, opset: int, taken: set[str]) -> None:
        self.graph = graph
        self.opset = opset
        self.nodes: dict[ir.Node, None] = {}  # in the order made
        self._taken = taken
        self._made: dict[object, ir.Value] = {}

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

    def __call__(self, op_type: str, *inputs: ir.Value | Sequence[int] | int, **attributes: Any) -> ir.Value:
        """One standard node. Plain integers among the inputs become int64 constants."""
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        key = (op_type, *values, repr(attributes))
        if key not in self._made:
            self._made[key] = self.node(op_type, values, attributes, 1, "").outputs[0]
        return self._made[key]

    def constant(self, data: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        with np.errstate(over="ignore"):
            array = np.array(data).astype(dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.node("Constant", [], {"value": ir.tensor(array)}, 1, "").outputs[0]
        return self._made[key]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self("Cast", value, to=int(dtype))

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        if not axes:
            return value
        return self("Unsqueeze", value, axes) if self.opset >= 13 else self("Unsqueeze", value, axes=list(axes))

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

    def count(self, size: ir.Value) -> ir.Value:
        """0, 1, ... up to an int64 [1] value."""
        return self("Range", 0, self("Gather", size, 0), 1)
