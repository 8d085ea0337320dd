"""Follows elements through a matrix product, be it a MatMul or an Einsum."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.analysis.survey import Dim
from ort_attention.analysis.views import Array, Frame, View
from ort_attention.graph.reading import MICROSOFT, attribute, op, operands

PRODUCTS = ("MatMul", "Einsum", f"{MICROSOFT}.FusedMatMul")


@dataclass(frozen=True)
class Product:
    """Two operands and a result, with a label on every axis. One label is summed over."""

    frame: Frame
    values: tuple[ir.Value, ...]
    labels: tuple[tuple[Hashable, ...], ...]
    summed: Hashable
    factor: float

    def size(self, label: Hashable) -> Dim:
        pairs = zip(self.values, self.labels, strict=True)
        sizes = (self.frame.dims(value)[labels.index(label)] for value, labels in pairs if label in labels)
        return next((size for size in sizes if size != 1), 1)

    def coordinates(self, index: int, view: View) -> dict[Hashable, Array]:
        return dict(zip(self.labels[index], view.at, strict=True))

    def view(self, index: int, at: Mapping[Hashable, Array]) -> View:
        value = self.values[index]
        pairs = zip(self.labels[index], self.frame.dims(value), strict=True)
        return View(self.frame, value, tuple(self.frame.zero if dim == 1 else at[label] for label, dim in pairs))


def _spelled_out(letters: str, rank: int) -> tuple[Hashable, ...]:
    """An ellipsis becomes numbers that count down to its end, so that operands line up as they broadcast."""
    before, dots, after = letters.partition("...")
    return (*before, *range(rank - len(before) - len(after) if dots else 0, 0, -1), *after)


def read_product(frame: Frame, node: ir.Node) -> Product | None:
    values = (*operands(node), node.outputs[0])
    first, second = ("ki" if attribute(node, "transA") else "ik"), ("jk" if attribute(node, "transB") else "kj")
    # With FusedMatMul's transBatch, the batch axes lie between the other two.
    first, second = (
        "...".join(pair) if attribute(node, f"transBatch{name}") else f"...{pair}"
        for name, pair in zip("AB", (first, second), strict=True)
    )
    equation = attribute(node, "equation", f"{first},{second}->...ij")
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    if op(node) not in PRODUCTS or len(values) != 3 or len(parts) != 3:
        return None
    ranks = [len(frame.dims(value)) for value in values]
    labels = tuple(map(_spelled_out, parts, ranks))
    summed = set(labels[0] + labels[1]) - set(labels[2])
    if (
        len(summed) != 1
        or not summed <= set(labels[0]) & set(labels[1])
        or [len(set(each)) for each in labels] != ranks
    ):
        return None
    return Product(frame, values, labels, summed.pop(), attribute(node, "alpha", 1.0))
