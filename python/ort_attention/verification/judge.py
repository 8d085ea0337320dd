"""Gives both models the same inputs and judges the outputs. Asks for a second opinion before it objects."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Role, Signature
from ort_attention.files.tensors import weight_bytes
from ort_attention.graph.operators import our_nodes
from ort_attention.graph.reading import all_nodes
from ort_attention.graph.stamp import is_safe_in_place
from ort_attention.verification.compare import Arrays, Difference, differences, has_answer
from ort_attention.verification.copies import KEY_MASK, float32_copy, with_key_masks
from ort_attention.verification.feeds import Feeds
from ort_attention.verification.host import RunError
from ort_attention.verification.isolate import PROBE
from ort_attention.verification.limits import Limit, Noise, floor, precisions_by_output
from ort_attention.verification.quantised import Codes
from ort_attention.verification.results import Check
from ort_attention.verification.runners import ReferenceRunner, Rig, Runner

_EVALUATOR_BYTES = 64 << 20
_OPTIMIZED_BYTES = 384 << 20  # ONNX Runtime's optimiser copies the weights, for each of up to three sessions
_SHARED_BYTES = 1 << 30  # each session maps the weights anew, so larger models are loaded one at a time
_HALF = {"float16", "bfloat16"}
# An output whose noise gives a limit this high cannot be compared. Zeros are off by 1; and what magnifies a rounding
# of float32 several thousand times, as the phase in a vocoder does, is chaotic, so that two samples bound no third.
_USELESS_LIMIT, _USELESS_IN_FLOAT32 = 1.0, 0.1


class _Verdict(NamedTuple):
    found: Difference
    tolerance: float

    @property
    def excess(self) -> float:
        return self.found.error / max(self.tolerance, 1e-30)


class _Call(NamedTuple):
    first: Arrays
    second: Arrays
    in_place: bool


class Judge:
    def __init__(
        self,
        original: ir.Model,
        candidate: ir.Model,
        rig: Rig,
        tolerance: float | None,
        layers: Mapping[str, int] | None = None,
        *,
        probes: bool = False,
    ) -> None:
        """`layers` is given for models that were cut into layers, and numbers their outputs.

        With `probes`, the outputs are values from within chaotic models, and any that is noisy is passed over.
        """
        self.probes = probes
        self._layers, self._whole, self._given_tolerance = layers or {}, layers is None, tolerance
        self.scope = "model" if self._whole else "layers"
        self.packed = any(node.op_type == "VarlenAttention" for node in our_nodes(candidate))
        self._precisions = [precisions_by_output(model) for model in (original, candidate)]
        first, second = (frozenset[str]().union(*each.values()) for each in self._precisions)
        self._is_half = bool(first & second & _HALF)
        candidate = with_key_masks(candidate)

        weights = weight_bytes(original)
        optimize = self._whole and weights <= _OPTIMIZED_BYTES
        rig = dataclasses.replace(rig, prepack=optimize, in_turns=weights > _SHARED_BYTES)
        # ONNX Runtime loads hardly any bfloat16 graph on the CPU.
        self._wide = [Runner(functools.partial(float32_copy, model), rig) for model in (original, candidate)]
        evaluator = ReferenceRunner(original, rig) if weights < _EVALUATOR_BYTES else None
        self.plain = Runner(original, rig)
        self.original = _first_loaded(self.plain, self._wide[0] if first & _HALF else None, evaluator)
        may_widen = "bfloat16" in second or self.original is self._wide[0]
        self.candidate = _first_loaded(Runner(candidate, rig, optimize=optimize), self._wide[1] if may_widen else None)
        self._optimized = Runner(original, rig, optimize=True) if optimize else None
        self._noise = Noise(self.original, rig, optimize=optimize)
        standard = any(not n.domain and n.op_type in ("Attention", "RotaryEmbedding") for n in all_nodes(original))
        self._evaluator = evaluator if standard else None

        self._widened = [self.original, self.candidate] == self._wide and "bfloat16" in first & second
        self.codes = Codes(self.original.signature, self.candidate.signature)
        self._in_place = is_safe_in_place(candidate) and _can_run_both_ways(self.candidate.signature)
        self.refusal = ""  # the first reason that the original gave for not running
        self.unanswered = set(self.original.signature.outputs) - self.codes.presents  # so far only NaN, or no tensor
        self.unsteady: set[str] = set()  # outputs whose noise was as large as they are
        self.output_bytes = 0  # of the original's last answer

    def floor(self, output: str) -> float:
        if self._given_tolerance is not None:
            return self._given_tolerance
        first, second = (each.get(output, frozenset({"float32"})) for each in self._precisions)
        if self._widened and "bfloat16" in first | second:  # only the rounding of constants is left of it
            first, second = first - {"bfloat16"} | {"float16"}, second - {"bfloat16"}
        return floor(first, second, Limit.MODEL if self._whole else Limit.LAYERS)

    def compare(self, feeds: Feeds, *, made_up: bool, most_bytes: int | None = None) -> list[Check]:
        """Empty if the original gives no answer to compare with. `most_bytes` is what it may take for that."""
        first, second = self.codes.feeds(feeds.arrays) if made_up else (feeds.arrays, feeds.arrays)
        expected = self._try(self.original, first, most_bytes) or self._try(self._evaluator, first, most_bytes)
        self.output_bytes = sum(array.nbytes for array in expected.values())
        self.unanswered -= {name for name in self.unanswered & expected.keys() if has_answer(expected[name])}
        checks, noise = [], functools.cache(lambda: self._noise.limits(first, expected, feeds.real))
        for in_place in ((False, True) if made_up and self._in_place else (False,)) if expected else ():
            verdicts = self._judge(expected, _Call(first, second, in_place), feeds, noise)
            failed = [verdict for verdict in verdicts if verdict.excess > 1]
            if verdicts:
                first_layer = min(failed, key=lambda v: self._layers.get(v.found.output, math.inf), default=None)
                found, tolerance = first_layer or max(verdicts, key=lambda verdict: verdict.excess)
                check = Check.of(self.scope, feeds.name + ", in place" * in_place, found, tolerance)
                checks.append(dataclasses.replace(check, layer=self._layers.get(found.output)))
        return checks

    def _try(self, runner: Runner | None, arrays: Arrays, most_bytes: int | None = None) -> Arrays:
        try:
            outputs = runner.run(arrays, most_bytes=most_bytes) if runner else {}
        except RunError as error:
            self.refusal = self.refusal or str(error)
            return {}
        return {name: array for name, array in outputs.items() if name not in self.codes.presents}

    def _judge(
        self, expected: Arrays, call: _Call, feeds: Feeds, noise: Callable[[], dict[str, float]]
    ) -> list[_Verdict]:
        try:
            actual = self.candidate.run(call.second, in_place=call.in_place)
        except RunError as error:
            return [_Verdict(Difference(math.inf, "", f"the second model fails: {error}"), self.floor(""))]
        masks = [] if feeds.real else [mask for name, mask in actual.items() if name.startswith(KEY_MASK)]
        masks = [mask for mask in masks if mask.ndim == 2 and not mask.all()]
        if not all(mask.any(axis=1).all() for mask in masks):
            return []  # these inputs make an entry all padding, and its outputs mean nothing
        real = feeds.real or [each for mask in masks for each in (mask[:, -feeds.new :], mask)]

        def against(other: Arrays, actual: Arrays = actual) -> dict[str, Difference]:
            if self.packed:
                other, actual = _as_packed(other, actual, unknown_padding=not real)
            return {found.output: found for found in differences(other, actual, real)}

        verdicts = {name: _Verdict(found, self.floor(name)) for name, found in against(expected).items()}
        # Chaos in one call is chaos in all.
        chaotic = {name for name in self.unsteady if self._precisions[0].get(name) == {"float32"}}
        verdicts = {name: verdict for name, verdict in verdicts.items() if name not in chaotic or verdict.excess <= 1}
        opinions = self._second_opinions(verdicts, call, against, noise)
        while (
            any(verdict.excess > 1 for verdict in verdicts.values()) and (opinion := next(opinions, None)) is not None
        ):
            for verdict in opinion:
                if (name := verdict.found.output) not in verdicts or verdicts[name].excess <= 1:
                    continue
                is_float32 = self._precisions[0].get(name) == {"float32"}
                useless = _USELESS_IN_FLOAT32 if is_float32 else _USELESS_LIMIT
                if verdict.tolerance >= max(0 if self.probes else useless, 2 * self.floor(name)):
                    self.unsteady.add(name)
                    del verdicts[name]
                else:
                    verdicts[name] = min(verdicts[name], verdict, key=lambda each: each.excess)
        return list(verdicts.values())

    def _second_opinions(
        self,
        verdicts: dict[str, _Verdict],
        call: _Call,
        against: Callable[..., dict[str, Difference]],
        noise: Callable[[], dict[str, float]],
    ) -> Iterator[list[_Verdict]]:
        """Each is asked for only while some output is over its limit. `verdicts` holds the best so far."""

        def by_floor(found: dict[str, Difference], share: float = 1) -> list[_Verdict]:
            return [_Verdict(each, share * self.floor(name)) for name, each in found.items()]

        # ONNX Runtime gets some standard attention nodes wrong.
        yield by_floor(against(self._try(self._evaluator, call.first)))
        # Within one layer nothing magnifies a rounding, unless a quantiser does.
        noisy = [name for name in verdicts if self._whole or "int8" in self._precisions[0].get(name, ())]
        if self._given_tolerance is None and any(verdicts[name].excess > 1 for name in noisy):
            earlier = {name: limit for name, limit in self._noise.least.items() if limit < _USELESS_IN_FLOAT32}
            yield [_Verdict(verdicts[name].found, earlier[name]) for name in noisy if name in earlier]
            yield [
                _Verdict(verdicts[name].found, noise()[name]) for name in noisy if name in noise() and name in verdicts
            ]
        # The second model went through its optimiser, which may itself change answers.
        yield by_floor(against(self._try(self._optimized, call.first)))
        # In 16 bits, rounding alone can send a token to another expert. Float32 copies tell that from a fault.
        if self._whole and self._is_half and all(math.isfinite(each.found.error) for each in verdicts.values()):
            try:
                wide = self._wide[1].run(call.second, in_place=call.in_place)
            except RunError:
                return
            yield by_floor(against(self._try(self._wide[0], call.first), wide), 0.5)


def _as_packed(expected: Arrays, actual: Arrays, *, unknown_padding: bool) -> tuple[Arrays, Arrays]:
    """Inside a packed model the batch is one row of tokens. In its outputs, the rows of padding are zeros."""
    expected, actual = dict(expected), dict(actual)
    for name in expected.keys() & actual.keys():
        if name.startswith(PROBE) and actual[name].size == expected[name].size:
            actual[name] = actual[name].reshape(expected[name].shape)
        elif unknown_padding and actual[name].ndim >= 3 and actual[name].shape == expected[name].shape:
            rows = actual[name].any(axis=-1, keepdims=True)
            expected[name] = np.where(rows, expected[name], actual[name]) if rows.any() else expected[name]
    return expected, actual


def _first_loaded(first: Runner, *others: Runner | None) -> Runner:
    return next((runner for runner in (first, *others) if runner and not runner.load()), first)


def _can_run_both_ways(signature: Signature) -> bool:
    """A static cache is always in place, and a cache with no mask to give its length never is."""
    mask = signature.find(Role.MASK)
    paired = bool(signature.pasts) and all(past.present for past in signature.pasts)
    return paired and mask is not None and len(mask.dims) == 2 and not signature.find(Role.USED_LENGTH)
