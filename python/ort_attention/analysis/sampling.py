"""Evaluates chosen elements of a tensor that is too large to compute whole, such as rows of a long mask."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from ort_attention.analysis.kernels import ELEMENTWISE, REDUCTIONS, axes_of, triangle
from ort_attention.analysis.probe import MAX_COMPUTED, apply
from ort_attention.analysis.shapes import Invalid, TooLarge
from ort_attention.analysis.views import View, pull
from ort_attention.graph.reading import op, operands, optional_input

_DENSE = 2**19  # elements up to which computing all of them is quicker


def sample(view: View) -> np.ndarray:
    """The data at a view's coordinates. Its frame has one probe."""
    (probe,) = view.frame.probes
    value, node = view.value, view.value.producer()
    if node is None or probe.is_given(value) or probe.facts[value].constant is not None:
        return probe.data(value)[view.at]
    if math.prod(probe.shape(value)) <= _DENSE:
        with contextlib.suppress(TooLarge):  # it may be a small part of something large
            return probe.data(value)[view.at]
    if op(node) in ELEMENTWISE:
        return apply(node, [each if each is None else sample(view.operand(each)) for each in node.inputs])
    if op(node) == "CastLike":
        return sample(view.operand(operands(node)[0])).astype(probe.facts[value].dtype.numpy())
    if op(node) == "ConstantOfShape":
        return apply(node, [np.zeros(0, np.int64)])
    if op(node) == "Trilu":
        diagonal = optional_input(node, 1)
        kept = triangle(node, view.at[-2], view.at[-1], None if diagonal is None else probe.data(diagonal))
        inside = sample(view.operand(operands(node)[0]))
        return np.where(kept, inside, np.zeros((), inside.dtype))
    if op(node) == "Gather":
        return _sample_gather(view)
    if op(node) in REDUCTIONS and (reduced := _sample_reduction(view)) is not None:
        return reduced
    if parts := pull(view, cut_tokens=True):
        result = sample(parts[0][0])
        for part, where in parts[1:]:
            result = np.where(where, sample(part), result)
        return result
    return probe.data(value)[view.at]


def _sample_gather(view: View) -> np.ndarray:
    node, frame = view.value.producer(), view.frame
    assert node is not None
    source, indices = operands(node)
    axis = node.attributes.get_int("axis", 0) % len(frame.dims(source))
    end = axis + len(frame.dims(indices))
    index, (size,) = sample(View(frame, indices, view.at[axis:end])) + frame.zero, frame.dims(source)[axis]
    if index.max() >= size or index.min() < -size:
        raise Invalid(node)
    return sample(View(frame, source, (*view.at[:axis], index % size, *view.at[end:])))


def _sample_reduction(view: View) -> np.ndarray | None:
    """A reduction over the last axis that keeps it: the coordinates get one more axis to run along."""
    node, (probe,) = view.value.producer(), view.frame.probes
    assert node is not None
    source, given = operands(node)[0], optional_input(node, 1)
    shape = probe.shape(source)
    axes = axes_of(node, None if given is None else probe.data(given))
    if axes not in ((-1,), (len(shape) - 1,)) or len(view.at) != len(shape):
        return None
    at = (*(each[..., None] for each in view.at[:-1]), np.arange(shape[-1]) + view.frame.zero[..., None])
    extent = np.broadcast_shapes(*(each.shape for each in at))
    if math.prod(extent) > MAX_COMPUTED:
        raise TooLarge(f"'{view.value.name}' is too large to evaluate")
    rows = np.broadcast_to(sample(View(view.frame, source, at)), extent)
    flat = rows.reshape((1,) * (len(shape) - 2) + (-1, shape[-1]))
    return apply(node, [flat, None if given is None else probe.data(given)]).reshape(extent[:-1])
