"""Writes an unfused Llama-style decoder with a cache and random weights, of any size. Needs no torch and no network.

python -m models.decoder small.onnx
python -m models.decoder sparse.onnx --sparse-block 64 --max-length 8192
python -m models.decoder llama.onnx --preset llama-3-8b --layers 4
"""

from __future__ import annotations

import argparse
import dataclasses
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from models.parts import DTYPES, add_output, cos_and_sin, finish, new_graph, rotary_frequencies, rotate
from models.weights import RandomWeights
from ort_attention.files import save_model

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


@dataclass(frozen=True)
class DecoderConfig:
    layers: int = 2
    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    intermediate: int = 128
    vocabulary: int = 96
    dtype: str = "float32"
    window: int = 0  # keys that a query sees, itself included; 0: all
    sparse_block: int = 0  # above 0: a query sees the last `local_blocks` blocks of keys and every `block_stride`-th
    local_blocks: int = 2
    block_stride: int = 4
    max_length: int = 1024  # of the block layout, and of the rotary tables of `build_contrib_decoder`
    seed: int = 0


PRESETS = {
    "tiny": DecoderConfig(),
    "demo": DecoderConfig(layers=4, hidden=512, heads=8, kv_heads=2, head_size=64, intermediate=1408, vocabulary=4096),
    "llama-3-8b": DecoderConfig(
        layers=32,
        hidden=4096,
        heads=32,
        kv_heads=8,
        head_size=128,
        intermediate=14336,
        vocabulary=128256,
        dtype="float16",
    ),
}


