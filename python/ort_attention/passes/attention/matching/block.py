"""One attention block as the graph has it: softmax(softcap(scale q.k) + terms) v."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from ort_attention.analysis.survey import product
from ort_attention.analysis.views import Array, View, pull_one, same
from ort_attention.passes.attention.matching.layout import Tokens, along_heads

HIDDEN = -9900.0  # a score offset this low hides a key: -10,000, the oldest convention, rounds to -9,984 in bfloat16


@dataclass(frozen=True)
class Term:
    """A tensor that is broadcast over the scores."""

    value: ir.Value
    axes: tuple[str, ...]  # each "batch", "head", "batch*head", "query", "key" or "one"
    part: Literal["all", "mask", "bias"] = "all"  # only where it hides keys, or only what it adds to the others


@dataclass(eq=False)
class Block:
    anchor: ir.Node
    queries: Tokens
    keys: Tokens
    heads: int
    head_size: int
    value_size: int
    query: View
    key: View  # with a head for each query head
    value: View
    output: View
    scale: float = 1.0
    softcap: float = 0.0
    terms: list[Term] = field(default_factory=list)  # added to the scores
    zeroed: list[Term] = field(default_factory=list)  # conditions under which scores or weights are set to zero
    guards: list[Term] = field(default_factory=list)  # those of them that apply to the weights
    factors: list[Term] = field(default_factory=list)  # of the products; each varies by query or by key, not both
    sinks: Array | None = None
    types: set[ir.DataType] = field(default_factory=set)  # that the scores and weights pass through
    scores_output: tuple[ir.Value, int] | None = None  # a value that needs them, and the `qk_output` that gives it
    aliases: dict[ir.Value, ir.Value] = field(default_factory=dict)  # a node's presents, and their spelled-out twins


def find_term(view: View | None, queries: Tokens, keys: Tokens, heads: int) -> Term | None:
    """Name the axes of a tensor that is combined with the scores."""
    roles = {
        "one": (1, 0),
        "batch": (queries.batch, queries.entry),
        "head": (heads, along_heads(heads)),
        "batch*head": (product(queries.batch, heads), queries.entry * heads + along_heads(heads)),
        "query": (queries.length, queries.position),
        "key": (keys.length, keys.position),
    }
    while view is not None:
        axes = [
            next((name for name, (size, index) in roles.items() if dim == size and same(coordinate, index)), "")
            for coordinate, dim in zip(view.at, view.dims, strict=True)
        ]
        named = [part for axis in axes if axis != "one" for part in axis.split("*")]
        if all(axes) and len(set(named)) == len(named):
            return Term(view.value, tuple(axes))
        view = pull_one(view)
    return None
