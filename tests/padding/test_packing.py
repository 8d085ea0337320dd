"""Padding is skipped where nothing can tell, and nowhere else."""

import numpy as np
import onnx_ir as ir
import pytest

import ort_attention
from ort_attention.files import load_model, save_model
from tests.padding.encoder import MASK, Encoder, feeds_for, packed_layers
from tests.rewrite.compare import open_session, rewritten, run
from tests.rewrite.graphs import BOOL, FLOAT, Decoder


def mean(g, x, weights=None):
    weights = weights or g.weights()
    return g.Div(g.ReduceSum(g.Mul(x, weights), [1], keepdims=0), g.ReduceSum(weights, [1], keepdims=0))


def last(g):
    """Under left padding, this is no real token."""
    return g.Sub(g.ReduceSum(g.mask, [1], keepdims=1), 1)


def entries(g):
    return g.Unsqueeze(g.Range(0, g.size(g.ids, 0), 1), [1])


def convolve(g, x):
    return g.Transpose(g.Conv(g.Transpose(x, perm=[0, 2, 1]), g.weight(16, 16, 3), pads=[1, 1]), perm=[0, 2, 1])


def first(g, x):
    return g.Gather(x, 0, axis=1)


HEADS_THAT_SPARE_PADDING = {
    "first": first,
    "last_column": lambda g, x: g.Slice(x, [-1], [2**62], [1]),
    "two_columns": lambda g, x: g.Gather(x, [0, -2], axis=1),
    "mean": mean,
    "mean_of_expanded_mask": lambda g, x: mean(g, x, g.Expand(g.weights(), g.Shape(x))),
    "mean_by_place": lambda g, x: mean(g, x, g.Mul(g.weights(), g.Cast(g.Add(g.rows, 1), to=FLOAT))),
    "mean_as_product": lambda g, x: g.MatMul(g.Transpose(g.weights(), perm=[0, 2, 1]), x),
    "mean_by_another_mask": lambda g, x: mean(g, x, g.Unsqueeze(g.Cast(g.Greater(g.ids, 0), to=FLOAT), [2])),
    "maximum": lambda g, x: g.ReduceMax(g.Where(g.Equal(g.weights(), 0.0), -1e9, x), [1]),
    "zeroed_rows": lambda g, x: g.Mul(g.weights(), x),
    "last_by_gather_nd": lambda g, x: g.GatherND(x, g.Concat(entries(g), last(g), axis=1)),
    "last_by_elements": lambda g, x: g.GatherElements(x, g.Expand(g.Unsqueeze(last(g), [2]), [1, 1, 16]), axis=1),
    "last_by_flat_index": lambda g, x: g.Gather(g.Flatten(x, axis=2), g.Add(g.Mul(entries(g), g.size(x, 1)), last(g))),
}
HEADS_THAT_READ_PADDING = {
    "rows": lambda g, x: x,
    "plain_mean": lambda g, x: g.ReduceMean(x, [1]),
    "mean_of_padding": lambda g, x: g.ReduceSum(g.Mul(x, g.Sub(1.0, g.weights())), [1]),
    "nearly_masked": lambda g, x: mean(g, x, g.Add(g.weights(), 1e-2)),
    "wrong_side_of_where": lambda g, x: g.ReduceMax(g.Where(g.Cast(g.weights(), to=BOOL), -1e9, x), [1]),
    "mask_reversed": lambda g, x: mean(g, x, g.Slice(g.weights(), [-1], [-(2**62)], [1], [-1])),
    "mask_of_the_first_entry": lambda g, x: mean(g, x, g.Slice(g.weights(), [0], [1], [0])),
    "softmax_over_tokens": lambda g, x: mean(g, g.Softmax(x, axis=1)),
    "norm_over_tokens": lambda g, x: mean(g, g.rms(x, axes=[1, 2])),
    "norm_over_the_batch": lambda g, x: mean(g, g.rms(x, axes=[0])),
    "running_sum": lambda g, x: mean(g, g.CumSum(x, 1)),
    "rows_regrouped": lambda g, x: mean(g, g.Reshape(g.Transpose(x, perm=[1, 0, 2]), g.Shape(x))),
    "picked_by_content": lambda g, x: g.GatherElements(x, g.ArgMax(g.Mul(x, g.weights()), axis=1), axis=1),
}


@pytest.mark.parametrize("name", HEADS_THAT_SPARE_PADDING)
def test_padding_is_skipped_by_default_where_no_output_can_tell(name):
    assert packed_layers(Encoder(head=HEADS_THAT_SPARE_PADDING[name]).model())[0] == 2


