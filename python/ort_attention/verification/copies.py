"""Altered copies of a model, which verification runs beside it or in its place."""

from __future__ import annotations

import zlib

import numpy as np
import onnx_ir as ir

from ort_attention.files.tensors import replace_tensors
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import is_our_attention, named_inputs, our_nodes
from ort_attention.graph.reading import all_nodes, attribute, inline_functions, op, operands, optional_input, tidy
from ort_attention.verification.projections import activation_type, rounds_to_8_bits

JITTER = "ort_attention/jitter"  # an input of `jittered`: 1 or -1
KEY_MASK = "ort_attention/key mask "  # what the names of the outputs that `with_key_masks` adds begin with

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM_VALUES = 10007
# Relative errors. Float32's stands for the order of long sums, and the others for a rounding or two.
_JITTERS = {ir.DataType.FLOAT: 2.0**-17, ir.DataType.FLOAT16: 2.0**-10, ir.DataType.BFLOAT16: 2.0**-7}
_JITTER_BEFORE_8_BITS = 2.0**-10  # enough that some values of any tensor round the other way


def float32_copy(source: ir.Model) -> ir.Model:
    def widen(tensor: ir.TensorProtocol) -> ir.TensorProtocol | None:
        if tensor.dtype not in _HALF_TYPES:
            return None
        shape = ir.Shape(tensor.shape.numpy())
        return ir.LazyTensor(
            lambda: ir.Tensor(tensor.numpy().astype(np.float32)), ir.DataType.FLOAT, shape, name=tensor.name
        )

    model = source.clone()
    replace_tensors(model, widen)
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    for node in all_nodes(model):
        values += node.outputs
        for name in ("to", "dtype", "output_dtype", "softmax_precision"):
            if name in node.attributes and node.attributes[name].value in _HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    for value in values:
        if isinstance(value.type, ir.TensorType) and value.dtype in _HALF_TYPES:
            value.type = ir.TensorType(ir.DataType.FLOAT)  # a clone shares its type objects with its source
    return model


def without_int8_products(*models: ir.Model) -> list[ir.Model]:
    """Where all the models ask MatMulNBits to round its activations, none does. That leaves far less noise."""
    levels = [{attribute(n, "accuracy_level", 0) for n in all_nodes(m) if n.op_type == "MatMulNBits"} for m in models]
    if any(each != levels[0] for each in levels) or not any(levels[0]):
        return list(models)
    copies = [model.clone() for model in models]
    for node in (node for model in copies for node in all_nodes(model) if node.op_type == "MatMulNBits"):
        node.attributes.pop("accuracy_level", None)
    return copies


def _dequantised(source: ir.Model) -> ir.Model | None:
    """Its dynamic quantisers round nothing. None if one feeds anything but integer products that become floats."""
    model = source.clone()
    build = Builder.of(model)
    for node in [node for node in model.graph if op(node) == "DynamicQuantizeLinear"]:
        codes, scale, _ = node.outputs
        for product in codes.consumers():
            if op(product) != "MatMulInteger" or {op(each) for each in product.outputs[0].consumers()} != {"Cast"}:
                return None
            weight, zero = build.cast(operands(product)[1], ir.DataType.FLOAT), optional_input(product, 3)
            weight = weight if zero is None else build("Sub", weight, build.cast(zero, ir.DataType.FLOAT))
            product.outputs[0].replace_all_uses_with(build("MatMul", operands(node)[0], weight))
        scale.replace_all_uses_with(build.constant(1, ir.DataType.FLOAT), replace_graph_outputs=True)
    tidy(model)
    return None if any(map(rounds_to_8_bits, all_nodes(model))) else model


def without_dynamic_ranges(original: ir.Model, candidate: ir.Model) -> tuple[ir.Model, ir.Model]:
    """A packed model quantises to a range that padding has no part in, so the two are compared in dequantised form."""
    is_packed = any(node.op_type == "VarlenAttention" for node in our_nodes(candidate))
    if is_packed and any(map(rounds_to_8_bits, original.graph)):
        first, second = _dequantised(original), _dequantised(candidate)
        if first is not None and second is not None:
            return first, second
    return original, candidate


def without_randomness(source: ir.Model) -> ir.Model:
    """Each random tensor becomes fixed noise, which is the same in every model that has that tensor."""
    if not any(op(node) in _RANDOM for node in all_nodes(source)) or source.opset_imports.get("", 0) < 11:
        return source
    inline_functions(model := source.clone())
    root = Builder.of(model)
    for node in [node for node in model.graph.all_nodes() if op(node) in _RANDOM]:
        assert isinstance(node.graph, ir.Graph)
        build, old, like = root.within(node.graph), node.outputs[0], next(iter(node.inputs), None)
        random = np.random.default_rng(zlib.crc32(str(old.name).encode()))
        if "Normal" in node.op_type:
            table = random.normal(attribute(node, "mean", 0.0), attribute(node, "scale", 1.0), _RANDOM_VALUES)
        else:
            table = random.uniform(attribute(node, "low", 0.0), attribute(node, "high", 1.0), _RANDOM_VALUES)
        dtype = ir.DataType(attribute(node, "dtype") or old.dtype or (like and like.dtype) or ir.DataType.FLOAT)
        shape = build("Shape", like) if like else build.constant(attribute(node, "shape"))
        new = repeat_rows(build, build.constant(table, dtype), _RANDOM_VALUES, shape)
        new.name, new.type, old.name = old.name, old.type, None
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    tidy(model)
    return model


def repeat_rows(build: Builder, table: ir.Value, rows: int, leading: ir.Value) -> ir.Value:
    """The table's rows, over and over, in the shape `leading`."""
    indices = build("Mod", build("Range", 0, build("ReduceProd", leading, keepdims=0), 1), rows)
    return build.unshared("Gather", table, build("Reshape", indices, leading))


def jittered(source: ir.Model) -> ir.Model:
    """Every activation that enters a product or a quantiser is off by a small relative error, of either sign.

    How far that moves an output is the noise which any other order of roundings may cause there.
    """
    inline_functions(model := source.clone())
    direction, root = ir.val(JITTER, ir.DataType.FLOAT, []), Builder.of(model)
    builders = list(map(root.within, model.graphs()))
    for build, node in [(each, node) for each in builders for node in each.graph]:
        if (x := next(iter(node.inputs), None)) is None or (dtype := activation_type(node)) not in _JITTERS:
            continue
        size = max(_JITTERS[dtype], _JITTER_BEFORE_8_BITS * rounds_to_8_bits(node))
        wide = build.cast(x, ir.DataType.FLOAT)
        signs = build("Sign", build("Sin", build("Mul", wide, np.array(9973, np.float32))))
        error = build("Mul", build("Mul", wide, signs), build("Mul", direction, np.array(size, np.float32)))
        node.replace_input_with(0, build.cast(build("Add", wide, error), dtype))
    model.graph.inputs.append(direction)
    tidy(model)
    return model


def with_key_masks(source: ir.Model) -> ir.Model:
    """Adds the padding that our causal nodes go by as outputs, since the graph may compute it from any input."""
    model = source.clone()
    causal = [node for node in model.graph if is_our_attention(node) and attribute(node, "causal", 1)]
    masks = dict.fromkeys(mask for node in causal if (mask := named_inputs(node).get("key_mask")) is not None)
    build = Builder.of(model)
    for index, mask in enumerate(masks):
        output = build.unshared("Cast", mask, to=int(ir.DataType.BOOL))
        output.name, output.dtype = f"{KEY_MASK}{index}", ir.DataType.BOOL
        model.graph.outputs.append(output)
    return model
