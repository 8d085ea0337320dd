"""Times a decoder with Llama-3-8B's layer sizes: unfused, on ONNX Runtime's GroupQueryAttention, and on ours.

    python -m benchmarks.end_to_end --layers 8

All three have the same random weights and compute only the last token's logits. On a GPU the two fused ones replay
their decode steps as CUDA graphs; the unfused one cannot, since its cache grows.
"""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

import ort_attention
from models.decoder import PRESETS, DecoderConfig, build_contrib_decoder, build_decoder
from ort_attention.bench.timing import take_turns
from ort_attention.cli import terminal
from ort_attention.files import load_model, save_model
from ort_attention.generation import Generator
from ort_attention.generation.generator import Cache
from ort_attention.runtime.sessions import DEVICES

# ONNX Runtime's CUDA kernels index with 32 bits, and the unfused scores of one call must stay below that.
_MOST_SCORES = 1 << 30
_TOLERANCE = 3e-2  # of the largest logit; float16 through several layers


@dataclasses.dataclass
class Contender:
    generator: Generator
    chunk: int  # tokens of the prompt in one call
    prefill_times: list[float] = dataclasses.field(default_factory=list)
    step_times: list[float] = dataclasses.field(default_factory=list)

    def run(self, prompt: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Times a prompt and the steps after it. Returns their logits."""
        start = time.perf_counter()
        answers = [self.generator.prefill(prompt[: self.chunk])]
        for at in range(self.chunk, len(prompt), self.chunk):
            answers = [self.generator.extend(prompt[at : at + self.chunk])]
        self.prefill_times.append(time.perf_counter() - start)
        for token in steps:
            start = time.perf_counter()
            answers.append(self.generator.step(token))
            self.step_times.append(time.perf_counter() - start)
        return np.stack(answers)


def build_models(config: DecoderConfig, folder: Path) -> dict[str, tuple[ir.Model, Cache | None]]:
    save_model(build_decoder(config), folder / "model.onnx")
    unfused, contrib = load_model(folder / "model.onnx"), build_contrib_decoder(config)
    for name, value in contrib.graph.initializers.items():
        if name in unfused.graph.initializers and value.const_value is not None and value.const_value.size > 1000:
            value.const_value = unfused.graph.initializers[name].const_value  # written once, read by all three
    fused = ort_attention.fuse(unfused, verify=False)
    if len(fused.report.fused) != config.layers:
        raise SystemExit(f"only {len(fused.report.fused)} of {config.layers} layers were fused")
    return {"unfused": (unfused, None), "ORT GQA": (contrib, "static"), "ours": (fused.model, None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="llama-3-8b")
    parser.add_argument("--layers", type=int, default=4, help="the real model has 32")
    parser.add_argument("--tokens", type=int, default=8192, help="of the prompt")
    parser.add_argument("--steps", type=int, default=32, help="decode steps after each prompt")
    parser.add_argument("--repeats", type=int, default=7, help="timed rounds")
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    args = parser.parse_args()

    capacity = args.tokens + args.steps
    config = dataclasses.replace(PRESETS[args.preset], layers=args.layers, max_length=capacity)
    prompt, steps = np.split(np.random.default_rng(0).integers(config.vocabulary, size=capacity), [args.tokens])
    contenders = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, cache) in build_models(config, Path(folder)).items():
            generator = Generator(model, capacity=capacity, chunk=capacity, device=args.device, cache=cache)
            for note in generator.notes:
                terminal.warn(f"{name}: {note}")
            chunk = _MOST_SCORES // (config.heads * args.tokens) if name == "unfused" else args.tokens
            contenders[name] = Contender(generator, chunk)

    logits = {name: contender.run(prompt, steps) for name, contender in contenders.items()}
    errors = {name: np.abs(x - logits["unfused"]).max() / np.abs(logits["unfused"]).max() for name, x in logits.items()}
    if wrong := [f"{name} by {error:.1e}" for name, error in errors.items() if not error <= _TOLERANCE]:
        raise SystemExit(f"logits differ from the unfused model's: {', '.join(wrong)}")
    runs = {name: partial(contender.run, prompt, steps) for name, contender in contenders.items()}
    take_turns(runs, 0, rounds=args.repeats)

    rows = [
        (
            name,
            f"{1e3 * statistics.median(contender.prefill_times[1:]):.1f}",
            f"{1 / statistics.median(contender.step_times[len(steps) :]):.1f}",
            "yes" if contender.generator.replays else "no",
            f"{errors[name]:.1e}",
        )
        for name, contender in contenders.items()
    ]
    terminal.say(f"{args.preset}, {args.layers} layers, {config.dtype}, {args.tokens} prompt tokens, {args.device}")
    terminal.print_table(("attention", "prefill ms", "tokens a second", "CUDA graph", "logit error"), rows)


if __name__ == "__main__":
    main()
