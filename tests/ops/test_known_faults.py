"""Faults that ONNX Runtime 1.32 or other implementations have, and that these operators must not share.

Its faults in refusing bad input are rows of bad_calls.py, and its use of memory is the subject of test_load.py.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops import codes, memory, reference
from tests.ops.backends import EACH_BACKEND, EACH_DEVICE, TARGETS, Run, on
from tests.ops.call import GQA, PAGED, SPARSE, Call
from tests.ops.cases import CHUNK, DECODE, ENCODER, PROMPT
from tests.ops.inputs import Attention, Draw, Rotary, emptied, prepared
from tests.ops.tolerance import FP16, assert_matches

FAULTS = [
    Attention("sparse_ragged_prompt", new=40, past=(0, 0), real=(40, 17), padded=True, block=16),
    Attention("sparse_ragged_decode", past=(90, 20), block=16),
    Attention("sparse_total_above_every_length", new=3, past=(40,), block=16, total_is_capacity=True, spare=60),
    Attention("sparse_empty_block_row", new=70, block=16, pattern="empty_rows"),
    Attention("sparse_separate_buffers", past=(40,), block=16, cache="separate"),
    Attention("sparse_head_size_4", new=40, block=16, head_size=4),
    Attention("sparse_rotary_width_20", new=40, block=16, head_size=20, rotary=0),
    Attention("head_size_4", new=9, head_size=4),
    Attention("rotary_width_24", new=9, rotary=24),
    Attention("hidden_row_with_softcap", new=9, bias="infinite", softcap=20.0),
    Attention("left_padding", new=20, past=(0, 0, 0), mask="left"),
    Attention("past_without_present", past=(30,), cache="unreturned"),
    Attention("first_prompt_position_ids", new=9, past=(0, 0), spare=0, rotary=0, positions="int64"),
    Attention("batched_continued_prefill", new=5, past=(30, 11)),
    Attention("norm_with_two_kinds_of_float8_scale", past=(30,), norm=True, quantised="fp8", per_channel="k"),
    Attention("first_prompt_attends_to_quantised_keys", new=40, quantised="int4"),
    Attention("scores_beside_a_bias", new=9, bias="random", qk_output=1),
]


@on(TARGETS)
@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_call_that_others_get_wrong(case, target):
    target.check(*prepared(case, target.dtype))


@on(EACH_DEVICE)
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0), (0, 0)])
@pytest.mark.parametrize(
    "case",
    [
        Rotary("rotary", tokens=3, heads=4, key_heads=1),
        Attention("gqa", new=3, past=(70, 9), kv_heads=1, rotary=0, poison=False, qk_output=1, mask="holes"),
        Attention("sparse", new=3, past=(70, 9), kv_heads=1, block=16, poison=False),
        Attention("paged", new=3, past=(70, 9), page=16, poison=False),
    ],
    ids=lambda case: case.name,
)
def test_empty_input_gives_empty_output(case, batch, tokens, target):
    results = target.check(emptied(case.call(target.dtype), batch, tokens))
    assert results["output"].size == 0


@on(TARGETS)
@pytest.mark.parametrize("options", [{}, {"block": 32}, {"page": 16}], ids=[GQA, SPARSE, PAGED])
@pytest.mark.parametrize("base", [PROMPT, DECODE], ids=lambda case: case.name)
def test_packed_equals_separate_in_the_output_and_both_caches(base, options, target):
    case = replace(base, rotary=0, poison=False, **options)
    call, expected = prepared(case, target.dtype)
    separate = target.check(call, expected)
    packed = Run(target, replace(case, packed=True).call(target.dtype), expected).execute()
    assert [name for name in separate if not np.array_equal(separate[name], packed[name])] == []


@on(EACH_BACKEND)
@pytest.mark.parametrize("base", [CHUNK, DECODE], ids=lambda case: case.name)
def test_paged_equals_contiguous_on_shuffled_pages(base, target):
    case = replace(base, rotary=0, spare=-(max(base.past) + base.new) % 32)
    call, expected = prepared(case, target.dtype)
    table = np.random.default_rng(0).permutation(case.batch * case.capacity // 32).astype(np.int32)
    inputs = {name: np.concatenate(call.inputs[name]) for name in ("query", "key", "value")}
    for paged, past in (("key_cache", "past_key"), ("value_cache", "past_value")):
        inputs[paged] = call.inputs[past].swapaxes(1, 2).reshape(len(table), 32, case.kv_heads, -1)[table.argsort()]
    inputs |= {name: call.inputs[name] for name in ("cos_cache", "sin_cache")}
    inputs["cumulative_sequence_length"] = np.arange(case.batch + 1, dtype=np.int32) * case.new
    inputs |= {"past_seqlens": np.array(case.past, np.int32), "block_table": table.reshape(case.batch, -1)}
    output = target.check(Call(PAGED, inputs, call.attributes, in_place=True))["output"]
    contiguous = {"output": expected["output"]}
    assert_matches(call, {"output": output.reshape(case.batch, case.new, -1)}, contiguous, target.precision)


@on(EACH_BACKEND)
def test_entries_above_the_diagonal_do_not_make_a_layout_dense(target):
    # Row r has r + 1 entries, as many as a dense row, but only the diagonal one lies in the past.
    rows, cols = np.array([[0, 1, 3, 6]], np.int32), np.array([[0, 1, 2, 2, 2, 2]], np.int32)
    call = Attention("dense_by_count", new=48, spare=0, block=16, poison=False).call(target.dtype)
    target.check(call.with_inputs(block_row_indices=rows, block_col_indices=cols))


@on(EACH_BACKEND)
def test_partial_rotation_takes_the_first_columns_of_a_full_table(target):
    target.check(Rotary("full_table").call(target.dtype).with_attributes(rotary_embedding_dim=16))


@on([target for target in TARGETS if target.precision != FP16])  # whose lowest value does not absorb a score
@pytest.mark.parametrize("base", [CHUNK, DECODE], ids=lambda case: case.name)
def test_row_of_lowest_floats_is_a_mean_as_in_softmax(base, target):
    case = replace(base, bias="lowest_rows", causal=False, new=max(base.new, 2))
    target.check(*prepared(case, target.dtype))


@on([target for target in TARGETS if target.precision != FP16])
def test_row_of_lowest_relative_biases_is_a_mean_too(target):
    target.check(*prepared(replace(ENCODER, bias="relative_lowest_rows", heads=2, kv_heads=2), target.dtype))


@on(EACH_BACKEND)
@pytest.mark.parametrize(
    ("kind", "values", "stored"),
    [
        ("int8", [0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 300, -300], [0, 2, 2, 0, -2, 127, 127, -128]),
        ("int4", [0.5, 1.5, 2.5, -0.5, -1.5, 7.5, 300, -300], [0, 2, 2, 0, -2, 7, 7, -8]),
        ("fp8", [17, 19, 2**-10, 3 * 2**-10, 464, 6e3, -6e3, 0], [16, 20, 0, 2**-8, 448, 448, -448, 0]),
        ("fp8_fnuz", [17, 19, 2**-11, 3 * 2**-11, 248, 6e3, -6e3, -1e-4], [16, 20, 0, 2**-9, 240, 240, -240, 0]),
    ],
)
def test_quantising_rounds_ties_to_even_and_saturates(kind, values, stored, target):
    call = Attention("ties", heads=1, kv_heads=1, head_size=8, spare=0, quantised=kind).call(target.dtype)
    token, scale = np.array([[values]], target.dtype) * 2, np.array([2], np.float32)
    results = target.check(call.with_inputs(key=token, value=token, k_scale=scale, v_scale=scale))
    for name in ("present_key", "present_value"):
        assert codes.decode(results[name], 8).ravel().tolist() == stored


@on(EACH_DEVICE)
@pytest.mark.timeout(300, method="thread")  # a signal would wait for the native call to return
@pytest.mark.parametrize("op", [GQA, SPARSE])
def test_hidden_tiles_cost_nothing(op, target):
    """Visiting every tile of a million tokens would outlast any test run; the visible ones take a moment."""
    tokens, tail, block = 2**20, 256, 64
    case = Attention("tail", new=tail, heads=1, kv_heads=1, head_size=8, cache="growing", poison=False)
    case = replace(case, block=block) if op == SPARSE else replace(case, window=block)

    def last(count, data):
        lengths = {"key_total_sequence_lengths": [count]} if op == SPARSE else {"seqlens_k": [count - 1]}
        if op == SPARSE:  # the diagonal
            lengths |= {"block_row_indices": [range(count // block + 1)], "block_col_indices": [range(count // block)]}
        inputs = {name: np.array(x, np.int32) for name, x in (lengths | {"total_sequence_length": count}).items()}
        return case.call(target.dtype).with_inputs(
            **inputs, **dict.fromkeys(("query", "key", "value"), data[:, -count:])
        )

    data = Draw("long", target.dtype).normal(1, tokens, 8)
    wanted = reference.evaluate(last(tail, data))["output"]
    call = last(tokens, data)
    output = target.session(call.model()).run(["output"], call.inputs)[0]
    wanted.magnitude[:, :block] = np.inf  # these saw keys before the tail
    assert_matches(call, {"output": output[:, -tail:]}, {"output": wanted}, target.precision)


@on(EACH_DEVICE)
def test_append_to_the_last_row_of_a_cache_of_over_2_to_the_32_elements(target):
    """One test for all of a device's kernels, so that parallel workers do not each take 18 GB."""
    batch, kv_heads, rows, head_size, past = 33, 2, 2**19, 128, 300
    try:  # never filled, so on the host it costs only addresses
        caches = [memory.Tensor(target.memory, (batch, kv_heads, rows, head_size), FP16.dtype) for _ in "kv"]
    except (MemoryError, RuntimeError) as error:
        pytest.skip(f"needs 18 GB: {error}")
    for backend, new in ((t, n) for t in EACH_BACKEND if t.device == target.device for n in (1, 130)):
        # Under a window, the end of a long cache gives the same answer as a short one.
        case = Attention("huge", new=new, past=(0,) * (batch - 1) + (past,), head_size=head_size, spare=0, window=200)
        call, expected = prepared(case, FP16.dtype)
        tails = [((batch - 1) * kv_heads + head + 1) * rows * head_size - case.capacity * head_size for head in (0, 1)]
        lengths = np.r_[call.inputs["seqlens_k"][:-1], rows - 1].astype(np.int32)
        long_call = call.with_inputs(seqlens_k=lengths, total_sequence_length=np.array(rows, np.int32))
        run = Run(replace(backend, precision=FP16), long_call, expected)
        for cache, which in zip(caches, ("key", "value"), strict=True):
            for head, tail in enumerate(tails):
                cache.write(call.inputs[f"past_{which}"][-1, head], tail)
            run.inputs[f"past_{which}"] = run.outputs[f"present_{which}"] = cache
        run.bind()
        run.launch()
        assert_matches(
            call, {"output": run.outputs["output"].read()}, {"output": expected["output"]}, FP16, str(backend)
        )
        for cache, name in zip(caches, ("present_key", "present_value"), strict=True):
            written = [cache.read((case.capacity, head_size), tail) for tail in tails]
            np.testing.assert_array_equal(written, expected[name].value[-1], f"{backend} {name}")
