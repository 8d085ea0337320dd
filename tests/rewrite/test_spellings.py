"""Other ways to write the same attention, and features beyond Llama's. Each must be absorbed."""

import numpy as np
import pytest
from onnx import helper

from tests.rewrite.compare import STEPS, check_decoder, operators
from tests.rewrite.graphs import FLOAT, LOWEST, Decoder
from tests.rewrite.test_twists import FLOAT16, also, from_table, softmax_in_parts, with_sink

LLAMA = {"rotary", "head repetition", "cache", "scale", "causal", "padding"}


def rotate_split(g, x):
    (a, b), cos, sin = g.halves(x), g.halves(g.cos)[0], g.halves(g.sin)[1]
    return g.Concat(g.Sub(g.Mul(cos, a), g.Mul(sin, b)), g.Add(g.Mul(a, sin), g.Mul(b, cos)), axis=-1)


def rotate_as_complex(g, x):
    pairs = g.Reshape(x, [0, 0, 0, -1, 2])
    real, imaginary = (g.Gather(pairs, part, axis=-1) for part in (0, 1))
    cos, sin = g.halves(g.cos)[0], g.halves(g.sin)[0]
    parts = g.Sub(g.Mul(real, cos), g.Mul(imaginary, sin)), g.Add(g.Mul(real, sin), g.Mul(imaginary, cos))
    return g.Reshape(g.Concat(*(g.Unsqueeze(part, [-1]) for part in parts), axis=-1), [0, 0, 0, -1])


def rotate_by_assignment(g, x):
    """out[..., 0::2] = ... and out[..., 1::2] = ..., as dynamo exports them."""
    even, odd = (g.Slice(x, [first], [8], [3], [2]) for first in (0, 1))
    cos, sin = g.halves(g.cos)[0], g.halves(g.sin)[0]
    parts = g.Sub(g.Mul(even, cos), g.Mul(odd, sin)), g.Add(g.Mul(even, sin), g.Mul(odd, cos))
    result, order = g.Expand(0.0, g.Shape(x)), [3, 1, 2, 0]
    for first, part in enumerate(parts):
        old, new = (g.Transpose(each, perm=order) for each in (result, part))
        result = g.Transpose(g.ScatterND(old, np.arange(first, 8, 2)[:, None], new), perm=order)
    return result


def rotate_partly(g, x):
    turned, rest = g.halves(x)
    cos, sin = Decoder.tables(g, g.halves(g.angles())[0])
    return g.Concat(g.Add(g.Mul(turned, cos), g.Mul(g.swap(turned), sin)), rest, axis=-1)


def tables_by_lookup(g, angles):
    table = np.outer(np.arange(512), np.tile(np.linspace(1, 0.01, 4), 2))
    return [g.Unsqueeze(g.Gather(f(table), g.positions), [1]) for f in (np.cos, np.sin)]


def tables_by_slicing(g, angles):
    table = np.outer(np.arange(512), np.tile(np.linspace(1, 0.01, 4), 2))
    bounds = [g.Unsqueeze(each, [0]) for each in (g.past_length, g.total)]
    return [g.Slice(f(table), *bounds, [0]) for f in (np.cos, np.sin)]


def tables_squeezed_under_a_condition(g, angles):
    """TorchScript guards each squeeze of a tensor of unknown shape with an If."""

    def branch(op_type, table):
        result = f"{op_type}_of_{table}"
        node = helper.make_node(op_type, [table, *([g.constant([0])] if op_type == "Squeeze" else [])], [result])
        return helper.make_graph([node], result, [], [helper.make_tensor_value_info(result, FLOAT, None)])

    turns, tables = np.outer(np.arange(512), np.tile(np.linspace(1, 0.01, 4), 2))[None], []
    for function in (np.cos, np.sin):
        table = g.Slice(function(turns), [0], g.Unsqueeze(g.total, [0]), [1])
        is_one = g.Equal(g.size(table, 0), 1)
        rows = g.If(is_one, then_branch=branch("Squeeze", table), else_branch=branch("Identity", table))
        tables.append(g.Unsqueeze(g.Gather(rows, g.positions), [1]))
    return tables


def rotate_by_layer(g, x):
    g.cos, g.sin = g.tables(g.Mul(g.angles(), 1.0 + g.layer))
    return Decoder.rotate(g, x)


def packed(cut):
    return {"project": lambda g, x: cut(g, g.MatMul(x, g.weight(g.hidden, 64)))}


def cut_by_group(g, qkv):
    groups = g.Reshape(qkv, [0, 0, 2, 4, 8])
    parts = g.Split(groups, [2, 1, 1], axis=3, outputs=3)
    return [g.Transpose(g.Reshape(part, [0, 0, -1, 8]), perm=[0, 2, 1, 3]) for part in parts]


