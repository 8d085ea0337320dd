"""Memory grows linearly with the length, stays flat under load, and running out of it is survivable."""

import ctypes
import gc
import os
import re
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.ops import memory, reference
from tests.ops.backends import CPU, EACH_BACKEND, EACH_DEVICE, Run, gpu_only, on, session_options
from tests.ops.call import OUTPUTS
from tests.ops.inputs import Attention, prepared
from tests.ops.tolerance import FP16, TF32

MIB = 2**20
pytestmark = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="AddressSanitizer holds on to freed memory"
)

# The new tokens grow with the length, so that anything of the size queries x keys grows a hundredfold.
PATHS = {
    "dense": {},
    "softcap_and_sinks": {"softcap": 30.0, "sinks": "heads"},
    "window": {"window": 4096},
    "key_mask": {"mask": "holes"},
    "bias": {"bias": "random", "causal": False},
    "norm_and_rotary": {"norm": True, "rotary": 0, "packed": True},
    "no_present": {"cache": "unreturned"},
    "sliding": {"cache": "sliding", "window": 1024},
    "int8": {"quantised": "int8"},
    "sparse": {"block": 128},
    "paged": {"page": 16},
}


def long_run(target, options, tokens, make_session):
    """A call of `tokens` in all, with its outputs preallocated so that only extra memory is left to count."""
    new = tokens // (200 if "bias" in options else 40)
    head_size = 64 if target.on_gpu else 16
    case = Attention("long", new=new, past=(tokens - new,), heads=1, kv_heads=1, head_size=head_size, poison=False)
    call = replace(case, **options).call(target.dtype)
    shapes = {"output": (*call.inputs["query"].shape[:-1], head_size)} | dict.fromkeys(call.outputs[1:])
    expected = {name: shape and reference.Expected(np.broadcast_to(0.0, shape), None) for name, shape in shapes.items()}
    return Run(target, call, expected, make_session(call.model()))


