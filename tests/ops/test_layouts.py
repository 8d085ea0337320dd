import numpy as np
import pytest

from ort_attention import layouts
from tests.ops.backends import CPU
from tests.ops.inputs import Attention


def test_local_strided_shifts_its_stride_with_the_layout():
    assert layouts.picture(layouts.local_strided(6, 2, 4, layouts=2)).splitlines() == [
        *("layout 0: 12 of 21 causal blocks", "#", "# #", ". # #", ". . # #", ". . . # #", ". . . # # #", ""),
        *("layout 1: 14 of 21 causal blocks", "#", "# #", ". # #", ". # # #", ". # . # #", ". # . . # #"),
    ]


def test_eight_layouts_cover_every_block_between_them():
    assert (layouts.local_strided(40, 16, 8, layouts=8).any(axis=0) == np.tri(40, dtype=bool)).all()


def test_local_global():
    rows, cols = layouts.to_csr(layouts.local_global(4, local_blocks=1, global_blocks=1))
    assert (rows.tolist(), cols.tolist()) == ([[0, 1, 3, 5, 7]], [[0, 0, 1, 0, 2, 0, 3]])
    assert rows.dtype == cols.dtype == np.int32


@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_csr_round_trip_keeps_the_causal_blocks(density):
    mask = np.random.default_rng(0).random((3, 7, 7)) < density
    assert (layouts.from_csr(*layouts.to_csr(mask)) == np.tril(mask)).all()


def test_the_operator_takes_the_csr():
    call = Attention("layout", new=90, block=16, poison=False).call(CPU.dtype)
    CPU.check(call.with_inputs(**layouts.to_csr(layouts.local_strided(6, 1, 2, layouts=2))._asdict()))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (layouts.to_csr, [np.ones((2, 3))], r"blocks, blocks.*\[2, 3\]"),
        (layouts.picture, [[True]], r"blocks, blocks.*\[1\]"),
        (layouts.to_csr, [[[0, -np.inf], [0, 0]]], "booleans.*-inf"),
        (layouts.local_strided, [8, 2, 0], "stride.*at least 1.*0"),
        (layouts.local_global, [8.5, 2, 0], "blocks.*integer.*8.5"),
        (layouts.from_csr, [[0, 1], [0]], r"block_row_indices must be.*\[2\]"),
        (layouts.from_csr, [[[0, 2, 1]], [[0, 1]]], r"block_row_indices\[0\] must rise"),
        (layouts.from_csr, [[[0, 1, 2]], [[0, 2]]], r"block_col_indices\[0\] must lie in \[0, 2\); got 2"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
