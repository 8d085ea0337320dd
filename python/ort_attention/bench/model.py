"""Times a user's model before and after fusing, once both gave the same answers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import check_decoder
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.api import fuse
from ort_attention.bench.timing import Timing, seconds_of, take_turns
from ort_attention.errors import InputError, MismatchError, describe_error
from ort_attention.files import as_model
from ort_attention.generation import Generator
from ort_attention.runtime import sessions
from ort_attention.verification.compare import Arrays, largest_difference
from ort_attention.verification.feeds import FeedMaker, Step
from ort_attention.verification.limits import Limit, default_tolerance, precisions
from ort_attention.verification.readers import table_rows

_DECODE_STEPS = 16
_ROUNDS = 3
_PATIENCE = 80  # a length that has taken this many times `seconds` gets no further round
_SPIN_DOWN_SECONDS = 0.05  # the other session's threads keep spinning for a moment after its run

Samples = dict[str, list[float]]  # seconds, by phase
# Runs a model at one length.
Trial = Callable[[int], tuple[Arrays, Samples]]


@dataclass(frozen=True)
class Comparison:
    phase: str  # "prefill" and "decode" for a text decoder, "run" for any other model
    tokens: int
    threads: int
    original: Timing
    fused: Timing

    @property
    def speedup(self) -> float:
        return self.original.milliseconds / self.fused.milliseconds


class ModelBench:
    def __init__(self, path: Path) -> None:
        self._original = as_model(path)
        fused = fuse(self._original)
        if not fused.report.changed:
            reason = "is already fused; give the original" if fused.report.already_fused else "has nothing to fuse"
            raise InputError(f"'{path}' {reason}")
        self._fused, self.report = fused.model, fused.report
        self._tolerance = default_tolerance(precisions(self._original), Limit.AFTER_LAYERS)
        self.skipped: dict[int, str] = {}  # why the original does not run at a length

    def compare(
        self, lengths: Sequence[int], threads: int, seconds: float, progress: Callable[[str], None]
    ) -> Iterator[Comparison]:
        signature = Signature(self._original)
        if fixed := signature.fixed_sizes().get(Axis.NEW):
            lengths = [fixed]
        prepare = _decoder_trial if _generates(signature) else _plain_trial
        trials = [prepare(model, signature, max(lengths), threads) for model in (self._original, self._fused)]
        for tokens in lengths:
            progress(f"timing {tokens:,} tokens")
            if self._check(trials, tokens):
                original, fused = _alternate(trials, tokens, seconds)
                for phase in original:
                    yield Comparison(phase, tokens, threads, Timing.of(original[phase]), Timing.of(fused[phase]))

    def _check(self, trials: Sequence[Trial], tokens: int) -> bool:
        """Also warms both up."""
        try:
            expected, _ = trials[0](tokens)
        except Exception as error:  # such as a position table that is too short
            self.skipped[tokens] = describe_error(error)
            return False
        difference = largest_difference(expected, trials[1](tokens)[0], [])
        if difference and not difference.error <= self._tolerance:
            detail = difference.detail or f"'{difference.output}' is off by {difference.error:.2g} of its largest value"
            raise MismatchError(f"the fused model differs from the original at {tokens} tokens: {detail}")
        return True


def _alternate(trials: Sequence[Trial], tokens: int, seconds: float) -> list[Samples]:
    def sample(trial: Trial) -> Samples:
        return trial(tokens)[1]

    contenders = {str(index): partial(sample, trial) for index, trial in enumerate(trials)}
    turns = take_turns(contenders, seconds, rounds=_ROUNDS, pause=_SPIN_DOWN_SECONDS, patience=_PATIENCE * seconds)
    return [{phase: [x for each in runs for x in each[phase]] for phase in runs[0]} for runs in turns.values()]


def _generates(signature: Signature) -> bool:
    try:
        check_decoder(signature)
    except InputError:
        return False
    return bool(signature.pasts) and Axis.NEW not in signature.fixed_sizes()


def _decoder_trial(model: ir.Model, signature: Signature, longest: int, threads: int) -> Trial:
    """A prompt and then some steps, as `generate` runs them."""
    generator = Generator(model, capacity=longest + _DECODE_STEPS, threads=threads)
    ids = signature.find(Role.TOKENS)
    vocabulary = (ids and table_rows(ids.value)) or 2

    def trial(tokens: int) -> tuple[Arrays, Samples]:
        text = np.random.default_rng(0).integers(vocabulary, size=tokens + _DECODE_STEPS)
        calls = [partial(generator.prefill, text[:tokens]), *(partial(generator.step, t) for t in text[tokens:])]
        logits: list[np.ndarray] = []
        times = [seconds_of(partial(_collect, logits, call)) for call in calls]
        return {"logits": np.stack(logits)}, {"prefill": times[:1], "decode": times[1:]}

    return trial


def _collect(results: list[np.ndarray], call: Callable[[], np.ndarray]) -> None:
    results.append(call())


def _plain_trial(model: ir.Model, signature: Signature, _: int, threads: int) -> Trial:
    session = sessions.create_session(model, sessions.quiet_options(threads))

    def trial(tokens: int) -> tuple[Arrays, Samples]:
        feeds = FeedMaker(signature.inputs, signature.fixed_sizes()).make(Step(tokens, batch=1))
        inputs = {name: sessions.to_value(array) for name, array in feeds.arrays.items()}
        start = time.perf_counter()
        values = session.run_with_ort_values(signature.outputs, inputs)
        elapsed = time.perf_counter() - start
        outputs = zip(signature.outputs, values, strict=True)
        return {name: sessions.to_array(value) for name, value in outputs if value.is_tensor()}, {"run": [elapsed]}

    return trial
