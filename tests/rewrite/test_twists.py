"""Graphs that look like attention but for one twist. Each must come out equal, fused or not."""

import numpy as np
import pytest

from tests.rewrite.compare import STEPS, check_decoder
from tests.rewrite.graphs import FLOAT, Decoder

FLOAT16 = 10


def also(extra):
    """Causal, and one more condition."""
    return {"rule": lambda g: g.And(g.causal(), extra(g))}


def from_table(g, table):
    rows = g.Slice(table, g.Unsqueeze(g.past_length, [0]), g.Unsqueeze(g.total, [0]), [0])
    return g.Slice(rows, [0], g.Unsqueeze(g.total, [0]), [1])


def triangle_with_a_hole(g):
    table = np.tri(1200, dtype=bool)
    table[917, 333] = False
    return from_table(g, table)


def last(g, x, count, axis):
    return g.Slice(x, [-count], [2**62], [axis])


MASKS = {
    "diagonal_excluded": {"rule": lambda g: g.Less(g.columns, g.rows)},
    "one_key_ahead": {"rule": lambda g: g.LessOrEqual(g.columns, g.Add(g.rows, 1))},
    "diagonal_top_left": {"rule": lambda g: g.LessOrEqual(g.columns, g.Sub(g.rows, g.past_length))},
    "anticausal": {"rule": lambda g: g.GreaterOrEqual(g.columns, g.rows)},
    "prefix_visible": {"rule": lambda g: g.Or(g.causal(), g.Less(g.columns, 3))},
    "window_both_ways": {"rule": lambda g: g.Less(g.Abs(g.lag()), 3)},
    "dilated": also(lambda g: g.Equal(g.Mod(g.lag(), 2), 0)),
    "positions_not_slots": {"rule": lambda g: g.LessOrEqual(g.columns, g.Unsqueeze(g.positions, [1, 3]))},
    "window_by_head": also(lambda g: g.Less(g.lag(), np.arange(2, 6).reshape(4, 1, 1))),
    "padding_inverted": {"padding": lambda g: g.Not(Decoder.padding(g))},
    "padding_reversed": {"padding": lambda g: g.Slice(Decoder.padding(g), [-1], [-(2**62)], [3], [-1])},
    "padding_of_first_entry": {"padding": lambda g: g.Slice(Decoder.padding(g), [0], [1], [0])},
    "padding_or_causal": {"visible": lambda g: g.Or(g.causal(), g.padding())},
    "open_in_large_batches": {"rule": lambda g: g.Or(g.causal(), g.Greater(g.size(g.ids, 0), 3))},
    "soft_fill": {"masked": lambda g, s: g.Add(s, g.Where(g.visible(), 0.0, -5.0))},
    "depends_on_tokens": also(lambda g: g.Or(g.Unsqueeze(g.Less(g.ids, 45), [1, 3]), g.Equal(g.lag(), 0))),
}

# These agree with a causal mask for the first few hundred tokens. Each has a (past, new) that shows the difference.
LATE_MASKS = {
    "chunks": (also(lambda g: g.Equal(g.Div(g.rows, 512), g.Div(g.columns, 512))), (510, 5)),
    "long_chunks": (also(lambda g: g.Equal(g.Div(g.rows, 8192), g.Div(g.columns, 8192))), (8190, 5)),
    "window_with_first_keys": (also(lambda g: g.Or(g.Less(g.lag(), 300), g.Less(g.columns, 4))), (400, 2)),
    "one_key_hidden": (also(lambda g: g.Not(g.Equal(g.columns, 777))), (800, 1)),
    "one_lag_hidden": (also(lambda g: g.Not(g.Equal(g.lag(), 5000))), (5001, 2)),
    "one_query_sees_all": ({"rule": lambda g: g.Or(g.causal(), g.Equal(g.rows, 1500))}, (1499, 4)),
    "open_after_a_length": ({"rule": lambda g: g.Or(g.causal(), g.Greater(g.total, 3000))}, (3000, 4)),
    "open_for_long_chunks": ({"rule": lambda g: g.Or(g.causal(), g.Greater(g.size(g.ids, 1), 600))}, (0, 610)),
    "computed_threshold": (also(lambda g: g.Or(g.Less(g.lag(), g.Mul(190, 190)), g.Less(g.columns, 1))), (36200, 1)),
    "float_threshold": (also(lambda g: g.Less(g.Mul(g.Cast(g.columns, to=FLOAT), 1 / 30000), 1.0)), (30100, 1)),
    "positions_in_float16": (
        {"rule": lambda g: g.LessOrEqual(*(g.Cast(g.Cast(x, to=FLOAT16), to=FLOAT) for x in (g.columns, g.rows)))},
        (4100, 8),
    ),
    "hole_in_a_table": ({"rule": triangle_with_a_hole}, (915, 4)),
    "padding_forgotten_late": ({"padding": lambda g: g.Or(Decoder.padding(g), g.Greater(g.columns, 700))}, (900, 2)),
}


