"""`fuse`: rewrites a model, verifies the result and stamps it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Signature
from ort_attention.errors import InputError, MismatchError
from ort_attention.files import ModelSource, as_model, save_model
from ort_attention.graph.stamp import is_safe_in_place, stamp
from ort_attention.passes.pipeline import Report, rewrite_model
from ort_attention.runtime.installation import onnxruntime
from ort_attention.verification import Verification, verify_models
from ort_attention.verification.checker import Progress


@dataclass
class Fused:
    model: ir.Model
    report: Report
    verification: Verification

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model atomically. `path` may be the file that it came from."""
        save_model(self.model, path)


def fuse(
    model_or_path: ModelSource,
    *,
    static_cache: bool = False,
    verify: bool = True,
    inputs: Mapping[str, np.ndarray] | None = None,
) -> Fused:
    """Replaces a model's attention with our operators. The model that is passed in does not change.

    The result is compared with the original on made-up inputs, or on `inputs`. If they differ, MismatchError is raised.
    """
    fused = rewrite_and_verify(as_model(model_or_path), static_cache=static_cache, verify=verify, inputs=inputs)
    if failures := fused.verification.failures:
        raise MismatchError(f"the fused model does not match the original: {failures[0].describe()}")
    return fused


def rewrite_and_verify(
    original: ir.Model,
    *,
    static_cache: bool = False,
    verify: bool = True,
    inputs: Mapping[str, np.ndarray] | None = None,
    progress: Progress = lambda _: None,
) -> Fused:
    """Like `fuse`, but a mismatch is left in the result for the caller to show."""

    def attempt(exact_padding: bool) -> Fused:
        progress("rewriting")
        model = original.clone()
        report = rewrite_model(model, static_cache=static_cache, exact_padding=exact_padding)
        if static_cache and not report.static_cache and Signature(original).pasts:
            raise InputError(f"this model cannot have a static cache: {report.static_cache_reason}")
        if report.changed:
            stamp(model, safe_in_place=report.in_place)
        else:
            model, report.in_place = original, report.in_place or is_safe_in_place(original)
        return Fused(model, report, verify_rewrite(original, model, enabled=verify, inputs=inputs, progress=progress))

    first = attempt(exact_padding=False)
    # Our nodes give zeros where a padded token sees no key. That matters only if the model reads padded positions,
    # as some pooling does; the mask must then stay a bias.
    hides_padding = any({"causal", "padding"} <= set(layer.absorbed) for layer in first.report.layers)
    if first.verification.failures and hides_padding and not static_cache:
        second = attempt(exact_padding=True)
        if not second.verification.failures:
            second.verification.note("this model reads padded positions, so its mask was kept as a bias")
            return second
    return first


def verify_rewrite(
    original: ir.Model,
    model: ir.Model,
    *,
    enabled: bool,
    inputs: Mapping[str, np.ndarray] | None = None,
    progress: Progress,
) -> Verification:
    """Rewriting works without ONNX Runtime; the result is then unverified."""
    if model is original or not enabled:
        return Verification(notes=["nothing changed" if model is original else "verification was turned off"])
    try:
        onnxruntime()
    except InputError as error:
        return Verification(notes=[str(error)])
    given = None if inputs is None else {name: np.asarray(array) for name, array in inputs.items()}
    return verify_models(original, model, inputs=given, is_rewrite=True, progress=progress)
