"""Serves requests that arrive and finish at different times, from one pool of cache pages.

    ort-attention fuse smollm2 -o smollm2-paged --paged
    python examples/serve_paged.py smollm2-paged

Each call of the model mixes the prompts of new requests with one token of every running request.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime

import ort_attention

PAGE_SIZE = 16
CACHE_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int8)": np.int8}


@dataclass
class Request:
    arrives: int  # at this call of the model
    tokens: list[int]  # the prompt, and then the answer too
    length: int  # at which it is finished
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Server:
    def __init__(self, model: Path, pages: int) -> None:
        self.session = onnxruntime.InferenceSession(model, ort_attention.register(onnxruntime.SessionOptions()))
        self.free_pages = list(range(pages))
        self.caches = {
            x.name: onnxruntime.OrtValue.ortvalue_from_numpy(
                np.zeros((pages, PAGE_SIZE, *x.shape[2:]), CACHE_TYPES[x.type])
            )
            for x in self.session.get_inputs()
            if x.name.startswith("past_key_values")
        }

    def serve(self, requests: list[Request]) -> Iterator[Request]:
        """Yields each request as it finishes. One that has arrived waits until there are pages for all its tokens."""
        waiting, running, clock = sorted(requests, key=lambda request: request.arrives), [], 0
        while waiting or running:
            while waiting and waiting[0].arrives <= clock:
                if (needed := -(-waiting[0].length // PAGE_SIZE)) > len(self.free_pages):
                    if not running:
                        raise ValueError(f"a request of {waiting[0].length} tokens does not fit the cache")
                    break
                waiting[0].pages = [self.free_pages.pop() for _ in range(needed)]
                running.append(waiting.pop(0))
            if running:
                self.step(running)
            for request in [request for request in running if len(request.tokens) >= request.length]:
                running.remove(request)
                self.free_pages += request.pages
                yield request
            clock += 1

    def step(self, running: list[Request]) -> None:
        ends = np.cumsum([0, *(len(r.tokens) - r.cached for r in running)], dtype=np.int32)
        width = max(len(r.pages) for r in running)
        feeds = {
            "input_ids": np.array([[token for r in running for token in r.tokens[r.cached :]]]),
            "position_ids": np.array([[position for r in running for position in range(r.cached, len(r.tokens))]]),
            "cumulative_sequence_length": ends,
            "past_seqlens": np.array([r.cached for r in running], np.int32),
            "block_table": np.array([r.pages + [-1] * (width - len(r.pages)) for r in running], np.int32),
            "attention_metadata": np.array([np.diff(ends).max(), max(len(r.tokens) for r in running)], np.int32),
        }
        binding = self.session.io_binding()
        binding.bind_output("logits")
        for name in (x.name for x in self.session.get_inputs()):
            if name in self.caches:
                binding.bind_ortvalue_input(name, self.caches[name])
                binding.bind_ortvalue_output(name.replace("past_key_values", "present"), self.caches[name])
            else:
                binding.bind_cpu_input(name, feeds[name])
        self.session.run_with_iobinding(binding)
        logits = binding.get_outputs()[0].numpy()[0]
        for request, end in zip(running, ends[1:], strict=True):
            request.cached = len(request.tokens)
            request.tokens.append(int(logits[end - 1].argmax()))


def main(folder: Path) -> None:
    from transformers import AutoTokenizer  # the server itself needs none

    tokenizer, server = AutoTokenizer.from_pretrained(folder), Server(folder / "model.onnx", pages=6)
    prompts = [
        (0, "The capital of France is", 30),
        (2, "One, two,", 12),
        (3, "Water boils at", 40),
        (9, "def add(", 24),
    ]
    for request in server.serve([Request(time, tokenizer.encode(text), length) for time, text, length in prompts]):
        print(f"arrived at {request.arrives}: {tokenizer.decode(request.tokens)!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
