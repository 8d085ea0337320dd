"""Writes a run into the docs.

A page asks for a table with the line `<!-- table cuda prefill decode -->`, which names a device and some groups, and
for a chart with `<!-- chart cuda gpu.png prefill decode -->`. What follows, up to `<!-- end -->`, is replaced by any
run that holds each of those groups.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.report import speedup
from benchmarks.rows import TITLES, Record
from ort_attention.bench import charts

PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/performance.md")]
_BLOCK = re.compile(r"(<!-- (table|chart) (\w+) (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_PARTS = ("optimised", "packed", "skipping")  # too much detail for a page


def _peers(records: Sequence[Record]) -> list[str]:
    return [peer for peer in TITLES if peer not in _PARTS and any(speedup(record, peer) for record in records)]


def _cell(record: Record, peer: str) -> str:
    if not (ratio := speedup(record, peer)):
        return "-"
    text = f"{ratio:.0%}" if peer == "limit" else f"{ratio:.2f}"
    missed = [target for target in record["targets"] if target["name"] == f"ours/{peer}" and not target["met"]]
    wanted = "".join(f" ({t['at_least']:.0%})" if peer == "limit" else f" ({t['at_least']:.3g})" for t in missed)
    return f"**{text}**{wanted}" if missed else text


def table(run: Record, records: Sequence[Record]) -> str:
    """Each peer's time over ours. A missed target is bold, and followed by the target."""
    peers, in_microseconds = _peers(records), any(0 < r["results"]["ours"].get("us", 0) < 1e3 for r in records)
    unit, scale = ("µs", 1) if in_microseconds else ("ms", 1e-3)

    def ours(record: Record) -> str:
        if not (time := record["results"]["ours"].get("us", 0) * scale):
            return "failed"
        return f"{time:,.0f}" if time >= 100 else f"{time:#.3g}"

    lines = [[records[0]["dtype"], f"ours, {unit}", *(TITLES[peer] for peer in peers)], ["---"] * (2 + len(peers))]
    lines += [[record["name"], ours(record), *(_cell(record, peer) for peer in peers)] for record in records]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{run['machine']['description']}.\n"


def draw_chart(run: Record, records: Sequence[Record], path: Path) -> None:
    peers = [peer for peer in _peers(records) if peer != "limit"]
    rows = [(r["name"], {TITLES[peer]: ratio for peer in peers if (ratio := speedup(r, peer))}) for r in records]
    charts.draw_speedups(rows, run["machine"]["description"], path)


def _block(run: Record, page: Path, found: re.Match[str]) -> str:
    opening, kind, device, words, closing = found.groups()
    groups = words.split()
    picture = groups.pop(0) if kind == "chart" else ""
    records = [record for group in groups for record in run["rows"] if record["group"] == group]
    if device != run["device"] or {record["group"] for record in records} != set(groups):
        return found[0]
    records = [record for record in records if record["dtype"] == records[0]["dtype"]]
    if kind == "table":
        return f"{opening}{table(run, records)}{closing}"
    draw_chart(run, records, page.parent / picture)
    return f"{opening}![Each peer's time over ours]({picture})\n{closing}"


def publish(run: Record, pages: Sequence[Path]) -> None:
    for page in pages:
        page.write_text(_BLOCK.sub(partial(_block, run, page), page.read_text()))
