"""Checks that two models give the same answers."""

from ort_attention.verification.calls import Progress
from ort_attention.verification.checker import verify_models
from ort_attention.verification.results import Check, Verification

__all__ = ["Check", "Progress", "Verification", "verify_models"]
