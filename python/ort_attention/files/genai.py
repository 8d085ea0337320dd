"""Keeps onnxruntime-genai's configuration true to the models that it names."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.files.tensors import FileTensor, same_content
from ort_attention.files.text import read_json

CONFIG = "genai_config.json"

_OPTIONS, _LIBRARY, _SHARED = "session_options", "custom_ops_library", "shared_initializers"
_MOST_LEVELS = 3  # between a configuration and a model that it names

Part = dict[str, Any]


@dataclass(frozen=True)
class Written:
    original: ir.Model
    is_fused: bool
    places: Mapping[str, FileTensor] | None  # of its large initializers; None if its file stays as it is


class Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = read_json(path)
        model = self._content.get("model")
        self._model: Part = model if isinstance(model, dict) else {}
        self._parts = [(_located(path.parent / part["filename"]), part) for part in _parts(self._model)]

    def names(self, model: Path) -> bool:
        return any(file == _located(model) for file, _ in self._parts)

    def shared_names(self, model: Path) -> set[str]:
        """The initializers of `model` that genai reads itself, to share them between sessions."""
        return {
            str(entry.get("name")) for file, part in self._parts if file == _located(model) for entry in _shared(part)
        }

    def update(self, models: Mapping[Path, Written], library: str, folder: Path) -> bool:
        """`models` go by the paths in this file, and `folder` is where it will lie. Returns if `library` is needed."""
        written = {_located(path): entry for path, entry in models.items()}
        users: dict[int, tuple[Part, list[Written | None]]] = {}
        for file, part in self._parts:
            owner = self._owner_of_options(part)
            users.setdefault(id(owner), (owner, []))[1].append(written.get(file))
            if file in written and _shared(part):
                part[_SHARED] = list(filter(None, (self._moved(each, written[file], folder) for each in _shared(part))))
        needed = False
        for owner, entries in users.values():
            if not isinstance(options := owner.get(_OPTIONS, {}), dict):
                raise InputError(f"'{self.path}' has session_options that are no JSON object")
            earlier = options.get(_LIBRARY)
            is_foreign = earlier and "libort_attention" not in str(earlier)
            if any(entry and entry.is_fused for entry in entries):
                if is_foreign:
                    raise InputError(f"'{self.path}' already names the {_LIBRARY} '{earlier}', and can hold only one")
                owner[_OPTIONS], needed = options | {_LIBRARY: library}, True
            elif all(entries) and not is_foreign:
                options.pop(_LIBRARY, None)
        return needed

    def to_bytes(self) -> bytes:
        return json.dumps(self._content, indent=4, ensure_ascii=False).encode() + b"\n"

    def _owner_of_options(self, part: Part) -> Part:
        """A part without session options runs with the decoder's, and would lose its providers if it got its own."""
        decoder = self._model.get("decoder")
        if _OPTIONS in part or not isinstance(decoder, dict):
            return part
        # Beside a pipeline of decoders, genai gives a single vision model the default options instead.
        return part if part is self._model.get("vision") and decoder.get("pipeline") else decoder

    def _moved(self, entry: Part, model: Written, folder: Path) -> Part | None:
        """Without its entry, a weight is read from the model like any other."""
        if model.places is None:
            return entry
        name = str(entry.get("name"))
        own = value.const_value if (value := model.original.graph.initializers.get(name)) else None
        if own is not None and not self._holds(entry, own):
            raise InputError(f"'{self.path}' replaces the weight '{name}' by other data, which cannot be carried over")
        if (place := model.places.get(name)) is None or place.inline:
            return None
        file = Path(os.path.relpath(place.file, folder.resolve())).as_posix()
        offset = place.offset or 0
        return entry | {"data_file": file, "offset": offset if isinstance(entry.get("offset"), int) else str(offset)}

    def _holds(self, entry: Part, tensor: ir.TensorProtocol) -> bool:
        try:
            file = (self.path.parent / entry["data_file"]).resolve()
            named = FileTensor(tensor, file, int(entry.get("offset", 0)), inline=False)
            return (isinstance(tensor, FileTensor) and tensor.extent == named.extent) or (
                file.is_file() and same_content(tensor, named)
            )
        except (KeyError, OSError, TypeError, ValueError):
            return False


def config_naming(model: Path) -> Config | None:
    """The nearest configuration, beside a model or above it, if it names that model."""
    paths = [folder / CONFIG for folder in _located(model).parents[:_MOST_LEVELS]]
    return next((config for path in paths if path.is_file() and (config := Config(path)).names(model)), None)


def _located(path: Path) -> Path:
    """A model's file may be a link to a file that others link to as well."""
    return path.parent.resolve() / path.name


def _parts(node: object) -> Iterator[Part]:
    """Everything with a file of its own: the decoder, an encoder, the stages of a pipeline."""
    if isinstance(node, dict) and isinstance(node.get("filename"), str):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _parts(child)


def _shared(part: Part) -> list[Part]:
    entries = part.get(_SHARED)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
