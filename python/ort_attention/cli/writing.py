"""Writes the rewritten models of a file or folder, and what goes along with them, all or nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ort_attention.files import Transaction
from ort_attention.files.folders import GENAI_CONFIG, add_companions, genai_config
from ort_attention.files.save import data_files
from ort_attention.graphs import our_nodes
from ort_attention.library import get_library_path


@dataclass(frozen=True)
class Rewritten:
    source: Path
    target: Path
    original: ir.Model
    model: ir.Model


def write_all(models: Sequence[Rewritten], source: Path, target: Path) -> None:
    with Transaction() as transaction:
        if source.is_dir():
            handled = {file for entry in models for file in (entry.source.resolve(), *data_files(entry.original))}
            handled |= _add_genai_configs(transaction, models)
            add_companions(transaction, source, target, handled)
        for entry in models:
            if entry.model is not entry.original or entry.source.resolve() != entry.target.resolve():
                transaction.add_model(entry.model, entry.target)


def _add_genai_configs(transaction: Transaction, models: Sequence[Rewritten]) -> set[Path]:
    folders = {entry.source.parent: entry.target.parent for entry in models}
    configs = {source / GENAI_CONFIG: target for source, target in folders.items() if (source / GENAI_CONFIG).is_file()}
    for path, target in configs.items():
        libraries = {
            entry.source.name: get_library_path() if our_nodes(entry.model) else None
            for entry in models
            if entry.source.parent == path.parent
        }
        transaction.add_bytes(genai_config(path, libraries), target / GENAI_CONFIG)
    return {path.resolve() for path in configs}
