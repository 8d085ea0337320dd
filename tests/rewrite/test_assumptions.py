"""Graphs and calls for which a guess about sizes, or a look at a few tokens, would give a wrong answer."""

import numpy as np
import pytest

from tests.rewrite.compare import check_decoder, check_on, decoder_feeds, open_session, rewritten, run
from tests.rewrite.graphs import FLOAT, INT64, Decoder, Graph
from tests.rewrite.test_masks import attend


def refuses(fused, feeds, rule):
    for optimize in (False, True):
        with pytest.raises(Exception, match=rule):
            run(open_session(fused, optimize), feeds)


@pytest.mark.parametrize("options", [{}, {"skip_padding": True}])
def test_a_size_that_is_counted_with_must_not_merely_broadcast(options):
    def rule(g):
        return g.LessOrEqual(g.Range(0, g.size(g.input("types", INT64, ["batch", "tokens"]), 1), 1), g.rows)

    model = Decoder(has_cache=False, rule=rule).model()
    fused, report = rewritten(model, **options)
    assert "causal" in report.layers[0].absorbed
    feeds = decoder_feeds(model, 0, 6, padded=False)[0] | {"types": np.zeros((1, 6), np.int64)}
    expected, actual = (run(open_session(each, True), feeds)["logits"] for each in (model, fused))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    refuses(fused, feeds | {"types": np.zeros((1, 1), np.int64)}, "axis 1 of 'types' must match 'input_ids'")


def test_one_row_of_positions_still_serves_a_whole_batch():
    model = Decoder(visible=Decoder.causal).model()
    feeds = decoder_feeds(model, 3, 4)[0]
    check_on(model, [feeds | {"position_ids": feeds["position_ids"][:1]}])


def test_batches_with_one_name_are_checked_to_be_equal():
    g = Graph()
    q, memory = (g.input(name, FLOAT, ["batch", f"{name}_length", 16]) for name in ("q", "memory"))
    g.output(attend(g, q, g.Reshape(memory, g.Concat(g.Shape(q, end=1), [-1, 16], axis=0))), "y")
    feeds = {name: g.random.standard_normal((2, 5, 16), np.float32) for name in ("q", "memory")}
    fused, report = check_on(g.model(), [feeds])
    assert report.fused
    refuses(fused, feeds | {"q": feeds["q"][:1]}, "axis 0 of 'memory' must match 'q'")


def test_a_bias_that_is_one_key_wide_does_not_shorten_the_keys():
    g = Graph()
    bias = g.input("bias", FLOAT, [1, 1, "queries", "keys"])
    q, k, v = (g.input(name, FLOAT, ["batch", 2, f"{name}_length", 8]) for name in "qkv")
    g.output(g.MatMul(g.Softmax(g.Add(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), bias)), v), "y")
    feeds = {name: g.random.standard_normal((1, 2, 5, 8), np.float32) for name in "qkv"}
    fused, _ = check_on(g.model(), [feeds | {"bias": np.ones((1, 1, 5, 5), np.float32)}])
    refuses(fused, feeds | {"bias": np.ones((1, 1, 5, 1), np.float32)}, "axis 2 of 'k' must match 'bias'")


def test_a_sum_with_a_tensor_of_unknown_shape_is_checked_to_keep_its_own():
    g = Graph()
    x, other = (g.input(name, FLOAT, ["batch", "tokens", 16]) for name in ("x", "other"))
    total = g.Add(x, g.SequenceAt(g.SequenceConstruct(other, x), g.input("which", INT64, [])))
    g.output(attend(g, total, total), "y")
    feeds = {name: g.random.standard_normal((2, 5, 16), np.float32) for name in ("x", "other")} | {"which": np.array(0)}
    fused, report = check_on(g.model(), [feeds])
    assert report.fused
    refuses(fused, feeds | {"x": feeds["x"][:, :1]}, "must have the shape of 'x'")


def shuffled_when_long(g, q):
    parts = g.Unsqueeze(g.Where(g.Greater(g.size(g.ids, 1), 400), 2, 1), [0])
    split = g.Reshape(q, g.Concat([0, 0], parts, [-1, 8], axis=0))
    return g.Reshape(g.Transpose(split, perm=[0, 1, 3, 2, 4]), g.Shape(q))


