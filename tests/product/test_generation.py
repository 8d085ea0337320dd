import io
import json
import shutil
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest

import ort_attention
from models.decoder import DecoderConfig, build_contrib_decoder
from models.rotary import build_rotary
from ort_attention.cli import terminal
from ort_attention.files import save_model
from ort_attention.generation import Generator
from ort_attention.generation.decoder import _choose_cache
from ort_attention.generation.sampling import generate, sampler
from ort_attention.generation.tables import tabulate_rotary
from ort_attention.generation.text import Text
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import tidy
from ort_attention.graph.stamp import stamp
from ort_attention.runtime import sessions
from tests.product.samples import decoder, fused_decoder, write_tokenizer

TOKENS = np.random.default_rng(0).integers(96, size=40)


def logits_along(generator, tokens=TOKENS):
    return np.stack([generator.prefill(tokens[:9]), generator.extend(tokens[9:20]), *map(generator.step, tokens[20:])])


@pytest.mark.parametrize("cache", ["growing", "in place", "static"])
@pytest.mark.parametrize("sizes", [{}, {"window": 12}, {"dtype": "float16"}, {"sparse_block": 16}], ids=str)
def test_every_kind_of_cache_gives_the_logits_of_one_long_prompt(cache, sizes):
    expected = Generator(decoder(**sizes), capacity=40, every_token=True).prefill(TOKENS)[[8, *range(19, 40)]]
    model = fused_decoder(**sizes)
    if cache == "static":
        model = ort_attention.fuse(model, static_cache=True).model
    generator = Generator(model, capacity=47, cache="growing" if cache == "growing" else None)
    assert generator.cache == cache
    logits_along(generator, TOKENS[::-1])  # an earlier sequence must leave no trace
    np.testing.assert_allclose(logits_along(generator), expected, atol=3e-2 if "dtype" in sizes else 1e-4)


@pytest.mark.parametrize("every_token", [False, True])
def test_the_last_layer_ends_on_the_tokens_whose_logits_are_wanted(every_token):
    with mock.patch.object(sessions, "create_session", wraps=sessions.create_session) as create:
        Generator(fused_decoder(), capacity=47, every_token=every_token)
    last = [node for node in create.call_args.args[0].graph if node.op_type == "BiasActivation"][-1]
    assert (last.outputs[0].shape[1] == 1) != every_token


def test_tables_are_precomputed_only_if_a_position_alone_decides_them():
    model = fused_decoder()
    stretched = model.clone()
    angles = next(node for node in stretched.graph if node.op_type == "Mul")
    build, positions = Builder.of(stretched), angles.inputs[0]
    divisor = build("Max", build("ReduceMax", positions), build.constant(np.array(30, np.float32)))
    angles.replace_input_with(0, build("Div", positions, divisor))
    tidy(stretched)
    for candidate, has_cos in ((model, False), (stretched, True)):
        tabulate_rotary(candidate, capacity=47)
        assert any(node.op_type == "Cos" for node in candidate.graph) == has_cos


@pytest.mark.parametrize("fused", [False, True])
def test_a_model_that_counts_its_mask_can_be_static(fused):
    model = build_contrib_decoder(DecoderConfig())
    model = ort_attention.fuse(model, static_cache=True, verify=False).model if fused else model
    generator = Generator(model, capacity=47, cache="static")
    np.testing.assert_allclose(logits_along(generator), logits_along(Generator(decoder(), capacity=40)), atol=1e-4)


@pytest.mark.parametrize(("cache", "words"), [("static", "--static-cache"), ("shared", "one of.*'shared'")])
def test_a_cache_that_would_give_wrong_answers_is_refused(cache, words):
    with pytest.raises(ort_attention.InputError, match=words):
        Generator(fused_decoder(), capacity=47, cache=cache)


def test_a_cache_in_place_that_is_not_proved_safe_gets_a_warning():
    stamp(model := ort_attention.fuse(decoder(), verify=False).model, safe_in_place=False)
    with pytest.warns(RuntimeWarning, match="not safe in place"):
        Generator(model, capacity=47, cache="in place")


def test_a_static_model_that_counts_its_mask_takes_a_padded_prompt():
    checks = ort_attention.fuse(build_contrib_decoder(DecoderConfig()), static_cache=True).verification.checks
    assert any("right padding" in check.name for check in checks)


