"""Checks and times one row as `ort-attention bench` does, with more peers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.cpu.masks import MaskedWorkload
from benchmarks.masks import Masked
from benchmarks.report import timed
from benchmarks.rows import Record, Results, Row, Settings
from ort_attention.bench import machine, operators
from ort_attention.bench.operators import Sampler
from ort_attention.bench.shapes import Shape
from ort_attention.bench.timing import seconds_of
from ort_attention.bench.workloads import Array, Workload


def _heads_first(workload: Workload) -> list[Array]:
    """Q, K and V as [batch, head, token, channel], so these peers pay for no transposition."""
    return [np.ascontiguousarray(x) for x in (workload.query.swapaxes(1, 2), workload.keys, workload.values)]


def _torch(workload: Workload, threads: int) -> Sampler:
    import torch

    torch.set_num_threads(threads)
    run = partial(torch.nn.functional.scaled_dot_product_attention, *map(torch.from_numpy, _heads_first(workload)))
    workload.check(run().numpy().swapaxes(1, 2), "it")
    return partial(seconds_of, run)


def _openvino(workload: Workload, threads: int) -> Sampler:
    import openvino
    from openvino import opset13

    arrays = _heads_first(workload)
    inputs = [opset13.parameter(array.shape, np.float32) for array in arrays]
    model = openvino.Model([opset13.scaled_dot_product_attention(*inputs)], inputs)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()
    run = partial(request.infer, arrays, share_inputs=True, share_outputs=True)
    workload.check(run()[0].swapaxes(1, 2), "it")
    return partial(seconds_of, run)


def _variant(environment: Mapping[str, str], workload: Workload, threads: int) -> Sampler:
    with mock.patch.dict(os.environ, environment):
        return operators.ours(workload, threads)


def _twin(row: Row, _: Workload, threads: int) -> Sampler:
    assert isinstance(row.plain, Shape)
    sample = operators.ours(Workload(row.plain), threads)
    return lambda: sample() * row.plain_scale


_PEERS: dict[str, operators.Contender] = {
    **operators.PEERS,
    "torch": _torch,
    "openvino": _openvino,
    "serial": lambda workload, _: operators.ours(workload, 1),
}


def measure_row(row: Row, settings: Settings) -> Results:
    assert isinstance(row.shape, Shape)
    peers = {name: _PEERS[name] for name in settings.peers if name in _PEERS}
    peers.update((name, partial(_variant, environment)) for name, environment in settings.variants.items())
    # Unlike ONNX Runtime's, these libraries' threads go on spinning after a call.
    pause = 0.05 * bool({"torch", "openvino"} & set(peers))
    if row.plain and "plain" in peers:
        peers["plain"] = partial(_twin, row)
    kind = MaskedWorkload if isinstance(row.shape, Masked) else Workload
    result = operators.measure(row.shape, settings.threads, peers, settings.seconds, pause, kind)
    failures = {name: {"failure": reason} for name, reason in result.absent.items()}
    return {name: timed(timing) for name, timing in result.timings.items()} | failures


def measure_machine() -> Record:
    return {"description": "{cpu}, {isa}; ONNX Runtime {onnxruntime}".format(**machine.describe())}