def cut_value_first(g, qkv):
    v, q, k = g.Split(qkv, [16, 32, 16], axis=2, outputs=3)
    return [g.split_heads(each) for each in (q, k, v)]


def cut_by_sequence(g, qkv):
    parts = g.SplitToSequence(qkv, [32, 16, 16], axis=2)
    return [g.split_heads(g.SequenceAt(parts, index)) for index in range(3)]


def grouped_products(g, q, k, v):
    """No head is repeated: the products broadcast over each group."""
    q, k, v = g.rotate(q), g.append(g.rotate(k), "key"), g.append(v, "value")
    scores = g.MatMul(
        g.Reshape(g.Unsqueeze(q, [1]), [0, 2, 2, 0, 8]), g.Transpose(g.Unsqueeze(k, [2]), perm=[0, 1, 2, 4, 3])
    )
    weights = g.Softmax(g.Where(g.Unsqueeze(g.visible(), [1]), g.scale(scores), LOWEST))
    return g.Reshape(g.Transpose(g.MatMul(weights, g.Unsqueeze(v, [2])), perm=[0, 3, 1, 2, 4]), [0, 0, -1])


def batched_products(g, q, k, v):
    """Batch and heads share an axis, as with torch.bmm."""

    def fold(x):
        return g.Reshape(x, g.Concat([-1], g.Shape(x, start=2), axis=0))

    def unfold(x):
        return g.Reshape(g.Unsqueeze(x, [1]), [-1, 4, 0, 0])

    q, k, v = g.rotate(q), g.repeat(g.append(g.rotate(k), "key")), g.repeat(g.append(v, "value"))
    scores = g.MatMul(fold(g.scale(q)), g.Transpose(fold(k), perm=[0, 2, 1]))
    return g.merge_heads(unfold(g.MatMul(g.Softmax(fold(g.masked(unfold(scores)))), fold(v))))


def products_with_the_tokens_first(g, q, k):
    """What ONNX Runtime's optimiser makes of a Transpose of the batch axis."""
    q, k = (g.Transpose(each, perm=[2, 0, 1, 3]) for each in (q, k))
    return g.FusedMatMul(q, k, transBatchA=1, transBatchB=1, transB=1, alpha=0.3, domain="com.microsoft")


def safe_softmax(g, scores):
    """How torch decomposes scaled_dot_product_attention's guard against rows with no key."""
    finite = g.Cast(g.Not(g.Equal(scores, -np.inf)), to=7)
    has_key = g.Cast(g.ReduceMax(finite, [-1]), to=9)
    return g.Where(g.Not(has_key), 0.0, g.Softmax(scores))


def arithmetic_mask(g, scores):
    padding = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(g.mask, [1, 2]), to=FLOAT)), -10000.0)
    return g.Add(g.Sub(scores, g.Mul(g.Cast(g.Greater(g.columns, g.rows), to=FLOAT), 1e9)), padding)


def multiplied_mask(g, scores):
    keep = g.Cast(g.visible(), to=FLOAT)
    return g.Add(g.Mul(scores, keep), g.Mul(g.Sub(1.0, keep), -1e4))


def alibi(g):
    return g.Mul(g.Cast(g.lag(), to=FLOAT), -(2.0 ** -np.arange(1, 5)).reshape(4, 1, 1))


def quantised(g, x):
    def project(heads):
        codes = g.random.integers(-100, 100, (g.hidden, heads * 8), np.int8)
        activations, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
        return g.Mul(g.Cast(g.MatMulInteger(activations, codes, zero), to=FLOAT), g.Mul(scale, 0.005))

    return [g.split_heads(project(heads)) for heads in (4, 2, 2)]


def four_bit(g, x):
    def project(width):
        codes, scales = g.random.integers(0, 255, (width, 1, 8), np.uint8), np.full(width, 0.05)
        return g.MatMulNBits(x, codes, scales, K=16, N=width, bits=4, block_size=16, domain="com.microsoft")

    return [g.split_heads(project(width)) for width in (32, 16, 16)]


