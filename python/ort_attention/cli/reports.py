"""Shows what was fused and what was verified, as tables and as JSON."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from ort_attention.cli import terminal
from ort_attention.passes.report import Change, Layer, Premise, Report
from ort_attention.verification import Verification

_LAYER_FIELDS = ("name", "kind", "fused", "operator", "absorbed", "notes", "premises", "reason", "hint")


def report_json(report: Report) -> dict[str, Any]:
    return {
        "fused": len(report.fused),
        "left": len(report.left),
        "already_fused": report.already_fused,
        "safe_in_place": report.in_place,
        "not_in_place_because": report.in_place_reason,
        "not_in_place_hint": report.in_place_hint,
        "static_cache": report.static_cache,
        "layers": [{field: getattr(layer, field) for field in _LAYER_FIELDS} for layer in report.layers],
        "changes": [dataclasses.asdict(change) for change in report.changes],
    }


def verification_json(verification: Verification) -> dict[str, Any]:
    return {"status": verification.status, **dataclasses.asdict(verification)}


def print_report(report: Report) -> None:
    """Layers with the same outcome share a row."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, layer in enumerate(report.layers):
        groups.setdefault(_without_names(_outcome(layer)), []).append(index)
    if groups:
        rows = [(_ranges(indices), *_outcome(report.layers[indices[0]], len(indices))) for indices in groups.values()]
        terminal.print_table(("layers", "now", "absorbed, or why not"), rows)
        terminal.say(f"Fused {len(report.fused)} of {len(report.layers)}.", "yellow" if report.left else "green")
    elif report.already_fused:
        terminal.say(f"Already fused ({report.already_fused} nodes).")
    else:
        terminal.say("No attention was found.", "yellow")
    for premise in Premise:
        if indices := [index for index, layer in enumerate(report.layers) if premise in layer.premises]:
            terminal.say(f"Assumed in layers {_ranges(indices)}: {premise}.")
    print_changes(report.changes)
    if report.in_place:
        terminal.say("The cache may be bound in place.")
    elif report.in_place_reason and report.fused:
        terminal.say(f"The cache is not safe in place: {report.in_place_reason}. So {report.in_place_hint}.", "yellow")


def _outcome(layer: Layer, alike: int | None = None) -> tuple[str, str]:
    """With `alike`, the number of layers that this one stands for, a layer that was left is named."""
    if layer.operator:
        return layer.operator, "; ".join([", ".join(layer.absorbed) or "attention", *layer.notes])
    name = "" if alike is None else f"{layer.name}{f' and {alike - 1} more' * (alike > 1)}: "
    return "left alone", f"{name}{layer.reason}; {layer.hint}"


def _without_names(texts: Sequence[str]) -> tuple[str, ...]:
    """Layers are alike if only the nodes and values that are quoted differ."""
    return tuple(re.sub(r"(?<!\w)'[^']*'", "''", text) for text in texts)


def print_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        text = "; ".join(filter(None, [change.summary, change.hint]))
        terminal.say(f"{text[:1].upper()}{text[1:]}.")


def _ranges(indices: Sequence[int]) -> str:
    members = set(indices)
    starts, ends = ([index for index in indices if index + side not in members] for side in (-1, 1))
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def print_checks(verification: Verification) -> None:
    rows = [
        (
            c.scope,
            c.name,
            "-" if c.error is None else f"{c.error:.1e}",
            f"{c.tolerance:.0e}",
            "ok" if c.passed else "DIFFERS",
        )
        for c in verification.checks
    ]
    terminal.print_table(("of", "call", "error", "allowed", ""), rows)


def print_verdict(verification: Verification) -> None:
    checks, failures = verification.checks, verification.failures
    if verification.status == "unverified":
        so_far = f", although {len(checks)} checks passed" * bool(checks)
        terminal.say(f"Unverified{so_far}: {'; '.join(verification.notes)}.", "yellow")
        return
    if failures:
        terminal.say(
            f"Different in {len(failures)} of {len(checks)} checks: {verification.first_failure.describe()}.", "red"
        )
    else:
        largest = max(check.error or 0 for check in checks)
        terminal.say(f"Equal in {len(checks)} checks; the largest relative error is {largest:.1e}.", "green")
    for note in verification.notes:
        terminal.say(f"Note: {note}.")
