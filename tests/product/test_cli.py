import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from models.rotary import build_rotary
from ort_attention.files import load_model, save_model
from tests.product.samples import decoder

COMMANDS = ["fuse", "verify", "generate", "bench", "unfuse", "cache", "info"]


@pytest.fixture
def partly_fusable(tmp_path):
    """Its first softmax runs over the queries, and has a name that tries to take over the terminal."""
    model = decoder()
    softmax = next(node for node in model.graph if node.op_type == "Softmax")
    softmax.attributes.add(ir.AttrInt64("axis", 2))
    softmax.name = "\x1b[2J[bold]x[/nope]"
    save_model(model, path := tmp_path / "model.onnx")
    return path


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_json(command, name):
    result = command(name, "--help")
    assert result.status == 0
    assert f"  ort-attention {name}" in result.out
    assert "--json" in result.out


def test_fuse_verify_and_unfuse(command, exported, tmp_path):
    result = command("fuse", exported, "-o", tmp_path / "fused", "--strict")
    assert (result.status, result.err) == (0, "")
    assert all(word in result.out for word in ("0-1", "GroupQueryAttention", "rotary", "Fused 2 of 2", "Equal"))
    assert "\x1b" not in result.out
    assert (
        load_model(tmp_path / "fused" / "model.onnx").metadata_props["ort_attention.version"]
        == command("--version").out.strip()
    )
    assert command("verify", exported, tmp_path / "fused", "--json").json["status"] == "equal"

    unfused = command("unfuse", tmp_path / "fused", "-o", tmp_path / "standard", "--json").json["models"][0]
    assert (unfused["expanded"], unfused["verification"]["status"]) == (9, "equal")
    assert {node.domain for node in onnx.load(tmp_path / "standard" / "model.onnx").graph.node} == {""}
    assert command("verify", exported, tmp_path / "standard").status == 0


def test_a_layer_that_is_left_gets_a_reason_and_its_name_stays_text(command, partly_fusable, tmp_path):
    result = command("fuse", partly_fusable, "-o", tmp_path / "f.onnx")
    assert result.status == 0
    assert "\x1b" not in result.out
    assert r"\x1b[2J[bold]x[/nope]" in result.out


def test_strict_writes_nothing_if_a_layer_is_left(command, partly_fusable, tmp_path):
    result = command("fuse", partly_fusable, "-o", tmp_path / "f.onnx", "--strict", "--json")
    assert (result.status, result.json["written"], result.json["left"]) == (1, False, 1)
    assert all(layer["reason"] and layer["hint"] for layer in result.json["models"][0]["layers"] if not layer["fused"])
    assert not (tmp_path / "f.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "COMMAND"),
        ("fuse {model}", "--output"),
        ("fuse {model} -o {tmp}/f.onnx", "must be a folder"),
        ("fuse {tmp} -o {tmp}/out", "no .onnx file"),
        ("fuse {model} -o {model}/config.json/out --no-verify", "cannot write"),
        ("fuse {model} -o {tmp}/out --kv-cache int8", "--calibrate"),
        ("fuse {model} -o {tmp}/out --kv-cache int8 --calibrate {tmp}/none.txt", "cannot be read"),
        ("verify {model} {tmp}/none.onnx", "does not exist"),
        ("verify {model} {model} --tolerance nan", "at least 0"),
        ("generate {model} hello -n 0", "from 1"),
        ("generate {model} hello --tokenizer {tmp}", "tokenizer.json"),
        ("generate {model} hello --raw --system be", "chat template"),
    ],
)
def test_a_mistake_exits_2_without_a_traceback(command, exported, tmp_path, arguments, cause):
    result = command(*(word.format(model=exported, tmp=tmp_path) for word in arguments.split()))
    assert result.status == 2
    assert cause in result.err
    assert "Traceback" not in result.err


def test_an_error_is_json_too(command, tmp_path):
    assert "does not exist" in command("verify", tmp_path / "a", tmp_path / "b", "--json").json["error"]
    assert "--output" in command("fuse", tmp_path, "--json").json["error"]


def test_progress_goes_to_a_terminal_and_json_stays_clean(exported, tmp_path):
    screen, device = os.openpty()
    arguments = [sys.executable, "-m", "ort_attention", "fuse", exported, "-o", tmp_path, "--no-verify", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=device, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(device)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that its program has ended
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert json.load(run.stdout)["written"]
    os.close(screen)
    assert b"writing" in shown


def test_a_closed_pipe_is_not_taken_for_a_mismatch(exported, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "ort_attention", "fuse", exported, "-o", tmp_path, "--no-verify"]
    result = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_an_option_that_fits_none_of_a_folders_models_is_refused(command, tmp_path):
    save_model(build_rotary(), first := tmp_path / "in" / "a.onnx")
    shutil.copy(first, tmp_path / "in" / "b.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", other=1)
    for options, cause in ((["--inputs", inputs], "none of the models"), (["--paged"], "with its cache")):
        result = command("fuse", first.parent, "-o", tmp_path / "out", *options)
        assert (result.status, cause in result.err) == (2, True)


def test_info_says_why_a_backend_is_unusable(command, monkeypatch):
    facts = command("info", "--json").json
    assert facts["backends"]["cpu"] == {"built": True, "usable": True, "reason": None}
    assert all(backend["usable"] or backend["reason"] for backend in facts["backends"].values())
    monkeypatch.setenv("ORT_ATTENTION_ISA", "mmx")
    assert "ORT_ATTENTION_ISA" in command("info", "--json").json["backends"]["cpu"]["reason"]


def test_without_onnxruntime_fuse_still_writes(exported, tmp_path):
    script = (
        "import sys; sys.modules['onnxruntime'] = None; from ort_attention.cli import main; folder, out = sys.argv[1:];"
        "print(main(['fuse', folder, '-o', out]), main(['info']), main(['verify', folder, out]), file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", script, exported, tmp_path], capture_output=True, text=True)
    assert result.stderr.endswith("0 0 2\n"), result.stderr
    assert "Unverified: ONNX Runtime is not installed; run 'pip install onnxruntime'" in result.stdout
    assert "Fused 2 of 2" in result.stdout
