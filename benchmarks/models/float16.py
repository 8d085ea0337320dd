"""python -m benchmarks.models.float16 SOURCE TARGET converts the folder of an encoder-decoder to float16.

optimum's own `--dtype fp16` gives a Whisper that ONNX Runtime does not load.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

from ort_attention.generation.seq2seq import find_parts


def convert(source: Path, target: Path) -> None:
    for part in find_parts(source) or []:
        model = OnnxModel(onnx.load(part))
        # The casts round an operator that it keeps in float32 would land outside their branch.
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=False, op_block_list=[])
        model.save_model_to_file(str(target / part.name))
    shutil.copy(source / "config.json", target)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
