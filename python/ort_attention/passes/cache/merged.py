"""Removes the If of a merged decoder, since ONNX Runtime captures no CUDA graph that has one.

The branch that continues the cache serves the first call too, once that is proved to give what the other branch gives.
All that stays of the other is the projection of the encoder's states, which in later calls is given no rows.
"""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.survey import Dim, Survey
from ort_attention.analysis.symbolic.geometry import pads
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import is_our_attention, named_inputs, set_input
from ort_attention.graph.reading import (
    ancestry,
    attribute,
    constant_of,
    made_by,
    node_name,
    op,
    operands,
    remove_nodes,
    subgraphs,
    tidy,
)
from ort_attention.passes import cleanup
from ort_attention.passes.attention.writing.lengths import Lengths, for_each_entry
from ort_attention.passes.cache.first_call import FirstCall, appends
from ort_attention.passes.report import Refusal

_ANY_KEY = 1 << 29
_PROJECTED_ROWS = "projected_encoder_rows"


def remove_branches(model: ir.Model) -> None:
    """After a Refusal, the model is spoilt."""
    for node in [node for node in model.graph if op(node) == "If"]:
        if len(continuing := [branch for branch in subgraphs(node) if any(map(appends, branch))]) == 1:
            try:
                _Joiner(model, node, continuing[0]).run()
            except Refusal as refusal:
                raise Refusal(f"{refusal.reason}; fuse the decoders that were exported separately") from refusal
            tidy(model)


