"""Valid calls, and ways to spoil them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tests.ops.inputs import Attention, Case, Rotary
from tests.ops.rowwise import Activation, Norm
from tests.ops.varlen import Varlen

INT_MAX, INT_MIN = 2**31 - 1, -(2**31)

ROTARY = Rotary("rotary")  # 2 entries of 5 tokens, 3 heads of 64, 14 table rows
START = Rotary("start", positions="start")
ANGLES = Rotary("angles", positions="angles", key_heads=2)
CHUNK = Attention("chunk", new=3, past=(20, 7), rotary=0, poison=False)  # total 23, 26 rows, heads 4/2 of 64
LONG_CHUNK = replace(CHUNK, new=150, past=(200, 7))
OPTIONS = replace(CHUNK, positions="int64", norm=True, bias="random", sinks="heads", mask="holes")
RAGGED = replace(CHUNK, real=(3, 2))
SLIDING = replace(CHUNK, cache="sliding", window=8)
INT8 = replace(CHUNK, quantised="int8", per_channel="v")
SPARSE = Attention("sparse", new=3, past=(50, 36), block=16, layouts=2, poison=False)
LONG_SPARSE = replace(SPARSE, new=150)
PAGED = Attention("paged", new=3, past=(40, 20), page=16, rotary=0, poison=False)
LONG_PAGED = replace(PAGED, new=150)
SLOTS = replace(PAGED, slot_mapping=True)
MASKS = replace(CHUNK, ranges="chunks", segments="runs", bias="relative", qkv_bias=True)
VARLEN = Varlen("varlen", new=9, real=(4, 6), padding="holes", left=3, bias="relative", batch_axis=False)
NORM = Norm("norm", shape=(2, 5, 24), returns_sum=True)
GATED = Activation("gated", shape=(3, 16), gated=1)


def setting(name, index, value):
    def spoil(call):
        array = call.inputs[name].copy()
        array[index] = value
        return call.with_inputs(**{name: array})

    return spoil


def shaped(*shape, inputs):
    return lambda call: call.with_inputs(**{name: np.resize(call.inputs[name], shape) for name in inputs.split()})


def typed(name, dtype):
    return lambda call: call.with_inputs(**{name: call.inputs[name].astype(dtype)})


def norm_types(dtype, **others):
    def spoil(call):
        inputs = call.inputs | {"output_like": np.zeros(())}
        return call.with_inputs(**{name: array.astype(others.get(name, dtype)) for name, array in inputs.items()})

    return spoil


def without(*names):
    return lambda call: call.with_inputs(**dict.fromkeys(names))


def attributes(**changes):
    return lambda call: call.with_attributes(**changes)


def total(value):
    return setting("total_sequence_length", (), value)


@dataclass(frozen=True)
class Bad:
    case: Case
    spoil: Callable
    words: str  # each of these, split at "|", is in the message: the input, the rule and the value
    # For a value in GPU memory, which cannot be refused: which rows of `output` must be NaN, and which still right.
    nan: tuple | None = None
    right: tuple | None = None


def _shape(case, inputs, *shape):
    return Bad(case, shaped(*shape, inputs=inputs), f"{inputs.split()[0]}|must|{shape[-1] if shape else '()'}")


REFUSED = {
    "rotary_rank": _shape(ROTARY, "input", 10, 192),
    "rotary_rank_5": Bad(ROTARY, shaped(2, 3, 5, 64, 1, inputs="input"), "input|rank|5"),
    "rotary_hidden_splits_no_heads": _shape(ROTARY, "input", 2, 5, 190),
    "rotary_ids_do_not_broadcast": _shape(ROTARY, "position_ids", 1, 5),
    "rotary_ids_one_by_one": _shape(ROTARY, "position_ids", 1, 1),
    "rotary_ids_per_entry": _shape(ROTARY, "position_ids", 2),
    "rotary_ids_float": Bad(ROTARY, typed("position_ids", np.float32), "position_ids|int64|float32"),
    "rotary_no_ids": Bad(ROTARY, without("position_ids"), "position_ids|required"),
    "rotary_no_tables": Bad(ROTARY, without("cos_cache", "sin_cache"), "cos_cache|required"),
    "rotary_tables_differ": _shape(ROTARY, "sin_cache", 13, 32),
    "rotary_table_too_narrow": _shape(ROTARY, "cos_cache sin_cache", 14, 16),
    "rotary_table_type": Bad(ROTARY, typed("cos_cache", np.float64), "cos_cache|type|float64"),
    "rotary_more_tokens_than_rows": Bad(ROTARY, shaped(4, 32, inputs="cos_cache sin_cache"), "cos_cache|rows|4"),
    "rotary_ids_and_token_tables": Bad(ROTARY, shaped(2, 5, 32, inputs="cos_cache sin_cache"), "position_ids|absent"),
    "rotary_odd_width": Bad(ROTARY, attributes(rotary_embedding_dim=31), "rotary_embedding_dim|even|31"),
    "rotary_wider_than_head": Bad(ROTARY, attributes(rotary_embedding_dim=66), "rotary_embedding_dim|head size|66"),
    "rotary_width_without_heads": Bad(ROTARY, attributes(rotary_embedding_dim=64, num_heads=0), "num_heads|required"),
    "angles_tokens": _shape(ANGLES, "angles", 4, 32),
    "angles_half_precision": Bad(ANGLES, typed("angles", np.float16), "angles|float32|float16"),
    "angles_key_tokens": _shape(ANGLES, "key", 2, 4, 128),
    "angles_key_hidden": _shape(ANGLES, "key", 2, 5, 100),
    "angles_key_without_output": Bad(ANGLES, lambda call: replace(call, outputs=("output",)), "key_output|absent"),
    "no_head_count": Bad(CHUNK, attributes(num_heads=None), "num_heads|required"),
    "no_kv_heads": Bad(CHUNK, attributes(kv_num_heads=0), "kv_num_heads|must|0"),
    "heads_do_not_divide": Bad(CHUNK, attributes(num_heads=5), "num_heads (5)|multiple|kv_num_heads (2)"),
    "float_attribute_given_as_int": Bad(CHUNK, attributes(scale=1), "scale|float"),
    "int_attribute_given_as_float": Bad(CHUNK, attributes(local_window_size=8.0), "local_window_size|integer"),
    "scale_not_finite": Bad(CHUNK, attributes(scale=float("inf")), "scale|finite|inf"),
    "attribute_of_another_operator": Bad(CHUNK, attributes(is_causal=0), "is_causal|not supported"),
    "window_without_causality": Bad(CHUNK, attributes(causal=0, local_window_size=4), "local_window_size|causal|4"),
    "query_rank": _shape(CHUNK, "query", 6, 256),
    "query_hidden": _shape(CHUNK, "query", 2, 3, 255),
    "head_size_past_the_limit": Bad(CHUNK, shaped(2, 3, 4 * 513, inputs="query"), "query|512|513"),
    "packed_hidden": _shape(replace(CHUNK, packed=True), "query", 2, 3, 500),
    "key_batch": _shape(CHUNK, "key", 1, 3, 128),
    "key_hidden": _shape(CHUNK, "key", 2, 3, 64),
    "value_tokens": _shape(CHUNK, "value", 2, 2, 128),
    "key_type": Bad(CHUNK, typed("key", np.float64), "key|type|float64"),
    "key_without_value": Bad(CHUNK, without("value"), "value|absent"),
    "past_key_heads": _shape(CHUNK, "past_key", 2, 4, 26, 64),
    "past_key_rank": _shape(CHUNK, "past_key", 4, 26, 64),
    "past_value_rows": _shape(CHUNK, "past_value", 2, 2, 25, 64),
    "past_key_without_value": Bad(replace(CHUNK, cache="separate"), without("past_value"), "past_value|absent"),
    "seqlens_count": _shape(CHUNK, "seqlens_k", 3),
    "seqlens_scalar": _shape(replace(CHUNK, past=(5,)), "seqlens_k"),
    "seqlens_int64": Bad(CHUNK, typed("seqlens_k", np.int64), "seqlens_k|int32|int64"),
    "total_two_values": _shape(CHUNK, "total_sequence_length", 2),
    "total_zero": Bad(CHUNK, total(0), "total_sequence_length|must|0"),
    "total_negative": Bad(CHUNK, total(INT_MIN), f"total_sequence_length|must|{INT_MIN}"),
    "total_past_the_limit": Bad(replace(RAGGED, rotary=None), total(INT_MAX), f"total_sequence_length|must|{INT_MAX}"),
    "total_neither_fits_nor_grows": Bad(CHUNK, total(27), "total_sequence_length|26 rows|27"),
    "total_below_the_chunk": Bad(CHUNK, total(2), "total_sequence_length|3 new tokens|2"),
    "no_tables": Bad(CHUNK, without("cos_cache", "sin_cache"), "cos_cache|do_rotary"),
    "tables_too_short": Bad(CHUNK, shaped(22, 32, inputs="cos_cache sin_cache"), "cos_cache|23|22"),
    "tables_too_wide": _shape(CHUNK, "cos_cache sin_cache", 23, 33),
    "token_tables_tokens": _shape(CHUNK, "cos_cache sin_cache", 2, 4, 32),
    "position_ids_shape": _shape(OPTIONS, "position_ids", 2, 4),
    "bias_keys": _shape(OPTIONS, "attention_bias", 2, 4, 3, 22),
    "bias_queries": _shape(OPTIONS, "attention_bias", 2, 4, 2, 23),
    "bias_heads": _shape(OPTIONS, "attention_bias", 2, 2, 3, 23),
    "bias_bool": Bad(OPTIONS, typed("attention_bias", bool), "attention_bias|type|bool"),
    "sinks_count": _shape(OPTIONS, "head_sink", 2),
    "norm_width": _shape(OPTIONS, "k_norm_weight", 63),
    "one_norm_only": Bad(OPTIONS, without("k_norm_weight"), "k_norm_weight|absent"),
    "mask_too_narrow": _shape(OPTIONS, "key_mask", 2, 22),
    "mask_batch": _shape(OPTIONS, "key_mask", 1, 26),
    "mask_float": Bad(OPTIONS, typed("key_mask", np.float32), "key_mask|type|float32"),
    "scores_not_asked_for": Bad(replace(CHUNK, qk_output=1), attributes(qk_output=0), "qk_output|1 or 2|0"),
    "query_seqlens_count": _shape(RAGGED, "query_seqlens", 1),
    "query_seqlens_without_causality": Bad(RAGGED, attributes(causal=0), "query_seqlens|causal"),
    "sliding_without_window": Bad(SLIDING, attributes(local_window_size=-1), "local_window_size|positive|-1"),
    "sliding_cache_too_short": Bad(SLIDING, attributes(local_window_size=12), "past_key|12|11"),
    "unknown_quantisation": Bad(INT8, attributes(k_quant_type="PER_TOKEN"), "k_quant_type|PER_TENSOR|PER_TOKEN"),
    "quantised_without_saying_so": Bad(INT8, attributes(k_quant_type=None, v_quant_type=None), "past_key|int8"),
    "bit_width_of_another_type": Bad(INT8, attributes(kv_cache_bit_width=4), "kv_cache_bit_width|int8|4"),
    "no_scale": Bad(INT8, without("k_scale"), "k_scale|required"),
    "tensor_scale_count": _shape(INT8, "k_scale", 2),
    "channel_scale_count": _shape(INT8, "v_scale", 64),
    "sparse_heads_do_not_divide": Bad(SPARSE, attributes(num_heads=5), "num_heads (5)|multiple|kv_num_heads (2)"),
    "sparse_no_block_size": Bad(SPARSE, attributes(sparse_block_size=None), "sparse_block_size|required"),
    "sparse_block_size_zero": Bad(SPARSE, attributes(sparse_block_size=0), "sparse_block_size|must|0"),
    "sparse_window": Bad(SPARSE, attributes(local_window_size=4), "local_window_size|not supported"),
    "sparse_layouts": Bad(SPARSE, shaped(3, 5, inputs="block_row_indices block_col_indices"), "num_heads (4)|(3)"),
    "sparse_layouts_differ": _shape(SPARSE, "block_col_indices", 1, 9),
    "sparse_too_few_blocks": Bad(SPARSE, shaped(2, 4, inputs="block_row_indices"), "block_row_indices|53|3 blocks"),
    "paged_query_rank": _shape(PAGED, "query", 2, 3, 256),
    "paged_page_size": Bad(PAGED, shaped(8, 24, 2, 64, inputs="key_cache value_cache"), "key_cache|power of two|24"),
    "paged_caches_differ": _shape(PAGED, "value_cache", 7, 16, 2, 64),
    "paged_table_batch": _shape(PAGED, "block_table", 1, 3),
    "paged_past_count": _shape(PAGED, "past_seqlens", 3),
    "paged_slot_count": _shape(SLOTS, "slot_mapping", 5),
    "paged_metadata_negative": Bad(PAGED, setting("attention_metadata", 1, -4), "attention_metadata|negative|-4"),
    "paged_latent": Bad(PAGED, attributes(kv_cache_layout="LATENT"), "kv_cache_layout|LATENT|not supported"),
    "paged_float4": Bad(PAGED, attributes(k_cache_dtype="float4e2m1"), "k_cache_dtype|float4e2m1|not supported"),
    "starts_count": _shape(MASKS, "key_starts", 2, 4),
    "ends_float": Bad(MASKS, typed("key_ends", np.float32), "key_ends|int32|float32"),
    "query_segments_alone": Bad(MASKS, without("key_segments"), "key_segments|absent"),
    "key_segments_too_narrow": _shape(MASKS, "key_segments", 2, 22),
    "segment_types_differ": Bad(MASKS, typed("key_segments", np.int32), "key_segments|int64|int32"),
    "union_without_segments": Bad(CHUNK, attributes(segment_union=1), "query_segments|required|segment_union"),
    "relative_bias_width": _shape(MASKS, "relative_bias", 4, 24),
    "two_biases": Bad(MASKS, lambda c: c.with_inputs(attention_bias=c.inputs["key"]), "attention_bias|absent"),
    "projection_bias_width": _shape(MASKS, "qkv_bias", 256),
    "sliding_with_a_left_window": Bad(SLIDING, attributes(left_window_size=2), "sliding_window_cache|left_window_size"),
    "mask_narrower_than_the_keys": Bad(
        replace(CHUNK, cache="separate"), attributes(exact_total=1), "attention mask|26 rows|3 new tokens|23"
    ),
    "varlen_batch_of_two": _shape(VARLEN, "query", 2, 5, 256),
    "varlen_positions_count": _shape(VARLEN, "token_positions", 9),
    "varlen_relative_bias_width": _shape(VARLEN, "relative_bias", 4, 18),
    "norm_scalar": _shape(NORM, "input"),
    "norm_residual_rows": _shape(NORM, "residual", 2, 1, 24),
    "norm_narrow_residual": Bad(NORM, norm_types(np.float32, residual=np.float16), "residual|type of input|float16"),
    "norm_wide_output": Bad(NORM, norm_types(np.float16, output_like=np.float32), "output_like|float16|float32"),
    "norm_narrow_vectors": Bad(NORM, norm_types(np.float16, residual=np.float32), "bias|type float32|float16"),
    "norm_weight_width": _shape(NORM, "weight", 23),
    "norm_epsilon": Bad(NORM, attributes(epsilon=-1.0), "epsilon|negative|-1"),
    "unknown_activation": Bad(GATED, attributes(activation="mish"), "activation|gelu|mish"),
    "gated_odd_width": Bad(GATED, lambda c: c.with_inputs(input=c.inputs["input"][:, 1:], bias=None), "input|even|15"),
    "gated_with_up": Bad(GATED, lambda c: c.with_inputs(up=c.inputs["input"]), "up|absent|gated"),
}

at = np.s_


def _value(case, name, index, value, nan, right=None):
    return Bad(case, setting(name, index, value), f"{name}|{value}", nan, right)


def _size(case):
    return f"{case.new}_tokens" + "_quantised" * bool(case.quantised)


# Each for a few new tokens and for many, which take different kernels. A paged output has its entries end to end.
BAD_VALUES = {
    **{f"rotary_id_{v}": _value(ROTARY, "position_ids", (1, 2), v, at[1, 2], at[0,]) for v in (-1, 14, 2**40)},
    **{f"rotary_start_{v}": _value(START, "position_ids", 0, v, at[:, -1]) for v in (-5, 14, 2**63 - 1)},
    **{
        f"{name}_{_size(case)}": bad
        for case in (CHUNK, LONG_CHUNK, INT8, replace(LONG_CHUNK, quantised="int8", norm=True))
        for name, bad in {
            "no_keys": _value(case, "seqlens_k", 0, -1, at[0,], at[1,]),
            "most_negative_length": _value(case, "seqlens_k", 1, INT_MIN, at[1,], at[0,]),
            "largest_length": _value(case, "seqlens_k", 1, INT_MAX, at[1,], at[0,]),
            "more_keys_than_total": _value(case, "seqlens_k", 0, case.total, at[0,], at[1,]),
            "padded_chunk": _value(case, "seqlens_k", 1, 1, at[1,], at[0,]),
            "length_of_a_growing_cache": _value(replace(case, cache="growing"), "seqlens_k", 1, 9999, at[1,], at[0,]),
            "position_id": _value(replace(case, positions="int64"), "position_ids", (0, 1), 9999, at[0, 1], at[1,]),
            "too_many_queries": _value(replace(case, real=(3, 2)), "query_seqlens", 1, 151, at[1,], at[0,]),
            "negative_queries": _value(replace(case, real=(3, 2)), "query_seqlens", 0, -1, at[0,], at[1,]),
        }.items()
    },
    **{
        f"sparse_{name}_{_size(case)}": bad
        for case in (SPARSE, LONG_SPARSE)
        for name, bad in {
            "length": _value(case, "key_total_sequence_lengths", 1, 9999, at[1,], at[0,]),
            # The first query of entry 0 is in block row 3, and head 0 has layout 0.
            "offset_too_large": _value(case, "block_row_indices", (0, 4), INT_MAX, at[0, 0, :64]),
            "offset_negative": _value(case, "block_row_indices", (0, 3), -7, at[0, 0, :64]),
            "column_too_large": _value(case, "block_col_indices", (0, 6), 9999, at[0, 0, :64]),
            "column_negative": _value(case, "block_col_indices", (0, 6), -3, at[0, 0, :64]),
        }.items()
    },
    **{
        f"paged_{name}_{_size(case)}": bad
        for case in (PAGED, LONG_PAGED, replace(LONG_PAGED, quantised="fp8", norm=True))
        for first, second in [(at[: case.new,], at[case.new :,])]
        for name, bad in {
            "negative_past": _value(case, "past_seqlens", 0, -1, first, second),
            "past_beyond_the_table": _value(case, "past_seqlens", 1, INT_MAX, second, first),
            "unmapped_page": _value(case, "block_table", (0, 1), -1, first, second),
            "page_out_of_range": _value(case, "block_table", (1, 0), INT_MAX, second, first),
            "unmapped_new_page": _value(case, "block_table", (1, 1), 9999, second, first),
            "running_sum": _value(case, "cumulative_sequence_length", 2, 9999, second),
            "slot": _value(replace(case, slot_mapping=True), "slot_mapping", 1, 99999, at[1,], second),
        }.items()
    },
    **{
        f"mask_holds_2_{_size(case)}": Bad(
            replace(case, mask="ones"),
            lambda call: setting("key_mask", (1, 4), 2)(call).with_attributes(binary_key_mask=1),
            "key_mask|only 0 and 1|2",
            at[1,],
            at[0,],
        )
        for case in (CHUNK, LONG_CHUNK, replace(LONG_CHUNK, head_size=128))
    },
    **{
        f"varlen_running_sum_{tokens}_tokens_of_{size}": _value(
            Varlen("varlen", new=tokens, real=(tokens, tokens), head_size=size, batch_axis=False),
            *("cumulative_sequence_length", 2, 9999, at[tokens:,], at[:tokens,]),
        )
        for tokens, size in ((3, 64), (150, 64), (150, 128))
    },
}

# A GPU cannot tell these from valid values without reading them on the host.
REFUSED_ON_THE_HOST = {
    # Its first tokens are valid, and a GPU rotates them from the new start.
    "rotary_start_10": _value(START, "position_ids", 0, 10, at[:, -1]),
    "positions_do_not_rise": Bad(VARLEN, setting("token_positions", 1, -1), "token_positions[1]|rise|-1"),
    "position_past_the_padding": Bad(VARLEN, setting("token_positions", 9, 9), "token_positions[9]|below|9"),
    "scale_zero": Bad(INT8, setting("k_scale", 0, 0), "k_scale|positive|0"),
    "scale_nan": Bad(INT8, setting("v_scale", (0, 1, 0, 3), np.nan), "v_scale|finite|nan"),
    "sparse_first_offset": Bad(SPARSE, setting("block_row_indices", (1, 0), 1), "block_row_indices|must be 0|1"),
}
