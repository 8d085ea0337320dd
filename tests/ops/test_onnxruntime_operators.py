"""A `com.microsoft` node moves over by changing its domain: where ONNX Runtime is right, both give one answer."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from tests.ops import reference
from tests.ops.backends import EACH_DEVICE, GPU_PATHS, ISAS, TARGETS, Run, on
from tests.ops.call import GQA, PAGED, SPARSE
from tests.ops.cases import CASES
from tests.ops.inputs import Rotary
from tests.ops.mixes import MIXES
from tests.ops.tolerance import BF16, FP16, FP32, assert_matches

pytestmark = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="the operators follow the schemas of onnxruntime 1.32",
)
PEER_TARGETS = [
    target
    for target in TARGETS
    if target.kernels in ISAS[:1] + GPU_PATHS[:1]
    and target.precision in ((FP16, BF16) if target.on_gpu else (FP32, FP16))
]
# ONNX Runtime 1.32 accepts these on an H200, and is far from the float64 reference.
WRONG_ON_A_GPU = {
    "sparse-phi3_small",  # NaN in the last, partial block of half the heads
    # Sinks with several new tokens after a past, or with an 8-bit cache.
    "gqa-sinks_chunk",
    "gqa-sinks_draft",
    "gqa-125",
    "quantised-fp8_window_softcap_sinks_draft",
    "gqa-29",  # with no new keys, the present's unused rows are not the past's
}


def plain(case):
    """The case as ONNX Runtime can take it: no NaN in unused slots, and one entry in a continued prefill."""
    if isinstance(case, Rotary):
        return replace(case, misaligned=False)
    case = replace(case, poison=False, misaligned=False)
    if case.op == SPARSE:  # it gets only a shared buffer and equal lengths right
        return replace(case, past=case.past[:1] * case.batch, cache="in_place", total_is_capacity=False)
    if case.op == GQA and case.new > 1 and not case.real and case.total > case.new:
        return replace(case, past=case.past[:1])
    return case


def is_comparable(case, on_gpu):
    """False for our extensions, and for what ONNX Runtime accepts and gets wrong."""
    if isinstance(case, Rotary):
        return not case.key_heads and case.positions in ("ids", "start", "scalar_start")
    if case.mask or case.value_head_size or case.new_keys or case.positions in ("tables", "shared_tables"):
        return False
    if case.op == SPARSE:
        continued = 1 < case.new < case.total  # NaN on a GPU
        return not case.padded and case.pattern in ("strided", "random", "dense") and not (on_gpu and continued)
    if case.op == PAGED:
        return case.cache == "in_place"
    first_prompt = case.total == case.new
    if first_prompt and (case.quantised if on_gpu else case.positions):
        return False
    hides_whole_rows = case.bias in ("infinite", "lowest") or case.window == 0
    return case.cache not in ("unreturned", "none") and not hides_whole_rows


def specified_part(call, expected):
    """ONNX Runtime promises nothing about the rows after an entry's real tokens."""
    if call.op not in (GQA, SPARSE):
        return expected
    expected = {name: wanted._replace(magnitude=wanted.magnitude.copy()) for name, wanted in expected.items()}
    for entry in reference.entries(call):
        real = min(entry.queries, entry.keys)
        for name, wanted in expected.items():
            by_token = (
                wanted.magnitude[entry.index] if name == "output" else wanted.magnitude[entry.index].swapaxes(0, 1)
            )
            by_token[entry.keys if name.startswith("present") else real :] = np.inf
    return expected


@on(PEER_TARGETS)
@pytest.mark.parametrize("family", ["rotary", "gqa", "quantised", "sparse", "paged"])
def test_equal_wherever_it_accepts_the_call(family, target):
    if family == "paged" and not target.on_gpu:
        pytest.skip("ONNX Runtime has no PagedAttention on the CPU")
    compared, differences = 0, []
    # Some of ONNX Runtime's GPU paths keep scores and normed keys in the data type: a few roundings more than ours.
    ours, roundings = target.precision, 4 if target.on_gpu else 1
    theirs = ours._replace(products=ours.products * roundings, elementwise=ours.elementwise * roundings)
    cases = [(name, plain(case)) for name, case in (CASES | MIXES).items() if name.startswith(family)]
    cases = [(name, case) for name, case in cases if is_comparable(case, target.on_gpu)]
    cases = [(name, case) for name, case in cases if not (target.on_gpu and name in WRONG_ON_A_GPU)]
    # A device's second type shares its code with the first, so a sample of a large family is enough there.
    for name, case in cases[:: 1 if target in EACH_DEVICE else 1 + len(cases) // 25]:
        call = case.call(target.dtype)
        expected = reference.evaluate(call)
        try:
            run = Run(target, replace(call, domain="com.microsoft"), expected)
            run.launch()
        except Exception as refusal:
            assert "Non-zero status" in str(refusal) or "ONNXRuntimeError" in str(refusal), f"{name}: {refusal}"
            continue
        # Both lie within the tolerance of one float64 answer. Quantised codes may differ at a near-tie.
        target.check(call, expected, name)
        try:
            assert_matches(call, run.results(), specified_part(call, expected), theirs, name)
        except pytest.fail.Exception as difference:
            differences.append(str(difference))
        compared += 1
    assert not differences, "ONNX Runtime differs in:\n" + "\n".join(differences)
    assert compared, "ONNX Runtime refused every call"
