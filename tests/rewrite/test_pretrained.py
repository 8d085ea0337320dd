"""Models that must be downloaded or exported first. ORT_ATTENTION_EXPORTS names the folder that keeps them."""

import os
from pathlib import Path

import pytest

import ort_attention
from tests.rewrite.pretrained import MODELS, checked_sessions

pytestmark = pytest.mark.pretrained

EXPORTS = os.environ.get("ORT_ATTENTION_EXPORTS")
ARCHITECTURES = sorted(Path(EXPORTS, "architectures").glob("*/*.onnx")) if EXPORTS else []


@pytest.mark.parametrize("file", MODELS)
def test_a_pretrained_model_fuses_and_agrees(file, tmp_path):
    checked_sessions(Path(EXPORTS or tmp_path), file)


@pytest.mark.parametrize("path", ARCHITECTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_architecture_fuses_and_agrees(path):
    """Those that the export scripts wrote to $ORT_ATTENTION_EXPORTS/architectures."""
    fused = ort_attention.fuse(path)
    if path.parent.name.startswith("longformer"):  # it must not pass unnoticed
        assert fused.report.left
        return
    assert fused.report.fused
    assert not fused.report.left
    assert fused.verification.checks
    if path.name == "decoder_model_merged.onnx":
        static = ort_attention.fuse(fused.model, static_cache=True, require_verified=True).model
        assert not any(node.op_type == "If" for node in static.graph)
