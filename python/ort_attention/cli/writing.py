"""Writes the rewritten models of a file or folder, and what goes along with them, all or nothing."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ort_attention.files import Transaction, genai
from ort_attention.files.folders import add_companions
from ort_attention.files.save import data_files
from ort_attention.files.tensors import FileTensor
from ort_attention.graph.operators import our_nodes
from ort_attention.runtime.library import get_library_path


@dataclass(frozen=True)
class Rewritten:
    source: Path
    target: Path
    original: ir.Model
    model: ir.Model


def shared_weights(paths: Sequence[Path], models: Sequence[ir.Model]) -> list[frozenset[str]]:
    """For each model, the initializers that another of the models or onnxruntime-genai reads from the same place."""
    extents = [
        {
            name: v.const_value.extent
            for name, v in model.graph.initializers.items()
            if isinstance(v.const_value, FileTensor)
        }
        for model in models
    ]
    users = collections.Counter(extent for each in extents for extent in set(each.values()))
    listed = [config.shared_names(path) if (config := genai.config_naming(path)) else set() for path in paths]
    return [
        frozenset(names | {name for name, extent in each.items() if users[extent] > 1})
        for names, each in zip(listed, extents, strict=True)
    ]


def write_all(models: Sequence[Rewritten], source: Path, target: Path, files: Sequence[Path] | None = None) -> None:
    """If `source` is a folder, its other files go along, or of those only `files`."""
    configs = _genai_configs(models, source, target)
    library = Path(get_library_path())
    with Transaction() as transaction:
        if source.is_dir():
            handled = {file for entry in models for file in (entry.source.resolve(), *data_files(entry.original))}
            handled |= {
                c.path.with_name(name).resolve() for c, _ in configs.values() for name in (genai.CONFIG, library.name)
            }
            add_companions(transaction, source, target, handled, files)
        written = {}
        for entry in models:
            stays = entry.model is entry.original and entry.source.resolve() == entry.target.resolve()
            places = None if stays else transaction.add_model(entry.model, entry.target)
            written[entry] = genai.Written(entry.original, bool(our_nodes(entry.model)), places)
        for folder, (config, named) in configs.items():
            # onnxruntime-genai loads a library only from a few folders, such as the model's.
            if config.update({path: written[entry] for path, entry in named.items()}, library.name, folder):
                transaction.add_copy(library, folder / library.name)
            transaction.add_bytes(config.to_bytes(), folder / genai.CONFIG)


def _genai_configs(
    models: Sequence[Rewritten], source: Path, target: Path
) -> dict[Path, tuple[genai.Config, dict[Path, Rewritten]]]:
    """By the folder that it goes to: a configuration from the input or one that lies there, and its models."""
    configs: dict[Path, tuple[genai.Config, dict[Path, Rewritten]]] = {}
    for entry in models:
        config = genai.config_naming(entry.source)
        if config and source.is_dir() and config.path.is_relative_to(source.resolve()):
            folder, named = target / config.path.parent.relative_to(source.resolve()), entry.source
        elif existing := genai.config_naming(entry.target):
            config, folder, named = existing, existing.path.parent, entry.target
        else:
            if config and our_nodes(entry.model):
                warnings.warn(f"'{config.path}' does not name the result; for genai, fuse its folder", stacklevel=1)
            continue
        configs.setdefault(folder, (config, {}))[1][named] = entry
    return configs
