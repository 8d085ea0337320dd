"""Pieces of graph that the generated models share, spelled as exporters spell them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript

DTYPES = {"float32": ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}


def new_graph(name: str) -> onnxscript.GraphBuilder:
    return onnxscript.GraphBuilder(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name=name))


def add_output(builder: onnxscript.GraphBuilder, value: ir.Value, name: str, dtype: ir.DataType, shape: list) -> None:
    value.dtype, value.shape = dtype, ir.Shape(shape)
    builder.add_output(value, name)


def finish(builder: onnxscript.GraphBuilder) -> ir.Model:
    for node in builder.graph:
        node.metadata_props.clear()
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # partly inferred shapes name their unknown dimensions inconsistently
    return ir.Model(builder.graph, ir_version=10, producer_name="ort-attention models")


def rotary_frequencies(head_size: int, base: float = 10_000.0) -> np.ndarray:
    return (base ** (-np.arange(0, head_size, 2) / head_size)).astype(np.float32)


def cos_and_sin(op: Any, angles: ir.Value, dtype: ir.DataType, head_axis: int) -> tuple[ir.Value, ir.Value]:
    """Turns float32 angles for half of the channels into factors for all of them."""
    doubled = op.Concat(angles, angles, axis=-1)
    cos, sin = (op.Unsqueeze(op.Cast(part, to=dtype), [head_axis]) for part in (op.Cos(doubled), op.Sin(doubled)))
    return cos, sin


def rotate(op: Any, x: ir.Value, cos: ir.Value, sin: ir.Value, head_size: int) -> ir.Value:
    first, second = op.Slice(x, [0], [head_size // 2], [-1]), op.Slice(x, [head_size // 2], [head_size], [-1])
    return op.Add(op.Mul(x, cos), op.Mul(op.Concat(op.Neg(second), first, axis=-1), sin))
