"""`ort-attention generate`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ort_attention.analysis.decoder import check_gives_logits
from ort_attention.cli import options, terminal
from ort_attention.errors import InputError
from ort_attention.files import as_model
from ort_attention.files.text import decode
from ort_attention.generation import Generator
from ort_attention.generation.sampling import generate, sampler
from ort_attention.generation.text import Text, find_tokenizer
from ort_attention.graph.operators import our_nodes
from ort_attention.runtime.installation import CUDA_PROVIDER, onnxruntime
from ort_attention.runtime.sessions import DEVICES

_MOST_TOKENS = 1 << 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """examples:
  ort-attention generate smollm2-fused "Why is the sky blue?"
  ort-attention generate gpt2-fused "Once upon a time" --temperature 0.8 -n 200
  ort-attention generate smollm2-fused --device cuda < question.txt"""
    parser.add_argument("model", type=Path, help="a decoder, fused or not: its folder, .onnx file or name on the Hub")
    parser.add_argument("prompt", nargs="?", help="the text; read from standard input if left out")
    count, fraction = options.number(int, 1, _MOST_TOKENS), options.number(float, 0, 1)
    parser.add_argument("-n", "--max-new-tokens", type=count, default=256, metavar="N", help="default: %(default)s")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    parser.add_argument("--temperature", type=options.number(float, 0), default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=fraction, default=1.0, help="sample from the likeliest tokens of this mass")
    parser.add_argument("--seed", type=options.number(int, 0))
    parser.add_argument("--device", choices=DEVICES, help="default: cuda where ONNX Runtime and a GPU allow it")
    parser.add_argument("--threads", type=options.number(int, 0, 1024), default=0, help="default: one a core")
    parser.add_argument("--tokenizer", type=Path, metavar="FOLDER", help="if tokenizer.json is not beside the model")
    options.add_json(parser)
    options.add_hub(parser)


def run(args: argparse.Namespace) -> int:
    onnxruntime()
    model = as_model(path := options.one_model(args.model, args))
    text = Text(args.tokenizer or find_tokenizer(path))
    check_gives_logits(model)
    message = _read_prompt() if args.prompt is None else args.prompt
    if not (prompt := text.encode(message, chat=not args.raw, system=args.system)):
        raise InputError("the prompt is empty")
    with terminal.progress() as progress:
        progress("loading")
        generator = _load(model, len(prompt) + args.max_new_tokens, args)
    for note in generator.notes:
        terminal.warn(note)

    tokens: list[int] = []
    times = [time.perf_counter()]

    def recorded() -> Iterator[int]:
        choose = sampler(args.temperature, args.top_p, args.seed)
        for token in generate(generator, prompt, args.max_new_tokens, text.end_tokens(), choose):
            tokens.append(token)
            times.append(time.perf_counter())
            yield token

    pieces = []
    for piece in text.stream(prompt, recorded()):
        pieces.append(piece)
        if not args.json:
            print(terminal.clean(piece, multiline=True), end="", flush=True)
    result = {
        "text": "".join(pieces),
        "tokens": tokens,
        "prompt_tokens": len(prompt),
        "prefill_seconds": (times[1] if tokens else time.perf_counter()) - times[0],
        "tokens_per_second": (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
        "device": generator.device,
        "cache": generator.cache,
        "cuda_graph": generator.replays,
    }
    if args.json:
        terminal.print_json(result)
        return 0
    print(flush=True)
    speed = f" at {result['tokens_per_second']:.1f} a second" if len(tokens) > 1 else ""
    summary = f"{len(prompt)} prompt tokens in {result['prefill_seconds']:.2f} s, then {len(tokens)} tokens{speed}"
    advice = "" if our_nodes(model) else "; this model is not fused yet"
    terminal.say(f"[{summary}; {generator.device}, cache {generator.cache}{advice}]", "dim", stderr=True)
    return 0


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("give a prompt, as an argument or on standard input")
    return decode(sys.stdin.buffer.read(), "the prompt on standard input").removesuffix("\n")


def _load(model: ir.Model, capacity: int, args: argparse.Namespace) -> Generator:
    if args.device is None and CUDA_PROVIDER in onnxruntime().get_available_providers():
        try:
            return Generator(model, capacity=capacity, device="cuda", threads=args.threads)
        except InputError as error:
            terminal.warn(f"using the CPU: {error}")
    return Generator(model, capacity=capacity, device=args.device or "cpu", threads=args.threads)
