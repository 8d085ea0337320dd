"""Prefill on tile registers, and `fast_math`. The scalar kernels emulate AMX, so this runs on any processor."""

from dataclasses import replace

import numpy as np
import pytest

from tests.cpu.test_engine import PREFILL_CASES
from tests.ops.backends import CPU, Run
from tests.ops.cases import CASES, PROMPT
from tests.ops.inputs import prepared
from tests.ops.test_settings import session
from tests.ops.tolerance import BF16, FP32, assert_matches

EMULATED = replace(CPU, kernels="scalar", precision=BF16)
NAMES = [
    name
    for name, case in CASES.items()
    if getattr(case, "new", 0) > 16 and not case.quantised and (case.smoke or "head_size" in name)
]


@pytest.mark.parametrize("case", [*map(CASES.get, NAMES), *PREFILL_CASES], ids=lambda case: case.name)
def test_emulated_tiles_match_the_reference(case, monkeypatch):
    monkeypatch.setenv("ORT_ATTENTION_AMX", "emulate")
    EMULATED.check(*prepared(case, BF16.dtype), label=case.name)


@pytest.mark.parametrize("isa", ["scalar", CPU.kernels])
@pytest.mark.parametrize("name", NAMES[::3])
def test_fast_math_is_as_precise_as_bfloat16(name, isa, monkeypatch):
    monkeypatch.setenv("ORT_ATTENTION_AMX", "emulate" if isa == "scalar" else "1")
    call, expected = prepared(CASES[name], FP32.dtype)
    results = Run(CPU, call, expected, session(call, isa=isa, fast_math="1")).execute()
    assert_matches(call, results, expected, FP32._replace(products=BF16.products), name)


def test_only_fast_math_rounds_float32(monkeypatch):
    monkeypatch.setenv("ORT_ATTENTION_AMX", "emulate")
    call, expected = prepared(PROMPT, FP32.dtype)
    errors = {}
    for fast in "01":
        output = Run(CPU, call, expected, session(call, isa="scalar", fast_math=fast)).execute()["output"]
        errors[fast] = np.abs(output - expected["output"].value).max()
    assert errors["0"] < 1e-4 < errors["1"]
