"""Whole models, with their targets."""

from __future__ import annotations

from benchmarks.rows import Generation, Goal, Mean, ModelCall, Row

_ORT = Goal("original"), Goal("optimised")
# A full batch pays at most 3% for a file that can skip padding.
_OVERHEAD = Goal("ours", 0.97, subject="skipping")
CPU_MEANS = [Mean("full", "best", 1.15)]


def _ragged(name: str, batch: int, tokens: int, real: float) -> Row:
    goals = *_ORT, Goal("best", 0.9 / real), Goal("loop", 1.05)
    return Row("ragged", name, ModelCall(name, batch, tokens, real), goals)


def _full(name: str, batch: int, tokens: int) -> Row:
    target = 1.1 if name == "MiniLM" and tokens >= 128 else 1.0
    goals = *_ORT, Goal("best", target), Goal("openvino"), *[_OVERHEAD] * bool(tokens)
    return Row("full", name, ModelCall(name, batch, tokens), goals)


def _decoder(name: str, builder: str, targets: dict[int, tuple[float, float]], dtype: str | None = None) -> list[Row]:
    """`targets` are for prefill and a step, by the prompt's length. The builder's model, fused, has the same."""
    return [
        Row("decoders", name, Generation(name, tokens, phase, builder), goals, dtype=dtype)
        for tokens, pair in targets.items()
        for phase, target in zip(("prefill", "decode"), pair, strict=True)
        for goals in [(Goal("builder", target), Goal("builder", target, subject="rebuilt"))]
    ]


def _seq2seq(name: str, tokens: int, target: float, dtype: str | None = None) -> Row:
    return Row("seq2seq", name, Generation(name, tokens, answer=100), (Goal("original", target),), dtype=dtype)


CPU_ROWS = [
    *(_ragged("MiniLM", 16, 256, real) for real in (0.05, 0.1, 0.3, 0.6)),
    _ragged("MiniLM", 64, 256, 0.6),
    *(_ragged(name, 16, 256, 0.3) for name in ("MiniLM-int8", "reranker")),
    *(_ragged(name, 8, 128, 0.3) for name in ("BERT-base", "MPNet", "ModernBERT")),
    *(_full("MiniLM", *sizes) for sizes in ((1, 16), (8, 128), (32, 512))),
    *(_full(name, 8, 128) for name in ("MiniLM-int8", "reranker")),
    *(_full(name, 1, 128) for name in ("BERT-base", "MPNet")),
    _full("ViT-base", 2, 0),
    _full("ModernBERT", 1, 512),
    Row("long", "ModernBERT", ModelCall("ModernBERT", 1, 8192), (*_ORT, Goal("best", 3))),
    *_decoder("SmolLM2", "SmolLM2-builder", {256: (1, 1), 4096: (1.3, 1.2)}),
    *_decoder("SmolLM2-int4", "SmolLM2-int4-builder", {256: (1, 1), 4096: (1.3, 1.4)}),
    *(_seq2seq(name, 0, 1.3) for name in ("whisper-tiny", "whisper-small")),
    _seq2seq("flan-t5-small", 512, 1.3),
]

_ON_CUDA = *_ORT, Goal("packed")
_QWEN3 = dict.fromkeys((256, 4096), (1.25, 1.15))
_THIRD = ModelCall("BERT-base", 64, 256, 1 / 3)
_LEFT = ModelCall("BERT-base", 64, 256, 1 / 3, left=True)


def _on_cuda(group: str, call: ModelCall, *goals: Goal) -> Row:
    return Row(group, call.model, call, (*_ON_CUDA, *goals), dtype="float16")


GPU_ROWS = [
    _on_cuda("full", ModelCall("BERT-base", 1, 128), Goal("best", 1.1), _OVERHEAD),
    _on_cuda("full", ModelCall("BERT-base", 64, 256), Goal("best", 1.1), _OVERHEAD),
    _on_cuda("ragged", _THIRD, Goal("best", 1.15)),
    Row("ragged", "BERT-base", _LEFT, (*_ORT, Goal("best"), Goal("plain", 0.97)), plain=_THIRD, dtype="float16"),
    _on_cuda("full", ModelCall("MiniLM", 64, 256), Goal("best", 1.0)),
    _on_cuda("ragged", ModelCall("MiniLM", 64, 256, 1 / 3), Goal("best", 1.0)),
    _on_cuda("ragged", ModelCall("reranker", 64, 256, 1 / 3), Goal("best", 1.0)),
    _on_cuda("ragged", ModelCall("MPNet", 64, 256, 1 / 3), Goal("best", 1.0)),
    _on_cuda("full", ModelCall("ViT-base", 32, 0), Goal("best", 1.0)),
    _on_cuda("ragged", ModelCall("ModernBERT", 64, 256, 1 / 3), Goal("best", 1.0)),
    _on_cuda("long", ModelCall("ModernBERT", 1, 8192), Goal("best", 5)),
    _on_cuda("long", ModelCall("T5-encoder", 1, 4096), Goal("best", 2)),
    # The conversion rounds its rotary angles, so on a long text it is no longer the builder's model.
    *_decoder("Qwen3", "Qwen3-builder", {256: _QWEN3[256]}, "float16"),
    *_decoder("Qwen3-mixed", "Qwen3-builder", _QWEN3, "float16"),
    *_decoder("Qwen3-dynamo", "Qwen3-builder", _QWEN3, "float16"),
    *_decoder("llama-3-8b", "", {8192: (1, 1)}, "float16"),
    _seq2seq("whisper-small-fp16", 0, 2, "float16"),
]
