"""Turns times into ratios and verdicts, and shows them as text."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from benchmarks.rows import Mean, Record, Results, Row
from ort_attention.bench.shapes import Shape
from ort_attention.bench.timing import Timing

# Another build or setting of ours is there to be compared with: this much slower than it counts as noise.
_NOISE = 0.97


def timed(timing: Timing) -> Record:
    return {"us": timing.milliseconds * 1e3, "spread": timing.spread}


def _microseconds(record: Record, name: str) -> float | None:
    return record["results"].get(name, {}).get("us")


def speedup(record: Record, peer: str, subject: str = "ours") -> float | None:
    theirs, ours = _microseconds(record, peer), _microseconds(record, subject)
    return theirs / ours if theirs and ours else None


def _target(name: str, value: float | None, at_least: float) -> Record:
    """`met` is None when either side has no time."""
    return {"name": name, "value": value, "at_least": at_least, "met": None if value is None else value >= at_least}


def make_record(row: Row, dtype: str, results: Results) -> Record:
    record: Record = {"group": row.group, "name": row.name, "dtype": dtype, "results": results}
    record["read_share"] = row.read_share
    if isinstance(shape := row.shape, Shape):
        record |= {"flops": shape.flops(), "bytes": shape.traffic(dtype if shape.dtype == "float32" else shape.dtype)}
    record["targets"] = [
        _target(f"{goal.subject}/{goal.peer}", speedup(record, goal.peer, goal.subject), goal.speedup)
        for goal in row.goals
        if goal.speedup and {goal.peer, goal.subject} <= set(results)
    ]
    return record


def overall_targets(run: Record, means: Sequence[Mean], variants: Sequence[str] = ()) -> list[Record]:
    """The targets that depend on more than one row."""
    records, targets = run["rows"], []
    groups = dict.fromkeys(record["group"] for record in records)
    for dtype in dict.fromkeys(record["dtype"] for record in records):
        for mean in (*means, *(Mean(group, variant, _NOISE) for variant in variants for group in groups)):
            ratios = [speedup(r, mean.peer) for r in records if (r["group"], r["dtype"]) == (mean.group, dtype)]
            if measured := [ratio for ratio in ratios if ratio]:
                name = f"{dtype} {mean.group}: geometric mean of {len(measured)} rows over {mean.peer}"
                targets.append(_target(name, statistics.geometric_mean(measured), mean.speedup))
    rates = [
        record["bytes"] / result["us"] / 1e3
        for record in records
        if record["group"] == "decode"
        for result in record["results"].values()
        if "us" in result
    ]
    best = max([run["machine"].get("read_gbs", 0), *rates])
    for record in records:
        if record["read_share"] and (ours := _microseconds(record, "ours")):
            name = f"{record['dtype']} {record['name']}: share of the best read seen, {best:.0f} GB/s"
            targets.append(_target(name, record["bytes"] / ours / 1e3 / best, record["read_share"]))
    return targets


def heading(run: Record) -> str:
    lines = [run["machine"].get(key) for key in ("description", "limits")]
    legend = "Microseconds a call: ours and its rate, then each other contender and (its time over ours)."
    return "\n".join(filter(None, [*lines, legend]))


def target_text(target: Record) -> str:
    if target["met"] is None:
        return f"{target['name']} unmeasured"
    return f"{target['name']} {target['value']:.2f} {'>=' if target['met'] else 'MISSED'} {target['at_least']:.2f}"


def _rate(record: Record, microseconds: float) -> str:
    if "flops" not in record:
        return ""
    work, unit = (record["flops"], "GF") if record["flops"] >= 8 * record["bytes"] else (record["bytes"], "GB")
    return f"{work / microseconds / 1e3:7,.0f} {unit}/s"


def row_lines(record: Record) -> str:
    cells = [f"{record['name']:<38}"]
    if ours := _microseconds(record, "ours"):
        cells.append(f"{ours:9.1f} {_rate(record, ours)}")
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
