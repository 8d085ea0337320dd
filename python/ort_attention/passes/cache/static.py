"""Makes the length a device input, so that a decode step can be captured as a CUDA graph and replayed.

A captured graph freezes every shape. So the mask becomes as wide as the cache, `total_sequence_length` becomes its
capacity, and whatever else was computed from the mask's width is computed from the new input instead.
"""

from __future__ import annotations

import enum

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import ELEMENTWISE
from ort_attention.analysis.survey import Dim, Survey
from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.elements import scalar
from ort_attention.analysis.symbolic.expressions import Expr, as_atom, has_kind, variables
from ort_attention.analysis.symbolic.geometry import cuts
from ort_attention.analysis.symbolic.scalars import whole_number
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import LENGTH_INPUT, is_our_attention, named_inputs, schema, set_input
from ort_attention.graph.reading import (
    attribute,
    node_name,
    op,
    operands,
    readers,
    tidy,
)
from ort_attention.passes import cleanup
from ort_attention.passes.attention.writing.lengths import Lengths, for_each_entry
from ort_attention.passes.cache.capacity import lent_width
from ort_attention.passes.cache.first_call import appends
from ort_attention.passes.cache.in_place import judge_in_place
from ort_attention.passes.cache.merged import remove_branches
from ort_attention.passes.report import Refusal, Report

_LENGTH_SLOTS = {"seqlens_k": -1, "key_total_sequence_lengths": 0}  # and what each adds to the length
_BY_KEY = ("attention_bias", "key_mask", "key_segments")
_PASS_DATA_ON = ("Unsqueeze", "Squeeze", "Reshape", "Expand", "Identity", "Transpose", "Concat", "Gather", "Tile")


class _Spare(enum.Enum):
    """What a tensor that is made of the mask holds past the length, in an entry that is not all padding."""

    ZERO = enum.auto()
    FALSE = enum.auto()  # zero, and 0 or 1 everywhere else
    POSITIVE = enum.auto()
    ANY = enum.auto()


