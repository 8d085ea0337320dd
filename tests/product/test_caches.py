import numpy as np
import onnx_ir as ir
import pytest

import ort_attention
from examples.serve_paged import Request, Server
from ort_attention.files import load_model
from ort_attention.generation import Generator
from ort_attention.generation.calibration import measure_change
from ort_attention.generation.sampling import generate
from ort_attention.passes.cache.paged import page_cache
from ort_attention.passes.cache.quantise import quantise_cache
from ort_attention.verification import Verification
from ort_attention.verification.paged import verify_paged
from tests.product.samples import decoder, fused_decoder

TEXT = "The quick brown fox jumps over the lazy dog.\r\n\r\nPack my box with five dozen liquor jugs, 1 2 3!\r\n"


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text(TEXT, encoding="utf-16")
    return path


@pytest.mark.parametrize(("kind", "dtype"), [("int8", ir.DataType.INT8), ("fp8", ir.DataType.FLOAT8E4M3FN)])
def test_an_8_bit_cache_changes_logits_a_little_and_generates(command, exported, prompts, tmp_path, kind, dtype):
    out = tmp_path / "out"
    result = command("fuse", exported, "-o", out, "--kv-cache", kind, "--calibrate", prompts, "--json")
    assert 0 < result.json["models"][0]["logit_change"]["mean"] < 0.05
    model = load_model(out / "model.onnx")
    assert {value.dtype for value in (*model.graph.inputs[3:], *model.graph.outputs[1:])} == {dtype}
    unseen = np.random.default_rng(0).integers(96, size=(2, 200)).tolist()
    change = measure_change(fused_decoder(), model, unseen)
    assert change.perplexity_after == pytest.approx(change.perplexity_before, rel=0.02)
    assert len(command("generate", out, "hello", "-n", 5, "--json").json["tokens"]) == 5
    assert command("verify", exported, out).status == 0
    assert "already" in command("fuse", out, "-o", out, "--kv-cache", kind, "--calibrate", prompts).err


def test_each_request_of_the_server_gets_the_tokens_that_it_gets_alone(command, exported, tmp_path):
    result = command("fuse", exported, "-o", tmp_path, "--paged", "--json").json["models"][0]["verification"]
    assert [check["passed"] for check in result["checks"] if check["scope"] == "pages"] == [True] * 3
    random = np.random.default_rng(0)
    sizes = [(0, 20, 50), (0, 1, 9), (3, 17, 33), (4, 5, 40), (90, 16, 17)]
    requests = [Request(time, random.integers(96, size=prompt).tolist(), length) for time, prompt, length in sizes]
    generator = Generator(exported, capacity=50)
    alone = [[*r.tokens, *generate(generator, r.tokens, r.length - len(r.tokens))] for r in requests]
    finished = list(Server(tmp_path / "model.onnx", pages=7).serve(requests))  # too few for all at once
    assert [request.tokens for request in requests] == alone
    assert finished != requests


def test_a_paged_model_is_unfused_and_verified_on_given_inputs(command, exported, tmp_path):
    assert not command("fuse", exported, "-o", tmp_path / "paged", "--paged", "--json").json["models"][0][
        "safe_in_place"
    ]
    pages = np.random.default_rng(0).standard_normal((2, 16, 2, 16), np.float32)
    inputs = {f"past_key_values.{layer}.{kind}": pages for layer in (0, 1) for kind in ("key", "value")}
    inputs |= {"input_ids": [[5, 6, 7]], "position_ids": [[4, 5, 0]], "cumulative_sequence_length": [0, 2, 3]}
    np.savez(
        path := tmp_path / "i.npz", **inputs, past_seqlens=[4, 0], block_table=[[1], [0]], attention_metadata=[2, 6]
    )
    result = command("unfuse", tmp_path / "paged", "-o", tmp_path / "standard", "--inputs", path, "--json").json
    assert result["models"][0]["verification"]["status"] == "equal"


@pytest.mark.parametrize("sizes", [{"window": 7}, {"dtype": "float16"}, {"kv_heads": 1}], ids=str)
@pytest.mark.parametrize("quantised", [False, True])
def test_paged_equals_contiguous(sizes, quantised):
    model = fused_decoder(**sizes)
    if quantised:
        model = ort_attention.fuse(model, kv_cache="int8", calibrate=[range(50)], verify=False).model
    verify_paged(model, page_cache(model), result := Verification())
    assert result.status == "equal"


@pytest.mark.parametrize("model", [decoder, lambda: fused_decoder(sparse_block=16)], ids=["unfused", "sparse"])
def test_other_caches_are_refused(model):
    for rewrite in (page_cache, lambda model: quantise_cache(model, "int8", dict)):
        with pytest.raises(ort_attention.InputError, match="GroupQueryAttention"):
            rewrite(model())


def test_python_takes_the_flags_of_the_command(exported):
    fused = ort_attention.fuse(exported, paged=True, kv_cache="int8", calibrate=TEXT.splitlines(), verify=False)
    assert "block_table" in [value.name for value in fused.model.graph.inputs]
    assert 0 < fused.logit_change.mean < 0.05
    for options, cause in (({"kv_cache": "int4"}, "one of int8"), ({"calibrate": ["text"]}, "go together")):
        with pytest.raises(ort_attention.InputError, match=cause):
            ort_attention.fuse(exported, **options)
