"""Writes the rewritten models of a file or folder, and what goes along with them, all or nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ort_attention.files import Transaction
from ort_attention.files.folders import GENAI_CONFIG, add_companions, genai_config
from ort_attention.files.save import data_files
from ort_attention.graph.operators import our_nodes
from ort_attention.runtime.library import get_library_path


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
    """onnxruntime-genai loads a library only from a few folders, such as the model's. Returns the files replaced."""
    replaced = set()
    for source, target in {entry.source.parent: entry.target.parent for entry in models}.items():
        if not (source / GENAI_CONFIG).is_file():
            continue
        library = Path(get_library_path())
        names = {
            e.source.name: library.name if our_nodes(e.model) else None for e in models if e.source.parent == source
        }
        transaction.add_bytes(genai_config(source / GENAI_CONFIG, names), target / GENAI_CONFIG)
        if any(names.values()):
            transaction.add_copy(library, target / library.name)
        replaced |= {(source / name).resolve() for name in (GENAI_CONFIG, library.name)}
    return replaced