class _Rewirer:
    def __init__(self, survey: Survey, build: Builder, layers: list[ir.Node]) -> None:
        self.survey, self.build, self.layers = survey, build, layers
        self.lengths = Lengths(survey, build, list(build.graph.inputs), None)
        self.length = ir.Value(name=LENGTH_INPUT, type=ir.TensorType(ir.DataType.INT32), shape=ir.Shape([1]))
        inputs = named_inputs(next(filter(appends, layers)))
        self.query, self.total = inputs["query"], survey.vector(inputs["total_sequence_length"])[0]
        self.batch, self.tokens = survey.dims(self.query)[:2]
        self.width = as_atom(self.total)
        self.replacements: dict[ir.Value, ir.Value] = {}
        self.operands: dict[tuple[ir.Node, int], ir.Value] = {}  # for values that the host needs too
        self._moved: set[ir.Value] = set()
        self._widened: set[ir.Value] = set()

    def _grows(self, *exprs: Expr) -> bool:
        return any(self.width in variables(expr) for expr in exprs)

    def _anywhere(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(self.survey.algebra.index(f"axis {axis}", dim) for axis, dim in enumerate(self.survey.dims(value)))

    def varies(self, value: ir.Value) -> bool:
        survey, node = self.survey, value.producer()
        if node is None or not survey.facts[value].sized:
            return False
        if self._grows(*survey.dims(value)):
            return True
        if op(node) == "Shape":
            return self._grows(*survey.vector(value))
        element = survey.element(value, self._anywhere(value))
        return any(map(self.varies, operands(node))) if has_kind(element, "element") else self._grows(element)

    def _on_device(self, number: Dim | None, count: Dim = 1) -> ir.Value | None:
        """`count` integers from `number` on, which is the length plus something that does not grow.

        Range takes host values and writes on the device, so no copy is needed.
        """
        if number is None or self._grows(offset := number - self.total, count):
            return None
        build = self.build
        ends = [build.vector([self.lengths.size(each, self.query)]) for each in (offset, offset + count)]
        steps = build("Range", *(build("Gather", end, 0) for end in ends), 1)
        return build("Add", steps, build.cast(self.length, ir.DataType.INT64))

    def _as_positions(self, value: ir.Value, node: ir.Node) -> ir.Value | None:
        survey = self.survey
        if op(node) == "Range":
            start, _, step = (whole_number(scalar(survey, each)) for each in operands(node))
            positions = self._on_device(start, survey.dims(value)[0]) if step == 1 else None
            return positions and self.build.cast(positions, survey.dtype(value))
        if op(node) != "Slice" or self.varies(table := operands(node)[0]):
            return None
        pairs = enumerate(zip(cuts(survey, value), survey.dims(table), strict=True))
        taken = [(axis, cut) for axis, (cut, dim) in pairs if cut != (0, 1, dim)]
        if len(taken) != 1 or taken[0][1].step != 1:
            return None
        positions = self._on_device(taken[0][1].start, taken[0][1].size)
        return positions and self.build("Gather", table, positions, axis=taken[0][0])

    def _as_length(self, value: ir.Value) -> ir.Value | None:
        dims = self.survey.dims(value)
        if any(dim != 1 for dim in dims) or not self.survey.dtype(value).is_integer():
            return None
        length = self._on_device(whole_number(scalar(self.survey, value)))
        shape = np.ones(len(dims), np.int64)
        return length and self.build.cast(self.build("Reshape", length, shape), self.survey.dtype(value))

    def move_to_device(self, reader: ir.Node, place: int) -> None:
        """Have an input that the sizes decide follow the new input."""
        value = reader.inputs[place]
        if value is None or (node := value.producer()) is None or value in self._moved or not self.varies(value):
            return
        if op(reader) in ELEMENTWISE and (length := self._as_length(value)) is not None:
            self.operands[reader, place] = length
            return
        self._moved.add(value)
        if not self._grows(*self.survey.dims(value)):
            if (positions := self._as_positions(value, node)) is not None:
                self.replacements[value] = positions
                return
            is_fixed_slice = op(node) == "Slice" and not any(map(self.varies, operands(node)[1:]))
            if op(node) in ELEMENTWISE or op(node) in _PASS_DATA_ON or is_fixed_slice:
                for index in range(len(node.inputs)):
                    self.move_to_device(node, index)
                return
        raise Refusal(f"node '{node_name(node)}' needs the length on the host")

    def _suits_the_capacity(self, name: str, value: ir.Value) -> bool:
        """Whether an input of our nodes is still right when it is made for more keys than are in use."""
        if name == "total_sequence_length":
            return True
        if name not in (*_BY_KEY, "relative_bias") or not self._grows(self.survey.dims(value)[-1]):
            return False
        *outer, last = self._anywhere(value)
        element = self.survey.element(value, (*outer, last))
        if name == "relative_bias" and (distance := as_atom(last)):
            element = self.survey.algebra.substitute(element, {distance: last + self.total})
        opaque = (atom.args[0] for atom in variables(element) if atom.kind == "element")
        return not self._grows(element) and not any(map(self.varies, opaque))

    def _rewire_layer(self, layer: ir.Node) -> None:
        for name, value in named_inputs(layer).items():
            place = schema(layer.op_type)["inputs"].index(name)
            if not self.survey.facts[value].from_shapes or self._suits_the_capacity(name, value):
                continue
            offset = _LENGTH_SLOTS.get(name)
            length = None if offset is None else whole_number(self.survey.element(value, self._anywhere(value)))
            batch = self.build.vector([self.lengths.size(self.batch, self.query)])
            if offset is not None and length == self.total + offset:
                each = self.build("Add", self.length, self.build.constant([offset], ir.DataType.INT32))
                self.operands[layer, place] = self.build("Expand", each if offset else self.length, batch)
            elif length is not None and not self._grows(length) and not has_kind(length, "index", "element"):
                keys = self.build.vector([self.lengths.size(length, value)])  # those of cross-attention
                self.operands[layer, place] = for_each_entry(self.build, keys, batch)
            else:
                self.move_to_device(layer, place)

    def _count_real_queries(self, layer: ir.Node) -> None:
        """A prompt that is padded on the right has fewer keys than tokens. With a capacity as its total, the node
        must be told so."""
        inputs, build = named_inputs(layer), self.build
        is_counted = "seqlens_k" in inputs and not self.survey.facts[inputs["seqlens_k"]].from_shapes
        if is_counted and appends(layer) and attribute(layer, "causal", 1) and "query_seqlens" not in inputs:
            keys = build("Add", build("Reshape", inputs["seqlens_k"], [-1]), build.constant([1], ir.DataType.INT32))
            tokens = for_each_entry(
                build, build.vector([self.lengths.size(self.tokens, self.query)]), build.vector([1])
            )
            set_input(layer, "query_seqlens", build("Min", keys, tokens))

    def _check_mask_readers(self, value: ir.Value, spare: _Spare) -> None:
        """The mask gets wider, with zeros. A sum of it takes no notice, nor do our nodes of keys past the length."""
        if value in self._widened:
            return
        self._widened.add(value)
        for node in readers(value):
            if is_our_attention(node):
                is_harmless = all(name in _BY_KEY for name, each in named_inputs(node).items() if each is value)
            elif op(node) == "Slice" and (picked := self._as_positions(node.outputs[0], node)) is not None:
                self.replacements[node.outputs[0]], is_harmless = picked, True  # a hybrid's, of its new tokens
            elif op(node) == "ReduceSum":
                is_harmless = spare in (_Spare.ZERO, _Spare.FALSE)
            elif is_harmless := self._keeps_keys_apart(node, value) and not node.outputs[0].is_graph_output():
                self._check_mask_readers(node.outputs[0], self._spare_after(node, value, spare))
            if not is_harmless:
                raise Refusal(f"node '{node_name(node)}' computes something as wide as the attention mask")

    def _spare_after(self, node: ir.Node, value: ir.Value, spare: _Spare) -> _Spare:
        """Llama 4 finds the left padding as the places where the mask's running sum is 0."""
        survey = self.survey
        if op(node) in ("Cast", "Identity") and spare in (_Spare.ZERO, _Spare.FALSE):
            return _Spare.FALSE if survey.dtype(node.outputs[0]) == ir.DataType.BOOL else spare
        if op(node) == "CumSum" and spare == _Spare.FALSE:
            is_along_keys = survey.scalar(operands(node)[1]) in (-1, len(survey.dims(value)) - 1)
            return _Spare.POSITIVE if is_along_keys else _Spare.ANY
        is_zero_test = op(node) == "Equal" and 0 in (survey.element(x, self._anywhere(x)) for x in operands(node))
        return _Spare.FALSE if is_zero_test and spare == _Spare.POSITIVE else _Spare.ANY

    def _keeps_keys_apart(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether what a node gives for a key depends on no later key."""
        if op(node) == "CumSum":
            return not attribute(node, "reverse", 0)
        dims = self.survey.dims(value)
        is_last = dims[-1:] == self.survey.dims(node.outputs[0])[-1:] == (self.total,)
        if op(node) == "Gather" and value is node.inputs[0]:
            return is_last and attribute(node, "axis", 0) % len(dims) < len(dims) - 1
        return is_last and (op(node) in ELEMENTWISE or op(node) in ("Expand", "Identity", "Reshape", "Unsqueeze"))

    def _works_by_key(self, node: ir.Node, source: ir.Value) -> bool:
        """Whether a node combines data with the keys' places, or looks it up by them, as segment ids are made."""
        result, survey = node.outputs[0], self.survey
        looks_up = op(node) == "Gather" and source is node.inputs[1] and survey.dims(result)[-1:] == (self.total,)
        if result.is_graph_output() or not (looks_up or self._keeps_keys_apart(node, source)):
            return False
        return survey.dims(source)[-1:] == (self.total,) and self._suits_the_capacity("key_segments", source)

    def run(self, nodes: list[ir.Node]) -> None:
        facts = self.survey.facts
        if self.width is None or self.width.kind != "size":
            raise Refusal("the length of its cache is fixed")
        for value in self.build.graph.inputs:
            if self.survey.has_dims(value) and self._grows(*self.survey.dims(value)):
                self._check_mask_readers(value, _Spare.ZERO)
        for node in nodes:
            if is_our_attention(node):
                self._rewire_layer(node)
                self._count_real_queries(node)
            elif not all(facts[value].from_shapes for value in node.outputs) or node.outputs[0].is_graph_output():
                for place, source in enumerate(node.inputs):
                    is_shape = (
                        place == 1
                        and op(node) in ("Expand", "Reshape")
                        and self._keeps_keys_apart(node, operands(node)[0])
                    )
                    if source is None or not facts[source].from_shapes or is_shape:
                        continue
                    if self._works_by_key(node, source):
                        self._check_mask_readers(node.outputs[0], _Spare.ANY)
                    else:
                        self.move_to_device(node, place)


def _rewire(model: ir.Model) -> None:
    graph, build = model.graph, Builder.of(model)
    judge_in_place(model, report := Report(changed=True))
    if not report.in_place:
        raise Refusal(report.in_place_reason or "it has no cache")
    if any(appends(node) and node.graph is not graph for node in graph.all_nodes()):
        raise Refusal("both branches of an If continue its cache")
    nodes, layers = list(graph.all_nodes()), [node for node in graph if is_our_attention(node)]
    rewirer = _Rewirer(Survey(graph, build.opset), build, layers)
    rewirer.run(nodes)
    graph.inputs.append(rewirer.length)
    for (node, place), value in rewirer.operands.items():
        node.replace_input_with(place, value)
    for layer in layers:
        layer.attributes.pop("exact_total", None)  # the total is now the capacity, in place or not
    cleanup.replace(build, rewirer.replacements)
    tidy(model)


def static_graph(source: ir.Model) -> ir.Graph:
    """Raises a Refusal, or returns a graph for the model, which is left as it was."""
    tidy(model := source.clone())
    try:
        remove_branches(model)
        with lent_width(model):
            _rewire(model)
    except Unknown as error:
        raise Refusal(str(error)) from error
    return model.graph
