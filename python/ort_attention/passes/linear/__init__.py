"""Gives linear-attention layers ONNX Runtime's own LinearAttention, its fastest operator for them."""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.survey import Survey
from ort_attention.analysis.symbolic import Unknown
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import MICROSOFT, op, operands, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.linear.delta_rule import DeltaRule, chunked_output, read_delta_rule
from ort_attention.passes.linear.sums import Sums
from ort_attention.passes.options import Options
from ort_attention.passes.report import Change
from ort_attention.runtime.installation import has_operator

__all__ = ["OPERATOR", "fuse_linear_attention"]

OPERATOR = "LinearAttention"
_SHARED_ATTRIBUTES = {"chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule"}
_FLOAT = ir.DataType.FLOAT  # the one type that it has on the CPU


def _write(build: Builder, survey: Survey, rule: DeltaRule, output: ir.Value) -> dict[ir.Value, ir.Value]:
    _, heads, _, size = survey.dims(rule.operands.value)
    query, key, value = (build("Reshape", build.transpose(x, (0, 2, 1, 3)), [0, 0, -1]) for x in rule.operands[:3])
    decay, beta = (build.transpose(each, (0, 2, 1)) for each in rule.operands[3:])
    attributes = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0, "update_rule": "gated_delta"}
    result, state = build.node(OPERATOR, [query, key, value, rule.state, decay, beta], attributes, 2, MICROSOFT).outputs
    result = build.transpose(build("Reshape", result, build.constant([0, 0, heads, size])), (0, 2, 1, 3))
    return {output: result} | ({} if rule.next_state is None else {rule.next_state: state})


def _chunked(build: Builder, replacements: dict[ir.Value, ir.Value]) -> list[DeltaRule]:
    found = {node: chunks for node in build.graph if (chunks := chunked_output(node))}
    if not found:
        return []
    survey, rules = Survey(build.graph, build.opset), []
    sums = Sums(survey, build.graph)
    for cut, chunks in found.items():
        with contextlib.suppress(Unknown):
            if survey.dtype(chunks) == _FLOAT:
                rules.append(read_delta_rule(sums, cut, chunks))
                replacements |= _write(build, survey, rules[-1], cut.outputs[0])
    return rules


def _standard(build: Builder, facts: Facts, replacements: dict[ir.Value, ir.Value]) -> list[ir.Node]:
    nodes = [node for node in build.graph if op(node) == OPERATOR and node.attributes.keys() <= _SHARED_ATTRIBUTES]
    nodes = [node for node in nodes if {facts[value].dtype for value in operands(node)} == {_FLOAT}]
    for node in nodes:
        attributes = {name: each.value for name, each in node.attributes.items()}
        moved = build.node(OPERATOR, node.inputs, attributes, 2, MICROSOFT)
        replacements |= dict(zip(node.outputs, moved.outputs, strict=False))
    return nodes


def fuse_linear_attention(model: ir.Model, options: Options) -> list[Change]:
    has_any = any(op(node) == OPERATOR or chunked_output(node) for node in model.graph.all_nodes())
    if options.attention_only or not has_any or not has_operator(MICROSOFT, OPERATOR):
        return []
    root, facts, count, rules = Builder.of(model), Facts(model.graph), 0, []
    for build in list(map(root.within, model.graphs())):
        replacements: dict[ir.Value, ir.Value] = {}
        rules += _chunked(build, replacements)
        count += len(_standard(build, facts, replacements))
        cleanup.replace(build, replacements)
    if not (count := count + len(rules)):
        return []
    model.opset_imports.setdefault(MICROSOFT, 1)
    tidy(model)
    summary = f"linear-attention layers that now need {MICROSOFT}.{OPERATOR}: {count}"
    if rules:
        summary += f"; they take any number of tokens, where the original took {rules[0].tokens} in a call"
    return [Change("linear attention", summary, count, "for an ONNX Runtime that lacks it, use --attention-only")]
