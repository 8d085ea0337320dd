"""Pools early: where only some tokens are read, such as the first, what follows the last attention runs on those."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.symbolic import Shapes, Unknown
from ort_attention.analysis.token_rows import Axes, Grid
from ort_attention.analysis.token_rows.grid import RESHAPES, with_grid
from ort_attention.analysis.token_rows.mapping import QUANTISERS, row_sources
from ort_attention.analysis.token_rows.pooling import picked_columns
from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.operators import is_our_attention, named_inputs
from ort_attention.graph.reading import ancestry, op, operands, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.options import Options
from ort_attention.passes.report import Change

# These name the count of tokens in their other inputs, or round to a scale that all tokens decide.
_STAYING = ("Expand", "Slice", "Tile", f"{DOMAIN}.RotaryEmbedding", *QUANTISERS)


def _last_layers(graph: ir.Graph) -> Iterator[ir.Node]:
    """The attention nodes that lead to no other. Each tower of a model has one."""
    layers = list(filter(is_our_attention, reversed(graph)))
    leading = {value.producer() for value in ancestry((x for node in layers for x in operands(node)), operands)}
    for node in layers:
        if node not in leading and op(node) == f"{DOMAIN}.GroupQueryAttention":
            yield node


class _Tail:
    """The nodes after an attention node that treat tokens separately, and that only `picks` and each other read."""

    def __init__(self, graph: ir.Graph, shapes: Shapes, attention: ir.Node) -> None:
        self.grid = Grid(shapes, attention)
        self.picks: dict[ir.Node, np.ndarray] = {}  # with the tokens that each takes, in the shape of its indices
        self.sources: dict[ir.Node, dict[int, Axes]] = {}  # last node first
        later = {attention: None}
        for node in graph:
            if not later.keys().isdisjoint(node.predecessors()):
                later[node] = None
        for value in (value for node in later for value in node.outputs):
            self.grid.axes(value)  # in order, since a flat axis is read from its source's
        for node in reversed(later):
            if (columns := picked_columns(self.grid, node)) is not None:
                self.picks[node] = columns
            elif sources := self._row_sources(node):
                self.sources[node] = sources
        for node in list(reversed(self.sources)):  # a node that leaves makes its outputs entrances
            if not all(self._can_be_picked(*each) for each in self.entrances(node)):
                del self.sources[node]
        self.picks = {pick: each for pick, each in self.picks.items() if self.makes(operands(pick)[0])}

    def makes(self, value: ir.Value) -> bool:
        return value.producer() in self.sources

    def _is_pooled(self, value: ir.Value) -> bool:
        def spares(reader: ir.Node, position: int) -> bool:
            if op(reader) in ("Shape", "Size"):
                return reader.graph is value.graph
            if reader in self.picks:
                return position == 0
            return self.sources.get(reader, {}).get(position) == self.grid.axes(value)

        return not value.is_graph_output() and all(spares(*use) for use in value.uses())

    def _row_sources(self, node: ir.Node) -> dict[int, Axes] | None:
        results = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        found = set(map(self.grid.axes, results))
        if op(node) in _STAYING or len(found) != 1 or (axes := found.pop()) is None:
            return None
        if self.grid.size(results[0], axes.token) not in (self.grid.length, self.grid.count):
            return None  # the keys of a cross-attention
        if not all(map(self._is_pooled, results)) or not (sources := row_sources(self.grid, node, axes)):
            return None
        held = [(value, sources[at]) for at, value in enumerate(node.inputs) if value and at in sources]
        is_fixed = all(self.grid.row(*each) is not None for each in (*held, *((value, axes) for value in results)))
        return sources if is_fixed else None

    def entrances(self, node: ir.Node) -> Iterator[tuple[ir.Value, Axes]]:
        """Its inputs from outside the tail that have a row for each token."""
        for at, axes in self.sources[node].items():
            if (value := node.inputs[at]) and not self.makes(value) and self.grid.size(value, axes.token) != 1:
                yield value, axes

    def _can_be_picked(self, value: ir.Value, axes: Axes) -> bool:
        """Padding is skipped only before a pick from [batch, token, ...]."""
        rank = len(self.grid.shapes.dims(value))
        return axes == Axes(-rank, 1 - rank) or (self.grid.axes(value) is None and not axes.is_flat)

    def columns(self) -> np.ndarray:
        return np.unique(np.concatenate([each.ravel() for each in self.picks.values()]))

    def spares_a_product(self) -> bool:
        """Picking copies rows, so it must leave out at least half of them."""
        if not self.picks or (isinstance(self.grid.length, int) and 2 * len(self.columns()) > self.grid.length):
            return False
        return any("MatMul" in node.op_type or node.op_type == "Gemm" for node in self.sources)


class _Writer:
    """Writes a twin of each node of a tail, whose token axis holds only the tokens that are picked."""

    def __init__(self, build: Builder, tail: _Tail, query: ir.Value) -> None:
        self.build, self.tail, self.grid, self.columns = build, tail, tail.grid, tail.columns()
        self.batch, self.length = build.dimension(query, 0), build.dimension(query, 1)
        self.twins: dict[tuple[ir.Value, Axes], ir.Value] = {}

    def _sizes(self, value: ir.Value, axes: Axes, batch: object, token: object, flat: object) -> list:
        return with_grid(self.grid.row(value, axes) or [], axes, batch, flat if axes.is_flat else token)

    def _twin(self, node: ir.Node) -> ir.Node:
        for value, axes in self.tail.entrances(node):
            self.twins[value, axes] = self.build("Gather", value, self.columns, axis=axes.token)
        sources, result = self.tail.sources[node], node.outputs[0]
        inputs = [self.twins.get((x, sources[at]), x) if x and at in sources else x for at, x in enumerate(node.inputs)]
        if op(node) in RESHAPES and (places := self.grid.axes(result)):
            sizes = self._sizes(result, places, -1, len(self.columns), -1)
            return self.build.node("Reshape", [inputs[0], self.build.constant(sizes)], {}, 1, "")
        return self.build.node(node.op_type, inputs, dict(node.attributes), len(node.outputs), node.domain)

    def add(self, node: ir.Node) -> dict[ir.Value, ir.Value]:
        """Returns what takes the place of the picks from its outputs, and of their shapes."""
        build, replacements = self.build, {}
        for old, new in zip(node.outputs, self._twin(node).outputs, strict=True):
            if not old.name:
                new.name = ""
            if not old.uses() or (axes := self.grid.axes(old)) is None:
                continue
            self.twins[old, axes] = new
            if (dtype := self.grid.shapes.facts[old].dtype) != ir.DataType.UNDEFINED:
                new.type = ir.TensorType(dtype)
                new.shape = ir.Shape(self._sizes(old, axes, None, len(self.columns), None))
            for reader in old.consumers():
                if op(reader) in ("Shape", "Size"):
                    sizes = self._sizes(old, axes, self.batch, self.length, build("Mul", self.batch, self.length))
                    replacements[reader.outputs[0]] = build.measure(reader, sizes)
                elif reader in self.tail.picks:
                    places = np.array(np.searchsorted(self.columns, self.tail.picks[reader]))
                    replacements[reader.outputs[0]] = build.unshared("Gather", new, places, axis=1)
        return replacements


def pool_early(model: ir.Model, options: Options) -> list[Change]:
    return [] if options.attention_only else shorten_tails(model, with_caches=False)


def shorten_tails(model: ir.Model, *, with_caches: bool) -> list[Change]:
    """After a node with a cache, only a prompt gains, and each step pays for the pick."""
    changes = []
    for attention in [
        node for node in _last_layers(model.graph) if with_caches or "past_key" not in named_inputs(node)
    ]:
        build = Builder.of(model)
        try:
            tail = _Tail(model.graph, Shapes(model.graph, build.opset), attention)
        except Unknown:
            continue
        if tail.spares_a_product():
            writer = _Writer(build, tail, operands(attention)[0])
            replacements: dict[ir.Value, ir.Value] = {}
            for node in reversed(tail.sources):
                replacements |= writer.add(node)
            cleanup.replace(build, replacements)
            tidy(model)
            tokens = "the token" if len(writer.columns) == 1 else f"the {len(writer.columns)} tokens"
            changes.append(Change("pooling", f"the last layer ends on {tokens} that pooling reads"))
    return changes
