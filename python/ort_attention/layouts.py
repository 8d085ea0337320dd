"""Block layouts for SparseAttention.

A block mask is a boolean array [layouts, blocks, blocks], or [blocks, blocks] for one layout, in which [l, r, c] says
that the queries of block r see the keys of block c. Query head h uses layout h % layouts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Csr", "from_csr", "local_global", "local_strided", "picture", "to_csr"]


class Csr(NamedTuple):
    """The two layout inputs of SparseAttention."""

    block_row_indices: NDArray[np.int32]
    block_col_indices: NDArray[np.int32]


def to_csr(mask: ArrayLike) -> Csr:
    """Converts a block mask. Blocks above the diagonal are dropped, since the operator is causal."""
    masks = np.tril(_as_masks(mask))
    rows = np.pad(masks.sum(axis=2).cumsum(axis=1), [(0, 0), (1, 0)]).astype(np.int32)
    cols = np.full((len(masks), max(rows.max(), 1)), -1, np.int32)
    for layout, blocks in enumerate(masks):
        cols[layout, : rows[layout, -1]] = np.nonzero(blocks)[1]
    return Csr(rows, cols)


def from_csr(block_row_indices: ArrayLike, block_col_indices: ArrayLike) -> NDArray[np.bool_]:
    """The block mask that a node's layout inputs stand for."""
    rows, cols = np.asarray(block_row_indices), np.asarray(block_col_indices)
    if rows.ndim != 2 or cols.ndim != 2 or len(rows) != len(cols) or rows.shape[1] < 2:
        raise ValueError(
            "block_row_indices must be [layouts, blocks + 1] and block_col_indices [layouts, entries]; "
            f"got {list(rows.shape)} and {list(cols.shape)}"
        )
    blocks = rows.shape[1] - 1
    masks = np.zeros((len(rows), blocks, blocks), bool)
    for layout, offsets in enumerate(rows):
        counts = np.diff(offsets)
        if offsets[0] != 0 or (counts < 0).any() or offsets[-1] > cols.shape[1]:
            raise ValueError(f"block_row_indices[{layout}] must rise from 0 to at most {cols.shape[1]}; got {offsets}")
        used = cols[layout, : offsets[-1]]
        if (outside := used[(used < 0) | (used >= blocks)]).size:
            raise ValueError(f"block_col_indices[{layout}] must lie in [0, {blocks}); got {outside[0]}")
        masks[layout, np.repeat(np.arange(blocks), counts), used] = True
    return np.tril(masks)


def local_strided(blocks: int, local_blocks: int, stride: int, layouts: int = 1) -> NDArray[np.bool_]:
    """Phi-3-small's pattern: the last `local_blocks` blocks, and every `stride`-th block before them.

    Each layout starts its stride at another offset, so that the heads cover the earlier blocks between them.
    """
    _require_at_least(1, blocks=blocks, local_blocks=local_blocks, stride=stride, layouts=layouts)
    layout, row, col = np.ogrid[:layouts, :blocks, :blocks]
    on_stride = (col + layout * max(stride // layouts, 1) + 1) % stride == 0
    return (col <= row) & ((row - col < local_blocks) | on_stride)


def local_global(blocks: int, local_blocks: int, global_blocks: int) -> NDArray[np.bool_]:
    """One layout: the last `local_blocks` blocks, and the first `global_blocks` of the sequence."""
    _require_at_least(1, blocks=blocks, local_blocks=local_blocks)
    _require_at_least(0, global_blocks=global_blocks)
    _, row, col = np.ogrid[:1, :blocks, :blocks]
    return ((col <= row) & ((row - col < local_blocks) | (col < global_blocks))).reshape(1, blocks, blocks)


def picture(mask: ArrayLike) -> str:
    """Draws a block mask as text: queries run down, keys run right, `#` is visible and `.` is skipped."""
    drawings = []
    for layout, blocks in enumerate(np.tril(_as_masks(mask))):
        title = f"layout {layout}: {blocks.sum()} of {len(blocks) * (len(blocks) + 1) // 2} causal blocks"
        lines = [" ".join("#" if seen else "." for seen in row[: index + 1]) for index, row in enumerate(blocks)]
        drawings.append("\n".join([title, *lines]))
    return "\n\n".join(drawings)


def _as_masks(mask: ArrayLike) -> NDArray[np.bool_]:
    array = np.asarray(mask)
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or array.size == 0:
        raise ValueError(f"a block mask must be [blocks, blocks] or [layouts, blocks, blocks]; got {list(array.shape)}")
    # An additive mask, where 0 means visible, would silently turn into its opposite.
    if array.dtype != bool and (other := array[(array != 0) & (array != 1)]).size:
        raise ValueError(f"a block mask must hold booleans, or only 0 and 1; got {other[0]}")
    return array.astype(bool).reshape(-1, *array.shape[-2:])


def _require_at_least(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int | np.integer) or value < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")
