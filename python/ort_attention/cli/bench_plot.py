"""Benchmark results as a bar chart."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ort_attention.bench.model import Comparison
from ort_attention.bench.operators import Result
from ort_attention.cli.bench_report import PEER_TITLES
from ort_attention.cli.terminal import clean
from ort_attention.errors import InputError
from ort_attention.files import Transaction

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"original": "#9aa5b1", "fused": "#1f6feb", "ort": "#1f6feb", "unfused": "#9aa5b1", "plain": "#e08a1e"}
_TITLES = {"prefill": "Prefill: ms for the prompt", "decode": "Decode: ms for a token", "run": "ms for a run"}


def check_path(path: Path) -> None:
    """Called first, so that a long benchmark does not end in an error."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot must end in one of {', '.join(_FORMATS)}, but is '{path}'")
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"--plot must name a file in a folder that exists, but is '{path}'")
    _figure(1, 1)


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("--plot needs matplotlib; run 'pip install ort-attention[plot]'") from error
    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, title: str, path: Path) -> None:
    figure.suptitle(clean(title), parse_math=False, wrap=True)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower(), dpi=130)
    with Transaction() as transaction:
        transaction.add_bytes(picture.getvalue(), path)


def _suffix(threads: int, all_results: Sequence[Comparison] | Sequence[Result], separator: str) -> str:
    return f"{separator}{threads} thr." if len({result.threads for result in all_results}) > 1 else ""


def draw_model(comparisons: Sequence[Comparison], title: str, path: Path) -> None:
    phases = list(dict.fromkeys(comparison.phase for comparison in comparisons))
    figure = _figure(max(5.0 * len(phases), 0.9 * len(comparisons), 7), 4.2)
    for axes, phase in zip(figure.subplots(1, len(phases), squeeze=False)[0], phases, strict=True):
        shown = [comparison for comparison in comparisons if comparison.phase == phase]
        places = np.arange(len(shown))
        for name, shift in (("original", -0.2), ("fused", 0.2)):
            times = [getattr(comparison, name).milliseconds for comparison in shown]
            bars = axes.bar(places + shift, times, 0.38, label=name, color=_COLOURS[name])
        axes.bar_label(bars, [f"{comparison.speedup:.1f}x" for comparison in shown], padding=2, fontweight="bold")
        axes.set_xticks(places, [f"{c.tokens:,}" + _suffix(c.threads, comparisons, "\n") for c in shown])
        axes.set(title=_TITLES[phase], xlabel="tokens")
        axes.margins(y=0.12)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    _save(figure, title, path)


def draw_operators(results: Sequence[Result], title: str, path: Path) -> None:
    peers = [name for name in PEER_TITLES if any(name in result.ratios for result in results)]
    figure = _figure(9, 1.8 + len(results) * (0.15 + 0.15 * len(peers)))
    axes = figure.subplots()
    height = 0.8 / max(len(peers), 1)
    present = [[name for name in peers if name in result.ratios] for result in results]
    for name in peers:
        rows = [row for row, names in enumerate(present) if name in names]
        places = [row + (present[row].index(name) - (len(present[row]) - 1) / 2) * height for row in rows]
        speedups = [results[row].ratios[name] for row in rows]
        bars = axes.barh(places, speedups, height, label=PEER_TITLES[name], color=_COLOURS[name])
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), [f"{r.row.shape}{_suffix(r.threads, results, ', ')}" for r in results])
    axes.set(xlabel="our speed-up", ylim=(len(results) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=0.8)
    if peers:
        figure.legend(title="over", loc="outside lower center", ncols=len(peers), frameon=False)
    _save(figure, title, path)
