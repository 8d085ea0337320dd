"""The elementwise operators on expressions. Constants go through the NumPy kernels, so rounding is as in a run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.kernels import apply
from ort_attention.analysis.symbolic.algebra import Algebra
from ort_attention.analysis.symbolic.expressions import (
    Atom,
    Call,
    Choice,
    Expr,
    Integer,
    Leaf,
    as_atom,
    divide,
    has_kind,
    leaves,
    number_of,
    terms_of,
    variables,
)

Type = ir.DataType
_WIDE = (Type.INT64, Type.INT32)
_EXACT_BELOW = {Type.BFLOAT16: 2**8, Type.FLOAT16: 2**11, Type.FLOAT: 2**24, Type.DOUBLE: 2**53}
_MAX_LEAVES = 32
_RING: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_COMPARISONS: dict[str, Callable[[Algebra, Any, Any], Expr]] = {
    "Equal": Algebra.equal,
    "Greater": lambda algebra, a, b: algebra.at_least(a, b + 1),
    "GreaterOrEqual": Algebra.at_least,
    "Less": lambda algebra, a, b: algebra.at_least(b, a + 1),
    "LessOrEqual": lambda algebra, a, b: algebra.at_least(b, a),
}


def from_number(algebra: Algebra, number: Any, dtype: ir.DataType) -> Leaf:
    return int(number) if dtype.is_integer() or dtype == Type.BOOL else algebra.real(float(number), dtype)


def whole_number(expr: Expr) -> Integer | None:
    """The integer that a floating-point size or position stands for."""
    if not isinstance(expr, Atom):
        return None if isinstance(expr, Choice) else expr
    if isinstance(number := number_of(expr), float):
        return int(number) if number.is_integer() else None
    if expr.kind != "call" or expr.dtype not in (Type.FLOAT, Type.DOUBLE):
        return None
    call, *operands = expr.args
    numbers = [whole_number(each) for each in operands]
    if None in numbers or call.op_type not in ("Cast", *_RING):
        return None
    return numbers[0] if call.op_type == "Cast" else _RING[call.op_type](*numbers)


def _fits_int64(number: Integer) -> bool:
    return all(abs(factor) < (2**32 if monomial else 2**62) for monomial, factor in terms_of(number).items())


def _fits_int32(number: Integer) -> bool:
    """Lengths are below 2^29, and so a short sum of them is in range. Sizes are trusted as their graph trusts them."""
    terms = terms_of(number)
    if not has_kind(number, "index", "element"):
        return True
    is_short = sum(abs(factor) for monomial, factor in terms.items() if monomial) <= 3
    return is_short and max(map(len, terms)) == 1 and abs(terms.get((), 0)) < 2**29 and not has_kind(number, "element")


def _truncated(algebra: Algebra, a: Integer, b: Integer) -> Expr:
    if algebra.proves(a):
        return algebra.floor(a, b)
    return algebra.where(algebra.at_least(a, 0), algebra.floor(a, b), -algebra.floor(-a, b))


def _on_integers(algebra: Algebra, call: Call, dtype: ir.DataType, *numbers: Integer) -> Expr | None:
    kind, first = call.op_type, numbers[0]
    if kind in _COMPARISONS:
        return _COMPARISONS[kind](algebra, *numbers)
    if kind == "Cast" and dtype == Type.BOOL:
        return algebra.negation(algebra.equal(first, 0))
    if dtype not in _WIDE:
        return None
    if kind == "Cast" or kind in _RING:
        result = first if kind == "Cast" else _RING[kind](*numbers)
        narrow = (atom := as_atom(result)) is not None and atom.dtype == Type.INT32
        fits = _fits_int64(result) if dtype == Type.INT64 else narrow or _fits_int32(result)
        return result if fits and call.types[0] != Type.UINT64 else None
    if kind in ("Min", "Max"):
        return functools.reduce(algebra.smaller if kind == "Min" else algebra.larger, numbers[1:], first)  # type: ignore[arg-type]
    if kind in ("Abs", "Relu"):
        return algebra.larger(first, -first if kind == "Abs" else 0)
    if kind == "Div" and numbers[1] != 0 and (exact := divide(first, numbers[1]))[1] == 0:
        return exact[0]
    if kind in ("Div", "Mod") and numbers[1] != 0 and algebra.proves(numbers[1]):
        divisor = numbers[1]
        if kind == "Mod" and not dict(call.attributes).get("fmod"):
            return first - divisor * algebra.floor(first, divisor)
        quotient = _truncated(algebra, first, divisor)
        return quotient if kind == "Div" else algebra.lift(lambda each: first - divisor * each, quotient)
    return None


def _on_reals(algebra: Algebra, call: Call, dtype: ir.DataType, *operands: Leaf) -> Expr | None:
    kind, numbers = call.op_type, [number_of(each) for each in operands]
    if kind in ("Add", "Sub", "Mul", "Div") and numbers[1] == int(kind in ("Mul", "Div")):
        return operands[0]
    if kind in ("Add", "Mul") and numbers[0] == int(kind == "Mul"):
        return operands[1]
    if kind == "Cast" and dtype in _WIDE and not has_kind(operands[0], "index", "element"):
        return whole_number(operands[0])
    wholes = [whole for each in operands if (whole := _converted(each)) is not None]
    if kind == "Cast" and dtype == Type.BOOL and wholes:
        return algebra.negation(algebra.equal(wholes[0], 0))
    if kind not in _COMPARISONS or len(wholes) < len(operands):
        return None
    # Rounding keeps the order, so it is enough that one side lies where all integers are exact.
    exact = _EXACT_BELOW.get(call.types[0], 0)
    is_exact = any(algebra.proves(exact - 1 - whole) and algebra.proves(exact - 1 + whole) for whole in wholes)
    return _COMPARISONS[kind](algebra, *wholes) if is_exact else None


def _converted(leaf: Leaf) -> Integer | None:
    """The integer that a floating-point value was cast from, or that a constant is."""
    if isinstance(leaf, Atom) and leaf.kind == "call":
        return leaf.args[1] if leaf.args[0].op_type == "Cast" and not isinstance(leaf.args[1], Atom) else None
    return whole_number(leaf)


def _on_leaves(algebra: Algebra, call: Call, dtype: ir.DataType, *operands: Leaf) -> Expr:
    numbers = [number_of(each) for each in operands]
    if None not in numbers:
        with np.errstate(over="ignore"):
            arrays = [np.array(n).astype(each.numpy()) for n, each in zip(numbers, call.types, strict=True)]
            return from_number(algebra, np.asarray(apply(call.node, [*arrays])).astype(dtype.numpy()), dtype)
    integers = [each for each in operands if not isinstance(each, Atom)]
    if len(integers) == len(operands):
        result = _on_integers(algebra, call, dtype, *integers)
    else:
        result = _on_reals(algebra, call, dtype, *operands)
    return algebra.opaque("call", call, *operands, dtype=dtype) if result is None else result


def _indices(expr: Expr) -> frozenset[Atom]:
    return frozenset(atom for atom in variables(expr) if atom.kind == "index")


def elementwise(algebra: Algebra, call: Call, dtype: ir.DataType, operands: Sequence[Expr]) -> Expr:
    if call.op_type == "Where":
        return algebra.where(*operands)
    if call.op_type == "Cast" and call.types[0] == dtype:
        return operands[0]
    if call.op_type == "Equal" and not any(isinstance(leaf, Atom) for each in operands for leaf in leaves(each)):
        a, b = map(_indices, operands)
        if a - b and b - a:  # f(query) == g(key) keeps its two sides, however many cases each has
            return algebra.equal(*map(algebra.integer, operands))
    if dtype in _WIDE and call.types[0] in _WIDE:
        operands = [algebra.integer(each) if len(leaves(each)) > _MAX_LEAVES else each for each in operands]
    return algebra.lift(functools.partial(_on_leaves, algebra, call, dtype), *operands)
