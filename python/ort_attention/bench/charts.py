"""Benchmark results as a bar chart."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ort_attention.bench.model import Comparison
from ort_attention.errors import InputError
from ort_attention.files import Transaction

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"original": "#9aa5b1", "fused": "#1f6feb"}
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
        raise InputError("--plot needs matplotlib; run 'pip install matplotlib'") from error
    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, title: str, path: Path) -> None:
    figure.suptitle(title, parse_math=False, wrap=True)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower(), dpi=130)
    with Transaction() as transaction:
        transaction.add_bytes(picture.getvalue(), path)


def _suffix(threads: int, comparisons: Sequence[Comparison]) -> str:
    return f"\n{threads} thr." if len({each.threads for each in comparisons}) > 1 else ""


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
        axes.set_xticks(places, [f"{c.tokens:,}" + _suffix(c.threads, comparisons) for c in shown])
        axes.set(title=_TITLES[phase], xlabel="tokens")
        axes.margins(y=0.12)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    _save(figure, title, path)


def draw_speedups(rows: Sequence[tuple[str, Mapping[str, float]]], title: str, path: Path) -> None:
    """For each labelled row, one bar for our speed-up over each of its peers."""
    figure = _figure(8.5, 1.6 + 0.14 * sum(len(ratios) + 0.7 for _, ratios in rows))
    axes = figure.subplots()
    peers = list(dict.fromkeys(peer for _, ratios in rows for peer in ratios))
    top, ticks, bars = 0.0, [], {}
    for _, ratios in rows:
        for offset, (peer, ratio) in enumerate(ratios.items()):
            bars[peer] = axes.barh(top + offset, ratio - 1, 0.9, left=1, color=f"C{peers.index(peer)}")
            axes.bar_label(bars[peer], [f"{ratio:.2f}"], padding=2, fontsize=7)
        ticks.append(top + (len(ratios) - 1) / 2)
        top += len(ratios) + 0.7
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.set_yticks(ticks, [label for label, _ in rows], fontsize=8)
    axes.set(xlabel="the peer's time over ours (right of the line, ort-attention is faster)", ylim=(top - 0.5, -1.2))
    if bars:
        figure.legend([bar[0] for bar in bars.values()], bars, loc="outside lower center", ncols=4, frameon=False)
    _save(figure, title, path)