def test_tokens_that_are_shuffled_only_in_long_texts():
    model = Decoder(has_cache=False, prepare_query=shuffled_when_long).model()
    check_decoder(model, [(0, 8), (0, 402)], padded=False)


def test_tokens_that_are_shuffled_in_a_way_that_spares_most_of_them():
    g = Graph()
    x = g.input("x", FLOAT, [1, 1024, 8])
    q, k = (g.MatMul(x, g.weight(8, 8)) for _ in range(2))
    digits = g.Reshape(q, [8, 2, 4, 2, -1])
    q = g.Reshape(g.Transpose(digits, perm=[0, 3, 2, 1, 4]), [1, 1024, 8])
    g.output(g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))), k), "y")
    assert check_on(g.model(), [{"x": g.random.standard_normal((1, 1024, 8), np.float32)}])[1].fused


def one_row_changed(g, table):
    parts = g.Split(table, [300, 1, 179], outputs=3)
    return g.Concat(parts[0], g.Neg(parts[1]), parts[2], axis=0)


def gathered(g, table):
    return g.Gather(table, g.columns)


def sliced(g, table):
    return g.Slice(table, [0], g.Shape(g.columns))


TABLES = {
    "one_row_changed": one_row_changed,
    "repeating": lambda g, table: g.Tile(g.Slice(table, [0], [80]), [6, 1]),
    "shuffled": lambda g, table: g.Reshape(g.Transpose(g.Reshape(table, [2, 3, -1]), perm=[1, 0, 2]), [480, 8]),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("rows", [gathered, sliced])
def test_rotary_tables_of_q_and_k_that_differ_only_in_late_rows(name, rows):
    angles = np.tile(np.outer(np.arange(480), [1, 0.3, 0.1, 0.03]), 2)

    def rotation(change):
        def rotate(g, x):
            cos, sin = (rows(g, change(g, g.constant(wave(angles)))) for wave in (np.cos, np.sin))
            return g.Add(g.Mul(x, cos), g.Mul(g.swap(x), sin))

        return rotate

    changes = {"prepare_query": rotation(lambda g, table: table), "prepare_key": rotation(TABLES[name])}
    check_decoder(Decoder(has_cache=False, **changes).model(), [(0, 320)])


def with_a_float_mask(shape, layers=(0, 1), **changes):
    def masked(g, scores):
        if not g.layer:
            g.input("offsets", FLOAT, shape)
        return g.Add(g.Add(scores, g.Where(g.causal(), 0.0, -1e9)), "offsets" if g.layer in layers else 0.0)

    return Decoder(has_cache=False, layers=2, masked=masked, **changes).model()


def mean_pooled(g, x):
    x = Decoder.block(g, x)
    return g.Add(x, g.ReduceMean(x, [1])) if g.layer else x


BY_KEY, BY_BOTH = ["batch", 1, 1, "tokens"], ["batch", 1, "tokens", "tokens"]
FLOAT_MASKS = {
    "hidden_throughout": ((BY_KEY,), {}, True),
    "pooled": ((BY_KEY,), {"block": mean_pooled}, False),
    "seen_by_a_later_layer": ((BY_KEY, [0]), {}, False),
    "rows_hidden_but_not_columns": ((BY_BOTH,), {}, False),
}


@pytest.mark.parametrize("name", FLOAT_MASKS)
def test_queries_that_a_float_mask_leaves_no_key_change_no_other_row(name):
    arguments, changes, is_causal = FLOAT_MASKS[name]
    model = with_a_float_mask(*arguments, **changes)
    fused, report = rewritten(model)
    offsets = np.zeros((1, 1, 1 if arguments[0] is BY_KEY else 8, 8), np.float32)
    offsets[..., :3, :3] = -2e9
    feeds = decoder_feeds(model, 0, 8, padded=False)[0] | {"offsets": offsets}
    expected, actual = (run(open_session(each), feeds)["logits"][:, 3:] for each in (model, fused))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert ("causal" in report.layers[0].absorbed) == is_causal
