"""How the library sits in ONNX Runtime: registration, types, placement, threads and CUDA graphs."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import ort_attention
from ort_attention import _native
from tests.ops import memory
from tests.ops.backends import (
    CPU,
    CUDA_PROVIDER,
    EACH_BACKEND,
    EACH_DEVICE,
    GPU_TARGETS,
    ISAS,
    Run,
    gpu_only,
    on,
    session_options,
)
from tests.ops.call import INPUTS, OUTPUTS, make_model, onnx_type
from tests.ops.cases import CASES, CHUNK, DECODE
from tests.ops.inputs import Attention, Rotary, prepared
from tests.ops.tolerance import BF16, FP16, FP32, assert_matches

STEP = Attention("step", past=(20, 7), rotary=0)
ONE_OF_EACH = {
    "rotary": Rotary("rotary", key_heads=1),
    "gqa": STEP,
    "sparse": replace(STEP, block=16),
    "paged": replace(STEP, page=16),
}


def same_bits(first, second):
    return all(np.array_equal(memory.as_bytes(first[name]), memory.as_bytes(second[name])) for name in first)


def test_slots_keep_their_names_and_order():
    operators = _native.operators()
    assert {op: tuple(slots["inputs"]) for op, slots in operators.items()} == INPUTS
    assert {op: tuple(slots["outputs"]) for op, slots in operators.items()} == OUTPUTS


def test_registering_twice_is_harmless():
    options = session_options()
    options.register_custom_ops_library(ort_attention.get_library_path())
    call, expected = prepared(STEP, CPU.dtype)
    CPU.check(call, expected, session=CPU.session(call.model(), options))


@pytest.mark.parametrize("isa", ["mmx", *(isa for isa in ("avx512", "avx2", "neon") if isa not in ISAS)])
def test_isa_that_the_processor_lacks_is_an_error(isa):
    with pytest.raises(Exception, match=f"ORT_ATTENTION_ISA.*{isa}"):
        replace(CPU, kernels=isa).session(STEP.call(CPU.dtype).model())


@on(gpu_only(EACH_DEVICE))
def test_unknown_kernel_family_is_an_error(target):
    with pytest.raises(Exception, match=r"ORT_ATTENTION_GPU_KERNELS.*sm70"):
        replace(target, kernels="sm70").session(STEP.call(target.dtype).model())


@on(EACH_DEVICE)
@pytest.mark.parametrize("precision", [FP32, FP16, BF16], ids=lambda precision: precision.name)
@pytest.mark.parametrize(
    "case",
    [*ONE_OF_EACH.values(), Attention("no_past", new=4, cache="no_past", qk_output=1), replace(STEP, quantised="int8")],
    ids=[*ONE_OF_EACH, "no_past", "int8"],
)
def test_undeclared_output_types_and_shapes_are_inferred(case, precision, target):
    """Only `output` leaves the graph as it is; the node's other results feed Shape, and so need inferred types."""
    call, expected = prepared(case, precision.dtype)
    model = call.model()
    del model.graph.output[1:]
    for name in call.outputs[1:]:
        model.graph.node.append(helper.make_node("Shape", [name], [f"{name}_shape"]))
        model.graph.output.append(helper.make_tensor_value_info(f"{name}_shape", onnx_type(np.int64), None))
    target, shapes = replace(target, precision=precision), [f"{name}_shape" for name in call.outputs[1:]]
    run = Run(target, replace(call, outputs=("output", *shapes)), {"output": expected["output"]}, target.session(model))
    run.launch()
    assert_matches(call, run.results(), {"output": expected["output"]}, precision)
    found = [tuple(value.numpy()) for value in run.binding.get_outputs()[1:]]
    assert found == [expected[name].value.shape for name in call.outputs[1:]]


@on(EACH_DEVICE)
@pytest.mark.parametrize("cache", ["growing", "in_place"])
def test_one_model_with_named_lengths_takes_both_kinds_of_cache(cache, target):
    call, expected = prepared(replace(STEP, cache=cache), target.dtype)
    model = call.model()
    for value in (*model.graph.input, *model.graph.output):
        if value.name.startswith(("past", "present")):
            shape = ["batch", 2, f"{value.name.split('_')[0]}_length", 64]
            value.CopyFrom(helper.make_tensor_value_info(value.name, onnx_type(target.dtype), shape))
    target.check(call, expected, session=target.session(model))


def test_float16_write_in_place_is_never_lost_to_a_cast():
    """ONNX Runtime may run a float16 node that feeds no graph output in float32, on a copy of the cache."""
    target = replace(CPU, precision=FP16)
    call, expected = prepared(replace(STEP, page=16, cache="unreturned"), FP16.dtype)
    model = call.model()
    model.graph.node[0].output[0] = "inner"
    model.graph.node.extend(helper.make_node("Neg", [a], [b]) for a, b in (("inner", "minus"), ("minus", "output")))
    try:
        session = target.session(model)
    except Exception as refusal:
        assert "make the node's cache outputs graph outputs" in str(refusal)
    else:
        target.check(call, expected, session=session)


