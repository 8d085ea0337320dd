"""Whole models under the CUDA provider."""

import json

import numpy as np
import onnxruntime
import pytest

import ort_attention
from models.decoder import DecoderConfig, build_decoder
from models.encoder import EncoderConfig, build_encoder
from ort_attention.files import save_model
from ort_attention.generation import Generator
from ort_attention.runtime.binding import bind
from ort_attention.runtime.values import to_value
from tests.product.samples import CORPUS
from tests.product.test_batches import MODELS, PROMPTS, STEPS, along
from tests.rewrite.seq2seq import write_folder

DEVICE, PROVIDER = "cuda", "CUDAExecutionProvider"
pytestmark = pytest.mark.skipif(PROVIDER not in onnxruntime.get_available_providers(), reason="no CUDA provider")

LLAMA = DecoderConfig(
    hidden=1024, heads=8, kv_heads=2, head_size=128, intermediate=3584, vocabulary=512, dtype="float16"
)
TOKENS = np.random.default_rng(0).integers(LLAMA.vocabulary, size=340)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_model(build_decoder(LLAMA), path := tmp_path_factory.mktemp("cuda") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def fused(original):
    return ort_attention.fuse(original, verify=False).model


def assert_close(actual, expected, tolerance=1e-2):
    assert np.abs(actual.astype(np.float32) - expected).max() <= tolerance * np.abs(expected).max()


def logits_along(generator, prompt_length, tokens=TOKENS):
    return np.stack([generator.prefill(tokens[:prompt_length]), *map(generator.step, tokens[prompt_length:])])


def test_a_left_padded_batch_matches_and_our_nodes_run_on_the_gpu(original, tmp_path):
    mask = np.arange(200) >= np.array([[0], [70]])
    feeds = {
        "input_ids": np.stack([TOKENS[:200], TOKENS[-200:]]),
        "attention_mask": mask.astype(np.int64),
        "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0),
    }
    plain = onnxruntime.InferenceSession(original, providers=[PROVIDER])
    feeds |= {x.name: np.zeros((2, 2, 0, 128), np.float16) for x in plain.get_inputs() if "past" in x.name}
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort_attention.InferenceSession(original, options, providers=[PROVIDER], verify=False)

    assert_close(session.run(["logits"], feeds)[0][mask], plain.run(["logits"], feeds)[0][mask])
    with open(session.end_profiling()) as file:  # noqa: PTH123
        events = [event.get("args") or {} for event in json.load(file)]
    providers = [e["provider"] for e in events if e.get("op_name") == "GroupQueryAttention" and "provider" in e]
    assert providers == [PROVIDER] * LLAMA.layers


@pytest.mark.parametrize("cache", ["growing", "in place"])
def test_generation_matches_the_unfused_model(original, fused, cache):
    expected = logits_along(Generator(original, capacity=340, device=DEVICE), 300)
    assert_close(logits_along(Generator(fused, capacity=340, device=DEVICE, cache=cache), 300), expected)


def test_replayed_steps_follow_the_length_and_a_new_prompt(original, fused):
    replayed, plain = (Generator(model, capacity=400, device=DEVICE) for model in (fused, original))
    assert replayed.replays, replayed.notes
    for prompt_length, tokens in ((230, TOKENS), (1, TOKENS[:90]), (300, TOKENS[::-1])):
        actual, expected = (logits_along(generator, prompt_length, tokens) for generator in (replayed, plain))
        assert_close(actual, expected)
        best_two = np.sort(expected, axis=1)[:, -2:]
        clear = best_two[:, 1] - best_two[:, 0] > 0.05  # rounding may decide a closer race either way
        assert clear.mean() > 0.5
        np.testing.assert_array_equal(actual.argmax(axis=1)[clear], expected.argmax(axis=1)[clear])


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus of exports is absent")
@pytest.mark.parametrize(
    "name", ["llama-optimum", "llama-dynamo-fp16", "llama-genai", "qwen3-dynamo", "gemma2-optimum"]
)
def test_exported_models_replay(name):
    path, tokens = CORPUS / f"{name}.onnx", TOKENS[:40] % 96
    replayed = Generator(ort_attention.fuse(path, verify=False).model, capacity=48, device=DEVICE)
    assert replayed.replays, replayed.notes
    assert_close(logits_along(replayed, 20, tokens), logits_along(Generator(path, capacity=48), 20, tokens))


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_an_8_bit_cache_gives_the_answers_of_the_cpu(fused, kind):
    model = ort_attention.fuse(fused, kv_cache=kind, calibrate=[TOKENS[:128].tolist()], verify=False).model
    on_gpu, on_cpu = (logits_along(Generator(model, capacity=80, device=d), 70, TOKENS[:80]) for d in (DEVICE, "cpu"))
    assert_close(on_gpu, on_cpu, 3e-2)  # a value near a tie may take the other code


@pytest.mark.parametrize("name", MODELS)
def test_batches_chunks_and_states_give_the_answers_of_the_cpu(name):
    model = MODELS[name][0]()
    for prompts, steps, batched in ((PROMPTS, STEPS, True), (PROMPTS[0], STEPS[0], False)):
        on_gpu, on_cpu = (Generator(model, capacity=10, batched=batched, chunk=3, device=d) for d in (DEVICE, "cpu"))
        for _ in range(2):
            assert_close(along(on_gpu, prompts, steps), along(on_cpu, prompts, steps))
    assert on_gpu.replays == (name in ("fused", "static", "hybrid", "static hybrid")), on_gpu.notes


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_encoder_decoder_replays_its_steps(command, tmp_path, is_merged):
    (tmp_path / "original").mkdir()
    source = write_folder(tmp_path / "original", is_merged=is_merged)
    assert command("fuse", source, "-o", tmp_path / "fused", "--static-cache", "--no-verify").status == 0
    replayed, plain = Generator(tmp_path / "fused", capacity=12, device=DEVICE), Generator(source, capacity=12)
    assert replayed.replays, replayed.notes
    for prompts in ([[5, 6, 7], [8]], [[9, 3], [4, 20, 21]], [[30, 31]]):
        steps = [[token] * len(prompts) for token in range(3, 9)]
        assert_close(along(replayed, prompts, steps), along(plain, prompts, steps))


def test_an_encoder_replays_as_a_graph(tmp_path):
    save_model(build_encoder(EncoderConfig()), path := tmp_path / "encoder.onnx")
    plain = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    providers = [(PROVIDER, {"enable_cuda_graph": "1"})]
    # That fusion would add copies to the model's own lookup of positions.
    session = ort_attention.InferenceSession(
        path, providers=providers, verify=False, disabled_optimizers=["GatherToSliceFusion"]
    )
    assert session.get_providers()[0] == PROVIDER
    assert len(session.report.layers) == EncoderConfig().layers
    names = [x.name for x in plain.get_outputs()]
    inputs = {x.name: to_value(np.zeros((2, 90), np.int64), DEVICE) for x in plain.get_inputs()}
    binding = None
    for seed, lengths in enumerate(([90, 31], [5, 64], [77, 90])):
        mask = np.arange(90) < np.array(lengths)[:, None]
        feeds = {
            "input_ids": np.random.default_rng(seed).integers(96, size=(2, 90)),
            "attention_mask": mask.astype(np.int64),
        }
        expected = plain.run(names, feeds)
        for name, array in feeds.items():
            inputs[name].update_inplace(array)
        if binding is None:
            outputs = {name: to_value(np.zeros_like(x), DEVICE) for name, x in zip(names, expected, strict=True)}
            binding = bind(session, inputs, names, outputs)
        session.run_with_iobinding(binding)
        assert_close(outputs[names[0]].numpy(), expected[0])


def test_info_names_the_kernels(command, monkeypatch):
    assert command("info", "--json").json["cuda_kernels"]["float16 decode"] == "sm80, decode"
    monkeypatch.setenv("ORT_ATTENTION_GPU_KERNELS", "portable")
    assert set(command("info", "--json").json["cuda_kernels"].values()) == {"portable"}
