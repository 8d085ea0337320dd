"""Real models, and the examples on them. Not run by default: `.ci/examples` installs what these need.

Exports are kept in the folder that ORT_ATTENTION_EXPORTS names, if it is set.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import pytest

import ort_attention
from examples.serve_paged import Request, Server
from ort_attention.files import as_model
from ort_attention.generation import Generator
from ort_attention.generation.calibration import measure_change
from ort_attention.generation.sampling import generate
from ort_attention.generation.text import Text
from tests.product.samples import RELEASE

pytestmark = pytest.mark.pretrained

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTERS = {
    "optimum": f"-m optimum.exporters.onnx -m {SMOLLM2} --task text-generation-with-past",
    "dynamo": f"-m models.export {SMOLLM2}",
    "genai": f"-m onnxruntime_genai.models.builder -m {SMOLLM2} -p fp32 -e cpu "
    "--extra_options hf_token=false -c {folder}.cache -o",
}


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def example(name, *arguments):
    """What an example prints. The last release's version of it, where that differs, must still run."""
    today, released = ROOT / "examples" / name, RELEASE / "source/examples" / name
    if released.exists() and released.read_text() != today.read_text():
        python(released, *arguments)
    return python(today, *arguments)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return Path(os.environ.get("ORT_ATTENTION_EXPORTS") or tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="module")
def smollm2(exports, tmp_path_factory):
    """Gives an exporter's folder and the fused one."""
    fused = tmp_path_factory.mktemp("fused")

    def folders(exporter):
        if not (folder := exports / f"smollm2-{exporter}").exists():
            shutil.rmtree(unfinished := folder.with_suffix(".part"), ignore_errors=True)
            python(*(word.format(folder=unfinished) for word in EXPORTERS[exporter].split()), unfinished)
            unfinished.rename(folder)
        if not (fused / exporter).exists():
            flags = "--strict", "--verify-seconds", 600  # a busy machine must not leave it unverified
            report = python("-m", "ort_attention", "fuse", folder, "-o", fused / exporter, *flags)
            assert "Fused 30 of 30" in report
            assert "Equal" in report
        return folder, fused / exporter

    yield folders
    shutil.rmtree(fused)


@pytest.mark.parametrize("exporter", ["optimum", "dynamo"])
def test_smollm2_gives_the_same_64_tokens(command, smollm2, exporter):
    question = "Explain in detail why the sky is blue."
    before, after = (
        command("generate", f, question, "-n", 64, "--device", "cpu", "--json").json for f in smollm2(exporter)
    )
    assert (len(before["tokens"]), before["cache"], after["cache"]) == (64, "growing", "in place")
    assert after["tokens"] == before["tokens"]


@pytest.mark.parametrize("exporter", ["optimum", "dynamo"])
def test_smollm2_agrees_on_a_left_padded_batch(smollm2, exporter):
    text = Text(smollm2(exporter)[0])
    rows = [text.encode(prompt) for prompt in ("Hi", "The quick brown fox jumps over the lazy dog, and then")]
    mask = np.arange(-len(rows[1]), 0) >= -np.array([[len(row)] for row in rows])
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(rows)
    feeds = {"input_ids": tokens, "attention_mask": mask * 1, "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)}
    logits = []
    for folder in smollm2(exporter):
        session = onnxruntime.InferenceSession(
            folder / "model.onnx", ort_attention.register(onnxruntime.SessionOptions())
        )
        pasts = {x.name: np.zeros((2, 3, 0, 64), np.float32) for x in session.get_inputs() if "past" in x.name}
        logits.append(session.run(["logits"], feeds | pasts)[0][mask])
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_an_int8_cache_costs_under_2_percent_of_perplexity(command, smollm2, tmp_path):
    fused = smollm2("optimum")[1]
    result = command("fuse", fused, "-o", tmp_path, "--kv-cache", "int8", "--calibrate", ROOT / "examples/prompts.txt")
    assert result.status == 0, result.err
    unseen = [Text(fused).encode(" ".join(topics[name].split()))[:1024] for name in ("execmodel", "objects")]
    change = measure_change(as_model(fused), as_model(tmp_path), unseen)
    print(change)
    assert change.perplexity_after < 1.02 * change.perplexity_before


def test_each_paged_request_gets_the_tokens_that_it_gets_alone(command, smollm2, tmp_path):
    original, fused = smollm2("optimum")
    assert command("fuse", fused, "-o", tmp_path, "--paged").status == 0
    prompts = [(0, "The capital of France is", 30), (2, "One, two,", 12), (3, "Water boils at", 40)]
    requests = [Request(time, Text(fused).encode(text), length) for time, text, length in prompts]
    generator = Generator(original, capacity=40)
    alone = [[*r.tokens, *generate(generator, r.tokens, r.length - len(r.tokens))] for r in requests]
    assert len(list(Server(tmp_path / "model.onnx", pages=5).serve(requests))) == 3
    assert [request.tokens for request in requests] == alone
    assert "Paris" in example("serve_paged.py", tmp_path)


@pytest.mark.parametrize("stack", ["optimum", "genai"])
def test_another_library_generates_the_unfused_tokens(smollm2, stack):
    before, after = (example(f"with_{stack}.py", folder) for folder in smollm2(stack))
    assert "Paris" in before
    assert after == before


def keep_ray_on_this_machine(monkeypatch, home):
    """Ray would look up its address by a route to the internet, and ask cloud metadata services where it runs."""
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this means loopback only
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


def test_ray_workers_embed_with_a_fused_encoder(command, tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    assert command("fuse", tmp_path, "-o", tmp_path / "fused", "--json").json["fused"] == 6
    keep_ray_on_this_machine(monkeypatch, tmp_path / "home")
    output = example("with_ray.py", tmp_path / "fused")
    assert "nearest to 'A cat sits on the mat.': 'A kitten is lying on a rug.'" in output
    assert "nearest to 'Markets dropped.': 'Shares fell sharply on Monday.'" in output
