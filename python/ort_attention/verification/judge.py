"""Gives both models the same inputs and judges the outputs. Asks for a second opinion before it objects."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from ort_attention.analysis.signature import Role, Signature
from ort_attention.files.tensors import weight_bytes
from ort_attention.graph.reading import all_nodes
from ort_attention.graph.stamp import is_safe_in_place
from ort_attention.verification.compare import (
    Arrays,
    Difference,
    Limit,
    default_tolerance,
    has_answer,
    largest_difference,
    precisions,
)
from ort_attention.verification.feeds import Feeds
from ort_attention.verification.results import Check
from ort_attention.verification.runners import ReferenceRunner, RunError, Runner

_EVALUATOR_BYTES = 64 << 20
_NOISE_FACTOR = 20  # two samples of the same rounding noise can be far apart

_Verdict = tuple[Difference | None, float]  # and the tolerance that applies to it


class Judge:
    def __init__(self, original: ir.Model, candidate: ir.Model, limit: Limit, tolerance: float | None) -> None:
        self._whole = limit != Limit.LAYERS
        self.scope = "model" if self._whole else "layers"
        first, second = precisions(original), precisions(candidate)
        self._is_half = bool(first & second & {"float16", "bfloat16"})

        # ONNX Runtime loads hardly any bfloat16 graph on the CPU.
        self._wide = Runner(original, widen=True), Runner(candidate, widen=True)
        evaluator = ReferenceRunner(original) if weight_bytes(original) < _EVALUATOR_BYTES else None
        self.plain = Runner(original)
        self.original = _first_loaded(self.plain, self._wide[0] if len(first) > 1 else None, evaluator)
        may_widen = "bfloat16" in second or self.original is self._wide[0]
        self.candidate = _first_loaded(Runner(candidate, optimize=self._whole), self._wide[1] if may_widen else None)
        self._optimized = Runner(original, optimize=True)
        standard = any(not n.domain and n.op_type in ("Attention", "RotaryEmbedding") for n in all_nodes(original))
        self._evaluator = evaluator if standard else None

        types = first | second
        if (self.original, self.candidate) == self._wide and "bfloat16" in first & second:
            types = types - {"bfloat16"} | {"float16"}  # of bfloat16, only the rounding of constants is left
        self.tolerance = default_tolerance(types, limit) if tolerance is None else tolerance
        self._most = default_tolerance(types, Limit.AFTER_LAYERS) if tolerance is None else tolerance
        self.ignored = quantised_presents(self.original.signature) | quantised_presents(self.candidate.signature)
        self._in_place = is_safe_in_place(candidate) and _can_run_both_ways(self.candidate.signature)
        self.refusal = ""  # the first reason that the original gave for not running
        self.unanswered = set(self.original.signature.outputs) - self.ignored  # so far only NaN, or no tensor
        self.output_bytes = 0  # of the original's last answer

    def compare(self, feeds: Feeds, *, in_place_too: bool) -> list[Check]:
        """Empty if the original gives no answer to compare with."""
        expected = self._try(self.original, feeds) or self._try(self._evaluator, feeds)
        self.output_bytes = sum(array.nbytes for array in expected.values())
        self.unanswered -= {name for name in self.unanswered & expected.keys() if has_answer(expected[name])}
        if not expected:
            return []
        checks = []
        for in_place in (False, True) if in_place_too and self._in_place else (False,):
            found, tolerance = self._judge(expected, feeds, in_place)
            if found:
                checks.append(Check.of(self.scope, feeds.name + ", in place" * in_place, found, tolerance))
        return checks

    def _try(self, runner: Runner | None, feeds: Feeds) -> Arrays:
        try:
            outputs = runner.run(feeds.arrays) if runner else {}
        except RunError as error:
            self.refusal = self.refusal or str(error)
            return {}
        return {name: array for name, array in outputs.items() if name not in self.ignored}

    def _judge(self, expected: Arrays, feeds: Feeds, in_place: bool) -> _Verdict:
        try:
            actual = self.candidate.run(feeds.arrays, in_place=in_place)
        except RunError as error:
            return Difference(math.inf, "", f"the second model fails: {error}"), self.tolerance
        found = largest_difference(expected, actual, feeds.real)
        if found and found.error > self.tolerance:
            for other, tolerance in self._second_opinions(expected, actual, found, feeds, in_place):
                if other and other.error <= tolerance:
                    return other, tolerance
        return found, self.tolerance

    def _second_opinions(
        self, expected: Arrays, actual: Arrays, found: Difference, feeds: Feeds, in_place: bool
    ) -> Iterator[_Verdict]:
        # ONNX Runtime gets some standard attention nodes wrong.
        yield largest_difference(self._try(self._evaluator, feeds), actual, feeds.real), self.tolerance
        if not self._whole:
            return
        # Its optimiser changes the order of roundings, which shows how much this model magnifies them.
        optimized = self._try(self._optimized, feeds)
        yield largest_difference(optimized, actual, feeds.real), self.tolerance
        if optimized and (noise := largest_difference(expected, optimized, feeds.real)):
            yield found, min(_NOISE_FACTOR * noise.error, self._most)
        # In 16 bits, rounding alone can send a token to another expert. Float32 copies tell that from a fault.
        if self._is_half and math.isfinite(found.error):
            try:
                wide = self._wide[1].run(feeds.arrays, in_place=in_place)
            except RunError:
                return
            yield largest_difference(self._try(self._wide[0], feeds), wide, feeds.real), self.tolerance / 2


def _first_loaded(first: Runner, *others: Runner | None) -> Runner:
    return next((runner for runner in (first, *others) if runner and not runner.load_error), first)


def _can_run_both_ways(signature: Signature) -> bool:
    """A static cache is always in place, and a cache with no mask to give its length never is."""
    mask = signature.find(Role.MASK)
    paired = bool(signature.pasts) and all(past.present for past in signature.pasts)
    return paired and mask is not None and len(mask.dims) == 2 and not signature.find(Role.USED_LENGTH)


def quantised_presents(signature: Signature) -> set[str | None]:
    return {past.present for past in signature.pasts if past.dtype.bitwidth <= 8}
