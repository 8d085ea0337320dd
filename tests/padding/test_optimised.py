"""Files that ONNX Runtime's optimizer has been over."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.rewrite.compare import check_on, open_session, operators, rewritten, run
from tests.rewrite.graphs import FLOAT, Graph

INT32 = TensorProto.INT32
MICROSOFT = {"domain": "com.microsoft"}
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((3, 6, 16), np.float32)
LENGTHS = np.array([6, 2, 4], np.int32)
REAL = np.arange(6) < LENGTHS[:, None]
MASKS = {
    "none": None,
    "keys": (["batch", "tokens"], REAL[:, ::-1]),
    "queries_and_keys": (["batch", "tokens", "tokens"], RANDOM.random((3, 6, 6)) < 0.7),
    "ends": (["batch"], LENGTHS),
    "ends_and_starts": (["twice_batch"], [*LENGTHS, 1, 0, 2]),
    "ends_and_offsets": (["longer"], [*LENGTHS, 0, 6, 12, 18, 0, 6, 12, 18]),
}


def inputs(form):
    g, feeds = Graph(), {"x": X}
    g.input("x", FLOAT, ["batch", "tokens", 16])
    if MASKS[form]:
        feeds[g.input("mask", INT32, MASKS[form][0])] = np.array(MASKS[form][1], np.int32)
    return g, "mask" * ("mask" in feeds), feeds


def check(g, feeds, layers=1):
    fused, report = check_on(g.model(), [feeds])
    assert (len(report.fused), report.left) == (layers, [])
    assert not {"Attention", "QAttention", "MultiHeadAttention", "EmbedLayerNormalization"} & set(operators(fused))
    return fused, report


@pytest.mark.parametrize("form", MASKS)
def test_attention_with_each_form_of_mask(form):
    g, mask, feeds = inputs(form)
    g.output(g.Attention("x", g.weight(16, 48), g.weight(48), mask, num_heads=2, **MICROSOFT), "y")
    absorbed = check(g, feeds)[1].layers[0].absorbed
    assert ("bias" in absorbed) == (form == "queries_and_keys")


def test_attention_with_a_bias_a_scale_and_wider_values():
    g, mask, feeds = inputs("ends")
    feeds[g.input("bias", FLOAT, [1, 2, "tokens", "tokens"])] = RANDOM.standard_normal((1, 2, 6, 6), np.float32)
    attributes = {"num_heads": 2, "scale": 0.7, "qkv_hidden_sizes": [8, 8, 24]}
    g.output(g.Attention("x", g.weight(16, 40), g.weight(40), mask, "", "bias", **attributes, **MICROSOFT), "y")
    check(g, feeds)


def test_causal_attention_with_a_past():
    g, _, feeds = inputs("none")
    feeds[g.input("past", FLOAT, [2, "batch", 2, "past", 8])] = RANDOM.standard_normal((2, 3, 2, 4, 8), np.float32)
    weights = g.weight(16, 48), g.weight(48)
    y, present = g.Attention("x", *weights, "", "past", num_heads=2, unidirectional=1, outputs=2, **MICROSOFT)
    g.output(y, "y")
    g.output(present, "present")
    check(g, feeds)


@pytest.mark.parametrize("columns", [(), (48,)], ids=["one_scale", "a_scale_a_column"])
def test_quantised_attention(columns):
    g, mask, feeds = inputs("keys")
    codes, scale, zero = g.DynamicQuantizeLinear("x", outputs=3)
    weight, zeros = (RANDOM.integers(100, 156, shape).astype(np.uint8) for shape in ((16, 48), columns))
    scales = RANDOM.uniform(0.005, 0.01, columns)
    g.output(g.QAttention(codes, weight, g.weight(48), scale, scales, mask, zero, zeros, num_heads=2, **MICROSOFT), "y")
    check(g, feeds)


@pytest.mark.parametrize("form", ["ends", "ends_and_offsets"])
def test_multi_head_attention_with_an_index(form):
    g, mask, feeds = inputs(form)
    g.output(g.MultiHeadAttention("x", "x", "x", "", mask, num_heads=2, **MICROSOFT), "y")
    check(g, feeds)


@pytest.mark.parametrize("is_masked", [True, False])
def test_embeddings_with_masked_mean_pooling(is_masked):
    """The node counts the mask's ones, so under left padding, attention and pooling read different tokens."""
    g = Graph()
    ids, kinds, mask = (g.input(name, INT32, ["batch", "tokens"]) for name in ("ids", "kinds", "mask"))
    tables = [g.weight(rows, 16) for rows in (20, 8, 2)]
    x, index = g.EmbedLayerNormalization(
        ids, kinds, *tables, g.weight(16), g.weight(16), mask * is_masked, outputs=2, **MICROSOFT
    )
    x = g.Attention(x, g.weight(16, 48), g.weight(48), index, num_heads=2, **MICROSOFT)
    g.output(g.ReduceSum(g.Mul(x, g.Cast(g.Unsqueeze(mask, [2]), to=FLOAT)), [1]), "y")
    feeds = {"ids": RANDOM.integers(20, size=(3, 6)), "kinds": REAL, "mask": REAL[:, ::-1]}
    feeds = {name: x.astype(np.int32) for name, x in feeds.items()}
    # Without a mask, the original adds -10,000 to every score, which rounds them.
    fused, _ = check_on(g.model(), [feeds], 2e-5 if is_masked else 2e-3)
    assert ("VarlenAttention" if is_masked else "GroupQueryAttention") in operators(fused)


