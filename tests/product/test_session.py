"""The Python API, and installations that cannot work."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import ort_attention
from ort_attention import _native
from ort_attention.runtime import installation, sessions
from tests.product.samples import decoder, logits_of, prompt_feeds, write_external, write_wide

CUDA = "CUDAExecutionProvider"
SOURCES = {
    "path": lambda path: path,
    "text": str,
    "folder": lambda path: path.parent,
    "bytes": lambda path: onnx.load(path).SerializeToString(),
    "proto": onnx.load,
    "ir": ir.load,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_session_fuses_what_it_is_given(tmp_path, source):
    path = write_wide(tmp_path / "plain.onnx")
    session = ort_attention.InferenceSession(SOURCES[source](write_external(tmp_path / "in" / "m.onnx")), verify=False)
    assert isinstance(session, onnxruntime.InferenceSession)
    assert len(session.report.fused) == 1
    session.set_providers(["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(["logits"], prompt_feeds(session))[0], logits_of(path), atol=1e-4)


def test_a_runtime_that_cannot_be_told_where_weights_lie_gets_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_DATA_FOLDER_SINCE", (99, 0))
    session = ort_attention.InferenceSession(path := write_wide(tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(["logits"], prompt_feeds(session))[0], logits_of(path), atol=1e-4)


@pytest.mark.parametrize("rank", [1, 2])
def test_options_still_replace_weights(tmp_path, rank):
    path, rng = write_wide(tmp_path / "model.onnx"), np.random.default_rng(0)
    weights = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(rng.permuted(array) * np.float32(0.5))
        for name, value in ir.load(path).graph.initializers.items()
        if (array := value.const_value.numpy()).ndim == rank and array.dtype == np.float32 and "layers" in name
    }
    assert weights

    def logits(session_class):
        options = onnxruntime.SessionOptions()
        for name, value in weights.items():
            options.add_initializer(name, value)
        session = session_class(path, options)
        return session.run(["logits"], prompt_feeds(session))[0]

    expected = logits(onnxruntime.InferenceSession)
    assert np.abs(expected - logits_of(path)).max() > 0.01
    np.testing.assert_allclose(logits(ort_attention.InferenceSession), expected, atol=1e-4)


def test_one_options_object_serves_several_sessions(tmp_path):
    options = ort_attention.register(ort_attention.register(onnxruntime.SessionOptions()))
    first = write_wide(tmp_path / "a" / "model.onnx")
    ort_attention.fuse(write_external(tmp_path / "b" / "model.onnx"), verify=False).save(
        second := tmp_path / "c" / "f.onnx"
    )
    for path, was_fused in ((first, False), (second, True), (tmp_path / "b" / "model.onnx", False)):
        session = ort_attention.InferenceSession(path, options, verify=False)
        assert (session.report is None) == was_fused
        np.testing.assert_allclose(session.run(["logits"], prompt_feeds(session))[0], logits_of(first), atol=1e-4)


def test_a_model_that_onnxruntime_optimised_and_saved_is_not_from_a_later_release(command, exported, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(saved := tmp_path / "optimised.onnx")
    ort_attention.InferenceSession(exported, options, verify=False)
    assert command("verify", exported, saved).status == 0
    assert command("unfuse", saved, "-o", tmp_path / "standard.onnx").status == 0


def test_fuse_leaves_its_argument_alone():
    model = decoder()
    before = ir.to_proto(model)
    assert isinstance(ort_attention.fuse(model).model, ir.Model)
    assert ir.to_proto(model) == before


def test_the_plain_session_example(exported, tmp_path, monkeypatch, capsys):
    ort_attention.fuse(exported, verify=False).save(tmp_path / "f.onnx")
    monkeypatch.setattr(sys, "argv", ["session.py", str(tmp_path / "f.onnx")])
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "session.py"))
    expected = onnxruntime.InferenceSession(exported / "model.onnx").run(["logits"], result["feeds"])[0]
    assert capsys.readouterr().out == f"next token: {expected[0, -1].argmax()}\n"


def test_the_library_path(monkeypatch, tmp_path):
    assert Path(ort_attention.get_library_path("cpu")).is_file()
    with pytest.raises(ort_attention.InputError, match="one of cpu, cuda, hip"):
        ort_attention.get_library_path("tpu")
    monkeypatch.setenv("ORT_ATTENTION_LIBRARY", str(tmp_path / "none.so"))
    with pytest.raises(ort_attention.InputError, match="ORT_ATTENTION_LIBRARY"):
        ort_attention.get_library_path()


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="the CUDA provider is present")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_asking_for_cuda_never_runs_on_the_cpu(command, exported, monkeypatch):
    monkeypatch.delenv("ORT_ATTENTION_LIBRARY", raising=False)
    with pytest.raises(ort_attention.InputError, match="onnxruntime-gpu"):
        ort_attention.InferenceSession(exported, providers=[(CUDA, {}), "CPUExecutionProvider"])
    assert command("generate", exported, "hello", "--device", "cuda").status == 2

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(ort_attention.graph.domain.native(), "backends", ["cpu"])
    with pytest.raises(ort_attention.InputError, match="no CUDA kernels"):
        ort_attention.InferenceSession(exported, providers=[CUDA])
    with pytest.warns(RuntimeWarning, match="will run on the CPU"):
        ort_attention.register(onnxruntime.SessionOptions())

    monkeypatch.setattr(ort_attention.graph.domain.native(), "backends", ["cpu", "cuda"])
    with pytest.raises(ort_attention.InputError, match="did not start"):
        ort_attention.InferenceSession(exported, providers=[CUDA, "CPUExecutionProvider"], verify=False)


@pytest.mark.parametrize("version", ["0.0.1", _native.version])
def test_the_cuda_wheel_serves_its_own_version_where_the_build_has_no_cuda(monkeypatch, tmp_path, version):
    (folder := tmp_path / f"cuda-{version}").mkdir()
    (library := folder / _native.path.name).symlink_to(_native.path)
    monkeypatch.setattr(ort_attention, "__path__", [*ort_attention.__path__, str(tmp_path)])
    is_wanted = version == _native.version and "cuda" not in _native.backends
    assert _native._choose()[0] == (library if is_wanted else _native.path)


def test_an_old_runtime_says_what_to_do(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.19.2")
    with pytest.raises(ort_attention.InputError, match=r"1\.19\.2 is too old.*pip install --upgrade onnxruntime"):
        installation.onnxruntime.__wrapped__()


def test_two_runtimes_over_each_other_say_what_to_do(monkeypatch, tmp_path):
    for name, module in (("onnxruntime",) * 2, ("onnxruntime-gpu", "onnxruntime"), ("onnxruntime-genai", "genai")):
        (folder := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "RECORD").write_text(f"{module}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(RuntimeWarning, match="'pip uninstall onnxruntime onnxruntime-gpu'"):
        installation.onnxruntime.__wrapped__()


def test_register_sets_the_options_of_a_session_once():
    options = ort_attention.register(onnxruntime.SessionOptions(), tf32=False, fast_math=True, isa="scalar")
    entries = [options.get_session_config_entry(f"ort_attention.{name}") for name in ("tf32", "fast_math", "isa")]
    assert entries == ["0", "1", "scalar"]
    ort_attention.register(ort_attention.register(options), tf32=False)
    with pytest.raises(ort_attention.InputError, match="another tf32"):
        ort_attention.register(options, tf32=True)
    with pytest.raises(ort_attention.InputError, match="not 'mmx'"):
        ort_attention.register(onnxruntime.SessionOptions(), isa="mmx")
