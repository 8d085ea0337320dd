"""Calls of AddNorm and BiasActivation with seeded data."""

from dataclasses import dataclass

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

    def call(self, dtype):
        draw = Draw(self.name, dtype)
        inputs = {"input": draw.normal(*self.shape, mean=self.mean)}
        if self.residual is not None:
            inputs["residual"] = draw.normal(*(self.residual or self.shape))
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