class _Decoder:
    """Everything but attention, which a subclass supplies."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.dtype = DTYPES[config.dtype]
        self.builder = new_graph("decoder")
        self.op = self.builder.op
        self.weights = RandomWeights(self.dtype, config.seed)
        self.ids = self.builder.input("input_ids", _INT64, ["batch_size", "sequence_length"])
        self.mask = self.builder.input("attention_mask", _INT64, ["batch_size", "total_sequence_length"])

    def attend(self, qkv: list[ir.Value], past: list[ir.Value]) -> list[ir.Value]:
        """Returns the output, [batch, tokens, heads * head size], and the two presents."""
        raise NotImplementedError

    def build(self) -> ir.Model:
        c, op = self.config, self.op
        x = op.Gather(self.weight("embedding", (c.vocabulary, c.hidden), 1.0), self.ids)
        presents = {}
        for layer in range(c.layers):
            x, presents[f"present.{layer}.key"], presents[f"present.{layer}.value"] = self.layer(x, layer)
        logits = self.project(self.normalize(x, "norm"), "lm_head", c.hidden, c.vocabulary)
        add_output(self.builder, logits, "logits", self.dtype, ["batch_size", "sequence_length", c.vocabulary])
        for name, present in presents.items():
            add_output(self.builder, present, name, self.dtype, self.cache_shape("present_sequence_length"))
        return finish(self.builder)

    def layer(self, x: ir.Value, index: int) -> list[ir.Value]:
        c, op, name = self.config, self.op, f"layers.{index}"
        shape = self.cache_shape("past_sequence_length")
        past = [self.builder.input(f"past_key_values.{index}.{kind}", self.dtype, shape) for kind in ("key", "value")]
        normal = self.normalize(x, f"{name}.attention_norm")
        heads = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        qkv = [self.project(normal, f"{name}.{kind}", c.hidden, count * c.head_size) for kind, count in heads.items()]
        attended, *presents = self.attend(qkv, past)
        x = op.Add(x, self.project(attended, f"{name}.o", c.heads * c.head_size, c.hidden))

        normal = self.normalize(x, f"{name}.mlp_norm")
        gate, up = (self.project(normal, f"{name}.{kind}", c.hidden, c.intermediate) for kind in ("gate", "up"))
        activated = op.Mul(op.Mul(gate, op.Sigmoid(gate)), up)
        return [op.Add(x, self.project(activated, f"{name}.down", c.intermediate, c.hidden)), *presents]

    def cache_shape(self, length: str) -> list[int | str]:
        return ["batch_size", self.config.kv_heads, length, self.config.head_size]

    def weight(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> ir.Value:
        return self.builder.initializer(self.weights.tensor(name, shape, deviation, mean))

    def constant(self, name: str, value: np.ndarray) -> ir.Value:
        return self.builder.initializer(ir.Tensor(value, name=name))

    def project(self, x: ir.Value, name: str, rows: int, columns: int) -> ir.Value:
        return self.op.MatMul(x, self.weight(name, (rows, columns), rows**-0.5))

    def normalize(self, x: ir.Value, name: str) -> ir.Value:
        op = self.op
        wide = x if self.dtype == _FLOAT else op.Cast(x, to=_FLOAT)
        normal = op.Div(wide, op.Sqrt(op.Add(op.ReduceMean(op.Pow(wide, 2.0), [-1]), 1e-5)))
        narrow = normal if self.dtype == _FLOAT else op.Cast(normal, to=self.dtype)
        return op.Mul(narrow, self.weight(name, (self.config.hidden,), 0.1, mean=1.0))


class _UnfusedDecoder(_Decoder):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        op = self.op
        positions = self.builder.input("position_ids", _INT64, ["batch_size", "sequence_length"])
        frequencies = self.constant("frequencies", rotary_frequencies(config.head_size))
        angles = op.Mul(op.Cast(op.Unsqueeze(positions, [-1]), to=_FLOAT), frequencies)
        self.cos, self.sin = cos_and_sin(op, angles, self.dtype, head_axis=1)
        self.scale = self.constant("scale", np.array(config.head_size**-0.5, self.dtype.numpy()))
        self.bias: ir.Value | None = None

    def attend(self, qkv: list[ir.Value], past: list[ir.Value]) -> list[ir.Value]:
        c, op = self.config, self.op
        if self.bias is None:
            self.bias = self.make_bias(past[0])
        query, key, value = (op.Transpose(op.Reshape(x, [0, 0, -1, c.head_size]), perm=[0, 2, 1, 3]) for x in qkv)
        query, key = (rotate(op, x, self.cos, self.sin, c.head_size) for x in (query, key))
        presents = [op.Concat(old, new, axis=2) for old, new in zip(past, (key, value), strict=True)]
        keys, values = map(self.repeat_heads, presents)
        scores = op.Mul(op.MatMul(query, op.Transpose(keys, perm=[0, 1, 3, 2])), self.scale)
        attended = op.MatMul(op.Softmax(op.Add(scores, self.bias), axis=-1), values)
        return [op.Reshape(op.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, -1]), *presents]

    def repeat_heads(self, x: ir.Value) -> ir.Value:
        c, op = self.config, self.op
        if c.heads == c.kv_heads:
            return x
        repeated = op.Expand(op.Unsqueeze(x, [2]), [1, 1, c.heads // c.kv_heads, 1, 1])
        return op.Reshape(repeated, [0, c.heads, -1, c.head_size])

    def make_bias(self, past: ir.Value) -> ir.Value:
        c, op = self.config, self.op
        start = op.Squeeze(op.Shape(past, start=2, end=3))
        end = op.Add(start, op.Squeeze(op.Shape(self.ids, start=1, end=2)))
        queries, keys = op.Range(start, end, 1), op.Range(0, end, 1)
        visible = op.LessOrEqual(keys, op.Unsqueeze(queries, [1]))
        if c.window:
            visible = op.And(visible, op.Greater(keys, op.Sub(op.Unsqueeze(queries, [1]), c.window)))
        if c.sparse_block:
            rows = op.Gather(self.constant("layout", block_layout(c)), op.Div(queries, c.sparse_block), axis=1)
            visible = op.And(visible, op.Gather(rows, op.Div(keys, c.sparse_block), axis=2))
        visible = op.And(visible, op.Unsqueeze(op.Cast(self.mask, to=ir.DataType.BOOL), [1, 2]))
        dtype = self.dtype.numpy()
        lowest = self.constant("lowest", np.array(ml_dtypes.finfo(dtype).min, dtype))
        return op.Where(visible, self.constant("zero", np.zeros((), dtype)), lowest)


class _ContribDecoder(_Decoder):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        op, int32 = self.op, ir.DataType.INT32
        self.builder.graph.opset_imports["com.microsoft"] = 1
        angles = np.arange(config.max_length, dtype=np.float32)[:, None] * rotary_frequencies(config.head_size)
        self.shared_inputs = [
            op.Cast(op.Sub(op.ReduceSum(self.mask, [1], keepdims=0), 1), to=int32),
            op.Cast(op.Gather(op.Shape(self.mask), 1), to=int32),
            self.constant("cos", np.cos(angles).astype(self.dtype.numpy())),
            self.constant("sin", np.sin(angles).astype(self.dtype.numpy())),
        ]

    def attend(self, qkv: list[ir.Value], past: list[ir.Value]) -> list[ir.Value]:
        c = self.config
        attributes = dict(num_heads=c.heads, kv_num_heads=c.kv_heads, do_rotary=1, local_window_size=c.window or -1)  # noqa: C408
        inputs = [*qkv, *past, *self.shared_inputs]
        outputs = self.op.GroupQueryAttention(*inputs, **attributes, _domain="com.microsoft", _version=1, _outputs=3)
        outputs[0].dtype = self.dtype
        return list(outputs)


def block_layout(config: DecoderConfig) -> np.ndarray:
    """[heads, query block, key block]: recent blocks, and a stride whose offset differs from head to head."""
    blocks = np.arange(-(-config.max_length // config.sparse_block))
    head, query, key = np.arange(config.heads)[:, None, None], blocks[:, None], blocks
    return (key <= query) & ((query - key < config.local_blocks) | ((key + head) % config.block_stride == 0))


def build_decoder(config: DecoderConfig) -> ir.Model:
    return _UnfusedDecoder(config).build()


def build_contrib_decoder(config: DecoderConfig) -> ir.Model:
    """The same weights on ONNX Runtime's own GroupQueryAttention, as onnxruntime-genai's builder would use it."""
    return _ContribDecoder(config).build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--preset", choices=PRESETS, default="tiny", help="the sizes that no option overrides")
    for field in dataclasses.fields(DecoderConfig):
        choices = DTYPES if field.name == "dtype" else None
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=type(field.default), choices=choices)
    args = vars(parser.parse_args())
    output, preset = args.pop("output"), PRESETS[args.pop("preset")]
    config = dataclasses.replace(preset, **{name: value for name, value in args.items() if value is not None})
    if config.kv_heads < 1 or config.heads % config.kv_heads or config.head_size % 2:
        parser.error("--heads must be a multiple of --kv-heads, and --head-size must be even")
    save_model(build_decoder(config), output)


if __name__ == "__main__":
    main()
