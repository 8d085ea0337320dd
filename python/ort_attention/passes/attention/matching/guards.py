"""Recognises a test for rows of scores that are all -inf, by running it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import apply
from ort_attention.analysis.survey import Survey
from ort_attention.graph.reading import op, operands

_LOGIC = ("Cast", "Not", "Identity", "ReduceMax", "ReduceMin")


def empty_row_test(survey: Survey, condition: ir.Value, scores: ir.Value, key_axis: int) -> list[ir.Node]:
    """The nodes that compute `condition` from `scores`, if it holds in just the rows with no finite score."""
    nodes, value = [], condition
    while (node := value.producer()) is not None and op(node) in _LOGIC:
        nodes.append(node)
        value = operands(node)[0]
    if node is None or op(node) not in ("IsInf", "Equal") or node.inputs[0] is not scores:
        return []
    if op(node) == "Equal" and survey.scalar(operands(node)[1]) != -np.inf:
        return []
    nodes.append(node)

    # One row is empty and another partly so, among full ones along every axis.
    result = np.zeros((2,) * len(survey.dims(scores)), np.float32)
    result.flat[[0, 1, -1]] = -np.inf
    result = np.moveaxis(result, -1, key_axis)
    expected = np.isinf(result).all(axis=key_axis, keepdims=True)
    for node in reversed(nodes):
        result = apply(node, [result, *(survey.constant(each) for each in operands(node)[1:])])
    return nodes if np.array_equal(result, expected) else []
