"""Where the models of an input go, and which other files go along with them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ort_attention.errors import InputError
from ort_attention.files.load import find_files, find_models
from ort_attention.files.save import Transaction

_OTHER_WEIGHTS = ("*.safetensors", "*.gguf", "*.h5", "*.msgpack", "*.pt", "*.pth", "*.ot", "pytorch_model*.bin")


def _is_in_output(path: Path, source: Path, target: Path) -> bool:
    """An output folder inside the input folder is not input."""
    inner = target.resolve()
    return (
        inner != source.resolve()
        and inner.is_relative_to(source.resolve())
        and path.parent.resolve().is_relative_to(inner)
    )


def _check_writable(folder: Path, target: Path) -> None:
    """Says so now, not after minutes of work."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot write '{target}': '{nearest}' is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write '{target}': the folder '{nearest}' is read-only")


def pair_models(source: Path, output: str, chosen: Sequence[Path] | None = None) -> list[tuple[Path, Path]]:
    """Each model to read, and the path to write it to. `output` is a folder if it exists as one or ends in a slash."""
    if not output:
        raise InputError("the output path is empty")
    target = Path(output)
    if not source.is_dir():
        target = target / source.name if target.is_dir() or output.endswith(("/", os.sep)) else target
        _check_writable(target.parent, target)
        return [(source, target)]
    if target.is_file() or (target.suffix == ".onnx" and not target.is_dir()):
        raise InputError(f"'{source}' is a folder, so the output must be a folder too, not '{target}'")
    _check_writable(target, target)
    models = [path for path in chosen or find_models(source) if not _is_in_output(path, source, target)]
    if not models:
        raise InputError(f"'{source}' holds no .onnx file outside the output folder")
    return [(path, target / path.relative_to(source)) for path in models]


def add_companions(
    transaction: Transaction, source: Path, target: Path, handled: set[Path], files: Sequence[Path] | None
) -> None:
    """Copies all but the `handled` files and other frameworks' weights: configuration, tokenizer, licence."""
    if source.resolve() == target.resolve():
        return
    for path in find_files(source) if files is None else files:
        skipped = not path.is_file() or path.resolve() in handled or any(map(path.match, _OTHER_WEIGHTS))
        if not skipped and not _is_in_output(path, source, target):
            transaction.add_copy(path, target / path.relative_to(source))
