"""A graph seen in several scenarios at once: what agrees in all of them is taken to be fixed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.kernels import KERNELS
from ort_attention.analysis.scenarios import Probes, find_plan
from ort_attention.analysis.shapes import Unknown, shape_slice
from ort_attention.graph.reading import needs, op, operands

Dim = tuple[int, ...]  # one dimension's size in each scenario
SCENARIOS = 3
ONE: Dim = (1,) * SCENARIOS
_PICKS = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
_SMALL = 4096  # elements of a constant that is compared by content


def fixed(size: int) -> Dim:
    return (size,) * SCENARIOS


def static(dim: Dim) -> int | None:
    return dim[0] if len(set(dim)) == 1 else None


def product(*dims: Dim) -> Dim:
    return tuple(math.prod(sizes) for sizes in zip(ONE, *dims, strict=True))


def quotient(a: Dim, b: Dim) -> Dim | None:
    pairs = list(zip(a, b, strict=True))
    return tuple(x // y for x, y in pairs) if all(y and x % y == 0 for x, y in pairs) else None


def plus(a: Dim, b: Dim) -> Dim:
    return tuple(x + y for x, y in zip(a, b, strict=True))


class Survey:
    def __init__(self, inputs: Sequence[ir.Value], targets: Sequence[ir.Value], facts: Facts, opset: int) -> None:
        self.facts = facts
        self.probe_at = Probes(facts, opset)
        self.plan = find_plan(inputs, targets, self.probe_at)
        self.probes = [self.probe_at(self.plan, self.plan.scenario(index)) for index in range(SCENARIOS)]
        self._dims: dict[ir.Value, tuple[Dim, ...]] = {}
        self._fixed: dict[ir.Value, bool] = {}
        self._keys: dict[ir.Value, int] = {}
        self._meanings: dict[object, int] = {}

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        if value not in self._dims:
            shapes = [probe.shape(value) for probe in self.probes]
            if len({len(shape) for shape in shapes}) > 1:
                raise Unknown(f"the rank of '{value.name}' varies")
            self._dims[value] = tuple(zip(*shapes, strict=True))
        return self._dims[value]

    def dtype(self, value: ir.Value) -> ir.DataType:
        return self.facts[value].dtype

    def depth(self, value: ir.Value) -> int:
        return self.facts[value].depth

    def constant(self, value: ir.Value, limit: int = _SMALL) -> np.ndarray | None:
        """The data of a small value that is the same in every run."""
        if not self.facts[value].from_shapes:
            return None
        try:
            dims = self.dims(value)
            if any(static(dim) is None for dim in dims) or product(*dims)[0] > limit or not self._is_fixed(value):
                return None
            return self.probes[0].data(value)
        except Unknown:
            return None

    def _is_fixed(self, value: ir.Value) -> bool:
        """Agreeing in all scenarios proves it only for a size itself: `tokens == 1` agrees in them too."""
        node = value.producer()
        if node is None or not self.facts[value].sized:
            return True
        if value not in self._fixed:
            if self._holds_sizes(value):
                first, *others = (probe.data(value) for probe in self.probes)
                self._fixed[value] = all(np.array_equal(first, other) for other in others)
            else:
                self._fixed[value] = all(map(self._is_fixed, needs(node)[: 1 if op(node) == "CastLike" else None]))
        return self._fixed[value]

    def _holds_sizes(self, value: ir.Value) -> bool:
        """Whether a value's elements are only picked from shapes and constants."""
        node = value.producer()
        if node is None or not self.facts[value].sized or op(node) in ("Shape", "Size"):
            return True
        if op(node) == "Concat":
            return all(map(self._holds_sizes, operands(node)))
        source, *settings = operands(node)
        return op(node) in _PICKS and self._holds_sizes(source) and all(map(self._is_fixed, settings))

    def scalar(self, value: ir.Value) -> float | None:
        data = self.constant(value, limit=1)
        return None if data is None or data.size != 1 else float(data.astype(np.float64).item())

    def key(self, value: ir.Value) -> int:
        """Equal for values that are computed alike, such as the copies of one mask that each layer makes."""
        if value not in self._keys:
            self._keys[value] = self._meanings.setdefault(self._meaning(value), len(self._meanings))
        return self._keys[value]

    def _meaning(self, value: ir.Value) -> object:
        node = value.producer()
        if (constant := self.facts[value].constant) is not None:
            tensor = constant.tensor
            return (tensor.dtype, tensor.shape.numpy(), tensor.tobytes()) if tensor.size <= _SMALL else value
        if node is None:
            return value
        if op(node) == "Shape":
            return tuple(shape_slice(node, probe.shape(operands(node)[0])) for probe in self.probes)
        if op(node) not in KERNELS:
            return value
        attributes = [
            (name, each.value.tobytes() if each.type == ir.AttributeType.TENSOR else str(each.value))
            for name, each in node.attributes.items()
        ]
        inputs = [None if each is None else self.key(each) for each in node.inputs]
        return (node.op_type, self.dtype(value), value.index(), len(node.outputs), *attributes, *inputs)
