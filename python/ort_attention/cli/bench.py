"""`ort-attention bench`: a model before and after fusing, or our CPU operators against their peers."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from ort_attention.analysis.signature import Axis
from ort_attention.bench import charts, machine
from ort_attention.bench.batches import Batch
from ort_attention.bench.model import Comparison, ModelBench
from ort_attention.bench.operators import PEERS, Result, measure
from ort_attention.bench.shapes import SYNTAX, Shape
from ort_attention.bench.table import GROUPS
from ort_attention.bench.trials import DECODE_STEPS
from ort_attention.cli import bench_report, options, reports, terminal
from ort_attention.errors import InputError
from ort_attention.files.text import read_text
from ort_attention.generation.text import Text, find_tokenizer
from ort_attention.passes.padding import KIND as PADDING
from ort_attention.runtime.sessions import DEVICES, check_cuda

_DEFAULT_LENGTHS = (128, 512, 2048)
_DEFAULT_GROUPS = ("prefill", "decode", "sparse", "rotary", "small")
_MOST_TOKENS = 1 << 20
_RAGGED_BATCH = 32
_MOST_TEXTS = 256
_FOR_MODELS = ("lengths", "texts", "tokenizer", "batch", "device", "skip_padding")


def _spread(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"\d+(-\d+)?", text):
        raise argparse.ArgumentTypeError(f"must be a length, or a range such as 8-256, not {text}")
    ends = [int(options.number(int, 1, _MOST_TOKENS)(end)) for end in text.split("-")]
    return min(ends), max(ends)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """examples:
  ort-attention bench smollm2 --lengths 128 1024 4096 --plot speed.png
  ort-attention bench minilm --batch 32 --lengths 8-256 --skip-padding
  ort-attention bench minilm --batch 32 --texts sentences.txt --device cuda
  ort-attention bench
  ort-attention bench --shape "s2048 h28/4 d128" --shape "t8192 h28/4 d128 int8"
  ort-attention bench --groups prefill decode --threads 1 4 16"""
    parser.add_argument("model", nargs="?", type=Path, help="an unfused model; without one, the operators are timed")
    lengths, threads = " ".join(map(str, _DEFAULT_LENGTHS)), options.number(int, 1, 1024)
    inputs = parser.add_mutually_exclusive_group()
    about = f"a model's tokens; 8-256 spreads a batch's entries over that range; default: {lengths}"
    inputs.add_argument("--lengths", nargs="+", type=_spread, metavar="N", help=about)
    inputs.add_argument("--texts", type=Path, metavar="FILE", help="one text a line, for the model's tokenizer")
    parser.add_argument("--tokenizer", type=Path, metavar="FOLDER", help="if tokenizer.json is not beside the model")
    batch = f"a model's entries in one call; default: 1, or {_RAGGED_BATCH} for texts or a range of lengths"
    parser.add_argument("--batch", type=options.number(int, 1, 1 << 16), metavar="N", help=batch)
    parser.add_argument("--device", choices=DEVICES, help="for a model; default: cpu")
    options.add_rewrites(parser)
    parser.add_argument("--shape", action="append", help=f"an operator call to time, made of: {SYNTAX}")
    parser.add_argument(
        "--groups",
        nargs="+",
        choices=[*GROUPS, "all"],
        metavar="NAME",
        help=f"rows of the table: {', '.join(GROUPS)} or all; default: the first {len(_DEFAULT_GROUPS)}",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="what to compare operators with; default: all")
    parser.add_argument("--threads", nargs="+", type=threads, metavar="N", help="default: one a core")
    seconds = options.number(float, 0, 3600)
    parser.add_argument("--seconds", type=seconds, default=0.5, help="for each timing; default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the result, as .png, .svg or .pdf")
    options.add_json(parser)
    options.add_hub(parser)


def run(args: argparse.Namespace) -> int:
    if args.model and (args.shape or args.groups or args.peers is not None):
        raise InputError("--shape, --groups and --peers time the operators alone; leave them or the model out")
    given = [name for name in _FOR_MODELS if getattr(args, name) is not None] + ["attention_only"] * args.attention_only
    if given and not args.model:
        raise InputError(f"--{given[0].replace('_', '-')} needs a model; for the operators alone, use --shape")
    if args.device == "cuda":
        check_cuda()
    if args.plot:
        charts.check_path(args.plot)
    threads = list(dict.fromkeys(args.threads or [machine.cores()]))
    args.path = args.model and options.one_model(args.model, args)
    (_run_model if args.model else _run_operators)(args, threads, machine.describe())
    return 0


def _run_operators(args: argparse.Namespace, thread_counts: list[int], host: dict[str, str]) -> None:
    groups = args.groups or (() if args.shape else _DEFAULT_GROUPS)
    shapes = [shape for name, group in GROUPS.items() if name in groups or "all" in groups for shape in group]
    shapes += map(Shape.parse, args.shape or ())
    peers = {name: peer for name, peer in PEERS.items() if args.peers is None or name in args.peers}
    results: list[Result] = []
    with terminal.progress() as progress:
        for threads in thread_counts:
            for shape in shapes:
                progress(f"{len(results) + 1} of {len(shapes) * len(thread_counts)}: {shape}")
                results.append(measure(shape, threads, peers, args.seconds))
    if args.json:
        terminal.print_json({"machine": host, "results": bench_report.operators_json(results)})
    else:
        bench_report.print_machine(host)
        bench_report.print_operators(results)
    if args.plot:
        charts.draw_speedups(bench_report.speedups(results), f"ort-attention on {host['cpu']}", args.plot)


def _read_texts(args: argparse.Namespace) -> list[list[int]]:
    """Those of a long file are taken at even steps."""
    if not (lines := [line for line in read_text(args.texts).split("\n") if line.strip()]):
        raise InputError(f"'{args.texts}' has no text")
    text, most = Text(args.tokenizer or find_tokenizer(args.path)), max(_MOST_TEXTS, args.batch or 0)
    return [text.encode(line) or [0] for line in lines[:: -(-len(lines) // most)]]


def _loads(args: argparse.Namespace, bench: ModelBench, texts: list[list[int]]) -> list[list[Batch]]:
    """What to time, within the sizes that the model takes. Lengths that were asked for are tried as they are."""
    width, fixed_batch = bench.fixed_size(Axis.NEW), bench.fixed_size(Axis.BATCH)
    if fixed_batch and args.batch not in (None, fixed_batch):
        raise InputError(f"--batch is {args.batch}, but this model takes only batches of {fixed_batch}")
    is_ragged = bool(texts) or any(shortest < longest for shortest, longest in args.lengths or ())
    size = fixed_batch or args.batch or (_RAGGED_BATCH if is_ragged else 1)
    if texts:
        most = width or bench.accepted_length(min(max(map(len, texts)), _MOST_TOKENS))
        texts = [text[:most] for text in texts]
        texts += (texts * size)[: -len(texts) % size] if fixed_batch else []
        return [[Batch.of_texts(texts[start : start + size], width) for start in range(0, len(texts), size)]]
    steps = DECODE_STEPS * bench.generates([Batch.spread(size, 1, 1)])
    spreads = args.lengths or [(max(bench.accepted_length(n + steps) - steps, 1),) * 2 for n in _DEFAULT_LENGTHS]
    if width:
        spreads = [(min(low, width), min(high, width)) if low < high else (width, width) for low, high in spreads]
    return [[Batch.spread(size, low, high, width)] for low, high in sorted(set(spreads), key=lambda ends: ends[::-1])]


def _run_model(args: argparse.Namespace, thread_counts: list[int], host: dict[str, str]) -> None:
    comparisons: list[Comparison] = []
    texts, device = _read_texts(args) if args.texts else [], args.device or "cpu"
    with terminal.progress() as progress:
        progress("fusing and verifying")
        bench = ModelBench(args.path, device, attention_only=args.attention_only, skip_padding=args.skip_padding)
        loads = _loads(args, bench, texts)
        progress("running ONNX Runtime's optimizer")
        bench.add_optimised()
        for threads in thread_counts:
            comparisons += bench.compare(loads, threads, args.seconds, progress)
    if not comparisons:
        raise InputError(f"the original does not run at any of these lengths: {next(iter(bench.skipped.values()))}")
    for tokens, reason in bench.skipped.items():
        terminal.warn(f"the original does not run at {tokens} tokens: {reason}")
    for reason in bench.absent.values():
        terminal.warn(f"ONNX Runtime's optimised file is left out: {reason}")
    layers = {"fused": len(bench.report.fused), "left": len(bench.report.left)}
    if args.json:
        summary = {"machine": host, "model": str(args.model), "layers": layers, "skipped": bench.skipped}
        summary |= {"device": device, "absent": bench.absent}
        terminal.print_json(summary | {"results": bench_report.model_json(comparisons)})
    else:
        bench_report.print_machine(host)
        fused = [layer.fused for layer in bench.report.layers if layer.kind == "attention"]
        terminal.say(f"{args.model}: {sum(fused)} of {len(fused)} attention layers fused, on {device}")
        if any(comparison.real < 1 for comparison in comparisons):
            reports.print_changes([change for change in bench.report.changes if change.kind == PADDING])
        bench_report.print_model(comparisons)
    if args.plot:
        charts.draw_model(comparisons, terminal.clean(f"{args.model.name} on {host['cpu']}"), args.plot)
