"""Libraries that make their own sessions, under `enable`. Each test needs its library."""

import logging

import pytest

from benchmarks import libraries

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return libraries.model_folder(tmp_path_factory.mktemp("minilm"))


@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_a_library_gives_the_same_embeddings_from_a_fused_model(library, folder, monkeypatch, caplog):
    pytest.importorskip(library)
    monkeypatch.setenv("ORT_ATTENTION_CACHE", str(folder.parent / "cache"))
    caplog.set_level(logging.INFO, "ort_attention")
    libraries.embedders(library, folder)
    lines = [record.getMessage().split(": ")[-1] for record in caplog.records if record.name == "ort_attention"]
    assert lines == ["6 of 6 layers fused", "6 of 6 layers fused; padding is skipped"]