def test_quantised_embeddings():
    g = Graph()
    ids, kinds, mask = (g.input(name, INT32, ["batch", "tokens"]) for name in ("ids", "kinds", "mask"))
    codes = [RANDOM.integers(256, size=shape).astype(np.uint8) for shape in ((20, 16), (8, 16), (2, 16), 16, 16)]
    scales, zeros = RANDOM.uniform(0.005, 0.02, 5), RANDOM.integers(100, 156, 5).astype(np.uint8)
    x, index = g.QEmbedLayerNormalization(ids, kinds, *codes, mask, *scales, *zeros, outputs=2, **MICROSOFT)
    g.output(g.Attention(x, g.weight(16, 48), g.weight(48), index, num_heads=2, **MICROSOFT), "y")
    feeds = {"ids": RANDOM.integers(20, size=(3, 6)), "kinds": REAL, "mask": REAL}
    check(g, {name: x.astype(np.int32) for name, x in feeds.items()})


def test_real_tokens_keep_their_rows_where_attention_only_counts_the_mask():
    g, mask, feeds = inputs("keys")
    lengths = g.ReduceSum(mask, [1], keepdims=0)
    g.output(g.Attention("x", g.weight(16, 48), g.weight(48), lengths, num_heads=2, **MICROSOFT), "y")
    fused, report = rewritten(model := g.model(), skip_padding=True)
    expected, actual = (run(open_session(each), feeds)["y"][feeds[mask] == 1] for each in (model, fused))
    assert report.did("padding")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("form", ["projecting", "separate", "interleaved"])
def test_packing_mode_gives_the_padded_answers(form):
    """Its nodes have no CPU kernels, so the padded form stands in for the original."""
    weight, bias = RANDOM.standard_normal((16, 48)) / 4, RANDOM.standard_normal(48)
    g, lengths, feeds = inputs("ends")
    g.output(g.Attention("x", weight, bias, lengths, num_heads=2, **MICROSOFT), "y")
    expected = run(open_session(g.model()), feeds)["y"] * REAL[..., None]

    g, lengths, feeds = inputs("ends")
    rows, *places, _ = g.RemovePadding("x", lengths, outputs=4, **MICROSOFT)
    if form == "projecting":
        rows = g.PackedAttention(rows, weight, bias, *places, num_heads=2, **MICROSOFT)
    elif form == "separate":
        qkv = [g.MatMul(rows, part) for part in np.split(weight, 3, axis=1)]
        rows = g.PackedMultiHeadAttention(*qkv, bias, *places, num_heads=2, **MICROSOFT)
    else:
        qkv = g.Transpose(g.Reshape(g.Add(g.MatMul(rows, weight), bias), [-1, 3, 2, 8]), perm=[0, 2, 1, 3])
        rows = g.PackedMultiHeadAttention(qkv, "", "", "", *places, num_heads=2, **MICROSOFT)
    g.output(g.RestorePadding(rows, places[0], **MICROSOFT), "y")
    fused, report = rewritten(g.model())
    assert [layer.operator for layer in report.layers] == ["VarlenAttention"]
    np.testing.assert_allclose(run(open_session(fused, optimize=True), feeds)["y"], expected, atol=1e-5)


def test_what_only_a_cuda_kernel_defines_is_left():
    g, mask, _ = inputs("keys")
    g.output(g.Attention("x", g.weight(16, 48), g.weight(48), mask, num_heads=2, do_rotary=1, **MICROSOFT), "y")
    fused, report = rewritten(g.model())
    assert (report.changed, len(report.left), operators(fused).count("Attention")) == (False, 1, 1)
