"""The NumPy kernels and the symbolic interpreter against `onnx.reference`, and what is proved about sizes."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ort_attention.analysis.kernels import ELEMENTWISE, KERNELS, PREDICATES, REDUCTIONS
from ort_attention.analysis.symbolic import Shapes, example
from ort_attention.analysis.symbolic.evaluation import evaluate
from ort_attention.analysis.symbolic.expressions import as_atom
from tests.rewrite.graphs import BOOL, FLOAT, INT64, Graph

RANDOM = np.random.default_rng(0)
REALS, POSITIVE = RANDOM.standard_normal((2, 3, 4)) * 3, RANDOM.random((3, 4)) + 0.5
INTEGERS, DIVISORS = RANDOM.integers(-9, 9, (2, 3, 4)), np.array([1, -2, 3, 4])
TRUTHS, SPECIAL = RANDOM.random((3, 4)) < 0.5, np.array([np.inf, -np.inf, np.nan, 1.0])
PICKS = np.array([[1, -1], [0, 2]])

UNARY = ("Abs", "Ceil", "Cos", "Exp", "Floor", "Identity", "Neg", "Relu", "Round", "Sign", "Sin", "Tanh")
BINARY = ("Add", "Div", "Max", "Min", "Mul", "Sub", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
CASES = [
    *((name, [REALS], {}) for name in (*UNARY, "Flatten", "Transpose")),
    *((name, [POSITIVE], {}) for name in ("Log", "Reciprocal", "Sqrt")),
    *((name, inputs, {}) for name in BINARY for inputs in ([REALS, POSITIVE], [INTEGERS, DIVISORS])),
    *((name, [TRUTHS, TRUTHS[0]], {}) for name in ("And", "Or", "Xor")),
    *((name, [INTEGERS, DIVISORS], {}) for name in ("BitwiseAnd", "BitwiseOr", "Mod")),
    *((name, [REALS, [-1, 0]], {"keepdims": keeps}) for name in REDUCTIONS for keeps in (0, 1)),
    *((name, [INTEGERS, [1]], {"keepdims": 0}) for name in ("ReduceMax", "ReduceProd", "ReduceSum")),
    *(("Cast", [REALS], {"to": to}) for to in (BOOL, INT64, 10)),
    *(("CumSum", [INTEGERS, 1], {"reverse": a, "exclusive": b}) for a in (0, 1) for b in (0, 1)),
    *(("Slice", [INTEGERS, *bounds], {}) for bounds in (([1], [99], [2]), ([-1, 0], [-99, -1], [1, 2], [-2, 2]))),
    *(("Trilu", [REALS, diagonal], {"upper": upper}) for diagonal in (-1, 1) for upper in (0, 1)),
    ("BitwiseNot", [INTEGERS], {}),
    ("CastLike", [REALS, DIVISORS], {}),
    ("Clip", [REALS, -1.0, 2.0], {}),
    ("Clip", [INTEGERS, "", 2], {}),
    ("Concat", [INTEGERS, INTEGERS[:, :1]], {"axis": -2}),
    ("ConstantOfShape", [[2, 3]], {}),
    ("Expand", [DIVISORS, [2, 1, 1]], {}),
    ("EyeLike", [POSITIVE], {"k": 1}),
    ("Gather", [REALS, PICKS], {"axis": 1}),
    ("GatherElements", [POSITIVE[:2], PICKS], {"axis": 1}),
    ("GatherND", [REALS, PICKS], {}),
    ("GatherND", [REALS, PICKS], {"batch_dims": 1}),
    ("IsInf", [SPECIAL], {"detect_positive": 0}),
    ("IsNaN", [SPECIAL], {}),
    ("Mod", [INTEGERS, DIVISORS], {"fmod": 1}),
    ("NonZero", [TRUTHS], {}),
    ("Not", [TRUTHS], {}),
    ("Pad", [INTEGERS, [1, 0, 0, 2], 7, [2, 0]], {}),
    ("Pow", [POSITIVE, -0.5], {}),
    ("Range", [9, -2, -3], {}),
    ("Reshape", [INTEGERS, [0, -1, 2]], {}),
    ("ScatterElements", [POSITIVE[:2], PICKS, -POSITIVE[:2, :2]], {"axis": 1}),
    ("ScatterND", [REALS, PICKS, POSITIVE[:2]], {}),
    ("Split", [INTEGERS, [1, 3]], {"axis": 2, "outputs": 2}),
    ("Split", [INTEGERS], {"axis": 1, "outputs": 2, "num_outputs": 2}),
    ("Squeeze", [REALS[:1], [0]], {}),
    ("Sum", [REALS, POSITIVE, POSITIVE[0]], {}),
    ("Tile", [INTEGERS, [2, 1, 2]], {}),
    ("Unsqueeze", [INTEGERS, [-1, 1]], {}),
    ("Where", [TRUTHS, INTEGERS, DIVISORS], {}),
]


def test_every_kernel_has_a_case():
    assert {name for name, *_ in CASES} == set(KERNELS) >= set(ELEMENTWISE) >= set(PREDICATES)


@pytest.mark.parametrize(("name", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_constants_and_elements_agree_with_the_reference(name, inputs, attributes):
    g = Graph()
    results = getattr(g, name)(*inputs, **attributes)
    g.outputs += [helper.make_empty_tensor_value_info(each) for each in np.atleast_1d(results)]
    model = g.model()
    expected, shapes = ReferenceEvaluator(ir.to_proto(model)).run(None, {}), Shapes(model.graph, g.opset)
    for value, wanted in zip(model.graph.outputs, expected, strict=True):
        assert shapes.dims(value) == wanted.shape
        np.testing.assert_allclose(shapes.constant(value), wanted, rtol=1e-5, strict=True)
        index = tuple(shapes.algebra.index(f"axis {axis}", dim) for axis, dim in enumerate(wanted.shape))
        grid = {as_atom(at): each for at, each in zip(index, np.indices(wanted.shape), strict=True) if at != 0}
        elements = evaluate(shapes.element(value, index), grid, shapes.constant)
        np.testing.assert_allclose(np.broadcast_to(elements, wanted.shape).astype(float), wanted, rtol=1e-5)


def shapes_of(g):
    model = g.model()
    shapes = Shapes(model.graph, g.opset)
    return shapes, [shapes.dims(value) for value in model.graph.inputs]


def test_names_make_no_sizes_equal_and_nodes_do():
    g = Graph()
    a, b, c = (g.input(name, FLOAT, ["n", "m"]) for name in "abc")
    g.Concat(a, b, axis=1)
    g.Neg(c)
    _, (a, b, c) = shapes_of(g)
    assert a[0] == b[0]
    assert len({a[0], a[1], b[1], c[0], c[1]}) == 5


def test_a_table_bounds_the_length():
    g = Graph()
    x = g.input("x", FLOAT, ["batch", "tokens", 4])
    g.Add(x, g.Slice(np.zeros((77, 4)), [0], g.Shape(x, start=1, end=2), [0]))
    shapes, ((batch, tokens, _),) = shapes_of(g)
    assert (shapes.upper_bound(batch), shapes.upper_bound(tokens)) == (None, 77)


def test_a_position_embedding_fixes_the_number_of_patches():
    g = Graph()
    patches = g.Reshape(g.input("x", FLOAT, ["batch", 1, "height", "width"]), [0, -1])
    g.Add(patches, np.zeros(36))
    g.output(patches, "y")
    model = g.model()
    assert Shapes(model.graph, g.opset).dims(model.graph.outputs[0])[1] == 36


def test_examples_leave_several_tokens_after_a_long_stride():
    g = Graph()
    g.output(g.Conv(g.input("x", FLOAT, ["batch", 1, "samples"]), np.zeros((1, 1, 400)), strides=[640]), "y")
    model = g.model()
    shapes = Shapes(model.graph, g.opset)
    assert shapes.evaluate(shapes.dims(model.graph.outputs[0])[2], example(shapes, 0)) > 1


def test_examples_meet_what_convolutions_and_skip_connections_demand():
    g = Graph()
    x = g.Conv(g.input("x", FLOAT, ["batch", 1, "height", "width"]), np.zeros((1, 1, 9, 9)))
    g.Concat(x, g.Resize(g.MaxPool(x, kernel_shape=[8, 8], strides=[8, 8]), "", [1.0, 1.0, 8.0, 8.0]), axis=1)
    shapes, (dims,) = shapes_of(g)
    for number in range(3):
        sizes = example(shapes, number)
        assert shapes.accepts(sizes)
        assert all(side % 8 == 0 and side >= 16 for side in (shapes.evaluate(dim, sizes) for dim in dims[2:]))
