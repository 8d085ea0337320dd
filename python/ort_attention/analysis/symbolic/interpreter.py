"""Runs a graph on symbols: every shape as a formula in the free sizes, and any element as an expression."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.kernels import KERNELS, Unknown, apply
from ort_attention.analysis.pasts import find_pasts, is_trimmed
from ort_attention.analysis.symbolic import dimensions, elements, fused_dimensions
from ort_attention.analysis.symbolic.algebra import Algebra
from ort_attention.analysis.symbolic.dimensions import Shape
from ort_attention.analysis.symbolic.evaluation import evaluate
from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Expr,
    Integer,
    as_poly,
    factors,
    has_kind,
    number_of,
    variables,
)
from ort_attention.analysis.symbolic.geometry import Dims, Index, volume
from ort_attention.analysis.symbolic.relations import Relations
from ort_attention.analysis.symbolic.scalars import from_number
from ort_attention.graph.reading import attribute, op, operands, readers, subgraphs

SMALL = 4096  # elements of a constant that is read without being asked for
MAX_TABLE = 2**26  # elements of one that is read at all: a mask or a rotary table, never a projection
_MAX_VECTOR = 64
_RULES = dimensions.RULES | fused_dimensions.RULES
_MALFORMED = (IndexError, TypeError, ValueError, ZeroDivisionError)  # what a rule makes of a node that cannot run


def _rule(node: ir.Node) -> dimensions.Rule:
    return _RULES.get(op(node), dimensions.infer_with_onnx)


def _in_common(a: Dims | None, b: Dims | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else None for x, y in zip(a, b, strict=True)]


def _may_be_empty(value: ir.Value) -> bool:
    """Whether an input is appended to, as a cache is."""
    for node in readers(value):
        if op(node) == "Concat" or (node.op_type.endswith("Attention") and value in node.inputs[3:8]):
            return True
        moves = op(node) in ("Cast", "Gather", "Identity", "Slice", "Split", "Squeeze") and node.inputs[0] is value
        if moves and any(map(_may_be_empty, node.outputs)):
            return True
    return False


def _growing_caches(graph: ir.Graph) -> set[tuple[ir.Value, int]]:
    inputs = {value for node in graph for value in operands(node) if value.is_graph_input()}
    return {(value, axis) for value, axis in find_pasts(inputs, set(graph)).items() if not is_trimmed(value)}


class Shapes:
    """Of one graph, which may lie within another. What it says holds in every run in which that graph succeeds.

    Each dimension of an input starts as a size of its own, whatever its name, and at least 1 unless the input is a
    cache. Sizes become equal where a node demands it. Where one only suggests it, by broadcasting them against each
    other, they are assumed to be, and whoever relies on that must have it checked when the model runs.
    """

    def __init__(self, graph: ir.Graph, opset: int, facts: Facts | None = None) -> None:
        self.opset, self.facts, self.algebra = opset, facts or Facts(graph), Algebra()
        self.relations = Relations(self.algebra)
        self._dims: dict[ir.Value, Dims | Unknown] = {}
        self._elements: dict[tuple[ir.Value, Index], Expr] = {}
        self._constants: dict[ir.Value, np.ndarray | None] = {}
        self._sizes: dict[object, Atom] = {}
        self._stand_ins: Mapping[ir.Value, bool] = {}
        self._learns = self._is_open = True
        self._assumed: dict[Atom, bool] = {}
        self.residuals: dict[ir.Value, ir.Value] = {}  # sums that are assumed to have the shape of this addend
        self._growing = _growing_caches(graph)
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            self.has_dims(value)
        self._dims = {value: self.dims(value) if self.has_dims(value) else old for value, old in self._dims.items()}
        self._learns = self._is_open = False

    def _tie_caches(self) -> None:
        """Caches that keep every token, and that one mask bounds, are assumed to be equally long."""
        bounded: dict[Atom, set[Atom]] = {}
        for fact in self.algebra.facts:
            for atom in (atom for atom in factors(fact) if atom.kind == "size" and atom.args in self._growing):
                bounded.setdefault(atom, set()).update(variables(fact))
        for a, b in itertools.combinations(bounded, 2):
            if bounded[a] & bounded[b]:
                self._assumed = {a: True, b: True} | self._assumed
                self.relations.equate(as_poly(a), as_poly(b))

    # Sizes

    @property
    def free_sizes(self) -> list[Atom]:
        """Each is `(value, axis)` in its `args`: of an input, or of a result whose shape depends on data."""
        return [atom for atom in self._sizes.values() if atom not in self.relations.solved]

    def all_dims(self) -> list[Integer]:
        """Each once."""
        return list(dict.fromkeys(dim for dims in self._dims.values() if isinstance(dims, tuple) for dim in dims))

    def evaluate(self, dim: Integer, sizes: Mapping[Atom, int]) -> int:
        return int(evaluate(dim, sizes))

    def accepts(self, sizes: Mapping[Atom, int]) -> bool:
        """Whether these free sizes meet all that the graph is known to demand."""
        equations = (self.evaluate(each, sizes) == 0 for each in self.relations.unsolved)
        return all(equations) and all(self.evaluate(each, sizes) >= 0 for each in self.algebra.facts)

    def upper_bound(self, dim: Integer) -> int | None:
        return self.algebra.upper_bound(dim)

    def equate(self, a: Integer, b: Integer) -> Integer:
        """For rules: two sizes are equal. Gives the plainer one."""
        if a != b and self._learns:
            with self._learning():
                self.relations.equate(a, b)
        return b if isinstance(b, int) and not isinstance(a, int) else a

    def assume(self, a: Integer, b: Integer, *, unless_one: bool = True) -> Integer:
        """For rules: like `equate`, although a run may succeed in which one is 1, or in which they just differ."""
        if self._learns:
            for size in self._sizes_in(variables(self.relations.resolve(a - b))):
                self._assumed[size] = unless_one and self._assumed.get(size, True)
        return self.equate(a, b)

    def _sizes_in(self, free: frozenset[Atom]) -> list[Atom]:
        sizes = self._sizes.values() if free else ()
        return [size for size in sizes if not free.isdisjoint(variables(self.relations.resolve(as_poly(size))))]

    def assumed_sizes(self) -> dict[Atom, bool]:
        """Those that may not be what `dims` says, each with whether it, or what it is tied to, must then be 1."""
        free = frozenset[Atom]().union(*(variables(self.relations.resolve(as_poly(size))) for size in self._assumed))
        return dict.fromkeys(self._sizes_in(free), True) | self._assumed

    def require(self, number: Integer) -> None:
        """For rules: a number is at least 0."""
        if self._learns and not has_kind(number, "element"):
            with self._learning():
                self.relations.require(number)

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        version = self.relations.version
        yield
        if self.relations.version != version:
            self._tie_caches()
            self._elements = {}
            self._constants = {value: data for value, data in self._constants.items() if data is not None}

    # Shapes

    def dims(self, value: ir.Value) -> Dims:
        """Raises Unknown if not even the rank is known."""
        if value not in self._dims:
            self._infer_up_to(value)
        if isinstance(found := self._dims[value], Unknown):
            raise found.with_traceback(None)
        return tuple(map(self.relations.resolve, found)) if self._is_open else found

    def has_dims(self, value: ir.Value) -> bool:
        if value not in self._dims:
            self._infer_up_to(value)
        return not isinstance(self._dims[value], Unknown)

    def _infer_up_to(self, value: ir.Value) -> None:
        stack = [value]
        while stack:
            node = stack[-1].producer()
            if pending := [each for each in (operands(node) if node else ()) if each not in self._dims]:
                stack += pending
            elif (last := stack.pop()) not in self._dims:
                self._infer(last)

    def _infer(self, value: ir.Value) -> None:
        node = value.producer()
        if (constant := self.facts[value].constant) is not None:
            self._dims[value] = constant.shape
            return
        if node is None:
            self._settle(value, None, Unknown(f"'{value.name}' has no declared shape, or is the state of a loop"))
            return
        shapes: list[Shape | None] = []
        failure = Unknown(f"the shape of '{value.name}' depends on data")
        try:
            shapes += self._of_branches(node) if op(node) == "If" else _rule(node)(self, node)
        except Unknown as error:
            failure = error
        except _MALFORMED:
            failure = Unknown(f"the inputs of {node.op_type} node '{node.name}' do not fit together")
        for place, output in enumerate(node.outputs):
            self._settle(output, shapes[place] if place < len(shapes) else None, failure)

    def _settle(self, value: ir.Value, shape: Shape | None, failure: Unknown) -> None:
        declared = value.shape and [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]
        if shape is None:
            shape = None if value.shape is None else list(declared or ())
        elif declared and len(declared) == len(shape):
            shape = [given if dim is None else dim for dim, given in zip(shape, declared, strict=True)]
        if shape is None:
            self._dims[value] = failure
            return
        node = value.producer()
        if node is None:
            may_be_empty = len(shape) > 2 and None in shape and _may_be_empty(value)
        else:
            may_be_empty = op(node) not in ("Resize", "AveragePool", "MaxPool") and not node.domain
        dims = []
        for axis, dim in enumerate(shape):
            if dim is None or has_kind(dim, "element"):
                fresh = self.algebra.atom("size", value, axis, low=int(not may_be_empty or (axis == 0 and not node)))
                dim = as_poly(self._sizes.setdefault(fresh if dim is None else dim, fresh))
            dims.append(dim)
        self._dims[value] = tuple(map(self.relations.resolve, dims))

    def taken_branch(self, node: ir.Node) -> ir.Graph | None:
        """Of an If whose condition never varies."""
        holds = elements.scalar(self, operands(node)[0])
        return attribute(node, "then_branch" if holds else "else_branch") if isinstance(holds, int) else None

    def _of_branches(self, node: ir.Node) -> list[Shape | None]:
        """What a branch demands holds only if it is taken, so nothing is learnt from one that may not be."""
        taken, learns = self.taken_branch(node), self._learns
        self._learns = learns and taken is not None
        branches = subgraphs(node) if taken is None else [taken]
        found = [[self.dims(each) if self.has_dims(each) else None for each in graph.outputs] for graph in branches]
        self._learns = learns
        return list(map(_in_common, found[0], found[-1]))

    # Data

    def element(self, value: ir.Value, index: Index) -> Expr:
        """`index` is within the value's shape."""
        key = (value, index)
        if key not in self._elements:
            found = self._look_into(value, index)
            if found is None:
                found = self.algebra.opaque("element", value, *index, dtype=self.facts[value].dtype)
            self._elements[key] = self.algebra.at_least(found, 1) if self._stand_ins.get(value) else found
        return self._elements[key]

    def _look_into(self, value: ir.Value, index: Index) -> Expr | None:
        fact, node = self.facts[value], value.producer()
        if value in self._stand_ins or not self.has_dims(value):
            return None
        if not fact.sized and (data := self.constant(value)) is not None and data.size:
            places = [at % size for at, size in zip(index, data.shape, strict=True) if isinstance(at, int)]
            if len(places) == len(index):
                return from_number(self.algebra, data[tuple(places)], fact.dtype)
            if (data == data.flat[0]).all():
                return from_number(self.algebra, data.flat[0], fact.dtype)
        if node is None or fact.constant is not None:
            return None
        if op(node) == "If":
            taken = self.taken_branch(node)
            found = None if taken is None else self.element(taken.outputs[value.index() or 0], index)
            within = (atom.args[0].graph is taken for atom in variables(found) if atom.kind == "element")
            return None if any(within) else found
        if op(node) not in elements.RULES or not all(map(self.has_dims, operands(node))):
            return None
        try:
            return elements.RULES[op(node)](self, node, value, index)
        except (Unknown, *_MALFORMED):
            return None

    def vector(self, value: ir.Value) -> list[Integer]:
        """The integers of a shape, or of any other short tensor."""
        dims = self.dims(value)
        if not isinstance(count := volume(dims), int) or count > SMALL:
            raise Unknown(f"the length of '{value.name}' varies")
        return [self.algebra.integer(self.element(value, index)) for index in np.ndindex(*dims)]  # type: ignore[arg-type]

    def constant(self, value: ir.Value, limit: int = SMALL) -> np.ndarray | None:
        """The data of a value of up to `limit` elements, if it is the same in every run."""
        fact = self.facts[value]
        if not fact.from_shapes or not self.has_dims(value):
            return None
        shape = [dim for dim in self.dims(value) if isinstance(dim, int)]
        if len(shape) < len(self.dims(value)) or math.prod(shape) > limit:
            return None
        if fact.constant is not None:
            return fact.constant.data
        if value not in self._constants:
            self._constants[value] = self._compute(value, tuple(shape))
        return self._constants[value]

    def _compute(self, value: ir.Value, shape: tuple[int, ...]) -> np.ndarray | None:
        fact, node = self.facts[value], value.producer()
        assert node is not None
        if fact.sized and math.prod(shape) <= _MAX_VECTOR:
            found = [number_of(self.element(value, index)) for index in np.ndindex(shape)]
            if None not in found:
                return np.array(found).astype(fact.dtype.numpy()).reshape(shape)
        if op(node) == "If":
            taken = self.taken_branch(node)
            return None if taken is None else self.constant(taken.outputs[value.index() or 0], MAX_TABLE)
        if op(node) not in KERNELS:
            return None
        inputs = [None if source is None else self.constant(source, MAX_TABLE) for source in node.inputs]
        if op(node) == "CastLike":
            inputs[1] = np.zeros((), fact.dtype.numpy())
        if sum(each is not None for each in inputs) < len(operands(node)):
            return None
        try:
            result = apply(node, inputs)
        except Unknown:
            return None
        result = np.asarray(result[value.index() or 0] if isinstance(result, list) else result)
        return result.astype(fact.dtype.numpy(), copy=False) if result.shape == shape else None

    def with_stand_ins(self, values: Mapping[ir.Value, bool]) -> Shapes:
        """The same graph, where these values are not looked into. Those marked True hold only 0 and 1."""
        other = copy.copy(self)
        other._stand_ins, other._elements = values, {}
        return other