def test_node_inside_if_updates_its_cache_in_place():
    call, expected = prepared(STEP, CPU.dtype)

    def branch(prefix):
        node = call.node()
        node.name, node.output[:] = prefix, [f"{prefix}_{output}" for output in node.output]
        return make_model([node], {}, dict.fromkeys(node.output, CPU.dtype)).graph

    choice = helper.make_node("If", ["flag"], call.outputs, then_branch=branch("then"), else_branch=branch("else"))
    call = call.with_inputs(flag=np.array(True))
    model = make_model([choice], {k: x.dtype for k, x in call.inputs.items()}, dict.fromkeys(call.outputs, CPU.dtype))
    CPU.check(call, expected, session=CPU.session(model))


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("case", [CHUNK, DECODE, CASES["gqa-one_kv_head_long_decode"]], ids=lambda case: case.name)
def test_any_size_of_thread_pool(case, threads):
    call, expected = prepared(case, CPU.dtype)
    options = session_options()
    options.intra_op_num_threads = threads
    CPU.check(call, expected, session=CPU.session(call.model(), options))


@on(EACH_BACKEND)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.smoke])
def test_results_repeat_bit_for_bit(name, target):
    call, expected = prepared(CASES[name], target.dtype)
    first = Run(target, call, expected)
    results = first.execute()
    for session in (first.session, first.session, None):
        assert same_bits(results, Run(target, call, expected, session).execute())


@on(EACH_BACKEND)
@pytest.mark.parametrize("sessions", [1, 4])
@pytest.mark.parametrize("options", [{}, {"block": 32}, {"page": 16}], ids=["gqa", "sparse", "paged"])
def test_eight_threads_get_what_one_thread_gets(options, sessions, target):
    shapes = [{"new": (1, 1, 4, 130)[i % 4], "past": ((2500, 900, 600, 40)[i % 4] + i, 3)} for i in range(8)]
    work = [prepared(Attention(f"thread_{i}", rotary=0, **shapes[i], **options), target.dtype) for i in range(8)]
    pool = [target.session(work[0][0].model()) for _ in range(sessions)]
    runs = [Run(target, *work[i], pool[i % sessions]) for i in range(8)]
    alone = [run.execute() for run in runs]

    def repeats_its_result(run, results):
        for _ in range(10):
            run.outputs["output"].write(np.zeros_like(results["output"]))
            run.launch()
            if not same_bits({"output": run.outputs["output"].read()}, results):
                return False
        return same_bits(run.results(), results)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(repeats_its_result, runs, alone)) == [True] * 8


@on(gpu_only(EACH_DEVICE))
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_node_runs_on_the_gpu_provider(name, target, tmp_path):
    call, expected = prepared(ONE_OF_EACH[name], target.dtype)
    options = session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = target.session(call.model(), options)
    target.check(call, expected, session=session)
    events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    assert {(e["op_name"], e["provider"]) for e in events if "provider" in e} == {(call.op, CUDA_PROVIDER)}


@on([CPU, *(target for target in GPU_TARGETS if target.precision in (FP16, FP32))])
@pytest.mark.parametrize(
    "options",
    [{}, {"new": 4, "mask": "left", "window": 700}, {"quantised": "int8"}, {"block": 64, "layouts": 2}, {"page": 16}],
    ids=["gqa", "draft", "int8", "sparse", "paged"],
)
def test_captured_step_replays_as_the_length_changes(options, target):
    """Tensors and their shapes stay as bound; only their contents change. The CPU runs the same steps uncaptured."""
    run = None
    for past in ((5, 0), (6, 1), (2900, 127), (128, 1500), (0, 2990)):
        case = Attention(f"at_{past}", past=past, heads=8, head_size=128, rotary=0, total_is_capacity=True, **options)
        call, expected = prepared(replace(case, spare=3000 - max(past)), target.dtype)
        if "key_mask" in call.inputs:
            call = call.with_inputs(key_mask=np.ascontiguousarray(call.inputs["key_mask"][:, :3004]))
        if run is None:
            capture = {"enable_cuda_graph": "1"} if target.on_gpu else {}
            run = Run(target, call, expected, target.session(call.model(), **capture))
        for name, array in call.inputs.items():
            assert array.shape == run.inputs[name].shape
            run.inputs[name].write(array)
        run.launch()
        assert_matches(call, run.results(), expected, target.precision, f"{case} {target}")
