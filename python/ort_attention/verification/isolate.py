"""Cuts two models at the projections that they share, so that every layer is compared on its own.

A projection's input becomes an output, and its result becomes fixed noise. What is left needs no large weight, errors
do not grow from layer to layer, and attention sees strong, varied scores whatever the real weights are like.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.files.tensors import same_content
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import attribute, constant_of, inline_functions, tidy

_NOISE_ROWS = 61
_NOISE_TABLES = 4  # of each width, so that Q, K and V differ
_SMALLEST_WEIGHT = 16  # narrower products compute angles or positions
_SAMPLED_CHANNELS = 16  # of an activation that no attention contributes to
_ATTENTION = re.compile("Attention|Rotary|Softmax")


@dataclass(frozen=True)
class _Projection:
    input: ir.Value
    output: ir.Value
    width: int
    dtype: ir.DataType
    weight: ir.TensorProtocol


def isolate_layers(*originals: ir.Model) -> list[ir.Model] | None:
    """None if the models share no projection."""
    models = [model.clone() for model in originals]
    for model in models:
        inline_functions(model)
    found = [_projections(model) for model in models]
    names = [name for name, first in found[0].items() if all(_same(first, other.get(name)) for other in found[1:])]
    if not names or min(model.opset_imports.get("", 0) for model in models) < 11:
        return None
    cuts = [{name: projections[name] for name in names} for projections in found]
    attended = set().union(*map(_fed_by_attention, models, cuts))
    for model, projections in zip(models, cuts, strict=True):
        _cut(model, projections, attended)
    return models


def _branches(node: ir.Node) -> dict[str, ir.Graph]:
    names = ("then_branch", "else_branch") if node.op_type == "If" else ()
    return {name: node.attributes[name].as_graph() for name in names}


def _projections(model: ir.Model) -> dict[str, _Projection]:
    """Those of the main graph, and those in the branches of a merged decoder."""
    graphs = [("", model.graph)]
    graphs += [(f" in {name}", branch) for node in model.graph for name, branch in _branches(node).items()]
    return {f"{p.output.name}{where}": p for where, graph in graphs for node in graph if (p := _projection(node))}


def _same(first: _Projection, second: _Projection | None) -> bool:
    if second is None or (first.width, first.dtype) != (second.width, second.dtype):
        return False
    return same_content(first.weight, second.weight, start_only=True)


def _projection(node: ir.Node) -> _Projection | None:
    if node.op_type not in ("MatMul", "Gemm", "MatMulNBits", "MatMulInteger") or attribute(node, "transA"):
        return None
    x, value = node.inputs[:2]
    output, transposed, dtype = node.outputs[0], bool(attribute(node, "transB")), None
    while value is not None and (source := value.producer()) and source.op_type != "Constant":
        if source.op_type not in ("Cast", "DequantizeLinear", "Identity", "Transpose"):
            return None
        transposed ^= source.op_type == "Transpose"
        dtype = dtype or attribute(source, "to") or (source.op_type == "DequantizeLinear" and _type_of(source, 1))
        value = source.inputs[0]
    if x is None or (weight := constant_of(value)) is None:
        return None
    if node.op_type == "MatMulNBits":
        dtype = _type_of(node, 2)
        return _Projection(x, output, attribute(node, "N"), dtype, weight) if dtype else None
    if len(weight.shape) != 2 or min(weight.shape.numpy()) < _SMALLEST_WEIGHT:
        return None
    width = weight.shape.numpy()[not transposed]
    if node.op_type == "MatMulInteger":
        return _dynamically_quantised(x, output, width, weight)
    dtype = ir.DataType(dtype or weight.dtype)
    return _Projection(x, output, width, dtype, weight) if dtype.is_floating_point() else None


def _type_of(node: ir.Node, index: int) -> ir.DataType | None:
    tensor = constant_of(node.inputs[index])
    return None if tensor is None else tensor.dtype


def _dynamically_quantised(x: ir.Value, output: ir.Value, width: int, weight: ir.TensorProtocol) -> _Projection | None:
    """DynamicQuantizeLinear, MatMulInteger, Cast and Mul together are one projection."""
    for op_type in ("Cast", "Mul"):
        if [reader.op_type for reader in output.consumers()] != [op_type]:
            return None
        output = output.consumers()[0].outputs[0]
    source = x.producer()
    if source is None or source.op_type != "DynamicQuantizeLinear" or source.inputs[0] is None:
        return None
    return _Projection(source.inputs[0], output, width, ir.DataType.FLOAT, weight)


def _fed_by_attention(model: ir.Model, projections: dict[str, _Projection]) -> set[str]:
    ends = {projection.output for projection in projections.values()}
    reached = {value for node in model.graph.all_nodes() if _ATTENTION.search(node.op_type) for value in node.outputs}
    for node in model.graph.all_nodes():
        if node.op_type != "Shape" and any(value in reached for value in node.inputs):
            reached.update(value for value in node.outputs if value not in ends)
    return {name for name, projection in projections.items() if projection.input in reached}


def _cut(model: ir.Model, projections: dict[str, _Projection], attended: set[str]) -> None:
    root = Builder.of(model)
    builders = {graph: root.within(graph) for graph in model.graphs()}
    random = np.random.default_rng(0)
    tables: dict[tuple[int, ir.DataType, int], ir.Value] = {}
    noises = []
    for index, (name, projection) in enumerate(projections.items()):
        x, output = projection.input, projection.output
        assert isinstance(output.graph, ir.Graph)
        build = builders[output.graph]
        probe = build.unshared("Identity", x if name in attended else build("Slice", x, [0], [_SAMPLED_CHANNELS], [-1]))
        probe.dtype = projection.dtype
        _expose(model, probe, root).name = f"input of {name}"
        if output.graph is model.graph and output.is_graph_output():
            model.graph.outputs.remove(output)
        if not output.uses() and not output.is_graph_output():
            continue
        if (key := (projection.width, projection.dtype, index % _NOISE_TABLES)) not in tables:
            table = random.standard_normal((_NOISE_ROWS, projection.width), dtype=np.float32)
            tables[key] = root.constant(table.astype(projection.dtype.numpy()))
        leading = build("Slice", build("Shape", x), [0], [-1])
        rows = build("Mod", build("Range", 0, build("ReduceProd", leading, keepdims=0), 1), _NOISE_ROWS)
        noise = build.unshared("Gather", tables[key], build("Reshape", rows, leading))
        noise.dtype = projection.dtype
        noises.append((output, noise))
    for output, noise in noises:
        output.replace_all_uses_with(noise, replace_graph_outputs=True)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)  # or the weights would stay
    model.ir_version = max(model.ir_version, 4)
    tidy(model)


def _expose(model: ir.Model, value: ir.Value, root: Builder) -> ir.Value:
    """Makes `value` an output of the model. If it lies in a branch, the other branch gives an empty tensor."""
    if value.graph is not model.graph:
        assert value.dtype is not None
        choice = next(node for node in model.graph if any(b is value.graph for b in _branches(node).values()))
        for branch in _branches(choice).values():
            result = value
            if branch is not value.graph:
                result = root.within(branch).unshared("Identity", np.zeros(0, value.dtype.numpy()))
                result.dtype = value.dtype
            branch.outputs.append(result)
        choice.resize_outputs(len(choice.outputs) + 1)
        choice.outputs[-1].dtype, value = value.dtype, choice.outputs[-1]
    model.graph.outputs.append(value)
    return value
