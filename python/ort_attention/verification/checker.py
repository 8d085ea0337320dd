"""Takes two models through the planned calls, first layer by layer and then whole."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable

import onnx_ir as ir

from ort_attention.analysis.signature import Input, Role, Signature
from ort_attention.errors import InputError
from ort_attention.files.tensors import same_content, weight_bytes
from ort_attention.graph.operators import our_nodes
from ort_attention.runtime.installation import onnxruntime
from ort_attention.runtime.library import get_library_path
from ort_attention.verification.compare import Arrays, Difference, Limit
from ort_attention.verification.feeds import FeedMaker, Step, given_feeds
from ort_attention.verification.isolate import isolate_layers
from ort_attention.verification.judge import Judge, quantised_presents
from ort_attention.verification.results import Check, Verification
from ort_attention.verification.runners import ReferenceRunner
from ort_attention.verification.steps import Plan

Progress = Callable[[str], None]

WHOLE_MODEL_BYTES = 1 << 30


def verify_models(
    original: ir.Model,
    candidate: ir.Model,
    *,
    inputs: Arrays | None = None,
    tolerance: float | None = None,
    is_rewrite: bool = False,
    progress: Progress = lambda _: None,
) -> Verification:
    """Compares `candidate` with `original`, on made-up inputs or on `inputs`.

    A rewrite is always tried on made-up inputs too. It shares its weights, so a large one is not run whole.
    """
    onnxruntime()
    get_library_path()
    models = [original, _with_names_of(original, candidate)]
    result = Verification()

    def compare(pair: list[ir.Model], limit: Limit) -> None:
        progress("loading")
        judge = Judge(pair[0], pair[1], limit, tolerance)
        if not _both_load(judge, result, is_rewrite):
            return
        if inputs is not None:
            checks = judge.compare(given_feeds(judge.original.signature, inputs), in_place_too=False)
            if not checks and limit != Limit.LAYERS:
                raise InputError(f"the first model gives no answer on the given inputs: {judge.refusal}")
            result.checks += checks
        if inputs is None or is_rewrite:
            _MadeUpCalls(judge, pair, result, progress).run()
        if limit != Limit.LAYERS and judge.unanswered and any(check.scope == judge.scope for check in result.checks):
            names = ", ".join(map(repr, sorted(judge.unanswered)[:5]))
            result.note(f"not compared, because the first model gives only NaN or no tensor there: {names}")

    # The scales of a quantised cache fit the real activations, not noise.
    same_cache = quantised_presents(Signature(models[0])) == quantised_presents(Signature(models[1]))
    if same_cache and (layers := isolate_layers(*models)):
        compare(layers, Limit.LAYERS)
    if not result.checks:
        result.notes.clear()  # whatever stopped the layers is found again, if it matters
        compare(models, Limit.MODEL)
    elif is_rewrite and weight_bytes(original) > WHOLE_MODEL_BYTES:
        result.note("the model is large, so its layers were compared one by one; 'verify' also runs it whole")
    elif not result.failures:
        derived = is_rewrite or (any(map(our_nodes, models)) and _same_weights(*models))
        compare(models, Limit.AFTER_LAYERS if derived else Limit.MODEL)
    return result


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


def _same_weights(*models: ir.Model) -> bool:
    first, second = ({name: v.const_value for name, v in model.graph.initializers.items()} for model in models)
    return all(same_content(a, b) for name, a in first.items() if a is not None and (b := second.get(name)) is not None)


def _both_load(judge: Judge, result: Verification, is_rewrite: bool) -> bool:
    """A failure to load the cut models says nothing about the whole ones, which are then tried."""
    if error := judge.original.load_error:
        result.note(f"nothing here can run the first model: {error}")
    elif error := judge.candidate.load_error:
        found = Difference(math.inf, "", f"the second model does not load: {error}")
        if isinstance(judge.original, ReferenceRunner):
            result.note(f"ONNX Runtime loads neither model: {judge.plain.load_error}")
        elif judge.scope == "model" and (is_rewrite or result.checks):
            result.checks.append(Check.of(judge.scope, "loading", found, judge.tolerance))
        else:
            result.note(str(found.detail))
    return not error


def _inputs_of_both(first: Signature, second: Signature) -> list[Input]:
    ours, theirs = ({entry.name: entry for entry in signature.inputs} for signature in (first, second))
    inputs = theirs | ours
    for name in sorted(ours.keys() ^ theirs.keys()):
        if inputs[name].role not in (Role.MASK, Role.POSITIONS, Role.USED_LENGTH):
            raise InputError(f"the models take different inputs: only one of them has '{name}'")
    return list(inputs.values())


class _MadeUpCalls:
    def __init__(self, judge: Judge, models: list[ir.Model], result: Verification, progress: Progress) -> None:
        self._judge, self._result, self._progress = judge, result, progress
        signature = judge.original.signature
        self._plan = Plan(signature, models, prompts_only=bool(judge.ignored))
        self._maker = FeedMaker(_inputs_of_both(signature, judge.candidate.signature), signature.fixed_sizes())
        self._bytes_per_token = 0.0

    def run(self) -> None:
        plan, result = self._plan, self._result
        is_first_scope = all(check.scope == self._judge.scope for check in result.checks)
        done = next(filter(None, (list(filter(self._compare, group)) for group in plan.short_steps())), [])
        if not result.checks:
            refusal = self._judge.refusal or "it gives no numbers to compare"
            result.note(f"no made-up inputs suit the first model ({refusal}); pass some with --inputs")
        if not done or result.failures or not plan.is_text(done[0]):
            return
        done += self._first_accepted([plan.single_token()])
        done += self._first_accepted(plan.long_pasts())
        if is_first_scope:
            done += self._first_accepted(plan.long_prompts(self._bytes_per_token))  # the costliest call of all
            longest = max(step.past + step.new for step in done)
            if beyond := [window for window in plan.windows if window >= longest]:
                result.note(f"the longest call that could be made has {longest} tokens, within a window of {beyond[0]}")

    def _first_accepted(self, groups: Iterable[list[Step]]) -> list[Step]:
        """Runs the first group whose first step the original accepts. Returns the steps that were compared."""
        for first, *others in filter(None, groups):
            if self._compare(first):
                return [first, *filter(self._compare, others)]
        return []

    def _compare(self, step: Step) -> bool:
        self._progress(f"comparing the {self._judge.scope}: {step}")
        try:
            feeds = self._maker.make(step)
        except (InputError, TypeError, ValueError) as error:  # numpy's, for inputs that are no numeric tensors
            self._judge.refusal = self._judge.refusal or str(error)
            return False
        self._result.checks += (checks := self._judge.compare(feeds, in_place_too=True))
        self._bytes_per_token = self._bytes_per_token or self._judge.output_bytes / (step.batch * step.new)
        # Tracing often bakes in a batch of one, whatever the shapes say.
        return bool(checks) or (step.batch > 1 and self._compare(dataclasses.replace(step, batch=1)))
