"""Writes standard nodes as Python expressions, using only operators whose form has not changed since opset 14."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.graph.builder import END, Builder
from ort_attention.graph.operators import named_inputs
from ort_attention.graph.reading import attribute

# A Python int is an int64 constant, and a float a float32 one.
Operand: TypeAlias = "Term | float | list[int] | np.ndarray"


def _binary(op_type: str) -> Callable[[Term, Operand], Term]:
    return lambda self, other: self.op(op_type, other)


class Term:
    """A value in the graph. Lengths are int64 tensors of shape [1], so they broadcast and concatenate."""

    def __init__(self, scope: Expansion, value: ir.Value) -> None:
        self.scope, self.value = scope, value

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Term:
        return self.scope.op(op_type, self, *others, **attributes)

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __floordiv__, __mod__ = map(_binary, ("Div", "Mod"))  # of integers that are not negative
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__, equals, at_least, at_most = map(_binary, ("And", "Or", "Equal", "Max", "Min"))

    def __invert__(self) -> Term:
        return self.op("Not")

    def cast(self, dtype: ir.DataType) -> Term:
        return self if self.value.dtype == dtype else self.op("Cast", to=int(dtype))

    def floats(self) -> Term:
        return self.cast(ir.DataType.FLOAT)

    def integers(self) -> Term:
        return self.cast(ir.DataType.INT64)

    def dim(self, axis: int) -> Term:
        return self.op("Shape").take([axis])

    def has_rank(self, rank: int) -> Term | bool:
        """Decided here if the model says, and otherwise when it runs."""
        shape = self.value.shape
        return self.op("Shape").op("Shape").equals(rank) if shape is None else len(shape) == rank

    def reshape(self, *dims: Term | int) -> Term:
        return self.op("Reshape", self.scope.shape(*dims), allowzero=1)

    def transpose(self, *order: int) -> Term:
        return self.op("Transpose", perm=list(order))

    def unsqueeze(self, *axes: int) -> Term:
        return self.op("Unsqueeze", list(axes))

    def take(self, indices: Operand, axis: int = 0) -> Term:
        return self.op("Gather", indices, axis=axis)

    def part(self, axis: int, start: Term | int, stop: Term | int = END, step: int = 1) -> Term:
        return self.op("Slice", self.scope.shape(start), self.scope.shape(stop), [axis], [step])

    def join(self, *others: Operand, axis: int) -> Term:
        return self.op("Concat", *others, axis=axis)

    def any(self, *axes: int) -> Term:
        """Keeps the axes."""
        return self.floats().op("ReduceSum", list(axes)) > 0.0


class Expansion:
    """One of our nodes, and the place where the nodes that replace it go."""

    def __init__(self, node: ir.Node, build: Builder) -> None:
        self.node, self._build = node, build
        self._inputs = {name: Term(self, value) for name, value in named_inputs(node).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._inputs

    def __getitem__(self, name: str) -> Term:
        if name not in self._inputs:
            raise InputError(f"node {self.node.name!r} lacks its input {name}")
        return self._inputs[name]

    def __setitem__(self, name: str, value: Term) -> None:
        """Stands in for an input from here on. The node keeps its own."""
        self._inputs[name] = value

    def attribute(self, name: str, default: Any = None) -> Any:
        if (value := attribute(self.node, name, default)) is None:
            raise InputError(f"node {self.node.name!r} lacks its attribute {name}")
        return value

    def has_output(self, index: int) -> bool:
        return index < len(self.node.outputs) and bool(self.node.outputs[index].name)

    def _value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, Term):
            return operand.value
        return self._build.constant(operand, ir.DataType.FLOAT if isinstance(operand, float) else None)

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> Term:
        return Term(self, self._build(op_type, *map(self._value, operands), **attributes))

    def length(self, value: Term | int) -> Term:
        return value if isinstance(value, Term) else Term(self, self._value([value]))

    def shape(self, *dims: Term | int) -> Term:
        if all(isinstance(dim, int) for dim in dims):
            return Term(self, self._value(np.array(dims, np.int64)))
        return self.op("Concat", *map(self.length, dims), axis=0) if len(dims) > 1 else self.length(dims[0])

    def count(self, length: Term) -> Term:
        """0, 1, ..., length - 1."""
        return self.op("Range", 0, length.op("Squeeze", [0]), 1)

    def filled(self, value: Operand, dims: Sequence[Term | int]) -> Term:
        return self.op("Expand", value, self.shape(*dims))

    def where(self, condition: Term | bool, yes: Operand, no: Operand) -> Term:
        if isinstance(condition, bool):
            return Term(self, self._value(yes if condition else no))
        return self.op("Where", condition, yes, no)

    def restore_type(self, x: Term, name: str = "") -> Term:
        """From float32 to the type of the input `name`, or else of the first. The node is new, so it can be renamed."""
        like = self[name].value if name in self else self.node.inputs[0]
        assert like is not None
        if like.dtype:
            return Term(self, self._build.unshared("Cast", x.value, to=int(like.dtype)))
        return Term(self, self._build.unshared("CastLike", x.value, like))
