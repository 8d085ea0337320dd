"""Verification must see small twists, and must not object to rounding or to padded positions."""

import numpy as np
import onnx_ir as ir
import pytest

import ort_attention
from models.decoder import DecoderConfig, build_contrib_decoder
from ort_attention import api
from ort_attention.files import load_model, save_model
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import set_input
from ort_attention.verification import verify_models
from tests.product.samples import CORPUS, attention_nodes, decoder, fused_decoder, text_model


def set_attribute(name, value):
    return lambda node: node.attributes.add(ir.convenience.convert_attribute(name, value))


def forget_padding(node):
    set_input(node, "key_mask", None)


TWISTS = {
    "scale": ({}, set_attribute("scale", 0.25 * 1.03)),
    "pairing": ({}, set_attribute("rotary_interleaved", 1)),
    "softcap": ({}, set_attribute("softcap", 10.0)),
    "sink": ({}, set_attribute("smooth_softmax", 1)),
    "padding": ({}, forget_padding),
    "window_one_wider": ({"window": 4096}, set_attribute("local_window_size", 4097)),
    "window_one_narrower": ({"window": 700}, set_attribute("local_window_size", 699)),
    "window_overlooked": ({"window": 4096}, set_attribute("local_window_size", -1)),
    "window_invented": ({}, set_attribute("local_window_size", 8192)),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("twist", TWISTS)
def test_a_twist_in_the_last_layer_is_found_without_the_weights(twist, dtype):
    sizes, spoil = TWISTS[twist]
    spoil(attention_nodes(fused := fused_decoder(dtype=dtype, **sizes))[-1])
    result = verify_models(decoder(dtype=dtype, **sizes), fused, is_rewrite=True)
    assert (result.status, result.first_failure.layer) == ("different", 1)
    assert {check.scope for check in result.checks} == {"layers"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_honest_rewrite_passes_every_kind_of_call(dtype):
    result = ort_attention.fuse(decoder(dtype=dtype, window=300)).verification
    assert (result.status, result.notes) == ("equal", [])
    for scope in ("layers", "model"):
        names = " | ".join(check.name for check in result.checks if check.scope == scope)
        for wanted in ("prompt of 13, left", "decode after 19, right", "7 after 19, holes", "after 1100"):
            assert wanted in names
    assert "7 after 19, holes, in place" in names


@pytest.mark.parametrize("sizes", [{"window": 700}, {"window": 3}, {"seed": 1}, {"sparse_block": 128}])
def test_two_unfused_models_that_differ(sizes):
    assert verify_models(decoder(), decoder(**sizes)).status == "different"


def test_a_model_that_is_wrong_only_in_place():
    unsafe = decoder()
    unsafe.metadata_props["ort_attention.safe_in_place"] = "true"
    assert all(check.passed != ("in place" in check.name) for check in verify_models(decoder(), unsafe).checks)
    assert verify_models(decoder(), unsafe).status == "different"


def test_a_mismatch_writes_nothing(command, exported, tmp_path, monkeypatch):
    def rewrite_badly(model, **options):
        report = rewrite_model(model, **options)
        set_attribute("scale", 0.3)(attention_nodes(model)[0])
        return report

    rewrite_model = api.rewrite_model
    monkeypatch.setattr(api, "rewrite_model", rewrite_badly)
    result = command("fuse", exported, "-o", tmp_path / "out")
    assert result.status == 1
    assert "Different" in result.out
    assert not (tmp_path / "out").exists()
    with pytest.raises(ort_attention.MismatchError, match="is off by"):
        ort_attention.InferenceSession(exported)


def test_a_model_that_reads_padded_positions_keeps_its_mask():
    model = decoder()
    pooled = Builder.of(model)("ReduceMean", model.graph.outputs[0], [1], keepdims=0)
    pooled.dtype = ir.DataType.FLOAT
    model.graph.outputs.append(pooled)
    fused = ort_attention.fuse(model)
    assert (len(fused.report.fused), fused.verification.status) == (2, "equal")
    assert "may read padding" in fused.report.changes[0].summary


def test_onnxruntimes_operator_is_an_oracle_only_without_left_padding():
    contrib = build_contrib_decoder(DecoderConfig())
    assert verify_models(contrib, decoder()).status == "equal"
    assert any("left padding" in check.name for check in verify_models(decoder(), contrib).failures)


def image_model(activation):
    return text_model(f"""g (float[n, c, h, w] pixels) => (float[n, 2, 14, 14] y)
        <int64[4] shape = {{0, 2, 14, 14}}, float[2, 3, 1, 1] w = {{1, 2, 3, 4, 5, 6}}>
        {{ x = Conv<strides = [16, 16]>(pixels, w)  r = Reshape(x, shape)  y = {activation}(r) }}""")


def test_the_size_of_an_image_is_found():
    assert verify_models(image_model("Relu"), image_model("Relu")).status == "equal"
    assert verify_models(image_model("Relu"), image_model("Abs")).status == "different"


def test_a_model_that_takes_only_a_batch_of_one_still_gets_a_whole_prompt():
    text = """g (float[batch, n, 2] x) => (float[1, n, 2] y) <int64[3] s = {1, 0, 2}>
        { r = Reshape(x, s)  y = Softmax<axis = 1>(r) }"""
    assert "prompt of 13" in [check.name for check in verify_models(text_model(text), text_model(text)).checks]


def test_inputs_and_outputs_of_other_names_are_paired_by_order():
    first = text_model("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    assert verify_models(first, text_model("g (float[n] a) => (float[n] b) { b = Relu(a) }")).status == "equal"


def test_given_inputs_where_none_can_be_made_up(command, tmp_path):
    text = "g (float[n] x, int64[2] s) => (float[9, 11] y) { r = Reshape(x, s)  y = %s(r) }"
    paths = [tmp_path / "relu.onnx", tmp_path / "abs.onnx"]
    for path, activation in zip(paths, ("Relu", "Abs"), strict=True):
        save_model(text_model(text % activation), path)
    assert "--inputs" in command("verify", *paths).err
    for arrays, status in (({"x": np.ones(99)}, 0), ({"x": -np.ones(99)}, 1), ({"x": np.ones(5)}, 2), ({"z": 1}, 2)):
        np.savez(tmp_path / "inputs.npz", s=[9, 11], **arrays)
        assert command("verify", *paths, "--inputs", tmp_path / "inputs.npz").status == status
    assert "not an .npz file" in command("verify", *paths, "--inputs", paths[0]).err


def test_given_inputs_of_another_rank_are_refused():
    inputs = {value.name: np.ones((1, 1) if "mask" in value.name else (), int) for value in decoder().graph.inputs}
    with pytest.raises(ort_attention.InputError, match="'input_ids' has 0 axes"):
        ort_attention.fuse(decoder(), inputs=inputs)


def test_outputs_that_cannot_be_compared_are_named():
    model = text_model("""g (float[n] x) => (float[n] y, float[n] void, seq(float[1]) parts)
        { y = Relu(x)  zero = Sub(x, x)  void = Div(zero, zero)  parts = SplitToSequence(x) }""")
    (note,) = verify_models(model, model).notes
    assert note.endswith("'parts', 'void'")


def test_equal_layers_do_not_excuse_a_model_that_does_not_load():
    broken = decoder()
    next(node for node in broken.graph if node.op_type == "MatMul").attributes.add(ir.AttrInt64("unknown", 1))
    assert [check.name for check in verify_models(decoder(), broken).failures] == ["loading"]


def test_a_runtime_that_is_too_old_for_the_model_is_named_as_the_cause():
    model = decoder()
    model.ir_version = 99
    with pytest.warns(RuntimeWarning, match="unverified"):
        (note,) = ort_attention.fuse(model).verification.notes
    assert note.startswith("ONNX Runtime loads neither model: ")
    assert "IR version: 99" in note
    assert "model.cc" not in note


def test_the_standard_domain_by_its_other_name():
    model = decoder()
    model.opset_imports["ai.onnx"] = model.opset_imports.pop("")
    assert {check.scope for check in ort_attention.fuse(model).verification.checks} == {"layers", "model"}


def test_a_model_that_nothing_runs_is_written_as_unverified(command, tmp_path):
    model = decoder()
    node = next(node for node in model.graph if node.op_type == "Sigmoid")
    node.domain, model.opset_imports["other"] = "other", 1
    save_model(model, tmp_path / "model.onnx")
    result = command("fuse", tmp_path / "model.onnx", "-o", tmp_path / "f.onnx")
    assert result.status == 0
    assert "Unverified" in result.out
    assert (tmp_path / "f.onnx").exists()


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of exports is absent")
def test_exporters_that_differ_only_at_padded_positions_are_equal():
    first, second = (load_model(CORPUS / f"llama-{name}.onnx") for name in ("dynamo-eager", "optimum"))
    assert verify_models(first, second).status == "equal"
