"""Writes a packed twin of each node of a region, and connects the twins to the rest of the graph."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ort_attention.analysis.symbolic.geometry import cuts
from ort_attention.analysis.token_rows import Axes, Demand
from ort_attention.analysis.token_rows.grid import MATRIX, RESHAPES, with_grid
from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.operators import add_operator, is_our_attention, named_inputs, schema
from ort_attention.graph.reading import attribute, op, operands
from ort_attention.passes import cleanup
from ort_attention.passes.padding.packing import INT32, Packing
from ort_attention.passes.padding.region import OPERATOR, REPLACED_INPUTS

# What depends on where in its entry a token was.
_POSITIONAL_INPUTS = {"attention_bias", "relative_bias", "key_starts", "key_ends"}
_WINDOWS = ("local_window_size", "left_window_size", "right_window_size")


class _Writer:
    def __init__(self, build: Builder, demand: Demand, region: list[ir.Node]) -> None:
        self.build, self.demand, self.grid, self.region = build, demand, demand.grid, set(region)
        self.packing = Packing(build, demand)
        # Only what follows the region can read it.
        self.picks = [pick for pick in demand.picks if self._follows_region(pick)]
        self.packing.keep(self.picks, list(demand.other_masks))
        self.twins: dict[ir.Value, ir.Value] = {}
        self._is_mask_checked = False

    def _follows_region(self, pick: ir.Node) -> bool:
        nodes = [pick]
        seen = set(nodes)
        while nodes and nodes[-1] not in self.region:
            sources = {*nodes.pop().predecessors()} - seen
            seen |= sources
            nodes += sources
        return bool(nodes)

    def _inputs(self, node: ir.Node) -> list[ir.Value | None]:
        def packed(value: ir.Value, axes: Axes) -> ir.Value:
            return self.twins[value] if value in self.twins else self.packing.gather(value, axes)

        sources = self.demand.sources[node]
        return [packed(x, sources[at]) if x is not None and at in sources else x for at, x in enumerate(node.inputs)]

    def _attention(self, node: ir.Node) -> ir.Node:
        build, packing = self.build, self.packing
        pairs = zip(schema(node.op_type)["inputs"], self._inputs(node), strict=False)
        inputs = {name: value for name, value in pairs if value is not None}
        known = schema(OPERATOR)["attributes"]
        attributes = {name: each.value for name, each in node.attributes.items() if name in known}
        if "cos_cache" in inputs and len(self.grid.shapes.dims(named_inputs(node)["cos_cache"])) == 2:
            positions = inputs.get("position_ids") or packing.columns
            inputs |= {name: build("Gather", inputs[name], positions) for name in ("cos_cache", "sin_cache")}
        if _POSITIONAL_INPUTS & set(inputs) or any(attribute(node, name, -1) >= 0 for name in _WINDOWS):
            inputs["token_positions"] = build.cast(packing.columns, INT32)
        # One node is enough to check the mask's values.
        checks_mask = bool(attributes.pop("binary_key_mask", 0)) and not self._is_mask_checked
        if checks_mask:
            attributes["binary_key_mask"], self._is_mask_checked = 1, True
        del inputs["key_mask"]
        if checks_mask or packing.keeps_masked_rows:
            inputs["key_mask"] = build("Gather", build("Reshape", self.grid.mask, packing.count), packing.slots)
        inputs = {name: value for name, value in inputs.items() if name not in REPLACED_INPUTS}
        return add_operator(build, OPERATOR, inputs | {"cumulative_sequence_length": packing.cumulative}, attributes, 1)

    def _twin(self, node: ir.Node) -> ir.Node:
        """Sizes that the node names are rewritten: they were those of the padded batch."""
        if is_our_attention(node):
            return self._attention(node)
        build, inputs, op_type, result = self.build, self._inputs(node), node.op_type, node.outputs[0]
        attributes: dict[str, Any] = dict(node.attributes)
        axes = self.grid.axes(result) or MATRIX
        if op(node) in (*RESHAPES, "Expand"):
            op_type, attributes = "Expand" if op(node) == "Expand" else "Reshape", {}
            sizes = with_grid(self.packing.row(result, axes), axes, 1, 1 if op_type == "Expand" else -1)
            inputs = [inputs[0], build.constant(sizes)]
        elif op(node) == "Tile":
            rows = (self.packing.row(value, axes) for value in (operands(node)[0], result))
            repeats = [after // before for before, after in zip(*rows, strict=True)]
            inputs = [inputs[0], build.constant(with_grid(repeats, axes, 1, 1))]
        elif op(node) == "Slice":
            found = cuts(self.grid.shapes, result)
            parts = {at: cut for at, cut in enumerate(found, -len(found)) if at not in axes[:2]}
            bounds = [(cut.start, cut.start + cut.step * cut.size, at, cut.step) for at, cut in parts.items()]
            op_type = "Slice" if bounds else "Identity"
            inputs = [inputs[0], *map(build.constant, zip(*bounds, strict=True))]
        elif op(node) == f"{DOMAIN}.RotaryEmbedding":
            attributes["is_packed_batching"] = 1  # there may now be more tokens than the table has rows
        return build.node(op_type, inputs, attributes, len(node.outputs), node.domain)

    def add(self, node: ir.Node) -> dict[ir.Value, ir.Value]:
        """Returns what takes the place of its outputs, and of their shapes, outside the region."""
        twin, replacements = self._twin(node), {}
        if node.name:
            twin.name, node.name = node.name, twin.name
        for old, new in zip(node.outputs, twin.outputs, strict=False):
            if not old.name:
                new.name = ""
            if (axes := self.grid.axes(old)) is None:  # the scale of a dynamic quantisation
                replacements[old] = new
                continue
            self.twins[old] = self.packing.describe(new, old, axes) if node.domain or old.shape is not None else new
            for reader, position in list(old.uses()):
                if op(reader) == "CastLike" and position == 1:
                    reader.replace_input_with(1, new)
            outside = [reader for reader in old.consumers() if reader not in self.region]
            for reader in outside:
                if op(reader) in ("Shape", "Size") and reader.graph is node.graph:
                    replacements[reader.outputs[0]] = self.packing.padded_size(reader, axes)
                elif reader in self.picks and op(reader) == "Gather" and old is operands(reader)[0]:
                    replacements[reader.outputs[0]] = self.packing.pick(new, reader, axes)
            if old.is_graph_output() or any(reader.outputs[0] not in replacements for reader in outside):
                replacements[old] = self.packing.scatter(new, old, axes)
        return replacements


def pack_region(build: Builder, demand: Demand, region: list[ir.Node]) -> None:
    writer = _Writer(build, demand, region)
    replacements: dict[ir.Value, ir.Value] = {}
    for node in region:
        replacements |= writer.add(node)
    cleanup.replace(build, replacements)
