"""Measures how far two sets of outputs are apart, on real tokens only."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.files.tensors import all_tensors
from ort_attention.graph.reading import all_nodes, attribute

Arrays = dict[str, np.ndarray]


class Limit(enum.IntEnum):
    """The columns of the tolerance table."""

    # One layer adds a few roundings of its type, or in float32 the order of long sums.
    LAYERS = 0
    # A whole model carries those through every later layer.
    MODEL = 1
    # A trained model can magnify them a hundredfold (SmolLM2: 1e-6 in its layers, 1.6e-4 whole). Where the weights are
    # the same and the layers were equal, the whole run is only there for what needs real values, such as an overflow.
    AFTER_LAYERS = 2


# The largest difference in an output, over its largest value.
_TOLERANCES = {
    "float32": (5e-5, 2e-4, 5e-3),
    "float16": (5e-3, 2e-2, 2e-2),
    "bfloat16": (4e-2, 1e-1, 1e-1),
    # An activation that is rounded to 8 bits turns the smallest difference into a whole step.
    "int8": (2e-2, 2e-1, 5e-1),
}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_INT8_ACCURACY_LEVEL = 4


def precisions(model: ir.Model) -> set[str]:
    """The keys of the tolerance table that the model computes in."""
    nodes = list(all_nodes(model))
    types = {value.dtype for value in (*model.graph.inputs, *model.graph.outputs)}
    types |= {attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    types |= {tensor.dtype for tensor in all_tensors(model)}
    found = {"float32", *(str(half.numpy()) for half in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if half in types)}
    for node in nodes:
        quantises_cache = attribute(node, "k_quant_type", "NONE") != "NONE"
        if node.op_type in _QUANTISERS or attribute(node, "accuracy_level") == _INT8_ACCURACY_LEVEL or quantises_cache:
            found.add("int8")
    return found


def default_tolerance(found: set[str], limit: Limit) -> float:
    return max(_TOLERANCES[precision][limit] for precision in found)


@dataclass(frozen=True)
class Difference:
    error: float
    output: str
    detail: str | None = None  # set where no number describes it


def has_answer(expected: np.ndarray) -> bool:
    return expected.dtype.kind in "OUS" or not expected.size or not np.isnan(expected).all()


def largest_difference(expected: Arrays, actual: Arrays, real: list[np.ndarray]) -> Difference | None:
    """None if there was nothing to compare. `real` holds [batch, tokens] masks of the positions that count."""
    differences = [_difference(name, values, actual.get(name), real) for name, values in expected.items()]
    return max(filter(None, differences), key=lambda difference: difference.error, default=None)


def _difference(
    name: str, expected: np.ndarray, actual: np.ndarray | None, real: list[np.ndarray]
) -> Difference | None:
    if actual is None:
        return Difference(np.inf, name, f"the second model has no output '{name}'")
    if actual.shape != expected.shape:
        return Difference(np.inf, name, f"'{name}' has shape {list(actual.shape)}, not {list(expected.shape)}")
    if expected.dtype.kind in "OUS":
        return Difference(0.0, name) if np.array_equal(expected, actual) else Difference(np.inf, name, "texts differ")
    counted = _real_elements(expected.shape, real)
    exact = expected.dtype.kind in "biu"
    wide = np.float64 if exact else np.float32
    expected, actual = expected[counted].astype(wide, copy=False), actual[counted].astype(wide, copy=False)
    # NaN is no answer to preserve. Masking constants must match, and must not set the scale for the rest.
    ordinary = np.abs(expected) < (np.inf if exact else 1e30)
    if not ordinary.all():
        huge = ~ordinary & ~np.isnan(expected)
        if not np.allclose(expected[huge], actual[huge], rtol=1e-2):
            return Difference(np.inf, name, f"'{name}' is infinite in other places")
        expected, actual = expected[ordinary], actual[ordinary]
    if not expected.size:
        return None
    if not np.isfinite(actual).all():
        return Difference(np.inf, name, f"'{name}' is NaN or infinite where it should not be")
    if exact and not np.array_equal(expected, actual):
        return Difference(np.inf, name, f"'{name}' differs in {np.count_nonzero(expected != actual)} places")
    return Difference(float(np.abs(expected - actual).max()) / max(float(np.abs(expected).max()), 1e-30), name)


def _real_elements(shape: tuple[int, ...], real: list[np.ndarray]) -> np.ndarray | tuple[()]:
    """Finds the batch and token axes by their sizes. Exporters disagree about the values at padded positions."""
    for mask in real:
        batch, tokens = mask.shape
        layout = [1] * len(shape)
        batch_axis = next((axis for axis in range(len(shape) - 1) if shape[axis] == batch), None)
        # From the back, since a count of heads may happen to equal the count of tokens.
        token_axes = [axis for axis in (*range(len(shape) - 2, -1, -1), len(shape) - 1) if axis >= 0]
        token_axis = next((axis for axis in token_axes if shape[axis] == tokens and axis != batch_axis), None)
        if len(shape) == 5 and shape[:2] == (2, batch):  # keys and values stacked
            batch_axis = 1
        if batch_axis is not None and token_axis is not None:
            layout[batch_axis], layout[token_axis] = batch, tokens
            return np.broadcast_to((mask if batch_axis < token_axis else mask.T).reshape(layout), shape)
        if mask.size in shape[:-1]:
            layout[shape.index(mask.size)] = mask.size
            return np.broadcast_to(mask.reshape(layout), shape)
    return ()
