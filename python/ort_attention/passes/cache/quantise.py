"""Gives a fused decoder an 8-bit cache, with scales that fit the values that it was seen to hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import named_inputs, set_input
from ort_attention.graph.reading import attribute, tidy
from ort_attention.passes.cache.owners import cache_owners

Peaks = dict[str, np.ndarray]  # for each past, the largest magnitude in each channel: [1, heads, 1, channels]


@dataclass(frozen=True)
class _Format:
    dtype: ir.DataType
    largest_code: float
    headroom: float  # for text whose values exceed the calibration's; a float format pays nothing for it


FORMATS = {"int8": _Format(ir.DataType.INT8, 127, 1.25), "fp8": _Format(ir.DataType.FLOAT8E4M3FN, 448, 2.0)}


def quantise_cache(fused: ir.Model, kind: str, find_peaks: Callable[[ir.Model], Peaks]) -> ir.Model:
    """`find_peaks` runs the model, and is called only once that is known to take such a cache."""
    model, chosen = fused.clone(), FORMATS[kind]
    owners = cache_owners(model, "a quantised cache")
    if any(attribute(node, "k_quant_type", "NONE") != "NONE" for node in owners):
        raise InputError("the model's cache is quantised already; start from the original")
    peaks = find_peaks(fused)
    build = Builder.of(model)
    for node in owners:
        inputs = named_inputs(node)
        for letter, past, present in zip(
            "kv", (inputs["past_key"], inputs["past_value"]), node.outputs[1:3], strict=True
        ):
            peak = peaks[past.name or ""]
            if letter == "k" and attribute(node, "do_rotary"):
                peak = _over_rotations(peak, inputs["cos_cache"], bool(attribute(node, "rotary_interleaved")))
            scale = np.maximum(peak, max(float(peak.max()) * 1e-3, 1e-6)) * (chosen.headroom / chosen.largest_code)
            set_input(node, f"{letter}_scale", build.constant(scale.astype(np.float32)))
            node.attributes.add(ir.AttrString(f"{letter}_quant_type", "PER_CHANNEL"))
            past.type, present.type = ir.TensorType(chosen.dtype), ir.TensorType(chosen.dtype)
        node.attributes.add(ir.AttrInt64("kv_cache_bit_width", 8))
    if chosen.dtype.is_floating_point():
        _allow_float8(model)
    tidy(model)
    return model


def _allow_float8(model: ir.Model) -> None:
    """Before opset 19, Shape takes no float8, and neither does IR version 8."""
    model.ir_version = max(model.ir_version, 9)
    if model.opset_imports[""] >= 19:
        return
    for node in model.graph:
        if node.op_type == "Shape" and node.inputs[0] and node.inputs[0].dtype == ir.DataType.FLOAT8E4M3FN:
            raise InputError("a float8 cache needs opset 19 or later in this model; export it so, or use int8")


def _over_rotations(peak: np.ndarray, cos: ir.Value, interleaved: bool) -> np.ndarray:
    """Gives both channels of a rotary pair its radius: at later positions a slow pair turns further than was seen."""
    width = cos.shape[-1] if cos.shape else None
    half = width if isinstance(width, int) else peak.shape[-1] // 2
    pairs = np.arange(half)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + half)
    result = peak.copy()
    result[..., first] = result[..., second] = np.hypot(peak[..., first], peak[..., second])
    return result
