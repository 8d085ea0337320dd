"""On the CPU, AddNorm and BiasActivation may write over their input, which spares a model a quarter of its memory."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.ops.backends import CPU, CPU_TARGETS, Run, on
from tests.ops.call import make_model
from tests.ops.cases import CASES
from tests.ops.inputs import prepared
from tests.ops.tolerance import assert_matches


@on(CPU_TARGETS)
@pytest.mark.parametrize("name", ["layer_norm", "pre_norm", "norm_of_333", "gelu", "separate_up"])
def test_the_output_may_be_the_input(name, target):
    call, expected = prepared(CASES[f"rowwise-{name}"], target.dtype)
    run = Run(target, call, expected)
    run.outputs["output"].write(call.inputs["input"])
    run.inputs["input"] = run.outputs["output"]
    run.bind()
    run.launch()
    assert_matches(call, run.results(), expected, target.precision)


def between_nodes(call, *also):
    """Runs the call on a tensor of the session's own, which has the declared shape of the output."""
    nodes = [helper.make_node("Neg", ["negated"], ["input"]), call.node(), *also]
    nodes.append(helper.make_node("Neg", [nodes[-1].output[0]], ["result"]))
    feeds = call.with_inputs(input=None, negated=-call.inputs["input"]).inputs
    model = make_model(nodes, dict.fromkeys(feeds, np.float32), {"result": np.float32})
    for name in ("input", "output"):
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["b", "s", "c"]))
    return -CPU.session(model).run(None, feeds)[0]


@pytest.mark.parametrize("name", ["layer_norm", "gelu"])
def test_an_input_that_is_read_again_stays(name):
    call, expected = prepared(CASES[f"rowwise-{name}"], CPU.dtype)
    output = between_nodes(call)
    assert_matches(call, {"output": output}, expected, CPU.precision)
    later = between_nodes(call, helper.make_node("Sub", ["output", "input"], ["difference"]))
    np.testing.assert_array_equal(later, output - call.inputs["input"])


def test_a_gated_output_that_is_declared_as_wide_as_the_input_is_refused():
    with pytest.raises(Exception, match="output must not share the memory of input when gated"):
        between_nodes(CASES["rowwise-gate_then_up"].call(CPU.dtype))
