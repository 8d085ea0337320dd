"""Checks that two models give the same answers."""

from ort_attention.verification.checker import verify_models
from ort_attention.verification.results import Check, Verification

__all__ = ["Check", "Verification", "verify_models"]
