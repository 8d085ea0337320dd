"""Every row of the case table equals the float64 reference, on every backend and in every type."""

import pytest

from tests.ops.backends import EACH_BACKEND, TARGETS, gpu_only, on
from tests.ops.cases import CASES, LARGE_CASES
from tests.ops.inputs import prepared


@on(TARGETS)
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.smoke] * c.smoke) for n, c in CASES.items()])
def test_case(name, target):
    target.check(*prepared(CASES[name], target.dtype), label=name)


@on(gpu_only(EACH_BACKEND))
@pytest.mark.parametrize("case", LARGE_CASES, ids=lambda case: case.name)
def test_large_case(case, target):
    target.check(*prepared(case, target.dtype), label=case.name)
