"""Checks and times one row of a decoder or an encoder-decoder. Every contender runs in `Generator`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir

import ort_attention
from benchmarks.report import timed
from benchmarks.rows import Generation, Results, Row, Settings
from models.decoder import PRESETS, build_contrib_decoder, build_decoder
from ort_attention.analysis.signature import Role, Signature
from ort_attention.bench import trials
from ort_attention.bench.batches import Batch
from ort_attention.bench.timing import Timing, seconds_of
from ort_attention.files import as_model, load_model, save_model
from ort_attention.generation.seq2seq import find_parts
from ort_attention.generation.text import start_tokens
from ort_attention.verification.limits import Limit, default_tolerance, precisions
from ort_attention.verification.readers import table_rows

_STEPS = 32  # after a decoder's prompt
_FRAMES = 3000  # 30 s of audio
_RANDOM_LAYERS = 8

Measured = tuple[dict[str, dict[str, Timing]], dict[str, str]]
_last: dict[Generation, Measured] = {}  # the rows of a prompt and of its steps share one run


def _random_decoders(preset: str, tokens: int, work: Path) -> tuple[ir.Model, ir.Model]:
    """One as an exporter writes it and one as the builder does, with the same weights."""
    config = dataclasses.replace(PRESETS[preset], layers=_RANDOM_LAYERS, max_length=tokens + _STEPS)
    save_model(build_decoder(config), work / "model.onnx")
    export, built = load_model(work / "model.onnx"), build_contrib_decoder(config)
    for name, value in built.graph.initializers.items():
        if name in export.graph.initializers and value.const_value is not None and value.const_value.size > 1000:
            value.const_value = export.graph.initializers[name].const_value
    return export, built


def _with_variants(start: Callable[[], trials.Trial], settings: Settings) -> dict[str, trials.Trial]:
    contenders = {"fused": start()}
    for name, variables in settings.variants.items():
        with mock.patch.dict(os.environ, variables):
            contenders[name] = start()
    return contenders


def _decoder(call: Generation, settings: Settings, work: Path) -> Measured:
    """The builder's model is the reference, with its cache bound as onnxruntime-genai binds it."""
    if call.model in PRESETS:
        export, built = _random_decoders(call.model, call.tokens, work)
    else:
        export, built = (as_model(settings.models / name) for name in (call.model, call.builder))
    sizes = settings.device, settings.threads, call.tokens
    start = functools.partial(trials.decoder, steps=_STEPS, vocabulary=_vocabulary(export), greedy=_is_float32(built))
    contenders = {"original": start(built, *sizes, cache="static" if settings.device == "cuda" else "in place")}
    # Two quantisers give two different models, so each is then verified against its own source, not against the other.
    quantised = any(node.op_type == "MatMulNBits" for node in built.graph)
    fuse = functools.partial(ort_attention.fuse, verify=quantised, require_verified=quantised)
    fused = fuse(export).model
    contenders |= _with_variants(lambda: start(fused, *sizes), settings)
    if "rebuilt" in settings.peers:
        contenders["rebuilt"] = start(fuse(built).model, *sizes)
    limit = math.inf if quantised else _limit(built)
    timings, wrong = trials.compare(contenders, [Batch((call.tokens,), call.tokens)], limit, settings.seconds)
    return {"builder" if name == "original" else name: phases for name, phases in timings.items()}, wrong


def _encoder_decoder(call: Generation, settings: Settings, work: Path) -> Measured:
    source = settings.models / call.model
    parts = find_parts(source) or []
    for part in parts:
        ort_attention.fuse(part, static_cache=True, verify=False).save(work / part.name)
    shutil.copy(source / "config.json", work)
    encoder, random = load_model(parts[0]), np.random.default_rng(0)
    entry = next(entry for entry in Signature(encoder).inputs if entry.role != Role.MASK)
    if entry.role == Role.TOKENS:
        inputs = {entry.name: random.integers(_vocabulary(encoder), size=(1, call.tokens))}
        inputs["attention_mask"] = np.ones((1, call.tokens), np.int64)
    else:
        inputs = {entry.name: random.uniform(-1, 1, (1, int(entry.dims[1]), _FRAMES))}  # type: ignore[dict-item]
    prompt, is_float32 = start_tokens(source), _is_float32(encoder)

    def start(folder: Path) -> trials.Trial:
        capacity, device, threads = len(prompt) + call.answer, settings.device, settings.threads
        generator = ort_attention.Generator(folder, capacity=capacity, device=device, threads=threads)

        def generate() -> list[np.ndarray]:
            logits = [generator.prefill(prompt, inputs)]
            while len(logits) < call.answer:
                logits.append(generator.step(int(logits[-1].argmax())))
            return logits

        def trial(_: Sequence[Batch]) -> trials.Run:
            logits = np.stack(generate())
            # In 16 bits a near tie may go either way, and the texts then part.
            answers = {"logits": logits, "tokens": logits.argmax(axis=1)} if is_float32 else {"logits": logits[0]}
            return trials.Run([(answers, [])], lambda: {"run": [seconds_of(generate)]})

        return trial

    contenders = {"original": start(source)} | _with_variants(lambda: start(work), settings)
    return trials.compare(contenders, [Batch((call.answer,), call.answer)], _limit(encoder), settings.seconds)


def _vocabulary(model: ir.Model) -> int:
    tokens = Signature(model).find(Role.TOKENS)
    return (tokens and table_rows(tokens.value)) or 2


def _is_float32(model: ir.Model) -> bool:
    return set(precisions(model)) == {"float32"}


def _limit(model: ir.Model) -> float:
    return default_tolerance(precisions(model), Limit.AFTER_LAYERS)


def measure_row(row: Row, settings: Settings) -> Results:
    assert isinstance(row.shape, Generation)
    if settings.device == "cuda":
        importlib.import_module("torch")  # so that ONNX Runtime finds its CUDA libraries
    if (call := dataclasses.replace(row.shape, phase="run")) not in _last:
        _last.clear()
        with tempfile.TemporaryDirectory() as work:
            _last[call] = (_encoder_decoder if call.answer else _decoder)(call, settings, Path(work))
    timings, wrong = _last[call]
    results = {"ours" if name == "fused" else name: timed(phases[row.shape.phase]) for name, phases in timings.items()}
    return results | {name: {"failure": reason} for name, reason in wrong.items()}
