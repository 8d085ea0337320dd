"""Times a user's model as it is, after ONNX Runtime's optimizer and after fusing, once they gave the same answers."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ort_attention.analysis.decoder import check_decoder
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.api import fuse
from ort_attention.bench import trials
from ort_attention.bench.batches import Batch, real_share
from ort_attention.bench.optimizer import optimise
from ort_attention.bench.timing import Timing
from ort_attention.errors import InputError, describe_error
from ort_attention.files import as_model
from ort_attention.verification.feeds import FeedMaker, Step
from ort_attention.verification.limits import Limit, default_tolerance, precisions
from ort_attention.verification.sizes import Relations

_SIDE_STEP, _LONGEST_SIDE = 16, 1024


@dataclass(frozen=True)
class Comparison:
    phase: str  # "prefill" and "decode" for a text decoder, "run" for any other model
    tokens: int  # of the longest entry
    threads: int
    original: Timing
    fused: Timing
    optimised: Timing | None = None
    batch: int = 1
    real: float = 1.0  # the share of the tokens that are no padding

    @property
    def speedup(self) -> float:
        return self.original.milliseconds / self.fused.milliseconds


class ModelBench:
    def __init__(self, path: Path, device: str = "cpu", **options: Any) -> None:
        """`options` are those of `fuse`."""
        self._original, self._device = as_model(path), device
        self._signature, self._relations = Signature(self._original), Relations(self._original)
        fused = fuse(self._original, **options)
        if not fused.report.changed:
            reason = "is already fused; give the original" if fused.report.already_fused else "has nothing to fuse"
            raise InputError(f"'{path}' {reason}")
        self.report, self._models = fused.report, {"original": self._original, "fused": fused.model}
        self._tolerance = default_tolerance(precisions(self._original), Limit.AFTER_LAYERS)
        self.skipped: dict[int, str] = {}  # why the original does not run at a length
        self.absent: dict[str, str] = {}  # why a peer was left out

    def add_optimised(self) -> None:
        """Not for a model with a cache: the optimizer's files for those are made from the PyTorch model."""
        if not self._signature.pasts:
            try:
                self._models["optimised"] = optimise(self._original, self._device)
            except Exception as error:  # it asserts what it expects of a graph
                self.absent["optimised"] = describe_error(error)

    def fixed_size(self, axis: Axis) -> int | None:
        return self._signature.fixed_sizes().get(axis)

    def accepted_length(self, length: int) -> int:
        """The longest up to this one that the graph is not proved to refuse, as by its table of positions."""
        maker = FeedMaker(self._signature.inputs, self._signature.fixed_sizes())
        most = min(length, self.report.max_length or length)
        if self._signature.find(Role.TOKENS) is not None:
            sizes = range(1, most + 1)
            refused = bisect.bisect(sizes, False, key=lambda n: not self._relations.accepts(maker.shapes(Step(n))))
            return refused or most
        # An image's side may have to be a multiple of something, or one size exactly.
        sides = [most, *range(_SIDE_STEP, _LONGEST_SIDE + 1, _SIDE_STEP)]
        return next((side for side in sides if self._relations.accepts(maker.shapes(Step(side)))), most)

    def generates(self, batches: Sequence[Batch]) -> bool:
        """Whether these are timed as a prompt and the steps after it."""
        try:
            check_decoder(self._signature)
        except InputError:
            return False
        is_prompt = len(batches) == len(batches[0].lengths) == 1 and not batches[0].texts
        return is_prompt and bool(self._signature.pasts) and not self.fixed_size(Axis.NEW)

    def _trials(self, loads: Sequence[Sequence[Batch]], threads: int) -> dict[str, trials.Trial]:
        longest, made = max(batch.width for batches in loads for batch in batches), {}
        for name, model in self._models.items():
            try:
                if all(map(self.generates, loads)):
                    made[name] = trials.decoder(model, self._device, threads, longest)
                else:
                    made[name] = trials.whole_model(model, self._signature, self._device, threads)
            except Exception as error:
                if name != "optimised":
                    raise
                self.absent[name] = describe_error(error)
        return made

    def compare(
        self, loads: Sequence[Sequence[Batch]], threads: int, seconds: float, progress: Callable[[str], None]
    ) -> Iterator[Comparison]:
        """Each load is timed as the sum of its batches."""
        contenders = self._trials(loads, threads)
        for batches in loads:
            tokens = max(batch.width for batch in batches)
            progress(f"timing {tokens:,} tokens")
            try:
                timings, absent = trials.compare(contenders, batches, self._tolerance, seconds)
            except trials.OriginalFailed as error:
                self.skipped[tokens] = str(error)
                continue
            self.absent |= absent
            for phase in timings["original"]:
                each = {name: phases[phase] for name, phases in timings.items()}
                yield Comparison(
                    phase, tokens, threads, batch=len(batches[0].lengths), real=real_share(batches), **each
                )
