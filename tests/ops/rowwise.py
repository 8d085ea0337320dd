"""Calls of AddNorm and BiasActivation with seeded data."""

from dataclasses import dataclass

import numpy as np

from tests.ops.call import ACTIVATION, NORM, OUTPUTS, Call
from tests.ops.inputs import Case, Draw


@dataclass(frozen=True)
class Norm(Case):
    shape: tuple = (2, 5, 384)
    residual: tuple | None = ()  # its shape; (): the input's
    per_channel: str = "bias weight shift"
    mean: float = 0.0
    rms: bool = False
    weight_offset: float | None = None
    returns_sum: bool = False
    narrow: str | None = None  # which of "input output" have the tested type; everything else is then float32
    residual_deviation: float = 1.0

    def call(self, dtype):
        draw = Draw(self.name, np.dtype(np.float32) if self.narrow else dtype)
        inputs = {"input": draw.normal(*self.shape, mean=self.mean)}
        if self.narrow:
            first, result = (dtype if name in self.narrow else np.float32 for name in ("input", "output"))
            inputs["input"] = inputs["input"].astype(first)
            inputs |= {"output_like": np.zeros((), result)} if first != result or dtype == np.float32 else {}
        if self.residual is not None:
            inputs["residual"] = draw.normal(*(self.residual or self.shape), deviation=self.residual_deviation)
        inputs |= {name: draw.normal(self.shape[-1]) for name in self.per_channel.split()}
        call = Call(NORM, inputs, {}, OUTPUTS[NORM][: 1 + self.returns_sum], False, self.misaligned)
        return call.with_attributes(epsilon=0.125, rms=int(self.rms), weight_offset=self.weight_offset)


@dataclass(frozen=True)
class Activation(Case):
    activation: str = "gelu"
    shape: tuple = (2, 7, 256)
    deviation: float = 3.0
    bias: bool = True
    up: bool = False
    gated: int | None = None
    alpha: float | None = None

    def call(self, dtype):
        draw = Draw(self.name, dtype)
        inputs = {"input": draw.normal(*self.shape, deviation=self.deviation)}
        call = Call(ACTIVATION, inputs, misaligned=self.misaligned).with_inputs(
            bias=draw.normal(self.shape[-1]) if self.bias else None, up=draw.normal(*self.shape) if self.up else None
        )
        return call.with_attributes(activation=self.activation, gated=self.gated, alpha=self.alpha)
