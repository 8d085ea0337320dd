"""Has the fused model check the sizes that the analysis assumed, where a node would not notice that they differ.

A node checks its batch, its lengths, its caches and its key mask against each other. Another input whose elements are
merely combined broadcasts as it did, or has a shape that a node refuses. That leaves the sizes that are counted with.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from typing import NamedTuple

import onnx_ir as ir

from ort_attention.analysis.survey import Dim
from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.expressions import variables
from ort_attention.graph.reading import ancestry, data_needs, op, readers
from ort_attention.passes.attention.matching.layer import Attention
from ort_attention.passes.attention.writing.lengths import Lengths, Size

_PICKS = ("Shape", "Gather", "Slice")
_SHAPE_INPUTS = {("Expand", 1), ("Reshape", 1), ("Tile", 1), ("ConstantOfShape", 0)}


class _Check(NamedTuple):
    subject: ir.Value
    error: ir.Value  # int64, of one element: 0 if all is well
    rule: str


def _checked_by_nodes(layers: Iterable[Attention]) -> Iterator[ir.Value]:
    def copied(node: ir.Node) -> list[ir.Value]:
        return data_needs(node)[:1] if op(node) in ("Cast", "Identity", "Unsqueeze") else []

    for layer in layers:
        yield from ancestry(layer.operands.past or (), copied)
        if (mask := layer.mask.reading.mask) is not None and layer.mask.pattern.key_mask != 1:
            yield from ancestry([mask.value], copied)


def _made_from(sources: Iterable[ir.Value], known: AbstractSet[ir.Value] = frozenset()) -> set[ir.Value]:
    found = frontier = set(sources)
    while frontier:
        frontier = {output for value in frontier for node in readers(value) for output in node.outputs} - found - known
        found |= frontier
    return found


class SizeChecks:
    def __init__(self, lengths: Lengths, layers: Sequence[Attention]) -> None:
        self.lengths, self.survey, self.build = lengths, lengths.survey, lengths.build
        checked = {*_checked_by_nodes(layers), *([lengths.mask.value] if lengths.mask else [])}
        checks = [*self._of_sizes(checked), *self._of_stored_keys(layers), *self._of_residuals()] if layers else []
        self._checks = sorted(checks, key=lambda check: self.survey.depth(check.subject))

    def guarded(self, size: ir.Value, operands: Iterable[ir.Value]) -> ir.Value:
        """An int64 [1] value that cannot be had unless all checks pass that come no later than a node's operands."""
        depth = max(map(self.survey.depth, operands))
        for check in self._checks:
            if self.survey.depth(check.subject) <= depth:
                size = self.build("Reshape", size, self.build("Add", check.error, [1]))
                if (node := size.producer()) is not None and check.rule not in str(node.name):
                    node.name = f"{node.name}: {check.rule}"  # ONNX Runtime's error names the node
        return size

    def _of_stored_keys(self, layers: Sequence[Attention]) -> Iterator[_Check]:
        """A node that only reads its keys takes the rows beyond its length for spare ones."""
        survey = self.survey
        assumed = [survey.dims(size.args[0])[size.args[1]] for size in survey.assumed_sizes()]
        pasts = {value for layer in layers for value in layer.operands.past or ()}
        presents = {value for layer in layers for value in layer.operands.present or ()}
        for layer in layers:
            if layer.operands.new or not layer.operands.past or (keys := layer.operands.past[0]) in presents:
                continue
            length = layer.block.keys.length
            if not _share_a_size(assumed, length) or self.lengths.witnesses(length) <= pasts:
                continue
            if (expected := self.lengths.find(length, keys, lambda _: False)) is not None:
                yield self._of_axis(keys, 2, expected)

    def _of_axis(self, value: ir.Value, axis: int, expected: Size) -> _Check:
        build, dim = self.build, self.survey.dims(value)[axis]
        names = " and ".join(sorted(f"'{each.name}'" for each in self.lengths.witnesses(dim)))
        rule = f"axis {axis} of '{value.name}' must {f'match {names}' if names else f'have the size {dim}'}"
        return _Check(value, build("Abs", build("Sub", build.dimension(value, axis), build.vector([expected]))), rule)

    def _of_residuals(self) -> Iterator[_Check]:
        build = self.build
        for total, addend in self.survey.residuals.items():
            if total.graph is build.graph:
                error = build.sum(build("Abs", build("Sub", build("Shape", total), build("Shape", addend))), 0)
                yield _Check(total, error, f"'{total.name}' must have the shape of '{addend.name}'")

    def _of_sizes(self, checked: set[ir.Value]) -> Iterator[_Check]:
        """The largest inputs come first: what a smaller one is combined with needs no second check."""
        build, survey, assumed = self.build, self.survey, self.survey.assumed_sizes()
        full: dict[Dim, set[ir.Value]] = {}  # what is made from a tensor that is sure to have that size
        for size in sorted(assumed, key=lambda size: (survey.depth(size.args[0]), -len(survey.dims(size.args[0])))):
            value, axis = size.args
            if value in checked or not (value.graph is build.graph or value.is_graph_input()):
                continue
            dim, actual = survey.dims(value)[axis], build.dimension(value, axis)
            if (expected := self.lengths.find(dim, value, lambda _: False)) is None or expected is actual:
                continue
            if dim not in full:
                full[dim] = _made_from(self.lengths.witnesses(dim))
            if not assumed[size] or self._is_counted(value, dim, full[dim]):
                full[dim] |= _made_from([value], full[dim])
                yield self._of_axis(value, axis, expected)

    def _is_counted(self, source: ir.Value, dim: Dim, full: set[ir.Value]) -> bool:
        """Whether that size of `source` may be used as a number, and not only to give some tensor its shape."""
        stack = [(source, False)]
        seen = set(stack)
        while stack:
            value, is_size = stack.pop()
            for node, position in value.uses():
                result = node.outputs[0]
                gives_size = op(node) in ("Shape", "Size") or (is_size and (op(node), position) not in _SHAPE_INPUTS)
                if gives_size and not self._is_shape_code(result):
                    return True
                if gives_size and op(node) in _PICKS and not self._may_hold(result, dim):
                    continue
                found = {(each, gives_size) for each in node.outputs if not (each in full and self._has(each, dim))}
                stack += found - seen
                seen |= found
        return False

    def _is_shape_code(self, value: ir.Value) -> bool:
        survey = self.survey
        is_short = survey.has_dims(value) and all(isinstance(dim, int) for dim in survey.dims(value))
        return is_short and len(survey.dims(value)) < 2 and survey.facts[value].from_shapes

    def _may_hold(self, sizes: ir.Value, dim: Dim) -> bool:
        try:
            return _share_a_size(self.survey.vector(sizes), dim)
        except Unknown:
            return True

    def _has(self, value: ir.Value, dim: Dim) -> bool:
        return self.survey.has_dims(value) and _share_a_size(self.survey.dims(value), dim)


def _share_a_size(dims: Iterable[Dim], dim: Dim) -> bool:
    return any(each == dim or not variables(each).isdisjoint(variables(dim)) for each in dims)
