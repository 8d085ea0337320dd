"""python -m benchmarks.models.float16 SOURCE TARGET converts an export to float16.

optimum's own `--dtype fp16` gives a Whisper that ONNX Runtime does not load, and a Qwen3 that is partly float32.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from ort_attention.generation.seq2seq import find_parts


def convert(source: Path, target: Path) -> None:
    for part in find_parts(source) or [source / "model.onnx"]:
        model = onnx.load(part)
        # Rotary angles stay in float32, since float16 holds no odd position past 2,048. Nothing else does: the casts
        # round it would land outside a merged decoder's branches.
        angles = [node.name for node in model.graph.node if "rotary_emb" in node.name]
        model = convert_float_to_float16(model, disable_shape_infer=True, op_block_list=[], node_block_list=angles)
        if angles:
            (edited := OnnxModel(model)).remove_cascaded_cast_nodes()
            edited.topological_sort()
        onnx.save(model, target / part.name)
    shutil.copy(source / "config.json", target)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
