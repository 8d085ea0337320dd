"""Folders of onnxruntime-genai. The tests that generate need that package, which shares weights only on a GPU."""

import json
import shutil

import onnx
import pytest

from models.decoder import DecoderConfig, build_contrib_decoder
from ort_attention.files import load_model, save_model
from tests.product.samples import write_external

LIBRARY = {"custom_ops_library": "libort_attention.so"}
CUDA = {"provider_options": [{"cuda": {}}]}


def write_config(folder, model):
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": {"max_length": 24}}))


def config_of(folder):
    return json.loads((folder / "genai_config.json").read_text())["model"]


def shared_entries(folder, name):
    tensors = onnx.load(folder / name, load_external_data=False).graph.initializer
    places = [(tensor, {entry.key: entry.value for entry in tensor.external_data}) for tensor in tensors]
    return [
        {"name": t.name, "data_file": p["location"], "offset": p["offset"], "length": p["length"]}
        | {"data_type": t.data_type, "shape": list(t.dims)}
        for t, p in places
        if p and len(t.dims) == 2
    ]


def content(folder, entry):
    return (folder / entry["data_file"]).read_bytes()[int(entry["offset"]) :][: int(entry["length"])]


def test_a_part_without_options_keeps_inheriting_the_decoders(command, tmp_path):
    for name in ("text/decoder.onnx", "embedding.onnx", "stage.onnx"):
        write_external(tmp_path / "in" / name, location=f"{name[-9:]}_data")
    stages = [{"first": {"filename": "stage.onnx", "session_options": {}}}]
    decoder = {"filename": "./text/decoder.onnx", "session_options": CUDA, "pipeline": stages}
    write_config(tmp_path / "in", {"decoder": decoder, "embedding": {"filename": "embedding.onnx"}})
    assert command("fuse", tmp_path / "in", "-o", tmp_path / "out", "--no-verify").status == 0
    fused = config_of(tmp_path / "out")
    assert fused["decoder"]["session_options"] == CUDA | LIBRARY
    assert fused["decoder"]["pipeline"][0]["first"]["session_options"] == LIBRARY
    assert fused["embedding"] == {"filename": "embedding.onnx"}

    # The embedding is still fused, and goes by the decoder's options.
    command("unfuse", path := tmp_path / "out" / "text" / "decoder.onnx", "-o", path, "--no-verify")
    assert config_of(tmp_path / "out") == fused
    command("unfuse", tmp_path / "out", "-o", tmp_path / "back", "--no-verify")
    assert config_of(tmp_path / "back") == config_of(tmp_path / "in")


def test_shared_weights_are_found_where_they_went_and_stay_shared(command, tmp_path):
    shutil.copy(write_external((source := tmp_path / "in") / "model.onnx"), source / "draft.onnx")
    before = {entry["name"]: entry for entry in shared_entries(source, "model.onnx")}
    parts = {"decoder": "model.onnx", "mtp": "draft.onnx"}
    write_config(source, {k: {"filename": v, "shared_initializers": [*before.values()]} for k, v in parts.items()})
    assert command("fuse", source, "-o", tmp_path / "out", "--no-verify").status == 0
    first, second = (config_of(tmp_path / "out")[part]["shared_initializers"] for part in parts)
    assert first == second
    assert {entry["name"] for entry in first} == {k for k, v in before.items() if int(v["length"]) >= 1 << 16}
    assert all(content(tmp_path / "out", entry) == content(source, before[entry["name"]]) for entry in first)


def test_a_shared_weight_that_is_not_the_models_own_is_refused(command, tmp_path):
    write_external((source := tmp_path / "in") / "model.onnx")
    entry = shared_entries(source, "model.onnx")[0]
    write_config(source, {"decoder": {"filename": "model.onnx", "shared_initializers": [entry | {"offset": "4"}]}})
    result = command("fuse", source, "-o", tmp_path / "out", "--no-verify")
    assert (result.status, "replaces the weight" in result.err, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize("layout", ["subfolder", "pipeline", "single file"])
def test_genai_generates_the_same_tokens(command, tmp_path, layout):
    genai = pytest.importorskip("onnxruntime_genai")
    sizes = DecoderConfig(hidden=128, head_size=32, intermediate=256)
    name, source = "text/model.onnx" if layout == "subfolder" else "model.onnx", tmp_path / "in"
    save_model(build_contrib_decoder(sizes), tmp_path / "whole.onnx")
    (source / name).parent.mkdir(parents=True)
    onnx.save(onnx.load(tmp_path / "whole.onnx"), source / name, save_as_external_data=True, location="weights.bin")
    decoder = {"head_size": 32, "hidden_size": 128, "num_hidden_layers": sizes.layers, "session_options": {}}
    decoder |= {"num_attention_heads": sizes.heads, "num_key_value_heads": sizes.kv_heads}
    if layout == "pipeline":
        graph = load_model(source / name).graph
        ends = {"inputs": [each.name for each in graph.inputs], "outputs": [each.name for each in graph.outputs]}
        decoder["pipeline"] = [{"all": {"filename": name, **ends}}]
    else:
        decoder["filename"] = name
    model = {"type": "decoder-pipeline" if layout == "pipeline" else "llama", "vocab_size": 96, "context_length": 64}
    write_config(source, model | {"bos_token_id": 0, "eos_token_id": 95, "pad_token_id": 95, "decoder": decoder})

    def tokens(folder):
        loaded = genai.Model(str(folder))
        generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
        generator.append_tokens([3, 14, 15, 9, 2, 6])
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0).tolist()

    expected, out = tokens(source), source if layout == "single file" else tmp_path / "out"
    paths = (source / name, source / name) if layout == "single file" else (source, out)
    assert command("fuse", paths[0], "-o", paths[1], "--no-verify", "--json").json["fused"] == sizes.layers
    assert len(expected) > 10
    assert tokens(out) == expected
