"""Spells out the sequences that exporters make for split, unbind and stack, so that only tensors need following."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.builder import Builder
from ort_attention.graphs import attribute, constant_of, made_by, op, operands, optional_input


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


def _as_tensor_operators(build: Builder, node: ir.Node) -> ir.Value | None:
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


def spell_out_sequences(build: Builder) -> dict[ir.Value, ir.Value]:
    """Replacements for the tensors that `build.graph` takes from sequences of known make."""
    nodes = [node for node in build.graph if op(node) in ("ConcatFromSequence", "SequenceAt")]
    return {node.outputs[0]: new for node in nodes if (new := _as_tensor_operators(build, node)) is not None}
