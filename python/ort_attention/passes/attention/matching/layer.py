"""Puts the matchers together: all that one attention node can absorb."""

from __future__ import annotations

import itertools
from collections.abc import Set as AbstractSet
from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.graph.reading import node_name, op
from ort_attention.passes.attention.matching.block import Block
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layout import Layout
from ort_attention.passes.attention.matching.masks import Mask, MaskReader
from ort_attention.passes.attention.matching.nodes import read_node
from ort_attention.passes.attention.matching.operands import Operands, find_operands, find_outputs
from ort_attention.passes.attention.matching.softmax import read_softmax
from ort_attention.passes.report import Premise, Refusal

_MAX_READINGS = 24


@dataclass(frozen=True, eq=False)
class Attention:
    name: str
    block: Block
    operands: Operands
    mask: Mask
    output: Layout


def _best_reading(context: Context, anchor: ir.Node, taken: AbstractSet[ir.Value]) -> tuple[Block, Operands]:
    """Where batch and heads share an axis, the true number of heads is the one that leads back to a projection."""
    readings = (read_softmax if op(anchor) == "Softmax" else read_node)(context, anchor)
    found, refusal = [], None
    for read in itertools.islice(readings, _MAX_READINGS):
        try:
            block = read()
            operands = find_operands(context, block, find_outputs(context, block)[0].layout.value, taken)
        except Refusal as error:
            refusal = refusal or error
            continue
        query = operands.query
        spans_axes = ("batch",) in query.axes and query.tokens.batch not in context.survey.dims(query.value)
        if query.has_features_last and not spans_axes:  # or the heads could pass for a part of the batch
            return block, operands
        found.append((block, operands))
    if not found:
        raise refusal or Refusal("the heads cannot be told from the batch")
    return found[0]


def find_attention(
    context: Context, masks: MaskReader, anchor: ir.Node, taken: AbstractSet[ir.Value], *, exact_padding: bool = False
) -> Attention:
    """`key_mask` changes what a decoder gives for padding tokens. With `exact_padding` the mask stays a bias then."""
    block, operands = _best_reading(context, anchor, taken)
    mask = masks.read(block)
    if exact_padding and (mask.skips_padding or (mask.bias and Premise.EMPTY_ROWS in mask.premises)):
        mask = masks.as_bias(block, block.terms)
    if not all(masks.is_redundant(block, mask, zeroed) for zeroed in block.zeroed):
        raise Refusal("the scores or weights of visible keys are changed", "mask by adding to the scores instead")
    output = next(
        output.layout
        for output in find_outputs(context, block)
        if output.zeroed is None or masks.is_redundant(block, mask, output.zeroed)
    )
    is_sparse = mask.pattern.blocks is not None
    if operands.norms and is_sparse:
        operands = find_operands(context, block, output.value, taken, with_norms=False)
    return Attention(node_name(anchor), block, operands, mask, output)
