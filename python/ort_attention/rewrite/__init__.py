"""The fuser: finds attention by what a graph computes, and replaces it with our operators."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.rewrite.report import DOMAIN, LENGTH_INPUT, Layer, Report

__all__ = ["DOMAIN", "LENGTH_INPUT", "Layer", "Report", "excerpt", "rewrite_model"]


def rewrite_model(model: ir.Model, *, static_cache: bool = False) -> Report:
    """Rewrite `model` in place, without reading its large weights."""
    raise NotImplementedError


def excerpt(model: ir.Model, layer: Layer) -> ir.Model | None:
    """The part of `model`, original or rewritten, that computes `layer`, with no large weights."""
    raise NotImplementedError
