"""Lists what looks like attention and is neither fused nor refused, so that a report never passes over it.

This is a second, cruder look than the matchers', and nothing is rewritten because of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.reading import data_needs, node_name, readers
from ort_attention.passes.report import Layer, Refusal

_MOST_STEPS = 12  # between a product and its softmax
_NO_SOFTMAX = ("LinearAttention",)
_NEW_TENSORS = ("Conv", "Norm", "LSTM", "GRU")  # after these, a value is no longer the scores or the weights


def unnoticed_attention(model: ir.Model, left: Sequence[Layer]) -> list[Layer]:
    reported = {layer.name for layer in left}
    varying = {value for graph in model.graphs() for value in graph.inputs if not value.is_initializer()}
    for node in model.graph.all_nodes():
        if any(value in varying for value in node.inputs):
            varying.update(node.outputs)

    def joins_activations(node: ir.Node) -> bool:
        second = 3 if node.op_type in ("QLinearMatMul", "QGemm") else 1
        return len(node.inputs) > second and node.inputs[0] in varying and node.inputs[second] in varying

    def reaches_product(start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node | None]]) -> bool:
        front = {start}
        for _ in range(_MOST_STEPS):
            front = {other for node in front for other in neighbours(node) if other is not None}
            if any(_is_product(node) and joins_activations(node) for node in front):
                return True
            front = {n for n in front if not _is_product(n) and not any(word in n.op_type for word in _NEW_TENSORS)}
        return False

    found = []
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN or node_name(node) in reported:
            continue
        is_operator = "Attention" in node.op_type and not node.op_type.endswith(_NO_SOFTMAX)
        is_softmax = "Softmax" in node.op_type and node.op_type != "LogSoftmax"
        if is_operator or (
            is_softmax
            and reaches_product(node, lambda each: (value.producer() for value in data_needs(each)))
            and reaches_product(node, lambda each: (reader for value in each.outputs for reader in readers(value)))
        ):
            reason = f"it looks like attention, but the fuser does not follow this {node.op_type}"
            found.append(Refusal(reason, "fuse the model before it is optimised or quantised").about(node_name(node)))
    return found


def _is_product(node: ir.Node) -> bool:
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Einsum"))