class _Joiner:
    def __init__(self, model: ir.Model, choice: ir.Node, later: ir.Graph) -> None:
        graph, self.build = model.graph, Builder.of(model)
        (first,) = (branch for branch in subgraphs(choice) if branch is not later)
        self.condition, self.is_then = operands(choice)[0], later is attribute(choice, "then_branch")
        self.names = [value.name for value in choice.outputs]
        self.first_results, self.first = self._move_out(first)
        results, self.later = self._move_out(later)
        # What the later calls leave empty is wanted only from the first.
        self.empty = {i: self.build.unshared("Identity", each) for i, each in enumerate(results) if _is_empty(each)}
        self.results = [self.empty.get(index, each) for index, each in enumerate(results)]
        cleanup.replace(self.build, dict(zip(choice.outputs, self.results, strict=True)))
        remove_nodes([choice])
        graph.sort()
        self.survey = Survey(graph, self.build.opset)
        growing = {value for node in filter(appends, self.later) for value in node.inputs[3:5]}
        self.lengths = Lengths(self.survey, self.build, [v for v in graph.inputs if v not in growing], None)

    def _move_out(self, branch: ir.Graph) -> tuple[list[ir.Value], list[ir.Node]]:
        """The two branches use the same names."""
        results, nodes, weights = list(branch.outputs), list(branch), list(branch.initializers.values())
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(nodes)
        named: list[ir.Node | ir.Value] = [*nodes, *weights, *(v for node in nodes for v in node.outputs if v.name)]
        for each in named:
            each.name = self.build.fresh_name(str(each.name).removeprefix("ort_attention/"))
        self.build.graph.extend(nodes)
        for weight in weights:
            self.build.graph.register_initializer(weight)
        return results, nodes

    def _choose(self, first: ir.Value | list[int], later: ir.Value | list[int]) -> ir.Value:
        return self.build("Where", self.condition, *((later, first) if self.is_then else (first, later)))

    def _size(self, dim: Dim, near: ir.Value) -> ir.Value:
        return self.build.vector([self.lengths.size(dim, near)])

    def run(self) -> None:
        numbers = FirstCall(self.survey, self.first, self.later)
        for index, (first, later) in enumerate(zip(self.first_results, self.results, strict=True)):
            if index not in self.empty and numbers[self._unpadded(first, later)] != numbers[later]:
                raise Refusal(f"its two branches are not shown to give the same '{self.names[index]}'")
        twins: dict[int, ir.Node] = {}
        for node in filter(is_our_attention, self.first):
            if attribute(twins.setdefault(numbers[node.outputs[0]], node), "causal", 1) != attribute(node, "causal", 1):
                raise Refusal(f"node '{node_name(node)}' differs from another only in being causal")
        for node in filter(is_our_attention, self.later):
            twin = twins.get(numbers[node.outputs[0]], node)
            if attribute(node, "causal", 1) != attribute(twin, "causal", 1):
                self._be_causal_at_first(node)

        kept = {index: self._without_attention(self.first_results[index]) for index in self.empty}
        given = [named_inputs(source)[name] for source in numbers.sources.values() for name in ("key", "value")]
        self._starve_later(list(ancestry([*given, *kept.values()])), {self.survey.dims(each)[1] for each in given})
        for node, source in numbers.sources.items():
            self._read_either(node, source)
        for index, value in kept.items():
            result = self.empty[index]
            result.producer().replace_input_with(0, value)  # type: ignore[union-attr]
            if result.shape is not None and len(result.shape) == 4:
                result.shape = ir.Shape([*result.shape[:2], _PROJECTED_ROWS, result.shape[3]])

    def _unpadded(self, first: ir.Value, later: ir.Value) -> ir.Value:
        """The rows that fill a cache's buffer mean nothing."""
        filler, writer = made_by(first, "Pad"), later.producer()
        if filler is None or writer is None or not appends(writer) or later.index() not in (1, 2):
            return first
        batch, heads, rows, channels = pads(self.survey, filler, 4)
        return first if any(each != 0 for each in (*batch, *heads, rows[0], *channels)) else operands(filler)[0]

    def _be_causal_at_first(self, node: ir.Node) -> None:
        """A branch that was traced with one token may have no mask."""
        inputs = named_inputs(node)
        if attribute(node, "causal", 1) or "key_ends" in inputs:
            raise Refusal(f"node '{node_name(node)}' has another mask than its twin in the first call")
        build, tokens = self.build, self._size(self.survey.dims(inputs["query"])[1], inputs["query"])
        end = build("Add", self._choose(tokens, build("Add", tokens, [_ANY_KEY])), [1])
        ends = build("Range", *(build("Gather", each, 0) for each in (build("Sub", end, tokens), end)), 1)
        set_input(node, "key_ends", build.unsqueeze(ends, 0))

    def _without_attention(self, value: ir.Value) -> ir.Value:
        """The keys or values that an attention node keeps. It would copy them in each later call."""
        node = value.producer()
        if node is None or not is_our_attention(node):
            return value
        _, heads, _, size = self.survey.dims(value)
        source = named_inputs(node).get(("", "key", "value", "")[value.index() or 0])
        if source is None or not isinstance(size, int) or not isinstance(heads, int):
            raise Refusal(f"only the first call gives an output of node '{node_name(node)}'")
        return self.build.transpose(self.build("Reshape", source, [0, 0, heads, size]), (0, 2, 1, 3))

    def _starve_later(self, values: list[ir.Value], lengths: set[Dim]) -> None:
        """In later calls, what the first call makes from the encoder's tokens is made from none."""
        first = set(self.first)
        for node in dict.fromkeys(node for value in values if (node := value.producer()) in first):
            assert node is not None
            if is_our_attention(node):
                raise Refusal(f"the keys that it stores depend on the attention of '{node_name(node)}'")
            for value in node.outputs:
                if constant_of(value) is None:
                    value.shape = None  # the memory planner trusts names
            for place, source in enumerate(node.inputs):
                if source is None or source.producer() in first or not self.survey.facts[source].is_activation:
                    continue
                dims = self.survey.dims(source)
                if axis := next((axis for axis in range(1, len(dims)) if dims[axis] in lengths), None):
                    rows = self._choose(self._size(dims[axis], source), [0])
                    node.replace_input_with(place, self.build("Slice", source, [0], rows, [axis]))

    def _read_either(self, node: ir.Node, source: ir.Node) -> None:
        """Gives a node that reads stored keys the new ones too. In each call, one of the two has no rows."""
        survey, build, inputs, given = self.survey, self.build, named_inputs(node), named_inputs(source)
        batch, rows, _ = survey.dims(given["key"])
        entry = (survey.algebra.index("entry", batch),)
        at_first, later = (survey.vector(each["total_sequence_length"])[0] for each in (given, inputs))
        lasts = [survey.element(each["seqlens_k"], entry) for each in (given, inputs)]
        if at_first != rows or lasts != [at_first - 1, later - 1]:
            raise Refusal(f"node '{node_name(node)}' does not attend to all of the encoder's tokens")
        total = self._choose(self._size(rows, given["key"]), self._size(later, inputs["total_sequence_length"]))
        set_input(node, "key", given["key"])
        set_input(node, "value", given["value"])
        set_input(node, "total_sequence_length", build.cast(total, ir.DataType.INT32))
        set_input(node, "seqlens_k", for_each_entry(build, total, self._size(batch, given["key"]), less_one=True))


def _is_empty(value: ir.Value) -> bool:
    return (tensor := constant_of(value)) is not None and tensor.size == 0