@pytest.mark.parametrize("name", HEADS_THAT_READ_PADDING)
def test_padding_is_computed_where_an_output_depends_on_it(name):
    count, report = packed_layers(Encoder(head=HEADS_THAT_READ_PADDING[name]).model())
    assert count == 0
    assert ["--skip-padding" in (change.hint or "") for change in report.changes if change.kind == "padding"] == [
        name == "rows"
    ]


def flat(g, x, order=(0, 1, 2)):
    moved = g.Transpose(x, perm=list(order))
    rows = g.Gemm(g.Reshape(moved, [-1, 16]), g.weight(16, 16), g.weight(16))
    return g.Transpose(g.Reshape(rows, g.Shape(moved)), perm=list(order))


def routed(g, x, shift=0):
    """One expert, for the tokens whose first feature is positive."""
    rows = g.Reshape(x, [-1, 16])
    chosen = g.Squeeze(g.NonZero(g.Greater(g.Gather(rows, 0, axis=1), 0.0)), [0])
    results = g.MatMul(g.Gather(rows, g.Sub(chosen, shift)), g.weight(16, 16))
    return g.Reshape(g.ScatterND(rows, g.Unsqueeze(chosen, [1]), results), g.Shape(x))


def by_head(g, x):
    return g.merge_heads(g.rms(g.split_heads(x)))


def halves(g, x):
    wide, half = g.MatMul(x, g.weight(16, 32)), g.Shape(x, start=2)
    return g.Mul(g.Slice(wide, [0, 0], g.Shape(x, start=1), [1, 2]), g.Slice(wide, half, [32], [2]))


BODIES = {
    "rotary": {},
    "causal": {"visible": Decoder.visible},
    "window": {"visible": Decoder.visible, "rule": lambda g: g.And(g.causal(), g.Less(g.lag(), 3))},
    "bias": {"scale": lambda g, s: g.Sub(g.Mul(s, 0.3), g.Cast(g.Abs(g.lag()), to=FLOAT))},
    "flat_rows": {"between": flat},
    "time_first": {"between": lambda g, x: flat(g, x, (1, 0, 2))},
    "head_first": {"between": by_head},
    "slices": {"between": halves},
    "operand_for_each_entry": {"between": lambda g, x: g.Add(x, g.Cast(g.Unsqueeze(last(g), [2]), to=FLOAT))},
    "masked_convolution": {"between": lambda g, x: g.Add(x, convolve(g, g.Mul(x, g.weights())))},
    "expert": {"between": routed},
}


@pytest.mark.parametrize("name", BODIES)
def test_real_tokens_keep_their_answers(name):
    assert packed_layers(Encoder(**BODIES[name]).model(), skip_padding=True)[0] == 2


@pytest.mark.parametrize("between", [convolve, lambda g, x: routed(g, x, shift=1)], ids=["convolution", "neighbour"])
def test_the_region_ends_at_a_node_that_mixes_tokens(between):
    count, report = packed_layers(Encoder(between=between).model(), skip_padding=True)
    assert count == 1
    assert "may read it" in report.changes[-1].summary


@pytest.mark.parametrize("shape", [(5, 9), (1, 9), ("batch", 16), (16, 16)], ids=str)
def test_fixed_shapes(shape):
    """A size may then equal that of the features."""
    batch = 3 if shape[0] == "batch" else shape[0]
    mask = np.resize(np.pad(MASK, ((0, 0), (0, shape[1] - 9)))[::-1], (batch, shape[1]))
    assert packed_layers(Encoder(shape=shape, head=mean).model(), [mask])[0] == 2
    mixing = Encoder(shape=shape, head=lambda g, x: mean(g, g.MatMul(g.weight(shape[1], shape[1]), x)))
    assert packed_layers(mixing.model(), [mask])[0] == 0


def test_an_entry_without_tokens_harms_no_other():
    model = Encoder().model()
    before, after = open_session(model), open_session(rewritten(model, skip_padding=True)[0], optimize=True)
    mask = MASK * np.array([[0], [1], [0], [1], [0]])
    expected = run(before, feeds_for(mask))["y"] * mask[..., None]
    np.testing.assert_allclose(run(after, feeds_for(mask))["y"], expected, atol=1e-4)
    np.testing.assert_array_equal(run(after, feeds_for(mask * 0))["y"], np.zeros((5, 9, 16), np.float32), strict=True)


