"""Expands our operators into standard ONNX, so that a fused model never depends on this package."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.graph.builder import Builder
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.operators import our_nodes
from ort_attention.graph.reading import inline_functions, tidy
from ort_attention.graph.stamp import check_opset, remove_stamp
from ort_attention.passes.unfuse.attention import expand_contiguous, expand_paged, expand_varlen
from ort_attention.passes.unfuse.caches import FLOAT8_TYPES, cache_type
from ort_attention.passes.unfuse.linear import expand_linear, linear_nodes
from ort_attention.passes.unfuse.rotary import expand_rotary
from ort_attention.passes.unfuse.rowwise import expand_activation, expand_norm
from ort_attention.passes.unfuse.terms import Expansion, Term

__all__ = ["unfuse_model"]

_EXPANDERS: dict[str, Callable[[Expansion], Sequence[Term | None]]] = {
    "RotaryEmbedding": expand_rotary,
    "GroupQueryAttention": expand_contiguous,
    "SparseAttention": expand_contiguous,
    "PagedAttention": expand_paged,
    "VarlenAttention": expand_varlen,
    "AddNorm": expand_norm,
    "BiasActivation": expand_activation,
}


def unfuse_model(model: ir.Model) -> None:
    """Replaces each of our nodes with standard operators, in place. The model's inputs and outputs stay as they are.

    The result computes in float32, holds every score in memory and copies its caches. It is for portability, not
    speed. Raises `InputError` if a node has no standard form.
    """
    check_opset(model)
    if any(node.domain == DOMAIN for function in model.functions.values() for node in function.all_nodes()):
        inline_functions(model)  # attributes may be the caller's
    if nodes := our_nodes(model):
        _raise_opset(model, max(map(_opset_needed, nodes)))
        build = Builder.of(model)
        for node in our_nodes(model):
            _expand(node, build)
        tidy(model)
    if linear_nodes(model):
        expand_linear(model)
    model.opset_imports.pop(DOMAIN, None)
    remove_stamp(model)


def _opset_needed(node: ir.Node) -> int:
    """Also refuses a node that cannot be expanded, before anything is changed."""
    if node.op_type not in _EXPANDERS:
        raise InputError(f"node {node.name!r} has the unknown operator {node.op_type!r} of {DOMAIN}")
    if node.op_type == "PagedAttention" and sum(bool(value.name) for value in node.outputs) < 3:
        raise InputError(
            f"node {node.name!r} writes its caches in place, which standard ONNX cannot; "
            "give it the outputs key_cache_out and value_cache_out"
        )
    if cache_type(node) in FLOAT8_TYPES:
        return 19
    likes = node.inputs if node.op_type == "AddNorm" else node.inputs[:1]
    is_typed = all(value.dtype is not None for value in likes if value is not None)
    return 14 if is_typed else 15  # for Reshape's allowzero, and for CastLike


def _raise_opset(model: ir.Model, version: int) -> None:
    if (current := model.opset_imports.setdefault("", version)) >= version:
        return
    from onnxscript import version_converter

    version_converter.convert_version(model, version, fallback=True)
    if model.opset_imports.setdefault("", version) < version:
        raise InputError(f"the standard form needs opset {version}, and the model cannot be converted from {current}")


def _expand(node: ir.Node, build: Builder) -> None:
    assert isinstance(node.graph, ir.Graph)
    results = _EXPANDERS[node.op_type](Expansion(node, build.within(node.graph)))
    for old, new in zip(node.outputs, results, strict=False):
        if old.name and new is not None:
            new.value.name, old.name = old.name, build.fresh_name("replaced")
            new.value.type, new.value.shape = old.type, old.shape
            old.replace_all_uses_with(new.value, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
