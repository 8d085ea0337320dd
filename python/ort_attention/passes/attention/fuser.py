"""Fuses one graph: matches every layer first, and only then changes anything."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.pasts import is_trimmed
from ort_attention.analysis.signature import Role, role_of
from ort_attention.analysis.survey import Survey
from ort_attention.analysis.symbolic import Unknown
from ort_attention.analysis.symbolic.expressions import as_atom
from ort_attention.analysis.views import Regrouped
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import node_name, op, remove_nodes, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layer import Attention, find_attention
from ort_attention.passes.attention.matching.masks import MaskReader
from ort_attention.passes.attention.matching.nodes import ATTENTION_NODES
from ort_attention.passes.attention.matching.softmax import value_product
from ort_attention.passes.attention.writing.attention import Written, write_attention
from ort_attention.passes.attention.writing.checks import SizeChecks
from ort_attention.passes.attention.writing.lengths import LengthMask, Lengths
from ort_attention.passes.attention.writing.tensors import Tensors
from ort_attention.passes.report import Layer, Refusal
from ort_attention.passes.rotary.lone import LoneRotation, find_lone_rotation, may_rotate
from ort_attention.passes.rotary.writing import write_rotations

MIN_OPSET = 11


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Regrouped as error:
        raise Refusal("how a Reshape groups its tokens depends on their number or their values") from error
    except Unknown as error:
        hint = "give every input a declared shape, fixed except for the batch and the lengths"
        raise Refusal(f"its shapes could not be worked out: {error}", hint) from error
    except RecursionError as error:
        raise Refusal("its mask or shape code is too deep to follow") from error


def _length_mask(survey: Survey, layers: list[Attention]) -> LengthMask | None:
    """The model input that masks the keys of a growing cache, and so is as wide as they are many."""
    for layer in layers:
        past, total, given = layer.operands.past, layer.block.keys.length, layer.mask.reading.mask
        if not past or not layer.operands.present or not as_atom(rows := survey.dims(past[0])[2]):
            continue
        used = [source for term in layer.block.terms for source in survey.facts[term.value].inputs]
        known = [given.value] if given and given.value.is_graph_input() else []
        for source in known or sorted((each for each in used if len(each.shape or ()) > 1), key=lambda v: str(v.name)):
            width = survey.dims(source)[-1]
            is_free = (atom := as_atom(width)) is not None and atom.args[0] is source
            if width == total or (is_free and (known or role_of(source) == Role.MASK) and not is_trimmed(past[0])):
                return LengthMask(source, total, rows)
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
        if layer is None:
            return True
        if layer.block.keys.length not in (padded.block.keys.length, padded.block.queries.length):
            return False  # its keys are another sequence's
        return not self.masks.hides_padding(layer.block, padded.mask)

    def match(self, anchors: list[ir.Node], exact_padding: bool) -> list[Attention]:
        """What a layer gives for padding tokens is free to change only if no later layer reads it."""
        found = self._match(anchors, anchors if exact_padding else [])
        padded = next((layer for layer in found.values() if layer.mask.skips_padding), None)
        if padded is not None:
            for index in range(len(anchors) - 1, anchors.index(padded.block.anchor), -1):
                if self._may_read_padding(found.get(anchors[index]), padded):
                    return list(self._match(anchors, anchors[:index]).values())
        return list(found.values())

    def write(self, tensors: Tensors, found: list[Attention]) -> set[ir.Value]:
        """Returns the pasts and presents that our nodes now have."""
        caches: set[ir.Value] = set()
        checks = SizeChecks(tensors.lengths, found)
        for attention in found:
            try:
                with _as_refusal():
                    written = write_attention(tensors, checks, attention)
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
        inputs = list(dict.fromkeys([*self.model.graph.inputs, *build.graph.inputs]))
        tensors = Tensors(Lengths(survey, build, inputs, _length_mask(survey, found)))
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
    ordered = [
        node for node in nodes if op(node) in ATTENTION_NODES or (op(node) == "Softmax" and value_product(node, facts))
    ]
    if build.opset < MIN_OPSET:
        too_old = Refusal(f"the model's opset, {build.opset}, is older than {MIN_OPSET}", "export it at a newer opset")
        return [too_old.about(node_name(node)) for node in ordered]
    if not ordered and not any(map(may_rotate, nodes)):
        return []
    try:
        with _as_refusal():
            context = Context(Survey(build.graph, build.opset, facts), build)
    except Refusal as refusal:
        return [refusal.about(node_name(node)) for node in ordered]
    return _Fuser(model, context, nodes).run(ordered, exact_padding)
