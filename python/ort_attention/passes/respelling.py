"""Respells what the matchers would not follow: sequences, a Softmax in parts, and a small quantised table."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.symbolic.interpreter import SMALL
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import attribute, constant_of, made_by, op, operands, optional_input


def _numbers(value: ir.Value | None) -> list[int] | int | None:
    tensor = constant_of(value)
    return None if tensor is None else tensor.numpy().tolist()


def _part(build: Builder, split: ir.Node, index: int) -> ir.Value | None:
    source, axis, given = operands(split)[0], attribute(split, "axis", 0), optional_input(split, 1)
    if given is None and not attribute(split, "keepdims", 1):
        return build("Gather", source, index, axis=axis)
    sizes = 1 if given is None else _numbers(given)
    sizes = [sizes] * (index + 1) if isinstance(sizes, int) else sizes
    if sizes is None or not 0 <= index < len(sizes):
        return None
    return build("Slice", source, [sum(sizes[:index])], [sum(sizes[: index + 1])], [axis])


def _without_sequences(build: Builder, node: ir.Node) -> ir.Value | None:
    listed = made_by(node.inputs[0], "SequenceConstruct")
    if op(node) == "ConcatFromSequence":
        axes = [attribute(node, "axis")] * attribute(node, "new_axis", 0)
        parts = [build.unsqueeze(part, *axes) for part in operands(listed)] if listed is not None else []
        return build("Concat", *parts, axis=attribute(node, "axis")) if parts else None
    if not isinstance(index := _numbers(node.inputs[1]), int):
        return None
    if listed is not None and -len(listed.inputs) <= index < len(listed.inputs):
        return build("Identity", operands(listed)[index])
    split = made_by(node.inputs[0], "SplitToSequence")
    return None if split is None else _part(build, split, index)


def _axes(node: ir.Node) -> list[int] | int | None:
    return list(attribute(node, "axes", ())) or _numbers(optional_input(node, 1))


def _as_softmax(build: Builder, node: ir.Node) -> ir.Value | None:
    """exp(x) over its sum along one axis."""
    power, divisor = made_by(node.inputs[0], "Exp"), node.inputs[1]
    restored = made_by(divisor, "Unsqueeze")
    total = made_by(restored.inputs[0] if restored else divisor, "ReduceSum")
    if power is None or total is None or total.inputs[0] is not node.inputs[0]:
        return None
    axes, keeps_axis = _axes(total), bool(attribute(total, "keepdims", 1))
    lines_up = (not keeps_axis and _axes(restored) == axes) if restored else keeps_axis
    # Before opset 13, Softmax also runs over all later axes.
    if not lines_up or not isinstance(axes, list) or len(axes) != 1 or (build.opset < 13 and axes != [-1]):
        return None
    return build.unshared("Softmax", operands(power)[0], axis=axes[0])


def _from_a_float_table(build: Builder, node: ir.Node) -> ir.Value | None:
    """Dynamic quantisation also takes the table of a relative bias."""
    moves = [node]
    while move := made_by(moves[-1].inputs[0], "Reshape", "Transpose", "Unsqueeze"):
        moves.append(move)
    lookup = made_by(moves[-1].inputs[0], "Gather")
    sources = [] if lookup is None else [operands(lookup)[0], *operands(node)[1:]]
    tensors = [tensor for value in sources if not value.is_graph_input() and (tensor := constant_of(value)) is not None]
    if lookup is None or len(tensors) < len(sources) or tensors[0].size > SMALL or attribute(node, "output_dtype"):
        return None
    table, scale, *zero = (tensor.numpy() for tensor in tensors)
    if table.dtype not in (np.int8, np.uint8) or scale.dtype != np.float32 or scale.size != 1:
        return None
    value = build.constant((table.astype(np.float32) - sum(each.item() for each in zero)) * scale.reshape(()))
    for move in (lookup, *moves[:0:-1]):
        attributes = {name: each.value for name, each in move.attributes.items()}
        value = build.unshared(move.op_type, value, *operands(move)[1:], **attributes)
    return value


_RULES = {
    "ConcatFromSequence": _without_sequences,
    "DequantizeLinear": _from_a_float_table,
    "Div": _as_softmax,
    "SequenceAt": _without_sequences,
}


def respell(build: Builder) -> dict[ir.Value, ir.Value]:
    """Replacements for values of `build.graph`."""
    nodes = [node for node in build.graph if op(node) in _RULES]
    return {node.outputs[0]: new for node in nodes if (new := _RULES[op(node)](build, node)) is not None}
