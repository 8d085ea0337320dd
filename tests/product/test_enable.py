"""`enable`, its cache on disk, and models from the Hub."""

import logging
import os
import subprocess
import sys
import types
import weakref

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from onnxruntime import InferenceSession

import ort_attention
from models.encoder import EncoderConfig, build_encoder
from ort_attention import api
from ort_attention.files import save_model
from ort_attention.runtime.store import Record, Store, key_of
from tests.product.samples import decoder, logits_of, prompt_feeds, snapshot, text_model, write_external, write_wide

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ORT_ATTENTION_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "ort_attention")
    yield
    ort_attention.disable()


def is_fused(session):
    return "ort_attention.version" in session.get_modelmeta().custom_metadata_map


@pytest.mark.portable
def test_sessions_are_fused_once_for_each_content(tmp_path, monkeypatch, command):
    expected = logits_of(path := write_wide(tmp_path / "a" / "model.onnx", **EXTERNAL))
    with ort_attention.enable():
        session = InferenceSession(path)
        assert is_fused(session)
        assert session._model_path == str(path)
        session.set_providers(["CPUExecutionProvider"])
        assert is_fused(session)
        np.testing.assert_allclose(session.run(["logits"], prompt_feeds(session))[0], expected, atol=1e-4)

        monkeypatch.setattr(api, "run_job", None)
        assert is_fused(
            InferenceSession(write_wide(tmp_path / "b" / "model.onnx", **EXTERNAL), onnxruntime.SessionOptions())
        )
        with (tmp_path / "b" / "weights.bin").open("r+b") as weights:
            weights.write(b"\0" * 4)
        assert not is_fused(InferenceSession(tmp_path / "b" / "model.onnx"))
    assert not is_fused(InferenceSession(path))

    script = "import sys, onnxruntime as o, ort_attention; ort_attention.enable(); s = o.InferenceSession(sys.argv[1]);"
    script += "assert s.get_modelmeta().custom_metadata_map and 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)

    assert [entry["source"] for entry in command("cache", "--json").json["entries"]] == [str(path)]
    assert command("cache", "clear", "--json").json["entries"] == []
    np.testing.assert_allclose(session.run(["logits"], prompt_feeds(session))[0], expected, atol=1e-4)


def test_bytes_and_fused_files_and_a_damaged_cache(tmp_path):
    ort_attention.fuse(decoder(layers=1), verify=False).save(tmp_path / "fused.onnx")
    content = ir.to_proto(decoder(layers=1)).SerializeToString()
    ort_attention.enable()
    assert is_fused(InferenceSession(content))
    Store().entries()[0].model.write_text("damaged")
    assert [is_fused(InferenceSession(content)) for _ in range(2)] == [False, True]
    assert is_fused(InferenceSession(tmp_path / "fused.onnx"))


WEIGHT = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
STOCK = {
    "no attention": lambda options, path, patch: save_model(text_model("g (float x) => (float y) {y=Abs(x)}"), path),
    "saves its optimised": lambda options, path, patch: setattr(options, "optimized_model_filepath", f"{path}.opt"),
    "replace weights": lambda options, path, patch: options.add_initializer("unused", WEIGHT),
    "division by zero": lambda options, path, patch: patch.setattr(api, "rewrite_model", lambda *_, **__: 1 / 0),
    "unverified": lambda options, path, patch: patch.setattr("ort_attention.verification.budget._SECONDS", -1),
    "Not a directory": lambda options, path, patch: patch.setenv("ORT_ATTENTION_CACHE", str(path / "cache")),
    "larger than the cache": lambda options, path, patch: patch.setenv("ORT_ATTENTION_CACHE_GIB", "0"),
    "asks for CPUExec": lambda options, path, patch: patch.setattr("ort_attention.patching._PROVIDERS", set()),
}


@pytest.mark.parametrize("reason", STOCK)
def test_otherwise_the_stock_session_and_one_line(tmp_path, monkeypatch, caplog, reason):
    ort_attention.enable()
    STOCK[reason](options := onnxruntime.SessionOptions(), path := write_wide(tmp_path / "model.onnx"), monkeypatch)
    assert not is_fused(InferenceSession(path, options, ["CPUExecutionProvider"]))
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("ort_attention")]
    assert reason in line


@pytest.mark.parametrize("replaced", [False, True])
def test_a_call_that_only_the_fused_model_refuses_goes_to_the_original(tmp_path, caplog, replaced):
    save_model(build_encoder(EncoderConfig(layers=1)), path := tmp_path / "model.onnx")
    usual = {"input_ids": np.array([[1, 2, 3]]), "attention_mask": np.array([[1, 1, 0]])}
    unusual = usual | {"attention_mask": np.array([[1, 2, 0]])}
    expected = InferenceSession(path).run(None, unusual)
    with ort_attention.enable():
        session = InferenceSession(path)
    if replaced:
        save_model(build_encoder(EncoderConfig(layers=1, seed=1)), path)
        with pytest.raises(Exception, match="0 and 1"):
            session.run(None, unusual)
        assert "was changed" in caplog.text
        return
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, usual | {"input_ids": np.array([[10**6, 2, 3]])})
    assert "unfused" not in caplog.text
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, unusual), expected)
    assert caplog.text.count("unfused from now on") == 1
    freed = weakref.ref(session)
    caplog.clear()
    del session
    assert freed() is None


def test_onnxruntimes_own_errors_stay_as_they_are(tmp_path):
    with ort_attention.enable(), pytest.raises(Exception, match="NO_SUCHFILE"):
        InferenceSession(tmp_path / "none.onnx")


@pytest.mark.portable
def test_the_least_recently_used_models_make_room():
    def build(path):
        path.write_bytes(bytes(1000))
        return Record("source", "summary", has_file=True)

    store = Store()
    store.limit = 2500
    for second, name in enumerate("ab"):
        os.utime(store.make(key_of(name), build).folder / "entry.json", (second, second))
    store.find(key_of("a"))
    store.make(key_of("c"), build)
    assert [bool(store.find(key_of(name))) for name in "abc"] == [True, False, True]


@pytest.mark.portable
def test_of_several_processes_one_builds(tmp_path):
    script = """if True:
        import time; from ort_attention.runtime.store import *
        Store().make(key_of("a"), lambda path: print("built") or time.sleep(0.5) or Record("source", "summary"))"""
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted((run.communicate()[0].strip(), run.returncode) for run in runs) == [(b"", 0), (b"", 0), (b"built", 0)]


def test_a_name_on_the_hub(command, tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "snapshot"
    for name in ("onnx/model.onnx", "onnx/small.onnx"):
        write_external(remote / name, location=f"{name[5:]}.weights")
    (remote / "config.json").write_text("{}")

    def snapshot_download(name, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            (local / file.relative_to(remote)).parent.mkdir(parents=True, exist_ok=True)
            (local / file.relative_to(remote)).write_bytes(file.read_bytes())
        return local

    hub = types.SimpleNamespace(snapshot_download=snapshot_download, list_repo_files=lambda *_, **__: snapshot(remote))
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    monkeypatch.chdir(tmp_path)
    for out, flags in (("model", []), ("small", ["--file", "onnx/small.onnx"])):
        assert command("fuse", "owner/name", "-o", out, "--no-verify", *flags).status == 0
        assert set(snapshot(tmp_path / out)) == {"config.json", f"onnx/{out}.onnx", f"onnx/{out}.onnx.data"}
    assert "from: onnx/" in command("fuse", "owner/name", "-o", "out", "--file", "large.onnx").err
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in command("generate", "owner/name", "hello").err
