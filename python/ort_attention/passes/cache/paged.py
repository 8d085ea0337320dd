"""Turns a fused decoder into one that serves many requests in a call, from a cache of pages."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import check_decoder, find_logits
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import add_operator, named_inputs, our_nodes, schema
from ort_attention.graph.reading import attribute, tidy
from ort_attention.graph.stamp import stamp
from ort_attention.passes.cache.owners import cache_owners

_OPERATOR = "PagedAttention"
REQUEST_INPUTS: dict[str, list[int | str]] = {
    "cumulative_sequence_length": ["requests_plus_1"],
    "past_seqlens": ["requests"],
    "block_table": ["requests", "pages_per_request"],
    "attention_metadata": [2],
}
_REPLACED_INPUTS = {"past_key", "past_value", "seqlens_k", "total_sequence_length", "key_mask", "position_ids"}


def page_cache(fused: ir.Model) -> ir.Model:
    """The result takes the new tokens of all requests end to end, as a batch of one."""
    model = fused.clone()
    signature = Signature(model)
    owners = cache_owners(model, "a paged cache")
    check_decoder(signature)
    if state := signature.find(Role.STATE):
        raise InputError(f"a paged cache has no place for a recurrent state such as '{state.name}'")
    if any(node.op_type.endswith("Attention") and node not in owners for node in our_nodes(model)):
        raise InputError("a paged cache needs every attention layer to have a cache of its own")
    graph, build = model.graph, Builder.of(model)
    requests = {name: ir.val(name, ir.DataType.INT32, shape) for name, shape in REQUEST_INPUTS.items()}
    graph.inputs.extend(requests.values())
    replacements = [_replace(node, requests, build) for node in owners]
    graph.remove(owners, safe=True)
    for node in graph:
        for value in node.outputs:
            value.shape = None  # they speak of a batch and of lengths that are gone
    tidy(model)

    for entry in signature.inputs:
        if entry.role in (Role.TOKENS, Role.POSITIONS):
            entry.value.shape = ir.Shape(entry.shape({Axis.BATCH: 1, Axis.NEW: "tokens"}))  # type: ignore[dict-item]
            continue
        _fold_batch_size(entry.value, build)
        if reader := next((node for node in entry.value.consumers() if node not in replacements), None):
            raise InputError(
                f"a paged cache needs positions that come from 'position_ids' alone, "
                f"and '{reader.name}' still reads '{entry.name}'; export the model with that input"
            )
        if entry.role == Role.PAST:
            present = next(value for value in graph.outputs if value.name == entry.present)
            entry.value.shape = present.shape = ir.Shape(["pages", "page_size", entry.dims[1], entry.dims[3]])
        else:
            graph.inputs.remove(entry.value)
    if (shape := find_logits(fused).shape) is not None:
        find_logits(model).shape = ir.Shape([1, "tokens", shape[-1]])
    tidy(model)
    stamp(model, safe_in_place=False)  # the flag speaks of a contiguous cache
    return model


def _fold_batch_size(value: ir.Value, build: Builder) -> None:
    """Exporters read the batch size off any input. It is now 1."""
    for node in value.consumers():
        if node.op_type == "Shape" and (attribute(node, "start", 0), attribute(node, "end")) == (0, 1):
            node.outputs[0].replace_all_uses_with(build.constant(np.ones(1, np.int64)))
            assert node.graph is not None
            node.graph.remove(node, safe=True)


def _replace(node: ir.Node, requests: dict[str, ir.Value], build: Builder) -> ir.Node:
    old = named_inputs(node)
    if unknown := sorted(old.keys() - _REPLACED_INPUTS - set(schema(_OPERATOR)["inputs"])):
        raise InputError(f"{_OPERATOR} has no '{unknown[0]}', which '{node.name}' needs")
    inputs = {name: value for name, value in old.items() if name not in _REPLACED_INPUTS} | requests
    inputs |= {"key_cache": old["past_key"], "value_cache": old["past_value"]}
    for name in inputs.keys() & {"query", "key", "value"}:
        inputs[name] = build.squeeze(inputs[name], 0)
    for name in inputs.keys() & {"k_scale", "v_scale"}:
        if attribute(node, f"{name[0]}_quant_type") == "PER_CHANNEL":
            inputs[name] = build("Reshape", inputs[name], [attribute(node, "kv_num_heads"), 1, -1])
    for name in inputs.keys() & {"cos_cache", "sin_cache"} if "position_ids" in old else ():
        inputs[name] = build("Gather", inputs[name], old["position_ids"])

    replacement = add_operator(build, _OPERATOR, inputs, _attributes(node), 3)
    attended, *caches = replacement.outputs
    attended.type = node.outputs[0].type
    node.outputs[0].replace_all_uses_with(build.unsqueeze(attended, 0))
    for present, cache in zip(node.outputs[1:3], caches, strict=True):
        cache.name, cache.type = present.name, present.type
        present.replace_all_uses_with(cache, replace_graph_outputs=True)
    return replacement


def _attributes(node: ir.Node) -> dict[str, object]:
    values = {name: attribute(node, name) for name in node.attributes}
    shared = values.get("qk_norm_epsilon", 1e-6)
    epsilons = {float(np.float32(values.pop(f"{letter}_norm_epsilon", shared))) for letter in "qk"}
    neutral = {
        "causal": (1,),
        "smooth_softmax": (-1, 0),
        "sliding_window_cache": (0,),
        "qk_output": (0,),
        "binary_key_mask": (0, 1),
        "exact_total": (0, 1),
        "kv_cache_bit_width": (8,),
    }
    values = {name: value for name, value in values.items() if value not in neutral.get(name, ())}
    unknown = sorted(values.keys() - set(schema(_OPERATOR)["attributes"]))
    if unknown or len(epsilons) > 1:
        raise InputError(f"{_OPERATOR} has no '{(*unknown, 'k_norm_epsilon')[0]}', which '{node.name}' needs")
    return values | {"qk_norm_epsilon": epsilons.pop()}