def test_positions_may_broadcast_but_a_mask_must_fit():
    model = Encoder(head=first).model()
    before, after = open_session(model), open_session(rewritten(model)[0])
    feeds = feeds_for(MASK) | {"position_ids": np.arange(9)[None]}
    np.testing.assert_allclose(run(after, feeds)["y"], run(before, feeds)["y"], atol=1e-4)
    with pytest.raises(Exception, match="Reshape"):
        run(after, feeds | {"attention_mask": MASK[:, :8]})


@pytest.mark.parametrize("options", [{"skip_padding": False}, {"attention_only": True}], ids=str)
def test_it_can_be_switched_off(options):
    assert packed_layers(Encoder(head=mean).model(), **options)[0] == 0


def quantised(g, x):
    codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    product = g.MatMulInteger(codes, g.random.integers(-60, 60, (16, 16)).astype(np.int8), zero)
    return g.Mul(g.Cast(product, to=FLOAT), g.Mul(scale, 1 / 128))


def test_dynamic_quantisation_is_packed_only_on_request():
    model = Encoder(head=lambda g, x: mean(g, quantised(g, x))).model()
    count, report = packed_layers(model, tolerance=1e-2)
    assert (count, "dynamic quantisation" in report.changes[-1].summary) == (0, True)
    assert packed_layers(model, tolerance=2e-2, skip_padding=True)[0] == 2


def test_packed_quantisation_is_verified_in_dequantised_form():
    checks = ort_attention.fuse(Encoder(between=quantised).model(), skip_padding=True).verification.checks
    assert max(check.error for check in checks if check.scope == "model") < 1e-4


@pytest.mark.parametrize(
    ("head", "is_exact"),
    [("first", True), ("plain_mean", True), ("last_by_gather_nd", True), ("mean", False), ("last_column", False)],
)
def test_a_decoder_keeps_its_mask_as_a_bias_if_pooling_may_read_a_token_that_sees_no_key(head, is_exact):
    heads = HEADS_THAT_SPARE_PADDING | HEADS_THAT_READ_PADDING
    count, report = packed_layers(Encoder(visible=Decoder.visible, head=heads[head]).model())
    assert ["bias" in layer.absorbed for layer in report.layers] == [is_exact] * 2
    assert count == 2 * (not is_exact)


def test_a_packed_model_is_verified_and_unfused(command, tmp_path):
    model = Encoder().model()
    save_model(model, source := tmp_path / "model.onnx")
    result = command("fuse", source, "-o", fused := tmp_path / "fused.onnx", "--skip-padding")
    assert "2 of 2 layers skip padding" in result.out
    assert "Equal" in result.out
    ort_attention.unfuse_model(standard := load_model(fused))
    assert not {node.domain for node in standard.graph} - {""}
    expected = run(open_session(model), feeds_for(MASK))["y"] * MASK[..., None]
    np.testing.assert_allclose(run(open_session(standard), feeds_for(MASK))["y"], expected, atol=1e-4)
    assert not ort_attention.InferenceSession(fused).get_session_options().enable_mem_pattern


@pytest.mark.parametrize(("head", "limited"), [("first", True), ("two_columns", True), ("last_column", False)])
def test_a_first_token_that_may_see_no_key_rules_out_left_padding(head, limited):
    model = Encoder(visible=Decoder.visible, head=HEADS_THAT_SPARE_PADDING[head]).model()
    fused = ort_attention.fuse(model, skip_padding=True)
    assert fused.verification.status == "equal"
    assert fused.report.did("padding")
    assert any("Left padding may change" in change.summary for change in fused.report.changes) == limited
    names = " ".join(check.name for check in fused.verification.checks)
    assert "right padding" in names
    assert ("left padding" in names) != limited
    ort_attention.unfuse_model(fused.model)
    assert ort_attention.verify(model, fused.model).status == "equal"
    assert any("left padding" in check.name for check in ort_attention.fuse(model).verification.checks)


def test_a_pick_whose_step_is_known_only_at_run_time():
    def head(g, x):
        return g.Slice(x, [0], [1], [1], g.Slice(g.ReduceMax(g.mask, [1], keepdims=0), [0], [1]))

    model = Encoder(visible=Decoder.visible, head=head, shape=(5, 9)).model()
    next(node for node in reversed(model.graph) if node.op_type == "Slice").outputs[0].shape = ir.Shape([5, 1, 16])
    assert len(packed_layers(model, [np.sort(MASK)[:, ::-1].copy()], skip_padding=True)[1].fused) == 2
