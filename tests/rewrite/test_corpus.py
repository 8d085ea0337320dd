"""Real exports of many families, by four exporters."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from tests.product.samples import CORPUS
from tests.rewrite.compare import STEPS, check_decoder, check_on, decoder_feeds, operators, rewritten

MANIFEST = json.loads((CORPUS / "manifest.json").read_text()) if CORPUS.is_dir() else {}
pytestmark = pytest.mark.skipif(not MANIFEST, reason=f"no corpus of exports at {CORPUS}")

ABSORBED_AS = {"softcap": "softcap", "sinks": "sinks", "qk_norm": "Q/K norm", "packed_qkv": "packed QKV"}
DECODERS = [name for name, entry in MANIFEST.items() if entry["cache"]]


@pytest.mark.parametrize("name", MANIFEST)
def test_every_layer_is_absorbed_whole(name):
    entry, model = MANIFEST[name], ir.load(CORPUS / f"{name}.onnx")
    features = entry["features"]
    if "vision" in features:
        fused, report = check_on(model, [dict(np.load(CORPUS / f"{name}.inputs.npz"))])
    else:
        tolerance = 1e-2 if entry["dtype"] == "float16" else 1e-4
        fused, report = check_decoder(model, [*STEPS, (12, 9)], tolerance, padded="no_left_padding" not in features)

    assert [layer.operator for layer in report.layers] == ["GroupQueryAttention"] * entry["layers"]
    for layer in report.layers:
        assert {"rotary", *(ABSORBED_AS[each] for each in features if each in ABSORBED_AS)} <= set(layer.absorbed)
        assert "bias" not in layer.absorbed
    assert bool(report.windows) == ("window" in features)
    assert report.in_place == entry["cache"]
    remaining = operators(fused)
    assert remaining.count("Cos") <= 1
    if "moe" not in features:
        assert not {"Softmax", "Greater", "Trilu", "LessOrEqual", "Neg", "ScatterND"} & set(remaining)
        assert remaining.count("Transpose") <= 1  # optimum's angles have one


@pytest.mark.parametrize("name", ["gptj-optimum", "llama-optimum"])
def test_one_row_of_positions_serves_a_whole_batch(name):
    model = ir.load(CORPUS / f"{name}.onnx")
    feeds = decoder_feeds(model, 3, 5)[0]
    feeds["attention_mask"][:] = 1
    check_on(model, [feeds | {"position_ids": feeds["position_ids"][:1]}], 1e-4)


@pytest.mark.parametrize("name", [name for name in DECODERS if name.startswith(("llama-", "gptj", "mistral"))])
def test_a_fused_model_takes_a_static_cache_and_is_not_fused_again(name):
    model = ir.load(CORPUS / f"{name}.onnx")
    tolerance = 1e-2 if MANIFEST[name]["dtype"] == "float16" else 1e-4
    fused, _ = rewritten(model)
    again, report = rewritten(fused)
    assert (report.changed, report.already_fused, report.in_place) == (False, 2, True)
    assert ir.to_proto(again) == ir.to_proto(fused)

    _, report = check_decoder(fused, tolerance=tolerance, padded="genai" not in name, static_cache=True)
    assert report.static_cache, report.static_cache_reason
