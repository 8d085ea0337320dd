"""Small edits and queries on graphs, shared by verification, generation and the cache rewrites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ort_attention.files.tensors import all_nodes
from ort_attention.library import DOMAIN, native


def our_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model) if node.domain == DOMAIN]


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


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None or found.is_ref() else found.value


def tidy(model: ir.Model) -> None:
    """Removes what no output needs, and puts the rest in order."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)


def drop_unused_inputs(model: ir.Model) -> None:
    for value in [value for value in model.graph.inputs if not value.uses() and not value.is_graph_output()]:
        model.graph.inputs.remove(value)


class Editor:
    """Appends nodes to a graph, under names that start with `prefix`. Call `tidy` afterwards."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self._count = 0

    def _name(self) -> str:
        self._count += 1
        return f"{self._prefix}/{self._count}"

    def constant(self, array: np.ndarray) -> ir.Value:
        tensor = ir.Tensor(array, name=self._name())
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Any], outputs: int = 1, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Integers and lists of them among the inputs become int64 constants."""
        values = [self.constant(np.array(x, np.int64)) if isinstance(x, int | list) else x for x in inputs]
        results = [ir.Value(name=self._name()) for _ in range(outputs)]
        self._graph.append(ir.node(op_type, values, attributes, domain=domain, outputs=results, name=self._name()))
        return results

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, **attributes)[0]
