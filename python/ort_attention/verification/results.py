"""The outcome of a verification, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from ort_attention.verification.compare import Difference


@dataclass(frozen=True)
class Check:
    """One set of inputs, given to both models."""

    scope: str  # "layers", "model", "cache" or "pages"
    name: str
    passed: bool
    error: float | None  # the worst output's largest difference over its largest value, unless `detail` says more
    tolerance: float
    output: str
    detail: str | None
    layer: int | None = None  # the attention layer, counted from 0, that `output` comes from, where that is known

    @classmethod
    def of(cls, scope: str, name: str, found: Difference, tolerance: float) -> Check:
        error = None if found.detail else found.error
        return cls(scope, name, found.error <= tolerance, error, tolerance, found.output, found.detail)

    def describe(self) -> str:
        found = self.detail or f"'{self.output}' is off by {self.error:.2g}, with {self.tolerance:.2g} allowed"
        return f"{'' if self.layer is None else f'in attention layer {self.layer}, '}{found} ({self.name})"


@dataclass
class Verification:
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be checked, and why
    unfinished: bool = False  # whether calls are missing that "equal" stands for

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def status(self) -> Literal["equal", "different", "unverified"]:
        return "different" if self.failures else "equal" if self.checks and not self.unfinished else "unverified"

    @property
    def first_failure(self) -> Check:
        """The one in the earliest layer."""
        return min(self.failures, key=lambda check: math.inf if check.layer is None else check.layer)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def give_up(self, why: str) -> None:
        self.note(why)
        self.unfinished = True
