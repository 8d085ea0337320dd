"""Follows Q, K and V back through head repetition, the cache, rotary and norms, and the output forwards."""

from __future__ import annotations

import math
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Survey
from ort_attention.analysis.views import View, compact, pull_one, push, same
from ort_attention.graph.reading import FLOATS, attribute, leaves_graph, made_by, op, operands, readers
from ort_attention.passes.attention.matching.block import Block, Term, find_term
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.layout import Layout, Source, Stop, Tokens, fit, sources, walk_back
from ort_attention.passes.attention.matching.norms import Norm, find_norm
from ort_attention.passes.report import Refusal
from ort_attention.passes.rotary.matching import Rotation, find_rotation

MAX_HEAD_SIZE = 512
Pair = tuple[ir.Value, ir.Value]  # of keys and values


@dataclass(eq=False)
class Operands:
    dtype: ir.DataType
    kv_heads: int
    scale: float
    query: Layout
    new: tuple[Layout, Layout] | None  # None: all keys and values are in `past`
    past: Pair | None = None
    present: Pair | None = None
    rotations: tuple[Rotation, Rotation] | None = None
    norms: tuple[Norm, Norm] | None = None


@dataclass(frozen=True)
class Output:
    layout: Layout
    zeroed: Term | None = None  # a condition under which rows were set to zero on the way


def find_outputs(context: Context, block: Block) -> list[Output]:
    """The values that the node's output can replace, best first: with no transposition, and as late as possible."""
    survey, view, zeroed = context.survey, block.output, None
    found, was_cast = [], False
    while True:
        layout = fit(view, block.queries, (block.heads, block.value_size))
        if layout is not None and np.array_equal(layout.features.ravel(), np.arange(layout.width)):
            found.append(Output(layout, zeroed))
        if (
            len(users := readers(view.value)) != 1
            or view.value.is_graph_output()
            or users[0].graph is not block.anchor.graph
        ):
            break
        node, inputs = users[0], operands(users[0])
        if (moved := push(view, node)) is not None:
            view = moved
            continue
        if op(node) == "Cast" and survey.dtype(node.outputs[0]) in FLOATS and not was_cast:
            was_cast = survey.dtype(node.outputs[0]) != survey.dtype(view.value)
        elif op(node) == "Where" and inputs[2] is view.value and survey.scalar(inputs[1]) == 0 and zeroed is None:
            zeroed = find_term(view.operand(inputs[0]), block.queries, block.keys, block.heads)
            if zeroed is None or survey.dims(node.outputs[0]) != view.dims:
                break
        else:
            break
        view = replace(view, value=node.outputs[0])
    if not found:
        raise Refusal("the heads of the output are in an order that the operator cannot write")
    found.reverse()
    return sorted(found, key=lambda output: (not output.layout.is_token_major, output.layout.is_folded))


def _working_type(survey: Survey, block: Block, output: ir.Value) -> ir.DataType:
    """Values that were widened to float32 need not be, if the scores or the output are rounded as narrowly.

    The operator sums in float32 anyway.
    """
    dtype = survey.dtype(block.value.value)
    types = {dtype, *block.types, *(survey.dtype(view.value) for view in (block.query, block.key))}
    if dtype == ir.DataType.FLOAT:
        earlier = (survey.dtype(stop.view.value) for stop in walk_back(survey, Stop(block.value), dtype, scaled=False))
        narrow = {survey.dtype(output), *block.types} - {dtype}
        dtype = next((each for each in earlier if each in narrow), dtype)
    if strange := [each for each in types if each not in FLOATS]:
        raise Refusal(f"the attention works in {strange[0].name.lower()}", "export it in float32, float16 or bfloat16")
    if not types <= {dtype, ir.DataType.FLOAT}:
        raise Refusal("the scores are rounded to a narrower type than the values have", "export it in one type")
    return dtype


def _group_size(view: View, heads: int) -> int:
    """How many adjacent query heads read the same elements."""
    starts = np.zeros(heads - 1, bool)
    for coordinate in map(compact, view.at):
        if coordinate.shape[1] > 1:
            starts |= np.diff(coordinate, axis=1).any(axis=(0, 2))
    return math.gcd(heads, *(np.flatnonzero(starts) + 1).tolist())


