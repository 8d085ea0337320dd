"""`ort-attention bench`: a model before and after fusing, or our CPU operators against their peers."""

from __future__ import annotations

import argparse
from pathlib import Path

from ort_attention.bench import charts, machine
from ort_attention.bench.model import Comparison, ModelBench
from ort_attention.bench.operators import PEERS, Result, measure
from ort_attention.bench.shapes import SYNTAX, Shape
from ort_attention.bench.table import GROUPS
from ort_attention.cli import bench_report, options, terminal
from ort_attention.errors import InputError

_DEFAULT_LENGTHS = (128, 512, 2048)
_DEFAULT_GROUPS = ("prefill", "decode", "sparse", "rotary", "small")
_MOST_TOKENS = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """examples:
  ort-attention bench smollm2 --lengths 128 1024 4096 --plot speed.png
  ort-attention bench
  ort-attention bench --shape "s2048 h28/4 d128" --shape "t8192 h28/4 d128 int8"
  ort-attention bench --groups prefill decode --threads 1 4 16"""
    parser.add_argument("model", nargs="?", type=Path, help="an unfused model; without one, the operators are timed")
    lengths = " ".join(map(str, _DEFAULT_LENGTHS))
    tokens, threads = options.number(int, 1, _MOST_TOKENS), options.number(int, 1, 1024)
    parser.add_argument("--lengths", nargs="+", type=tokens, metavar="N", help=f"a model's tokens; default: {lengths}")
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


def run(args: argparse.Namespace) -> int:
    if args.model and (args.shape or args.groups or args.peers is not None):
        raise InputError("--shape, --groups and --peers time the operators alone; leave them or the model out")
    if args.lengths and not args.model:
        raise InputError("--lengths needs a model; for the operators alone, use --shape")
    if args.plot:
        charts.check_path(args.plot)
    threads = list(dict.fromkeys(args.threads or [machine.cores()]))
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


def _run_model(args: argparse.Namespace, thread_counts: list[int], host: dict[str, str]) -> None:
    comparisons: list[Comparison] = []
    with terminal.progress() as progress:
        progress("fusing and verifying")
        bench = ModelBench(args.model)
        for threads in thread_counts:
            lengths = sorted(set(args.lengths or _DEFAULT_LENGTHS))
            comparisons += bench.compare(lengths, threads, args.seconds, progress)
    if not comparisons:
        raise InputError(f"the original does not run at any of these lengths: {next(iter(bench.skipped.values()))}")
    for tokens, reason in bench.skipped.items():
        terminal.warn(f"the original does not run at {tokens} tokens: {reason}")
    layers = {"fused": len(bench.report.fused), "left": len(bench.report.left)}
    if args.json:
        summary = {"machine": host, "model": str(args.model), "layers": layers, "skipped": bench.skipped}
        terminal.print_json(summary | {"results": bench_report.model_json(comparisons)})
    else:
        bench_report.print_machine(host)
        fused = [layer.fused for layer in bench.report.layers if layer.kind == "attention"]
        terminal.say(f"{args.model}: {sum(fused)} of {len(fused)} attention layers fused")
        bench_report.print_model(comparisons)
    if args.plot:
        charts.draw_model(comparisons, terminal.clean(f"{args.model.name} on {host['cpu']}"), args.plot)
