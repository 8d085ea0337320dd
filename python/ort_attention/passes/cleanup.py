"""Puts new values in the place of old ones, and removes what nothing needs any more."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ort_attention.analysis.symbolic import Unknown
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import ancestry, attribute, constant_of, data_needs, made_by, op, operands, readers
from ort_attention.passes.attention.writing.lengths import Lengths

Replacements = Mapping[ir.Value, ir.Value]


def _resolved(replacements: Replacements, value: ir.Value) -> ir.Value:
    while value in replacements:
        value = replacements[value]
    return value


def values_read(model: ir.Model, replacements: Replacements) -> set[ir.Value]:
    """The values whose data the model will still need. Those that only lend their shape are not among them."""
    roots = [_resolved(replacements, value) for value in model.graph.outputs]
    return set(ancestry(roots, lambda node: [_resolved(replacements, value) for value in data_needs(node)]))


def _made_from(sources: set[ir.Value], among: set[ir.Value]) -> set[ir.Value]:
    found: set[ir.Value] = set()
    frontier = sources
    while frontier:
        frontier = {output for value in frontier for node in readers(value) for output in node.outputs} & among
        frontier -= found
        found |= frontier
    return found


def _size_picks(value: ir.Value, lengths: Lengths) -> Iterator[ir.Value]:
    """A Shape's result, and the parts that are picked from it."""
    yield value
    for node in value.consumers():
        is_pick = op(node) in ("Gather", "Slice", "Squeeze", "Unsqueeze") and node.inputs[0] is value
        if is_pick and all(lengths.survey.constant(each) is not None for each in operands(node)[1:]):
            yield from _size_picks(node.outputs[0], lengths)


def _is_made_from(value: ir.Value, node: ir.Node, build: Builder) -> bool:
    return node in build.nodes and node.outputs[0] in ancestry([value], data_needs)


def rewire_shapes(
    model: ir.Model, nodes: list[ir.Node], lengths: Lengths, replacements: Replacements, caches: set[ir.Value]
) -> dict[ir.Value, ir.Value]:
    """New sources for the sizes that were read from a cache, or from a tensor that is about to go."""
    survey, build = lengths.survey, lengths.build
    read = values_read(model, replacements)
    caches = caches | _made_from(caches, read - replacements.keys())

    def stays(value: ir.Value) -> bool:
        return (value in read or value.producer() is None) and value not in caches

    rewired = {}
    for node in nodes:
        if op(node) != "Shape" or stays(source := operands(node)[0]):
            continue
        for pick in _size_picks(node.outputs[0], lengths):
            try:
                dims, rank = survey.vector(pick), len(survey.dims(pick))
            except Unknown:
                continue
            sizes = [lengths.find(dim, source, stays) for dim in dims]
            if rank <= 1 and len(found := [size for size in sizes if size is not None]) == len(sizes):
                vector = build.vector(found)
                if not _is_made_from(vector, node, build):  # this very node may be where the size now comes from
                    rewired[pick] = vector if rank == 1 else build("Gather", vector, 0)
    return rewired


def _bypass_copies(replacements: dict[ir.Value, ir.Value], graph: ir.Graph) -> None:
    """A present must be the model's output itself, or it could not share a buffer with the past."""
    for output in graph.outputs:
        value = output
        while value not in replacements and (node := made_by(value, "Identity", "Cast")):
            value = operands(node)[0]
            new = _resolved(replacements, value)
            if op(node) == "Cast" and node.attributes.get_int("to") != output.dtype:
                break
            if new is not value and new.dtype == output.dtype:
                replacements[output] = new


def replace(build: Builder, replacements: Replacements) -> None:
    """New values take over the names of those that they replace, so that outputs keep theirs."""
    replacements = dict(replacements)
    _bypass_copies(replacements, build.graph)
    named: set[ir.Value] = set()
    for old in sorted(replacements, key=lambda value: not value.is_graph_output()):
        new = _resolved(replacements, old)
        if old.is_graph_output():
            if new in named or new.is_graph_output() or new.producer() is None or new.graph is not old.graph:
                new = build.unshared("Identity", new)
            new.name, old.name = old.name, build.fresh_name("replaced")
            new.type, new.shape, new.doc_string = old.type or new.type, old.shape, old.doc_string
            named.add(new)
        elif new.shape is None and old.shape is not None:
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def shield_projections(build: Builder) -> None:
    """Puts a Reshape that copies nothing between a float16 projection and a Transpose of its batch axis.

    Without it ONNX Runtime 1.32 crashes while it optimises the pair for the CPU, unless it finds more to change in
    the same pass. The attention that was just replaced may have been that.
    """
    for node in list(build.graph):
        source = made_by(node.inputs[0], "Transpose") if op(node) == "MatMul" else None
        if source is None or (weight := constant_of(node.inputs[1])) is None or weight.dtype != ir.DataType.FLOAT16:
            continue
        if len(order := attribute(source, "perm", ())) > 2 and order[0] == 1:
            node.replace_input_with(0, build("Reshape", source.outputs[0], [0] * len(order)))
