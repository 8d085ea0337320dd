"""Gives an attention node the inputs and attributes that say which keys a query sees, and what is added to scores."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ort_attention.analysis.symbolic.expressions import Expr, Integer, as_poly, has_kind
from ort_attention.layouts import to_csr
from ort_attention.passes.attention.matching.biases import Formula
from ort_attention.passes.attention.matching.block import Term
from ort_attention.passes.attention.matching.layer import Attention
from ort_attention.passes.attention.writing.formulas import Formulas
from ort_attention.passes.attention.writing.tensors import Tensors

INT32, INT64, BOOL = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL


@dataclass
class Parts:
    """Of a node that is being written, and of its line in the report."""

    inputs: dict[str, ir.Value] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    absorbed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _MaskWriter:
    def __init__(self, tensors: Tensors, attention: Attention, parts: Parts) -> None:
        self.tensors, self.lengths, self.survey, self.build = tensors, tensors.lengths, tensors.survey, tensors.build
        self.attention, self.parts, self.mask = attention, parts, attention.mask
        self.reading, self.pattern = attention.mask.reading, attention.mask.pattern

    def _formulas(self, *axes: Integer) -> Formulas:
        return Formulas(self.lengths, self.attention.block.key.value, axes)

    def _for_each(self, token: Integer, expr: Expr, dtype: ir.DataType) -> ir.Value:
        """As [batch or 1, tokens]."""
        entry = self.reading.entry if self.reading.mentions(expr, self.reading.entry) else 0
        return self._formulas(entry, token).whole(expr, dtype)

    def _key_mask(self) -> ir.Value:
        reading, algebra, shown = self.reading, self.reading.algebra, self.pattern.key_mask
        if reading.mask is None:
            return self._formulas(reading.entry, reading.key).whole(shown, BOOL)
        source, own = self.tensors.shared(reading.mask.value), reading.mask_at(reading.key)
        dims, dtype = self.survey.dims(source), self.survey.dtype(source)
        flat = self.lengths.reshape(source, dims, [1, 1, *(dim for dim in dims if dim != 1)][-2:], source)
        if reading.mask.is_binary:
            self.parts.attributes["binary_key_mask"] = 1
            flat = flat if dtype in (INT32, INT64) else self.build.cast(flat, dtype := INT64)
            is_inverted = shown != algebra.at_least(as_poly(own), 1)
            return self.build("Sub", self.build.constant(1, dtype), flat) if is_inverted else flat
        if dtype in (INT32, INT64, BOOL) and shown == algebra.negation(algebra.equal(as_poly(own), 0)):
            return flat
        return Formulas(self.lengths, source, (reading.entry, reading.key), {own: flat})(shown, BOOL)

    def add_pattern(self) -> None:
        pattern, reading, parts = self.pattern, self.reading, self.parts
        if pattern.blocks is not None:
            parts.inputs |= {name: self.build.constant(each) for name, each in to_csr(pattern.blocks)._asdict().items()}
            parts.attributes["sparse_block_size"] = pattern.block_size
        else:
            parts.attributes["causal"] = int(pattern.causal)
        parts.absorbed += ["causal"] * pattern.causal
        if pattern.window:
            parts.attributes["local_window_size"] = pattern.window
            parts.absorbed.append(f"window {pattern.window}")
        elif not pattern.causal and (pattern.behind, pattern.ahead) != (None, None):
            reaches = {"left": pattern.behind, "right": pattern.ahead}
            reaches = {side: reach for side, reach in reaches.items() if reach is not None}
            parts.attributes |= {f"{side}_window_size": reach for side, reach in reaches.items()}
            parts.absorbed.append("window " + " and ".join(f"{reach} {side}" for side, reach in reaches.items()))
        parts.absorbed += [f"blocks of {pattern.block_size}"] * (pattern.blocks is not None)
        algebra = reading.algebra
        for name, bound in (("key_starts", pattern.starts), ("key_ends", pattern.ends)):
            if bound is not None:
                clipped = (
                    algebra.larger(algebra.smaller(bound, 2**31 - 1), -(2**31)) if has_kind(bound, "element") else bound
                )
                parts.inputs[name] = self._for_each(reading.query, clipped, INT32)
        parts.absorbed += ["key ranges"] * (pattern.starts is not None or pattern.ends is not None)
        if pattern.segments is not None:
            parts.inputs["query_segments"] = self._for_each(reading.query, pattern.segments[0], INT64)
            parts.inputs["key_segments"] = self._for_each(reading.key, pattern.segments[1], INT64)
            parts.attributes |= {"segment_union": pattern.segment_union} if pattern.segment_union else {}
            parts.absorbed.append("segments")
        if pattern.key_mask != 1:
            parts.inputs["key_mask"] = self._key_mask()
            parts.absorbed.append("padding")

    def _sum(self, terms: tuple[Term | Formula, ...]) -> ir.Value:
        addends = [
            (self._formulas(*term.axes).whole(term.expr, term.dtype), term.dtype)
            if isinstance(term, Formula)
            else (self.tensors.as_scores(term, self.attention.block), self.survey.dtype(term.value))
            for term in terms
        ]
        types = {dtype for _, dtype in addends}
        common = types.pop() if len(types) == 1 else ir.DataType.FLOAT
        values = [self.tensors.cast(value, dtype, common) for value, dtype in addends]
        total = functools.reduce(functools.partial(self.build, "Add"), values)
        return self.tensors.cast(total, common, self.attention.operands.dtype)

    def add_bias(self) -> None:
        parts, bias = self.parts, self.mask.bias
        if self.mask.relative_bias:
            parts.inputs["relative_bias"] = self._sum(self.mask.relative_bias)
            parts.absorbed.append("relative bias")
        if not bias:
            return
        total, terms = self._sum(bias), [term for term in bias if isinstance(term, Term)]
        if len(terms) == len(bias) and self.reading.keys != 1 and not any("key" in term.axes for term in terms):
            keys = self.lengths.size(self.reading.keys, self.attention.block.key.value)
            total = self.build("Expand", total, self.build.vector([keys]))
        parts.inputs["attention_bias"] = total
        if any("query" in term.axes for term in terms):
            parts.absorbed.append("bias")
            parts.notes.append("a bias, or a mask of no known kind, is still computed for every query and key")
        else:
            parts.absorbed.append("bias by key")


def add_mask(tensors: Tensors, attention: Attention, parts: Parts) -> None:
    writer = _MaskWriter(tensors, attention, parts)
    writer.add_pattern()
    writer.add_bias()
