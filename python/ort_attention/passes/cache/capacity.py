"""Lends a mask's width to a model that has only its cache's shape to take the length from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from ort_attention.analysis.survey import Survey
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import named_inputs
from ort_attention.graph.reading import ancestry, attribute, op, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.attention.writing.lengths import Lengths
from ort_attention.passes.cache.first_call import appends


@contextlib.contextmanager
def lent_width(model: ir.Model) -> Iterator[None]:
    """Within the block, an input's width gives the total length. After it, that width is the cache's capacity."""
    graph, build = model.graph, Builder.of(model)
    layers = [named_inputs(node) for node in graph if appends(node)]
    pasts = [inputs[name] for inputs in layers for name in ("past_key", "past_value") if inputs[name].is_graph_input()]
    if set(pasts).isdisjoint(ancestry(inputs["total_sequence_length"] for inputs in layers)):
        yield
        return
    survey, query = Survey(graph, build.opset), layers[0]["query"]
    lengths = Lengths(survey, build, [value for value in graph.inputs if value not in pasts], None)
    batch, tokens = (lengths.size(dim, query) for dim in survey.dims(query)[:2])
    graph.inputs.append(lent := ir.val(build.fresh_name("width"), ir.DataType.BOOL, ["cache_capacity"]))
    rows, rewired = build("Sub", build("Shape", lent), build.vector([tokens])), {}
    for past in pasts:
        fixed = [dim if isinstance(dim, int) else None for dim in survey.dims(past)]
        sizes = [batch, fixed[1] or lengths.size(survey.dims(past)[1], query), rows]
        sizes.append(fixed[3] or lengths.size(survey.dims(past)[3], query))
        for node in (node for node in past.consumers() if op(node) == "Shape"):
            rewired[node.outputs[0]] = build.vector(sizes[attribute(node, "start", 0) : attribute(node, "end")])
    cleanup.replace(build, rewired)
    tidy(model)
    yield
    capacity = Builder.of(model).dimension(pasts[0], 2)
    for node in lent.consumers():
        node.outputs[0].replace_all_uses_with(capacity)
    tidy(model)
    graph.inputs.remove(lent)
