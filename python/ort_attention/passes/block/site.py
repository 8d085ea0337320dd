"""What the rewrites of one graph share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.norms import MAX_CHANNELS, is_for_each_channel
from ort_attention.analysis.pasts import find_pasts
from ort_attention.analysis.survey import Survey
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import add_operator
from ort_attention.graph.reading import ancestry, data_needs, made_by, operands, readers
from ort_attention.passes.attention.writing.lengths import Lengths
from ort_attention.passes.attention.writing.tensors import Tensors


class Site:
    def __init__(self, model: ir.Model, build: Builder, shared_weights: AbstractSet[str], counts: Counter[str]) -> None:
        self.build, self.graph, self.counts = build, build.graph, counts
        self.nodes = list(build.graph)
        self.survey = Survey(build.graph, build.opset)
        pasts = find_pasts(model.graph.inputs, set(model.graph.all_nodes()))
        inputs = [value for value in dict.fromkeys([*model.graph.inputs, *self.graph.inputs]) if value not in pasts]
        self.tensors = Tensors(Lengths(self.survey, build, inputs, None))
        self.replacements: dict[ir.Value, ir.Value] = {}
        self._shared_weights = shared_weights

    def is_private(self, value: ir.Value) -> bool:
        """Whether a node of this graph makes it, and only one reads its data."""
        found = readers(value)
        return value.graph is self.graph and not value.is_graph_output() and [n.graph for n in found] == [self.graph]

    def is_frozen(self, value: ir.Value) -> bool:
        """Whether it may be copied: no caller can override it, and no other file shares it."""
        if not self.survey.facts[value].from_shapes:
            return False
        return not any(v.is_graph_input() or v.name in self._shared_weights for v in ancestry([value], data_needs))

    def vector(self, value: ir.Value) -> np.ndarray | None:
        data = self.survey.constant(value, MAX_CHANNELS) if self.is_frozen(value) else None
        return None if data is None else data.ravel()

    def as_vector(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """One number for each channel, as our operators take it."""
        value = value if len(self.survey.dims(value)) == 1 else self.build("Reshape", value, [-1])
        return self.tensors.cast(value, self.survey.dtype(value), dtype)

    def without_bias(self, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        """What a vector is added to, to give `value`, and the vector."""
        node = made_by(value, "Add")
        for source, bias in (operands(node), operands(node)[::-1]) if node and value.graph is self.graph else ():
            fits = self.survey.has_dims(source) and self.survey.dims(source) == self.survey.dims(value)
            if fits and self.survey.facts[source].is_activation and is_for_each_channel(self.survey, bias, source):
                return source, bias
        return value, None

    def add(
        self,
        operator: str,
        inputs: Mapping[str, ir.Value | None],
        attributes: dict[str, Any],
        *results: ir.Value,
    ) -> None:
        """One of our nodes, in the place of `results`."""
        given = {name: value for name, value in inputs.items() if value is not None}
        node = add_operator(self.build, operator, given, attributes, len(results))
        for old, new in zip(results, node.outputs, strict=True):
            self.tensors.describe(new, self.survey.dtype(old), list(self.survey.dims(results[0])))
            self.replacements[old] = new
