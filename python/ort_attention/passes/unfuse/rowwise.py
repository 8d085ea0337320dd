"""AddNorm and BiasActivation in standard operators."""

from __future__ import annotations

import math

from ort_attention.errors import InputError
from ort_attention.passes.unfuse.terms import Expansion, Term


def _mean(x: Term) -> Term:
    return x.op("ReduceSum", [-1]) / x.dim(-1).floats()


def _total(e: Expansion, *names: str) -> Term:
    x = e["input"].floats()
    for name in names:
        if name in e:
            x += e[name].floats()
    return x


def expand_norm(e: Expansion) -> list[Term]:
    total = e.restore_type(_total(e, "bias", "residual"), "residual")
    x = total.floats()
    if not e.attribute("rms", 0):
        x -= _mean(x)
    x /= (_mean(x * x) + float(e.attribute("epsilon", 1e-5))).op("Sqrt")
    if "weight" in e:
        offset = float(e.attribute("weight_offset", 0.0))
        x *= e["weight"].floats() + offset if offset else e["weight"].floats()
    if "shift" in e:
        x += e["shift"].floats()
    return [e.restore_type(x, "output_like"), total]


def _activate(e: Expansion, x: Term) -> Term:
    match e.attribute("activation"):
        case "identity":
            return x
        case "relu":
            return x.op("Relu")
        case "gelu":
            return x * ((x / math.sqrt(2)).op("Erf") + 1.0) * 0.5
        case "gelu_tanh":
            # This is (1 + tanh u) / 2, which would cancel: ONNX Runtime's Tanh can even fall below -1.
            return x / (((x + x * x * x * 0.044715) * -math.sqrt(8 / math.pi)).op("Exp") + 1.0)
        case "silu":
            return x * (x * float(e.attribute("alpha", 1.0))).op("Sigmoid")
        case other:
            raise InputError(f"node {e.node.name!r} has the unknown activation {other!r}")


def expand_activation(e: Expansion) -> list[Term]:
    x = _total(e, "bias")
    if gated := e.attribute("gated", 0):
        half = x.dim(-1) // 2
        gate, up = (x.part(-1, 0, half), x.part(-1, half))[:: 1 if gated == 1 else -1]
        return [e.restore_type(_activate(e, gate) * up)]
    return [e.restore_type(_activate(e, x) * e["up"].floats() if "up" in e else _activate(e, x))]