class _Finder:
    def __init__(self, context: Context, block: Block, dtype: ir.DataType, taken: AbstractSet[ir.Value]) -> None:
        self.context, self.survey, self.block, self.dtype, self.taken = context, context.survey, block, dtype, taken
        self.sizes = (block.head_size, block.value_size)
        self.query = self._walk(Stop(block.query), scaled=True)
        chains = [self._walk(Stop(block.key), scaled=True), self._walk(Stop(block.value), scaled=False)]
        group = math.gcd(*(_group_size(chain[-1].view, block.heads) for chain in chains))
        self.kv_heads = block.heads // group
        self.chains = [[stop.every(group) for stop in chain] for chain in chains]  # of the keys and the values
        self.tokens = block.keys
        self.key_may_scale = True

    def _walk(self, start: Stop, *, scaled: bool) -> list[Stop]:
        return walk_back(self.survey, start, self.dtype, scaled=scaled)

    def _kept_aside(self, which: int) -> Stop | None:
        """An output that holds the keys or values as a cache does, but which attention does not read itself."""
        keys, size = self.block.keys, self.sizes[which]
        for stop in self.chains[which]:
            for value in (node.outputs[0] for node in stop.view.value.consumers() if op(node) == "Transpose"):
                if leaves_graph(value) and self.survey.dims(value) == (keys.batch, self.kv_heads, keys.length, size):
                    view = keys.head_major(value, self.kv_heads, size)
                    source = pull_one(view)
                    if source and self.survey.dtype(value) == self.dtype and all(map(same, source.at, stop.view.at)):
                        return Stop(view, stop.scale)
        return None

    def _whole(self, which: int) -> list[Stop]:
        """The stops at which the keys or values are just what a cache holds."""
        return [
            stop
            for stop in self.chains[which]
            if self.survey.dtype(stop.view.value) == self.dtype
            and self.block.keys.is_head_major(stop.view, self.kv_heads, self.sizes[which])
        ]

    def _restart(self, values: list[ir.Value], scale: float) -> None:
        """Go on from the new keys and values. They are stored, so no scale may be moved out of them."""
        self.tokens = Tokens.sampled(self.context.frame, self.block.keys.batch, self.survey.dims(values[0])[2])
        self.key_may_scale = False
        self.chains = [
            self._walk(Stop(self.tokens.head_major(value, self.kv_heads, size), factor), scaled=False)
            for value, size, factor in zip(values, self.sizes, (scale, 1.0), strict=True)
        ]

    def _take_cache(self) -> tuple[Pair | None, Pair | None]:
        """The past and present, with `chains` moved on to the new keys and values."""
        keys, values = (self._whole(which) or list(filter(None, [self._kept_aside(which)])) for which in (0, 1))
        if not keys or not values or keys[-1].view.value in self.taken or keys[-1].view.value is values[-1].view.value:
            return None, None
        present = (keys[-1].view.value, values[-1].view.value)
        joins = [operands(node) for value in present if (node := made_by(value, "Concat")) and self._appends(node)]
        if len(joins) == 2 and self.survey.dims(joins[0][1])[2] == self.survey.dims(joins[1][1])[2]:
            self._restart([new for _, new in joins], keys[-1].scale)
            return (joins[0][0], joins[1][0]), present
        kept = [
            [stop for stop in stops if leaves_graph(stop.view.value) or stop.view.value in self.block.aliases.values()]
            for stops in (keys, values)
        ]
        if all(kept) and self._are_projected():
            present = (kept[0][-1].view.value, kept[1][-1].view.value)
            if not self.taken & set(present) and all(value.graph is self.block.anchor.graph for value in present):
                self._restart(list(present), kept[0][-1].scale)
                return None, present
        return None, None

    def _appends(self, node: ir.Node) -> bool:
        """Joint attention joins two projections in the same way, but keeps nothing."""
        result = node.outputs[0]
        is_kept = leaves_graph(result) or not self.survey.facts[operands(node)[0]].opaque
        is_on_tokens = len(node.inputs) == 2 and attribute(node, "axis") % 4 == 2
        return (
            is_on_tokens
            and node.graph is self.block.anchor.graph
            and (is_kept or result in self.block.aliases.values())
        )

    def _are_projected(self) -> bool:
        values = self._sources(self.chains[1], self.tokens, self.kv_heads, self.sizes[1])
        return values[0].layout.is_token_major

    def _sources(self, stops: list[Stop], tokens: Tokens, heads: int, size: int) -> list[Source]:
        found = list(sources(self.survey, stops, tokens, (heads, size), self.dtype))
        if not found:
            raise Refusal("Q, K or V mixes the tokens or the batch entries in a way that the operator cannot read")
        return found

    def _step_behind(self, views: list[View], *, scaled: bool) -> bool:
        """Move Q and K on to before a rotation or a norm, if they can be taken from there."""
        block = self.block
        query = self._walk(Stop(views[0], self.query[-1].scale), scaled=scaled)
        key = self._walk(Stop(views[1], self.chains[0][-1].scale), scaled=scaled and self.key_may_scale)
        for stops, tokens, heads in ((query, block.queries, block.heads), (key, self.tokens, self.kv_heads)):
            if not any(fit(stop.view, tokens, (heads, block.head_size)) for stop in stops):
                return False
        self.query, self.chains[0] = query, key
        return True

    def _take_rotations(self) -> tuple[Rotation, Rotation] | None:
        size = self.block.head_size
        query = find_rotation(self.context, self.query[-1].view, self.block.queries, size, self.dtype)
        key = query and find_rotation(self.context, self.chains[0][-1].view, self.tokens, size, self.dtype)
        if query and key and query.turns_like(key, self.context):
            return (query, key) if self._step_behind([query.unrotated, key.unrotated], scaled=True) else None
        return None

    def _take_norms(self) -> tuple[Norm, Norm] | None:
        query, key = (
            find_norm(self.survey, stops[-1].view, self.block.head_size, self.dtype)
            for stops in (self.query, self.chains[0])
        )
        return (
            (query, key) if query and key and self._step_behind([query.unnormed, key.unnormed], scaled=False) else None
        )

    def find(self, with_norms: bool) -> Operands:
        block = self.block
        scales_keys = any("key" in term.axes for term in block.factors)  # so they cannot be stored as they are read
        past, present = (None, None) if scales_keys else self._take_cache()
        stored = [] if present or scales_keys else [self._whole(0), self._whole(1)]
        if stored and all(stored) and not self._are_projected():
            query = self._sources(self.query, block.queries, block.heads, block.head_size)[0]
            key, value = stored[0][-1], stored[1][-1]
            scale = block.scale * query.scale * key.scale
            return Operands(self.dtype, self.kv_heads, scale, query.layout, None, (key.view.value, value.view.value))

        rotations = self._take_rotations()
        norms = self._take_norms() if with_norms and not block.factors else None
        choices = [
            self._sources(self.query, block.queries, block.heads, block.head_size),
            *(self._sources(self.chains[i], self.tokens, self.kv_heads, self.sizes[i]) for i in (0, 1)),
        ]
        query, keys, values = _preferring_one_tensor(choices)
        scale = block.scale * query.scale * keys.scale
        new = (keys.layout, values.layout)
        return Operands(self.dtype, self.kv_heads, scale, query.layout, new, past, present, rotations, norms)


def _preferring_one_tensor(choices: list[list[Source]]) -> list[Source]:
    """A packed projection can go in as it is."""
    for query in choices[0]:
        shared = [source for found in choices for source in found if source.layout.value is query.layout.value]
        if len(shared) == 3 and query.layout.is_token_major:
            return shared
    return [found[0] for found in choices]


def find_operands(
    context: Context, block: Block, output: ir.Value, taken: AbstractSet[ir.Value], *, with_norms: bool = True
) -> Operands:
    """`taken` are the presents that earlier layers write; a layer that shares one only reads it."""
    if max(block.head_size, block.value_size) > MAX_HEAD_SIZE:
        raise Refusal(f"the heads have more than {MAX_HEAD_SIZE} channels")
    found = _Finder(context, block, _working_type(context.survey, block, output), taken).find(with_norms)
    if not 1e-30 < abs(found.scale) < 1e30:
        raise Refusal(f"the scale, {found.scale}, is out of range")
    return found
