"""How far each output may differ: a floor by the types that it is computed in, and above that the measured noise."""

from __future__ import annotations

import enum
import functools

import numpy as np
import onnx_ir as ir

from ort_attention.graph.reading import all_nodes, attribute, constant_of, data_needs, operands, subgraphs
from ort_attention.verification.compare import Arrays, differences
from ort_attention.verification.copies import JITTER, jittered
from ort_attention.verification.host import RunError
from ort_attention.verification.projections import rounds_to_8_bits
from ort_attention.verification.runners import Rig, Runner

_NOISE_FACTOR = 4  # two samples of the same noise can be far apart
_HALF_TYPES = {ir.DataType.FLOAT16: "float16", ir.DataType.BFLOAT16: "bfloat16"}


class Limit(enum.IntEnum):
    """The columns of the tolerance table."""

    LAYERS = 0  # one layer adds a few roundings of its type, or in float32 the order of long sums
    MODEL = 1  # a whole model carries those through every later layer
    # Where the noise is not measured. A trained model can magnify a rounding a hundredfold.
    AFTER_LAYERS = 2


# The largest difference in an output, over its largest value.
_TOLERANCES = {
    "float32": (5e-5, 2e-4, 5e-3),
    "float16": (5e-3, 2e-2, 2e-2),
    "bfloat16": (4e-2, 1e-1, 1e-1),
    "8-bit cache": (2e-2, 2e-2, 5e-1),
    "int8": (2e-2, 2e-1, 5e-1),
}


def precisions_by_output(model: ir.Model) -> dict[str, frozenset[str]]:
    """For each output, the keys of the tolerance table that it is computed in."""
    found: dict[ir.Value, frozenset[str]] = {}
    # A function's nodes are not followed one by one.
    in_functions = {key for function in model.functions.values() for n in function.all_nodes() for key in _own(n)}

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            for inner in subgraphs(node):
                visit(inner)
            keys = _own(node).union(*(found.get(value, ()) for value in data_needs(node)))
            found.update(dict.fromkeys(node.outputs, keys))

    visit(model.graph)
    return {v.name or "": frozenset({"float32", *found.get(v, ()), *in_functions}) for v in model.graph.outputs}


def _own(node: ir.Node) -> frozenset[str]:
    values = [*operands(node), *node.outputs] if node.op_type != "Shape" else []
    types = {tensor.dtype if (tensor := constant_of(value)) is not None else value.dtype for value in values}
    keys = {name for dtype, name in _HALF_TYPES.items() if dtype in types or attribute(node, "to") == dtype}
    keys |= {"int8"} if rounds_to_8_bits(node) else set()
    return frozenset(keys | ({"8-bit cache"} if attribute(node, "k_quant_type", "NONE") != "NONE" else set()))


def precisions(model: ir.Model) -> set[str]:
    return {"float32", *(key for node in all_nodes(model) for key in _own(node))}


def default_tolerance(found: set[str] | frozenset[str], limit: Limit) -> float:
    return max(_TOLERANCES[precision][limit] for precision in found)


def floor(first: frozenset[str], second: frozenset[str], limit: Limit) -> float:
    """The first model's rounding to 8 bits is measured as its noise. Only a second that alone rounds gets a margin."""
    keys = (first | second) - (first & {"int8"})
    return default_tolerance(keys | ({"int8"} if "8-bit cache" in first ^ second else set()), limit)


class Noise:
    """How far errors of the size of a rounding move each output of a model."""

    def __init__(self, runner: Runner, rig: Rig, *, optimize: bool) -> None:
        self._runner = Runner(functools.partial(jittered, runner.model), rig, optimize=optimize)
        self.least: dict[str, float] = {}  # of the limits so far; within those, a call needs none of its own

    def limits(self, arrays: Arrays, expected: Arrays, real: list[np.ndarray]) -> dict[str, float]:
        limits: dict[str, float] = {}
        # A value near the edge between two codes crosses it in one of the two directions.
        for direction in (1, -1):
            try:
                moved = self._runner.run(arrays | {JITTER: np.array(direction, np.float32)})
            except RunError:
                continue
            for found in differences(expected, moved, real):
                limits[found.output] = max(limits.get(found.output, 0), _NOISE_FACTOR * found.error)
        self.least |= {name: min(limit, self.least.get(name, limit)) for name, limit in limits.items()}
        return limits
