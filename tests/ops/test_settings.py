"""What a session can ask for: config entries, the provider's TF32 option, another card's limits, and the log."""

import numpy as np
import onnxruntime
import pytest

import ort_attention
from tests.ops.backends import CPU, CPU_PROVIDER, CUDA_PROVIDER, EACH_DEVICE, GPU_TARGETS, ISAS, Run, gpu_only, on
from tests.ops.cases import CASES, CHUNK, DECODE, ENCODER
from tests.ops.inputs import prepared
from tests.ops.tolerance import FP32, TF32, assert_matches

CARDS = ("sm_75", "sm_80", "sm_86", "sm_120")  # one for each size of shared memory, and the newest


def session(call, provider=CPU_PROVIDER, log_level=4, **entries):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = log_level
    for name, value in entries.items():
        options.add_session_config_entry(f"ort_attention.{name}", value)
    options.register_custom_ops_library(ort_attention.get_library_path())
    made = onnxruntime.InferenceSession(call.model().SerializeToString(), options, [provider], enable_fallback=0)
    assert made.get_providers()[0] == (provider if isinstance(provider, str) else provider[0])
    return made


def output(target, call, expected, made):
    return Run(target, call, expected, made).execute()["output"]


def test_sessions_of_one_process_each_keep_their_instruction_set(monkeypatch):
    monkeypatch.setenv("ORT_ATTENTION_ISA", "mmx")  # an entry comes first
    call, expected = prepared(CHUNK, FP32.dtype)
    sessions = {isa: session(call, isa=isa) for isa in ISAS}
    for isa, made in sessions.items():
        forced = type(CPU)("cpu", isa, FP32).check(call, expected)["output"]
        assert np.array_equal(output(CPU, call, expected, made), forced)


@pytest.mark.parametrize(("name", "value"), [("isa", "mmx"), ("fast_math", "yes")])
def test_wrong_entry_is_named(name, value):
    with pytest.raises(Exception, match=f"ort_attention.{name} must.*'{value}'"):
        session(CHUNK.call(FP32.dtype), **{name: value})


@on(gpu_only(EACH_DEVICE))
@pytest.mark.parametrize(
    ("use_tf32", "entry", "exact"), [("0", "", True), ("1", "", False), ("1", "0", True), ("0", "1", False)]
)
def test_tf32_follows_the_provider_unless_the_session_says(use_tf32, entry, exact, target):
    call, expected = prepared(CHUNK, FP32.dtype)
    made = session(call, (CUDA_PROVIDER, {"use_tf32": use_tf32}), **({"tf32": entry} if entry else {}))
    results = Run(target, call, expected, made).execute()
    assert_matches(call, results, expected, FP32 if exact else TF32)
    assert (np.abs(results["output"] - expected["output"].value).max() < 1e-4) == exact


@on([target for target in GPU_TARGETS if target.kernels == "sm80" and target.precision != FP32])
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.smoke and hasattr(case, "past")])
def test_tiles_for_a_card_with_less_shared_memory(name, card, target, monkeypatch):
    monkeypatch.setenv("ORT_ATTENTION_GPU_LIMITS", card)
    target.check(*prepared(CASES[name], target.dtype), label=name)


@on(gpu_only(EACH_DEVICE))
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("case", "kernel"), [(CHUNK, "prefill"), (ENCODER, "prefill"), (DECODE, "decode")], ids=["d128", "d64", "decode"]
)
def test_every_card_runs_float16_on_tensor_cores_and_the_log_says_so(case, kernel, card, target, monkeypatch, capfd):
    monkeypatch.setenv("ORT_ATTENTION_GPU_LIMITS", card)
    call, expected = prepared(case, target.dtype)
    target.check(call, expected, session=session(call, CUDA_PROVIDER, log_level=1))
    assert f"attention runs on the kernel 'sm80, {kernel}'" in capfd.readouterr().err
