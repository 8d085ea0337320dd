"""Reads the standard Attention node and com.microsoft's MultiHeadAttention as blocks.

What their attributes imply, such as a causal mask or a cache append, is spelled out in standard operators, so that it
is recognised just as it would be in any other graph.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Dim, static
from ort_attention.analysis.views import View
from ort_attention.graph.reading import MICROSOFT, attribute, op, operands, optional_input, optional_output
from ort_attention.passes.attention.matching.block import Block, find_term
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layout import Tokens, along_heads
from ort_attention.passes.report import Refusal

ATTENTION_NODES = ("Attention", f"{MICROSOFT}.MultiHeadAttention")
_STANDARD_ATTRIBUTES = {
    *("is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap", "softmax_precision"),
    *("left_window_size", "right_window_size"),
}
_MICROSOFT_ATTRIBUTES = {"mask_filter_value", "num_heads", "scale", "unidirectional"}


def check_known(node: ir.Node, inputs: int, outputs: int, attributes: AbstractSet[str]) -> None:
    """Later releases add slots and attributes, whose meaning we cannot guess."""
    unknown = [f"input {index}" for index, value in enumerate(node.inputs) if index >= inputs and value is not None]
    unknown += [f"output {index}" for index in range(outputs, len(node.outputs)) if optional_output(node, index)]
    unknown += [f"attribute '{name}'" for name in node.attributes if name not in attributes]
    if unknown:
        raise Refusal(
            f"{unknown[0]} of this {node.op_type} node has no counterpart in our operators",
            "export without it, or try a newer ort-attention",
        )


def _fixed_size(dim: Dim) -> int:
    if not (size := static(dim)):
        raise Refusal("the number or size of the heads is not fixed", "export with only the batch and lengths dynamic")
    return size


class _Speller:
    """Takes Q, K and V as [batch, head, token, channel]."""

    def __init__(self, context: Context, node: ir.Node, qkv: list[ir.Value], pasts: list[ir.Value | None]) -> None:
        self.context, self.survey, self.build, self.node = context, context.survey, context.build, node
        self.query, self.past = qkv[0], pasts[0]
        self.key, self.value = (
            new if past is None else self.build("Concat", past, new, axis=2)
            for new, past in zip(qkv[1:], pasts, strict=True)
        )
        self.dtype = self.survey.dtype(self.query)
        self.offsets: list[ir.Value] = []

    def columns(self) -> ir.Value:
        return self.build.count(self.build.dimension(self.key, 2))

    def lags(self, lengths: ir.Value | None = None) -> ir.Value:
        """How far each key lies behind each query. The queries follow the past, or end at `lengths`."""
        build, queries = self.build, self.build.dimension(self.query, 2)
        rows = build.unsqueeze(build.count(queries), 1)
        if self.past is not None:
            rows = build("Add", rows, build.dimension(self.past, 2))
        elif lengths is not None:
            rows = build("Add", rows, build("Sub", build("Reshape", lengths, [-1, 1, 1, 1]), queries))
        return build("Sub", rows, self.columns())

    def keep(self, condition: ir.Value, fill: float = -math.inf) -> None:
        zero, hidden = (self.build.constant(each, ir.DataType.FLOAT) for each in (0, fill))
        self.offsets.append(self.build("Where", condition, zero, hidden))

    def keep_first(self, lengths: ir.Value, fill: float = -math.inf) -> None:
        ends = self.build("Reshape", self.build.cast(lengths, ir.DataType.INT64), [-1, 1, 1, 1])
        self.keep(self.build("Less", self.columns(), ends), fill)

    def block(self, scale: float | None) -> Block:
        frame = self.context.frame
        batch, heads_dim, length, size_dim = self.survey.dims(self.query)
        _, kv_heads_dim, total, value_dim = self.survey.dims(self.value)
        heads, kv_heads, size, value_size = map(_fixed_size, (heads_dim, kv_heads_dim, size_dim, value_dim))
        if heads % kv_heads or self.survey.dims(self.key)[:3] != (batch, kv_heads_dim, total):
            raise Refusal("the shapes of Q, K and V do not fit together")
        queries, keys = Tokens.sampled(frame, batch, length), Tokens.sampled(frame, batch, total, keys=True)
        result = self.node.outputs[0]
        whole = queries.head_major if len(self.survey.dims(result)) == 4 else queries.token_major
        shared = along_heads(heads) // (heads // kv_heads)

        block = Block(
            anchor=self.node,
            queries=queries,
            keys=keys,
            heads=heads,
            head_size=size,
            value_size=value_size,
            query=queries.head_major(self.query, heads, size),
            key=keys.head_major(self.key, heads, size).moved(self.key, 1, shared),
            value=keys.head_major(self.value, heads, value_size).moved(self.value, 1, shared),
            output=whole(result, heads, value_size),
            scale=size**-0.5 if scale is None else scale,
        )
        scores = View(frame, result, (queries.entry, along_heads(heads), queries.position, keys.position))
        for offset in self.offsets:
            if (term := find_term(scores.operand(offset), queries, keys, heads)) is None:
                raise Refusal("the mask does not broadcast over the scores")
            block.terms.append(term)
        for index, twin in ((1, self.key), (2, self.value)):
            if (present := optional_output(self.node, index)) is not None:
                block.aliases[present] = twin
        return block


def _head_major(context: Context, value: ir.Value, heads: int) -> ir.Value:
    if len(context.survey.dims(value)) == 4:
        return value
    return context.build.transpose(context.build("Reshape", value, [0, 0, heads, -1]), (0, 2, 1, 3))


def _spell_standard_mask(speller: _Speller, mask: ir.Value) -> None:
    build, survey = speller.build, speller.survey
    is_boolean = survey.dtype(mask) == ir.DataType.BOOL
    if is_boolean:
        speller.keep(mask)
        mask = speller.offsets.pop()
    dims = survey.dims(mask)
    if dims[-1] != survey.dims(speller.key)[2]:
        if dims[-1] == 1:
            raise Refusal("runtimes disagree on whether a mask one key wide is padded or broadcast", "widen the mask")
        missing = build("Sub", build.dimension(speller.key, 2), build.dimension(mask, -1))
        pads = build.vector([0] * (2 * len(dims) - 1) + [missing])
        mask = build("Pad", build.cast(mask, ir.DataType.FLOAT), pads, build.constant(-np.inf, ir.DataType.FLOAT))
    speller.offsets.append(mask)


def _read_standard(context: Context, node: ir.Node) -> Block:
    check_known(node, 7, 4, _STANDARD_ATTRIBUTES)
    counts = [attribute(node, name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    qkv = [_head_major(context, value, heads) for value, heads in zip(operands(node), counts, strict=False)]
    speller, build = _Speller(context, node, qkv, [optional_input(node, index) for index in (4, 5)]), context.build
    if (mask := optional_input(node, 3)) is not None:
        _spell_standard_mask(speller, mask)
    if (lengths := optional_input(node, 6)) is not None:
        speller.keep_first(lengths)
    ahead = 0 if attribute(node, "is_causal", 0) else attribute(node, "right_window_size", -1)
    if ahead >= 0:
        speller.keep(build("Greater", speller.lags(lengths), -ahead - 1))
    if (behind := attribute(node, "left_window_size", -1)) >= 0:
        speller.keep(build("Less", speller.lags(lengths), behind + 1))

    block = speller.block(attribute(node, "scale"))
    block.softcap = attribute(node, "softcap", 0.0)
    if attribute(node, "softmax_precision") in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        block.types.add(ir.DataType(attribute(node, "softmax_precision")))
    if block.softcap < 0 or block.scale == 0:
        raise Refusal("runtimes disagree on a scale of 0 and on a negative softcap")
    if (scores := optional_output(node, 3)) is not None:
        stage = attribute(node, "qk_matmul_output_mode", 0)
        if (stage < 2 and block.terms) or (stage < 1 and block.softcap):
            raise Refusal(
                "the node outputs its scores from before the softcap or the mask, which the operator never stores",
                "drop that output, or set qk_matmul_output_mode to 2 or 3",
            )
        block.scores_output = (scores, 2 if stage == 3 else 1)
    return block


def _microsoft_operands(context: Context, node: ir.Node) -> list[ir.Value]:
    build, survey, heads = context.build, context.survey, attribute(node, "num_heads")
    qkv = []
    for value in filter(None, node.inputs[:3]):
        dims = survey.dims(value)
        if len(dims) == 5:  # packed, as [batch, token, head, which, channel]
            parts = (build("Gather", value, index, axis=3) for index in range(_fixed_size(dims[3])))
            qkv += [build("Reshape", part, [0, 0, -1]) for part in parts]
        else:
            qkv.append(value)
    if len(qkv) != 3:
        raise Refusal("this packing of Q, K and V is not one that MultiHeadAttention documents")
    if (bias := optional_input(node, 3)) is not None:
        start = 0
        for index, value in enumerate(qkv):
            if len(dims := survey.dims(value)) == 3:  # keys and values that come head-major have their bias already
                end = start + _fixed_size(dims[2])
                qkv[index], start = build("Add", value, build("Slice", bias, [start], [end])), end
    return [_head_major(context, value, heads) for value in qkv]


def _read_microsoft(context: Context, node: ir.Node) -> Block:
    check_known(node, 8, 3, _MICROSOFT_ATTRIBUTES)
    pasts = [optional_input(node, index) for index in (6, 7)]
    qkv = _microsoft_operands(context, node)
    speller, build = _Speller(context, node, qkv, pasts), context.build
    fill = attribute(node, "mask_filter_value", -10000.0)
    if (mask := optional_input(node, 4)) is not None:
        dims = context.survey.dims(mask)
        if len(dims) in (2, 3):
            speller.keep(build.unsqueeze(build.cast(mask, ir.DataType.BOOL), *range(1, 5 - len(dims))), fill)
        elif dims == context.survey.dims(speller.query)[:1]:
            speller.keep_first(mask, fill)
        else:
            raise Refusal(
                "key_padding_mask is neither a mask nor one length for each entry", "pass a [batch, keys] mask"
            )
    if (bias := optional_input(node, 5)) is not None:
        speller.offsets.append(bias)
    if attribute(node, "unidirectional", 0):
        if context.survey.dims(qkv[0])[2] != context.survey.dims(qkv[1])[2]:
            raise Refusal(
                "where the diagonal lies is undefined for keys of a length of their own", "pass a mask instead"
            )
        speller.keep(build("Greater", speller.lags(), -1))
    return speller.block(attribute(node, "scale") or None)


def read_node(context: Context, node: ir.Node) -> Iterator[Callable[[], Block]]:
    yield functools.partial(_read_standard if op(node) == "Attention" else _read_microsoft, context, node)