# name: (changes, what is absorbed beyond Llama's attention)
SPELLINGS = {
    "plain": ({}, ""),
    "one_kv_head": ({"kv_heads": 1}, ""),
    "rotation_by_halves": ({"rotate": rotate_split}, ""),
    "rotation_as_complex_product": ({"rotate": rotate_as_complex}, ""),
    "rotation_by_assignment": ({"rotate": rotate_by_assignment}, ""),
    "rotation_by_gather_and_signs": (
        {"swap": lambda g, x: g.Mul(g.Gather(x, np.roll(np.arange(8), 4), axis=-1), np.repeat([-1.0, 1.0], 4))},
        "",
    ),
    "rotation_by_matrix": (
        {"swap": lambda g, x: g.MatMul(x, np.kron([[0.0, 1.0], [-1.0, 0.0]], np.eye(4)))},
        "",
    ),
    "sign_in_the_table": (
        {
            "swap": lambda g, x: g.Concat(*g.halves(x)[::-1], axis=-1),
            "tables": lambda g, a: (g.Cos(g.Concat(a, a, axis=-1)), g.Concat(g.Neg(g.Sin(a)), g.Sin(a), axis=-1)),
        },
        "",
    ),
    "partial_rotation": ({"rotate": rotate_partly}, ""),
    "channels_shuffled_first": ({"norm": lambda g, x: g.Gather(x, [0, 2, 4, 6, 1, 3, 5, 7], axis=-1)}, ""),
    "tables_by_lookup": ({"tables": tables_by_lookup}, ""),
    "tables_by_slicing": ({"tables": tables_by_slicing}, ""),
    "tables_squeezed_under_a_condition": ({"tables": tables_squeezed_under_a_condition}, ""),
    "frequencies_by_length": (
        {"angles": lambda g: g.Mul(Decoder.angles(g), g.Where(g.Greater(g.total, 10), 0.25, 1.0))},
        "",
    ),
    "frequencies_by_layer": ({"rotate": rotate_by_layer}, ""),
    "packed_by_group": (packed(cut_by_group), "packed QKV"),
    "packed_through_a_sequence": (packed(cut_by_sequence), "packed QKV"),
    "heads_stacked_from_a_sequence": (
        {
            "repeat": lambda g, x: g.Reshape(
                g.ConcatFromSequence(g.SequenceConstruct(x, x), axis=2, new_axis=1), [0, 4, -1, 8]
            )
        },
        "",
    ),
    "packed_value_first": (packed(cut_value_first), "packed QKV"),
    # One layer, because dynamic quantisation takes its range from padding tokens too.
    "int8_projections": ({"project": quantised, "layers": 1}, ""),
    "four_bit_projections": ({"project": four_bit}, ""),
    "norm_with_offset_weight": ({"norm": lambda g, x: g.Mul(g.rms(x), g.Add(g.weight(8), 1.0))}, "Q/K norm"),
    "norm_by_power": (
        {"norm": lambda g, x: g.Mul(x, g.Pow(g.Add(g.ReduceSum(g.Pow(x, 2.0), [3]), 0.5), -0.5))},
        "Q/K norm",
    ),
    "layer_norm_stays_in_front": ({"norm": lambda g, x: g.LayerNormalization(x, g.weight(8))}, ""),
    "heads_repeated_by_gather": ({"repeat": lambda g, x: g.Gather(x, [0, 0, 1, 1], axis=1)}, ""),
    "heads_repeated_by_concat": (
        {"repeat": lambda g, x: g.Reshape(g.Concat(*[g.Unsqueeze(x, [2])] * 2, axis=2), [0, 4, -1, 8])},
        "",
    ),
    "heads_broadcast": ({"attend": grouped_products}, ""),
    "batch_and_heads_folded": ({"attend": batched_products}, ""),
    "einsum": (
        {
            "scores": lambda g, q, k: g.scale(g.Einsum(q, k, equation="bhqd,bhkd->bhqk")),
            "mix": lambda g, w, v: g.Einsum(w, v, equation="...qk,...kd->...qd"),
        },
        "",
    ),
    "fused_matmul": (
        {"scores": lambda g, q, k: g.FusedMatMul(q, k, transB=1, alpha=0.3, domain="com.microsoft")},
        "",
    ),
    "fused_matmul_with_the_tokens_first": ({"scores": products_with_the_tokens_first}, ""),
    "keys_times_queries": (
        {
            "scores": lambda g, q, k: g.Transpose(
                g.scale(g.MatMul(k, g.Transpose(q, perm=[0, 1, 3, 2]))), perm=[0, 1, 3, 2]
            )
        },
        "",
    ),
    "scale_from_the_shape": (
        {"scores": lambda g, q, k: g.Div(Decoder.scores(g, q, k), g.Sqrt(g.Cast(g.size(q, -1), to=FLOAT)))},
        "",
    ),
    "arithmetic_mask": ({"masked": arithmetic_mask}, ""),
    "scores_times_the_mask": ({"masked": multiplied_mask}, ""),
    "softmax_in_parts": (softmax_in_parts(lambda g, e: g.ReduceSum(e, [-1])), ""),
    "softmax_in_parts_with_its_axis_restored": (
        softmax_in_parts(lambda g, e: g.Unsqueeze(g.ReduceSum(e, [3], keepdims=0), [3])),
        "",
    ),
    "weights_read_by_a_dead_node": ({"mix": lambda g, w, v: (g.ReduceMean(w, [1]), g.MatMul(w, v))[1]}, ""),
    "mask_from_a_table": ({"rule": lambda g: from_table(g, np.tri(256, dtype=bool))}, ""),
    "sum_of_masks_clamped": ({"masked": lambda g, s: g.Max(Decoder.masked(g, s), LOWEST)}, ""),
    "guard_on_the_scores": (
        {"masked": lambda g, s: g.Add(s, g.Where(g.visible(), 0.0, -np.inf)), "softmax": safe_softmax},
        "",
    ),
    "guard_on_the_weights": ({"softmax": lambda g, s: g.Where(g.Not(g.visible()), 0.0, g.Softmax(s))}, ""),
    "weights_times_the_mask": ({"softmax": lambda g, s: g.Mul(g.Softmax(s), g.Cast(g.visible(), to=FLOAT))}, ""),
    "softcap": ({"scale": lambda g, s: g.cap(Decoder.scale(g, s))}, "softcap"),
    "sinks": ({"softmax": lambda g, s: g.Slice(g.Softmax(with_sink(g, s)), [0], [-1], [3])}, "sinks"),
    "alibi": ({"scale": lambda g, s: g.Add(Decoder.scale(g, s), alibi(g))}, "relative bias"),
    "alibi_added_to_the_mask": ({"masked": lambda g, s: g.Add(s, Decoder.masked(g, alibi(g)))}, "relative bias"),
    "alibi_filled_by_the_mask": (
        {"masked": lambda g, s: g.Add(s, g.Where(g.visible(), alibi(g), LOWEST))},
        "relative bias",
    ),
    "window_of_one": (also(lambda g: g.Less(g.lag(), 1)), "window 1"),
    "window_of_five": (also(lambda g: g.LessOrEqual(g.lag(), 4)), "window 5"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_absorbed(name):
    changes, extra = SPELLINGS[name]
    fused, report = check_decoder(Decoder(**{"layers": 2} | changes).model())
    assert {frozenset(layer.absorbed) for layer in report.layers} == {frozenset(LLAMA | {extra}) - {""}}
    assert report.in_place, report.in_place_reason
    assert "Softmax" not in operators(fused)
    if extra != "relative bias" and name != "frequencies_by_length":
        assert not {"Range", "Where"} & set(operators(fused))


@pytest.mark.parametrize("window", [300, 4096, 131072])
def test_a_window_is_found_however_long(window):
    model = Decoder(**also(lambda g: g.Greater(g.columns, g.Sub(g.rows, window)))).model()
    _, report = check_decoder(model, steps=[(window - 1, 3)])
    assert report.windows == [window]


def test_a_long_window_is_found_without_a_cache():
    _, report = check_decoder(Decoder(has_cache=False, **also(lambda g: g.Less(g.lag(), 32768))).model())
    assert report.windows == [32768]


def test_float16_scores_with_values_that_were_widened():
    """As torch's tracer writes a float16 model whose mask is in float32."""

    def attend(g, *qkv):
        q, k, v = (g.Cast(each, to=FLOAT16) for each in qkv)
        scores = g.Cast(g.MatMul(q, g.Transpose(g.repeat(k), perm=[0, 1, 3, 2])), to=FLOAT)
        return g.merge_heads(g.MatMul(g.Softmax(g.masked(g.scale(scores))), g.Cast(g.repeat(v), to=FLOAT)))

    _, report = check_decoder(Decoder(has_cache=False, attend=attend).model(), STEPS[:1], tolerance=4e-3)
    assert set(report.layers[0].absorbed) == LLAMA - {"rotary", "cache"}


def test_casts_round_a_float16_softmax_go():
    def attend(g, *qkv):
        q, k, v = (g.Cast(each, to=FLOAT16) for each in qkv)
        scores = g.Cast(g.MatMul(q, g.Transpose(g.repeat(k), perm=[0, 1, 3, 2])), to=FLOAT)
        weights = g.Cast(g.Softmax(g.masked(g.scale(scores))), to=FLOAT16)
        return g.Cast(g.merge_heads(g.MatMul(weights, g.repeat(v))), to=FLOAT)

    fused, report = check_decoder(Decoder(has_cache=False, attend=attend).model(), STEPS[:1], tolerance=4e-3)
    assert set(report.layers[0].absorbed) == LLAMA - {"rotary", "cache"}
    assert "Transpose" not in operators(fused)
