"""Attention and rotary nodes of the standard domain and of com.microsoft."""

import warnings

import numpy as np
import onnx_ir as ir
import pytest

from ort_attention.graph.domain import DOMAIN
from tests.rewrite.compare import check_decoder, check_on, open_session, operators, rewritten
from tests.rewrite.graphs import FLOAT, INT64, Decoder, Graph

INT32 = 6
MICROSOFT = {"domain": "com.microsoft"}


def onnx_cases():
    """The cases that the onnx package ships. Importing these modules makes them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case import node
        from onnx.backend.test.case.node import attention, rotaryembedding  # noqa: F401

    return [
        case for case in node._NodeTestCases if case.model.graph.node[0].op_type in ("Attention", "RotaryEmbedding")
    ]


def run_any_type(session, names, arrays):
    """ONNX Runtime's plain interface has no bfloat16."""
    import ctypes

    import onnxruntime

    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    arrays = [np.ascontiguousarray(array) for array in arrays]
    feeds = {n: wrap(a, int(ir.DataType.from_numpy(a.dtype))) for n, a in zip(names, arrays, strict=True)}
    return [
        np.frombuffer(
            ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), ir.DataType(value.element_type()).numpy()
        ).reshape(value.shape())
        for value in session.run_with_ort_values(None, feeds)
    ]


def test_the_cases_of_the_onnx_package():
    cases, left = onnx_cases(), {}
    for case in cases:
        model = ir.from_proto(case.model)
        model.ir_version = 10
        fused, report = rewritten(model)
        if report.left:
            left[case.name] = report.left[0].reason
            continue
        assert sum(node.domain == DOMAIN for node in fused.graph) == 1
        inputs, expected = case.data_sets[0]
        results = run_any_type(open_session(fused), [value.name for value in model.graph.inputs], inputs)
        for got, wanted in zip(results, expected, strict=True):
            tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}[wanted.dtype.name]
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=case.name)
    assert len(cases) > 90
    assert all("from before the softcap or the mask" in reason for reason in left.values()), left
    assert len(left) <= 5


def standard_attention(g, q, k, v):
    cos, sin = (g.Squeeze(g.halves(table)[0], [1]) for table in (g.cos, g.sin))
    q, k = (g.RotaryEmbedding(x, cos, sin) for x in (q, k))
    pasts = [f"past_key_values.{g.layer}.{kind}" for kind in ("key", "value")]
    mask = g.Expand(g.padding(), g.Concat(g.Shape(g.ids, start=1), [1], axis=0))
    mixed, *presents = g.Attention(q, k, v, mask, *pasts, is_causal=1, outputs=3)
    for present, past in zip(presents, pasts, strict=True):
        g.keep(present, past.replace("past_key_values", "present"))
    return g.merge_heads(mixed)


def multi_head_attention(g, q, k, v):
    table = np.outer(np.arange(64), np.linspace(1, 0.1, 4))
    start = g.Unsqueeze(g.past_length, [0])
    q, k = (g.merge_heads(g.RotaryEmbedding(x, start, np.cos(table), np.sin(table), **MICROSOFT)) for x in (q, k))
    pasts = [f"past_key_values.{g.layer}.{kind}" for kind in ("key", "value")]
    inputs = (q, k, g.merge_heads(v), "", g.Cast(g.mask, to=INT32), "", *pasts)
    mixed, *presents = g.MultiHeadAttention(*inputs, num_heads=4, unidirectional=1, outputs=3, **MICROSOFT)
    for present, past in zip(presents, pasts, strict=True):
        g.keep(present, past.replace("past_key_values", "present"))
    return mixed


@pytest.mark.parametrize("attend", [standard_attention, multi_head_attention])
def test_a_node_with_its_own_cache_becomes_safe_in_place(attend):
    fused, report = check_decoder(Decoder(layers=2, kv_heads=4, attend=attend, opset=23).model())
    assert [layer.absorbed for layer in report.layers] == [("rotary", "cache", "scale", "causal", "padding")] * 2
    assert report.in_place, report.in_place_reason
    assert "Transpose" not in operators(fused)


@pytest.mark.parametrize("form", ["bias", "lengths", "mask_by_query", "attention_bias", "stored_keys", "causal"])
def test_multi_head_cross_attention(form):
    g, random = Graph(), np.random.default_rng(0)
    shapes = {"q": ["batch", "queries", 16], "k": ["batch", "keys", 16], "v": ["batch", "keys", 24]}
    if form == "stored_keys":
        shapes |= {"k": ["batch", 2, "keys", 8], "v": ["batch", 2, "keys", 8]}
    inputs = [g.input(name, FLOAT, shape) for name, shape in shapes.items()] + [g.weight(56) if form == "bias" else ""]
    sizes = {"batch": 3, "queries": 4, "keys": 7}
    feeds = {
        name: random.standard_normal([sizes.get(d, d) for d in shape], np.float32) for name, shape in shapes.items()
    }
    if form == "lengths":
        inputs.append(g.input("lengths", INT32, ["batch"]))
        feeds["lengths"] = np.array([7, 2, 5], np.int32)
    elif form == "mask_by_query":
        inputs.append(g.input("mask", INT32, ["batch", "queries", "keys"]))
        feeds["mask"] = (random.random((3, 4, 7)) < 0.7).astype(np.int32)
    elif form == "attention_bias":
        inputs += ["", g.input("offsets", FLOAT, [1, 2, "queries", "keys"])]
        feeds["offsets"] = random.standard_normal((1, 2, 4, 7), np.float32)
    g.output(g.MultiHeadAttention(*inputs, num_heads=2, unidirectional=int(form == "causal"), **MICROSOFT), "y")
    fused, report = check_on(g.model(), [feeds])
    # ONNX Runtime's causal mask shows the last query every key, which no document says.
    assert report.layers[0].fused == ("MultiHeadAttention" not in operators(fused)) == (form != "causal")


def contrib_rotary(*extra_inputs, **attributes):
    g = Graph()
    table = np.outer(np.arange(16), np.linspace(1, 0.1, 4))
    x, ids = g.input("x", FLOAT, ["batch", "tokens", 16]), g.input("ids", INT64, ["batch", "tokens"])
    g.output(g.RotaryEmbedding(x, ids, np.cos(table), np.sin(table), *extra_inputs, **attributes, **MICROSOFT), "y")
    return g.model()


def test_a_namesake_changes_its_domain():
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 16), np.float32), "ids": np.arange(6).reshape(2, 3)}
    fused, _ = check_on(contrib_rotary(interleaved=1), [feeds])
    assert [node.domain for node in fused.graph if node.op_type == "RotaryEmbedding"] == [DOMAIN]


@pytest.mark.parametrize(
    ("model", "named"), [(contrib_rotary(1.0), "input 4"), (contrib_rotary(novelty=1), "attribute 'novelty'")]
)
def test_a_slot_or_attribute_from_a_later_release_is_left_alone(model, named):
    _, report = rewritten(model)
    assert named in report.left[0].reason
    assert not report.changed
