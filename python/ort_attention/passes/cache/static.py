"""Makes the length a device input, so that a decode step can be captured as a CUDA graph and replayed.

A captured graph freezes every shape. So the mask becomes as wide as the cache, `total_sequence_length` becomes its
capacity, and whatever else was computed from the mask's width is computed from the new input instead.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.kernels import ELEMENTWISE, slices_of
from ort_attention.analysis.plan import PAST, is_mask
from ort_attention.analysis.shapes import Unknown
from ort_attention.analysis.survey import Survey
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import LENGTH_INPUT, is_our_attention, named_inputs, schema
from ort_attention.graph.reading import ancestry, node_name, op, operands, readers, remove_nodes, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.attention.writing.lengths import Lengths
from ort_attention.passes.report import Refusal

_LENGTH_SLOTS = {"seqlens_k": -1, "key_total_sequence_lengths": 0}  # and what each adds to the length
_PASS_DATA_ON = ("Unsqueeze", "Squeeze", "Reshape", "Expand", "Identity", "Transpose", "Concat", "Gather", "Tile")


class _Rewirer:
    def __init__(self, survey: Survey, build: Builder, layers: list[ir.Node]) -> None:
        self.survey, self.build, self.layers = survey, build, layers
        self.lengths = Lengths(survey, build, None)
        self.length = ir.Value(name=LENGTH_INPUT, type=ir.TensorType(ir.DataType.INT32), shape=ir.Shape([1]))
        self.query = operands(layers[0])[0]
        self.batch, self.tokens = survey.dims(self.query)[:2]
        sizes = survey.plan.scenario(1)
        # The same batch and new tokens, after pasts of several lengths.
        self.pasts = (sizes[PAST], sizes[PAST] + 1, 2 * sizes[PAST] + 5, survey.plan.sizes[PAST][2])
        self.probes = [survey.probe_at(survey.plan, sizes | {PAST: past}) for past in self.pasts]
        self.replacements: dict[ir.Value, ir.Value] = {}

    def _changes_shape(self, value: ir.Value) -> bool:
        return len({probe.shape(value) for probe in self.probes}) > 1

    def varies(self, value: ir.Value) -> bool:
        if self._changes_shape(value):
            return True
        first, *others = (probe.data(value) for probe in self.probes)
        return not all(np.array_equal(first, other) for other in others)

    def _positions(self, offset: int) -> ir.Value:
        """Range takes host values and writes on the device, so no copy is needed."""
        count = self.build.vector([self.lengths.size(self.tokens, self.query)])
        start = self.build("Gather", self.build("Sub", [offset], count), 0)
        return self.build("Add", self.build("Range", start, offset, 1), self.build.cast(self.length, ir.DataType.INT64))

    def _position_offset(self, runs: list[np.ndarray]) -> int | None:
        """If these are the new tokens' positions plus a constant, that constant."""
        if any(run.shape != (self.tokens[1],) for run in runs):
            return None
        offsets = np.unique(
            [run - np.arange(self.tokens[1]) - past for run, past in zip(runs, self.pasts, strict=True)]
        )
        return int(offsets[0]) if len(offsets) == 1 and offsets[0] == int(offsets[0]) else None

    def _as_positions(self, value: ir.Value, node: ir.Node) -> ir.Value | None:
        if (offset := self._position_offset([probe.data(value) for probe in self.probes])) is not None:
            return self.build.cast(self._positions(offset), self.survey.dtype(value))
        if op(node) != "Slice" or len(table := {probe.shape(operands(node)[0]) for probe in self.probes}) != 1:
            return None
        (shape,) = table
        cuts = [slices_of(len(shape), *(probe.data(each) for each in operands(node)[1:])) for probe in self.probes]
        axes = [axis for axis in range(len(shape)) if any(cut[axis] != slice(None) for cut in cuts)]
        if len(axes) == 1 and not self.varies(operands(node)[0]):
            offset = self._position_offset([np.arange(shape[axes[0]])[cut[axes[0]]] for cut in cuts])
            if offset is not None:
                return self.build("Gather", operands(node)[0], self._positions(offset), axis=axes[0])
        return None

    def move_to_device(self, value: ir.Value) -> None:
        """Have a value that the sizes decide follow the new input."""
        node = value.producer()
        if node is None or value in self.replacements or not self.survey.facts[value].sized or not self.varies(value):
            return
        if not self._changes_shape(value):
            if (positions := self._as_positions(value, node)) is not None:
                self.replacements[value] = positions
                return
            is_fixed_slice = op(node) == "Slice" and not any(map(self.varies, operands(node)[1:]))
            if op(node) in ELEMENTWISE or op(node) in _PASS_DATA_ON or is_fixed_slice:
                for source in operands(node):
                    self.move_to_device(source)
                return
        raise Refusal(f"node '{node_name(node)}' needs the length on the host")

    def _rewire_lengths(self, layer: ir.Node) -> None:
        for name, offset in _LENGTH_SLOTS.items():
            if (value := named_inputs(layer).get(name)) is None or not self.survey.facts[value].from_shapes:
                continue
            pairs = zip(self.probes, self.pasts, strict=True)
            if not all((probe.data(value) == past + self.tokens[1] + offset).all() for probe, past in pairs):
                self.move_to_device(value)  # lengths of another kind, such as those of cross-attention
                continue
            each = self.build("Add", self.length, self.build.constant([offset], ir.DataType.INT32))
            batch = self.build.vector([self.lengths.size(self.batch, self.query)])
            self.replacements[value] = self.build("Expand", each if offset else self.length, batch)

    def _check_mask_readers(self, value: ir.Value) -> None:
        """The mask gets wider, with zeros. Only a sum and our own nodes take no notice."""
        for node in readers(value):
            is_key_mask = is_our_attention(node) and named_inputs(node).get("key_mask") is value
            if op(node) in ("Cast", "Identity"):
                self._check_mask_readers(node.outputs[0])
            elif op(node) != "ReduceSum" and not is_key_mask:
                raise Refusal(f"node '{node_name(node)}' computes something as wide as the attention mask")

    def run(self, nodes: list[ir.Node]) -> None:
        facts = self.survey.facts
        for value, dims in self.survey.plan.dims.items():
            if is_mask(value) and PAST in dims[-1]:
                self._check_mask_readers(value)
        for layer in self.layers:
            self._rewire_lengths(layer)
        for node in nodes:
            if all(facts[value].from_shapes for value in node.outputs) and not node.outputs[0].is_graph_output():
                continue
            total = schema(node.op_type)["inputs"].index("total_sequence_length") if is_our_attention(node) else None
            for index, source in enumerate(node.inputs):
                if source is not None and index != total and facts[source].from_shapes:
                    self.move_to_device(source)


def make_static(model: ir.Model, build: Builder) -> None:
    """For a model that is safe in place. If it raises a Refusal, the model is as it was."""
    graph = model.graph
    live = {value.producer() for value in ancestry(graph.outputs)}
    nodes = [node for node in graph.all_nodes() if node in live]
    layers = [node for node in graph if is_our_attention(node)]
    needed = [value for layer in layers for value in (*operands(layer), layer.outputs[0])]
    survey = Survey(list(graph.inputs), needed, Facts(graph), build.opset)
    try:
        if PAST not in survey.plan.lengths:
            raise Refusal("the length of its cache is fixed")
        rewirer = _Rewirer(survey, build, layers)
        rewirer.run(nodes)
    except (Refusal, Unknown) as error:
        remove_nodes(build.nodes)
        raise Refusal(str(error)) from error
    graph.inputs.append(rewirer.length)
    cleanup.replace(build, rewirer.replacements)
    tidy(model)
