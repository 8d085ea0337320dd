"""Runs several forms of one model on the same batches: first to compare their answers, then in turns to time them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Role, Signature
from ort_attention.bench.batches import Batch
from ort_attention.bench.timing import Timing, seconds_of, take_turns
from ort_attention.errors import MismatchError, describe_error
from ort_attention.generation import Generator
from ort_attention.generation.decoder import Cache
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind
from ort_attention.runtime.values import to_array, to_value
from ort_attention.verification.compare import Arrays, largest_difference
from ort_attention.verification.readers import table_rows

DECODE_STEPS = 16
_ROUNDS = 3
_PATIENCE = 80  # a comparison that has taken this many times `seconds` gets no further round
_LONG_SECONDS = 20
_SPIN_DOWN_SECONDS = 0.05  # the other session's threads keep spinning for a moment after its run

Samples = dict[str, list[float]]  # seconds, by phase


@dataclass(frozen=True)
class Run:
    """A model that has run once on some batches."""

    answers: list[tuple[Arrays, list[np.ndarray]]]  # for each batch, the outputs and the masks of its real tokens
    again: Callable[[], Samples]
    first: Samples | None = None  # of the run that gave the answers


Trial = Callable[[Sequence[Batch]], Run]


class OriginalFailed(Exception):
    """The original does not take these batches, as when its table of positions is too short."""


def whole_model(model: ir.Model, signature: Signature, device: str, threads: int) -> Trial:
    """`signature` is the original's, so that all get the same inputs. No copy to or from the device is timed."""
    session = sessions.create_session(model, sessions.quiet_options(threads), device)

    def run(inputs: Mapping[str, Any]) -> tuple[Any, float]:
        binding = bind(session, inputs, signature.outputs, device=device)
        return binding, seconds_of(partial(session.run_with_iobinding, binding))

    def trial(batches: Sequence[Batch]) -> Run:
        calls, answers = [], []
        for feeds in (batch.feeds(signature) for batch in batches):
            calls.append({name: x if device == "cpu" else to_value(x, device) for name, x in feeds.arrays.items()})
            binding, _ = run(calls[-1])
            outputs = zip(signature.outputs, binding.get_outputs(), strict=True)
            answers.append(({name: to_array(x).copy() for name, x in outputs if x.is_tensor()}, feeds.real))
        return Run(answers, lambda: {"run": [sum(run(inputs)[1] for inputs in calls)]})

    return trial


def decoder(
    model: ir.Model,
    device: str,
    threads: int,
    longest: int,
    *,
    cache: Cache | None = None,
    steps: int = DECODE_STEPS,
    vocabulary: int | None = None,
    greedy: bool = False,
) -> Trial:
    """One prompt and then some steps, as `generate` runs them. With `greedy`, the likeliest tokens are an answer."""
    generator = Generator(model, capacity=longest + steps, chunk=longest, device=device, threads=threads, cache=cache)
    ids = Signature(model).find(Role.TOKENS)
    vocabulary = vocabulary or (ids and table_rows(ids.value)) or 2

    def trial(batches: Sequence[Batch]) -> Run:
        tokens = batches[0].width
        text = np.random.default_rng(0).integers(vocabulary, size=tokens + steps)
        calls = [partial(generator.prefill, text[:tokens]), *(partial(generator.step, t) for t in text[tokens:])]

        def run(keep: Callable[[np.ndarray], object] = lambda _: None) -> Samples:
            times = [seconds_of(lambda call=call: keep(call())) for call in calls]  # type: ignore[misc]
            return {"prefill": times[:1], "decode": times[1:]}

        logits: list[np.ndarray] = []
        first = run(logits.append)
        answers = {"logits": np.stack(logits)} | ({"tokens": np.argmax(logits, axis=1)} if greedy else {})
        return Run([(answers, [])], run, first)

    return trial


def _check(expected: Run, actual: Run, tolerance: float, who: str) -> None:
    for (wanted, real), (given, _) in zip(expected.answers, actual.answers, strict=False):
        difference = largest_difference(wanted, given, real)
        if difference and not difference.error <= tolerance:
            detail = difference.detail or f"'{difference.output}' is off by {difference.error:.2g} of its largest value"
            raise MismatchError(f"{who}: {detail}")


def compare(
    trials: Mapping[str, Trial], batches: Sequence[Batch], tolerance: float, seconds: float
) -> tuple[dict[str, dict[str, Timing]], dict[str, str]]:
    """The timings of each phase of each trial, and why a peer has none. "original" and "fused" must be among them."""
    try:
        runs, absent = {"original": trials["original"](batches)}, {}
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise OriginalFailed(describe_error(error)) from error
    for name in (name for name in trials if name != "original"):
        try:
            run = trials[name](batches)
            who = f"the {name} model differs from the original at {max(batch.width for batch in batches)} tokens"
            _check(runs["original"], run, tolerance, who)
            runs[name] = run
        except Exception as error:
            if name == "fused":
                raise
            absent[name] = describe_error(error)
    contenders = {name: run.again for name, run in runs.items()}
    turns, patience = {name: [run.first] for name, run in runs.items() if run.first}, _PATIENCE * seconds
    # A prompt this long is not run again: what a first call costs is lost in it.
    if len(turns) < len(runs) or sum(first["prefill"][0] for (first,) in turns.values()) < max(patience, _LONG_SECONDS):
        turns = take_turns(contenders, seconds, rounds=_ROUNDS, pause=_SPIN_DOWN_SECONDS, patience=patience)
    timings = {
        name: {phase: Timing.of([x for each in samples for x in each[phase]]) for phase in samples[0]}
        for name, samples in turns.items()
    }
    return timings, absent
