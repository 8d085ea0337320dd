"""What a rewrite did, as plain data. Names in it come from the model: treat them as untrusted text."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field


class Premise(enum.StrEnum):
    """What a proof may take for granted."""

    LOW_OFFSETS = "an offset of -10,000 or lower hides its key"
    BINARY_MASK = "the mask holds only 0 and 1, which the model checks when it runs"
    EMPTY_ROWS = "a query that sees no key gives zeros"


@dataclass(frozen=True)
class Layer:
    """One attention block, or one rotation that no attention node absorbed."""

    name: str  # of the node that it was found by
    kind: str = "attention"  # or "rotary"
    operator: str | None = None  # ours; None if the layer was left alone
    absorbed: tuple[str, ...] = ()  # such as "rotary", "cache", "causal", "window 4096", "padding"
    notes: tuple[str, ...] = ()  # what stays outside a fused node, and why
    reason: str | None = None  # why the layer was left alone
    hint: str | None = None  # what the user can do about that
    window: int | None = None  # keys that a query sees, itself included
    block_size: int | None = None
    max_length: int | None = None  # the most tokens that the original's mask allows, if it has a limit
    premises: tuple[Premise, ...] = ()  # those that the proof of its mask used

    @property
    def fused(self) -> bool:
        return self.operator is not None


@dataclass(frozen=True)
class Change:
    """Something that a pass did, or left undone, outside the attention layers."""

    kind: str  # what programs go by, such as "padding"
    summary: str  # a sentence for people, without its full stop
    count: int = 1  # the places that were rewritten; 0 if it was left undone
    hint: str | None = None  # what the user can do about it


@dataclass
class Report:
    layers: list[Layer] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    already_fused: int = 0  # our attention and rotary nodes that the model came with
    changed: bool = False
    in_place: bool = False  # whether each past and its present may be bound to one preallocated buffer
    in_place_reason: str | None = None  # if not, why; None also for a model without a cache
    in_place_hint: str | None = None  # what that costs, and what to do
    static_cache: bool = False  # whether the model takes LENGTH_INPUT
    static_cache_reason: str | None = None  # why not, if that was asked for

    def add(self, results: Sequence[Layer | Change]) -> None:
        self.layers += [result for result in results if isinstance(result, Layer)]
        self.changes += [result for result in results if isinstance(result, Change)]
        self.changed = self.changed or bool(self.fused) or any(change.count for change in self.changes)

    def did(self, kind: str) -> bool:
        return any(change.kind == kind and change.count for change in self.changes)

    @property
    def fused(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.fused]

    @property
    def left(self) -> list[Layer]:
        return [layer for layer in self.layers if not layer.fused]

    @property
    def windows(self) -> list[int]:
        return sorted({layer.window for layer in self.layers if layer.window})

    @property
    def block_sizes(self) -> list[int]:
        return sorted({layer.block_size for layer in self.layers if layer.block_size})

    @property
    def max_length(self) -> int | None:
        return min((layer.max_length for layer in self.layers if layer.max_length), default=None)


class Refusal(Exception):
    """Why a layer is left alone, and what the user can do."""

    def __init__(self, reason: str, hint: str = "nothing is needed: the layer runs as it did") -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint

    def about(self, name: str, kind: str = "attention") -> Layer:
        return Layer(name, kind, reason=self.reason, hint=self.hint)
