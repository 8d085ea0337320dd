"""Writes the GroupQueryAttention or SparseAttention node of one layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.graph.operators import add_operator
from ort_attention.graph.reading import ancestry, data_needs
from ort_attention.passes.attention.matching.layer import Attention
from ort_attention.passes.attention.writing.checks import SizeChecks
from ort_attention.passes.attention.writing.lengths import Size, for_each_entry
from ort_attention.passes.attention.writing.masks import Parts, add_mask
from ort_attention.passes.attention.writing.tensors import Tensors
from ort_attention.passes.report import Layer, Refusal

INT32 = ir.DataType.INT32


@dataclass
class Written:
    layer: Layer
    replacements: dict[ir.Value, ir.Value]


class _Writer:
    def __init__(self, tensors: Tensors, checks: SizeChecks, attention: Attention) -> None:
        self.checks = checks
        self.tensors, self.lengths, self.survey, self.build = tensors, tensors.lengths, tensors.survey, tensors.build
        self.attention, self.block, self.found = attention, attention.block, attention.operands
        self.pattern, self.dtype = attention.mask.pattern, attention.operands.dtype
        self.is_sparse = self.pattern.blocks is not None
        self.parts = parts = Parts(attributes={"num_heads": self.block.heads, "kv_num_heads": self.found.kv_heads})
        self.inputs, self.attributes, self.absorbed = parts.inputs, parts.attributes, parts.absorbed

    def _total(self) -> Size:
        found, keys = self.found, self.block.keys.length
        if found.past is None or found.new is None:
            return self.lengths.size(keys, found.new[0].value if found.new else self.block.key.value)
        assert found.present is not None
        total = self.lengths.find(keys, found.present[0], lambda value: value not in (found.present or ()))
        if total is None:
            raise Refusal("the length of the cache cannot be worked out from the model's inputs")
        return total

    def add_operands(self, batch: Size) -> None:
        found, block, read = self.found, self.block, self.tensors.read
        if found.past is not None:
            self.inputs["past_key"], self.inputs["past_value"] = found.past
        if found.new is None:
            self.inputs["query"] = read(found.query, self.dtype)
            for name, size in (("key", block.head_size), ("value", block.value_size)):
                nothing = self.build("ConstantOfShape", self.build.vector([batch, 0, found.kv_heads * size]))
                self.inputs[name] = self.tensors.cast(nothing, ir.DataType.FLOAT, self.dtype)
            self.absorbed.append("stored keys")
            return
        layouts = (found.query, *found.new)
        is_packed = not block.factors and all(
            (each.value, each.axes) == (found.query.value, found.query.axes) for each in layouts
        )
        features = np.concatenate([each.features.ravel() for each in layouts])
        if is_packed and block.head_size == block.value_size and len(features) <= found.query.width:
            self.inputs["query"] = read(found.query, self.dtype, features)
            self.absorbed.append("packed QKV")
        else:
            for name, layout in zip(("query", "key", "value"), layouts, strict=True):
                self.inputs[name] = read(layout, self.dtype)

    def add_factors(self) -> None:
        """What varies by head, by query or by key alone moves from the scores onto Q or K."""
        build, block = self.build, self.block
        for term in block.factors:
            factor = self.tensors.cast(self.tensors.as_scores(term, block), self.survey.dtype(term.value), self.dtype)
            if "key" in term.axes:
                self.inputs["key"] = build("Mul", self.inputs["key"], build("Reshape", factor, [0, -1, 1]))
                continue
            heads = build("Reshape", self.inputs["query"], [0, 0, block.heads, block.head_size])
            scaled = build("Mul", heads, build.transpose(factor, (0, 2, 1, 3)))
            self.inputs["query"] = build("Reshape", scaled, [0, 0, block.heads * block.head_size])
        self.absorbed += ["varying scale"] * bool(block.factors)

    def add_norms_and_rotary(self) -> None:
        if self.found.norms:
            for prefix, norm in zip("qk", self.found.norms, strict=True):
                self.inputs[f"{prefix}_norm_weight"] = self.build.constant(norm.weight, self.dtype)
                self.attributes[f"{prefix}_norm_epsilon"] = norm.epsilon
            self.absorbed.append("Q/K norm")
        if self.found.rotations:
            rotation = self.found.rotations[0]
            self.inputs["cos_cache"] = self.tensors.table(rotation.cos, self.dtype)
            self.inputs["sin_cache"] = self.tensors.table(rotation.sin, self.dtype)
            self.attributes |= {"do_rotary": 1, "rotary_interleaved": int(rotation.interleaved)}
            self.absorbed.append("rotary")

    def add_scoring(self) -> None:
        block, found = self.block, self.found
        self.attributes["scale"] = float(found.scale)
        facts = {"head repetition": found.kv_heads < block.heads, "cache": found.present, "scale": found.scale != 1}
        self.absorbed += [name for name, holds in facts.items() if holds]
        if block.softcap:
            self.attributes["softcap"] = float(block.softcap)
            self.absorbed.append("softcap")
        if block.sinks is not None:
            self.inputs["head_sink"] = self.build.constant(block.sinks, self.dtype)
            self.absorbed.append("sinks")
        if block.scores_output:
            self.attributes["qk_output"] = block.scores_output[1]

    def add_lengths(self, batch: Size, total: Size) -> None:
        build = self.build
        operands = [self.found.query.value, *(self.found.past or ())]
        length = build.cast(self.checks.guarded(build.vector([total]), operands), INT32)
        self.inputs["total_sequence_length"] = length
        if self.is_sparse:
            self.inputs["key_total_sequence_lengths"] = build("Expand", length, build.vector([batch]))
        elif self.found.past:  # a CUDA graph needs a static cache, which replaces this
            last = build.cast(build("Sub", build.vector([total]), [1]), INT32)
            self.inputs["seqlens_k"] = build("Expand", last, build.vector([batch]))
        else:
            self.inputs["seqlens_k"] = for_each_entry(
                build, build.vector([total]), build.vector([batch]), less_one=True
            )
        if self.found.past and self.found.present:
            self.attributes["exact_total"] = 1

    def _check_no_cycle(self) -> None:
        present = set(self.found.present or ())
        depth = min((self.survey.depth(value) for value in present), default=None)

        def follow(node: ir.Node) -> list[ir.Value]:
            return [value for value in data_needs(node) if depth is not None and self.survey.depth(value) >= depth]

        if present & set(ancestry(self.inputs.values(), follow)):
            raise Refusal("the queries or the mask are computed from the updated cache")

    def write(self) -> Written:
        block, found = self.block, self.found
        batch, total = self.lengths.size(block.queries.batch, found.query.value), self._total()
        self.add_operands(batch)
        self.add_factors()
        self.add_norms_and_rotary()
        self.add_scoring()
        self.add_lengths(batch, total)
        add_mask(self.tensors, self.attention, self.parts)
        self._check_no_cycle()

        operator = "SparseAttention" if self.is_sparse else "GroupQueryAttention"
        outputs = 4 if block.scores_output else 3 if found.present else 1
        node = add_operator(self.build, operator, self.inputs, self.attributes, outputs)
        target = self.attention.output
        replacements = {target.value: self.tensors.write(node.outputs[0], self.dtype, target), **block.aliases}
        for index, size in ((1, block.head_size), (2, block.value_size)):
            if found.present:
                dims = [block.keys.batch, found.kv_heads, block.keys.length, size]
                self.tensors.describe(node.outputs[index], self.dtype, dims)
                replacements[found.present[index - 1]] = node.outputs[index]
            elif block.scores_output:
                node.outputs[index].name = ""
        if block.scores_output:
            replacements[block.scores_output[0]] = node.outputs[3]
        layer = Layer(
            name=self.attention.name,
            operator=operator,
            absorbed=tuple(self.absorbed),
            notes=tuple(self.parts.notes),
            window=self.pattern.window,
            block_size=self.pattern.block_size,
            max_length=self.survey.upper_bound(block.keys.length),
            premises=self.attention.mask.premises,
        )
        return Written(layer, replacements)


def write_attention(tensors: Tensors, checks: SizeChecks, attention: Attention) -> Written:
    return _Writer(tensors, checks, attention).write()
