"""The float64 reference for AddNorm and BiasActivation. Each returns (value, magnitude) by output."""

import math

import numpy as np


def _read(call, name, absent):
    return call.inputs[name].astype(np.float64) if name in call.inputs else absent


def add_norm(call):
    terms = [_read(call, name, 0.0) for name in ("input", "bias", "residual")]
    total, size = sum(terms), sum(map(np.abs, terms))
    centred = total if call.attributes.get("rms") else total - total.mean(axis=-1, keepdims=True)
    deviation = np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + call.attributes.get("epsilon", 1e-5))
    weight = _read(call, "weight", 1.0) + call.attributes.get("weight_offset", 0.0) * ("weight" in call.inputs)
    scaled, shift = centred / deviation * weight, _read(call, "shift", 0.0)
    # Rounding the sum moves an element itself, the mean and the deviation.
    moved = (size + size.mean(axis=-1, keepdims=True)) / deviation * np.abs(weight)
    return {"output": (scaled + shift, moved + np.abs(scaled) + np.abs(shift)), "sum": (total, size)}


def bias_activation(call):
    x, up = _read(call, "input", None) + _read(call, "bias", 0.0), _read(call, "up", 1.0)
    if gated := call.attributes.get("gated"):
        x, up = np.split(x, 2, axis=-1)[:: 1 if gated == 1 else -1]
    share = {
        "identity": lambda: 1.0,
        "relu": lambda: x > 0,
        "gelu": lambda: np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
        "gelu_tanh": lambda: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        "silu": lambda: (1 + np.tanh(call.attributes.get("alpha", 1.0) * x / 2)) / 2,
    }[call.attributes["activation"]]()
    # The standard forms hold 1 + erf in float32, which leaves a tiny share with an error of that type's last place.
    return {"output": (x * share * up, np.abs(x * up) * np.maximum(share, 2**-4))}
