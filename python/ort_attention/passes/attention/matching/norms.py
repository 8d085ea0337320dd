"""Recognises an RMS norm over a head's channels."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.analysis.norms import read_norm
from ort_attention.analysis.survey import Survey
from ort_attention.analysis.views import Array, View, compact, same
from ort_attention.passes.attention.matching.layout import along_channels


@dataclass(frozen=True, eq=False)
class Norm:
    unnormed: View
    weight: Array
    epsilon: float


def find_norm(survey: Survey, view: View, size: int, dtype: ir.DataType) -> Norm | None:
    if not view.at or view.dims[-1] != size or not same(view.at[-1], along_channels(size)):
        return None
    if any(compact(each).shape[2] > 1 for each in view.at[:-1]):
        return None
    norm = read_norm(survey, view.value, dtype)
    if norm is None or not norm.rms or norm.shift or norm.residual or (weight := norm.weight(survey, size)) is None:
        return None
    return Norm(view.operand(norm.source), weight, norm.epsilon)
