"""How a mixture of experts sends tokens' rows to an expert and back: by a list that a NonZero makes."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.token_rows.grid import Axes, Grid
from ort_attention.graph.reading import attribute, op, operands


def _names_owner(grid: Grid, indices: ir.Value, listed: Axes, copies: int, *last: int) -> bool:
    """Whether each index on the list points into the row of the token that it was listed for.

    That row takes `copies` places of its axis. `last` chooses one column of the indices.
    """
    shapes, dims = grid.shapes, grid.shapes.dims(indices)
    assert listed.listing is not None
    mask = operands(listed.listing)[0]
    index = tuple(shapes.algebra.index(f"axis {axis}", dim) for axis, dim in enumerate(dims[: len(dims) - len(last)]))
    if (source := grid.axes(mask)) is None or not index:
        return False
    sizes, found = shapes.dims(mask), shapes.algebra.integer(shapes.element(indices, (*index, *last)))
    places = [
        shapes.algebra.integer(shapes.element(listed.listing.outputs[0], (at, index[0]))) for at in range(len(sizes))
    ]
    within = [
        0,
        *(place for place, size in zip(places, sizes, strict=True) if isinstance(size, int) and size <= copies),
    ]
    return found - copies * places[source.token] in within


def routed_sources(grid: Grid, node: ir.Node, axes: Axes) -> dict[int, Axes] | None:
    """As `row_sources`, for the nodes that make a list, gather by it or scatter by it."""
    if op(node) not in ("NonZero", "Gather", "GatherND", "ScatterElements", "ScatterND") or not axes.is_flat:
        return None
    data = grid.axes(operands(node)[0])
    if data is None or not data.is_flat or data.listing is not None:
        return None
    if op(node) == "NonZero":
        return {0: data} if axes.listing is node else None
    indices, rank = operands(node)[1], len(grid.shapes.dims(operands(node)[0]))
    listed, depth = grid.axes(indices), len(grid.shapes.dims(indices))
    if listed is None or listed.listing is None or listed.token != -depth or attribute(node, "batch_dims"):
        return None
    if (
        attribute(node, "axis", 0) % rank - rank != data.token
        or grid.size(operands(node)[0], data.token) != data.copies * grid.count
    ):
        return None
    if not _names_owner(grid, indices, listed, data.copies, *[0] * op(node).endswith("ND")):
        return None
    if op(node).startswith("Gather"):
        return {0: data, 1: listed} if axes.listing is listed.listing else None
    updates = grid.axes(operands(node)[2])
    is_aligned = updates is not None and updates.token == -len(grid.shapes.dims(operands(node)[2]))
    return (
        {0: data, 1: listed, 2: updates}
        if updates and is_aligned and updates.listing is listed.listing and axes == data
        else None
    )
