"""Reads an attention block outwards from its Softmax, as far as the two matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.survey import Dim, product, quotient, static
from ort_attention.analysis.symbolic.expressions import terms_of
from ort_attention.analysis.symbolic.geometry import reduced_axes
from ort_attention.analysis.views import RESHAPES, Array, View, compact, pull, pull_one, push, same
from ort_attention.graph.reading import ancestry, attribute, made_by, op, operands, readers
from ort_attention.passes.attention.matching.block import HIDDEN, Block, Term, find_term
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.guards import empty_row_test
from ort_attention.passes.attention.matching.layout import Tokens, along_channels, along_heads, scaling
from ort_attention.passes.attention.matching.products import PRODUCTS, Product, read_product
from ort_attention.passes.report import Refusal

_REACH = 16  # nodes between a Softmax and either product
_ANY_PRODUCT = (*PRODUCTS, "MatMulInteger", "QLinearMatMul", "FusedMatMul")
_BEYOND_A_LAYER = ("Mat", "Gemm", "Conv", "Einsum", "Shape", "TopK")
_STANDARD_ATTENTION = "make the layer plain scaled dot-product attention, if the model allows it"


def _is_weight(facts: Facts, value: ir.Value) -> bool:
    if facts[value].depth > 4:
        return False
    return not any(each.is_graph_input() and each.const_value is None for each in ancestry([value]))


def value_product(softmax: ir.Node, facts: Facts) -> ir.Node | None:
    """The second product, if a Softmax lies between two products of activations. A router's does not."""

    def nearest(neighbours: Callable[[ir.Node], Sequence[ir.Node]]) -> ir.Node | None:
        frontier = [softmax]
        for _ in range(_REACH):
            frontier = list(dict.fromkeys(each for node in frontier for each in neighbours(node)))
            for node in frontier:
                if node.op_type in _ANY_PRODUCT and not _is_weight(facts, operands(node)[min(1, len(node.inputs) - 1)]):
                    return node
            frontier = [node for node in frontier if not any(word in node.op_type for word in _BEYOND_A_LAYER)]
        return None

    return nearest(ir.Node.successors) if nearest(ir.Node.predecessors) is not None else None


def _unsupported(node: ir.Node | None, place: str) -> Refusal:
    what = "an input" if node is None else f"{node.op_type} node '{node.name}'"
    return Refusal(f"{what} changes {place} in a way that the operator has no option for", _STANDARD_ATTENTION)


@dataclass(frozen=True)
class _Scores:
    """Going back from the Softmax: its input is `factor` times `view`, capped if so, plus `terms`."""

    view: View
    factor: float = 1.0
    softcap: float = 0.0
    terms: tuple[Term, ...] = ()
    zeroed: tuple[Term, ...] = ()
    factors: tuple[Term, ...] = ()  # they move onto Q or K, and onto the terms that come before them
    scaled: tuple[tuple[ir.Value, View], ...] = ()  # each factor as the graph has it, and what it is broadcast over
    nodes: tuple[ir.Node, ...] = ()


