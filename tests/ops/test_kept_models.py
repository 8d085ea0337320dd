"""Models that a release wrote keep their answers in every later one. Add files to kept/; never change one.

Beside each model, an archive holds its inputs and the float64 reference's outputs, by name.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.ops.backends import TARGETS, on
from tests.ops.call import OUTPUTS
from tests.ops.tolerance import FP32

MODELS = sorted(Path(__file__).with_name("kept").glob("*.onnx"))


def test_every_operator_has_one():
    assert {node.op_type for path in MODELS for node in onnx.load(path).graph.node} == set(OUTPUTS)


@on([target for target in TARGETS if target.precision == FP32])
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_kept_model_gives_its_recorded_outputs(path, target):
    model, arrays = onnx.load(path), dict(np.load(path.with_suffix(".npz")))
    results = target.session(model).run(None, {value.name: arrays[value.name] for value in model.graph.input})
    for value, result in zip(model.graph.output, results, strict=True):
        np.testing.assert_allclose(result, arrays[value.name], atol=FP32.products, err_msg=value.name, strict=True)
