"""What follows the last attention runs on the tokens that pooling reads, if nothing reads the others."""

import numpy as np
import pytest

import ort_attention
from tests.padding.encoder import MASK, Encoder, feeds_for, packed_layers
from tests.padding.test_packing import by_head, convolve, first, flat, last, mean, quantised
from tests.rewrite.compare import DEVICE, open_session, rewritten, run
from tests.rewrite.graphs import FLOAT


def feed_forward(g, x):
    return g.rms(g.Add(x, g.MatMul(g.Relu(g.MatMul(g.rms(x), g.weight(16, 32))), g.weight(32, 16))))


def then(*steps):
    def head(g, x):
        for step in steps:
            x = step(g, x)
        return x

    return head


def two_tokens(g, x):
    return g.Sub(first(g, x), g.Gather(x, -2, axis=1))


def with_sizes(g, x):
    sizes = g.Add(g.Size(x), g.ReduceSum(g.Mul(g.Shape(x), [1, 10, 100]), keepdims=0))
    return g.Add(first(g, x), g.Cast(sizes, to=FLOAT))


def with_places(g, x):
    return g.Add(x, g.Gather(g.weight(64, 16), g.columns))


POOLED = {
    "first": then(feed_forward, first),
    "first_as_slice": then(feed_forward, lambda g, x: g.Slice(x, [0], [1], [1])),
    "last_as_slice": then(feed_forward, lambda g, x: g.Slice(x, [-1], [2**62], [1])),
    "matrix_of_indices": then(feed_forward, lambda g, x: g.Gather(x, [[2, 0], [-1, 2]], axis=1)),
    "two_picks": then(feed_forward, two_tokens),
    "picks_at_two_depths": lambda g, x: g.Add(first(g, x), g.Gather(feed_forward(g, x), 1, axis=1)),
    "flat_rows": then(flat, first),
    "time_first": then(lambda g, x: flat(g, x, (1, 0, 2)), two_tokens),
    "head_first": then(by_head, first),
    "sizes_are_read": then(feed_forward, with_sizes),
    "operand_for_each_token": then(with_places, feed_forward, two_tokens),
    "operand_for_each_entry": then(lambda g, x: g.Add(x, g.Cast(g.Unsqueeze(last(g), [2]), to=FLOAT)), first),
    "after_a_convolution": then(convolve, feed_forward, first),
}
WHOLE = {
    "rows": feed_forward,
    "mean": then(feed_forward, mean),
    "first_and_mean": then(feed_forward, lambda g, x: g.Add(first(g, x), mean(g, x))),
    "convolution": then(feed_forward, convolve, first),
    "softmax_over_tokens": then(feed_forward, lambda g, x: g.Softmax(x, axis=1), first),
    "first_entry": then(feed_forward, lambda g, x: g.Gather(x, 0, axis=0)),
    "first_of_reversed_entries": lambda g, x: g.Slice(x, [-1, 0], [-(2**62), 1], [0, 1], [-1, 1]),
    "token_by_mask": then(feed_forward, lambda g, x: g.Gather(x, g.ReduceMin(last(g), keepdims=0), axis=1)),
}


def pools_early(model, *masks, **options):
    return packed_layers(model, *masks, **options)[1].did("pooling")


@pytest.mark.parametrize("skip_padding", [None, False])
@pytest.mark.parametrize("name", POOLED)
def test_only_picked_tokens_go_on(name, skip_padding):
    assert pools_early(Encoder(head=POOLED[name]).model(), skip_padding=skip_padding)


@pytest.mark.parametrize("name", WHOLE)
def test_all_tokens_go_on_where_they_may_count(name):
    assert not pools_early(Encoder(head=WHOLE[name]).model())


@pytest.mark.parametrize("name", [name for name in POOLED if name != "after_a_convolution"])
def test_padding_is_still_skipped(name):
    assert packed_layers(Encoder(head=POOLED[name]).model())[0] == 2


def grows_with_tokens(model, *op_types, **options):
    """Whether the result of the last such node does, in the rewritten model."""
    fused, _ = rewritten(model, **options)
    result = [node for node in fused.graph if node.op_type in op_types][-1].outputs[0]
    fused.graph.outputs.append(result)
    short, long = (run(open_session(fused), feeds_for(np.ones((3, n), int)))[result.name] for n in (5, 30))
    return short.shape != long.shape


@pytest.mark.parametrize("name", POOLED)
def test_the_last_product_is_small(name):
    assert not grows_with_tokens(Encoder(head=POOLED[name]).model(), "MatMul", "Gemm")


def test_a_model_without_a_mask():
    assert pools_early(Encoder(head=POOLED["two_picks"], visible=lambda g: g.GreaterOrEqual(g.Abs(g.lag()), 0)).model())


@pytest.mark.parametrize("shape", [(5, 9), (1, 9), (16, 16)], ids=str)
@pytest.mark.parametrize("name", ["first", "time_first", "sizes_are_read"])
def test_fixed_shapes(shape, name):
    mask = np.resize(np.pad(MASK, ((0, 0), (0, shape[1] - 9)))[::-1], shape)
    is_pooled = pools_early(Encoder(shape=shape, head=POOLED[name]).model(), [mask])
    assert is_pooled or name == "time_first"  # equal sizes hide which axis is which


def test_a_pick_of_most_tokens_stays():
    head = then(feed_forward, lambda g, x: g.ReduceMean(g.Slice(x, [1], [2**62], [1]), [1]))
    assert not pools_early(Encoder(shape=(5, 9), head=head).model(), [MASK])


def test_the_keys_of_a_cross_attention_keep_their_count():
    def head(g, x):
        _, keys, values = g.project(x)
        queries = g.project(g.Add(g.ReduceMean(x, [1]), g.weight(3, 16)))[0]
        mixed = g.merge_heads(g.mix(g.softmax(g.scores(queries, g.repeat(keys))), g.repeat_values(values)))
        return with_sizes(g, feed_forward(g, g.Add(x, g.MatMul(g.ReduceMax(mixed, [1]), g.weight(32, 16)))))

    assert len(packed_layers(Encoder(head=head).model())[1].fused) == 3


def test_a_dynamic_quantisation_still_sees_every_token():
    model = Encoder(head=then(quantised, first)).model()
    assert grows_with_tokens(model, "DynamicQuantizeLinear")
    assert not grows_with_tokens(model, "MatMulInteger")
    assert packed_layers(model, tolerance=1e-2)[0] == 0
    assert packed_layers(model, tolerance=2e-2, skip_padding=True)[0] == 2


@pytest.mark.skipif(DEVICE == "cuda", reason="its Gather checks no index, in the original either")
def test_a_token_beyond_the_end_is_still_an_error():
    fused, _ = rewritten(Encoder(head=then(feed_forward, lambda g, x: g.Gather(x, 6, axis=1))).model())
    with pytest.raises(Exception, match="out of data bounds"):
        run(open_session(fused), feeds_for(MASK[:, :6]))


def test_attention_only_leaves_it():
    assert not pools_early(Encoder(head=POOLED["first"]).model(), attention_only=True)


def test_it_is_verified_and_unfused():
    model = Encoder(head=POOLED["two_picks"]).model()
    fused = ort_attention.fuse(model)
    assert fused.report.did("pooling")
    assert all(check.passed for check in fused.verification.checks)
    ort_attention.unfuse_model(fused.model)
    expected, actual = (run(open_session(each), feeds_for(MASK))["y"] for each in (model, fused.model))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
