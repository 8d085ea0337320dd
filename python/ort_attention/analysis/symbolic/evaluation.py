"""Computes an expression with numbers or arrays for its sizes and indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import Unknown, apply
from ort_attention.analysis.symbolic.expressions import Atom, Choice, Expr, Poly

Tables = Callable[[ir.Value], np.ndarray | None]


def evaluate(expr: Expr, given: Mapping[Atom, Any], tables: Tables = lambda value: None) -> Any:
    done: dict[Expr, Any] = dict(given.items())

    def compute(expr: Expr) -> Any:
        if isinstance(expr, int):
            return expr
        if expr not in done:
            if isinstance(expr, Poly):
                done[expr] = sum(math.prod(map(compute, atoms), start=factor) for atoms, factor in expr.terms.items())
            elif not isinstance(expr, Choice):
                done[expr] = of_atom(expr)
            elif (expr.then, expr.otherwise) in ((1, 0), (0, 1)):
                done[expr] = (compute(expr.test.poly) >= 0) == bool(expr.then)
            else:
                done[expr] = np.where(compute(expr.test.poly) >= 0, compute(expr.then), compute(expr.otherwise))
        return done[expr]

    def of_atom(atom: Atom) -> Any:
        if atom.kind == "real":
            return np.array(float(atom.args[0])).astype(atom.dtype.numpy())
        if atom.kind == "choice":
            return compute(atom.args[0])
        if atom.kind in ("floor", "least"):
            a, b = map(compute, atom.args)
            return a // np.maximum(b, 1) if atom.kind == "floor" else np.minimum(a, b)
        if atom.kind == "call":
            call, *operands = atom.args
            arrays = [np.asarray(compute(each)).astype(t.numpy()) for each, t in zip(operands, call.types, strict=True)]
            result = np.asarray(apply(call.node, [*arrays])).astype(atom.dtype.numpy())
        elif atom.kind == "element" and (table := tables(atom.args[0])) is not None and table.size:
            # An index is out of range only in a case that is not chosen.
            result = table[tuple(compute(at) % size for at, size in zip(atom.args[1:], table.shape, strict=True))]
        else:
            raise Unknown(f"{atom!r} has no value")
        return result.astype(np.int64) if atom.dtype.is_integer() else result

    return compute(expr)
