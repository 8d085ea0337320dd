"""Writes an unfused BERT-style sentence encoder with random weights. Needs no torch and no network.

python -m models.encoder encoder.onnx --preset minilm
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from models.parts import add_output, finish, new_graph
from models.weights import RandomWeights
from ort_attention.files import save_model

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


@dataclass(frozen=True)
class EncoderConfig:
    layers: int = 2
    hidden: int = 64
    heads: int = 4
    intermediate: int = 128
    vocabulary: int = 96
    max_length: int = 512
    seed: int = 0


PRESETS = {
    "tiny": EncoderConfig(),
    "minilm": EncoderConfig(layers=6, hidden=384, heads=12, intermediate=1536, vocabulary=4096),
}


class _Encoder:
    def __init__(self, config: EncoderConfig) -> None:
        self.config = config
        self.builder = new_graph("encoder")
        self.op = self.builder.op
        self.weights = RandomWeights(_FLOAT, config.seed)

    def build(self) -> ir.Model:
        c, op = self.config, self.op
        shape = ["batch_size", "sequence_length"]
        ids, mask = (self.builder.input(name, _INT64, shape) for name in ("input_ids", "attention_mask"))
        positions = op.Range(0, op.Squeeze(op.Shape(ids, start=1, end=2)), 1)
        x = op.Gather(self.weight("embedding", (c.vocabulary, c.hidden), 1.0), ids)
        x = self.normalize(op.Add(x, op.Gather(self.weight("places", (c.max_length, c.hidden), 1.0), positions)), "in")
        real = op.Cast(mask, to=_FLOAT)
        bias = op.Mul(op.Sub(1.0, op.Unsqueeze(real, [1, 2])), -10_000.0)
        for index in range(c.layers):
            x = self.layer(x, bias, f"layers.{index}")
        total = op.ReduceSum(op.Mul(x, op.Unsqueeze(real, [2])), [1], keepdims=0)
        mean = op.Div(total, op.Max(op.ReduceSum(real, [1]), 1e-9))
        add_output(self.builder, mean, "sentence_embedding", _FLOAT, ["batch_size", c.hidden])
        return finish(self.builder)

    def layer(self, x: ir.Value, bias: ir.Value, name: str) -> ir.Value:
        c, op = self.config, self.op
        query, key, value = (
            op.Transpose(op.Reshape(self.project(x, f"{name}.{kind}"), [0, 0, c.heads, -1]), perm=order)
            for kind, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
        )
        scores = op.Add(op.Div(op.MatMul(query, key), (c.hidden // c.heads) ** 0.5), bias)
        attended = op.Reshape(op.Transpose(op.MatMul(op.Softmax(scores), value), perm=[0, 2, 1, 3]), [0, 0, c.hidden])
        x = self.normalize(op.Add(self.project(attended, f"{name}.o"), x), f"{name}.attention")
        up = self.project(x, f"{name}.up", columns=c.intermediate)
        activated = op.Mul(op.Mul(up, op.Add(op.Erf(op.Div(up, 2**0.5)), 1.0)), 0.5)
        return self.normalize(op.Add(self.project(activated, f"{name}.down", rows=c.intermediate), x), f"{name}.mlp")

    def weight(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> ir.Value:
        return self.builder.initializer(self.weights.tensor(name, shape, deviation, mean))

    def project(self, x: ir.Value, name: str, rows: int = 0, columns: int = 0) -> ir.Value:
        rows, columns = rows or self.config.hidden, columns or self.config.hidden
        product = self.op.MatMul(x, self.weight(name, (rows, columns), rows**-0.5))
        return self.op.Add(product, self.weight(f"{name}.bias", (columns,), 0.1))

    def normalize(self, x: ir.Value, name: str) -> ir.Value:
        shape = (self.config.hidden,)
        scale, shift = self.weight(f"{name}.scale", shape, 0.1, mean=1.0), self.weight(f"{name}.shift", shape, 0.1)
        return self.op.LayerNormalization(x, scale, shift, epsilon=1e-12)


def build_encoder(config: EncoderConfig) -> ir.Model:
    return _Encoder(config).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--preset", choices=PRESETS, default="tiny")
    args = parser.parse_args()
    save_model(build_encoder(PRESETS[args.preset]), args.output)


if __name__ == "__main__":
    main()
