"""Small models and folders, and edits that spoil them."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import ort_attention
from models.decoder import DecoderConfig, build_decoder

CORPUS = Path(__file__).resolve().parents[3] / "shared" / "corpus"
# What `.ci/release` makes.
RELEASE = Path(os.environ.get("ORT_ATTENTION_RELEASE", "build/release"))
# Its matrices are large enough to be streamed.
WIDE = DecoderConfig(layers=1, hidden=128, head_size=32, intermediate=256)


def decoder(**sizes):
    return build_decoder(DecoderConfig(**sizes))


@functools.cache
def _fused(**sizes):
    return ort_attention.fuse(decoder(**sizes), verify=False).model


def fused_decoder(**sizes):
    return _fused(**sizes).clone()


def attention_nodes(model):
    return [node for node in model.graph if node.op_type == "GroupQueryAttention"]


def write_wide(path, **options):
    """Saved by onnx itself, so that our reader meets files that our writer did not make."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(ir.to_proto(build_decoder(WIDE)), path, **options)
    return path


def write_external(path, location="weights.bin"):
    return write_wide(path, save_as_external_data=True, location=location, size_threshold=0)


def prompt_feeds(session, length=6):
    tokens = np.arange(length)[None]
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": tokens}
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    return feeds | {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}


def logits_of(path):
    session = onnxruntime.InferenceSession(path, ort_attention.register(onnxruntime.SessionOptions()))
    return session.run(["logits"], prompt_feeds(session))[0]


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_tokenizer(folder):
    """One token for each printable ASCII character, and 95 for the escape character."""
    vocabulary = {chr(32 + index): index for index in range(95)} | {"\x1b": 95}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>")


def text_model(text):
    return ir.from_proto(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "other": 1]> {text}'))
