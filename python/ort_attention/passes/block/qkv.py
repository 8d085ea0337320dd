"""Gives an attention node Q, K and V as one packed projection, with their biases and norms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.norms import Norm, read_norm
from ort_attention.analysis.survey import static
from ort_attention.graph.operators import named_inputs, set_input
from ort_attention.graph.reading import attribute, made_by, operands, optional_output
from ort_attention.passes.block.projections import Columns, Merge, Merger, plan_merge, trace_columns
from ort_attention.passes.block.site import Site

_NAMES = ("query", "key", "value")
_COSTLY_WITH_A_BIAS = {"past_key", "cos_cache", "q_norm_weight", "head_sink", "qkv_bias"}


@dataclass(frozen=True, eq=False)
class Operands:
    node: ir.Node
    columns: list[Columns]  # of Q, K and V, or of all three
    can_pack: bool
    merge: Merge | None


def _head_norm(site: Site, columns: Columns, size: int, dtype: ir.DataType) -> tuple[Norm, np.ndarray] | None:
    norm = read_norm(site.survey, columns.source, dtype)
    if not norm or not norm.rms or norm.shift or norm.residual or site.survey.dims(columns.source)[-1] != size:
        return None
    weight = norm.weight(site.survey, size) if all(map(site.is_frozen, norm.weights)) else None
    return (
        (norm, weight) if weight is not None and columns.is_whole and site.survey.dtype(norm.source) == dtype else None
    )


def absorb_norms(site: Site, node: ir.Node) -> None:
    """A node that only changed its domain may still have the norms of Q and K in front of it."""
    survey, inputs = site.survey, named_inputs(node)
    if node.op_type != "GroupQueryAttention" or "key" not in inputs or {"q_norm_weight", "qkv_bias"} & set(inputs):
        return
    values, dtype = [inputs["query"], inputs["key"]], survey.dtype(inputs["query"])
    widths = [static(survey.dims(value)[-1]) or 0 for value in values]
    size = widths[0] // attribute(node, "num_heads")
    found = [_head_norm(site, trace_columns(site, v, w), size, dtype) for v, w in zip(values, widths, strict=True)]
    if not size or None in found:
        return
    for name, value, (norm, weight) in zip(_NAMES, values, filter(None, found), strict=False):
        source = norm.source
        while (node_before := made_by(source, "Reshape")) and survey.has_dims(operands(node_before)[0]):
            source = operands(node_before)[0]
        source = site.tensors.lengths.reshape(source, survey.dims(source), survey.dims(value), source)
        set_input(node, name, source)
        set_input(node, f"{name[0]}_norm_weight", site.build.constant(weight, dtype))
        node.attributes[f"{name[0]}_norm_epsilon"] = ir.AttrFloat32(f"{name[0]}_norm_epsilon", norm.epsilon)
    site.counts["norms"] += 2


def read_operands(site: Site, node: ir.Node) -> Operands | None:
    survey, inputs = site.survey, named_inputs(node)
    values = [inputs[name] for name in _NAMES if name in inputs]
    widths = [width for value in values if (width := static(survey.dims(value)[-1]))]
    if len(widths) < len(values) or not all(survey.facts[value].is_activation for value in values):
        return None
    columns = [trace_columns(site, value, width) for value, width in zip(values, widths, strict=True)]
    can_pack = len(set(widths[1:])) < 2 and len({survey.dims(value)[:-1] for value in values}) == 1
    is_needed = can_pack and _as_packed(columns) is None
    return Operands(node, columns, can_pack, plan_merge(site, {node}, columns) if is_needed else None)


def _as_packed(columns: list[Columns]) -> Columns | None:
    """If Q, K and V lie end to end in one tensor already."""
    first = columns[0]
    whole = Columns(first.source, np.concatenate([each.picked for each in columns]), first.width)
    return whole if whole.is_whole and all(each.source is first.source for each in columns) else None


def _takes_bias(node: ir.Node) -> bool:
    """Elsewhere the node would add it in a pass of its own, which gains nothing."""
    is_plain = not (
        _COSTLY_WITH_A_BIAS & set(named_inputs(node)) or attribute(node, "softcap") or optional_output(node, 1)
    )
    return node.op_type == "GroupQueryAttention" and is_plain and attribute(node, "smooth_softmax") != 1


def _fold_biases(site: Site, node: ir.Node) -> None:
    inputs = {name: value for name, value in named_inputs(node).items() if name in _NAMES}
    parts = {name: site.without_bias(v) if site.is_private(v) else (v, None) for name, v in inputs.items()}
    if not any(bias for _, bias in parts.values()):
        return
    dtype, biases = site.survey.dtype(inputs["query"]), []
    for name, (source, bias) in parts.items():
        set_input(node, name, source)
        zeros = np.zeros(static(site.survey.dims(source)[-1]) or 0)
        biases.append(site.build.constant(zeros, dtype) if bias is None else site.as_vector(bias, dtype))
    set_input(node, "qkv_bias", site.build("Concat", *biases, axis=0) if len(biases) > 1 else biases[0])
    site.counts["biases"] += 1


def write_operands(site: Site, found: Operands, merger: Merger) -> None:
    survey, node = site.survey, found.node
    packed, bias = None, None
    if found.merge is not None:
        packed, bias = merger.write(site, found.merge)
    elif found.can_pack and len(found.columns) > 1 and (whole := _as_packed(found.columns)):
        packed = whole.source
    if packed is not None:
        query = named_inputs(node)["query"]
        wanted = (*survey.dims(query)[:-1], sum(len(columns.picked) for columns in found.columns))
        packed = site.tensors.lengths.reshape(packed, survey.dims(packed), wanted, query)
        for name, value in zip(
            _NAMES, (packed if bias is None else site.build("Add", packed, bias), None, None), strict=True
        ):
            set_input(node, name, value)
        site.counts["projections"] += 1
    if _takes_bias(node):
        _fold_biases(site, node)
