"""Follows a graph back from its outputs, to find the values whose padding rows anything depends on."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ort_attention.analysis.token_rows.grid import MATRIX, VECTORS, Axes, Grid
from ort_attention.analysis.token_rows.mapping import QUANTISERS, row_sources
from ort_attention.analysis.token_rows.pooling import Gate, picks_last_token, picks_rows
from ort_attention.graph.operators import is_our_attention, named_inputs, schema
from ort_attention.graph.reading import ancestry, data_needs, op, operands, subgraphs

# The inputs of an attention node that hold a row for each query, and for each key.
_BY_QUERY = {"query": VECTORS, "position_ids": MATRIX, "key_starts": MATRIX, "key_ends": MATRIX}
_BY_QUERY |= {"query_segments": MATRIX}
_BY_KEY = {"key": VECTORS, "value": VECTORS, "key_segments": MATRIX}
_TABLES = ("cos_cache", "sin_cache")


def masked_attention(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """Our attention nodes, by their `key_mask`."""
    found: dict[ir.Value, list[ir.Node]] = {}
    for node in filter(is_our_attention, graph):
        if (mask := named_inputs(node).get("key_mask")) is not None:
            found.setdefault(mask, []).append(node)
    return found


class Demand:
    """What needs the rows of a grid's padding. Whatever no rule covers needs all rows of all its inputs.

    The padding rows of the `waived` outputs do not count. Nor does, with `waive_scales`, what padding adds to the range
    of a dynamic quantisation. With `keep_pooled`, the caller sees to the rows that `picks` and `other_masks` name;
    without, only the last token may be picked, as decoders do for their logits. With `trust_biases`, all our attention
    nodes are known to hide the padding, even those that have not its mask. Without `trust_mask`, there may be padding
    that the grid's mask does not show.
    """

    def __init__(
        self,
        graph: ir.Graph,
        grid: Grid,
        *,
        waived: Collection[ir.Value],
        waive_scales: bool,
        keep_pooled: bool,
        trust_biases: bool = False,
        trust_mask: bool = True,
    ) -> None:
        self.grid = grid
        # For each value whose padding rows are needed, a node or an output that needs them.
        self.needed: dict[ir.Value, ir.Node | ir.Value] = {}
        # The nodes that need to make only the rows that matter, with their inputs that hold rows.
        self.sources: dict[ir.Node, dict[int, Axes]] = {}
        # Besides the real tokens' rows, those matter that these nodes pick, and those that these masks let through.
        self.picks: list[ir.Node] = []
        self.other_masks: dict[ir.Value, None] = {}
        self._waive_scales, self._keep_pooled, self._trust_biases = waive_scales, keep_pooled, trust_biases
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            grid.axes(value)
        self._gates = [Gate(grid, grid.mask)]
        self._gates += [Gate(grid, value) for value in graph.inputs if keep_pooled and self._may_be_another_mask(value)]
        if not trust_mask:
            self._gates.clear()
        for value in graph.outputs:
            is_cache = (node := value.producer()) is not None and is_our_attention(node) and value.index() in (1, 2)
            if value not in waived or not (is_cache or grid.axes(value)):
                self.needed[value] = value
        if waived and keep_pooled:
            self.other_masks.update(dict.fromkeys(self._counted_masks(graph)))
        for node in reversed(graph):
            self._visit(node)

    def _may_be_another_mask(self, value: ir.Value) -> bool:
        is_vector = self.grid.axes(value) == MATRIX and len(self.grid.shapes.dims(value)) == 2
        return is_vector and self._gates[0].content(value, MATRIX) is None

    def _counted_masks(self, graph: ir.Graph) -> list[ir.Value]:
        """The masks whose sum alone attention goes by: it may then hide tokens that the caller holds to be real.

        Nothing proves how wide such a mask is. Its declared shape is a safe guide, since it only makes more rows count.
        """
        makers = (value.producer() for value in ancestry([self.grid.mask], data_needs))
        summed = {*ancestry([operands(node)[0] for node in makers if node and op(node) == "ReduceSum"], data_needs)}
        grids = [
            value.shape[:2] for value in graph.inputs if value.shape and self.grid.axes(value) in (MATRIX, VECTORS)
        ]
        return [value for value in graph.inputs if value in summed and value.shape and tuple(value.shape) in grids]

    def _visit(self, node: ir.Node) -> None:
        if op(node) in ("Shape", "Size"):
            return
        results = node.outputs[:1] if op(node) in QUANTISERS or is_our_attention(node) else node.outputs
        results = [value for value in results if value.uses() or value.is_graph_output()]
        reader = next((self.needed[value] for value in results if value in self.needed), None)
        sources = self._sources(node, results)
        if sources is None:
            reader = node
        if reader is None and sources is not None:
            self.sources[node] = sources
        spared = self._spared(node, self.sources.get(node))
        for position, value in enumerate(node.inputs):
            if value is None or self._ignores(node, position):
                continue
            if position not in spared or spared[position] != self.grid.axes(value):
                self.needed.setdefault(value, node if reader is None else reader)
        for graph in subgraphs(node):
            inner = (value for each in graph.all_nodes() for value in operands(each))
            self.needed.update(dict.fromkeys((*inner, *graph.outputs), node))

    def _ignores(self, node: ir.Node, position: int) -> bool:
        """An input that only lends its type, or a cache whose padding the mask hides."""
        if is_our_attention(node):
            is_passed_on = any(value in self.needed for value in node.outputs[1:])
            return position in (3, 4) and self._hides_padding(node) and not is_passed_on
        return op(node) == "CastLike" and position == 1

    def _sources(self, node: ir.Node, results: list[ir.Value]) -> dict[int, Axes] | None:
        found = {self.grid.axes(value) for value in results}
        if len(found) != 1 or (axes := found.pop()) is None or (op(node) in QUANTISERS and not self._waive_scales):
            return None
        if not is_our_attention(node):
            return row_sources(self.grid, node, axes)
        if axes != VECTORS or any(value in self.needed for value in node.outputs[1:]):
            return None
        inputs = named_inputs(node)
        roles = _BY_QUERY | {name: VECTORS for name in _TABLES if name in inputs and self._rank(inputs[name]) == 3}
        if self._hides_padding(node):
            roles |= _BY_KEY
        elif "key" not in inputs or "do_rotary" in node.attributes:  # then some of those rows are the keys' too
            return None
        return self._by_position(node, roles)

    def _rank(self, value: ir.Value) -> int | None:
        return len(self.grid.shapes.dims(value)) if self.grid.shapes.has_dims(value) else None

    def _by_position(self, node: ir.Node, roles: dict[str, Axes]) -> dict[int, Axes]:
        names = zip(schema(node.op_type)["inputs"], node.inputs, strict=False)
        found = {at: (value, roles[name]) for at, (name, value) in enumerate(names) if value and name in roles}
        return {at: axes for at, (value, axes) in found.items() if self.grid.fits(value, axes)}

    def _hides_padding(self, node: ir.Node) -> bool:
        return self._trust_biases or named_inputs(node).get("key_mask") is self.grid.mask

    def _spared(self, node: ir.Node, sources: dict[int, Axes] | None) -> dict[int, Axes]:
        """The inputs whose padding rows the node does not need."""
        if sources is not None:
            return sources
        if is_our_attention(node):
            hides = self._hides_padding(node) and not any(value in self.needed for value in node.outputs[1:])
            return self._by_position(node, _BY_KEY) if hides else {}
        if not any(self.grid.shapes.facts[value].opaque for value in operands(node)):
            return {}  # masks and positions, which cost little
        for gate in self._gates:
            if shut_out := gate.shuts_out(node):
                if gate.mask is not self.grid.mask:
                    self.other_masks[gate.mask] = None
                return shut_out
        if not picks_rows(self.grid, node):
            return {}
        if self._is_known_early(node) if self._keep_pooled else picks_last_token(self.grid, node):
            self.picks.append(node)
            return {0: self.grid.axes(operands(node)[0]) or MATRIX}
        return {}

    def _is_known_early(self, pick: ir.Node) -> bool:
        """Whether the rows to pick can be told before any attention has run."""
        makers = (value.producer() for value in ancestry(operands(pick)[1:], data_needs))
        return not any(node is not None and (is_our_attention(node) or subgraphs(node)) for node in makers)
