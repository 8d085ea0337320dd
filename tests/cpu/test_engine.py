"""What only the CPU backend does, and the case table does not reach."""

import numpy as np
import pytest

from ort_attention.bench import graphs
from ort_attention.bench.shapes import Shape
from ort_attention.bench.workloads import Workload
from ort_attention.graph.domain import DOMAIN
from tests.ops.backends import CPU_TARGETS, on
from tests.ops.call import ROTARY, Call
from tests.ops.inputs import Attention, prepared

FLOAT32_TARGETS = [target for target in CPU_TARGETS if target.dtype == np.float32]
# Decode walks its keys in streams, and sizes its tiles by the bytes of a token.
STREAM_CASES = [
    Attention("every_way_for_streams_to_end", past=tuple(range(1, 150, 3)), heads=2, kv_heads=1, head_size=256),
    Attention("streams_emptied_by_padding", past=(900, 333, 70), mask="right", causal=False, bias="random"),
    Attention("streams_emptied_by_a_layout", past=(1500, 90), block=5, pattern="random", mask="holes"),
    Attention("streams_begin_inside_pages", past=(700, 123), page=16, window=203, head_size=8),
    Attention("one_key_from_each_stream", past=(70, 2), heads=12, kv_heads=12, head_size=512, page=16),
    Attention("heads_shared_between_tasks", new=3, past=(90,), heads=50, kv_heads=50, head_size=16, page=16),
    Attention("last_row_block_of_each_head", past=(300,), heads=21, kv_heads=3, head_size=44, page=32),
]


def encoder(name, **options):
    return Attention(name, **{"causal": False, "cache": "none", "heads": 2, "kv_heads": 2} | options)


# Prefill reads float32 keys and values where they lie, and takes a short way through some biases.
PREFILL_CASES = [
    *(encoder(f"last_of_{keys}_keys_ends_the_tensor", new=20, new_keys=keys) for keys in (1, 2, 3, 5, 7, 9, 13, 129)),
    encoder("values_whole_pages_apart", new=140, heads=16, kv_heads=16),
    encoder("odd_value_channels", new=33, head_size=24, value_head_size=7),
    encoder("runs_of_short_tasks", new=19, past=(0,) * 9, heads=12, kv_heads=12, head_size=32, qkv_bias=True),
    encoder("relative_bias_by_vectors", new=75, bias="relative", mask="holes"),
    encoder("bias_for_each_key", new=75, bias="random", bias_broadcast="q", softcap=3.0),
    encoder("negative_scale", new=40, scale=-0.2),
    encoder("heads_taken_in_turn", new=19, past=(0,) * 16, heads=13, kv_heads=13, head_size=16, qkv_bias=True),
    encoder("last_tasks_halved_within_a_token", new=190, past=(0,) * 3, heads=21, kv_heads=7, head_size=16),
    encoder("two_tiles_of_whole_squares", new=40, new_keys=272),
    encoder("corners_of_a_window", new=400, left=64, right=64, head_size=24),
    encoder("corners_among_padding", new=400, left=37, right=8, mask="holes", head_size=24),
    encoder("tiles_end_with_documents", new=400, segments="runs", head_size=24),
]
# With this many rows a task has several panels, each of which begins and ends at a key tile of its own.
MANY_PANELS = {"new": 420, "heads": 32, "kv_heads": 32, "head_size": 8}
PANEL_CASES = [
    encoder("panels_follow_a_window", left=30, right=50, **MANY_PANELS),
    encoder("panels_see_only_padding", left=10, right=10, mask="left", **MANY_PANELS),
    encoder("panels_end_between_tiles", ranges="chunks", mask="holes", **MANY_PANELS),
    encoder("panels_of_documents", segments="runs", **MANY_PANELS),
]


@on(CPU_TARGETS)
@pytest.mark.parametrize("case", PREFILL_CASES, ids=lambda case: case.name)
def test_short_ways_through_prefill(case, target):
    target.check(*prepared(case, target.dtype), label=case.name)


@on(FLOAT32_TARGETS)
@pytest.mark.parametrize("case", PANEL_CASES, ids=lambda case: case.name)
def test_panels_begin_and_end_once(case, target):
    target.check(*prepared(case, target.dtype), label=case.name)


def test_the_calling_thread_keeps_its_subnormals():
    chain = graphs.fused(Workload(Shape.parse("s40 h2 d32")), 1, DOMAIN)
    chain.start(1)
    chain.run()
    assert np.float32(2**-126) / np.float32(4) > 0


@on(CPU_TARGETS)
@pytest.mark.parametrize("case", STREAM_CASES, ids=lambda case: case.name)
def test_streams_visit_each_key_once(case, target):
    target.check(*prepared(case, target.dtype), label=case.name)


@pytest.mark.parametrize(
    "text",
    [
        *("t9000 h8/1 d64", "s40 t5000 h2/1 d32", "b3 t3000 h4/2 d64 page16", "t400 page64", "s700 h6/2 d32"),
        *("noncausal b32 s32 h12 d32", "noncausal b4 s197 h12 d64 bfloat16"),
    ],
)
def test_the_pool_does_not_change_a_bit(text):
    workload, outputs = Workload(Shape.parse(text)), set()
    for threads in (1, 2, 5):
        chain = graphs.fused(workload, 1, DOMAIN)
        chain.start(threads)
        chain.run()
        workload.check(chain.outputs[0], f"{threads} threads")
        outputs.add(chain.outputs[0].tobytes())
    assert len(outputs) == 1


@on(FLOAT32_TARGETS)
def test_a_rotary_output_too_large_for_the_cache(target):
    """It is staged and written past the cache, the unrotated channels too."""
    random = np.random.default_rng(0)
    cos, sin = random.random((2, 1030, 20), np.float32)
    inputs = {"input": random.random((1, 1030, 32 * 128), np.float32), "position_ids": np.array([0])}
    attributes = {"num_heads": 32, "rotary_embedding_dim": 40}
    target.check(Call(ROTARY, inputs | {"cos_cache": cos, "sin_cache": sin}, attributes))


@on(FLOAT32_TARGETS)
def test_angles_on_both_sides_of_the_vector_range(target):
    """Each token has a power of two to itself, so that some take the vector path and the rest the C library's."""
    random = np.random.default_rng(0)
    angles = (random.uniform(-1, 1, (32, 48)) * 2.0 ** np.arange(32)[:, None]).astype(np.float32)
    target.check(Call(ROTARY, {"input": random.random((1, 32, 96), np.float32), "angles": angles}))


@on(FLOAT32_TARGETS)
@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_rotation_wider_than_any_attention_head(target, interleaved):
    random = np.random.default_rng(0)
    inputs = {"input": random.random((1, 3, 2 * 1300), np.float32), "angles": random.random((3, 613), np.float32)}
    target.check(Call(ROTARY, inputs, {"num_heads": 2, "rotary_embedding_dim": 1226, "interleaved": interleaved}))