def test_a_static_cache_is_verified_up_to_the_end_of_its_rotary_table():
    model = ort_attention.fuse(build_contrib_decoder(DecoderConfig(max_length=256)), verify=False).model
    notes = []
    assert _choose_cache(model, "cuda", notes)[1] == "static", notes


def test_a_full_cache_and_a_model_that_is_no_decoder_are_refused():
    generator = Generator(fused_decoder(), capacity=9)
    generator.prefill(TOKENS[:9])
    with pytest.raises(ort_attention.InputError, match="cache of 9"):
        generator.step(1)
    with pytest.raises(ort_attention.InputError, match="tokenizer is not its own"):
        generator.prefill([96])
    with pytest.raises(ort_attention.InputError, match="not a text decoder"):
        Generator(build_rotary(), capacity=9)


def test_sampling_follows_temperature_and_top_p():
    logits = np.log([0.1, 0.6, 0.3])
    for temperature, top_p, shares in ((1, 1, [0.1, 0.6, 0.3]), (1, 0.8, [0, 2 / 3, 1 / 3]), (0.01, 1, [0, 1, 0])):
        choose = sampler(temperature, top_p, seed=0)
        np.testing.assert_allclose(
            np.bincount([choose(logits) for _ in range(2000)], minlength=3) / 2000, shares, atol=0.03
        )


def test_the_command_uses_the_template_and_the_end_tokens(command, exported, tmp_path):
    prompt = [ord(letter) - 32 for letter in "<system>be brief<user>{{ 1 }}>"]
    expected = list(generate(Generator(exported, capacity=60), prompt, 20))
    command("fuse", exported, "-o", tmp_path, "--no-verify")
    arguments = ("generate", tmp_path, "{{ 1 }}", "--system", "be brief", "-n", 20, "--device", "cpu")
    result = command(*arguments, "--json").json
    assert (result["tokens"], result["cache"], len(result["text"])) == (expected, "in place", 20)
    assert command(*arguments).out == terminal.clean(result["text"]) + "\n"
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [200, expected[7]]}))
    assert command(*arguments, "--json").json["tokens"] == expected[: expected.index(expected[7])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_saved_on_windows(command, exported, monkeypatch, encoding):
    prompts = []
    monkeypatch.setattr(Text, "encode", lambda self, text, **_: prompts.append(text) or [1])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Café?\r\nOui.\r\n".encode(encoding))))
    result = command("generate", exported, "-n", 1, "--device", "cpu")
    assert (result.status, prompts) == ((2, []) if encoding == "cp1252" else (0, ["Café?\nOui."]))


def test_no_text_is_made_from_what_is_not_logits(command, exported, tmp_path):
    overflowing, embedding = decoder(), decoder()
    overflowing.graph.initializers["norm"].const_value = ir.tensor(np.full(64, np.inf, np.float32), name="norm")
    embedding.graph.outputs[0].name = "last_hidden_state"
    for model, cause in ((overflowing, "NaN or infinite"), (embedding, "not logits")):
        save_model(model, tmp_path / "model.onnx")
        result = command("generate", tmp_path, "hello", "--tokenizer", exported, "--device", "cpu")
        assert (result.status, result.out, cause in result.err) == (2, "", True)


def test_a_template_cannot_reach_python(command, exported, tmp_path):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    result = command("generate", tmp_path, "hello", "--device", "cpu")
    assert result.status == 2
    assert "unsafe" in result.err


def test_a_character_of_several_tokens_is_streamed_whole(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    decoders = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": model, "decoder": decoders})
    )
    answer = "é日本語 🙂🙂 ok"
    pieces = list(Text(tmp_path).stream(list("語語".encode()), answer.encode()))
    assert list(filter(None, pieces)) == list(answer)


def test_end_tokens_as_other_tools_write_them_and_a_template_that_tests_for_tools(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": [7.0, "8", 9]}')
    (tmp_path / "chat_template.jinja").write_text("{{ 'y' if tools is none and documents is none else 'nn' }}")
    assert (Text(tmp_path).end_tokens(), len(Text(tmp_path).encode("hi", chat=True))) == ({7, 8, 9}, 1)
    (tmp_path / "config.json").write_text('{"eos_token_id": 7.5}')
    with pytest.raises(ort_attention.InputError, match=r"whole number, but is 7\.5"):
        Text(tmp_path).end_tokens()
