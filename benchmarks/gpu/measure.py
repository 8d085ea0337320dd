"""Checks and times one row. This is the only entry to the modules that need torch and a GPU."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch  # before ONNX Runtime starts CUDA, so that it finds torch's CUDA libraries

from benchmarks.gpu import contenders
from benchmarks.gpu.rows import Call, Row
from benchmarks.gpu.workloads import DEVICE, AttentionWorkload, RotaryWorkload, Workload

# Relative to the norm of the answer: about four times what a right kernel shows. float32 runs in TF32.
MAX_ERROR = {torch.float16: 3e-3, torch.float32: 6e-3, torch.bfloat16: 2e-2}
ROUNDS = 9
# A replay costs the host some 10 us, which must vanish in the chain's time, and the chain's data must outgrow L2.
CHAIN_SECONDS, CHAIN_BYTES, MAX_NODES = 1.2e-3, 400e6, 192


def chain_length(shape: Call, dtype: torch.dtype) -> int:
    traffic = shape.traffic(str(dtype).removeprefix("torch."))
    guess = max(shape.flops() / 500e12, traffic / 3e12) + 5e-6
    return min(max(math.ceil(CHAIN_SECONDS / guess), math.ceil(CHAIN_BYTES / traffic)), MAX_NODES)


def _workload(shape: Call, dtype: torch.dtype, once: bool) -> AttentionWorkload | RotaryWorkload:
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


def _seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _warm_seconds(run: Callable[[], None]) -> float:
    """The first replay after another framework's is slower, whoever it belongs to."""
    run()
    return _seconds(run)


def measure_row(row: Row, dtype_name: str, entrants: Mapping[str, Mapping[str, str]], once: bool) -> dict[str, Any]:
    """`entrants` gives each contender's environment. Returns its microseconds a node, or why it has none."""
    torch.cuda.empty_cache()  # sessions cannot use what torch has cached
    dtype, ready = getattr(torch, dtype_name), {}
    results: dict[str, dict[str, Any]] = {}
    shared = _workload(row.shape, dtype, once)
    for name, environment in entrants.items():
        work = _workload(row.plain, dtype, once) if name == "plain" and row.plain else shared
        try:
            contender = contenders.build(name, work, environment, capture=not once)
            results[name] = {"error": _check(contender, work, replay=not once), "nodes": work.nodes}
            ready[name] = contender
        except Exception as error:
            results[name] = {"failure": str(error).strip()}
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise RuntimeError(f"{name} left the GPU unusable: {error}") from None
    if once:
        return results

    # Taking turns gives every contender the same clocks and temperature.
    rounds = [{name: _warm_seconds(contender.run) for name, contender in ready.items()} for _ in range(ROUNDS)]
    for name in ready:
        scale = 1e6 / results[name]["nodes"] * (row.plain_scale if name == "plain" else 1)
        times = [times[name] * scale for times in rounds]
        results[name] |= {"us": statistics.median(times), "us_min": min(times), "us_max": max(times)}
    return results


def measure_machine() -> dict[str, Any]:
    """The card, the versions, and the best of several tries at each limit."""
    import onnxruntime

    def best_rate(amount: float, launch: Callable[[], Any], repeats: int = 4) -> float:
        run = contenders.TorchCalls(lambda: [launch() for _ in range(repeats)])
        return amount * repeats / min(_seconds(run) for _ in range(5))

    side = 8192
    left, right, product = torch.randn(3, side, side, dtype=torch.float16, device=DEVICE)
    source, target = torch.randn(2, 2**29, device=DEVICE)
    return {
        "device": torch.cuda.get_device_name(),
        "onnxruntime": onnxruntime.__version__,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        "matmul_tflops": best_rate(2 * side**3 / 1e12, lambda: torch.mm(left, right, out=product)),
        "read_gbs": best_rate(source.nbytes / 1e9, source.sum),
        "copy_gbs": best_rate(2 * source.nbytes / 1e9, lambda: target.copy_(source)),
    }
