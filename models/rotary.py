"""Writes a graph that only rotates Q and K, from angles.

python -m models.rotary rotary.onnx
"""

from __future__ import annotations

import argparse
from pathlib import Path

import onnx_ir as ir

from models.parts import DTYPES, add_output, cos_and_sin, finish, new_graph, rotate
from ort_attention.files import save_model


def build_rotary(heads: int = 16, head_size: int = 80, dtype: str = "float32") -> ir.Model:
    builder = new_graph("rotary")
    shape: list[int | str] = ["batch_size", heads, "sequence_length", head_size]
    inputs = [builder.input(name, DTYPES[dtype], shape) for name in ("query", "key")]
    angles = builder.input("angles", ir.DataType.FLOAT, ["sequence_length", head_size // 2])
    cos, sin = cos_and_sin(builder.op, angles, DTYPES[dtype], head_axis=0)
    for x in inputs:
        add_output(builder, rotate(builder.op, x, cos, sin, head_size), f"rotated_{x.name}", DTYPES[dtype], shape)
    return finish(builder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--head-size", type=int, default=80)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    args = parser.parse_args()
    save_model(build_rotary(args.heads, args.head_size, args.dtype), args.output)


if __name__ == "__main__":
    main()
