"""`fuse` and `verify`: what the commands of those names do, for a model in memory."""

from __future__ import annotations

import dataclasses
import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Signature
from ort_attention.errors import InputError, MismatchError
from ort_attention.files import ModelSource, as_model, save_model
from ort_attention.generation.calibration import (
    Calibration,
    LogitChange,
    Prompts,
    channel_peaks,
    measure_change,
    read_prompts,
)
from ort_attention.generation.text import find_tokenizer
from ort_attention.graph.operators import our_nodes
from ort_attention.graph.reading import MICROSOFT, all_nodes, attribute
from ort_attention.graph.stamp import is_safe_in_place, stamp
from ort_attention.passes.cache.paged import page_cache
from ort_attention.passes.cache.quantise import FORMATS, quantise_cache
from ort_attention.passes.options import Options
from ort_attention.passes.pipeline import Report, rewrite_model
from ort_attention.runtime.installation import onnxruntime, version_of
from ort_attention.verification import Progress, Verification, verify_models
from ort_attention.verification.compare import Arrays
from ort_attention.verification.paged import verify_paged

_EXACT_WINDOWS_SINCE = (1, 24)
_log = logging.getLogger(__name__)


@dataclass
class Fused:
    model: ir.Model
    report: Report
    verification: Verification
    logit_change: LogitChange | None = None  # what an 8-bit cache does to the calibration prompts
    has_contrib_window: bool = False  # whether the original has a com.microsoft node with a window

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model atomically. `path` may be the file that it came from."""
        save_model(self.model, path)

    @property
    def is_unverified(self) -> bool:
        """Whether the model was changed, and nothing shows that it is still right."""
        return self.report.changed and self.verification.status == "unverified"

    def advice(self) -> str:
        """What to do about a result that is different or unverified."""
        if not self.verification.failures:
            why = "; ".join(self.verification.notes)
            return (
                f"the fused model is unverified: {why}. Compare it with the original on real inputs before you use it"
            )
        failure = self.verification.first_failure
        if failure.scope == "cache":
            return "calibrate on more text, or try the other 8-bit format; --no-verify accepts the loss"
        if self.has_contrib_window and version_of(onnxruntime()) < _EXACT_WINDOWS_SINCE:
            return (
                "before 1.24, ONNX Runtime's own GroupQueryAttention sees one key more than its local_window_size; "
                "fuse under a later release, and the result runs on this one too"
            )
        if failure.layer is None and any(change.count for change in self.report.changes):
            return "try --attention-only --no-skip-padding, and please report this with the model"
        return "keep using the original, and please report this with the model"


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that is asked for one model."""

    options: Options = dataclasses.field(default_factory=Options)
    paged: bool = False
    kv_cache: str | None = None
    prompts: Prompts = ()  # to calibrate `kv_cache` on
    verify: bool = True
    verify_seconds: float | None = None
    inputs: Arrays | None = None


def fuse(
    model_or_path: ModelSource,
    *,
    attention_only: bool = False,
    skip_padding: bool | None = None,
    static_cache: bool = False,
    paged: bool = False,
    kv_cache: str | None = None,
    calibrate: Calibration | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    verify: bool = True,
    require_verified: bool = False,
    verify_seconds: float | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
) -> Fused:
    """Rewrites a model to use our operators, as the command and its flags do. The model passed in does not change.

    Raises MismatchError if the result differs from the original, on made-up inputs or on `inputs`.
    """
    if static_cache and paged:
        raise InputError("a cache cannot be both static and paged")
    if kv_cache not in (None, *FORMATS):
        raise InputError(f"kv_cache must be one of {', '.join(FORMATS)}, not {kv_cache!r}")
    if (kv_cache is None) != (calibrate is None):
        raise InputError("kv_cache and calibrate go together")
    job = Job(
        options=Options(attention_only=attention_only, skip_padding=skip_padding, static_cache=static_cache),
        paged=paged,
        kv_cache=kv_cache,
        prompts=() if calibrate is None else read_prompts(calibrate, lambda: tokenizer_of(model_or_path, tokenizer)),
        verify=verify,
        verify_seconds=verify_seconds,
        inputs=_arrays(inputs),
    )
    return run_job_or_raise(as_model(model_or_path), job, require_verified)


