"""The time and memory that one verification may take."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_GIB = 1 << 30
_SECONDS, _SECONDS_PER_GIB = 50, 30
_CALL_BYTES = 3 * _GIB // 2
# A guessed size is given up much sooner: a model that needs a long input is not a tiny one.
_GUESS_BYTES, _GUESS_BYTES_PER_WEIGHT = 192 << 20, 16
_CGROUPS = Path("/sys/fs/cgroup")


class OverBudget(Exception):
    """A call was stopped, or not begun. That says nothing about the model."""


class Budget:
    def __init__(self, weight_bytes: int, seconds: float | None = None) -> None:
        self.seconds = _SECONDS + _SECONDS_PER_GIB * weight_bytes / _GIB if seconds is None else seconds
        self._deadline = time.monotonic() + self.seconds
        self.total_bytes = available_bytes() * 3 // 4  # for the loaded models and a call together
        self.call_bytes = min(_CALL_BYTES, self.total_bytes)
        self.guess_bytes = min(_GUESS_BYTES + _GUESS_BYTES_PER_WEIGHT * weight_bytes, self.call_bytes)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check_time(self) -> None:
        if self.seconds_left <= 0:
            raise OverBudget(f"the budget of {self.seconds:.3g} s ran out (--verify-seconds gives more)")


def available_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *_room_in_cgroups(Path("/proc/self/cgroup"), _CGROUPS)])


def _room_in_cgroups(membership: Path, root: Path) -> Iterator[int]:
    """A container's limit shows in no figure of the machine's. Cached files do not count as used."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, limit, used = (
            ("memory", "memory.limit_in_bytes", "total_rss") if controllers else ("", "memory.max", "anon")
        )
        group = PurePosixPath(name.lstrip("/"))
        for path in (root / folder / part for part in (group, *group.parents)):
            try:
                counts = dict(row.split() for row in (path / "memory.stat").read_text().splitlines())
                yield max(int((path / limit).read_text()) - int(counts.get(used, 0)), 0)
            except (OSError, ValueError):  # no such group in this container, or "max"
                continue
