"""`ort_attention.ops`, as onnxscript and torch users call it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops import reference
from tests.ops.backends import CPU
from tests.ops.call import ACTIVATION, DOMAIN, GQA, NORM, PAGED, ROTARY, SPARSE, VARLEN
from tests.ops.inputs import Attention, Rotary, prepared
from tests.ops.rowwise import Activation, Norm
from tests.ops.tolerance import BF16, FP32, assert_matches
from tests.ops.varlen import Varlen

onnxscript = pytest.importorskip("onnxscript")
ops = pytest.importorskip("ort_attention.ops")

FUNCTIONS = {
    ROTARY: ops.rotary_embedding,
    GQA: ops.group_query_attention,
    SPARSE: ops.sparse_attention,
    PAGED: ops.paged_attention,
    VARLEN: lambda **arguments: [ops.varlen_attention(**arguments)],
    NORM: ops.add_norm,
    ACTIVATION: lambda **arguments: [ops.bias_activation(**arguments)],
}
STEP = Attention("gqa", new=3, past=(20, 20), cache="growing", rotary=0, mask="left", poison=False)
CASES = [
    Rotary("rotary", key_heads=1, positions="angles"),
    STEP,
    Attention("packed_without_past", new=5, cache="no_past", packed=True, qk_output=2, poison=False),
    replace(STEP, name="sparse", block=16, mask=None, cache="separate"),
    replace(STEP, name="paged", page=16, mask=None, cache="separate", quantised="int8", rotary=None),
    replace(STEP, name="masks", ranges="chunks", segments="runs", bias="relative"),
    Varlen("varlen", new=9, real=(4, 6), padding="holes", left=3),
    Norm("norm", returns_sum=True),
    Norm("mixed_norm", returns_sum=True, narrow="output"),
    Activation("activation", gated=1),
]


def test_onnxscript_function_with_skipped_inputs():
    opset, floats = ops.opset, onnxscript.FLOAT[...]

    @onnxscript.script(default_opset=onnxscript.opset21)
    def layer(query, seqlens_k, total_sequence_length):
        output, present_key, present_value = opset.GroupQueryAttention(
            query, None, None, None, None, seqlens_k, total_sequence_length, num_heads=4, kv_num_heads=2
        )
        return output, present_key, present_value

    integers = onnxscript.INT32[...]
    model = layer.to_model_proto(input_types=[floats, integers, integers], output_types=[floats] * 3, opset_version=21)
    call, expected = prepared(Attention("script", new=5, cache="no_past", packed=True), FP32.dtype)
    CPU.check(call, expected, session=CPU.session(model))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def as_tensors(torch, call):
    def tensor(array):
        return (
            torch.tensor(array.view(np.int16)).view(torch.bfloat16)
            if array.dtype == BF16.dtype
            else torch.tensor(array)
        )

    return {
        name: array.item() if name == "total_sequence_length" else tensor(array) for name, array in call.inputs.items()
    }


@pytest.mark.parametrize("precision", [FP32, BF16], ids=lambda precision: precision.name)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_torch_function_computes_outside_an_export(torch, case, precision):
    call, expected = prepared(case, precision.dtype)
    results = FUNCTIONS[call.op](**as_tensors(torch, call), **call.attributes)
    arrays = {
        name: x.float().numpy().astype(call.output_type(name)) for name, x in zip(call.outputs, results, strict=True)
    }
    assert_matches(call, arrays, expected, precision)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_torch_export_gives_one_node(torch, case):
    call, expected = prepared(case, FP32.dtype)
    tensors = as_tensors(torch, call)
    total = {"total_sequence_length": tensors.pop("total_sequence_length", None)}

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return FUNCTIONS[call.op](**dict(zip(tensors, inputs, strict=True)), **total, **call.attributes)

    names = {"input_names": list(tensors), "output_names": list(call.outputs)}
    model = torch.onnx.export(Layer().eval(), tuple(tensors.values()), dynamo=True, verbose=False, **names).model_proto
    assert [(node.domain, node.op_type) for node in model.graph.node] == [(DOMAIN, call.op)]
    results = CPU.session(model).run(None, {name: tensor.numpy() for name, tensor in tensors.items()})
    assert_matches(call, dict(zip(call.outputs, results, strict=True)), expected, FP32)


def test_torch_export_with_a_cache_of_any_length(torch):
    class Layer(torch.nn.Module):
        def forward(self, query, past_key, past_value, seqlens_k):
            cache = {"past_key": past_key, "past_value": past_value, "seqlens_k": seqlens_k}
            total = past_key.shape[2] + query.shape[1]
            return ops.group_query_attention(query, **cache, total_sequence_length=total, num_heads=4, kv_num_heads=2)

    case = Attention("dynamic", new=3, past=(20,), cache="growing", packed=True)
    names, dynamic = ["query", "past_key", "past_value", "seqlens_k"], torch.export.Dim.DYNAMIC
    example = tuple(as_tensors(torch, case.call(FP32.dtype))[name] for name in names)
    shapes = {1: dynamic}, {2: dynamic}, {2: dynamic}, None
    model = torch.onnx.export(Layer().eval(), example, dynamo=True, dynamic_shapes=shapes, verbose=False).model_proto
    for new, past in ((7, 0), (1, 50)):
        call = replace(case, new=new, past=(past,)).call(FP32.dtype)
        results = CPU.session(model).run(None, {name: call.inputs[name] for name in names})
        assert_matches(call, dict(zip(call.outputs, results, strict=True)), reference.evaluate(call), FP32)


def test_torch_function_names_a_wrong_argument(torch):
    with pytest.raises(TypeError, match="no input or attribute 'heads'"):
        ops.rotary_embedding(torch.zeros(1, 1, 8), heads=1)
    with pytest.raises(TypeError, match="total_sequence_length is required"):
        ops.group_query_attention(torch.zeros(1, 1, 8), num_heads=1, kv_num_heads=1)
