"""Files as people have them."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_attention
from ort_attention.files import as_model, load_model, save, save_model, wire
from tests.product.samples import decoder, logits_of, prompt_feeds, snapshot, write_external, write_wide


def assert_fused_and_equal(path, expected):
    assert any(node.domain == "ai.ort_attention" for node in onnx.load(path).graph.node)
    np.testing.assert_allclose(logits_of(path), expected, atol=1e-4)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return logits_of(write_wide(tmp_path_factory.mktemp("wide") / "model.onnx"))


def test_reading_and_writing_keep_what_onnx_reads(tmp_path):
    save_model(load_model(write_wide(tmp_path / "a.onnx")), tmp_path / "b.onnx")
    first, second = (onnx.load(tmp_path / name) for name in ("a.onnx", "b.onnx"))
    assert first.graph.node == second.graph.node
    assert {t.name: t.raw_data for t in first.graph.initializer} == {
        t.name: t.raw_data for t in second.graph.initializer
    }


def test_weights_inside_the_file_are_streamed(tmp_path):
    save_model(decoder(layers=1, hidden=1024, intermediate=8192), tmp_path / "a.onnx")
    tracemalloc.start()
    save_model(load_model(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "b.onnx").stat().st_size / 4


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch, expected):
    monkeypatch.setattr(save, "ONE_FILE_BYTES", 1000)
    save_model(load_model(write_wide(tmp_path / "a.onnx")), tmp_path / "out" / "b.onnx")
    assert set(snapshot(tmp_path / "out")) == {"b.onnx", "b.onnx.data"}
    np.testing.assert_array_equal(logits_of(tmp_path / "out" / "b.onnx"), expected)


@pytest.mark.parametrize("write", [write_wide, write_external])
@pytest.mark.portable
def test_odd_paths_and_a_new_folder(command, tmp_path, write, expected):
    source, target = write(tmp_path / "mes modèles" / "été 1.onnx"), tmp_path / "new" / "größer [x]" / "f.onnx"
    assert command("fuse", source, "-o", target).status == 0
    shutil.rmtree(source.parent)
    assert_fused_and_equal(target, expected)


@pytest.mark.parametrize("write", [write_wide, write_external])
@pytest.mark.portable
def test_output_over_the_input_and_then_again(command, tmp_path, write, expected):
    path = write(tmp_path / "model.onnx")
    names = set(snapshot(tmp_path))
    assert command("fuse", path, "-o", path).status == 0
    assert_fused_and_equal(path, expected)
    once = snapshot(tmp_path)
    assert set(once) == names | ({"model.onnx.data"} if write is write_external else set())  # for the merged weights
    assert "Already fused" in command("fuse", path, "-o", path).out
    assert snapshot(tmp_path) == once


@pytest.mark.portable
def test_a_result_stays_usable_after_it_replaced_its_source(tmp_path, expected):
    fused = ort_attention.fuse(path := write_wide(tmp_path / "model.onnx"), verify=False)
    fused.save(path)
    fused.save(tmp_path / "again.onnx")
    assert_fused_and_equal(tmp_path / "again.onnx", expected)


@pytest.mark.portable
def test_an_earlier_output_loses_its_data_unless_a_copy_needs_it(tmp_path, expected):
    fused, out = ort_attention.fuse(write_external(tmp_path / "model.onnx"), verify=False), tmp_path / "out"
    for _ in range(2):
        fused.save(out / "f.onnx")
    assert set(snapshot(out)) == {"f.onnx", "f.onnx.1.data"}
    shutil.copy(out / "f.onnx", out / "f.onnx.bak")
    fused.save(out / "f.onnx")
    assert_fused_and_equal(shutil.move(out / "f.onnx.bak", out / "old.onnx"), expected)


@pytest.mark.portable
def test_files_that_were_read_or_are_running_can_be_written_over(tmp_path, expected):
    (tmp_path / "data").mkdir()
    model = load_model(path := write_wide(tmp_path / "model.onnx"))
    assert all(np.asarray(value.const_value).size for value in model.graph.initializers.values())
    save_model(model, path)
    save_model(load_model(write_external(other := tmp_path / "other.onnx", "data/weights.bin")), other)
    assert b"data/weights.bin" in other.read_bytes()
    for _ in range(2):
        ort_attention.fuse(other, verify=False).save(tmp_path / "f.onnx")
        running = ort_attention.InferenceSession(tmp_path / "f.onnx")
    np.testing.assert_allclose(running.run(["logits"], prompt_feeds(running))[0], expected, atol=1e-4)


def test_data_of_another_name_outlives_the_model_that_was_replaced(tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(path := write_external(tmp_path / "model.onnx", "data/weights.bin"), tmp_path / "backup.onnx")
    for source in (path, write_wide(tmp_path / "other.onnx")):
        ort_attention.fuse(source, verify=False).save(path)
    assert onnx.load(tmp_path / "backup.onnx").graph.initializer[0].raw_data


def test_writing_a_standard_model_again_piles_up_no_data(tmp_path):
    model = load_model(write_external(tmp_path / "model.onnx"))
    for _ in range(4):
        save_model(model, tmp_path / "out" / "m.onnx")
    assert set(snapshot(tmp_path / "out")) == {"m.onnx", "m.onnx.data", "m.onnx.1.data"}


def test_names_that_are_not_utf_8(command, tmp_path):
    source, target = tmp_path / os.fsdecode(b"caf\xe9"), tmp_path / os.fsdecode(b"th\xe9.onnx")
    write_external(tmp_path / "in" / "model.onnx").parent.rename(source)
    checks = command("fuse", source / "model.onnx", "-o", target, "--json").json["models"][0]["verification"]["checks"]
    assert {(check["scope"], check["passed"]) for check in checks} == {("layers", True), ("model", True)}
    assert load_model(target).metadata_props["ort_attention.version"]


def test_a_linked_folder_is_followed_but_not_in_circles(command, exported, tmp_path):
    (source := tmp_path / "in").mkdir()
    for name, place in (("onnx", exported), ("self", source), ("up", tmp_path), ("loop", source / "loop")):
        (source / name).symlink_to(place)
    assert command("fuse", source, "-o", tmp_path / "out", "--no-verify").status == 0
    assert set(snapshot(tmp_path / "out")) == {f"onnx/{name}" for name in snapshot(exported)}
    assert "is not a folder" in command("fuse", exported, "-o", source / "loop").err


def test_a_read_only_folder_is_refused_before_any_work(command, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)  # permissions do not bind root
    result = command("fuse", tmp_path / "unread.onnx", "-o", tmp_path / "new" / "f.onnx")
    assert (result.status, f"'{tmp_path}' is read-only" in result.err) == (2, True)


def test_the_input_data_file_is_refused_as_output(command, tmp_path):
    source = write_external(tmp_path / "model.onnx")
    before = snapshot(tmp_path)
    assert command("fuse", source, "-o", tmp_path / "weights.bin", "--no-verify").status == 2
    assert snapshot(tmp_path) == before


def test_links_as_in_the_hugging_face_cache(command, tmp_path, expected):
    write_external(tmp_path / "blobs" / "model.onnx")
    (folder := tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "1a"), ("weights.bin", "2b")):
        (folder / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    assert command("fuse", folder, "-o", tmp_path / "out").status == 0
    assert_fused_and_equal(tmp_path / "out" / "model.onnx", expected)


def test_unnamed_unsorted_nodes_no_value_info_and_weights_as_inputs(command, tmp_path, expected):
    model = onnx.load(write_wide(path := tmp_path / "model.onnx"))
    model.graph.ClearField("value_info")
    for node in model.graph.node:
        node.ClearField("name")
    model.graph.node.reverse()
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    onnx.save(model, path)
    result = command("fuse", path, "-o", tmp_path / "f.onnx", "--json").json
    assert (result["fused"], result["models"][0]["verification"]["status"]) == (1, "equal")
    assert_fused_and_equal(tmp_path / "f.onnx", expected)


def test_a_folder_takes_its_configuration_along(command, tmp_path, expected):
    write_external(tmp_path / "onnx" / "model.onnx")
    config = {"model": {"decoder": {"filename": "model.onnx"}, "vocab_size": 96}}
    (tmp_path / "onnx" / "genai_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for name in ("tokenizer.json", "model.safetensors", ".hidden"):
        (tmp_path / name).write_text(name)
    for _ in range(2):  # the second time, the output lies inside the input
        assert command("fuse", tmp_path, "-o", tmp_path / "out", "--no-verify").status == 0
    files = snapshot(tmp_path / "out")
    assert files.pop("onnx/libort_attention.so") == Path(ort_attention.get_library_path()).read_bytes()
    assert set(files) == {"tokenizer.json", "onnx/genai_config.json", "onnx/model.onnx", "onnx/model.onnx.1.data"}
    options = json.loads(files["onnx/genai_config.json"])["model"]["decoder"]["session_options"]
    assert options == {"custom_ops_library": "libort_attention.so"}
    assert_fused_and_equal(tmp_path / "out" / "onnx" / "model.onnx", expected)


def _relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def _link_outside(path, data):
    data.symlink_to(data.rename(path.parent.parent / "elsewhere"))


def _later_opset(path, data):
    model = onnx.load(path, load_external_data=False)
    model.opset_import.add(domain="ai.ort_attention", version=2)
    model.metadata_props.add(key="ort_attention.version", value="7.0")
    path.write_bytes(model.SerializeToString())


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
DAMAGE = {
    "absent": (lambda path, data: path.unlink(), "does not exist"),
    "empty": (lambda path, data: path.write_bytes(b""), "is empty"),
    "cut": (lambda path, data: os.truncate(path, path.stat().st_size // 2), "cut off"),
    "cut_at_the_end": (lambda path, data: os.truncate(path, path.stat().st_size - 6), "cut off"),
    "html": (lambda path, data: path.write_text("<!doctype html><html>Not found</html>"), "not an ONNX model"),
    "bad_name": (lambda path, data: path.write_bytes(path.read_bytes().replace(b"Softmax", b"Softm\xffx")), "UTF-8"),
    "lost_value": (
        lambda path, data: path.write_bytes(path.read_bytes().replace(b"lowest", b"\x1b[2Jst", 1)),
        "computes",
    ),
    "lfs": (lambda path, data: path.write_text(LFS), "Git LFS pointer"),
    "data_lfs": (lambda path, data: data.write_text(LFS), "Git LFS pointer"),
    "data_missing": (lambda path, data: data.unlink(), "is missing"),
    "data_cut": (lambda path, data: os.truncate(data, 1000), "cut off"),
    "data_above": (lambda path, data: _relocate(path, "../weights.bin"), "outside the model's folder"),
    "data_absolute": (lambda path, data: _relocate(path, str(data)), "outside the model's folder"),
    "data_linked_outside": (_link_outside, "outside the model's folder"),
    "later_opset": (_later_opset, "upgrade to ort-attention 7.0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_gets_one_sentence(command, tmp_path, damage):
    spoil, cause = DAMAGE[damage]
    spoil(path := write_external(tmp_path / "in" / "model.onnx"), tmp_path / "in" / "weights.bin")
    result = command("fuse", path, "-o", tmp_path / "out" / "f.onnx")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
    assert not (tmp_path / "out").exists()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content = write_wide(path := tmp_path / "model.onnx").read_bytes()
    for length in [*np.random.default_rng(0).integers(len(content), size=20), *range(len(content) - 8, len(content))]:
        path.write_bytes(content[:length])
        with pytest.raises(ort_attention.InputError):
            load_model(path)


@pytest.mark.parametrize("write", [write_wide, write_external])
def test_a_full_disk_leaves_everything_as_it_was(command, tmp_path, monkeypatch, write):
    def fill_up(tensor, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = write(tmp_path / "model.onnx")
    command("fuse", source, "-o", tmp_path / "f.onnx", "--no-verify")
    before = snapshot(tmp_path)
    for module in (save, wire):
        monkeypatch.setattr(module, "write_tensor", fill_up)
    result = command("fuse", source, "-o", tmp_path / "f.onnx", "--no-verify")
    assert result.status == 2
    assert "No space left" in result.err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("busy", ["a.onnx", "b.onnx"])
def test_a_failed_rename_leaves_only_whole_models(command, tmp_path, monkeypatch, expected, busy):
    def replace(partial, path):
        if path.name == busy:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        partial.rename(path)

    shutil.copy(write_external(tmp_path / "in" / "a.onnx"), tmp_path / "in" / "b.onnx")
    monkeypatch.setattr(Path, "replace", replace)
    assert "cannot write" in command("fuse", tmp_path / "in", "-o", tmp_path / "out", "--no-verify").err
    assert set(snapshot(tmp_path / "out")) == ({"a.onnx", "a.onnx.data"} if busy == "b.onnx" else set())
    if busy == "b.onnx":
        assert_fused_and_equal(tmp_path / "out" / "a.onnx", expected)


def test_a_kill_before_the_rename_leaves_the_earlier_output_whole(tmp_path):
    save_model(load_model(source := write_external(tmp_path / "model.onnx")), tmp_path / "f.onnx")
    before = snapshot(tmp_path)
    script = (
        "import os, pathlib, signal, sys; from ort_attention.files import load_model, save_model;"
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL);"
        "save_model(load_model(sys.argv[1]), sys.argv[2])"
    )
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path / "f.onnx"]).returncode == -signal.SIGKILL
    assert before.items() <= snapshot(tmp_path).items()


@pytest.mark.parametrize("renames", [0, 1])
def test_the_next_run_removes_what_a_kill_left(tmp_path, renames):
    source, out = write_external(tmp_path / "model.onnx"), tmp_path / "out"
    script = (
        "import os, pathlib, signal, sys; from ort_attention.files import load_model, save_model;"
        f"steps = iter([os.replace] * {renames} + [lambda *_: os.kill(os.getpid(), signal.SIGKILL)]);"
        "pathlib.Path.replace = lambda *paths: next(steps)(*paths);"
        "save_model(load_model(sys.argv[1]), sys.argv[2])"
    )
    assert subprocess.run([sys.executable, "-c", script, source, out / "f.onnx"]).returncode == -signal.SIGKILL
    assert len(snapshot(out)) == 2
    save_model(load_model(source), out / "f.onnx")
    assert set(snapshot(out)) == {"f.onnx", "f.onnx.data"}


@pytest.mark.portable
def test_two_writers_in_one_folder_leave_each_other_alone(tmp_path, expected):
    model = load_model(write_external(tmp_path / "model.onnx"))
    with save.Transaction() as slower:
        slower.add_model(model, tmp_path / "f.onnx")
        save_model(model, tmp_path / "f.onnx")
    np.testing.assert_array_equal(logits_of(tmp_path / "f.onnx"), expected)


@pytest.mark.parametrize("write", [write_wide, write_external])
def test_weights_are_not_read_from_a_file_that_has_changed(tmp_path, write):
    model = load_model(source := write(tmp_path / "model.onnx"))
    for file in list(tmp_path.iterdir()):
        Path(shutil.copy(file, tmp_path / "copy")).replace(file)
    with pytest.raises(ort_attention.InputError, match="was changed or removed"):
        save_model(model, source.with_name("f.onnx"))


@pytest.mark.parametrize(
    ("model_in", "data_in"), [("{repo}/blobs/ab", "{repo}/blobs/cd"), ("{repo}/blobs", "blobs/cd")]
)
def test_the_hubs_cache_with_shared_blobs(tmp_path, model_in, data_in):
    path = write_external(tmp_path / "models--a--b" / "snapshots" / "0" / "onnx" / "model.onnx")
    for file, store in ((path, model_in), (path.with_name("weights.bin"), data_in)):
        (folder := tmp_path / store.format(repo="models--a--b")).mkdir(parents=True, exist_ok=True)
        file.symlink_to(file.rename(folder / f"hash-{file.stem}"))
    assert ort_attention.fuse(path).verification.status == "equal"


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [1, 6]])
def test_sparse_initializers(indices):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]> g () => (float[2, 3] y) { y = Abs(s) }')
    parts = onnx.numpy_helper.from_array(np.float32([7, 8]), "s"), onnx.numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    if indices == [1, 6]:
        with pytest.raises(ort_attention.InputError, match="sparse initializer 's' of the model is damaged"):
            as_model(model)
    else:
        assert as_model(model).graph.initializers["s"].const_value.numpy().tolist() == [[0, 7, 0], [0, 0, 8]]
    assert len(model.graph.sparse_initializer) == 1
