"""What holds for a value at any input size: its type, its depth and what its data depends on."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ort_attention.analysis.kernels import KERNELS
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.reading import attribute, constant_of, in_order, needs, op, operands, optional_input, subgraphs

Type = ir.DataType


def can_evaluate(node: ir.Node | None) -> bool:
    return op(node) in KERNELS or op(node) == "If"


class Constant:
    """An initializer or a Constant node's tensor, read only if something asks for its data."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self.tensor = tensor
        self.shape: tuple[int, ...] = tuple(tensor.shape.numpy())

    @functools.cached_property
    def data(self) -> np.ndarray:
        return self.tensor.numpy()


class Fact(NamedTuple):
    dtype: ir.DataType
    depth: int  # the longest path from an input, so a value is deeper than all that it needs
    inputs: frozenset[ir.Value] = frozenset()  # those whose data, not just shape, it depends on
    sized: bool = False  # depends on a shape
    opaque: bool = False  # depends on an operator that we cannot evaluate: an activation, as a rule
    constant: Constant | None = None

    @property
    def from_shapes(self) -> bool:
        """Whether the input sizes alone decide the value."""
        return not self.inputs and not self.opaque

    @property
    def is_activation(self) -> bool:
        """Whether it depends on what the model is asked, and not only on weights that a caller may override."""
        return self.opaque or any(value.const_value is None for value in self.inputs)


# Per operator, each output's type, or the input that it takes its type from. The last entry repeats.
_OUTPUT_TYPES: dict[str, tuple[ir.DataType | int, ...]] = {
    **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), (1,)),
    **dict.fromkeys(("com.microsoft.MatMulIntegerToFloat", "com.microsoft.GatherBlockQuantized"), (2,)),
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), (Type.UINT8,)),
    **dict.fromkeys(("EyeLike", "RMSNormalization"), (0,)),
    "com.microsoft.EmbedLayerNormalization": (2, Type.INT32, 2),
}
_NORM_TYPES = 5, 1  # AddNorm's output takes the type of `output_like`, and its sum that of `residual`


@functools.cache
def _by_schema(operator: str, index: int) -> ir.DataType | int:
    """An operator of another domain is taken to keep the type of its first input."""
    if not onnx.defs.has(operator):
        return 0
    schema = onnx.defs.get_schema(operator)
    result = schema.outputs[min(index, len(schema.outputs) - 1)]
    if len(result.types) == 1:
        return Type.__members__.get(next(iter(result.types)).removeprefix("tensor(")[:-1].upper(), Type.UNDEFINED)
    alike = (place for place, each in enumerate(schema.inputs) if each.type_str == result.type_str)
    return next(alike, Type.UNDEFINED) if result.is_homogeneous else Type.UNDEFINED


class Facts:
    def __init__(self, graph: ir.Graph) -> None:
        # Some exporters list every weight as an input. If only a few are listed, they are settings with a default.
        weights = list(graph.initializers.values())
        largest = max(
            weights, key=lambda value: 0 if value.const_value is None else value.const_value.size, default=None
        )
        lists_weights = largest is not None and largest.is_graph_input() and len(weights) > 1
        self._settings = set() if lists_weights else {value for value in weights if value.is_graph_input()}
        self._known: dict[ir.Value, Fact] = {}

    def __getitem__(self, value: ir.Value) -> Fact:
        if value not in self._known:
            for each in in_order(value, self._known.__contains__):
                self._known[each] = self._derive(each)
        return self._known[value]

    def _derive(self, value: ir.Value) -> Fact:
        if (tensor := constant_of(value)) is not None and value not in self._settings:
            return Fact(tensor.dtype, 0, constant=Constant(tensor))
        node = value.producer()
        if node is None:
            return Fact(value.dtype or Type.UNDEFINED, 0, frozenset([value]))
        sources = [self._known[source] for source in needs(node)]
        dtype = value.dtype or self._output_type(node, value.index() or 0)
        depth = 1 + max((source.depth for source in sources), default=0)
        if op(node) in ("Shape", "Size"):
            return Fact(dtype, depth, sized=True)
        if op(node) == "CastLike":
            sources = sources[:1]
        if not can_evaluate(node) or any(source.opaque for source in sources):
            return Fact(dtype, depth, opaque=True)
        inputs = frozenset().union(*(source.inputs for source in sources))
        return Fact(dtype, depth, inputs, any(source.sized for source in sources))

    def _output_type(self, node: ir.Node, index: int) -> ir.DataType:
        if op(node) == "If":
            return self._known[subgraphs(node)[0].outputs[index]].dtype
        if op(node) == "ConstantOfShape":
            fill = attribute(node, "value")
            return Type.FLOAT if fill is None else fill.dtype
        if named := attribute(node, "to") or attribute(node, "dtype") or attribute(node, "output_dtype"):
            return Type(named)
        if op(node) == f"{DOMAIN}.AddNorm" and (like := optional_input(node, _NORM_TYPES[index > 0])) is not None:
            return self._known[like].dtype
        rules = _OUTPUT_TYPES.get(op(node)) or (_by_schema(op(node), index),)
        rule = rules[min(index, len(rules) - 1)]
        if isinstance(rule, Type):
            return rule
        inputs = operands(node)
        return self._known[inputs[rule]].dtype if rule < len(inputs) else Type.UNDEFINED
