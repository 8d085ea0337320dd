"""Standard forms of the LinearAttention nodes that the fuser wrote."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import MICROSOFT, attribute, op, operands, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.linear import OPERATOR

_STANDARD_SINCE = 27


def linear_nodes(model: ir.Model) -> list[ir.Node]:
    """An exporter's own such nodes stay."""
    nodes = (node for node in model.graph.all_nodes() if op(node) == f"{MICROSOFT}.{OPERATOR}")
    return [node for node in nodes if (node.name or "").startswith("ort_attention/")]


def _step(root: Builder) -> ir.Graph:
    """The gated delta rule for one token, whose inputs are [batch, head, 1, channel]."""
    state, query, key, value, decay, beta = inputs = [
        ir.val(root.fresh_name("step"), ir.DataType.FLOAT) for _ in range(6)
    ]
    build = root.within(ir.Graph(inputs, [], nodes=[], name=root.fresh_name("delta_rule")))
    state = build("Mul", state, build("Exp", decay))
    change = build("Mul", beta, build("Sub", value, build("MatMul", key, state)))
    state = build("Add", state, build("MatMul", build.transpose(key, (0, 1, 3, 2)), change))
    for result in (state, build("MatMul", query, state)):
        result.dtype = ir.DataType.FLOAT
        build.graph.outputs.append(result)
    return build.graph


def expand_linear(model: ir.Model) -> None:
    root = Builder.of(model)
    for node in linear_nodes(model):
        if root.opset >= _STANDARD_SINCE:
            node.domain = ""
            continue
        assert isinstance(node.graph, ir.Graph)
        build, (*tokens, state, decay, beta) = root.within(node.graph), operands(node)
        shape = [0, 0, attribute(node, "kv_num_heads"), 1, -1]
        steps = [build.transpose(build("Reshape", each, shape), (1, 0, 2, 3, 4)) for each in (*tokens, decay, beta)]
        last, rows = build.node("Scan", [state, *steps], {"body": _step(root), "num_scan_inputs": 5}, 2, "").outputs
        result = build("Reshape", build.transpose(rows, (1, 0, 2, 3, 4)), [0, 0, -1])
        cleanup.replace(build, dict(zip(node.outputs, (result, last), strict=True)))
    tidy(model)
