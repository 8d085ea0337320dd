"""Finds rotations on their own, where no attention tells which axis is which."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.rewrite.graphs import FLOATS, attribute, made_by, op, operands, readers
from ort_attention.rewrite.matching.context import Context
from ort_attention.rewrite.matching.layout import (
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
from ort_attention.rewrite.matching.rotary import Rotation, find_rotation
from ort_attention.rewrite.probing.survey import ONE, static
from ort_attention.rewrite.probing.views import RESHAPES, View, same

# By rank, the orders in which batch, heads and tokens may come before the channels.
_AXIS_ORDERS = {2: ["s"], 3: ["bs", "sn", "ns"], 4: ["bns", "bsn", "sbn"]}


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
        joins_pairs = op(after[0]) in RESHAPES and made_by(ends[-1], "Concat") is not None
        if after[0].graph is not node.graph or (
            op(after[0]) not in ("Concat", "Unsqueeze", "Cast") and not joins_pairs
        ):
            break
        ends.append(after[0].outputs[0])
    return ends[::-1]


def _readings(context: Context, value: ir.Value) -> Iterator[tuple[View, Tokens, int, int]]:
    """Each way to take a tensor as tokens with heads: its view, the tokens, the heads and their size."""
    dims = context.survey.dims(value)
    if not dims or not (width := static(dims[-1])):
        return
    if len(dims) == 3 and (node := made_by(value, "RotaryEmbedding")) and (count := attribute(node, "num_heads", 0)):
        tokens = Tokens.sampled(context.frame, *dims[:2])
        yield tokens.token_major(value, count, width // count), tokens, count, width // count
    for order in _AXIS_ORDERS.get(len(dims), []):
        named = dict(zip(order, dims, strict=False))
        if (heads := static(named.get("n", ONE))) and heads * width <= 2**20:
            tokens = Tokens.sampled(context.frame, named.get("b", ONE), named["s"])
            at = {"b": tokens.entry, "s": tokens.position, "n": along_heads(heads)}
            yield (
                View(context.frame, value, (*(at[axis] for axis in order), along_channels(width))),
                tokens,
                heads,
                width,
            )


def find_lone_rotation(context: Context, node: ir.Node, name: str) -> LoneRotation | None:
    survey = context.survey
    for end in _possible_ends(node):
        if (dtype := survey.dtype(end)) not in FLOATS:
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
            return LoneRotation(name, rotation, source.layout, result, heads, size, dtype, as_is)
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
