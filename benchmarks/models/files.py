"""Obtains the benchmark's models. Needs optimum-onnx and the Hugging Face Hub.

    python -m benchmarks.models.files build/models                     # exports what the folder lacks
    python -m benchmarks.models.files build/models --strip build/bare  # copies them without their large weights

A copy without weights is small enough to carry to another machine, where the benchmark fills it with random ones.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

# name: (repository, the task to export it for or the file that it has)
MODELS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "MiniLM-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "BERT-base": ("google-bert/bert-base-uncased", "feature-extraction"),
    "MPNet": ("sentence-transformers/all-mpnet-base-v2", "feature-extraction"),
    "ViT-base": ("google/vit-base-patch16-224", "image-classification"),
    "T5-encoder": ("google-t5/t5-small", "text2text-generation"),
    "ModernBERT": ("", "feature-extraction"),  # the base model's sizes, with random weights
}
_LARGE = 1 << 14  # elements
_STRIPPED = "random"  # the doc string of a tensor that has lost its data


def _export(repository: str, source: str, folder: Path) -> Path:
    if source.endswith(".onnx"):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, source))
    import transformers
    from optimum.exporters.onnx import main_export, onnx_export_from_model

    if repository:
        main_export(repository, folder, task=source, library_name="transformers", do_validation=False)
    else:
        model = transformers.AutoModel.from_config(transformers.ModernBertConfig()).eval()
        for name, weight in model.named_parameters():  # or the exporter would merge the norms' weights, all ones
            weight.data.add_(weight.data.clone().normal_(std=0.02), alpha=int("norm" in name))
        onnx_export_from_model(model, folder, task=source, do_validation=False)
    return next(path for name in ("encoder_model.onnx", "model.onnx") if (path := folder / name).exists())


def strip(source: Path, target: Path) -> None:
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if np.prod(tensor.dims) >= _LARGE and tensor.data_type == onnx.TensorProto.FLOAT:
            deviation = numpy_helper.to_array(tensor).std()
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
            tensor.doc_string = f"{_STRIPPED} {deviation}"
    onnx.save(model, target)


def load(path: Path) -> onnx.ModelProto:
    """With random weights in place of those that were stripped: as widely spread, but small enough for float16."""
    model, random = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string.startswith(_STRIPPED):
            deviation = min(float(tensor.doc_string.split()[1]), tensor.dims[0] ** -0.5)
            tensor.raw_data = ((random.random(tensor.dims, np.float32) - 0.5) * (deviation * 12**0.5)).tobytes()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--names", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--strip", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    for folder in filter(None, (arguments.folder, arguments.strip)):
        folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        if not (path := arguments.folder / f"{name}.onnx").exists():
            with tempfile.TemporaryDirectory() as work:
                shutil.copyfile(_export(*MODELS[name], Path(work)), path)
        if arguments.strip and not name.endswith("int8"):
            strip(path, arguments.strip / path.name)


if __name__ == "__main__":
    main()
