"""A com.microsoft node that changes its domain gives ONNX Runtime's answer, also where our own operator differs."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from ort_attention.passes.attention.contrib import move_contrib_nodes
from tests.ops.backends import CPU
from tests.ops.call import DOMAIN
from tests.ops.inputs import Attention, Draw, Rotary
from tests.ops.test_unfuse import standard_session, unfused
from tests.ops.tolerance import FP32


def assert_moves_unchanged(call):
    original = replace(call, domain="com.microsoft", in_place=False).model()
    try:
        wanted = standard_session(original).run(["output"], call.inputs)[0]
    except Exception:
        pytest.skip("this release of ONNX Runtime does not take the call")
    move_contrib_nodes(model := ir.from_proto(original))
    assert DOMAIN in {node.domain for node in model.graph}
    for session in (CPU.session(ir.to_proto(model)), standard_session(unfused(ir.to_proto(model)))):
        np.testing.assert_allclose(session.run(["output"], call.inputs)[0], wanted, atol=1e-4)


@pytest.mark.parametrize("extra", [0, 3])
@pytest.mark.parametrize(("new", "past"), [(4, (0, 0)), (1, (0, 0)), (1, (9, 9)), (4, (9,))])
def test_position_ids(new, past, extra):
    draw, call = (
        Draw("ids", FP32.dtype),
        Attention("ids", new=new, past=past, rotary=0, cache="growing").call(FP32.dtype),
    )
    ids = draw.rng.integers(9, size=(len(past), new + extra))
    assert_moves_unchanged(call.with_inputs(position_ids=ids, **draw.tables(40, 32)))


@pytest.mark.parametrize("columns", [16, 32])
def test_tables_of_a_partial_rotation(columns):
    call = Rotary("partial", width=32).call(FP32.dtype)
    assert_moves_unchanged(call.with_inputs(**Draw("tables", FP32.dtype).tables(14, columns)))