class _Reader:
    def __init__(self, context: Context, softmax: ir.Node, axes: tuple[int, int], heads: int) -> None:
        self.context, self.survey, self.softmax, self.heads = context, context.survey, softmax, heads
        self.query_axis, self.key_axis = axes
        self.inner: list[ir.Node] = [softmax]  # the nodes whose results the operator never stores
        self.carriers: list[ir.Node] = [softmax]  # those of them that pass scores or weights on, and may round them
        self.zeroed: list[Term] = []

        start = self._before_shift(operands(softmax)[0])
        self.scores, self.sink_column, self.first_key = self._split_off_sink(start)
        dims, frame = self.survey.dims(self.scores), context.frame
        outer = [axis for axis in range(len(dims)) if axis not in axes]
        batch = quotient(product(*(dims[axis] for axis in outer)), heads)
        assert batch is not None
        self.queries = Tokens.sampled(frame, batch, dims[self.query_axis])
        self.keys = Tokens.sampled(frame, batch, dims[self.key_axis], keys=True)
        flat = self.queries.entry * heads + along_heads(heads)
        at = dict(zip(outer, frame.unravel(flat, [dims[axis] for axis in outer]), strict=True))
        at |= {self.query_axis: self.queries.position, self.key_axis: self.keys.position}
        self.view = View(frame, self.scores, tuple(at[axis] for axis in range(len(dims))))

    def _before_shift(self, value: ir.Value) -> ir.Value:
        """Subtracting each row's maximum changes nothing, and neither does widening the type."""
        while node := made_by(value, "Sub", "Cast", "Identity"):
            source = operands(node)[0]
            if op(node) == "Sub":
                if not (maximum := self._row_maximum(node)):
                    break
                self.inner += maximum
            self.inner.append(node)
            self.carriers.append(node)
            value = source
        return value

    def _row_maximum(self, shift: ir.Node) -> list[ir.Node]:
        """The nodes that give what a Sub takes off, if that is the largest score of each row."""
        source, amount = operands(shift)
        restored = made_by(amount, "Unsqueeze")
        maximum = made_by(restored.inputs[0] if restored else amount, "ReduceMax")
        if maximum is None or maximum.inputs[0] is not source or reduced_axes(self.survey, maximum) != [self.key_axis]:
            return []
        dims = self.survey.dims(source)
        is_in_place = self.survey.dims(amount) == (*dims[: self.key_axis], 1, *dims[self.key_axis + 1 :])
        return [maximum, *filter(None, [restored])] if is_in_place else []

    def _split_off_sink(self, value: ir.Value) -> tuple[ir.Value, ir.Value | None, int]:
        node = made_by(value, "Concat")
        if node and len(node.inputs) == 2 and attribute(node, "axis") % len(self.survey.dims(value)) == self.key_axis:
            for first_key, (scores, column) in enumerate((operands(node), operands(node)[::-1])):
                if self.survey.dims(column)[self.key_axis] == 1 and self.survey.facts[column].from_shapes:
                    self.inner.append(node)
                    return scores, column, first_key
        return value, None, 0

    def _read_sinks(self, column: ir.Value) -> Array:
        view: View | None = self.view.operand(column)
        while view is not None:
            if all(compact(each).shape[0] == 1 for each in view.at):
                data = self.survey.constant(view.value)
                if data is not None:
                    return np.broadcast_to(data[view.at], (1, self.heads, 1)).reshape(-1)
            view = pull_one(view)
        if (node := made_by(column, "ConstantOfShape")) is not None:
            fill = attribute(node, "value")
            return np.full(self.heads, 0 if fill is None else fill.numpy().item())
        raise Refusal("the extra score column is not one constant for each head", _STANDARD_ATTENTION)

    def _term(self, view: View, node: ir.Node, whole: View) -> Term:
        """`view` is broadcast over `whole`. If that splits the batch or the keys, it is done in full."""
        term = find_term(view, self.queries, self.keys, self.heads)
        if term is None and len(whole.at) > 2:
            build = self.context.build
            spread = build("Expand", view.value, build("Shape", whole.value))
            lengths = (build.dimension(self.scores, axis) for axis in (self.query_axis, self.key_axis))
            merged = build("Reshape", spread, build.vector([-1, self.heads, *lengths]))
            if self.survey.dims(spread) == whole.dims:
                term = find_term(replace(whole, value=spread).reshaped(merged), self.queries, self.keys, self.heads)
        if term is None:
            raise _unsupported(node, "the scores")
        return term

    def _with_term(self, state: _Scores, view: View, sign: float, node: ir.Node) -> _Scores:
        if state.softcap:
            raise Refusal("a mask or bias is applied before the softcap", "apply it after the softcap")
        build, whole = self.context.build, replace(state.view, value=node.outputs[0])
        for value, later in state.scaled:
            if not _are_aligned(whole, later) or self.survey.dtype(value) != self.survey.dtype(view.value):
                raise _unsupported(node, "the scores")
            view = whole.operand(build("Mul", view.value, value))
        term = self._term(view, node, whole)
        if (factor := sign * state.factor) != 1:
            scaled = build("Mul", term.value, build.constant(factor, self.survey.dtype(term.value)))
            term = Term(scaled, term.axes)
        return replace(state, terms=(*state.terms, term))

    def _steps_back(self, state: _Scores, node: ir.Node) -> Iterator[_Scores]:
        """The ways to read one node as a step from the scores; there are two where either operand may be them."""
        view, inputs, survey = state.view, operands(node), self.survey
        state = replace(state, nodes=(*state.nodes, node))

        def onto(value: ir.Value, factor: float = 1.0) -> _Scores:
            return replace(state, view=view.operand(value), factor=state.factor * factor)

        def is_whole(value: ir.Value) -> bool:
            return survey.facts[value].opaque and product(*survey.dims(value)) == product(*view.dims)

        if len(parts := pull(view)) == 1 and (op(node) in RESHAPES or is_whole(parts[0][0].value)):
            yield replace(state, view=parts[0][0])
        elif op(node) in ("Cast", "CastLike"):
            yield onto(inputs[0])
        elif step := scaling(survey, node):
            yield onto(*step)
        elif op(node) == "Tanh" and not (state.softcap or state.factors) and state.factor > 0:
            yield replace(onto(inputs[0]), softcap=state.factor)
        elif op(node) == "Sub" and self._is_idle_shift(state, node):
            yield replace(onto(inputs[0]), nodes=(*state.nodes, *self._row_maximum(node)))
        elif op(node) in ("Add", "Sub"):
            signs = (1, 1 if op(node) == "Add" else -1)
            for side in (0, 1):
                if is_whole(inputs[side]):
                    other = view.operand(inputs[1 - side])
                    yield self._with_term(onto(inputs[side], signs[side]), other, signs[1 - side] * signs[side], node)
        elif op(node) in ("Mul", "Div"):
            for scores, factor in (inputs, inputs[::-1])[: 2 if op(node) == "Mul" else 1]:
                if is_whole(scores) and not is_whole(factor):
                    factor = factor if op(node) == "Mul" else self.context.build("Reciprocal", factor)
                    yield from self._with_factor(onto(scores), view.operand(factor), node, view)
        elif op(node) == "Where":
            for side in (1, 2):
                if is_whole(inputs[side]) and (fill := survey.scalar(inputs[3 - side])) is not None:
                    yield self._with_fill(onto(inputs[side]), node, side == 1, fill, view)
        elif op(node) in ("Max", "Clip") and len(inputs) == 2 and node.inputs[1] is inputs[1]:
            floor = survey.scalar(inputs[1])  # keeps a sum of masks finite
            if floor is not None and floor <= -65504 and state.factor == 1 and not state.terms:
                yield onto(inputs[0])

    def _is_idle_shift(self, state: _Scores, node: ir.Node) -> bool:
        is_plain = not (state.softcap or state.terms or state.factors) and self.sink_column is None
        return is_plain and _are_aligned(state.view, self.view) and bool(self._row_maximum(node))

    def _with_factor(self, state: _Scores, factor: View, node: ir.Node, whole: View) -> Iterator[_Scores]:
        term = self._term(factor, node, whole)
        may_be_mask = "key" in term.axes and ("query" in term.axes or self.survey.facts[term.value].inputs)
        if may_be_mask and state.terms and not state.factors:  # as in scores * mask - 1e4 * (1 - mask)
            changed = replace(term, value=self._is_not_one(term.value))
            yield replace(state, zeroed=(*state.zeroed, changed))
        elif "key" not in term.axes or _is_by_key(term):
            yield replace(state, factors=(*state.factors, term), scaled=(*state.scaled, (factor.value, whole)))

    def _with_fill(self, state: _Scores, node: ir.Node, keeps: bool, fill: float, whole: View) -> _Scores:
        """Adding the lowest number swallows a score just as replacing it does, even in a row with no other.

        A higher fill hides nothing for certain. It is exact to add it to the score of a key that is set to zero.
        """
        build, dtype, condition = self.context.build, self.survey.dtype(whole.value), operands(node)[0]

        def choice(kept: float, filled: float) -> View:
            choices = [build.constant(kept, dtype), build.constant(filled, dtype)]
            return whole.operand(build("Where", condition, *(choices if keeps else choices[::-1])))

        if fill * state.factor <= HIDDEN:
            lowest = -math.inf if math.isinf(fill) else float(dtype.min)
            return self._with_term(state, choice(0, lowest), 1 / state.factor, node)
        if not _is_by_key(blank := self._term(choice(1, 0), node, whole)):
            raise Refusal(
                f"{node.op_type} node '{node.name}' fills scores with {fill:g}, which is not low enough to hide a key",
                "fill them with -10000 or less",
            )
        state = self._with_term(state, choice(0, fill), 1, node)
        return replace(state, factors=(*state.factors, blank), scaled=(*state.scaled, (choice(1, 0).value, whole)))

    def _back_to_product(self, state: _Scores) -> tuple[_Scores, Product]:
        node = state.view.value.producer()
        if node is not None and (found := read_product(self.context.frame, node)):
            return replace(state, nodes=(*state.nodes, node)), found
        refusal = None
        if node is not None and len(state.nodes) < 2 * _REACH:
            for earlier in self._steps_back(state, node):
                try:
                    return self._back_to_product(earlier)
                except Refusal as error:
                    refusal = refusal or error
        raise refusal or _unsupported(node, "the scores")

    def _step_forward(self, view: View, node: ir.Node) -> View | None:
        """The same weights after one more node."""
        result = node.outputs[0]
        if (moved := push(view, node)) is not None:
            return moved
        if op(node) in ("Slice", "Split"):
            return self._drop_sink(view, node)
        if self.survey.dims(result) != view.dims:
            return None
        if op(node) in ("Cast", "CastLike") or scaling(self.survey, node) == (view.value, 1.0):
            return replace(view, value=result)
        if (condition := self._zeroing_condition(view.value, node)) is None:
            return None
        if (test := made_by(condition, "IsNaN")) is not None and test.inputs[0] is view.value:
            self.inner.append(test)
        elif tests := empty_row_test(self.survey, condition, operands(self.softmax)[0], self.key_axis):
            self.inner.extend(tests)
        else:
            self.zeroed.append(self._term(view.operand(condition), node, view))
        return replace(view, value=result)

    def _zeroing_condition(self, weights: ir.Value, node: ir.Node) -> ir.Value | None:
        """Where a node changes the weights, if a weight of zero stays zero."""
        inputs, build = operands(node), self.context.build
        if op(node) == "Where" and inputs[2] is weights and self.survey.scalar(inputs[1]) == 0:
            return inputs[0]
        if op(node) == "Where" and inputs[1] is weights and self.survey.scalar(inputs[2]) == 0:
            return build("Not", inputs[0])
        if op(node) == "Mul" and inputs.count(weights) == 1:
            return self._is_not_one(inputs[1 - inputs.index(weights)])
        return None

    def _is_not_one(self, factor: ir.Value) -> ir.Value:
        build = self.context.build
        return build("Not", build("Equal", factor, build.constant(1, self.survey.dtype(factor))))

    def _drop_sink(self, view: View, node: ir.Node) -> View | None:
        kept = [each for each in node.outputs if each.uses() or each.is_graph_output()]
        if len(kept) != 1 or self.survey.dims(kept[0]) != self.view.dims:
            return None
        after = replace(self.view, value=kept[0])
        parts = pull(after, cut_tokens=True)
        return after if len(parts) == 1 and all(map(same, parts[0][0].at, view.at)) else None

    def _forward_to_product(self) -> tuple[View, Product]:
        view = self.view.moved(self.softmax.outputs[0], self.key_axis, self.keys.position + self.first_key)
        for _ in range(_REACH):
            users = [
                node for node in readers(view.value) if op(node) not in ("IsNaN", "CastLike") or _is_cast(node, view)
            ]
            for node in users:
                if found := read_product(self.context.frame, node):
                    return view, found
            steps = [(node, after) for node in users if (after := self._step_forward(view, node)) is not None]
            if not steps:
                raise _unsupported(users[0] if users else None, "the attention weights")
            node, view = steps[0]
            self.inner.append(node)
            self.carriers.append(node)
        raise _unsupported(self.inner[-1], "the attention weights")

    def _check_no_other_reader(self, last: ir.Node | None) -> None:
        allowed = {*self.inner, last}
        for value in (value for node in self.inner for value in node.outputs):
            others = [
                node
                for node in readers(value)
                if node not in allowed and (op(node) != "CastLike" or node.inputs[0] is value)
            ]
            if value.is_graph_output() or others:
                reader = "a model output" if value.is_graph_output() else f"also read by node '{others[0].name}'"
                raise Refusal(
                    f"'{value.name}' is {reader}, and the operator never stores scores or weights",
                    "export the model without its attention weights" if _reaches_output(value) else _STANDARD_ATTENTION,
                )

    def read(self) -> Block:
        scores, first = self._back_to_product(_Scores(self.view))
        self.inner.extend(scores.nodes)
        weights, second = self._forward_to_product()
        self._check_no_other_reader(second.values[2].producer())

        if second.factor != 1:
            raise _unsupported(second.values[2].producer(), "the attention weights")
        side = second.values.index(weights.value)
        at = second.coordinates(side, weights)
        if second.size(second.summed) != self.keys.length or not same(at[second.summed], self.keys.position):
            raise Refusal("the Softmax does not run over the keys", _STANDARD_ATTENTION)
        free = [label for label in second.labels[1 - side] if label not in at and second.size(label) != 1]
        head_size, value_size = static(first.size(first.summed)), static(second.size(free[0]) if free else 1)
        volume = product(self.queries.batch, self.queries.length, self.heads * (value_size or 0))
        if not head_size or not value_size or product(*self.survey.dims(second.values[2])) != volume:
            raise Refusal("the head size is not fixed", "export with only the batch and the lengths dynamic")
        at |= dict.fromkeys(free, along_channels(value_size))

        pair = first.coordinates(2, scores.view) | {first.summed: along_channels(head_size)}
        query, key = first.view(0, pair), first.view(1, pair)
        if self._runs_over_keys(query) and not self._runs_over_keys(key):
            query, key = key, query
        return Block(
            anchor=self.softmax,
            queries=self.queries,
            keys=self.keys,
            heads=self.heads,
            head_size=head_size,
            value_size=value_size,
            query=query,
            key=key,
            value=second.view(1 - side, at),
            output=second.view(2, at),
            scale=scores.factor * first.factor,
            softcap=scores.softcap,
            terms=list(scores.terms),
            zeroed=[*scores.zeroed, *self.zeroed],
            guards=self.zeroed,
            factors=list(scores.factors),
            sinks=None if self.sink_column is None else self._read_sinks(self.sink_column),
            types={self.survey.dtype(node.outputs[0]) for node in (*scores.nodes, *self.carriers)},
        )

    def _runs_over_keys(self, view: View) -> bool:
        return self.keys.length != 1 and any(same(each, self.keys.position) for each in view.at)