# What the others are is proved, and they need no bias.
PROVED = {
    "one_key_ahead": "window 1 right",
    "anticausal": "window 0 left",
    "window_both_ways": "window 2 left and 2 right",
    **dict.fromkeys(("prefix_visible", "open_in_large_batches", "depends_on_tokens"), "key ranges"),
    **dict.fromkeys(("chunks", "long_chunks", "one_query_sees_all"), "key ranges"),
    **dict.fromkeys(("open_after_a_length", "open_for_long_chunks"), "key ranges"),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_twisted_mask_is_proved_or_becomes_a_bias(name):
    _, report = check_decoder(Decoder(**MASKS[name]).model())
    (layer,) = report.layers
    assert {PROVED.get(name, "bias")} == {"bias", *PROVED.values()} & set(layer.absorbed)


@pytest.mark.parametrize("name", LATE_MASKS)
def test_a_twist_that_shows_late_is_seen(name):
    changes, step = LATE_MASKS[name]
    _, report = check_decoder(Decoder(**changes).model(), steps=[STEPS[0], step])
    assert PROVED.get(name, "bias") in report.layers[0].absorbed


@pytest.mark.parametrize("name", ["chunks", "window_with_first_keys", "one_key_hidden", "hole_in_a_table"])
def test_a_twist_that_shows_late_is_seen_without_a_cache(name):
    changes, step = LATE_MASKS[name]
    _, report = check_decoder(Decoder(has_cache=False, **changes).model(), steps=[step])
    assert PROVED.get(name, "bias") in report.layers[0].absorbed


def tile_heads(g, x):
    return g.Tile(x, [1, 2, 1, 1])


def rotate_with(cos=lambda g: g.cos, sin=lambda g: g.sin):
    return lambda g, x: g.Add(g.Mul(x, cos(g)), g.Mul(g.swap(x), sin(g)))


def second_reader(step, name):
    """Also hands the result of a step out of the model."""

    def changed(g, *inputs):
        result = getattr(Decoder, step)(g, *inputs)
        g.output(g.Mul(result, 2.0), f"{name}_{len(g.outputs)}")
        return result

    return {step: changed}


def softmax_in_parts(divisor):
    def softmax(g, scores):
        powers = g.Exp(g.Sub(scores, g.ReduceMax(scores, [-1])))
        return g.Div(powers, divisor(g, powers))

    return {"softmax": softmax}


def rotate_after_the_cache(g, x):
    angles = g.Mul(g.Cast(g.Unsqueeze(g.columns, [1]), to=FLOAT), np.linspace(1, 0.1, 4))
    cos, sin = g.tables(angles)
    return Decoder.repeat(g, g.Add(g.Mul(x, cos), g.Mul(g.swap(x), sin)))


# name: (changes, what must not be absorbed; None if the layer must be left alone)
TWISTS = {
    "softmax_over_queries": ({"softmax": lambda g, s: g.Softmax(s, axis=2)}, None),
    "softmax_over_heads": ({"softmax": lambda g, s: g.Softmax(s, axis=1)}, None),
    "mask_before_softcap": ({"masked": lambda g, s: g.cap(Decoder.masked(g, s))}, None),
    "mask_after_softmax": (
        {"masked": lambda g, s: s, "mix": lambda g, w, v: g.MatMul(g.Where(g.Not(g.visible()), 0.0, w), v)},
        None,
    ),
    "mask_multiplies": ({"masked": lambda g, s: g.Mul(s, g.Cast(g.visible(), to=FLOAT))}, None),
    "visible_scores_multiplied": ({"scale": lambda g, s: g.Mul(s, g.Cast(g.Less(g.lag(), 400), to=FLOAT))}, None),
    "hidden_scores_become_zero": ({"masked": lambda g, s: g.Where(g.visible(), s, 0.0)}, None),
    "relu_on_scores": ({"scale": lambda g, s: g.Relu(s)}, None),
    "scores_clipped": ({"scale": lambda g, s: g.Clip(s, -1.0, 1.0)}, None),
    "scores_rounded": ({"scale": lambda g, s: g.Cast(g.Cast(s, to=FLOAT16), to=FLOAT)}, None),
    "scale_by_head": ({"scale": lambda g, s: g.Mul(s, np.arange(1.0, 5).reshape(4, 1, 1))}, ""),
    "scale_by_length": ({"scale": lambda g, s: g.Div(s, g.Cast(g.total, to=FLOAT))}, ""),
    "scale_changes_late": ({"scale": lambda g, s: g.Mul(s, g.Where(g.Greater(g.total, 400), 0.1, 0.3))}, ""),
    "scale_changes_in_decode": (
        {"scale": lambda g, s: g.Mul(s, g.Where(g.Equal(g.size(g.ids, 1), 1), 0.1, 0.3))},
        "",
    ),
    "scale_by_head_after_a_bias_and_a_norm": (
        {
            "norm": Decoder.rms,
            "scale": lambda g, s: g.Mul(
                g.Add(s, g.Cast(g.lag(), to=FLOAT)), np.linspace(-0.1, 0.2, 4).reshape(4, 1, 1)
            ),
        },
        "Q/K norm",
    ),
    "scale_by_head_after_softcap": ({"scale": lambda g, s: g.Mul(g.cap(s), np.arange(4.0).reshape(4, 1, 1))}, None),
    "scale_by_key": ({"scale": lambda g, s: g.Div(s, g.Cast(g.Add(g.columns, 2), to=FLOAT))}, "cache"),
    "padding_filled_with_minus_two": (
        {
            "scale": lambda g, s: g.Where(g.padding(), g.Add(s, g.Cast(g.lag(), to=FLOAT)), -2.0),
            "visible": Decoder.causal,
        },
        "padding",
    ),
    "later_keys_filled_with_minus_two": ({"masked": lambda g, s: g.Where(g.visible(), s, -2.0)}, None),
    "maximum_taken_off_before_a_scale": (
        {"softmax": lambda g, s: g.Softmax(g.Mul(g.Sub(s, g.Unsqueeze(g.ReduceMax(s, [3], keepdims=0), [3])), 2.0))},
        "",
    ),
    "maximum_over_queries_taken_off": ({"scale": lambda g, s: g.Sub(s, g.ReduceMax(s, [2]))}, None),
    "maximum_taken_off_before_softcap": ({"scale": lambda g, s: g.cap(g.Sub(s, g.ReduceMax(s, [3])))}, None),
    "weights_squared": ({"softmax": lambda g, s: g.Pow(g.Softmax(s), 2.0)}, None),
    "weights_halved": ({"softmax": lambda g, s: g.Mul(g.Softmax(s), 0.5)}, None),
    "weights_reversed": ({"softmax": lambda g, s: g.Slice(g.Softmax(s), [-1], [-(2**62)], [3], [-1])}, None),
    "weights_of_other_heads": ({"softmax": lambda g, s: g.Gather(g.Softmax(s), [1, 0, 3, 2], axis=1)}, None),
    "weights_read_twice": (second_reader("softmax", "weights"), None),
    "scores_read_twice": (second_reader("scale", "scores"), None),
    "softcap_with_two_constants": ({"scale": lambda g, s: g.Mul(g.Tanh(g.Div(s, 5.0)), 2.0)}, ""),
    "scale_after_softcap": ({"scale": lambda g, s: g.Mul(g.cap(s), 0.3)}, ""),
    "scale_after_bias": (
        {"masked": lambda g, s: g.Mul(Decoder.masked(g, g.Add(s, g.Cast(g.lag(), to=FLOAT))), 0.2)},
        "",
    ),
    "negative_scale": ({"scale": lambda g, s: g.Mul(s, -0.3)}, ""),
    "heads_tiled": ({"repeat": tile_heads}, "head repetition"),
    "only_values_tiled": ({"repeat_values": tile_heads}, "head repetition"),
    "value_heads_swapped": ({"repeat_values": lambda g, x: g.Gather(x, [1, 1, 0, 0], axis=1)}, "cache"),
    "query_heads_swapped": ({"prepare_query": lambda g, q: g.Gather(g.rotate(q), [0, 2, 1, 3], axis=1)}, ""),
    "output_heads_swapped": ({"mix": lambda g, w, v: g.Gather(g.MatMul(w, v), [3, 2, 1, 0], axis=1)}, ""),
    "heads_split_untransposed": (
        {"split_heads": lambda g, x: g.Reshape(x, g.Concat([0, -1], g.Shape(x, start=1, end=2), [8], axis=0))},
        "",
    ),
    "heads_split_channel_major": (
        {"split_heads": lambda g, x: g.Transpose(g.Reshape(x, [0, 0, 8, -1]), perm=[0, 3, 1, 2])},
        "",
    ),
    "cache_prepended": ({"join": lambda g, past, new: g.Concat(new, past, axis=2)}, ""),
    "pasts_swapped": ({"join": lambda g, past, new: g.Concat(g.pasts[1 - g.pasts.index(past)], new, axis=2)}, ""),
    "cache_decays": ({"join": lambda g, past, new: g.Concat(g.Mul(past, 0.9), new, axis=2)}, ""),
    "key_scaled_before_the_cache": ({"prepare_key": lambda g, k: g.Mul(g.rotate(k), 0.5)}, ""),
    "values_scaled": ({"repeat_values": lambda g, x: g.Mul(g.repeat(x), 2.0)}, "cache"),
    "cache_read_twice": (second_reader("join", "cache"), ""),
    "rotated_read_twice": (second_reader("rotate", "rotated"), ""),
    "heads_output_read_twice": (second_reader("mix", "heads"), ""),
    "only_query_rotated": ({"prepare_key": lambda g, k: k}, "rotary"),
    "key_rotated_backwards": ({"prepare_key": rotate_with(sin=lambda g: g.Neg(g.sin))}, "rotary"),
    "both_rotated_backwards": ({"rotate": rotate_with(sin=lambda g: g.Neg(g.sin))}, ""),
    "cos_and_sin_swapped": ({"rotate": rotate_with(lambda g: g.sin, lambda g: g.cos)}, ""),
    "key_with_other_tables": ({"prepare_key": rotate_with(cos=lambda g: g.Mul(g.cos, 1.1))}, "rotary"),
    "rotated_twice": ({"prepare_key": lambda g, k: g.rotate(g.rotate(k))}, ""),
    "no_sign_in_rotation": ({"swap": lambda g, x: g.Concat(*g.halves(x)[::-1], axis=-1)}, "rotary"),
    "halves_not_swapped": ({"swap": lambda g, x: g.Concat(g.Neg(g.halves(x)[0]), g.halves(x)[1], axis=-1)}, "rotary"),
    "halves_with_other_angles": (
        {"tables": lambda g, a: (Decoder.tables(g, a)[0], g.Sin(g.Concat(a, g.Mul(a, 1.001), axis=-1)))},
        "rotary",
    ),
    "interleaved_tables_on_halves": (
        {"tables": lambda g, a: [f(g.Gather(a, [0, 0, 1, 1, 2, 2, 3, 3], axis=-1)) for f in (g.Cos, g.Sin)]},
        "rotary",
    ),
    "angles_by_head": (
        {"angles": lambda g: g.Mul(Decoder.angles(g), np.array([1.0, 2.0]).reshape(2, 1, 1)), "heads": 2},
        "rotary",
    ),
    "keys_rotated_after_the_cache": (
        {"prepare_key": lambda g, k: k, "repeat": rotate_after_the_cache, "repeat_values": Decoder.repeat},
        "rotary",
    ),
    "norm_after_rotation": (
        {"rotate": lambda g, x: g.Mul(g.rms(Decoder.rotate(g, x)), np.linspace(1, 2, 8))},
        "rotary",
    ),
    "norm_across_heads": ({"norm": lambda g, x: g.rms(x, axes=(1, 3))}, "Q/K norm"),
    "norm_weights_by_head": ({"norm": lambda g, x: g.Mul(g.rms(x), g.weight(2, 1, 8)), "heads": 2}, "Q/K norm"),
    "norm_with_a_bias": ({"norm": lambda g, x: g.Add(g.rms(x), 0.5)}, "Q/K norm"),
    "epsilon_outside_the_root": (
        {"norm": lambda g, x: g.Div(x, g.Add(g.Sqrt(g.ReduceMean(g.Mul(x, x), [-1])), 0.1))},
        "Q/K norm",
    ),
    "only_query_normed": ({"prepare_query": lambda g, q: g.rotate(g.rms(q))}, "Q/K norm"),
    "scale_before_norm": ({"norm": lambda g, x: g.rms(g.Mul(x, 0.1))}, ""),
    "guard_zeroes_real_rows": ({"mix": lambda g, w, v: g.Where(g.Greater(g.rows, 300), 0.0, g.MatMul(w, v))}, ""),
    "only_recent_keys": (
        {
            "repeat": lambda g, x: Decoder.repeat(g, last(g, x, 300, 2)),
            "visible": lambda g: last(g, Decoder.visible(g), 300, 3),
        },
        "cache",
    ),
    "first_column_dropped_for_the_sink": (
        {"softmax": lambda g, s: g.Slice(g.Softmax(with_sink(g, s)), [1], [2**62], [3])},
        None,
    ),
}


def with_sink(g, scores):
    shape = g.Concat(g.Shape(scores, end=3), [1], axis=0)
    return g.Concat(scores, g.Expand(np.arange(4.0).reshape(4, 1, 1), shape), axis=-1)


@pytest.mark.parametrize("name", TWISTS)
def test_a_twisted_layer_keeps_its_answers(name):
    changes, not_absorbed = TWISTS[name]
    _, report = check_decoder(Decoder(**changes).model(), steps=[*STEPS, (450, 2)], padded="read_twice" not in name)
    (layer,) = (layer for layer in report.layers if layer.kind == "attention")
    if not_absorbed is None:
        assert layer.reason
        assert layer.hint
    else:
        assert layer.fused, layer.reason
        assert not_absorbed not in layer.absorbed


@pytest.mark.parametrize(
    "changes",
    [
        {"softmax": lambda g, s: g.Softmax(s, axis=2 if g.layer else 3)},
        {"visible": lambda g: g.causal() if g.layer else Decoder.visible(g)},
    ],
    ids=["left_alone", "fused"],
)
def test_padding_tokens_stay_exact_where_a_later_layer_reads_them(changes):
    _, report = check_decoder(Decoder(layers=2, **changes).model())
    assert "bias" in report.layers[0].absorbed


def test_a_sum_that_is_put_back_on_another_axis_is_no_softmax():
    changes = softmax_in_parts(lambda g, e: g.Unsqueeze(g.ReduceSum(e, [3], keepdims=0), [2]))
    _, report = check_decoder(Decoder(has_cache=False, **changes).model(), padded=False)
    assert not [layer for layer in report.fused if layer.kind == "attention"]


def test_padding_tokens_can_be_kept_exact_for_a_model_that_mixes_tokens():
    model = Decoder(merge_heads=lambda g, x: g.Reshape(x, [0, -1, 32])).model()
    _, report = check_decoder(model)
    assert "bias" in report.layers[0].absorbed


def test_a_later_bias_that_hides_padding_leaves_earlier_layers_fast():
    dilated = MASKS["dilated"]["rule"]
    _, report = check_decoder(Decoder(layers=2, rule=lambda g: dilated(g) if g.layer else g.causal()).model())
    assert ["padding" in layer.absorbed for layer in report.layers] == [True, False]


@pytest.mark.parametrize(
    "name", ["cache_decays", "cache_read_twice", "cache_prepended", "heads_tiled", "pasts_swapped"]
)
def test_a_cache_that_the_graph_still_touches_is_not_safe_in_place(name):
    _, report = check_decoder(Decoder(**TWISTS[name][0]).model(), steps=STEPS[:1], padded=False)
    assert not report.in_place
    assert report.in_place_reason
