"""Proves which values of a merged decoder's two branches are equal in a first call, when the cache is empty."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ort_attention.analysis.survey import Survey
from ort_attention.analysis.symbolic.expressions import Atom, Expr, as_atom, variables
from ort_attention.analysis.symbolic.interpreter import SMALL
from ort_attention.graph.operators import is_our_attention, named_inputs
from ort_attention.graph.reading import in_order, made_by, op, operands, optional_output, subgraphs

_KEYS = {"key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"}
_CHANGE_KEYS = {"cos_cache", "k_norm_weight", "k_scale", "qkv_bias"}
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def appends(node: ir.Node) -> bool:
    return is_our_attention(node) and "past_key" in named_inputs(node) and optional_output(node, 1) is not None


def _empty_cache(survey: Survey, layers: list[ir.Node]) -> dict[Atom, Expr]:
    sizes: dict[Atom, Expr] = {}
    for inputs in map(named_inputs, layers):
        sizes |= {rows: 0 for name in ("past_key", "past_value") if (rows := as_atom(survey.dims(inputs[name])[2]))}
        total = survey.algebra.substitute(survey.vector(inputs["total_sequence_length"])[0], sizes)
        if (width := as_atom(total)) and total != (tokens := survey.dims(inputs["query"])[1]):
            sizes[width] = tokens  # of the mask
    return sizes


class FirstCall:
    """Numbers the values of both branches, which lie in one graph. Values with one number are equal."""

    def __init__(self, survey: Survey, first: list[ir.Node], later: list[ir.Node]) -> None:
        self._survey, self._appending = survey, set(filter(appends, later))
        self._sizes: Mapping[Atom, Expr] = _empty_cache(survey, list(self._appending))
        self._numbers: dict[ir.Value, int] = {}
        self._meanings: dict[object, int] = {}
        self._firsts: dict[int, ir.Value] = {}
        self._by_query: dict[object, ir.Node] = {}
        for node in filter(is_our_attention, first):
            if "key" in (inputs := named_inputs(node)) and not inputs.keys() & {"past_key", *_CHANGE_KEYS}:
                self._by_query[self._attention(node, _KEYS)] = node
        # For each node that reads stored keys, the node of the first call that is given them.
        self.sources: dict[ir.Node, ir.Node] = {}
        for node in filter(is_our_attention, later):
            inputs = named_inputs(node)
            is_reader = "past_key" in inputs and "key" in inputs and survey.dims(inputs["key"])[1] == 0
            if is_reader and (source := self._by_query.get(self._attention(node, _KEYS))):
                self.sources[node] = source
                self._numbers[node.outputs[0]] = self[source.outputs[0]]

    def __getitem__(self, value: ir.Value) -> int:
        for each in in_order(value, self._numbers.__contains__):
            if (source := self._copied(each)) is not None:
                self._numbers[each] = self._numbers[source]
                continue
            meanings = list(self._meanings_of(each))
            number = next((self._meanings[m] for m in meanings if m in self._meanings), len(self._meanings))
            self._numbers[each] = number
            self._firsts.setdefault(number, each)
            for meaning in meanings:
                self._meanings.setdefault(meaning, number)
        return self._numbers[value]

    def _copied(self, value: ir.Value) -> ir.Value | None:
        """What `value` is a copy of. An exporter leaves out the addition of an empty past's length."""
        survey, node = self._survey, made_by(value, "Identity", "Add")
        if node is None or op(node) == "Identity":
            return None if node is None else operands(node)[0]
        for source, addend in (operands(node), operands(node)[::-1]):
            is_number = survey.facts[addend].sized and survey.has_dims(addend) and survey.dims(addend) == ()
            if is_number and self._plainest(survey.element(addend, ())) == 0:
                return source
        return None

    def _attention(self, node: ir.Node, ignored: set[str]) -> object:
        """Whether it is causal is left to the caller."""
        inputs = [(name, self[value]) for name, value in named_inputs(node).items() if name not in ignored]
        return (op(node), *inputs, *_attributes(node, "causal", "exact_total"))

    def _meanings_of(self, value: ir.Value) -> Iterator[object]:
        survey, node = self._survey, value.producer()
        if (constant := survey.facts[value].constant) is not None:
            tensor = constant.tensor
            is_read = node is not None or tensor.size <= SMALL  # an exporter keeps one copy of each large initializer
            yield (tensor.dtype, constant.shape, tensor.tobytes()) if is_read else value
        elif node is None or subgraphs(node) or "Random" in node.op_type:
            yield value
        elif is_our_attention(node):
            yield (
                value.index(),
                self._attention(node, {"past_key", "past_value"} if node in self._appending else set()),
            )
        else:
            yield (op(node), value.index(), *(each and self[each] for each in node.inputs), *_attributes(node))
        if node is not None and survey.has_dims(value):
            algebra = survey.algebra
            dims = tuple(algebra.integer(algebra.substitute(dim, self._sizes)) for dim in survey.dims(value))
            if op(node) in _RESHAPES:
                yield ("reshaped", self[operands(node)[0]], dims)
            if not survey.facts[value].opaque and 0 not in dims:
                index = tuple(algebra.index(f"axis {axis}", dim) for axis, dim in enumerate(dims))
                yield (survey.dtype(value), dims, self._plainest(survey.element(value, index)))

    def _plainest(self, expr: Expr) -> Expr:
        """In a first call, and with each tensor that it reads replaced by the first that has the same number."""
        algebra = self._survey.algebra
        expr = algebra.substitute(expr, self._sizes)
        for atom in (atom for atom in variables(expr) if atom.kind == "element"):
            source, *index = atom.args
            if source in self._numbers and (first := self._firsts[self._numbers[source]]) is not source:
                same = algebra.opaque("element", first, *index, dtype=atom.dtype)
                return self._plainest(algebra.substitute(expr, {atom: same}))
        return expr


def _attributes(node: ir.Node, *ignored: str) -> list[tuple[str, object]]:
    return [
        (name, (each.value.dtype, each.value.tobytes()) if each.type == ir.AttributeType.TENSOR else str(each.value))
        for name, each in sorted(node.attributes.items())
        if name not in ignored
    ]
