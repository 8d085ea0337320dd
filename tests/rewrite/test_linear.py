"""Linear attention: the standard operator, and the chunked gated delta rule as torch exports it."""

import numpy as np
import onnx
import pytest

from ort_attention import unfuse_model
from ort_attention.runtime.installation import has_operator
from tests.rewrite.compare import check_on, open_session, operators, rewritten, run
from tests.rewrite.graphs import FLOAT, Graph

pytestmark = pytest.mark.skipif(not has_operator("com.microsoft", "LinearAttention"), reason="ONNX Runtime is too old")

HEADS, KEY, VALUE, CHUNK = 2, 3, 5, 4
CHANNELS = {"q": [KEY], "k": [KEY], "v": [VALUE], "g": [], "beta": []}


def substitute(g, matrix, row):
    old = g.Gather(matrix, row, axis=3)
    part, above = g.Slice(old, [0], [row], [3]), g.Slice(matrix, [0, 0], [row, row], [3, 4])
    new = g.Add(part, g.ReduceSum(g.Mul(g.Unsqueeze(part, [-1]), above), [-2], keepdims=0))
    old, new = (g.Transpose(each, perm=[3, 1, 2, 0]) for each in (old, new))
    new = g.Transpose(g.ScatterND(old, np.arange(row)[:, None], new), perm=[3, 1, 2, 0])
    return write(g, matrix, row, new, 3)


def write(g, whole, place, part, axis):
    part = g.Unsqueeze(part, [axis])
    return g.ScatterElements(whole, g.Expand(place, g.Shape(part)), part, axis=axis)


def chunked(chunks=1, *, fill=0.0, hidden=1, rows=range(1, CHUNK), below=-1, last=-1, exclusive=0, update="Sub"):
    g = Graph()
    inputs = [g.input(name, FLOAT, ["batch", HEADS, "tokens", *more]) for name, more in CHANNELS.items()]
    zeros = g.Expand(0.0, g.Shape("q", end=3))  # so that all have the same batch and tokens
    inputs = [g.Add(each, g.Unsqueeze(zeros, [3]) if CHANNELS[each] else zeros) for each in inputs]
    state = g.input("recurrent_state", FLOAT, ["batch", HEADS, KEY, VALUE])
    tokens = g.Shape("q", start=2, end=3)
    spare = g.Concat([0], g.Sub([chunks * CHUNK], tokens), axis=0)
    q, k, v, decay, beta = (g.Pad(each, spare, fill, [2]) for each in inputs)
    k_beta, v_beta = (g.Mul(each, g.Unsqueeze(beta, [-1])) for each in (k, v))
    q, k, k_beta, v_beta = (g.Reshape(each, [0, 0, chunks, CHUNK, -1]) for each in (q, k, k_beta, v_beta))
    gate = g.CumSum(g.Reshape(decay, [0, 0, chunks, CHUNK]), 3, exclusive=exclusive)
    between = g.Sub(g.Unsqueeze(gate, [4]), g.Unsqueeze(gate, [3]))
    between = g.Exp(g.Where(np.triu(np.ones((CHUNK, CHUNK), bool), hidden), -np.inf, between))
    system, scores = (g.Mul(g.MatMul(each, g.Transpose(k, perm=[0, 1, 2, 4, 3])), between) for each in (k_beta, q))
    system = g.Neg(g.Trilu(system, below, upper=0))
    for row in rows:
        system = substitute(g, system, row)
    system, factor = g.Add(system, np.eye(CHUNK)), g.Unsqueeze(g.Exp(gate), [-1])
    values, known = g.MatMul(system, v_beta), g.MatMul(system, g.Mul(k_beta, factor))
    q, end = g.Mul(q, factor), g.Gather(gate, last, axis=3)
    k = g.Mul(k, g.Unsqueeze(g.Exp(g.Sub(g.Unsqueeze(end, [3]), gate)), [-1]))
    output = g.Expand(0.0, g.Shape(values))
    for chunk in range(chunks):
        part = {each: g.Gather(each, chunk, axis=2) for each in (values, known, q, scores, k, end)}
        new = getattr(g, update)(part[values], g.MatMul(part[known], state))
        output = write(g, output, chunk, g.Add(g.MatMul(part[q], state), g.MatMul(part[scores], new)), 2)
        kept = g.Mul(state, g.Unsqueeze(g.Exp(part[end]), [2, 3]))
        state = g.Add(kept, g.MatMul(g.Transpose(part[k], perm=[0, 1, 3, 2]), new))
    g.output(g.Slice(g.Reshape(output, [0, HEADS, -1, VALUE]), [0], tokens, [2]), "y")
    g.output(state, "next_state")
    return g.model()


def feeds(tokens):
    random = np.random.default_rng(tokens)
    arrays = {name: random.uniform(-1, 1, (2, HEADS, tokens, *more)) for name, more in CHANNELS.items()}
    arrays |= {"g": -abs(arrays["g"]), "recurrent_state": random.normal(size=(2, HEADS, KEY, VALUE))}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


@pytest.mark.parametrize("chunks", [1, 3])
def test_the_chunked_rule_becomes_one_node_and_goes_back_to_standard_operators(chunks):
    calls = [feeds(1), feeds(chunks * CHUNK - 1), feeds(chunks * CHUNK)]
    fused, report = check_on(chunked(chunks), calls)
    assert report.did("linear attention")
    assert not {"CumSum", "MatMul", "Pad"} & set(operators(fused))
    unfuse_model(fused)
    assert not any(node.domain for node in fused.graph)
    expected, actual = (run(open_session(model), calls[1]) for model in (chunked(chunks), fused))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


@pytest.mark.parametrize(
    "twist",
    [
        {"fill": 0.5},
        {"hidden": 0},
        {"rows": (1, 3)},
        {"rows": (1, 3, 2)},
        {"below": 0},
        {"exclusive": 1},
        {"update": "Add"},
    ],
    ids=str,
)
def test_another_recurrence_is_left_alone(twist):
    assert not rewritten(chunked(**twist))[1].changed


def test_a_state_that_is_carried_in_another_way_stays_as_it_is_computed():
    fused, _ = check_on(chunked(last=-2), [feeds(3)])
    assert "CumSum" in operators(fused)


@pytest.mark.skipif(not onnx.defs.has("LinearAttention"), reason="onnx is too old")
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_the_standard_operator_becomes_onnx_runtimes(rule):
    g, random = Graph(), np.random.default_rng(0)
    g.opset = 27
    shapes = {"q": [2, 6, 4 * KEY], "k": [2, 6, 2 * KEY], "v": [2, 6, 2 * VALUE], "state": [2, 2, KEY, VALUE]}
    shapes |= {"decay": [2, 6, 2 * KEY]} if "gated" in rule else {"": None}
    shapes |= {"beta": [2, 6, 1]} if "delta" in rule else {}
    inputs = [name and g.input(name, FLOAT, shape) for name, shape in shapes.items()]
    results = g.LinearAttention(*inputs, outputs=2, q_num_heads=4, kv_num_heads=2, update_rule=rule)
    g.output(results[0], "y")
    g.output(results[1], "next_state")
    call = {name: random.uniform(-1, 0.3, shape).astype(np.float32) for name, shape in shapes.items() if name}
    fused, report = check_on(g.model(), [call])
    assert (fused.graph[0].domain, report.left) == ("com.microsoft", [])
    unfuse_model(fused)
    assert not any(node.domain for node in fused.graph)
