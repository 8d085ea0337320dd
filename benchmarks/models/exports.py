"""Exports the benchmark's decoders and encoder-decoders, each to a folder.

    python -m benchmarks.models.exports build/models SmolLM2 SmolLM2-int4 whisper-tiny   # with optimum-onnx
    python -m benchmarks.models.exports build/models SmolLM2-builder                     # with onnxruntime-genai

optimum needs transformers 4, and the other exporters need transformers 5.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

_SMOLLM2, _QWEN3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B"


def _optimum(repository: str, task: str, dtype: str = "fp32") -> str:
    # Not the module optimum.exporters.onnx, which takes --dtype and ignores it.
    return f"optimum.commands.optimum_cli export onnx -m {repository} --task {task}-with-past --dtype {dtype} {{out}}"


def _builder(repository: str, precision: str, device: str) -> str:
    paths = "-c {cache} -o {out} --extra_options hf_token=false"
    return f"onnxruntime_genai.models.builder -m {repository} -p {precision} -e {device} {paths}"


# The module to run, and its arguments.
EXPORTS = {
    "SmolLM2": _optimum(_SMOLLM2, "text-generation"),
    "SmolLM2-builder": _builder(_SMOLLM2, "fp32", "cpu"),
    "SmolLM2-int4": "onnxruntime.quantization.matmul_nbits_quantizer --block_size 32 --accuracy_level 4 "
    "--input_model {folder}/SmolLM2/model.onnx --output_model {out}/model.onnx",
    "SmolLM2-int4-builder": _builder(_SMOLLM2, "int4", "cpu"),
    "Qwen3-float32": _optimum(_QWEN3, "text-generation"),
    "Qwen3": "benchmarks.models.float16 {folder}/Qwen3-float32 {out}",
    "Qwen3-mixed": _optimum(_QWEN3, "text-generation", "fp16"),
    "Qwen3-dynamo": f"models.export {_QWEN3} --dtype float16 {{out}}",
    "Qwen3-builder": _builder(_QWEN3, "fp16", "cuda"),
    "whisper-tiny": _optimum("openai/whisper-tiny", "automatic-speech-recognition"),
    "whisper-small": _optimum("openai/whisper-small", "automatic-speech-recognition"),
    "whisper-small-fp16": "benchmarks.models.float16 {folder}/whisper-small {out}",
    "flan-t5-small": _optimum("google/flan-t5-small", "text2text-generation"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=EXPORTS, metavar="NAME", help=", ".join(EXPORTS))
    arguments = parser.parse_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    for name in (name for name in arguments.names if not (folder / name).exists()):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            (out := Path(work, "out")).mkdir()
            words = [word.format(folder=folder, out=out, cache=Path(work, "cache")) for word in EXPORTS[name].split()]
            subprocess.run([sys.executable, "-m", *words], check=True)
            out.rename(folder / name)


if __name__ == "__main__":
    main()
