"""Checks and times one row. This is the only entry to the modules that need torch and a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch  # before ONNX Runtime starts CUDA, so that it finds torch's CUDA libraries

from benchmarks.gpu import contenders
from benchmarks.gpu.workloads import DEVICE, AttentionWorkload, RotaryWorkload, Workload
from benchmarks.report import timed
from benchmarks.rows import Record, Results, Row, Settings
from ort_attention.bench.shapes import Shape
from ort_attention.bench.timing import Timing, seconds_of, take_turns

# Relative to the norm of the answer: about four times what a right kernel shows. float32 runs in TF32.
MAX_ERROR = {torch.float16: 3e-3, torch.float32: 6e-3, torch.bfloat16: 2e-2}
ROUNDS = 9
# A replay costs the host some 10 us, which must vanish in the chain's time, and the chain's data must outgrow L2.
CHAIN_SECONDS, CHAIN_BYTES, MAX_NODES = 1.2e-3, 400e6, 192


def chain_length(shape: Shape, dtype: torch.dtype) -> int:
    traffic = shape.traffic(str(dtype).removeprefix("torch."))
    guess = max(shape.flops() / 500e12, traffic / 3e12) + 5e-6
    return min(max(math.ceil(CHAIN_SECONDS / guess), math.ceil(CHAIN_BYTES / traffic)), MAX_NODES)


def _workload(shape: Shape, dtype: torch.dtype, once: bool) -> AttentionWorkload | RotaryWorkload:
    nodes = 1 if once else chain_length(shape, dtype)
    return RotaryWorkload(shape, dtype, nodes) if shape.rotary else AttentionWorkload(shape, dtype, nodes)


def _check(contender: contenders.Contender, work: Workload, replay: bool) -> float:
    """Runs the contender and returns its error. The answer that counts is that of a replay into poisoned memory."""
    torch.cuda.synchronize()  # sessions have streams of their own
    contender.run()
    if not contender.outputs:
        return 0.0
    if replay:
        for output in contender.outputs:
            output.fill_(math.nan)
        torch.cuda.synchronize()
        contender.run()
    actual = torch.cat([output[:, work.checked].flatten(2) for output in contender.outputs], dim=-1).float()
    expected = work.expected().flatten(2)
    # Early tokens see few keys and have large outputs, so each token is judged on its own.
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    error = errors.max().item()
    if not error <= MAX_ERROR[work.dtype]:
        raise ArithmeticError(f"wrong answer: relative error {error:.2g}")
    return error


def _warm_seconds(contender: contenders.Contender) -> float:
    """The first replay after another framework's is slower, whoever it belongs to."""
    contender.run()
    return seconds_of(contender.run)


def measure_row(row: Row, settings: Settings) -> Results:
    assert isinstance(row.shape, Shape)
    torch.cuda.empty_cache()  # sessions cannot use what torch has cached
    dtype, once, ready = getattr(torch, settings.dtype), settings.once, {}
    peers = {name: {"ORT_ATTENTION_GPU_KERNELS": "sm80"} if name == "sm80" else {} for name in settings.peers}
    entrants = {"ours": {}, **settings.variants, **peers}
    results: Results = {}
    shared = _workload(row.shape, dtype, once)
    for name, environment in entrants.items():
        work = _workload(row.plain, dtype, once) if name == "plain" and isinstance(row.plain, Shape) else shared
        try:
            contender = contenders.build(name, work, environment, capture=not once)
            results[name] = {"error": _check(contender, work, replay=not once), "nodes": work.nodes}
            ready[name] = partial(_warm_seconds, contender)
        except Exception as error:
            results[name] = {"failure": str(error).strip()}
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise RuntimeError(f"{name} left the GPU unusable: {error}") from None
    if once:
        return results

    # Taking turns gives every contender the same clocks and temperature.
    for name, seconds in take_turns(ready, 0, rounds=ROUNDS).items():
        scale = (row.plain_scale if name == "plain" else 1) / results[name]["nodes"]
        results[name] |= timed(Timing.of([each * scale for each in seconds]))
    return results


def measure_machine() -> Record:
    """The card, the versions, and the best of several tries at each limit."""
    import onnxruntime

    def best_rate(amount: float, launch: Callable[[], Any], repeats: int = 4) -> float:
        run = contenders.TorchCalls(lambda: [launch() for _ in range(repeats)])
        return amount * repeats / min(seconds_of(run) for _ in range(5))

    side = 8192
    left, right, product = torch.randn(3, side, side, dtype=torch.float16, device=DEVICE)
    source, target = torch.randn(2, 2**29, device=DEVICE)
    matmul = best_rate(2 * side**3 / 1e12, lambda: torch.mm(left, right, out=product))
    read = best_rate(source.nbytes / 1e9, source.sum)
    copy = best_rate(2 * source.nbytes / 1e9, lambda: target.copy_(source))
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return {
        "description": f"{torch.cuda.get_device_name()}; ONNX Runtime {onnxruntime.__version__}, {versions}",
        "limits": f"matmul {matmul:.0f} TFLOP/s, read {read:.0f} GB/s, copy {copy:.0f} GB/s",
        "read_gbs": read,
    }
