"""Makes one AddNorm node of a norm, the residual connection before it and a projection's bias before that."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.norms import Norm, read_norm
from ort_attention.analysis.survey import static
from ort_attention.analysis.symbolic import Unknown
from ort_attention.graph.reading import FLOATS, ancestry, data_needs, made_by, operands
from ort_attention.passes.block.site import Site

_MAX_RANK = 8


def _repeats_over(site: Site, residual: ir.Value, source: ir.Value) -> bool:
    dims, whole = list(site.survey.dims(residual)), site.survey.dims(source)
    while len(dims) > 2 and dims[0] == 1:
        del dims[0]
    return len(dims) > 1 and tuple(dims) == whole[-len(dims) :]


def _with_bias(site: Site, norm: Norm) -> Norm:
    if norm.bias is not None or not site.is_private(norm.source):
        return norm
    source, bias = site.without_bias(norm.source)
    return replace(norm, source=source, bias=bias)


def _with_narrow_source(site: Site, norm: Norm) -> Norm:
    """The node adds a 16-bit input to a float32 residual with no Cast."""
    survey, node = site.survey, made_by(norm.source, "Cast")
    if node is None or survey.dtype(norm.source) != ir.DataType.FLOAT or not site.is_private(norm.source):
        return norm
    source = operands(node)[0]
    return replace(norm, source=source) if survey.dtype(source) in FLOATS and survey.has_dims(source) else norm


def _with_sum(site: Site, norm: Norm) -> Norm:
    survey, total = site.survey, norm.source
    node = made_by(total, "Add")
    if norm.residual is None and node and node.graph is site.graph and total not in site.replacements:
        # The deeper operand is the projection. The other may be one row of positions for the whole batch.
        for source, residual in (ordered := sorted(operands(node), key=survey.depth, reverse=True), ordered[::-1]):
            if not (survey.has_dims(source) and survey.has_dims(residual)):
                break
            if survey.dims(source) == survey.dims(total) and _repeats_over(site, residual, source):
                norm = replace(norm, source=source, residual=residual, total=total)
                break
    if norm.residual is None:
        return norm
    return _with_bias(site, _with_narrow_source(site, _with_bias(site, norm)))  # the bias may lie on either side


def _weight(site: Site, norm: Norm, dtype: ir.DataType, channels: int) -> tuple[ir.Value | None, float] | None:
    """The input and its offset. Gemma's 1 + w is exact only in float32, so a narrower type gets w."""
    if norm.factor == 1 and [site.survey.dtype(value) for value in norm.weights] in ([], [dtype]):
        return (site.as_vector(norm.weights[0], dtype) if norm.weights else None), 0.0
    if not all(map(site.is_frozen, norm.weights)) or (weight := norm.weight(site.survey, channels)) is None:
        return None
    offset = min((0.0, 1.0), key=lambda x: np.abs((weight - x).astype(dtype.numpy()).astype(float) + x - weight).max())
    return site.build.constant(weight - offset, dtype), offset


def _since(site: Site, result: ir.Value, source: ir.Value) -> set[ir.Value]:
    """`result`, and the values that lead to it from `source`."""
    depth = site.survey.depth
    return set(ancestry([result], lambda node: [each for each in data_needs(node) if depth(each) > depth(source)]))


def _is_read_elsewhere(site: Site, total: ir.Value, result: ir.Value) -> bool:
    own = {value.producer() for value in _since(site, result, total)}
    return total.is_graph_output() or any(node not in own for node in total.consumers())


def _fuse(site: Site, result: ir.Value) -> Norm | None:
    survey, dtype = site.survey, site.survey.dtype(result)
    norm = read_norm(survey, result, dtype, site.is_private) if dtype in FLOATS else None
    if norm is None or len(survey.dims(result)) > _MAX_RANK:
        return None
    # A residual stream may be in float32 where the rest is not.
    if (dtype := survey.dtype(norm.source)) not in (survey.dtype(result), ir.DataType.FLOAT):
        return None
    if norm.residual is not None and not _repeats_over(site, norm.residual, norm.source):
        return None
    if (weighting := _weight(site, norm, dtype, static(survey.dims(result)[-1]) or 0)) is None:
        return None
    whole = _with_sum(site, norm)
    vectors = {"bias": whole.bias, "shift": whole.shift}
    inputs = {"input": whole.source, "residual": whole.residual, "weight": weighting[0]}
    inputs |= {name: site.as_vector(value, dtype) for name, value in vectors.items() if value is not None}
    if survey.dtype(whole.source) != survey.dtype(result):
        inputs["output_like"] = site.build.constant(0, survey.dtype(result))
    attributes = {"epsilon": float(norm.epsilon), "rms": int(norm.rms)}
    attributes |= {"weight_offset": weighting[1]} if weighting[1] else {}
    totals = [whole.total] if whole.total is not None and _is_read_elsewhere(site, whole.total, result) else []
    site.add("AddNorm", inputs, attributes, result, *totals)
    return norm


def fuse_norms(site: Site) -> None:
    """From the last node back, so that a norm is taken with all that follows it."""
    inside: set[ir.Value] = set()
    for node in reversed(site.nodes):
        if (result := node.outputs[0]) in inside or not site.survey.facts[result].is_activation:
            continue
        try:
            norm = _fuse(site, result)
        except Unknown:
            continue
        if norm is not None:
            site.counts["norms"] += 1
            inside.update(_since(site, result, max(norm.source, norm.residual or norm.source, key=site.survey.depth)))
