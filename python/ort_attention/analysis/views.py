"""Follows elements through the operators that only move them.

A view says, for sampled logical positions such as (batch, head, token, channel), where each lies in some tensor.
Pulling it through a Reshape, Transpose, Slice... gives the same elements one node earlier. Whatever a chain of such
nodes does, and however it is spelled, can then be read off the coordinates.

What holds at the samples holds for all tokens, because a view is pulled only through nodes that move the batch, the
queries and the keys each as a whole, so that an element's place stays linear in them. A Reshape keeps the order of all
elements, a Transpose must keep together the axes that one of them spans, and only heads and channels may be cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.survey import Dim, Survey, product, static
from ort_attention.analysis.symbolic import Unknown, example
from ort_attention.analysis.symbolic.expressions import factors
from ort_attention.analysis.symbolic.geometry import Cut, cuts, permutation
from ort_attention.graph.reading import attribute, op, operands

Array = np.ndarray
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
_CUTS = ("Slice", "Split", "Concat", "Gather", "GatherND", "ScatterND", "Tile")
_MAX_INDICES = 2**20
# The samples, as fractions of the batch, the queries and the keys, rounded up: the origin; for each of the three its
# second place and its last; and two more.
_SCENARIOS, _STEPS = 3, np.kron(np.eye(3), [[1e-12], [1]])
_FRACTIONS = np.tile([(0, 0, 0), *_STEPS, (1, 1, 1), (0.6, 0.3, 0.7)], (_SCENARIOS, 1))


class Regrouped(Unknown):
    """A Reshape groups the tokens in a way that depends on the sizes or the data."""


class Frame:
    """Ties coordinates to sizes. Axis 0 of a coordinate runs over samples, each at one of several sets of sizes.

    Axes 1 and 2 run over all heads and all channels.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey, self.dims = survey, survey.dims
        self.scenario = np.repeat(np.arange(_SCENARIOS), len(_FRACTIONS) // _SCENARIOS).reshape(-1, 1, 1)
        self.zero = np.zeros((1, 1, 1), np.int64)
        self._examples = [example(survey, number) for number in range(_SCENARIOS)]
        self._sizes: dict[Dim, Array] = {}

    def size(self, dim: Dim) -> Array | int:
        """In a form that combines with coordinates."""
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            self._sizes[dim] = np.array([self.survey.evaluate(dim, sizes) for sizes in self._examples])[self.scenario]
        return self._sizes[dim]

    def typical(self, dim: Dim) -> int:
        """For telling a large tensor from a small one."""
        return int(np.max(self.size(dim)))

    def spread(self, dim: Dim, index: int) -> Array:
        """The sampled places along the batch (0), the queries (1) or the keys (2)."""
        return compact(np.ceil(_FRACTIONS[:, index, None, None] * (self.size(dim) - 1)).astype(np.int64))

    def ravel(self, coordinates: Sequence[Array], dims: Sequence[Dim]) -> Array:
        flat = self.zero
        for coordinate, dim in zip(coordinates, dims, strict=True):
            flat = flat * self.size(dim) + coordinate
        return flat

    def unravel(self, flat: Array, dims: Sequence[Dim]) -> tuple[Array, ...]:
        coordinates = []
        for dim in reversed(dims[1:]):
            flat, coordinate = np.divmod(flat, np.maximum(self.size(dim), 1))
            coordinates.append(compact(coordinate))
        return (compact(flat), *reversed(coordinates))[: len(dims)]

    def reshape(self, coordinates: Sequence[Array], old: Sequence[Dim], new: Sequence[Dim]) -> tuple[Array, ...]:
        """Axes that stay whole at either end are not touched, which keeps the arrays small."""
        sources = [(each, dim) for each, dim in zip(coordinates, old, strict=True) if dim != 1]
        targets = [axis for axis, dim in enumerate(new) if dim != 1]
        result = [self.zero] * len(new)
        for end in (0, -1):
            while sources and targets and sources[end][1] == new[targets[end]]:
                result[targets.pop(end)] = sources.pop(end)[0]
        have, want = [dim for _, dim in sources], [new[axis] for axis in targets]
        if not np.all(self.size(product(*have) - product(*want)) == 0):
            raise Regrouped
        varying = [dim for dim in (*have, *want) if static(dim) is None]
        has_cases = product(*have) != product(*want) and any(map(_has_cases, varying))
        if has_cases or any(self.typical(dim) < 2 for dim in varying):
            raise Regrouped
        flat = self.ravel([each for each, _ in sources], have)
        for axis, each in zip(targets, self.unravel(flat, want), strict=True):
            result[axis] = each
        return tuple(result)


def _has_cases(dim: Dim) -> bool:
    inner = (each for atom in factors(dim) if atom.kind == "floor" for each in atom.args)
    return any(atom.kind in ("least", "choice") for atom in factors(dim)) or any(map(_has_cases, inner))


def compact(array: Array) -> Array:
    """Shrink the axes along which nothing changes to size 1."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def same(a: Array, b: Array | int) -> bool:
    return bool((a == b).all())


@dataclass(frozen=True, eq=False)
class View:
    frame: Frame
    value: ir.Value
    at: tuple[Array, ...]  # one coordinate for each axis of `value`; they broadcast together

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.frame.dims(self.value)

    def flat(self) -> Array:
        return self.frame.ravel(self.at, self.dims)

    def operand(self, value: ir.Value) -> View:
        """The elements of a broadcast operand that these elements are made from."""
        dims = self.frame.dims(value)
        pairs = zip(self.at[len(self.at) - len(dims) :], dims, strict=True)
        return View(self.frame, value, tuple(self.frame.zero if dim == 1 else each for each, dim in pairs))

    def reshaped(self, value: ir.Value) -> View:
        """The same elements in a tensor that holds them in the same order."""
        return View(self.frame, value, self.frame.reshape(self.at, self.dims, self.frame.dims(value)))

    def moved(self, value: ir.Value, axis: int, coordinate: Array) -> View:
        axis %= len(self.at)
        return View(self.frame, value, (*self.at[:axis], coordinate, *self.at[axis + 1 :]))


def _is_training_dropout(node: ir.Node) -> bool:
    return op(node) == "Dropout" and len(operands(node)) > 2


def _transposed(view: View, value: ir.Value, order: Sequence[int]) -> View | None:
    """None if that takes apart the axes over which the batch, the queries or the keys are spread."""
    wide = [axis for axis, dim in enumerate(view.dims) if dim != 1]
    places = [wide.index(axis) for axis in order if axis in wide]
    runs = np.cumsum(np.diff(places, prepend=-2) != 1)  # of axes that stay adjacent and in order
    homes: dict[int, int] = {}
    for place, run in zip(places, runs, strict=True):
        if len(at := view.at[wide[place]]) > 1:
            samples = at.reshape(_SCENARIOS, len(at) // _SCENARIOS, -1)
            moved = (samples[:, 1 : 1 + len(_STEPS)] != samples[:, :1]).any(axis=(0, 2))
            if any(homes.setdefault(index, run) != run for index in (np.flatnonzero(moved) // 2).tolist()):
                return None
    return View(view.frame, value, tuple(view.at[axis] for axis in order))


def push(view: View, node: ir.Node) -> View | None:
    """The same elements in the output of a node that reorders all of them."""
    if node.inputs[0] is not view.value or _is_training_dropout(node):
        return None
    if op(node) in RESHAPES:
        return view.reshaped(node.outputs[0])
    if op(node) == "Transpose":
        return _transposed(view, node.outputs[0], permutation(node, len(view.at)))
    return None


def pull(view: View, *, cut_tokens: bool = False) -> list[tuple[View, Array]]:
    """Where the elements lie one node earlier: a view of each source, with the positions that it supplies.

    Empty if the node does more than move elements. Samples cannot vouch for what a Concat or a Gather does to the
    tokens between them. With `cut_tokens` a Slice or a Split may take some, since it shifts them all alike.
    """
    node, frame = view.value.producer(), view.frame
    if node is None or not node.inputs or (source := node.inputs[0]) is None or _is_training_dropout(node):
        return []
    everywhere = frame.zero == 0
    if op(node) in RESHAPES:
        return [(view.reshaped(source), everywhere)]
    if op(node) == "Expand":
        return [(view.operand(source), everywhere)]
    if op(node) == "Transpose":
        moved = _transposed(view, source, np.argsort(permutation(node, len(view.at))).tolist())
        return [(moved, everywhere)] if moved else []
    if op(node) not in _CUTS:
        return []

    def may_cut(axis: int, *offsets: Dim) -> bool:
        if cut_tokens and op(node) in ("Slice", "Split"):
            return all(atom.kind == "size" for offset in offsets for atom in factors(offset))
        return compact(view.at[axis]).shape[0] == 1 and all(isinstance(offset, int) for offset in offsets)

    if op(node) == "Concat":
        axis = attribute(node, "axis")
        sizes = [frame.dims(part)[axis] for part in operands(node)]
        return _pull_concat(view, node) if len(sizes) == 1 or may_cut(axis, *sizes) else []
    if op(node) == "ScatterND":
        return _pull_scatter(view, node) if may_cut(0) else []
    if op(node) in ("Gather", "GatherND"):
        gathered = _pull_gather(view, node)
        return [(gathered, everywhere)] if gathered else []
    at, dims = list(view.at), frame.dims(source)
    taken = [Cut(0, 1, dim) for dim in view.dims] if op(node) == "Tile" else cuts(frame.survey, view.value)
    for axis, (cut, dim) in enumerate(zip(taken, dims, strict=True)):
        if cut == (0, 1, dim):
            continue
        if not (op(node) == "Tile" and dim == 1) and not may_cut(axis, cut.start):
            return []
        at[axis] = compact((at[axis] * cut.step + frame.size(cut.start)) % np.maximum(frame.size(dim), 1))
    return [(View(frame, source, tuple(at)), everywhere)]


def pull_one(view: View) -> View | None:
    """Like `pull`, where one tensor supplies all the elements."""
    parts = pull(view)
    if not parts or any(part.value is not parts[0][0].value for part, _ in parts):
        return None
    merged = parts[0][0]
    for part, where in parts[1:]:
        at = (a if a is b else compact(np.where(where, a, b)) for a, b in zip(part.at, merged.at, strict=True))
        merged = View(view.frame, merged.value, tuple(at))
    return merged


def _pull_concat(view: View, node: ir.Node) -> list[tuple[View, Array]]:
    axis = attribute(node, "axis")
    parts, local = [], view.at[axis]
    for source in operands(node):
        size = view.frame.size(view.frame.dims(source)[axis])
        where = (local >= 0) & (local < size)
        if where.any():
            parts.append((view.moved(source, axis, np.where(where, local, 0)), where))
        local = local - size
    return parts


def _pull_scatter(view: View, node: ir.Node) -> list[tuple[View, Array]]:
    """A ScatterND that replaces fixed rows of the first axis, which is how an assignment to a slice is exported."""
    source, indices, updates = operands(node)
    dims, size = view.frame.dims(indices), static(view.dims[0])
    if not size or len(dims) != 2 or dims[1] != 1 or attribute(node, "reduction", "none") != "none":
        return []
    rows = view.frame.survey.constant(indices, _MAX_INDICES)
    if rows is None or len(np.unique(rows % size)) != len(rows):
        return []
    update_of = np.full(size, -1)
    update_of[rows[:, 0] % size] = np.arange(len(rows))
    chosen = update_of[view.at[0]]
    parts = ((updates, np.maximum(chosen, 0), chosen >= 0), (source, view.at[0], chosen < 0))
    return [(view.moved(value, 0, row), where) for value, row, where in parts if where.any()]


def _pull_gather(view: View, node: ir.Node) -> View | None:
    """A Gather or GatherND whose indices are the same at every size."""
    frame = view.frame
    source, indices = operands(node)
    if attribute(node, "batch_dims", 0) or (table := frame.survey.constant(indices, _MAX_INDICES)) is None:
        return None
    table = table if op(node) == "GatherND" else table[..., None]
    axis = attribute(node, "axis", 0) % len(frame.dims(source))
    picks = view.at[axis : axis + table.ndim - 1]
    if any(compact(pick).shape[0] > 1 for pick in picks):
        return None
    found = []
    for column, dim in zip(np.moveaxis(table, -1, 0), frame.dims(source)[axis:], strict=False):
        index, size = column[picks] + frame.zero, frame.size(dim)
        if np.any(index >= size) or np.any(index < -size):
            return None
        found.append(compact(index % size))
    return View(frame, source, (*view.at[:axis], *found, *view.at[axis + len(picks) :]))
