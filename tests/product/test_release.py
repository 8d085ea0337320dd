"""Today's code against the last release: ORT_ATTENTION_RELEASE=$(.ci/release) pytest tests/product/test_release.py"""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_attention
from tests.product.samples import RELEASE, decoder
from tests.rewrite.compare import assert_same_on_real_tokens, decoder_feeds, run

pytestmark = pytest.mark.skipif(not RELEASE.is_dir(), reason="ORT_ATTENTION_RELEASE does not name the last release")

EXAMPLES = RELEASE / "source/examples"
FORMS = {
    "plain": [],
    "static": ["--static-cache"],
    "paged": ["--paged"],
    "8-bit": ["--kv-cache", "int8", "--calibrate", EXAMPLES / "prompts.txt"],
}
EXPORTS = Path(os.environ.get("ORT_ATTENTION_EXPORTS", "build/exports"), "architectures")
TEXT_MODELS = [path for path in sorted(EXPORTS.glob("*/*model.onnx")) if not re.search("vit-|decoder_", str(path))]


def output_of(program, *arguments):
    return subprocess.run([program, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def released_command(*arguments):
    return json.loads(output_of(RELEASE / "venv/bin/ort-attention", *arguments, "--json"))


def released_library():
    return str(next(RELEASE.glob("venv/lib/*/site-packages/ort_attention/libort_attention.so")))


@pytest.fixture(scope="module")
def released(exported, tmp_path_factory):
    """Gives the folder that the release fuses a decoder into."""
    folders = tmp_path_factory.mktemp("released")

    def folder(form):
        if not (folders / form).exists():
            released_command("fuse", exported, "-o", folders / form, "--no-verify", *FORMS[form])
        return folders / form

    return folder


@pytest.mark.parametrize("form", ["plain", "static", "8-bit"])
def test_its_files_generate_the_same_tokens(command, released, form):
    arguments = "generate", released(form), "Once upon a time", "-n", 12, "--device", "cpu"
    before, after = released_command(*arguments), command(*arguments, "--json").json
    assert (after["tokens"], after["cache"]) == (before["tokens"], before["cache"])


def test_its_server_runs_its_paged_file(command, exported, released):
    example = runpy.run_path(EXAMPLES / "serve_paged.py")
    request = example["Request"](0, [ord(letter) - 32 for letter in "Once upon"], 29)
    assert list(example["Server"](released("paged") / "model.onnx", pages=2).serve([request])) == [request]
    alone = command("generate", exported, "Once upon", "--raw", "-n", 20, "--device", "cpu", "--json").json
    assert request.tokens[9:] == alone["tokens"]


def test_its_session_example_prints_the_same(released):
    arguments = EXAMPLES / "session.py", released("plain") / "model.onnx"
    assert output_of(sys.executable, *arguments) == output_of(RELEASE / "venv/bin/python", *arguments)


def test_the_names_that_its_pages_and_examples_show_are_there():
    pages = [RELEASE / "source/README.md", *(RELEASE / "source/docs").glob("*.md"), *EXAMPLES.glob("*.py")]
    text = "\n".join(page.read_text() for page in pages)
    imports = re.findall(r"^from ort_attention\S* import .*", text, re.MULTILINE)
    calls = re.findall(r"\b(ort_attention[.\w]*)\.(\w+)\(", text)
    assert imports and calls
    for line in [*imports, *(f"from {module} import {name}" for module, name in calls)]:
        exec(line, {})


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {path, *(key for name, item in items for key in keys(item, f"{path}/{name}"))}


@pytest.mark.parametrize(
    "line",
    [
        "fuse {model} -o {output}",
        "verify {model} {fused}",
        "unfuse {fused} -o {output}",
        "bench {model} --lengths 8 --seconds 0 --threads 1",
        "bench --shape s16,h4/2,d16 --seconds 0 --threads 1",
        "info",
    ],
)
def test_its_json_keys_are_there(command, exported, released, tmp_path, line):
    paths = {"model": exported / "model.onnx", "fused": released("plain") / "model.onnx", "output": tmp_path / "o.onnx"}
    arguments = [word.format(**paths) for word in line.split()]
    assert keys(released_command(*arguments)) - keys(command(*arguments, "--json").json) == set()


@pytest.mark.parametrize("source", [{}, {"window": 4}, *TEXT_MODELS], ids=lambda source: str(source)[-36:])
def test_its_library_runs_a_new_file_right_or_refuses_it(source, tmp_path):
    fused = ort_attention.fuse(source if isinstance(source, Path) else decoder(**source), verify=False)
    fused.save(path := tmp_path / "fused.onnx")
    feeds, real = decoder_feeds(fused.model, 0, 21)
    feeds |= {value.name: real * 0 for value in fused.model.graph.inputs if value.name == "token_type_ids"}
    expected = run(onnxruntime.InferenceSession(path, ort_attention.register(onnxruntime.SessionOptions())), feeds)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(released_library())
    try:
        actual = run(onnxruntime.InferenceSession(path, options), feeds)
    except Exception as error:
        assert re.search("not a registered function|input size|ort_attention", str(error))
    else:
        assert_same_on_real_tokens(expected, actual, real, 1e-4)
        assert all(np.isfinite(array).all() for array in actual.values())
