"""Masks and biases beyond causal and padding, the premises of their proofs, and the calls that break those."""

import numpy as np
import pytest

from ort_attention.passes.report import Premise
from tests.rewrite.compare import DEVICE, check_decoder, check_on, decoder_feeds, open_session, rewritten, run
from tests.rewrite.graphs import BOOL, FLOAT, INT64, LOWEST, Decoder, Graph
from tests.rewrite.test_spellings import arithmetic_mask


def on_both_sides(g, vector):
    return g.Unsqueeze(vector, [1, 3]), g.Unsqueeze(vector, [1, 2])


def documents(g):
    """As transformers numbers packed documents, and compares positions within them."""
    before = g.Concat(g.Sub(g.Slice(g.positions, [0], [1], [1]), 1), g.Slice(g.positions, [0], [-1], [1]), axis=1)
    numbers = g.CumSum(g.Cast(g.Not(g.Equal(g.Sub(g.positions, before), 1)), to=INT64), 1)
    return g.And(g.Equal(*on_both_sides(g, numbers)), g.GreaterOrEqual(*on_both_sides(g, g.positions)))


def image_blocks(g):
    queries, keys = on_both_sides(g, g.Where(g.Greater(g.ids, 20), g.Div(g.ids, 20), -1))
    return g.Or(g.causal(), g.And(g.Equal(queries, keys), g.GreaterOrEqual(queries, 0)))


def speech_chunks(g):
    ahead = g.Sub(g.Div(g.columns, 4), g.Div(g.rows, 4))
    return g.And(g.LessOrEqual(ahead, 0), g.Greater(ahead, -3))


def buckets(g):
    """As T5 has them."""
    distance = g.Abs(g.lag())
    far = g.Cast(g.Mul(g.Log(g.Div(g.Cast(distance, to=FLOAT), 2.0)), 1.5), to=INT64)
    bucket = g.Where(g.Less(distance, 2), distance, g.Min(g.Add(far, 2), 5))
    bucket = g.Add(bucket, g.Mul(g.Cast(g.Less(g.lag(), 0), to=INT64), 6))
    return g.Transpose(g.Gather(g.weight(12, g.heads) * 4, bucket), perm=[2, 0, 1])


def by_length(g):
    return g.Less(g.columns, g.Reshape(g.Add(g.Mod(g.Gather(g.ids, 0, axis=1), 9), 14), [-1, 1, 1, 1]))


def test_rows_that_an_export_unmasks_for_having_no_key():
    def masked(g, scores):
        offsets = g.Where(g.visible(), 0.0, LOWEST)
        seen = g.ReduceSum(g.Cast(g.Not(g.Equal(offsets, LOWEST)), to=INT64), [-1])
        return g.Add(scores, g.Mul(offsets, g.Cast(g.Greater(seen, 0), to=FLOAT)))

    _, report = check_decoder(Decoder(masked=masked).model())
    assert {"causal", "padding"} <= set(report.layers[0].absorbed)


@pytest.mark.parametrize(
    ("changes", "premises"),
    [
        ({"masked": lambda g, s: g.Where(g.causal(), s, -np.inf)}, set()),
        ({"visible": Decoder.causal}, {Premise.LOW_OFFSETS}),
        ({}, {Premise.LOW_OFFSETS, Premise.EMPTY_ROWS}),
        ({"masked": arithmetic_mask}, set(Premise)),
    ],
)
def test_the_report_names_the_premises_that_were_used(changes, premises):
    assert set(rewritten(Decoder(**changes).model())[1].layers[0].premises) == premises


def test_a_mask_that_arithmetic_reads_must_hold_only_0_and_1():
    model = Decoder(masked=arithmetic_mask).model()
    feeds = decoder_feeds(model, 3, 2)[0]
    feeds["attention_mask"] *= 2
    session = open_session(rewritten(model)[0])
    if DEVICE == "cuda":  # where a bad value cannot stop the call
        assert np.isnan(run(session, feeds)["logits"]).all()
        return
    with pytest.raises(Exception, match="only 0 and 1"):
        run(session, feeds)


@pytest.mark.parametrize("test", [lambda g: g.Cast(g.mask, to=BOOL), lambda g: g.Equal(g.mask, 1)])
def test_a_mask_that_is_only_tested_may_hold_anything(test):
    model = Decoder(has_cache=False, visible=lambda g: g.Unsqueeze(test(g), [1, 2])).model()
    feeds = decoder_feeds(model, 0, 6, False)[0] | {"attention_mask": np.array([[1, 2, 0, -1, 1, 7]])}
    assert "padding" in check_on(model, [feeds])[1].layers[0].absorbed


@pytest.mark.parametrize("width", [1, 5, 12])
def test_a_mask_of_another_width_than_the_keys_is_refused(width):
    model = Decoder().model()
    feeds = decoder_feeds(model, 9, 1, False)[0] | {"attention_mask": np.ones((1, width), np.int64)}
    with pytest.raises(Exception, match="total_sequence_length"):
        run(open_session(rewritten(model)[0]), feeds)


def attend(g, q, k, heads_at=(0, 2, 1, 3)):
    q, k = (
        g.Transpose(g.Reshape(g.MatMul(x, g.weight(16, 16)), [0] * (len(heads_at) - 2) + [2, 8]), perm=heads_at)
        for x in (q, k)
    )
    swap = [*range(len(heads_at) - 2), len(heads_at) - 1, len(heads_at) - 2]
    mixed = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=swap)), axis=-1), k)
    return g.Reshape(g.Transpose(mixed, perm=heads_at), [0] * (len(heads_at) - 2) + [16])


def test_lengths_with_one_name_may_differ():
    g = Graph()
    g.output(attend(g, *(g.input(name, FLOAT, ["batch", "length", 16]) for name in "qk")), "y")
    feeds = {name: g.random.standard_normal((2, length, 16), np.float32) for name, length in (("q", 3), ("k", 8))}
    assert check_on(g.model(), [feeds])[1].layers[0].fused


def test_a_batch_may_span_two_axes():
    g = Graph()
    x = g.input("x", FLOAT, ["batch", "windows", "tokens", 16])
    g.output(attend(g, x, x, (0, 1, 3, 2, 4)), "y")
    assert check_on(g.model(), [{"x": g.random.standard_normal((2, 3, 5, 16), np.float32)}])[1].layers[0].fused