@contextmanager
def no_huge_pages():
    """Linux joins sparse pages into huge ones in the background, which adds megabytes to a process at any time."""
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    prctl(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        yield
    finally:
        prctl(set_thp_disable, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@on([CPU, replace(CPU, precision=FP16)])
@pytest.mark.parametrize("path", PATHS)
def test_extra_host_memory_is_linear(path, target):
    @no_huge_pages()
    def extra(tokens):
        options = session_options()
        options.enable_cpu_mem_arena = False
        run = long_run(target, PATHS[path], tokens, lambda model: target.session(model, options))
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        except OSError:
            pytest.skip("this system cannot reset a process's peak memory")
        before = resident("VmRSS")
        run.launch()
        return resident("VmHWM") - before

    # Less than the floor hides in pages that the process already has. One byte a score would be 30 MiB or more.
    assert extra(80_000) <= 10 * max(extra(8_000), 2 * MIB)


@on(gpu_only(EACH_BACKEND) + [replace(target, precision=TF32) for target in gpu_only(EACH_DEVICE)])
@pytest.mark.parametrize("path", PATHS)
def test_extra_device_memory_is_linear(path, target):
    def fits(tokens, limit):
        arena = {"gpu_mem_limit": str(limit), "arena_extend_strategy": "kSameAsRequested"}
        try:
            long_run(target, PATHS[path], tokens, lambda model: target.session(model, **arena)).launch()
        except Exception as error:
            assert "memory" in str(error)
            return False
        return True

    needed = next(limit for limit in (MIB << shift for shift in range(1, 10)) if fits(8_000, limit))
    assert fits(80_000, 10 * needed)


@no_huge_pages()
def growth(target, repeat, count):
    """Bytes of host and of GPU memory."""
    if target.on_gpu and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("other workers change how much GPU memory is free")

    def used():
        gc.collect()
        return np.array([resident("VmRSS"), -memory.free_gpu_bytes() if target.on_gpu else 0])

    for step in range(count // 10):
        repeat(step)
    before = used()
    for step in range(count):
        repeat(step)
    return used() - before


@on(EACH_DEVICE)
def test_100_000_decode_steps_leave_memory_flat(target):
    call, expected = prepared(Attention("steps", past=(63,), heads=2, kv_heads=1, rotary=0, poison=False), target.dtype)
    run = Run(target, call, expected)

    def step(index):
        if index % 100 == 0:
            run.inputs["seqlens_k"].write(np.array([index // 100 % 64], np.int32))
        run.session.run_with_iobinding(run.binding)

    assert growth(target, step, 100_000).max() <= MIB  # the smallest allocation, leaked at each step, would be 3 MiB


@on(EACH_DEVICE)
def test_1_000_sessions_leave_memory_flat(target):
    call, expected = prepared(Attention("sessions", past=(63,), rotary=0), target.dtype)

    def sessions_of(domain):
        return growth(target, lambda _: Run(target, replace(call, domain=domain), expected).launch(), 1_000)

    # ONNX Runtime's CUDA provider itself keeps about 90 KiB for each session, with its own operator too.
    unavoidable = sessions_of("com.microsoft") if target.on_gpu else 0
    assert (sessions_of(call.domain) - unavoidable).max() <= 8 * MIB


@contextmanager
def address_space_grows_by_at_most(more):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (resident("VmSize") + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def growing_call(target, outputs, total):
    """With query_seqlens the cache grows to `total` rows, each of 512 KiB or more."""
    case = Attention("vast", past=(1,) * 4, real=(1,) * 4, heads=64, kv_heads=64, head_size=512, cache="separate")
    valid = replace(case.call(target.dtype), outputs=OUTPUTS[case.op][:outputs])
    return valid, valid.with_inputs(total_sequence_length=np.array(total, np.int32))


@on(EACH_DEVICE)
@pytest.mark.parametrize("outputs", [1, 3], ids=["for_scratch", "for_the_present"])
def test_session_survives_running_out_of_memory(outputs, target):
    valid, vast = growing_call(target, outputs, total=2048)
    session = target.session(valid.model(), **{"gpu_mem_limit": str(256 * MIB)} if target.on_gpu else {})
    run = Run(target, vast, {}, session)
    limit = nullcontext() if target.on_gpu else address_space_grows_by_at_most(256 * MIB)
    with pytest.raises(Exception, match=r"(?i)memory|alloc") as failure, limit:
        run.launch()
    assert "the device has" not in str(failure.value)
    target.check(valid, session=session)


@on(EACH_DEVICE)
@pytest.mark.parametrize("outputs", [1, 3], ids=["for_scratch", "for_the_present"])
def test_cache_larger_than_the_device_is_refused_before_it_is_asked_for(outputs, target):
    valid, vast = growing_call(target, outputs, total=2**24)
    run = Run(target, vast, expected={})
    with pytest.raises(Exception, match=f"out of memory: with total_sequence_length {2**24}, the cache takes"):
        run.launch()
    target.check(valid, session=run.session)


@on(EACH_DEVICE)
def test_scores_larger_than_the_device_are_refused_before_they_are_asked_for(target):
    case = Attention("scores", heads=1, kv_heads=1, head_size=1, cache="none", qk_output=1, poison=False)
    tokens = np.zeros((1, 2**21, 1), target.dtype)
    lengths = {"seqlens_k": np.array([2**21 - 1], np.int32), "total_sequence_length": np.array(2**21, np.int32)}
    call = case.call(target.dtype).with_inputs(query=tokens, key=tokens, value=tokens, **lengths)
    with pytest.raises(Exception, match=r"out of memory: .* output_qk takes"):
        Run(target, call, expected={}).launch()


@on(gpu_only(EACH_DEVICE))
def test_call_past_the_limit_of_a_gpu_is_refused_before_its_output_is_allocated(target):
    heads, tokens = 2**16, 2**14 + 1
    small = Attention("limit", heads=heads, kv_heads=1, head_size=1, cache="none", poison=False).call(target.dtype)
    key = np.zeros((1, tokens, 1), target.dtype)
    call = small.with_inputs(
        query=np.zeros((1, tokens, heads), target.dtype),
        key=key,
        value=key,
        total_sequence_length=np.array(tokens, np.int32),
    )
    session = target.session(call.model(), gpu_mem_limit=str(64 * MIB))
    with pytest.raises(Exception, match=f"at most 2\\^30, but are {tokens} times {heads}"):
        Run(target, call, {}, session).launch()
