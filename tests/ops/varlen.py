"""Calls of VarlenAttention, made by packing the real tokens of a padded GroupQueryAttention call."""

from dataclasses import dataclass, replace

import numpy as np

from tests.ops.call import PER_TOKEN, VARLEN
from tests.ops.inputs import Attention, Draw


@dataclass(frozen=True)
class Varlen(Attention):
    """`new` is the padded length, and `real` each entry's tokens."""

    causal: bool = False
    padding: str = "right"  # right, left, holes
    columns: bool = False  # token_positions even where the padding is on the right
    batch_axis: bool = True

    def call(self, dtype):
        whole = {"past": (0,) * len(self.real), "real": None, "cache": "none", "poison": False}
        padded = Attention.call(replace(self, **whole), dtype)
        rng, kept = Draw(self.name, dtype).rng, np.zeros((len(self.real), self.new), bool)
        for row, count in zip(kept, self.real, strict=True):
            places = {"right": np.arange(count), "left": np.arange(self.new - count, self.new)}
            row[places.get(self.padding, rng.permutation(self.new)[:count])] = True

        def pack(x):
            return np.broadcast_to(x[:, : self.new], (*kept.shape, *x.shape[2:]))[kept]

        inputs = {name: x for name, x in padded.inputs.items() if name != "seqlens_k"}
        inputs |= {name: pack(x) for name, x in inputs.items() if name in PER_TOKEN}
        if self.padding != "right" or self.columns:
            inputs["token_positions"] = kept.nonzero()[1].astype(np.int32)
        if self.batch_axis:
            inputs |= {name: x[None] for name, x in inputs.items() if name in (*PER_TOKEN, "token_positions")}
        inputs |= {name: pack(x)[None] for name, x in inputs.items() if name.endswith("_cache") and x.ndim == 3}
        inputs["cumulative_sequence_length"] = np.cumsum([0, *self.real]).astype(np.int32)
        return replace(padded, op=VARLEN, inputs=inputs)
