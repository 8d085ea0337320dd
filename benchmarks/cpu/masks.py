"""The workload of a call with a mask or a bias of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.masks import Masked
from ort_attention.bench.workloads import Array, Workload


class MaskedWorkload(Workload):
    shape: Masked

    def _relative_bias(self) -> Array:
        return np.random.default_rng(1).standard_normal((self.shape.heads, 2 * self.shape.total - 1), np.float32)

    def bias(self, heads: slice, queries: Array) -> Array | float:
        if self.shape.kind != "relative bias":
            return 0.0
        return self._relative_bias()[heads, np.arange(self.shape.total) - queries[:, None] + self.shape.total - 1]

    def noncausal_node(self) -> tuple[str, dict[str, Array], dict[str, Any]]:
        operator, inputs, attributes = super().noncausal_node()
        integers, more = self.shape.mask_inputs()
        if self.shape.kind == "relative bias":
            inputs["relative_bias"] = self._relative_bias()
        return "VarlenAttention" if self.shape.kind == "ragged" else operator, inputs | integers, attributes | more
