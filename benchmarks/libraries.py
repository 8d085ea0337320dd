"""Times unchanged embedding libraries with and without `ort_attention.enable()`, on MiniLM and short texts.

python -m benchmarks.libraries chromadb fastembed
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ort_attention
from ort_attention.bench.timing import seconds_of, take_turns

Embedder = Callable[[list[str]], Any]

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ("config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")
_START = """if True:
    import sys, time, onnxruntime
    start = time.perf_counter()
    if sys.argv[2] == "enabled":
        import ort_attention
        ort_attention.enable(skip_padding=True)
    onnxruntime.InferenceSession(sys.argv[1])
    print(time.perf_counter() - start)"""


def model_folder(root: Path) -> Path:
    """Laid out as chromadb keeps its download, so that no library fetches a copy of its own."""
    from huggingface_hub import hf_hub_download

    (folder := root / "onnx").mkdir()
    for name in (*_FILES, "onnx/model.onnx"):
        (folder / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    return folder


def texts() -> list[str]:
    """32 texts of 3 to 24 words."""
    words = (Path(__file__).parents[1] / "examples" / "prompts.txt").read_text().split()
    return [" ".join(words[5 * index :][: 3 + 7 * index % 22]) for index in range(32)]


def _chromadb(folder: Path) -> Embedder:
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embedder = ONNXMiniLM_L6_V2()
    embedder.DOWNLOAD_PATH = folder.parent
    return embedder  # type: ignore[no-any-return, unused-ignore]


def _fastembed(folder: Path) -> Embedder:
    from fastembed import TextEmbedding

    model = TextEmbedding(_MODEL, specific_model_path=str(folder), cache_dir=str(folder.parent), local_files_only=True)
    return lambda batch: list(model.embed(batch))


def _sentence_transformers(folder: Path) -> Embedder:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), backend="onnx").encode  # type: ignore[no-any-return, unused-ignore]


def _optimum(folder: Path) -> Embedder:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model, tokenizer = ORTModelForFeatureExtraction.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return lambda batch: model(**tokenizer(batch, padding=True, return_tensors="np")).last_hidden_state[:, 0]


LIBRARIES = {
    "chromadb": _chromadb,
    "fastembed": _fastembed,
    "sentence_transformers": _sentence_transformers,
    "optimum": _optimum,
}
SWITCHES: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "stock": contextlib.nullcontext,
    "enable()": ort_attention.enable,
    "enable(skip_padding=True)": functools.partial(ort_attention.enable, skip_padding=True),
}


def embedders(library: str, folder: Path) -> dict[str, Embedder]:
    """One for each switch, once their embeddings are known to agree."""
    made, answers = {}, []
    for name, switch in SWITCHES.items():
        with switch():
            made[name] = LIBRARIES[library](folder)
            answers.append(np.array(made[name](texts())))  # some make their session only now
        np.testing.assert_allclose(answers[-1], answers[0], atol=1e-4 * np.abs(answers[0]).max())
    return made


def _start_seconds(model: Path, mode: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _START, model, mode]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["ORT_ATTENTION_CACHE"] = str(Path(root, "cache"))
        folder = model_folder(Path(root))
        for library in args.libraries:
            made = embedders(library, folder).items()
            runs = {name: functools.partial(seconds_of, functools.partial(embed, texts())) for name, embed in made}
            times = {name: statistics.median(each) for name, each in take_turns(runs, args.seconds, pause=0.1).items()}
            for name, seconds in times.items():
                print(f"{library}, {name}: {seconds * 1e3:.1f} ms, {times['stock'] / seconds:.2f}x")
        starts = {mode: functools.partial(_start_seconds, folder / "model.onnx", mode) for mode in ("stock", "enabled")}
        for mode, samples in take_turns(starts, args.seconds).items():
            print(f"a later start, {mode}: {statistics.median(samples):.3f} s")


if __name__ == "__main__":
    main()
