"""Checks and times one row of a whole model as `ort-attention bench` does, with more peers."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.transformers.convert_to_packing_mode import PackingMode
from onnxruntime.transformers.onnx_model import OnnxModel

import ort_attention
from benchmarks.models import files
from benchmarks.report import timed
from benchmarks.rows import ModelCall, Results, Row, Settings
from ort_attention.analysis.signature import Signature
from ort_attention.bench import trials
from ort_attention.bench.batches import Batch
from ort_attention.bench.optimizer import optimise
from ort_attention.bench.timing import seconds_of
from ort_attention.errors import describe_error
from ort_attention.verification.limits import Limit, default_tolerance, precisions

_IMAGE_SIZE = 224
_ORT_FORMS = ("original", "optimised", "packed")


class _Forms:
    """The files that can be made of one model. On a GPU they are float16, converted after the optimizer has run."""

    def __init__(self, path: Path, device: str) -> None:
        self._source, self._device, self._kind = files.load(path), device, "t5" if "T5" in path.stem else None
        self.get = functools.cache(self._make)

    def _converted(self, model: onnx.ModelProto) -> Any:
        result = OnnxModel(copy.deepcopy(model))
        if self._device == "cuda":
            result.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=False)
        result.topological_sort()
        return result

    @functools.cached_property
    def _optimised(self) -> Any:
        return self._converted(ir.to_proto(optimise(ir.from_proto(self._source), self._device, self._kind)))

    def _make(self, form: str) -> ir.Model:
        if form == "original":
            return ir.from_proto(self._converted(self._source).model)
        if form == "optimised":
            return ir.from_proto(self._optimised.model)
        if form == "packed":
            PackingMode(packed := OnnxModel(copy.deepcopy(self._optimised.model))).convert(
                use_symbolic_shape_infer=False
            )
            if not packed.get_nodes_by_op_type("RemovePadding"):
                raise ValueError("it does not take this model")
            packed.topological_sort()
            return ir.from_proto(packed.model)
        return ort_attention.fuse(self.get("original"), skip_padding=form == "skipping" or None, verify=False).model


@functools.lru_cache(maxsize=1)
def _forms(path: Path, device: str) -> _Forms:
    return _Forms(path, device)


def _batch(call: ModelCall) -> Batch:
    """Lengths that are evenly spread round their mean, as widely as they can be."""
    tokens = call.tokens or _IMAGE_SIZE
    mean = call.real * tokens
    longest = min(tokens, round(2 * mean) - 1) if call.real < 1 else tokens
    return Batch.spread(call.batch, round(2 * mean) - longest, longest, tokens, call.left)


def _instead(trial: trials.Trial, batches: Sequence[Batch]) -> trials.Trial:
    """The same model on other batches, whose answers cannot be compared."""
    return lambda _: dataclasses.replace(trial(batches), answers=[])


def _openvino(model: ir.Model, threads: int) -> trials.Trial:
    import openvino

    core, signature = openvino.Core(), Signature(model)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(core.read_model(ir.to_proto(model).SerializeToString()), "CPU", settings)

    def trial(batches: Sequence[Batch]) -> trials.Run:
        feeds = batches[0].feeds(signature)
        run = functools.partial(compiled.create_infer_request().infer, feeds.arrays, share_outputs=True)
        answers = dict(zip(signature.outputs, map(np.array, run().values()), strict=True))
        return trials.Run([(answers, feeds.real)], lambda: {"run": [seconds_of(run)]})

    return trial


def measure_row(row: Row, settings: Settings) -> Results:
    call, device = row.shape, settings.device
    if device == "cuda":
        importlib.import_module("torch")  # so that ONNX Runtime finds its CUDA libraries
    assert isinstance(call, ModelCall)
    forms, batch = _forms(settings.models / f"{call.model}.onnx", device), _batch(call)
    signature = Signature(forms.get("original"))
    ours = forms.get("skipping" if batch.is_padded else "fused")

    def start(model: ir.Model) -> trials.Trial:
        return trials.whole_model(model, signature, device, settings.threads)

    contenders = {"original": start(forms.get("original")), "fused": start(ours)}

    def peer(name: str) -> trials.Trial:
        if name in settings.variants:
            with mock.patch.dict(os.environ, settings.variants[name]):
                return start(ours)
        if name == "loop":  # over the texts, each without padding
            return _instead(
                contenders.get("optimised", contenders["original"]), [Batch((n,), n) for n in batch.lengths]
            )
        if name == "plain" and isinstance(row.plain, ModelCall):
            return _instead(contenders["fused"], [_batch(row.plain)])
        return _openvino(forms.get("original"), settings.threads) if name == "openvino" else start(forms.get(name))

    absent = {}
    for name in (name for name in (*settings.peers, *settings.variants) if name not in ("original", "best")):
        try:
            contenders[name] = peer(name)
        except Exception as error:
            absent[name] = describe_error(error)
    tolerance = default_tolerance(precisions(forms.get("original")), Limit.AFTER_LAYERS)
    timings, wrong = trials.compare(contenders, [batch], tolerance, settings.seconds)
    results = {"ours" if name == "fused" else name: timed(phases["run"]) for name, phases in timings.items()}
    results["best"] = min((results[name] for name in _ORT_FORMS if name in results), key=lambda each: each["us"])
    return results | {name: {"failure": reason} for name, reason in (absent | wrong).items()}
