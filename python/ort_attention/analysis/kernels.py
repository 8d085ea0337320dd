"""NumPy versions of the operators that shape code and masks are made of.

`onnx.reference` has them too, but costs ten times as much a node, and copies where these return views.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.graph.reading import attribute

Array = np.ndarray
Kernel = Callable[..., Any]  # (node, *inputs) -> an array, or a list of them


class Unknown(Exception):
    """A shape or a value that the analysis cannot give."""


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return a / b
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _clip(node: ir.Node, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _is_inf(node: ir.Node, x: Array) -> Array:
    positive, negative = (bool(attribute(node, f"detect_{side}", 1)) for side in ("positive", "negative"))
    return ((x == np.inf) & positive) | ((x == -np.inf) & negative)


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda node, *inputs: function(*inputs)


def _variadic(function: Callable[..., Any]) -> Kernel:
    return lambda node, *inputs: functools.reduce(function, inputs)


PREDICATES: dict[str, Kernel] = {
    "And": _plain(np.logical_and),
    "Equal": _plain(np.equal),
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "IsInf": _is_inf,
    "IsNaN": _plain(np.isnan),
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Not": _plain(np.logical_not),
    "Or": _plain(np.logical_or),
    "Xor": _plain(np.logical_xor),
}

ELEMENTWISE: dict[str, Kernel] = PREDICATES | {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "BitwiseAnd": _plain(np.bitwise_and),
    "BitwiseNot": _plain(np.invert),
    "BitwiseOr": _plain(np.bitwise_or),
    "Cast": lambda node, x: x.astype(ir.DataType(attribute(node, "to")).numpy(), copy=False),
    "Ceil": _plain(np.ceil),
    "Clip": _clip,
    "Cos": _plain(np.cos),
    "Div": _plain(_divide),
    "Exp": _plain(np.exp),
    "Floor": _plain(np.floor),
    "Log": _plain(np.log),
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mod": lambda node, a, b: np.fmod(a, b) if attribute(node, "fmod", 0) else np.mod(a, b),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Pow": lambda node, a, b: np.power(a.astype(np.float64), b.astype(np.float64)).astype(a.dtype),
    "Reciprocal": _plain(np.reciprocal),
    "Relu": lambda node, x: np.maximum(x, np.zeros((), x.dtype)),
    "Round": _plain(np.round),
    "Sign": _plain(np.sign),
    "Sin": _plain(np.sin),
    "Sqrt": _plain(np.sqrt),
    "Sub": _plain(np.subtract),
    "Sum": _variadic(np.add),
    "Tanh": _plain(np.tanh),
    "Where": _plain(np.where),
}


def axes_of(node: ir.Node, given: Array | None) -> tuple[int, ...] | None:
    """Axes moved from an attribute to an input, at an opset that differs by operator."""
    axes = attribute(node, "axes") if given is None else given.reshape(-1).tolist()
    return None if axes is None else tuple(axes)


def slices_of(
    rank: int, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> tuple[slice, ...]:
    index = [slice(None)] * rank
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        index[i if axes is None else int(axes[i])] = slice(start, end, 1 if steps is None else int(steps[i]))
    return tuple(index)


def _reshape(node: ir.Node, x: Array, shape: Array) -> Array:
    literal = attribute(node, "allowzero", 0)
    return x.reshape([x.shape[i] if size == 0 and not literal else size for i, size in enumerate(shape.tolist())])


def _flatten(node: ir.Node, x: Array) -> Array:
    axis = attribute(node, "axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _split(node: ir.Node, x: Array, given: Array | None = None) -> list[Array]:
    axis = attribute(node, "axis", 0)
    sizes = attribute(node, "split") if given is None else given.tolist()
    if sizes is None:
        sizes = [-(-x.shape[axis] // len(node.outputs))] * len(node.outputs)
    elif sum(sizes) != x.shape[axis]:
        raise ValueError("the parts of a Split do not add up")
    return np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis)


# These only rearrange input 0, and copy nothing that is broadcast.
VIEWS: dict[str, Kernel] = {
    "Expand": lambda node, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Flatten": _flatten,
    "Identity": lambda node, x: x,
    "Reshape": _reshape,
    "Slice": lambda node, x, *bounds: x[slices_of(x.ndim, *bounds)],
    "Split": _split,
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, axes_of(node, axes)),
    "Transpose": lambda node, x: np.transpose(x, attribute(node, "perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, axes_of(node, axes) or ()),
}


def _reduction(function: Callable[..., Any]) -> Kernel:
    def reduce(node: ir.Node, x: Array, given: Array | None = None) -> Array:
        axes = axes_of(node, given)
        if not axes and attribute(node, "noop_with_empty_axes", 0):
            return x
        return np.asarray(function(x, axis=axes or None, keepdims=bool(attribute(node, "keepdims", 1))), x.dtype)

    return reduce


REDUCTIONS: dict[str, Kernel] = {
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.sum(x * x, **how))),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "ReduceSumSquare": _reduction(lambda x, **how: np.sum(x * x, **how)),
}


def _constant_of_shape(node: ir.Node, shape: Array) -> Array:
    fill = attribute(node, "value")
    return np.broadcast_to(np.float32(0) if fill is None else fill.numpy().reshape(()), shape.tolist())


def _cumulative_sum(node: ir.Node, x: Array, axis: Array) -> Array:
    flip = functools.partial(np.flip, axis=axis.item()) if attribute(node, "reverse", 0) else np.asarray
    total = flip(np.cumsum(flip(x), axis.item(), dtype=x.dtype))
    return total - x if attribute(node, "exclusive", 0) else total


def _gather_nd(node: ir.Node, x: Array, indices: Array) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[: attribute(node, "batch_dims", 0)]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


def _element_index(node: ir.Node, indices: Array) -> tuple[Array, ...]:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[attribute(node, "axis", 0)] = indices
    return tuple(index)


def _scatter(node: ir.Node, x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    if attribute(node, "reduction", "none") != "none":
        raise NotImplementedError
    result = x.copy()
    result[index] = updates
    return result


def _pad(node: ir.Node, x: Array, pads: Array, fill: Array | None = None, axes: Array | None = None) -> Array:
    if attribute(node, "mode", "constant") != "constant" or (pads < 0).any():
        raise NotImplementedError
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    return np.pad(x, widths, constant_values=0 if fill is None else fill.item())


def triangle(node: ir.Node, rows: Array, columns: Array, diagonal: Array | None) -> Array:
    """Which elements a Trilu keeps."""
    edge = rows + (0 if diagonal is None else diagonal.item())
    return columns >= edge if attribute(node, "upper", 1) else columns <= edge


def _trilu(node: ir.Node, x: Array, diagonal: Array | None = None) -> Array:
    rows, columns = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1])
    return np.where(triangle(node, rows, columns, diagonal), x, np.zeros((), x.dtype))


_INDEXING: dict[str, Kernel] = {
    "Gather": lambda node, x, indices: np.take(x, indices, attribute(node, "axis", 0)),
    "GatherElements": lambda node, x, indices: x[_element_index(node, indices)],
    "GatherND": _gather_nd,
    "NonZero": _plain(lambda x: np.array(np.nonzero(x))),
    "ScatterElements": lambda node, x, indices, updates: _scatter(node, x, _element_index(node, indices), updates),
    "ScatterND": lambda node, x, indices, updates: _scatter(node, x, tuple(np.moveaxis(indices, -1, 0)), updates),
}

_BUILDING: dict[str, Kernel] = {
    "CastLike": _plain(lambda x, like: x.astype(like.dtype)),
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "ConstantOfShape": _constant_of_shape,
    "CumSum": _cumulative_sum,
    "EyeLike": lambda node, x: np.eye(x.shape[0], x.shape[1], k=attribute(node, "k", 0)),
    "Pad": _pad,
    "Range": _plain(lambda start, end, step: np.arange(start.item(), end.item(), step.item())),
    "Tile": _plain(np.tile),
    "Trilu": _trilu,
}

KERNELS = ELEMENTWISE | VIEWS | REDUCTIONS | _INDEXING | _BUILDING


def apply(node: ir.Node, inputs: list[Array | None]) -> Any:
    """Run one node. Masks overflow and divide by zero on purpose, so NumPy is told not to warn."""
    try:
        with np.errstate(all="ignore"):
            return KERNELS[node.op_type](node, *inputs)
    except (IndexError, NotImplementedError, TypeError, ValueError) as error:
        raise Unknown(f"{node.op_type} node '{node.name}' cannot be evaluated") from error