def _reaches_output(value: ir.Value, steps: int = 4) -> bool:
    """Soon, as attention weights that are given out do."""
    after = (output for node in readers(value) if op(node) not in PRODUCTS for output in node.outputs)
    return value.is_graph_output() or (steps > 0 and any(_reaches_output(each, steps - 1) for each in after))


def _are_aligned(a: View, b: View) -> bool:
    return a.dims == b.dims and all(map(same, a.at, b.at))


def _is_by_key(term: Term) -> bool:
    return set(term.axes) <= {"batch", "key", "one"}


def _is_cast(node: ir.Node, view: View) -> bool:
    return op(node) == "CastLike" and node.inputs[0] is view.value


def _head_counts(outer: list[Dim]) -> list[int]:
    """How many heads the axes other than queries and keys may hold, likeliest first. Any choice is correct."""
    if len(outer) > 1:
        counts = [static(product(*outer[start:])) for start in range(1, len(outer) + 1)]
        return [count for count in dict.fromkeys(counts) if count]
    common = math.gcd(*terms_of(product(*outer)).values())
    return [count for count in range(min(common, 256), 0, -1) if common % count == 0]


def read_softmax(context: Context, softmax: ir.Node) -> Iterator[Callable[[], Block]]:
    """A reader of the block round a Softmax for each way to tell its batch, heads and queries apart."""
    dims = context.survey.dims(operands(softmax)[0])
    key_axis = attribute(softmax, "axis", -1 if context.build.opset >= 13 else 1) % len(dims)
    others = [axis for axis in range(len(dims)) if axis != key_axis]
    if not others or (context.build.opset < 13 and key_axis != len(dims) - 1):
        raise Refusal("the Softmax does not run over the keys", _STANDARD_ATTENTION)
    query_axes = others[-1:] + (others[1:-1] if static(dims[others[-1]]) else [])
    for query_axis in query_axes:
        for heads in _head_counts([dims[axis] for axis in others if axis != query_axis]):
            yield _Reader(context, softmax, (query_axis, key_axis), heads).read
