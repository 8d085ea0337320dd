"""Compares two models, first layer by layer and then whole."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.analysis.signature import Signature
from ort_attention.errors import InputError
from ort_attention.files.tensors import weight_bytes
from ort_attention.runtime.installation import onnxruntime
from ort_attention.runtime.library import get_library_path
from ort_attention.verification.budget import Budget, OverBudget
from ort_attention.verification.calls import Depth, MadeUpCalls, Progress
from ort_attention.verification.compare import Arrays, Difference
from ort_attention.verification.copies import without_dynamic_ranges, without_int8_products, without_randomness
from ort_attention.verification.feeds import given_feeds
from ort_attention.verification.host import hosting
from ort_attention.verification.isolate import expose_inputs, isolate_layers
from ort_attention.verification.judge import Judge
from ort_attention.verification.quantised import Codes
from ort_attention.verification.results import Check, Verification
from ort_attention.verification.runners import ReferenceRunner, Rig
from ort_attention.verification.sizes import Relations


def verify_models(
    original: ir.Model,
    candidate: ir.Model,
    *,
    inputs: Arrays | None = None,
    tolerance: float | None = None,
    is_rewrite: bool = False,
    stage: ir.Model | None = None,
    whole: bool = True,
    seconds: float | None = None,
    progress: Progress = lambda _: None,
) -> Verification:
    """Compares `candidate` with `original`, on made-up inputs or on `inputs`; a rewrite, on both.

    `stage` is the candidate as it was when only its attention had been rewritten. It still has all the original's
    projections, so it is the better one to take through every call layer by layer.
    """
    onnxruntime()
    get_library_path()
    candidate = without_randomness(_with_names_of(original, candidate))
    original, candidate = without_int8_products(without_randomness(original), candidate)
    result = Verification()
    with hosting() as host:
        rig = Rig(host, Budget(weight_bytes(original), seconds))
        scopes = _Scopes(rig, Relations(original), result, inputs, tolerance, is_rewrite, progress)
        # The scales of a quantised cache fit the real activations, not noise.
        if Codes(Signature(original), Signature(candidate)).same:
            scopes.layers(original, without_randomness(stage or candidate), Depth.ALL)
            if stage and not result.failures:
                scopes.layers(original, candidate, Depth.ONE)
        covered = result.status == "equal"
        if not result.checks or (not result.failures and (whole or not covered)):
            if not covered:  # whatever stopped the layers is found again, if it matters
                result.notes, result.unfinished = [], False
            scopes.whole(*without_dynamic_ranges(original, candidate), Depth.FEW if covered else Depth.ALL)
    result.unfinished |= not result.checks
    return result


@dataclass
class _Scopes:
    rig: Rig
    relations: Relations
    result: Verification
    inputs: Arrays | None
    tolerance: float | None
    is_rewrite: bool
    progress: Progress

    def layers(self, original: ir.Model, candidate: ir.Model, depth: Depth) -> None:
        self.progress("cutting the models into layers")
        if layers := isolate_layers(original, candidate):
            self._compare(layers.models[0], layers.models[1], depth, layers=layers.attention)

    def whole(self, original: ir.Model, candidate: ir.Model, depth: Depth) -> None:
        result, before = self.result, len(self.result.checks)
        unsteady = self._compare(original, candidate, depth)
        goes_on = unsteady and not result.failures and not result.unfinished
        if goes_on and (probed := expose_inputs(original, candidate)):
            self._compare(probed[0], probed[1], Depth.ONE, probes=True)
        if len(result.checks) == before > 0 and not result.unfinished:
            result.give_up("only the layers were compared, not the whole models")

    def _compare(
        self,
        original: ir.Model,
        candidate: ir.Model,
        depth: Depth,
        *,
        layers: dict[str, int] | None = None,
        probes: bool = False,
    ) -> bool:
        """Returns whether an output was too noisy to compare."""
        self.progress("loading")
        before = len(self.result.checks)
        try:
            judge = Judge(original, candidate, self.rig, self.tolerance, layers, probes=probes)
            if self._both_load(judge):
                self._call(judge, depth)
            return bool(judge.unsteady)
        except OverBudget as over:
            share = "in part" if len(self.result.checks) > before else "not"
            self.result.give_up(f"the {'whole models' if layers is None else 'layers'} were {share} compared: {over}")
            return False
        finally:
            self.rig.host.clear()

    def _call(self, judge: Judge, depth: Depth) -> None:
        result, is_whole = self.result, judge.scope == "model"
        # The noise that stands in for a projection goes by rows, and a packed model has none for padding.
        if self.inputs is not None and (is_whole or not judge.packed):
            checks = judge.compare(given_feeds(judge.original.signature, self.inputs), made_up=False)
            if not checks and is_whole and not judge.unsteady:
                raise InputError(f"the first model gives no answer on the given inputs: {judge.refusal}")
            result.checks += checks
        if self.inputs is None or self.is_rewrite:
            MadeUpCalls(judge, self.rig.budget, self.relations, result, self.progress).run(depth)
        if judge.probes:
            steady = len(judge.original.signature.outputs) - len(judge.unsteady | judge.unanswered)
            result.note(f"the whole models were compared at {steady} steady inputs of projections and convolutions too")
            return
        if is_whole and judge.unanswered and any(check.scope == judge.scope for check in result.checks):
            names = _some(judge.unanswered)
            result.note(f"not compared, because the first model gives only NaN or no tensor there: {names}")
        if is_whole and judge.unsteady:
            names = _some(judge.unsteady)
            result.note(f"not compared in every call, because one rounding in the first model upsets them: {names}")

    def _both_load(self, judge: Judge) -> bool:
        """A failure to load the cut models says nothing about the whole ones, which are then tried."""
        result = self.result
        if error := judge.original.load():
            if judge.scope == "model":
                result.note(f"nothing here can run the first model: {error}")
        elif (error := judge.candidate.load()) and judge.scope == "model":
            found = Difference(math.inf, "", f"the second model does not load: {error}")
            if isinstance(judge.original, ReferenceRunner):
                result.note(f"ONNX Runtime loads neither model: {judge.plain.load()}")
            elif self.is_rewrite or result.checks:
                result.checks.append(Check.of(judge.scope, "loading", found, judge.floor("")))
            else:
                result.note(str(found.detail))
        return not error


def _some(names: set[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:5]))


def _with_names_of(original: ir.Model, candidate: ir.Model) -> ir.Model:
    """Inputs or outputs that have no name in common are paired by their order."""
    result = candidate
    for side in (lambda model: [e.value for e in Signature(model).inputs], lambda model: list(model.graph.outputs)):
        first, second = ([value.name for value in side(model)] for model in (original, result))
        if first and len(first) == len(second) and set(first).isdisjoint(second):
            result = result.clone()
            for value, name in zip(side(result), first, strict=True):
                value.name = name
    return result
