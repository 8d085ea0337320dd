"""Computes sizes in the rewritten graph, each from one place.

Once a cache is updated in place, its shape is its capacity and no longer says how many tokens it holds. So if the model
has an attention mask, the mask's width is the total length, and the past's length follows from that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ort_attention.analysis.plan import PAST, is_mask
from ort_attention.analysis.survey import Dim, Survey, plus, product, quotient, static
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import ancestry, attribute, made_by, operands
from ort_attention.passes.report import Refusal

Size = ir.Value | int  # a value is int64 [1]
_SEARCH = 200  # ancestors among which to look for a size that no input has


class Lengths:
    def __init__(self, survey: Survey, build: Builder, mask: ir.Value | None) -> None:
        self.survey, self.build, self.mask = survey, build, mask
        # Masks and positions are often broadcast over the batch, so other inputs are better witnesses.
        inputs = [value for value in survey.plan.dims if not is_mask(value)]
        inputs.sort(key=lambda v: (any(PAST in dim for dim in survey.plan.dims[v]), "position" in str(v.name)))
        self._inputs: dict[Dim, tuple[ir.Value, int]] = {}
        for value in inputs:
            for axis, dim in enumerate(survey.dims(value)):
                if static(dim) is None:
                    self._inputs.setdefault(dim, (value, axis))
        self._witnesses: dict[Dim, tuple[ir.Value, int]] = {}

    def _from_inputs(self, dim: Dim) -> Size | None:
        build = self.build
        if (size := static(dim)) is not None:
            return size
        if self.mask is not None:
            total, width = self.survey.dims(self.mask)[-1], build.dimension(self.mask, -1)
            if dim == total:
                return width
            if dim == self.survey.plan.sizes.get(PAST):
                new = self._from_inputs(tuple(a - b for a, b in zip(total, dim, strict=True)))
                return None if new is None else build("Sub", width, build.vector([new]))
        if dim in self._inputs:
            return build.dimension(*self._inputs[dim])
        for known in self._inputs:
            if factor := static(quotient(dim, known) or (0,)):
                return self._combine("Mul", known, (factor,) * len(dim))
            if extra := static(tuple(a - b for a, b in zip(dim, known, strict=True))):
                return self._combine("Add", known, (extra,) * len(dim))
        for pair in itertools.combinations(self._inputs, 2):
            if dim in (plus(*pair), product(*pair)):
                return self._combine("Add" if dim == plus(*pair) else "Mul", *pair)
        return None

    def _combine(self, operator: str, *dims: Dim) -> Size | None:
        sizes = [size for dim in dims if (size := self._from_inputs(dim)) is not None]
        return self.build(operator, *(self.build.vector([size]) for size in sizes)) if len(sizes) == len(dims) else None

    def find(self, dim: Dim, near: ir.Value, usable: Callable[[ir.Value], bool]) -> Size | None:
        """A size, from the model's inputs if possible, or else from a `usable` tensor no deeper than `near`."""
        if (size := self._from_inputs(dim)) is not None:
            return size
        known = self._witnesses.get(dim)
        if known and usable(known[0]) and self.survey.depth(known[0]) <= self.survey.depth(near):
            return self.build.dimension(*known)
        for value in itertools.islice(ancestry([near]), _SEARCH):
            if not all(probe.has_shape(value) for probe in self.survey.probes) or dim not in self.survey.dims(value):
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
        if (size := self.find(dim, near, lambda value: True)) is None:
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
        if value is None or value.shape is None or dim == self.survey.plan.sizes.get(PAST):
            return None
        name = value.shape[axis]
        return name.value if isinstance(name, ir.SymbolicDim) else None
