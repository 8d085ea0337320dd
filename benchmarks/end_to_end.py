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
from pathlib import Path

import numpy as np
import onnx_ir as ir

import ort_attention
from models.decoder import PRESETS, DecoderConfig, build_contrib_decoder, build_decoder
from ort_attention.cli import terminal
from ort_attention.files import load_model, save_model
from ort_attention.generation import Generator
from ort_attention.generation.generator import Cache
from ort_attention.runtime import DEVICES

# ONNX Runtime's CUDA kernels index with 32 bits, and the unfused scores of one call must stay below that.
_MOST_SCORES = 1 << 30
_WARM_STEPS = 4
_TOLERANCE = 3e-2  # of the largest logit; float16 through several layers


@dataclasses.dataclass(frozen=True)
class Timing:
    prefill_ms: float
    tokens_per_second: float
    cuda_graph: bool
    logits: np.ndarray = dataclasses.field(repr=False)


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


def measure(generator: Generator, prompt: np.ndarray, steps: np.ndarray, chunk: int, repeats: int) -> Timing:
    def prefill() -> np.ndarray:
        logits = generator.prefill(prompt[:chunk])
        for start in range(chunk, len(prompt), chunk):
            logits = generator.extend(prompt[start : start + chunk])
        return logits

    answers, prefill_times, step_times = [prefill()], [], []
    for _ in range(repeats):
        start = time.perf_counter()
        prefill()
        prefill_times.append(time.perf_counter() - start)
    for token in steps:
        start = time.perf_counter()
        answers.append(generator.step(token))
        step_times.append(time.perf_counter() - start)
    speed = 1 / statistics.median(step_times[_WARM_STEPS:])
    return Timing(1e3 * statistics.median(prefill_times), speed, generator.replays, np.stack(answers))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="llama-3-8b")
    parser.add_argument("--layers", type=int, default=4, help="the real model has 32")
    parser.add_argument("--tokens", type=int, default=8192, help="of the prompt")
    parser.add_argument("--steps", type=int, default=128, help="timed decode steps")
    parser.add_argument("--repeats", type=int, default=5, help="timed prefills")
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    args = parser.parse_args()

    capacity = args.tokens + _WARM_STEPS + args.steps
    config = dataclasses.replace(PRESETS[args.preset], layers=args.layers, max_length=capacity)
    prompt, steps = np.split(np.random.default_rng(0).integers(config.vocabulary, size=capacity), [args.tokens])
    timings = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, cache) in build_models(config, Path(folder)).items():
            generator = Generator(model, capacity=capacity, device=args.device, cache=cache)
            for note in generator.notes:
                terminal.warn(f"{name}: {note}")
            chunk = _MOST_SCORES // (config.heads * args.tokens) if name == "unfused" else args.tokens
            timings[name] = measure(generator, prompt, steps, chunk, args.repeats)
            del generator

    expected, rows = timings["unfused"].logits, []
    errors = {name: np.abs(timing.logits - expected).max() / np.abs(expected).max() for name, timing in timings.items()}
    for name, timing in timings.items():
        figures = (
            [f"{timing.prefill_ms:.1f}", f"{timing.tokens_per_second:.1f}"]
            if errors[name] <= _TOLERANCE
            else ["wrong"] * 2
        )
        rows.append((name, *figures, "yes" if timing.cuda_graph else "no", f"{errors[name]:.1e}"))
    terminal.say(f"{args.preset}, {args.layers} layers, {config.dtype}, {args.tokens} prompt tokens, {args.device}")
    terminal.print_table(("attention", "prefill ms", "tokens a second", "CUDA graph", "logit error"), rows)
    return int(not all(error <= _TOLERANCE for error in errors.values()))


if __name__ == "__main__":
    raise SystemExit(main())
