"""Gives two models the same past where a cache holds 8-bit codes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Input, Signature
from ort_attention.graph.reading import constant_of, optional_input
from ort_attention.verification.compare import Arrays

_TYPICAL_CODE = {ir.DataType.INT8: 30, ir.DataType.FLOAT8E4M3FN: 60}  # a quarter of what calibration sees at most
_SCALE_OF_PAST = {3: 12, 4: 13}  # inputs of GroupQueryAttention


class Codes:
    def __init__(self, first: Signature, second: Signature) -> None:
        sides = [
            {past.name: past for past in signature.pasts if past.dtype.bitwidth <= 8} for signature in (first, second)
        ]
        self._coded = [set(side) for side in sides]
        self._pasts = sides[0] | sides[1]
        self._scales = {
            name: _scale(past) for name, past in self._pasts.items() if name not in sides[0].keys() & sides[1]
        }
        # The new rows may saturate, or round the other way. The other outputs show what was written.
        self.presents = {past.present for past in self._pasts.values()}
        self.can_feed = all(scale is not None for scale in self._scales.values())
        self.same = not self._scales

    def feeds(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """Takes made-up pasts, with a deviation of 1. Each model gets codes, or the values that they stand for."""
        first, second = dict(arrays), dict(arrays)
        for name, past in self._pasts.items():
            codes = np.clip(arrays[name].astype(np.float32) * _TYPICAL_CODE.get(past.dtype, 30), -127, 127)
            codes = codes.astype(past.dtype.numpy())
            for feeds, coded in zip((first, second), self._coded, strict=True):
                scale = self._scales.get(name)
                feeds[name] = codes if name in coded or scale is None else codes.astype(np.float32) * scale
        return first, second


def _scale(past: Input) -> np.ndarray | None:
    for node, index in past.value.uses():
        if node.op_type == "GroupQueryAttention" and index in _SCALE_OF_PAST and past.dtype in _TYPICAL_CODE:
            tensor, heads = (
                constant_of(optional_input(node, _SCALE_OF_PAST[index])),
                node.attributes.get_int("kv_num_heads"),
            )
            if tensor is not None:
                return tensor.numpy().reshape(1, heads or 1 if tensor.size > 1 else 1, 1, -1)
    return None
