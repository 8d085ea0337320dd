"""Each node's standard form equals the float64 reference, in a session that has never seen our library."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ort_attention import InputError
from ort_attention.unfuse import unfuse_model
from tests.ops.backends import CPU
from tests.ops.call import DOMAIN, PAGED, make_model
from tests.ops.cases import CASES
from tests.ops.inputs import Attention, emptied, prepared
from tests.ops.mixes import MIXES
from tests.ops.tolerance import BF16, FP16, FP32, assert_matches

STEP = Attention("step", new=3, past=(20, 7), cache="growing", rotary=0)


def unfused(proto):
    unfuse_model(model := ir.from_proto(proto))
    proto = ir.to_proto(model)
    assert DOMAIN not in {opset.domain for opset in proto.opset_import}
    return proto


def standard_session(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def with_ranks(call):
    model = call.model()
    for value, array in zip(model.graph.input, call.inputs.values(), strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, [None] * array.ndim))
    return model


def with_opset(model, version):
    next(opset for opset in model.opset_import if opset.domain == "").version = version
    return model


@pytest.mark.parametrize(
    ("index", "case"),
    [
        pytest.param(i, case, id=name)
        for i, (name, case) in enumerate((MIXES | CASES).items())
        if case.smoke or i % 3 == 0
    ],
)
def test_standard_form_equals_the_reference(index, case):
    """Types, opsets and whether ranks are declared take turns."""
    if isinstance(case, Attention):  # standard operators never write in place
        copied = {"in_place": "separate", "sliding": "sliding_separate"}.get(case.cache, case.cache)
        case = replace(case, cache="separate" if case.op == PAGED else copied)
    precision = (FP32, FP32, FP16, BF16)[index % 4]
    call, expected = prepared(case, precision.dtype)
    model = with_ranks(call) if index % 5 < 3 else call.model()
    if index % 7 < 3 and "fp8" not in (getattr(case, "quantised", None) or ""):
        with_opset(model, 14)
    replace(CPU, precision=precision).check(call, expected, str(case), standard_session(unfused(model)))


def test_a_tanh_gelu_keeps_its_small_values():
    call, expected = prepared(CASES["rowwise-separate_up"], FP32.dtype)
    CPU.check(call, expected, session=standard_session(unfused(call.model())))


@pytest.mark.parametrize("options", [{}, {"block": 16}, {"page": 16, "cache": "separate"}], ids=str)
def test_result_is_valid_onnx_for_another_runtime(options):
    call, expected = prepared(replace(STEP, **options), FP32.dtype)
    model = unfused(with_ranks(call))
    for value, wanted in zip(model.graph.output, expected.values(), strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, wanted.value.shape))
    onnx.checker.check_model(model, full_check=True)
    with np.errstate(invalid="ignore"):
        results = dict(zip(call.outputs, ReferenceEvaluator(model).run(None, call.inputs), strict=True))
    assert_matches(call, results, expected, FP32)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_empty_input_gives_empty_output(batch, tokens):
    call = emptied(replace(STEP, kv_heads=1, cache="separate", poison=False).call(FP32.dtype), batch, tokens)
    assert CPU.check(call, session=standard_session(unfused(call.model())))["output"].size == 0


@pytest.mark.parametrize(("quantised", "opset", "needed"), [(None, 11, 14), ("fp8", 17, 19)])
def test_old_opset_is_raised(quantised, opset, needed):
    pytest.importorskip("onnxscript")
    call, expected = prepared(replace(STEP, quantised=quantised), FP32.dtype)
    model = with_opset(with_ranks(call), opset)
    model.graph.node[0].output[0] = "inner"
    model.graph.node.append(helper.make_node("Identity", ["inner"], ["output"]))
    model = unfused(model)
    assert {opset.domain: opset.version for opset in model.opset_import}[""] == needed
    CPU.check(call, expected, session=standard_session(model))


def test_untyped_input_inside_a_function_inside_a_branch():
    call, expected = prepared(STEP, FP16.dtype)
    node = call.node()
    node.input[0] = "untyped"
    body = [helper.make_node("Identity", ["query"], ["untyped"]), node]
    function = helper.make_function("local", "Layer", list(call.inputs), call.outputs, body, call.model().opset_import)

    def branch(prefix):
        outputs = [f"{prefix}_{name}" for name in call.outputs]
        layer = helper.make_node("Layer", list(call.inputs), outputs, domain="local")
        return make_model([layer], {}, dict.fromkeys(outputs, FP16.dtype)).graph

    choice = helper.make_node("If", ["flag"], call.outputs, then_branch=branch("then"), else_branch=branch("else"))
    call = call.with_inputs(flag=np.array(False))
    model = make_model([choice], {k: x.dtype for k, x in call.inputs.items()}, dict.fromkeys(call.outputs, FP16.dtype))
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("local", 1))
    replace(CPU, precision=FP16).check(call, expected, session=standard_session(unfused(model)))


def test_paged_node_without_cache_outputs_is_refused_untouched():
    proto = replace(STEP, page=16, cache="unreturned").call(FP32.dtype).model()
    with pytest.raises(InputError, match="key_cache_out"):
        unfuse_model(model := ir.from_proto(proto))
    assert [node.op_type for node in model.graph] == [PAGED]
