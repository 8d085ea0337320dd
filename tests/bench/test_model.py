import dataclasses

import onnx.parser
import pytest

import ort_attention
from models.decoder import DecoderConfig, build_decoder
from ort_attention.files import save_model
from tests.padding.encoder import Encoder
from tests.product.samples import write_tokenizer

QUICKLY = "--seconds", 0, "--threads", 1
ENCODER = """
<ir_version: 10, opset_import: ["": 18]>
encoder (float[batch, tokens, 32] x) => (float[batch, tokens, 32] y)
<int64[4] split = {0, 0, 2, 16}, int64[3] join = {0, 0, 32}, float scale = {0.25}>
{
    heads = Reshape(x, split)
    q = Transpose<perm = [0, 2, 1, 3]>(heads)
    k = Transpose<perm = [0, 2, 3, 1]>(heads)
    dots = MatMul(q, k)
    scores = Mul(dots, scale)
    weights = Softmax<axis = -1>(scores)
    mixed = MatMul(weights, q)
    rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(rows, join)
}
"""


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "$my [bold]model$.onnx"
    save_model(build_decoder(DecoderConfig(layers=1)), path)
    return path


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("ort_attention.bench.trials._SPIN_DOWN_SECONDS", 0)


def test_a_decoder_is_timed_in_both_phases(command, decoder, tmp_path):
    summary = command("bench", decoder, "--lengths", 40, 8, *QUICKLY, "--json", "--plot", tmp_path / "speed.png").json
    assert summary["layers"] == {"fused": 1, "left": 0}
    expected = [(phase, tokens) for tokens in (8, 40) for phase in ("prefill", "decode")]
    assert [(entry["phase"], entry["tokens"]) for entry in summary["results"]] == expected
    for entry in summary["results"]:
        assert entry["speedup"] == entry["original"]["milliseconds"] / entry["fused"]["milliseconds"]
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_any_other_model_is_timed_whole(command, tmp_path):
    onnx.save(onnx.parser.parse_model(ENCODER), tmp_path / "encoder.onnx")
    result = command("bench", tmp_path / "encoder.onnx", "--lengths", 24, *QUICKLY)
    assert "1 of 1 attention layers fused" in result.out
    assert ["run", "24", "1"] in [line.split()[:3] for line in result.out.splitlines()]


def test_a_fused_model_that_differs_is_not_timed(command, decoder, monkeypatch):
    def fuse_another(model, **_):
        other = ort_attention.fuse(build_decoder(DecoderConfig(layers=1, seed=1)), verify=False)
        return dataclasses.replace(ort_attention.fuse(model, verify=False), model=other.model)

    monkeypatch.setattr("ort_attention.bench.model.fuse", fuse_another)
    result = command("bench", decoder, "--lengths", 8, *QUICKLY)
    assert (result.status, result.out) == (1, "")
    assert "differs from the original at 8 tokens" in result.err


def test_a_length_that_the_original_cannot_run_is_skipped(command, tmp_path):
    save_model(build_decoder(DecoderConfig(layers=1, sparse_block=16, max_length=64)), tmp_path / "short.onnx")
    result = command("bench", tmp_path / "short.onnx", "--lengths", 8, 100, *QUICKLY, "--json")
    assert {entry["tokens"] for entry in result.json["results"]} == {8}
    assert "does not run at 100 tokens" in result.err


def test_a_fused_model_is_refused(command, decoder, tmp_path):
    ort_attention.fuse(decoder, verify=False).save(tmp_path / "fused.onnx")
    result = command("bench", tmp_path / "fused.onnx")
    assert result.status == 2
    assert "already fused; give the original" in result.err


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_model(Encoder(layers=1).model(), folder / "model.onnx")
    write_tokenizer(folder)
    return folder


def test_a_ragged_batch_is_timed_beside_the_optimised_file(command, encoder):
    result = command("bench", encoder, "--batch", 3, "--lengths", "4-12", "--skip-padding", *QUICKLY, "--json")
    assert result.status == 0, result.err
    (entry,) = result.json["results"]
    assert (entry["batch"], entry["tokens"], entry["real"]) == (3, 12, 2 / 3)
    assert entry["optimised"]["runs"], result.err


def test_texts_are_batched_and_cut_to_what_the_model_takes(command, encoder, tmp_path):
    (tmp_path / "texts.txt").write_text("A" * 200 + "\r\n\r\n" + "B" * 16 + "\r\nCCCC")
    result = command("bench", encoder, "--texts", tmp_path / "texts.txt", "--batch", 2, *QUICKLY)
    assert ["run", "64", "1", "2", "64%"] in [line.split()[:5] for line in result.out.splitlines()]
    assert "with --skip-padding" in result.out


def test_default_lengths_keep_to_the_table_of_positions(command, encoder):
    result = command("bench", encoder, *QUICKLY, "--json")
    assert ([entry["tokens"] for entry in result.json["results"]], result.json["skipped"]) == ([64], {})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--lengths", "4-"], "a range such as 8-256"),
        (["--lengths", "0-4"], "must be from 1"),
        (["--texts", "absent.txt"], "cannot be read"),
        (["--lengths", "4-8"], "a [batch, tokens] mask"),
    ],
)
def test_bad_batches(command, tmp_path, arguments, complaint):
    onnx.save(onnx.parser.parse_model(ENCODER), tmp_path / "encoder.onnx")
    result = command("bench", tmp_path / "encoder.onnx", *arguments, *QUICKLY)
    assert (result.status, complaint in result.err) == (2, True), result.err
