"""Three pretrained models with inputs of realistic sizes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_attention.passes.pipeline import rewrite_model
from tests.rewrite.compare import assert_same_on_real_tokens, open_session, run

EXPORTS = {
    "gpt2": ("openai-community/gpt2", "text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def obtain(folder, file):
    name = Path(file).parent.name
    if not (folder / file).exists():
        if name in EXPORTS:
            model, task = EXPORTS[name]
            command = [sys.executable, "-m", "optimum.exporters.onnx", "-m", model, "--task", task, folder / name]
            subprocess.run(command, check=True)
        else:
            from huggingface_hub import hf_hub_download

            Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=folder / name)).rename(
                folder / file
            )
    return ir.load(folder / file)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def text(batch, new, past=0):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, new))
    return {"input_ids": ids, "attention_mask": np.ones((batch, past + new), np.int64)}


def caches(layers, heads, past, infix=""):
    kinds = ("key", "value")
    return {f"past_key_values.{n}.{infix}{kind}": normal(1, heads, past, 64) for n in range(layers) for kind in kinds}


def gpt2(past, new):
    return text(1, new, past) | {"position_ids": np.arange(past, past + new)[None]} | caches(12, 12, past)


def minilm(batch, tokens):
    return text(batch, tokens) | {"token_type_ids": np.zeros((batch, tokens), np.int64)}


def whisper_decoder(past, new):
    feeds = {"input_ids": text(1, new)["input_ids"], "encoder_hidden_states": normal(1, 1500, 384)}
    feeds |= caches(4, 6, past, "decoder.") | caches(4, 6, 1500 if past else 0, "encoder.")
    return feeds | {"use_cache_branch": np.array([past > 0])}


# file: (attention layers, inputs by name)
MODELS = {
    "gpt2/model.onnx": (12, lambda: {"prompt of 256": gpt2(0, 256), "1 token after 512": gpt2(512, 1)}),
    "whisper-tiny/encoder_model.onnx": (4, lambda: {"30 s of audio": {"input_features": normal(1, 80, 3000)}}),
    "whisper-tiny/decoder_model_merged.onnx": (
        16,
        lambda: {"prompt of 4": whisper_decoder(0, 4), "1 token after 64": whisper_decoder(64, 1)},
    ),
    "minilm/model.onnx": (6, lambda: {f"{b} x {s} tokens": minilm(b, s) for b, s in ((1, 16), (8, 128), (1, 512))}),
}


def checked_sessions(folder, file):
    """The original and the fused model, with ONNX Runtime's optimisations on, once they agree."""
    layers, make_inputs = MODELS[file]
    model = obtain(folder, file)
    before = open_session(model, optimize=True)
    report = rewrite_model(model)
    assert (len(report.fused), report.left) == (layers, [])
    sessions = before, open_session(model, optimize=True)
    for feeds in make_inputs().values():
        expected, actual = (
            {f"all of {name}": x for name, x in run(each, feeds).items() if x.size} for each in sessions
        )
        assert_same_on_real_tokens(expected, actual, None, 1e-4)
    return sessions
