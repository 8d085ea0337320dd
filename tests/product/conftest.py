import json
from typing import NamedTuple

import pytest

from models.decoder import DecoderConfig, build_decoder
from ort_attention.cli import main
from ort_attention.files import save_model
from tests.product.samples import write_tokenizer


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capfd):
    """Runs `ort-attention` in this process."""

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A folder as an exporter leaves it. Tests must not change it."""
    folder = tmp_path_factory.mktemp("exported")
    save_model(build_decoder(DecoderConfig()), folder / "model.onnx")
    write_tokenizer(folder)
    return folder
