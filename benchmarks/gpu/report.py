"""Turns times into ratios and verdicts, and shows them as a table or a chart."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from benchmarks.gpu.rows import MEAN_OVER_CUDNN, PEERS, Row

Record = dict[str, Any]


def _microseconds(record: Record, name: str) -> float | None:
    return record["results"].get(name, {}).get("us")


def speedup(record: Record, peer: str, subject: str = "ours") -> float | None:
    theirs, ours = _microseconds(record, peer), _microseconds(record, subject)
    return theirs / ours if theirs and ours else None


def _target(name: str, value: float | None, at_least: float) -> Record:
    """`met` is None when either side has no time."""
    return {"name": name, "value": value, "at_least": at_least, "met": None if value is None else value >= at_least}


def make_record(row: Row, dtype: str, results: Record) -> Record:
    record: Record = {"group": row.group, "name": row.name, "dtype": dtype, "results": results}
    record |= {
        "read_share": row.read_share,
        "flops": row.shape.flops(),
        "bytes": row.shape.traffic(dtype),
    }
    record["targets"] = [
        _target(f"{goal.subject}/{goal.peer}", speedup(record, goal.peer, goal.subject), goal.speedup)
        for goal in row.goals
        if goal.speedup and {goal.peer, goal.subject} <= set(results)
    ]
    return record


def overall_targets(machine: Record, records: list[Record]) -> list[Record]:
    """The targets that depend on more than one row."""
    targets = []
    for dtype in dict.fromkeys(record["dtype"] for record in records):
        for group, at_least in MEAN_OVER_CUDNN.items():
            ratios = [speedup(r, "cudnn") for r in records if (r["group"], r["dtype"]) == (group, dtype)]
            if measured := [ratio for ratio in ratios if ratio]:
                name = f"{dtype} {group}: geometric mean of {len(measured)} rows over cuDNN"
                targets.append(_target(name, statistics.geometric_mean(measured), at_least))
    rates = [
        record["bytes"] / result["us"] / 1e3
        for record in records
        if record["group"] == "decode"
        for result in record["results"].values()
        if "us" in result
    ]
    best = max([machine["read_gbs"], *rates])
    for record in records:
        if record["read_share"] and (ours := _microseconds(record, "ours")):
            name = f"{record['dtype']} {record['name']}: share of the best read seen, {best:.0f} GB/s"
            targets.append(_target(name, record["bytes"] / ours / 1e3 / best, record["read_share"]))
    return targets


def machine_line(machine: Record) -> str:
    return (
        "{device}, onnxruntime {onnxruntime}, torch {torch}, cuDNN {cudnn}: matmul {matmul_tflops:.0f} TFLOP/s, "
        "read {read_gbs:.0f} GB/s, copy {copy_gbs:.0f} GB/s\n"
        "Microseconds a node: ours and its rate, then each other contender and (its time over ours)."
    ).format(**machine)


def target_text(target: Record) -> str:
    if target["met"] is None:
        return f"{target['name']} unmeasured"
    return f"{target['name']} {target['value']:.2f} {'>=' if target['met'] else 'MISSED'} {target['at_least']:.2f}"


def row_lines(record: Record) -> str:
    cells = [f"{record['name']:<38}"]
    if ours := _microseconds(record, "ours"):
        compute_bound = record["flops"] > 100 * record["bytes"]
        rate = (
            f"{record['flops'] / ours / 1e6:4.0f} TF/s"
            if compute_bound
            else f"{record['bytes'] / ours / 1e3:4.0f} GB/s"
        )
        cells.append(f"{ours:7.1f} {rate}")
    for name, result in record["results"].items():
        if name != "ours" and "us" in result:
            cells.append(f"{name} {result['us']:.1f}" + (f" ({result['us'] / ours:.2f})" if ours else ""))
        elif "error" in result and "us" not in result:
            cells.append(f"{name} is right to {result['error']:.1e}")
    unmet = [target_text(target) for target in record["targets"] if not target["met"]]
    cells.append("; ".join(unmet) or "met" * bool(record["targets"]))
    # The end of ONNX Runtime's messages is their informative part.
    failures = [
        f"    {name} failed: {' '.join(result['failure'].split())[-160:]}"
        for name, result in record["results"].items()
        if "failure" in result
    ]
    return "\n".join(["  ".join(cells).rstrip(), *failures])


def summary(run: Record) -> str:
    verdicts = [target["met"] for holder in (run, *run["rows"]) for target in holder["targets"]]
    counts = f"{verdicts.count(True)} targets met, {verdicts.count(False)} missed, {verdicts.count(None)} unmeasured"
    return "\n".join([*map(target_text, run["targets"]), counts])


def draw_chart(run: Record, path: Path) -> None:
    """One bar for each peer of each row of the first type in the run: its time over ours."""
    from matplotlib.figure import Figure

    labels = {"ort": "ONNX Runtime", "cudnn": "cuDNN", "flash": "FlashAttention-2", "unfused": "unfused graph"}
    dtype = run["rows"][0]["dtype"]
    rows = [
        (record["name"], ratios)
        for record in run["rows"]
        if record["dtype"] in (dtype, "float32")
        and (ratios := {peer: ratio for peer in labels if (ratio := speedup(record, peer))})
    ]
    height = sum(len(ratios) + 0.7 for _, ratios in rows)
    figure = Figure(figsize=(8.5, 1.3 + 0.14 * height), layout="constrained")
    axes = figure.subplots()
    top, ticks, bars = 0.0, [], {}
    for _, ratios in rows:
        for offset, (peer, ratio) in enumerate(ratios.items()):
            bars[peer] = axes.barh(top + offset, ratio - 1, 0.9, left=1, color=f"C{PEERS.index(peer)}")
            axes.bar_label(bars[peer], [f"{ratio:.2f}"], padding=2, fontsize=7)
        ticks.append(top + (len(ratios) - 1) / 2)
        top += len(ratios) + 0.7
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.set_yticks(ticks, [name for name, _ in rows], fontsize=8)
    axes.set_ylim(top - 0.5, -1.2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("the peer's time over ours (right of the line, ort-attention is faster)")
    axes.set_title(f"{run['machine']['device']}, {dtype}")
    figure.legend(
        [bar[0] for bar in bars.values()], [labels[peer] for peer in bars], loc="outside lower center", ncols=4
    )
    figure.savefig(path, dpi=130)
