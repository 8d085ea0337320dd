"""Downloads a model from the Hugging Face Hub."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ort_attention.errors import InputError
from ort_attention.files.load import data_locations

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_USUAL = ("model.onnx", "onnx/model.onnx")
_COMPANIONS = ("*.json", "*.txt", "*.jinja", "*.model", "LICENSE*")


@dataclass(frozen=True)
class Download:
    """The folder is shared with earlier downloads, so it may hold more than these files."""

    folder: Path
    models: list[Path]
    companions: list[Path]


def is_hub_name(path: Path) -> bool:
    """`owner/name`, where no folder is called `owner`."""
    return bool(_NAME.fullmatch(path.as_posix())) and path.suffix != ".onnx" and not path.parent.exists()


def download(name: str, files: Sequence[str] = (), revision: str | None = None) -> Download:
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise InputError(f"'{name}' does not exist; to get it from the Hub, pip install huggingface_hub") from error

    def fetch(patterns: Sequence[str]) -> Path:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))

    try:
        folder = fetch([glob.escape(file) for file in files] or _USUAL)
        chosen = list(files) or [file for file in _USUAL if (folder / file).is_file()][:1]
        if not chosen or not all((folder / file).is_file() for file in chosen):
            chosen = _only_model(name, files, hub.list_repo_files(name, revision=revision))
            fetch([glob.escape(chosen[0])])
        data = [
            (PurePosixPath(file).parent / each).as_posix() for file in chosen for each in data_locations(folder / file)
        ]
        fetch([*map(glob.escape, data), *_COMPANIONS])
    except InputError:
        raise
    except Exception as error:  # the errors of huggingface_hub and of its HTTP client share no base class
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"'{name}' is no file or folder, and cannot be downloaded from the Hub: {cause}") from error
    present = sorted(path for path in folder.rglob("*") if path.is_file())
    companions = [path for path in present if any(fnmatch.fnmatch(path.name, pattern) for pattern in _COMPANIONS)]
    return Download(folder, [folder / file for file in chosen], companions)


def _only_model(name: str, files: Sequence[str], listing: Sequence[str]) -> list[str]:
    if not (models := [file for file in listing if file.endswith(".onnx")]):
        raise InputError(f"'{name}' has no .onnx file; export it first, as with 'optimum-cli export onnx'")
    if files or len(models) > 1:
        missing = next((f"has no '{file}'" for file in files if file not in models), "has several models")
        raise InputError(f"'{name}' {missing}; choose with --file from: {', '.join(models[:40])}")
    return models
