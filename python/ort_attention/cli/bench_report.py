"""Benchmark results as tables and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ort_attention.bench.model import Comparison
from ort_attention.bench.operators import Result
from ort_attention.bench.timing import Timing
from ort_attention.cli import terminal

PEER_TITLES = {"ort": "ORT", "unfused": "unfused", "plain": "plain"}
_LEGEND = "Milliseconds: the median, and after ± half the interquartile range. Every answer was checked first."


def _milliseconds(timing: Timing) -> str:
    value = timing.milliseconds
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _with_spread(timing: Timing) -> str:
    return _milliseconds(timing) + f" ±{timing.spread / 2:.0%}" * (timing.runs > 1)


def _peer_cell(result: Result, name: str) -> str:
    if name not in result.timings:
        return "-" if name in result.absent else ""
    return f"{_milliseconds(result.timings[name])} ({result.ratios[name]:.2f}x)"


def _limit_cell(result: Result) -> str:
    limit = result.limit
    return f"{result.ratios['limit']:.0%} of {limit['rate']:.0f} {limit['unit']}" if limit else ""


def _cells(result: Result, peers: Sequence[str]) -> list[str]:
    times = [_with_spread(result.timings["ours"]), *(_peer_cell(result, name) for name in peers)]
    return [str(result.shape), *times, _limit_cell(result)]


def print_machine(machine: dict[str, str]) -> None:
    terminal.say("{cpu}, {isa}; ort-attention {ort_attention} on ONNX Runtime {onnxruntime}".format(**machine), "bold")


def print_operators(results: Sequence[Result]) -> None:
    counts = list(dict.fromkeys(result.threads for result in results))
    first = {result.shape: result.timings["ours"] for result in results if result.threads == counts[0]}
    peers = [name for name in PEER_TITLES if any(name in r.timings or name in r.absent for r in results)]
    titles = [PEER_TITLES[name] for name in peers]
    for threads in counts:
        shown = [result for result in results if result.threads == threads]
        columns = [f"{threads} thread{'s' * (threads > 1)}", "ours", *titles, "limit"]
        rows = [_cells(result, peers) for result in shown]
        if threads != counts[0]:
            columns.append(f"against {counts[0]}")
            for cells, result in zip(rows, shown, strict=True):
                cells.append(f"{first[result.shape].milliseconds / result.timings['ours'].milliseconds:.1f}x")
        terminal.say("")
        terminal.print_table(columns, rows)
    terminal.say("")
    terminal.say(f"{_LEGEND} Our speed-up is in brackets.", "dim")
    if "plain" in peers:
        terminal.say("plain: ours in float32, with a contiguous cache and no window.", "dim")
    if any(result.absent for result in results):
        terminal.say("-: it refuses the call, or gives a wrong answer; --json says which.", "dim")


def speedups(results: Sequence[Result]) -> list[tuple[str, dict[str, float]]]:
    """The rows of a chart."""
    several = len({result.threads for result in results}) > 1
    return [
        (
            str(result.shape) + f", {result.threads} thr." * several,
            {title: result.ratios[name] for name, title in PEER_TITLES.items() if name in result.ratios},
        )
        for result in results
    ]


def operators_json(results: Sequence[Result]) -> list[dict[str, Any]]:
    return [
        {
            "shape": str(result.shape),
            "threads": result.threads,
            "timings": {name: dataclasses.asdict(timing) for name, timing in result.timings.items()},
            "ratios": result.ratios,
            "limit": result.limit,
            "targets": {},  # programs may still read this key
            "absent": result.absent,
        }
        for result in results
    ]


def _model_cells(each: Comparison) -> dict[str, str]:
    cells = {"phase": each.phase, "tokens": f"{each.tokens:,}", "threads": str(each.threads)}
    cells |= {"batch": str(each.batch), "real": f"{each.real:.0%}", "original": _with_spread(each.original)}
    cells |= {"optimised": _with_spread(each.optimised) if each.optimised else "-", "fused": _with_spread(each.fused)}
    best = min(timing.milliseconds for timing in (each.original, each.optimised) if timing)
    return cells | {"speed-up": f"{each.speedup:.2f}x", "over ORT's best": f"{best / each.fused.milliseconds:.2f}x"}


def print_model(comparisons: Sequence[Comparison]) -> None:
    rows = list(map(_model_cells, sorted(comparisons, key=lambda c: (c.threads, c.phase == "decode"))))
    has_peer, is_padded = any(c.optimised for c in comparisons), any(c.real < 1 for c in comparisons)
    shown = {"batch": any(c.batch > 1 for c in comparisons), "real": is_padded}
    shown |= {"optimised": has_peer, "over ORT's best": has_peer}
    columns = [name for name in rows[0] if shown.get(name, True)]
    terminal.say("")
    terminal.print_table(columns, ([row[name] for name in columns] for row in rows))
    terminal.say("")
    terminal.say(_LEGEND + " Decode is one token." * any(c.phase == "decode" for c in comparisons), "dim")
    if has_peer:
        terminal.say("optimised: by onnxruntime.transformers.optimizer.", "dim")


def model_json(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(comparison) | {"speedup": comparison.speedup} for comparison in comparisons]
