"""Embeds sentences on Ray Data, with one ONNX Runtime session in each worker.

    python examples/with_ray.py minilm-fused

This starts a local Ray. On a cluster, every machine needs ort-attention and the model's folder.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import ray
from transformers import AutoTokenizer

import ort_attention

SENTENCES = [
    "A cat sits on the mat.",
    "A kitten is lying on a rug.",
    "Shares fell sharply on Monday.",
    "Markets dropped.",
]


class Embedder:
    def __init__(self, folder: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the one core that Ray gives this worker
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", ort_attention.register(options))
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = dict(self.tokenizer(batch["text"].tolist(), padding=True, return_tensors="np"))
        states = self.session.run(None, feeds)[0]
        sums = (states * feeds["attention_mask"][..., None]).sum(axis=1)
        return {"text": batch["text"], "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False)
    texts = ray.data.from_items([{"text": text} for text in SENTENCES])
    rows = texts.map_batches(
        Embedder,
        fn_constructor_args=[Path(sys.argv[1]).resolve()],
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
    ).take_all()
    embeddings = {row["text"]: row["embedding"] for row in rows}
    for text in SENTENCES:
        nearest = max((other for other in SENTENCES if other != text), key=lambda o: embeddings[o] @ embeddings[text])
        print(f"nearest to {text!r}: {nearest!r}")
