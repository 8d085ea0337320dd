"""Reads any graph, inlines its functions and removes what is dead in it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_attention.errors import InputError, first_cause

MICROSOFT = "com.microsoft"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def op(node: ir.Node | None) -> str:
    """A node's operator, with its domain in front unless that is the standard one."""
    if node is None:
        return ""
    return node.op_type if not node.domain else f"{node.domain}.{node.op_type}"


def node_name(node: ir.Node) -> str:
    return node.name or str(node.outputs[0].name)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of the main graph, of local functions and of their subgraphs."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if op(node) in ops else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None or found.is_ref() else found.value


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


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node, still unread."""
    if value is None or ((node := made_by(value, "Constant")) and "sparse_value" in node.attributes):
        return None
    if node and (tensor := attribute(node, "value")) is not None:
        return tensor  # onnx_ir would check its protocol, which takes a hundred times as long
    return ir.convenience.get_const_tensor(value)


def _definition(node: ir.Node, opset: int) -> int | None:
    """The opset in which a node's operator last changed."""
    known = onnx.defs.has(node.op_type, opset, node.domain)
    return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version if known else None


def inline_functions(model: ir.Model) -> None:
    """A function may import another opset than the model if its operators are the same in both."""
    if not model.functions:
        return
    for function in model.functions.values():
        for domain, own in function.opset_imports.items():
            common = model.opset_imports.setdefault(domain, own)
            nodes = (node for node in function.all_nodes() if node.domain == domain)
            if all(_definition(node, own) == _definition(node, common) for node in nodes):
                function.opset_imports[domain] = common
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise InputError(f"the model's local functions are not valid: {first_cause(error)}") from error


def remove_nodes(nodes: Collection[ir.Node]) -> None:
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    for node in nodes:
        if node.graph is not None:
            node.graph.remove(node)


def tidy(model: ir.Model) -> None:
    """Removes what no output needs, and puts the rest in order. Weights that are listed as inputs stay."""
    live = {value.producer() for value in ancestry(model.graph.outputs)}
    remove_nodes([node for node in model.graph.all_nodes() if node not in live])
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del graph.initializers[name]
    model.graph.sort()


def drop_unused_inputs(model: ir.Model) -> None:
    for value in [value for value in model.graph.inputs if not value.uses() and not value.is_graph_output()]:
        model.graph.inputs.remove(value)
