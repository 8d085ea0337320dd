"""Finds rotations on their own, where no attention tells which axis is which."""

from __future__ import annotations

from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import product, quotient, static
from ort_attention.analysis.views import View, same
from ort_attention.graph.reading import FLOATS, attribute, made_by, node_name, op, operands, readers
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layout import (
    Layout,
    Source,
    Stop,
    Tokens,
    along_channels,
    along_heads,
    fit,
    sources,
    walk_back,
)
from ort_attention.passes.rotary.matching import Rotation, find_rotation

# The orders in which batch, heads and tokens may come before the channels, by how many axes they take.
_AXIS_ORDERS = {1: ["s"], 2: ["bs", "sn", "ns"], 3: ["bns", "bsn", "sbn"]}
_MAX_WIDTH = 2**17  # of all heads together


@dataclass(frozen=True, eq=False)
class LoneRotation:
    name: str
    rotation: Rotation
    source: Layout
    result: Layout
    heads: int
    size: int
    dtype: ir.DataType
    is_head_major: bool  # both source and result, so that the node can take them as they are


def may_rotate(node: ir.Node) -> bool:
    """A cheap test for the heart of a rotation: a sum of two products."""
    is_sum = op(node) in ("Add", "Sub") and all(made_by(value, "Mul") for value in operands(node))
    return is_sum or op(node) == "RotaryEmbedding"


def _possible_ends(node: ir.Node) -> list[ir.Value]:
    """The values at which the rotation may be complete, latest first."""
    ends = [node.outputs[0]]
    while len(after := readers(ends[-1])) == 1 and len(ends) < 5 and not ends[-1].is_graph_output():
        if after[0].graph is not node.graph or op(after[0]) not in ("Concat", "Unsqueeze", "Cast"):
            break
        ends.append(after[0].outputs[0])
    return ends[::-1]


def _readings(context: Context, value: ir.Value) -> Iterator[tuple[View, Tokens, int, int]]:
    """Each way to take a tensor as tokens with heads: its view, the tokens, the heads and their size."""
    dims, frame = context.survey.dims(value), context.frame
    if len(dims) == 3 and (node := made_by(value, "RotaryEmbedding")) and (count := attribute(node, "num_heads", 0)):
        tokens = Tokens.sampled(frame, *dims[:2])
        if width := static(quotient(dims[2], count)):
            yield tokens.token_major(value, count, width), tokens, count, width
    for rank in (len(dims) - 1, len(dims) - 2):  # the channels may still be split into pairs
        for order in _AXIS_ORDERS.get(rank, []):
            named = dict(zip(order, dims, strict=False))
            heads, size = static(named.get("n", 1)), static(product(*dims[rank:]))
            if heads and size and heads * size <= _MAX_WIDTH:
                tokens = Tokens.sampled(frame, named.get("b", 1), named["s"])
                at = {"b": tokens.entry, "s": tokens.position, "n": along_heads(heads)}
                channels = frame.unravel(along_channels(size), dims[rank:])
                yield View(frame, value, (*(at[axis] for axis in order), *channels)), tokens, heads, size


def find_lone_rotation(context: Context, node: ir.Node, read: AbstractSet[ir.Value]) -> LoneRotation | None:
    """`read` are the values that the rewritten graph needs."""
    survey = context.survey
    for end in _possible_ends(node):
        if (dtype := survey.dtype(end)) not in FLOATS or end not in read:
            continue
        for view, tokens, heads, size in _readings(context, end):
            rotation = find_rotation(context, view, tokens, size, dtype)
            result = fit(view, tokens, (heads, size))
            if rotation is None or result is None or node not in rotation.nodes:
                continue
            stops = walk_back(survey, Stop(rotation.unrotated), dtype, scaled=False)
            if (source := next(sources(survey, stops, tokens, (heads, size), dtype), None)) is None:
                continue
            views = (view, *([] if source.layout.is_folded else [source.layout.view(tokens)]))
            as_is = sum(tokens.is_head_major(v, heads, size) and survey.dtype(v.value) == dtype for v in views) == 2
            return LoneRotation(node_name(node), rotation, source.layout, result, heads, size, dtype, as_is)
    return None


def find_angles(context: Context, rotation: Rotation) -> Source | None:
    """The float32 angles, if the tables are just their cosine and sine."""
    views = []
    for table, function in ((rotation.cos, "Cos"), (rotation.sin, "Sin")):
        node = made_by(table.layout.value, function)
        if node is None or table.scale < 0 or context.survey.dtype(table.layout.value) != ir.DataType.FLOAT:
            return None
        views.append(table.layout.view(table.layout.tokens).operand(operands(node)[0]))
    if not same(*map(context.fingerprints, views)):
        return None
    stops = walk_back(context.survey, Stop(views[0]), ir.DataType.FLOAT, scaled=False)
    shape = (1, int(np.size(rotation.cos.layout.features)))
    return next(sources(context.survey, stops, rotation.cos.layout.tokens, shape, ir.DataType.FLOAT, shared=True), None)
