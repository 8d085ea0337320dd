"""python -m benchmarks.models.float16 SOURCE TARGET converts an export to float16.

optimum's own `--dtype fp16` gives a Whisper that ONNX Runtime does not load, and a Qwen3 that is partly float32.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from ort_attention.generation.seq2seq import find_parts


def convert(source: Path, target: Path) -> None:
    for part in find_parts(source) or [source / "model.onnx"]:
        # The casts round an operator that it keeps in float32 would land outside their branch.
        model = convert_float_to_float16(onnx.load(part), disable_shape_infer=True, op_block_list=[])
        onnx.save(model, target / part.name)
    shutil.copy(source / "config.json", target)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
