"""Measures one row: our operator beside ONNX Runtime's and the unfused graph, once each gave the right answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ort_attention.bench import graphs, machine
from ort_attention.bench.chain import ORT_DOMAIN, Chain
from ort_attention.bench.shapes import Shape
from ort_attention.bench.timing import Timing, seconds_of, take_turns
from ort_attention.bench.workloads import Workload
from ort_attention.errors import describe_error
from ort_attention.graph.domain import DOMAIN

_MAX_COPIES = 128
_MAX_UNFUSED_SCORES = 1 << 28  # a few float32 tensors of this size are alive at once
_FEW_BYTES = 1 << 20  # a call that reads less is bound by its overhead, and has no limit worth stating
_MEMORY_BOUND_INTENSITY = 16  # FLOPs to a byte

Sampler = Callable[[], float]  # the seconds of one call
# Takes a workload and a number of threads, and checks its own answer before it returns.
Contender = Callable[[Workload, int], Sampler]


@dataclass(frozen=True)
class Result:
    shape: Shape
    threads: int
    timings: dict[str, Timing]  # of one call: "ours", each peer that ran, and the same work at the "limit"
    absent: dict[str, str]  # why a peer did not run

    @property
    def ratios(self) -> dict[str, float]:
        """Our speed-up over each peer, and our share of the limit."""
        ours = self.timings["ours"].milliseconds
        return {name: timing.milliseconds / ours for name, timing in self.timings.items() if name != "ours"}

    @property
    def limit(self) -> dict[str, Any] | None:
        if not (found := _limit_of(self.shape)):
            return None
        bound, work = found
        rate = work / self.timings["limit"].milliseconds / 1e6
        return {"bound": bound, "rate": rate, "unit": "GFLOP/s" if bound == "fma" else "GB/s"}


def _limit_of(shape: Shape) -> tuple[str, float] | None:
    """Which of the machine's limits applies, and the call's work in its unit."""
    if shape.causal and shape.bytes_read() < _FEW_BYTES:
        return None
    if shape.rotary:
        return "copy", shape.bytes_read()
    return ("read", shape.bytes_read()) if _is_memory_bound(shape) else ("fma", shape.flops())


def _is_memory_bound(shape: Shape) -> bool:
    return shape.new == 1 or shape.flops() < _MEMORY_BOUND_INTENSITY * shape.bytes_read()


def _copies(shape: Shape) -> int:
    if shape.rotary:
        wanted = 8 * _FEW_BYTES / shape.bytes_read()
    elif _is_memory_bound(shape) and shape.bytes_read() >= _FEW_BYTES:
        # A window or a layout reads only part of each cache, but all of it takes memory.
        stored = Shape(1, shape.total, shape.batch, shape.heads, shape.kv_heads, shape.head_size).bytes_read()
        wanted = min(machine.uncached_bytes() / shape.bytes_read(), 4 * machine.uncached_bytes() / stored)
    else:
        # Few enough to stay in the processor's cache, as a model's activations do.
        query_bytes = 4 * shape.batch * shape.new * shape.heads * shape.head_size
        wanted = 8 * _FEW_BYTES / (2 * query_bytes + shape.bytes_read())
    return min(max(round(wanted), 1), _MAX_COPIES)


def _checked(chain: Chain, workload: Workload, threads: int, who: str) -> Sampler:
    chain.start(threads)
    chain.run()
    for output in (chain.outputs[0], chain.outputs[-1]):
        workload.check(output, who)
    return lambda: seconds_of(chain.run) / len(chain.outputs)


def ours(workload: Workload, threads: int) -> Sampler:
    return _checked(graphs.fused(workload, _copies(workload.shape), DOMAIN), workload, threads, "ort-attention")


def _ort(workload: Workload, threads: int) -> Sampler:
    return _checked(graphs.fused(workload, _copies(workload.shape), ORT_DOMAIN), workload, threads, "it")


def _unfused(workload: Workload, threads: int) -> Sampler:
    shape = workload.shape
    if shape.dtype != "float32" or shape.cache or shape.page:
        raise ValueError("exporters write it only for a contiguous float32 cache")
    if not shape.rotary and shape.batch * shape.heads * shape.new * shape.total > _MAX_UNFUSED_SCORES:
        raise ValueError("its scores would take over 1 GiB")
    return _checked(graphs.unfused(workload, _copies(shape)), workload, threads, "it")


def _plain(workload: Workload, threads: int) -> Sampler:
    return ours(Workload(workload.shape.plain), threads)


PEERS: dict[str, Contender] = {"ort": _ort, "unfused": _unfused, "plain": _plain}


def measure(
    shape: Shape,
    threads: int,
    peers: Mapping[str, Contender],
    seconds: float,
    pause: float = 0,
    kind: type[Workload] = Workload,
) -> Result:
    """Raises MismatchError if our answer is wrong. A peer that refuses the call, or is wrong, is left out."""
    workload, absent = kind(shape), {}
    samplers = {"ours": ours(workload, threads)}
    for name, peer in peers.items():
        if peer is not _plain or shape.plain != shape:
            try:
                samplers[name] = peer(workload, threads)
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                absent[name] = describe_error(error)
    # The limits take their turns too: on a shared host they change from one second to the next.
    if limit := _limit_of(shape):
        samplers = {"limit": partial(machine.seconds_at_limit, *limit, threads), **samplers}
    samples = take_turns(samplers, seconds, pause=pause)
    return Result(shape, threads, {name: Timing.of(each) for name, each in samples.items()}, absent)
