"""`ort-attention generate`."""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ort_attention.analysis.decoder import check_gives_logits
from ort_attention.cli import options, terminal
from ort_attention.errors import InputError
from ort_attention.files import ModelSource, as_model
from ort_attention.files.text import decode, read_text
from ort_attention.generation import Generator
from ort_attention.generation.sampling import generate_batch, sampler
from ort_attention.generation.seq2seq import find_parts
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
    parser.add_argument("model", type=Path, help="a decoder or an encoder-decoder, fused or not: a path or a Hub name")
    parser.add_argument("prompt", nargs="?", help="the text; read from standard input if left out")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="a batch, with a prompt on each line")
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
    if download := options.from_hub(args.model, args):
        args.model = download.models[0] if len(download.models) == 1 else download.models[0].parent
    parts = find_parts(args.model)
    model = as_model(parts[-1] if parts else args.model)
    text = Text(args.tokenizer or find_tokenizer(args.model))
    check_gives_logits(model)
    prompts = [text.encode(message, chat=not args.raw, system=args.system) for message in _messages(args)]
    if not prompts or not all(prompts):
        raise InputError("the prompt is empty")
    with terminal.progress() as progress:
        progress("loading")
        generator = _load(args.model if parts else model, prompts, args)
    for note in generator.notes:
        terminal.warn(note)

    answers: list[list[int]] = [[] for _ in prompts]
    times = [time.perf_counter()]

    def first_answer() -> Iterator[int]:
        choose = sampler(args.temperature, args.top_p, args.seed)
        for step in generate_batch(generator, prompts, args.max_new_tokens, text.end_tokens(), choose):
            times.append(time.perf_counter())
            for row, token in step.items():
                answers[row].append(token)
            yield from [step[0]] if 0 in step else []

    # The first answer is shown as it comes, and by its end the others are complete.
    texts = []
    for row, prompt in enumerate(prompts):
        pieces = []
        for piece in text.stream([] if parts else prompt, answers[row] if row else first_answer()):
            pieces.append(piece)
            if not args.json:
                print(terminal.clean(piece, multiline=True), end="", flush=True)
        texts.append("".join(pieces))
        if not args.json:
            print("\n" * (row < len(prompts) - 1), flush=True)
    made, prompt_tokens = sum(map(len, answers)), sum(map(len, prompts))
    result = {
        "text": texts[0],
        "tokens": answers[0],
        "answers": [{"text": each, "tokens": tokens} for each, tokens in zip(texts, answers, strict=True)],
        "prompt_tokens": prompt_tokens,
        "prefill_seconds": (times[1] if made else time.perf_counter()) - times[0],
        "tokens_per_second": (made - sum(map(bool, answers))) / (times[-1] - times[1]) if len(times) > 2 else None,
        "device": generator.device,
        "cache": generator.cache,
        "cuda_graph": generator.replays,
    }
    if args.json:
        terminal.print_json(result)
        return 0
    speed = f" at {result['tokens_per_second']:.1f} a second" if len(times) > 2 else ""
    summary = f"{prompt_tokens} prompt tokens in {result['prefill_seconds']:.2f} s, then {made} tokens{speed}"
    advice = "" if our_nodes(model) else "; this model is not fused yet"
    terminal.say(f"[{summary}; {generator.device}, cache {generator.cache}{advice}]", "dim", stderr=True)
    return 0


def _messages(args: argparse.Namespace) -> list[str]:
    if args.prompts and args.prompt is not None:
        raise InputError("give a prompt or --prompts, not both")
    if args.prompts:
        return [line for line in read_text(args.prompts).split("\n") if line.strip()]
    return [_read_prompt() if args.prompt is None else args.prompt]


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("give a prompt, as an argument or on standard input")
    return decode(sys.stdin.buffer.read(), "the prompt on standard input").removesuffix("\n")


def _load(model: ModelSource, prompts: list[list[int]], args: argparse.Namespace) -> Generator:
    capacity = max(map(len, prompts)) + args.max_new_tokens
    load = functools.partial(Generator, model, capacity=capacity, threads=args.threads, batched=len(prompts) > 1)
    if args.device is None and CUDA_PROVIDER in onnxruntime().get_available_providers():
        try:
            return load(device="cuda")
        except InputError as error:
            terminal.warn(f"using the CPU: {error}")
    return load(device=args.device or "cpu")
