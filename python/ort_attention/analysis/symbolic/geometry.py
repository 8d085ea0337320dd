"""Index arithmetic that the rules for shapes and those for elements share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.kernels import Unknown
from ort_attention.analysis.symbolic.algebra import Algebra
from ort_attention.analysis.symbolic.expressions import Expr, Integer
from ort_attention.graph.reading import attribute, operands, optional_input

Dims = tuple[Integer, ...]
Index = tuple[Integer, ...]
_OPEN_END = 2**31 - 1  # a bound of a Slice that no length reaches


class Reader(Protocol):
    """What a rule may ask about the graph."""

    algebra: Algebra
    facts: Facts

    def dims(self, value: ir.Value) -> Dims: ...

    def element(self, value: ir.Value, index: Index) -> Expr: ...

    def vector(self, value: ir.Value) -> list[Integer]: ...


def volume(dims: Iterable[Integer]) -> Integer:
    total: Integer = math.prod(dims)  # type: ignore[type-var]
    return total


def numbers(reader: Reader, node: ir.Node, position: int, name: str = "") -> list[int] | None:
    """Constants that are an input or, at older opsets, an attribute."""
    if (given := optional_input(node, position)) is None:
        listed = attribute(node, name)
        return None if listed is None else list(listed)
    found = reader.vector(given)
    if len(known := [each for each in found if isinstance(each, int)]) < len(found):
        raise Unknown(f"the axes or steps of {node.op_type} node '{node.name}' vary")
    return known


def broadcast_index(index: Index, dims: Dims) -> Index:
    return tuple(0 if dim == 1 else at for at, dim in zip(index[len(index) - len(dims) :], dims, strict=True))


def reshaped_index(algebra: Algebra, index: Index, old: Dims, new: Dims) -> Index:
    """The same element in a tensor of other dimensions. Axes that stay whole at either end are not touched."""
    sources = [(at, dim) for at, dim in zip(index, old, strict=True) if dim != 1]
    targets = [axis for axis, dim in enumerate(new) if dim != 1]
    result: list[Integer] = [0] * len(new)
    for end in (0, -1):
        while sources and targets and sources[end][1] == new[targets[end]]:
            result[targets.pop(end)] = sources.pop(end)[0]
    flat: Integer = 0
    for at, dim in sources:
        flat = flat * dim + at
    for axis in reversed(targets):
        outer = 0 if axis == targets[0] else algebra.floor(flat, new[axis])
        result[axis], flat = flat - outer * new[axis], outer
    return tuple(result)


class Cut(NamedTuple):
    """What a Slice or a Split takes along one axis."""

    start: Integer
    step: int
    size: Integer


def _position(algebra: Algebra, bound: Integer, size: Integer, low: int, high: Integer) -> Integer:
    if isinstance(bound, int) and abs(bound) >= _OPEN_END:
        return high if bound > 0 else low
    if algebra.proves(bound):
        return algebra.least(bound, high)
    from_end = algebra.greatest(bound + size, low)
    return algebra.integer(algebra.where(algebra.at_least(bound, 0), algebra.least(bound, high), from_end))


def _cut(algebra: Algebra, size: Integer, start: Integer, end: Integer, step: int) -> Cut:
    high = size if step > 0 else size - 1
    first, last = _position(algebra, start, size, 0, high), _position(algebra, end, size, 0 if step > 0 else -1, high)
    span = last - first if step > 0 else first - last
    ordered = step > 0 and algebra.proves(start) and algebra.proves(end - start)
    return Cut(first, step, algebra.floor((span if ordered else algebra.greatest(span, 0)) + abs(step) - 1, abs(step)))


def _split_sizes(reader: Reader, node: ir.Node, size: Integer) -> Sequence[Integer]:
    if (given := optional_input(node, 1)) is not None:
        return reader.vector(given)
    count = len(node.outputs)
    part = reader.algebra.floor(size + count - 1, count)
    return attribute(node, "split") or [part] * (count - 1) + [size - (count - 1) * part]


def cuts(reader: Reader, value: ir.Value) -> list[Cut]:
    """For the result of a Slice or a Split, what it takes along each axis."""
    node = value.producer()
    assert node is not None
    dims = reader.dims(operands(node)[0])
    found = [Cut(0, 1, dim) for dim in dims]
    if node.op_type == "Split":
        axis, which = attribute(node, "axis", 0), value.index() or 0
        sizes = _split_sizes(reader, node, dims[axis])
        found[axis] = Cut(sum(sizes[:which]), 1, sizes[which])
        return found
    if len(node.inputs) == 1:
        starts, ends = attribute(node, "starts"), attribute(node, "ends")
    else:
        starts, ends = (reader.vector(each) for each in operands(node)[1:3])
    axes, steps = numbers(reader, node, 3, "axes") or range(len(starts)), numbers(reader, node, 4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        found[axis] = _cut(reader.algebra, dims[axis], start, end, step)
    return found


def pads(reader: Reader, node: ir.Node, rank: int) -> list[tuple[Integer, Integer]]:
    """What a Pad adds before and after each axis."""
    widths = attribute(node, "pads") or reader.vector(operands(node)[1])
    found: list[tuple[Integer, Integer]] = [(0, 0)] * rank
    for place, axis in enumerate(numbers(reader, node, 3) or range(rank)):
        found[axis] = (widths[place], widths[len(widths) // 2 + place])
    return found


def permutation(node: ir.Node, rank: int) -> list[int]:
    return [axis % rank for axis in attribute(node, "perm", range(rank)[::-1])]


def reduced_axes(reader: Reader, node: ir.Node) -> list[int]:
    rank, axes = len(reader.dims(operands(node)[0])), numbers(reader, node, 1, "axes")
    if not axes:
        return [] if attribute(node, "noop_with_empty_axes", 0) else list(range(rank))
    return sorted(axis % rank for axis in axes)
