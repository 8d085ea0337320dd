"""Takes two models through the planned calls, smallest first, as far as the budget reaches."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Callable, Iterable, Iterator

from ort_attention.analysis.signature import Input, Role, Signature
from ort_attention.errors import InputError
from ort_attention.verification.budget import Budget, OverBudget
from ort_attention.verification.feeds import FeedMaker, Step
from ort_attention.verification.judge import Judge
from ort_attention.verification.results import Verification
from ort_attention.verification.sizes import InputShapes, Relations
from ort_attention.verification.steps import Plan

Progress = Callable[[str], None]

_LONG_PROMPT_SHARE = 0.3  # of the time that is left


class Depth(enum.Enum):
    ONE = enum.auto()  # the first call that is accepted
    FEW = enum.auto()  # each phase and each padding, but not every pair of them, and no long prompt
    ALL = enum.auto()


class MadeUpCalls:
    def __init__(
        self, judge: Judge, budget: Budget, relations: Relations, result: Verification, progress: Progress
    ) -> None:
        self._judge, self._budget, self._result, self._progress = judge, budget, result, progress
        signature, models = judge.original.signature, [judge.original.model, judge.candidate.model]
        # The noise that stands in for a projection goes by rows, and a packed model has none for padding.
        self._plan = Plan(
            signature, models, pasts=judge.codes.can_feed, padding=judge.scope == "model" or not judge.packed
        )
        self._maker = FeedMaker(_inputs_of_both(signature, judge.candidate.signature), signature.fixed_sizes())
        self._relations = relations
        self._bytes_per_token = 0.0
        self._seconds_per_token = float("inf")

    def run(self, depth: Depth) -> None:
        plan, result = self._plan, self._result
        done = self._short_calls(depth)
        if not result.checks and not result.unfinished:
            refusal = self._judge.refusal or "it gives no steady numbers to compare"
            result.note(f"no made-up inputs suit the first model ({refusal}); pass some with --inputs")
        if not done or result.failures or depth == Depth.ONE or not plan.is_text(done[0]):
            return
        done += self._first_accepted([plan.single_token()])
        done += self._first_accepted(steps if depth == Depth.ALL else steps[:1] for steps in plan.long_pasts())
        if depth == Depth.ALL:
            prompts = plan.long_prompts(self._bytes_per_token, self._budget.call_bytes)
            affordable = _LONG_PROMPT_SHARE * self._budget.seconds_left / self._seconds_per_token
            done += self._first_accepted(steps for steps in prompts if all(step.new < affordable for step in steps))
            longest = max(step.past + step.new for step in done)
            if beyond := [window for window in plan.windows if window >= longest]:
                result.note(f"the longest call that could be made has {longest} tokens, within a window of {beyond[0]}")

    def _short_calls(self, depth: Depth) -> list[Step]:
        """Those of the first size that the original accepts."""
        for index, steps in enumerate(self._plan.short_steps(self._most_keys, few=depth != Depth.ALL)):
            done: list[Step] = []
            for step in steps:
                if step.kinds and not done:
                    break  # odd values that happen to be accepted would verify next to nothing
                # Only the first size is no guess, and only while nothing in it is of unknown size.
                is_guess = not done and (index > 0 or step.extent > 0)
                try:
                    done += [step] * self._compare(step, self._budget.guess_bytes if is_guess else None, repair=True)
                except OverBudget as over:
                    self._budget.check_time()
                    if not done and self._result.checks:
                        raise  # the size is no guess: the layers took it
                    if not done:
                        self._judge.refusal = self._judge.refusal or str(over)
                        return []
                    self._result.give_up(f"not compared on '{step}': {over}")
                if self._judge.unsteady and not done:
                    return []  # more calls would only cost time
                if done and depth == Depth.ONE:
                    break
            if done:
                return done
        return []

    def _first_accepted(self, groups: Iterable[list[Step]]) -> list[Step]:
        """Runs the first group whose first step the original accepts. Returns the steps that were compared."""
        for first, *others in filter(None, groups):
            try:
                if self._compare(first):
                    return [first, *filter(self._compare, others)]
            except OverBudget:
                self._budget.check_time()  # else it was memory, and the next group is smaller
        return []

    def _most_keys(self, step: Step) -> int | None:
        return self._relations.most_keys(self._maker.shapes(step))

    def _compare(self, step: Step, most_bytes: int | None = None, *, repair: bool = False) -> bool:
        self._progress(f"comparing the {self._judge.scope}: {step}")
        for shapes in self._shapes_to_try(step, repair):
            try:
                feeds = self._maker.make(step, shapes)
            except (InputError, TypeError, ValueError) as error:  # numpy's, for inputs that are no numeric tensors
                self._judge.refusal = self._judge.refusal or str(error)
                continue
            start, tokens = time.monotonic(), step.batch * step.new
            self._result.checks += (checks := self._judge.compare(feeds, made_up=True, most_bytes=most_bytes))
            if self._judge.output_bytes:
                self._bytes_per_token = self._bytes_per_token or self._judge.output_bytes / tokens
                self._seconds_per_token = min(self._seconds_per_token, (time.monotonic() - start) / tokens)
                return bool(checks)
        return False

    def _shapes_to_try(self, step: Step, repair: bool) -> Iterator[InputShapes]:
        # Tracing often bakes in a batch of one, whatever the shapes say.
        for batch in dict.fromkeys([step.batch, 1]):
            yield (guess := self._maker.shapes(dataclasses.replace(step, batch=batch)))
            if repair and (nearest := self._relations.nearest(guess)) != guess:
                yield nearest


def _inputs_of_both(first: Signature, second: Signature) -> list[Input]:
    ours, theirs = ({entry.name: entry for entry in signature.inputs} for signature in (first, second))
    inputs = theirs | ours
    for name in sorted(ours.keys() ^ theirs.keys()):
        if inputs[name].role not in (Role.MASK, Role.POSITIONS, Role.USED_LENGTH):
            raise InputError(f"the models take different inputs: only one of them has '{name}'")
    return list(inputs.values())
