"""Random mixes of all options equal the float64 reference."""

import pytest

from tests.ops.backends import TARGETS, on
from tests.ops.inputs import prepared
from tests.ops.mixes import MIXES


@on(TARGETS)
@pytest.mark.parametrize("name", MIXES)
def test_mix(name, target):
    target.check(*prepared(MIXES[name], target.dtype), label=str(MIXES[name]))
