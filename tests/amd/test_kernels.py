"""The case table, the random mixes and bad values, through the plugin provider."""

import numpy as np
import pytest

from tests.amd.targets import IS_EMULATED, KERNELS, NEIGHBOURS, PRECISIONS, on_plugin, target
from tests.ops import test_bad_input
from tests.ops.bad_calls import BAD_VALUES
from tests.ops.cases import CASES
from tests.ops.inputs import Attention, prepared
from tests.ops.mixes import MIXES


def rows(names, neighbour=None):
    """On the emulator, which is slow, and beside a neighbour, the cases take the three types in turn."""
    for index, name in enumerate(names):
        smoke = name in CASES and CASES[name].smoke
        for turn, precision in enumerate(PRECISIONS):
            for offset, kernels in enumerate(KERNELS):
                if not (IS_EMULATED or neighbour) or (index + offset) % len(PRECISIONS) == turn:
                    where = target(kernels, precision, neighbour)
                    yield pytest.param(name, where, id=f"{name}-{where}", marks=[pytest.mark.smoke] * smoke)


@on_plugin(("name", "where"), [row for neighbour in (None, *NEIGHBOURS) for row in rows(CASES, neighbour)])
def test_case(name, where):
    where.check(*prepared(CASES[name], where.dtype), label=name)


@on_plugin(("name", "where"), list(rows(MIXES)))
def test_mix(name, where):
    where.check(*prepared(MIXES[name], where.dtype), label=str(MIXES[name]))


@on_plugin(("name", "kernels"), [(name, kernels) for name in BAD_VALUES for kernels in KERNELS])
def test_wrong_value_on_the_device_gives_nan(name, kernels):
    test_bad_input.test_wrong_value_on_the_device_gives_nan(name, target(kernels))


@on_plugin(("kernels",), [(kernels,) for kernels in KERNELS])
def test_subnormal_values_are_not_lost(kernels):
    """gfx90a's matrix cores read them as 0."""
    call, _ = prepared(Attention("tiny", new=40, cache="no_past"), np.dtype(np.float16))
    target(kernels).check(call.with_inputs(value=call.inputs["value"] * np.float16(2**-14)))


@pytest.mark.skipif(not IS_EMULATED, reason="only the emulator is known to have matrix cores")
@pytest.mark.parametrize("precision", PRECISIONS, ids=lambda precision: precision.name)
def test_the_two_families_are_different_kernels(precision):
    """They round differently, so equal bits would mean that the table tests one of them twice."""
    call, expected = prepared(Attention("prompt", new=70), precision.dtype)
    assert not np.array_equal(*(target(kernels, precision).check(call, expected)["output"] for kernels in KERNELS))
