"""Writes RotaryEmbedding nodes for the rotations that no attention node absorbed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ort_attention.graph.operators import add_operator
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.writing.attention import Written
from ort_attention.passes.attention.writing.lengths import Lengths
from ort_attention.passes.attention.writing.tensors import Tensors
from ort_attention.passes.report import Layer
from ort_attention.passes.rotary.lone import LoneRotation, find_angles


def _can_share_node(context: Context, lengths: Lengths, a: LoneRotation, b: LoneRotation) -> bool:
    depth = context.survey.depth
    # If both inputs come before both results, neither rotation waits for the other.
    independent = max(depth(each.source.value) for each in (a, b)) < min(depth(each.result.value) for each in (a, b))
    alike = (a.dtype, a.size, a.is_head_major) == (b.dtype, b.size, b.is_head_major)
    # The node checks that the batches are equal, so it is enough that the model declares them so.
    first, second = (lengths.declared(each.source.tokens.batch) or each.source.tokens.batch for each in (a, b))
    return independent and alike and first == second and a.rotation.turns_like(b.rotation, context)


def _pairs(context: Context, lengths: Lengths, rotations: Sequence[LoneRotation]) -> Iterator[list[LoneRotation]]:
    waiting = list(rotations)
    while waiting:
        first = waiting.pop(0)
        yield [first, waiting.pop(0)] if waiting and _can_share_node(context, lengths, first, waiting[0]) else [first]


def _write_node(context: Context, tensors: Tensors, group: list[LoneRotation], is_only_user: bool) -> Written:
    first, rotation = group[0], group[0].rotation
    inputs = {
        name: each.source.value if each.is_head_major else tensors.read(each.source, each.dtype)
        for name, each in zip(("input", "key"), group, strict=False)
    }
    # Tables that several nodes share are cheaper to compute once, outside.
    if is_only_user and (angles := find_angles(context, rotation)) is not None:
        inputs["angles"] = tensors.table(angles, ir.DataType.FLOAT)
    else:
        inputs["cos_cache"], inputs["sin_cache"] = (tensors.table(t, first.dtype) for t in (rotation.cos, rotation.sin))
    attributes = {"interleaved": int(rotation.interleaved), "num_heads": first.heads}
    attributes["rotary_embedding_dim"] = rotation.width
    node = add_operator(tensors.build, "RotaryEmbedding", inputs, attributes, len(group))

    replacements = {}
    for each, output in zip(group, node.outputs, strict=True):
        if each.is_head_major:
            tensors.describe(output, each.dtype, list(context.survey.dims(each.result.value)))
        replacements[each.result.value] = (
            output if each.is_head_major else tensors.write(output, each.dtype, each.result)
        )
    absorbed = ["rotary", *(["Q and K together"] * (len(group) - 1)), *(["cos and sin"] if "angles" in inputs else [])]
    return Written(Layer(first.name, "rotary", "RotaryEmbedding", tuple(absorbed)), replacements)


def write_rotations(context: Context, tensors: Tensors, rotations: Sequence[LoneRotation]) -> Iterator[Written]:
    groups = list(_pairs(context, tensors.lengths, rotations))
    keys = [context.survey.key(group[0].rotation.cos.layout.value) for group in groups]
    users = Counter(keys)
    for group, key in zip(groups, keys, strict=True):
        yield _write_node(context, tensors, group, users[key] == 1)
