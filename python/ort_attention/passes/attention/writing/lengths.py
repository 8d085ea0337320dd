"""Computes sizes in the rewritten graph, each from one place.

Once a cache is updated in place, its shape is its capacity and no longer says how many tokens it holds. So if the model
has an attention mask, the mask's width is the total length, and the past's length follows from that.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_attention.analysis.signature import Role, role_of
from ort_attention.analysis.survey import Dim, Survey, static
from ort_attention.analysis.symbolic.expressions import as_atom, as_poly, factors, linear_in, terms_of, variables
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import ancestry, attribute, made_by, operands
from ort_attention.passes.report import Refusal

Size = ir.Value | int  # a value is int64 [1]
_SEARCH = 200  # ancestors among which to look for a size that no input has


def on_device(
    build: Builder, number: ir.Value, dtype: ir.DataType = ir.DataType.INT64, less_one: bool = False
) -> ir.Value:
    """A size. Range takes host values and writes on the device, where a copy would rule out a CUDA graph."""
    scalar, one = build("Gather", number, 0), build.constant(1, dtype)
    scalar = scalar if dtype == ir.DataType.INT64 else build.cast(scalar, dtype)
    ends = (build("Sub", scalar, one), scalar) if less_one else (scalar, build("Add", scalar, one))
    return build("Range", *ends, one)


def for_each_entry(build: Builder, number: ir.Value, batch: ir.Value, less_one: bool = False) -> ir.Value:
    return build("Expand", on_device(build, number, ir.DataType.INT32, less_one), batch)


class LengthMask(NamedTuple):
    """A model input whose width is taken for `total`. The nodes refuse a call in which it is not."""

    value: ir.Value
    total: Dim
    past: Dim


class Lengths:
    def __init__(self, survey: Survey, build: Builder, inputs: Sequence[ir.Value], mask: LengthMask | None) -> None:
        self.survey, self.build, self.mask = survey, build, mask
        # Such a model replays only with a static cache, whose pass moves the sizes to the device.
        self.has_past = any(role_of(value) == Role.PAST for value in inputs)
        inputs = [value for value in inputs if survey.has_dims(value)]
        # Masks and positions are often broadcast over the batch, so other inputs are better witnesses.
        doubt = {Role.POSITIONS: 1, Role.MASK: 2}
        inputs.sort(key=lambda v: (doubt.get(role_of(v), 0), len(survey.dims(v)) > 3, len(survey.dims(v)) < 2))
        self._inputs: dict[Dim, tuple[ir.Value, int]] = {}
        for value in inputs:
            for axis, dim in enumerate(survey.dims(value)):
                self._inputs.setdefault(dim, (value, axis))
        self._witnesses: dict[Dim, tuple[ir.Value, int]] = {}

    def _from_inputs(self, dim: Dim) -> Size | None:
        if isinstance(dim, int):
            return dim
        parts: list[tuple[int, list[ir.Value]]] = []
        if self.mask is not None and (past := as_atom(self.mask.past)) is not None:
            count = static((linear_in(dim, past) or (None,))[0])
            if count is None:
                return None
            parts += [(count, [self.build.dimension(self.mask.value, -1)])] if count else []
            dim -= count * self.mask.total
        if any(as_poly(atom) not in self._inputs for atom in factors(dim)):
            return None
        for monomial, factor in terms_of(dim).items():
            parts.append((factor, [self.build.dimension(*self._inputs[as_poly(atom)]) for atom in monomial]))
        total = None
        for factor, sizes in sorted(parts, key=lambda part: part[0] < 0):
            scale = factor if total is None else abs(factor)
            sizes += [self.build.constant([scale])] if scale != 1 or not sizes else []
            term = functools.reduce(functools.partial(self.build, "Mul"), sizes)
            total = term if total is None else self.build("Add" if factor > 0 else "Sub", total, term)
        return total

    def witnesses(self, dim: Dim) -> set[ir.Value]:
        """The inputs that a size is read from."""
        sizes = (self._inputs.get(as_poly(atom)) for atom in variables(dim))
        return {found[0] for found in sizes if found}

    def find(self, dim: Dim, near: ir.Value, usable: Callable[[ir.Value], bool]) -> Size | None:
        """A size, from the model's inputs if possible, or else from a `usable` tensor no deeper than `near`."""
        if (size := self._from_inputs(dim)) is not None:
            return size
        known = self._witnesses.get(dim)
        if known and usable(known[0]) and self.survey.depth(known[0]) <= self.survey.depth(near):
            return self.build.dimension(*known)
        for value in itertools.islice(ancestry([near]), _SEARCH):
            if not self.survey.has_dims(value) or dim not in self.survey.dims(value):
                continue
            if usable(value):
                self._witnesses[dim] = (value, self.survey.dims(value).index(dim))
                return self.build.dimension(*self._witnesses[dim])
            if (join := made_by(value, "Concat")) and self.survey.dims(value)[axis := attribute(join, "axis")] == dim:
                parts = [self.find(self.survey.dims(part)[axis], part, usable) for part in operands(join)]
                if len(found := [part for part in parts if part is not None]) == len(parts) == 2:
                    return self.build("Add", *(self.build.vector([part]) for part in found))
        return None

    def size(self, dim: Dim, near: ir.Value) -> Size:
        """A size that `near`, or something that it is made from, has."""
        size = self.find(dim, near, lambda value: True)
        if size is None and len(parts := [as_poly(atom) for atom in factors(dim)]) == 1 and parts != [dim]:
            slope, rest = linear_in(dim, factors(dim)[0]) or (None, None)
            if isinstance(slope, int) and isinstance(rest, int):
                scaled = self.build("Mul", self.build.vector([self.size(parts[0], near)]), [slope])
                size = self.build("Add", scaled, [rest])
        if size is None:
            raise Refusal("the batch size and the length cannot be told apart", "keep them on axes of their own")
        return size

    def reshape(self, value: ir.Value, have: Sequence[Dim], want: Sequence[Dim], near: ir.Value) -> ir.Value:
        """Reshape with as little shape code as possible: 0 copies a size, and one size can be left to infer."""
        if list(have) == list(want):
            return value
        target: list[Size] = []
        for axis, dim in enumerate(want):
            if (size := static(dim)) is not None:
                target.append(size)
            elif axis < len(have) and have[axis] == dim:
                target.append(0)
            else:
                target.append(self.size(dim, near) if -1 in target else -1)
        return self.build("Reshape", value, self.build.vector(target))

    def declared(self, dim: Dim) -> int | str | None:
        """How value_info names a size. ONNX Runtime's own fusions need to see that two tensors agree."""
        if (size := static(dim)) is not None:
            return size
        value, axis = self._inputs.get(dim, (None, 0))
        if value is None or value.shape is None or any(atom.low == 0 for atom in factors(dim)):  # that of a cache
            return None
        name = value.shape[axis]
        return name.value if isinstance(name, ir.SymbolicDim) else None
