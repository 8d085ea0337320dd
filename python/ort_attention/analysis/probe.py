"""One pretended run of a graph. Shapes and data are worked out when asked for, and remembered."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from collections.abc import Set as AbstractSet

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import Facts, can_evaluate
from ort_attention.analysis.kernels import KERNELS
from ort_attention.analysis.shapes import RULES, Invalid, Shape, TooLarge, Unknown, infer_with_onnx, shape_slice
from ort_attention.graph.reading import attribute, in_order, op, operands

MAX_COMPUTED = 2**23  # elements of a tensor that a probe computes whole
MAX_CONSTANT = 2**26  # elements of a constant that it reads: a mask or a rotary table, never a projection


class Probe:
    def __init__(
        self, facts: Facts, opset: int, inputs: Mapping[ir.Value, Shape], pinned: AbstractSet[ir.Node] = frozenset()
    ) -> None:
        self.facts = facts
        self.opset = opset
        self.pinned = pinned  # elementwise nodes whose constant operand dictates the shape
        self._shapes: dict[ir.Value, Shape | Unknown] = dict(inputs)
        self._data: dict[ir.Value, np.ndarray] = {}
        self._cuts_activations = False  # whether a given value may stand between an opaque one and its cause
        self._named = {
            dim.value: size
            for value, shape in inputs.items()
            for dim, size in zip(value.shape or (), shape, strict=True)
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }

    def given(self, data: Mapping[ir.Value, np.ndarray]) -> Probe:
        """The same sizes, with these values set. What it computes is freed with it."""
        other = copy.copy(self)
        other._data = dict(data)
        other._cuts_activations = any(self.facts[value].opaque for value in data)
        return other

    def is_given(self, value: ir.Value) -> bool:
        return value in self._data

    def shape(self, value: ir.Value) -> Shape:
        if value not in self._shapes:
            for each in in_order(value, self._shapes.__contains__):
                self._infer(each)
        found = self._shapes[value]
        if isinstance(found, Unknown):
            raise found.with_traceback(None)
        return found

    def has_shape(self, value: ir.Value) -> bool:
        try:
            self.shape(value)
        except Unknown:
            return False
        return True

    def _infer(self, value: ir.Value) -> None:
        node = value.producer()
        if (constant := self.facts[value].constant) is not None:
            self._shapes[value] = constant.shape
            return
        if node is None:
            self._shapes[value] = Unknown(f"'{value.name}' has no declared shape, or is the state of a loop")
            return
        shapes: list[Shape] = []
        failure = Unknown(f"the shape of '{value.name}' depends on data")
        try:
            shapes = RULES.get(op(node), infer_with_onnx)(self, node)
        except Unknown as error:
            failure = error
        except (ValueError, IndexError, TypeError, ZeroDivisionError, OverflowError):
            failure = Invalid(node)
        for index, output in enumerate(node.outputs):
            if index < len(shapes):
                self._shapes[output] = shapes[index]
            else:
                declared = None if isinstance(failure, Invalid) else self._declared(output)
                self._shapes[output] = failure if declared is None else declared

    def _declared(self, value: ir.Value) -> Shape | None:
        if value.shape is None:
            return None
        sizes = [dim if isinstance(dim, int) else self._named.get(dim.value or "", -1) for dim in value.shape]
        return tuple(sizes) if min(sizes, default=0) >= 0 else None

    def data(self, value: ir.Value) -> np.ndarray:
        if value not in self._data:
            self._data[value] = self._compute(value)
        return self._data[value]

    def _compute(self, value: ir.Value) -> np.ndarray:
        shape, node, dtype = self.shape(value), value.producer(), self.facts[value].dtype
        constant = self.facts[value].constant
        if math.prod(shape) > (MAX_COMPUTED if constant is None else MAX_CONSTANT):
            raise TooLarge(f"'{value.name}' is too large to evaluate")
        if constant is not None:
            return constant.data
        if node is None:
            default = value.const_value
            return default.numpy() if default is not None and default.shape == shape else np.ones(shape, dtype.numpy())
        if op(node) in ("Shape", "Size"):
            source = self.shape(operands(node)[0])
            return np.array(shape_slice(node, source) if op(node) == "Shape" else math.prod(source), np.int64)
        if op(node) == "CastLike":
            return self.data(operands(node)[0]).astype(dtype.numpy())
        if not can_evaluate(node) or (self.facts[value].opaque and not self._cuts_activations):
            raise Unknown(f"'{value.name}' depends on the model's activations")
        if op(node) == "If":
            branch = "then_branch" if self.data(operands(node)[0]).item() else "else_branch"
            return self.data(attribute(node, branch).outputs[value.index()])
        result = apply(node, [each if each is None else self.data(each) for each in node.inputs])
        result = np.asarray(result[value.index()] if isinstance(result, list) else result)
        if result.shape != shape:
            raise Unknown(f"the shape of '{value.name}' depends on data")
        return result.astype(dtype.numpy(), copy=False)


def apply(node: ir.Node, inputs: list[np.ndarray | None]) -> np.ndarray:
    """Run one node. Masks overflow and divide by zero on purpose, so NumPy is told not to warn."""
    try:
        with np.errstate(all="ignore"):
            return KERNELS[node.op_type](node, *inputs)
    except (ValueError, IndexError) as error:
        raise Invalid(node) from error
    except (NotImplementedError, TypeError) as error:
        raise Unknown(f"{node.op_type} node '{node.name}' cannot be evaluated") from error
