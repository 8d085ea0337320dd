"""Fuses one graph: matches every layer first, and only then changes anything."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.plan import is_mask
from ort_attention.analysis.shapes import Unknown
from ort_attention.analysis.survey import Survey, static
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import node_name, op, operands, remove_nodes, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layer import Attention, find_attention
from ort_attention.passes.attention.matching.masks import MaskReader
from ort_attention.passes.attention.matching.nodes import ATTENTION_NODES
from ort_attention.passes.attention.matching.softmax import value_product
from ort_attention.passes.attention.writing.attention import Written, write_attention
from ort_attention.passes.attention.writing.lengths import Lengths
from ort_attention.passes.attention.writing.tensors import Tensors
from ort_attention.passes.report import Layer, Refusal
from ort_attention.passes.rotary.lone import LoneRotation, find_lone_rotation, may_rotate
from ort_attention.passes.rotary.writing import write_rotations

MIN_OPSET = 11


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Unknown as error:
        hint = "give every input a declared shape, fixed except for the batch and the lengths"
        raise Refusal(f"its shapes could not be worked out: {error}", hint) from error
    except RecursionError as error:
        raise Refusal("its mask or shape code is too deep to follow") from error
    except (ArithmeticError, AssertionError, LookupError, StopIteration, TypeError, ValueError) as error:
        # Nothing has been replaced yet, so one layer of a form that nobody foresaw need not cost the others.
        reason = f"it has a form that the fuser cannot follow ({type(error).__name__}: {error})"
        raise Refusal(reason, "please report this, with the model") from error


def _length_mask(survey: Survey, layers: list[Attention]) -> ir.Value | None:
    """The model input that masks the keys of a growing cache, and so is as wide as they are many."""
    for layer in layers:
        if layer.operands.past and layer.operands.present and static(layer.block.keys.length) is None:
            parts = [layer.mask.pattern.key_mask, *layer.mask.bias]
            used = {source for part in parts if part is not None for source in survey.facts[part.value].inputs}
            for source in survey.plan.dims:
                if source in used and is_mask(source) and survey.dims(source)[-1] == layer.block.keys.length:
                    return source
    return None


class _Fuser:
    def __init__(self, model: ir.Model, context: Context, nodes: list[ir.Node]) -> None:
        self.model, self.context, self.nodes = model, context, nodes
        self.masks = MaskReader(context)
        self.layers: dict[ir.Node, Layer] = {}
        self.replacements: dict[ir.Value, ir.Value] = {}

    def _match(self, anchors: list[ir.Node], exact_padding: list[ir.Node]) -> dict[ir.Node, Attention]:
        found: dict[ir.Node, Attention] = {}
        presents: set[ir.Value] = set()
        for anchor in anchors:
            try:
                with _as_refusal():
                    exact = anchor in exact_padding
                    found[anchor] = find_attention(self.context, self.masks, anchor, presents, exact_padding=exact)
                presents.update(found[anchor].operands.present or ())
            except Refusal as refusal:
                self.layers[anchor] = refusal.about(node_name(anchor))
        return found

    def _may_read_padding(self, layer: Attention | None, padded: Attention) -> bool:
        key_mask = padded.mask.pattern.key_mask
        if layer is None or key_mask is None:
            return True
        if layer.block.keys.length not in (padded.block.keys.length, padded.block.queries.length):
            return False  # its keys are another sequence's
        return layer.mask.pattern.key_mask is None and not self.masks.hides_padding(layer.block, key_mask)

    def match(self, anchors: list[ir.Node], exact_padding: bool) -> list[Attention]:
        """What a layer gives for padding tokens is free to change only if no later layer reads it."""
        found = self._match(anchors, anchors if exact_padding else [])
        padded = next((layer for layer in found.values() if layer.mask.pattern.skips_padding), None)
        if padded is not None:
            for index in range(len(anchors) - 1, anchors.index(padded.block.anchor), -1):
                if self._may_read_padding(found.get(anchors[index]), padded):
                    return list(self._match(anchors, anchors[:index]).values())
        return list(found.values())

    def write(self, tensors: Tensors, found: list[Attention]) -> set[ir.Value]:
        """Returns the pasts and presents that our nodes now have."""
        caches: set[ir.Value] = set()
        for attention in found:
            try:
                with _as_refusal():
                    written = write_attention(tensors, attention)
            except Refusal as refusal:
                self.layers[attention.block.anchor] = refusal.about(attention.name)
                continue
            self.layers[attention.block.anchor] = written.layer
            self.replacements |= written.replacements
            if attention.operands.present:
                caches.update(attention.operands.past or (), attention.operands.present)
        return caches

    def match_rotations(self) -> list[LoneRotation]:
        """Among the nodes that are still needed."""
        read, found = cleanup.values_read(self.model, self.replacements), []
        seen: set[ir.Node] = set()
        for node in self.nodes:
            if not may_rotate(node) or node in seen or node.outputs[0] not in read:
                continue
            with contextlib.suppress(Refusal), _as_refusal():
                lone = find_lone_rotation(self.context, node, read)
                if lone is not None and lone.result.value not in self.replacements:
                    found.append(lone)
                    seen |= lone.rotation.nodes
            if op(node) == "RotaryEmbedding" and node not in seen:
                self.layers[node] = Refusal("its type or shapes are not ones that we take").about(
                    node_name(node), "rotary"
                )
        return found

    def run(self, anchors: list[ir.Node], exact_padding: bool) -> list[Layer]:
        survey, build = self.context.survey, self.context.build
        found = self.match(anchors, exact_padding)
        tensors = Tensors(Lengths(survey, build, _length_mask(survey, found)))
        caches = self.write(tensors, found)
        rotary: list[Written] = []
        with contextlib.suppress(Refusal), _as_refusal():
            rotary.extend(write_rotations(self.context, tensors, self.match_rotations()))
        for written in rotary:
            self.replacements |= written.replacements

        if self.replacements:
            self.replacements |= cleanup.rewire_shapes(
                self.model, [*self.nodes, *build.nodes], tensors.lengths, self.replacements, caches
            )
            cleanup.replace(build, self.replacements)
            cleanup.shield_projections(build)
            tidy(self.model)
        else:
            remove_nodes(build.nodes)
        return [self.layers[node] for node in self.nodes if node in self.layers] + [each.layer for each in rotary]


def fuse_graph(model: ir.Model, build: Builder, *, exact_padding: bool) -> list[Layer]:
    """Fuse the layers of `build.graph`, which is the model's graph or one inside it."""
    nodes, facts = list(build.graph), Facts(model.graph)
    # For each anchor, the values that must have shapes: then Q, K, V and the mask all fit together.
    anchors = {node: [*operands(node), node.outputs[0]] for node in nodes if op(node) in ATTENTION_NODES}
    anchors |= {n: [p.outputs[0]] for n in nodes if op(n) == "Softmax" and (p := value_product(n, facts)) is not None}
    targets = [value for node in nodes for value in anchors.get(node, node.outputs[:1] if may_rotate(node) else ())]
    ordered = [node for node in nodes if node in anchors]
    if build.opset < MIN_OPSET:
        too_old = Refusal(f"the model's opset, {build.opset}, is older than {MIN_OPSET}", "export it at a newer opset")
        return [too_old.about(node_name(node)) for node in ordered]
    if not targets:
        return []
    inputs = list(dict.fromkeys([*model.graph.inputs, *build.graph.inputs]))
    try:
        with _as_refusal():
            survey = Survey(inputs, targets, facts, build.opset)
    except Refusal as refusal:
        return [refusal.about(node_name(node)) for node in ordered]
    return _Fuser(model, Context(survey, build), nodes).run(ordered, exact_padding)