def run_job_or_raise(model: ir.Model, job: Job, require_verified: bool = False) -> Fused:
    """Raises for a result that differs, and warns of one that is unverified."""
    fused = run_job(model, job)
    if fused.verification.failures:
        found = fused.verification.first_failure.describe()
        raise MismatchError(f"the fused model does not match the original: {found}; {fused.advice()}")
    if fused.is_unverified and require_verified:
        raise MismatchError(fused.advice())
    if fused.is_unverified and job.verify:
        warnings.warn(fused.advice(), RuntimeWarning, stacklevel=3)
    return fused


def verify(
    first: ModelSource,
    second: ModelSource,
    *,
    inputs: Mapping[str, np.ndarray] | None = None,
    tolerance: float | None = None,
    seconds: float | None = None,
    progress: Progress = _log.debug,
) -> Verification:
    """Compares two models, and takes the first to be right. Raises InputError if they cannot be compared."""
    models = [as_model(first), as_model(second)]
    if inputs is None and any(node.op_type == "PagedAttention" for model in models for node in our_nodes(model)):
        raise InputError("a paged model has inputs of its own; 'fuse --paged' checks it against its original")
    verification = verify_models(
        *models, inputs=_arrays(inputs), tolerance=tolerance, seconds=seconds, progress=progress
    )
    if not verification.checks:
        raise InputError(f"cannot compare: {'; '.join(verification.notes)}")
    return verification


def tokenizer_of(model: ModelSource, tokenizer: str | os.PathLike[str] | None) -> Path:
    if tokenizer is not None:
        return Path(tokenizer)
    if not isinstance(model, str | os.PathLike):
        raise InputError("to calibrate a model in memory on text, name the folder of its tokenizer.json as `tokenizer`")
    return find_tokenizer(Path(model))


def run_job(original: ir.Model, job: Job, progress: Progress = _log.debug) -> Fused:
    """Like `fuse`, but a mismatch is left in the result for the caller to show."""
    fused = _rewrite(original, job, progress)
    if (job.kv_cache or job.paged) and not fused.report.changed:
        fused.verification.notes.clear()  # that nothing changed
    if job.kv_cache and not fused.verification.failures:
        plain = fused.model
        fused.model = quantise_cache(plain, job.kv_cache, lambda model: channel_peaks(model, job.prompts, progress))
        progress("measuring the change in the logits")
        fused.logit_change = measure_change(plain, fused.model, job.prompts)
        fused.report.changed = True
        if job.verify:
            fused.verification.checks.append(fused.logit_change.check())
    if job.paged and not fused.verification.failures:
        progress("paging the cache")
        contiguous, fused.model = fused.model, page_cache(fused.model)
        fused.report.changed, fused.report.in_place = True, is_safe_in_place(fused.model)
        if job.verify:
            verify_paged(contiguous, fused.model, fused.verification, job.verify_seconds)
    _log.debug(
        "fused %d layers and left %d; %s", len(fused.report.fused), len(fused.report.left), fused.verification.status
    )
    return fused


def _rewrite(original: ir.Model, job: Job, progress: Progress) -> Fused:
    progress("rewriting")
    model = original.clone()
    stages: list[ir.Model] = []
    keep = (lambda: stages.append(model.clone())) if job.verify else None
    report = rewrite_model(model, after_attention=keep, **dataclasses.asdict(job.options))
    if job.options.static_cache and not report.static_cache and Signature(original).pasts:
        raise InputError(f"this model cannot have a static cache: {report.static_cache_reason}")
    if report.changed:
        stamp(model, safe_in_place=report.in_place)
    else:
        model, report.in_place = original, report.in_place or is_safe_in_place(original)
    stage = stages[0] if stages and any(change.count for change in report.changes) else None
    windowed = any(n.domain == MICROSOFT and attribute(n, "local_window_size", -1) > 0 for n in all_nodes(original))
    return Fused(model, report, verify_rewrite(original, model, job, progress, stage), has_contrib_window=windowed)


def _arrays(inputs: Mapping[str, np.ndarray] | None) -> Arrays | None:
    return None if inputs is None else {name: np.asarray(array) for name, array in inputs.items()}


def verify_rewrite(
    original: ir.Model, model: ir.Model, job: Job, progress: Progress, stage: ir.Model | None = None
) -> Verification:
    """Rewriting works without ONNX Runtime; the result is then unverified."""
    if model is original or not job.verify:
        return Verification(notes=["nothing changed" if model is original else "verification was turned off"])
    try:
        onnxruntime()
    except InputError as error:
        return Verification(notes=[str(error)], unfinished=True)
    return verify_models(
        original, model, inputs=job.inputs, is_rewrite=True, stage=stage, seconds=job.verify_seconds, progress=progress
    )
