"""Runs the steps on both models, layer by layer and whole, and asks for a second opinion before it objects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.files.tensors import all_nodes, weight_bytes
from ort_attention.graphs import our_nodes
from ort_attention.installation import onnxruntime
from ort_attention.library import get_library_path
from ort_attention.signature import Role, Signature
from ort_attention.stamp import is_safe_in_place
from ort_attention.verification.compare import Arrays, Difference, default_tolerance, largest_difference, precisions
from ort_attention.verification.feeds import FeedMaker, Feeds, Step, given_feeds
from ort_attention.verification.isolate import isolate_layers
from ort_attention.verification.results import Check, Verification
from ort_attention.verification.runners import ReferenceRunner, RunError, Runner
from ort_attention.verification.steps import PROMPT_LENGTHS, Plan

Progress = Callable[[str], None]

WHOLE_MODEL_BYTES = 1 << 30
_EVALUATOR_BYTES = 64 << 20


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
    result = Verification()
    ours = our_nodes(original) + our_nodes(candidate)
    # The scales of a quantised cache fit the real activations, not noise.
    same_cache = _quantised_presents(Signature(original)) == _quantised_presents(Signature(candidate))
    layers = isolate_layers(original, candidate) if ours and same_cache else None
    if layers:
        _Comparison("layers", layers[0], layers[1], result, tolerance, progress).run(inputs, is_rewrite)
    if result.checks and is_rewrite and weight_bytes(original) > WHOLE_MODEL_BYTES:
        result.note("the model is large, so its layers were compared one by one; 'verify' also runs it whole")
    elif not result.failures:
        if not result.checks:
            result.notes.clear()  # whatever stopped the layers is found again, if it matters
        _Comparison("model", original, candidate, result, tolerance, progress).run(inputs, is_rewrite)
    return result


class _Comparison:
    def __init__(
        self,
        scope: str,
        original: ir.Model,
        candidate: ir.Model,
        result: Verification,
        tolerance: float | None,
        progress: Progress,
    ) -> None:
        self._scope, self._result, self._progress = scope, result, progress
        self._models = [original, candidate]
        self._whole = scope == "model"
        self._is_first = not result.checks
        types = [precisions(model) for model in self._models]
        self._is_half = bool(types[0] & types[1] & {"float16", "bfloat16"})
        self._tolerance = default_tolerance(types[0] | types[1], whole=self._whole) if tolerance is None else tolerance

        progress(f"loading the {scope}")
        self._evaluator = ReferenceRunner(original) if weight_bytes(original) < _EVALUATOR_BYTES else None
        self._wide = Runner(original, widen=True), Runner(candidate, widen=True)
        # ONNX Runtime loads hardly any bfloat16 graph on the CPU.
        self._original = _first_loaded(Runner(original), self._wide[0] if len(types[0]) > 1 else None, self._evaluator)
        may_widen = "bfloat16" in types[1] or self._original is self._wide[0]
        self._candidate = _first_loaded(Runner(candidate, optimize=self._whole), self._wide[1] if may_widen else None)
        self._optimized = Runner(original, optimize=True)
        if not any(not n.domain and n.op_type in ("Attention", "RotaryEmbedding") for n in all_nodes(original)):
            self._evaluator = None

        first, second = self._original.signature, self._candidate.signature
        self._inputs = list(({e.name: e for e in second.inputs} | {e.name: e for e in first.inputs}).values())
        self._signature = first
        self._in_place = is_safe_in_place(candidate) and _takes_length_from_mask(second)
        self._ignored = _quantised_presents(first) | _quantised_presents(second)
        self._bytes_per_token = 0.0
        self._refusal = ""

    def run(self, inputs: Arrays | None, is_rewrite: bool) -> None:
        if error := self._original.load_error:
            self._result.note(f"nothing here can run the first model: {error}")
        elif (error := self._candidate.load_error) and isinstance(self._original, ReferenceRunner):
            self._result.note(f"ONNX Runtime can run neither model: {error}")
        elif error:
            self._record("loading", Difference(math.inf, "", f"the second model does not load: {error}"))
        else:
            answered = inputs is None or self._compare(given_feeds(self._signature, inputs), in_place=False)
            if self._whole and not answered:
                raise InputError(f"the first model gives no answer on the given inputs: {self._refusal}")
            if inputs is None or is_rewrite:
                self._check_inputs_match()
                self._run_steps()

    def _check_inputs_match(self) -> None:
        names = [{entry.name for entry in runner.signature.inputs} for runner in (self._original, self._candidate)]
        optional = (Role.MASK, Role.POSITIONS, Role.USED_LENGTH)
        if lone := [e.name for e in self._inputs if e.name not in names[0] & names[1] and e.role not in optional]:
            raise InputError(f"the models take different inputs: only one of them has '{lone[0]}'")

    def _run_steps(self) -> None:
        plan = Plan(self._signature, self._models, prompts_only=bool(self._ignored))
        maker = FeedMaker(self._inputs, self._signature.fixed_sizes())
        groups = list(dict.fromkeys(tuple(plan.short_steps(length)) for length in PROMPT_LENGTHS))
        accepted = ([step for step in group if self._compare_step(maker, step)] for group in groups)
        done = next(filter(None, accepted), [])
        if not done:
            if not self._result.checks:
                self._result.note(f"no made-up inputs suit the first model ({self._refusal}); pass some with --inputs")
            return
        if set(done) <= set(groups[0]) and not self._result.failures:
            done += self._first_accepted(maker, plan.long_pasts())
            if self._is_first:  # the costliest call of all
                done += self._first_accepted(maker, plan.long_prompts(self._bytes_per_token))
        longest = max(step.past + step.new for step in done)
        if self._is_first and not self._result.failures and (beyond := [w for w in plan.windows if w >= longest]):
            self._result.note(
                f"the longest call that could be made has {longest} tokens, within a window of {beyond[0]}"
            )

    def _first_accepted(self, maker: FeedMaker, groups: Iterable[list[Step]]) -> list[Step]:
        """Runs the first group whose first step the original accepts. Returns the steps that were compared."""
        for first, *others in groups:
            if self._compare_step(maker, first):
                return [first, *(step for step in others if self._compare_step(maker, step))]
        return []

    def _compare_step(self, maker: FeedMaker, step: Step) -> bool:
        self._progress(f"comparing the {self._scope}: {step}")
        try:
            feeds = maker.make(step)
        except (InputError, TypeError, ValueError) as error:  # numpy's, for inputs that are no numeric tensors
            self._refusal = self._refusal or str(error)
            return False
        return self._compare(feeds, self._in_place, step.batch * step.new)

    def _compare(self, feeds: Feeds, in_place: bool, tokens: int = 1) -> bool:
        """False if the original gives no answer to compare with."""
        expected = self._try(self._original, feeds) or self._try(self._evaluator, feeds)
        if not expected or largest_difference(expected, expected, feeds.real) is None:
            return False
        self._bytes_per_token = self._bytes_per_token or sum(array.nbytes for array in expected.values()) / tokens
        always_in_place = self._candidate.signature.find(Role.USED_LENGTH) is not None
        for bound in [False, True] if in_place and not always_in_place else [False]:
            self._record(feeds.name + ", in place" * bound, self._judge(expected, feeds, bound))
        return True

    def _try(self, runner: Runner | None, feeds: Feeds) -> Arrays | None:
        try:
            outputs = runner.run(feeds.arrays) if runner else {}
        except RunError as error:
            self._refusal = self._refusal or str(error)
            return None
        return {name: array for name, array in outputs.items() if name not in self._ignored}

    def _judge(self, expected: Arrays, feeds: Feeds, in_place: bool) -> Difference:
        try:
            actual = self._candidate.run(feeds.arrays, in_place=in_place)
        except RunError as error:
            return Difference(math.inf, "", f"the second model fails: {error}")
        difference = largest_difference(expected, actual, feeds.real)
        assert difference is not None
        if difference.error <= self._tolerance:
            return difference
        for other, tolerance in self._second_opinions(actual, feeds, in_place, math.isfinite(difference.error)):
            if other and other.error <= tolerance:
                return other
        return difference

    def _second_opinions(
        self, actual: Arrays, feeds: Feeds, in_place: bool, is_finite: bool
    ) -> Iterator[tuple[Difference | None, float]]:
        # ONNX Runtime gets some standard attention nodes wrong, and its optimiser may change what it was given.
        for runner in (self._evaluator, self._optimized if self._whole else None):
            yield largest_difference(self._try(runner, feeds) or {}, actual, feeds.real), self._tolerance
        # In 16 bits, rounding alone can send a token to another expert. Float32 copies tell that from a fault.
        if self._whole and self._is_half and is_finite and not self._wide[1].load_error:
            wide = self._wide[1].run(feeds.arrays, in_place=in_place)
            yield largest_difference(self._try(self._wide[0], feeds) or {}, wide, feeds.real), self._tolerance / 2

    def _record(self, name: str, found: Difference) -> None:
        self._result.checks.append(Check.of(self._scope, name, found, self._tolerance))


def _first_loaded(first: Runner, *others: Runner | None) -> Runner:
    return next((runner for runner in (first, *others) if runner and not runner.load_error), first)


def _takes_length_from_mask(signature: Signature) -> bool:
    mask = signature.find(Role.MASK)
    return bool(mask and len(mask.dims) == 2 and signature.pasts and all(past.present for past in signature.pasts))


def _quantised_presents(signature: Signature) -> set[str | None]:
    return {past.present for past in signature.pasts if past.dtype.bitwidth <= 8}
