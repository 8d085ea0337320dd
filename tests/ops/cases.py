"""The case table. A new case is one row, named for what could break. Its name seeds its data."""

from dataclasses import replace

import numpy as np

from tests.ops.inputs import CACHE_TYPES, Attention, Rotary
from tests.ops.rowwise import Activation, Norm
from tests.ops.varlen import Varlen

ROTARY_CASES = [
    Rotary("ids_3d", smoke=True),
    Rotary("ids_4d", rank=4),
    Rotary("int32_ids", id_type=np.int32),
    Rotary("start", positions="start"),
    Rotary("int32_scalar_start", positions="scalar_start", id_type=np.int32, rank=4),
    Rotary("heads_inferred_from_the_table", infer_heads=True),
    Rotary("heads_inferred_4d", infer_heads=True, rank=4),
    Rotary("interleaved", interleaved=True),
    Rotary("partial", width=32, head_size=80),
    Rotary("partial_interleaved_4d", width=16, interleaved=True, rank=4, smoke=True),
    Rotary("width_20", width=20),
    Rotary("width_24_interleaved", width=24, interleaved=True),
    Rotary("one_pair", head_size=2),
    Rotary("odd_head_size", head_size=7, width=6, smoke=True),
    Rotary("head_size_80", head_size=80, tokens=67, heads=16),
    Rotary("head_size_512", head_size=512),
    Rotary("one_token_one_head", batch=1, tokens=1, heads=1),
    Rotary("many_tokens", tokens=517, heads=8, head_size=128),
    Rotary("many_heads_one_token", tokens=1, heads=130, head_size=128, batch=3),
    Rotary("table_row_per_token", positions="tables"),
    Rotary("table_row_per_token_shared_4d", positions="shared_tables", rank=4),
    Rotary("query_and_key", heads=8, key_heads=2),
    Rotary("query_and_key_4d_partial", heads=3, key_heads=7, rank=4, width=48),
    Rotary("angles", positions="angles"),
    Rotary("angles_query_and_key_80", positions="angles", key_heads=16, heads=16, head_size=80, tokens=131, smoke=True),
    Rotary("angles_per_entry_interleaved", positions="batch_angles", interleaved=True, key_heads=1, width=22),
    Rotary("angles_shared_4d", positions="shared_angles", rank=4, key_heads=2, head_size=128),
    Rotary("misaligned", misaligned=True, key_heads=2),
]

# One shape for each regime. Options are crossed with them below.
PROMPT = Attention("prompt", new=200, past=(0, 0))
CHUNK = Attention("chunk", new=140, past=(261, 30), head_size=128)
DECODE = Attention("decode", past=(1100, 0, 130), heads=8, head_size=128)
DRAFT = Attention("draft", new=4, past=(700, 62), heads=8)  # a few tokens on a long cache: speculative decoding


def cross(name, *bases, smoke=(), **options):
    return [replace(base, name=f"{name}_{base.name}", smoke=base in smoke, **options) for base in bases]


def everywhere(name, **options):
    return cross(name, PROMPT, CHUNK, DECODE, DRAFT, **options)


SHAPE_CASES = [
    *everywhere("in_place", smoke=(PROMPT, CHUNK, DECODE, DRAFT)),
    *everywhere("separate", cache="separate", smoke=(DRAFT,)),
    *everywhere("growing", cache="growing"),
    *everywhere("packed_rotary", packed=True, rotary=0, smoke=(CHUNK, DECODE)),
    *cross("no_present", PROMPT, CHUNK, DECODE, cache="unreturned", rotary=0),
    *cross("total_is_capacity", PROMPT, CHUNK, DECODE, total_is_capacity=True, spare=900),
    *cross("misaligned", CHUNK, DECODE, misaligned=True, rotary=0, smoke=(CHUNK,)),
    Attention("no_past", new=70, cache="no_past"),
    Attention("no_cache_at_all", new=150, past=(0, 0), cache="none", packed=True),
    Attention("no_cache_rotary", new=150, cache="none", rotary=0),
    Attention("encoder", new=197, past=(0, 0), cache="none", causal=False, kv_heads=4, smoke=True),
    Attention("cache_exactly_full", past=(255, 255), spare=0),
    Attention("cache_exactly_full_chunk", new=131, past=(20,), spare=0),
    Attention("right_padded", new=150, past=(0, 0, 0), real=(150, 1, 77), padded=True, rotary=0),
    Attention("right_padded_window", new=150, past=(0, 0), real=(9, 140), padded=True, window=20, cache="growing"),
    Attention("right_padded_short", new=5, past=(0, 0), real=(2, 5), padded=True),
    Attention("right_padded_encoder", new=150, past=(0, 0), real=(31, 150), padded=True, cache="none", causal=False),
    Attention("lengths_as_a_column", past=(5, 9), lengths_shape=(-1, 1)),
    Attention("lengths_as_a_row", past=(5, 9), lengths_shape=(1, -1)),
    # A dimension of size 1 has no natural stride.
    Attention("one_of_everything", heads=1, kv_heads=1, spare=0, smoke=True),
    Attention("one_of_everything_packed", heads=1, kv_heads=1, cache="growing", packed=True, head_size=128),
    Attention("one_kv_head_prompt", new=130, kv_heads=1, head_size=128),
    Attention("one_head_prompt_no_cache", new=130, heads=1, kv_heads=1, cache="none"),
    Attention("one_kv_head_long_decode", past=(8200,), heads=8, kv_heads=1, head_size=128),
    Attention("long_ragged_decode", past=(4095, 4096, 17, 2049), heads=4, kv_heads=1, rotary=0),
    Attention("many_entries_decode", past=tuple(range(0, 140, 2)), heads=8, kv_heads=4),
    Attention("more_tiles_than_processors", new=260, past=(0,) * 3, heads=16, kv_heads=4),
    Attention("long_prompt", new=1100, heads=2, kv_heads=1, head_size=128),
    Attention("short_chunk_on_a_long_cache", new=40, past=(3000,), kv_heads=1, head_size=128),
    *(Attention(f"prompt_of_{n}", new=n, head_size=128) for n in (2, 17, 64, 127, 128, 129, 257)),
    *(Attention(f"decode_at_{n}", past=(n - 1,), head_size=128) for n in (2, 64, 65, 128, 129)),
    *(
        Attention(f"draft_of_{n}", new=n, past=(2046, 125), heads=4, kv_heads=1, head_size=128, rotary=0)
        for n in (2, 3, 5, 8, 16)
    ),
    *(
        case
        for group in (1, 3, 7, 16)
        for case in cross(
            f"group_{group}", CHUNK, DECODE, DRAFT, heads=group * (1 + (group < 7)), kv_heads=1 + (group < 7)
        )
    ),
    Attention("group_71_decode", past=(300,), heads=71, kv_heads=1),
    *(
        case
        for size in (1, 4, 20, 32, 33, 64, 80, 96, 128, 160, 256, 512)
        for case in cross(
            f"head_size_{size}",
            CHUNK,
            DRAFT if size > 128 else DECODE,
            head_size=size,
            heads=2,
            kv_heads=1,
            smoke={33: (CHUNK, DECODE), 80: (CHUNK, DECODE), 256: (CHUNK, DRAFT)}.get(size, ()),
        )
    ),
    *cross(
        "head_size_512_rotary_norm", PROMPT, head_size=512, heads=2, kv_heads=1, rotary=128, norm=True, mask="holes"
    ),
    *cross("head_size_320_values_264", PROMPT, CHUNK, head_size=320, value_head_size=264, heads=1, kv_heads=1),
    Attention("head_size_512_split", new=70, past=(1500,), heads=1, kv_heads=1, head_size=512, smoke=True),
    *cross("latent_192_128", PROMPT, CHUNK, DECODE, head_size=192, value_head_size=128, rotary=64, smoke=(CHUNK,)),
    *cross("values_wider_than_keys", CHUNK, DRAFT, head_size=24, value_head_size=72, cache="growing"),
    Attention("cross_attention", new=37, new_keys=300, past=(0, 0), cache="none", causal=False),
    Attention("cross_attention_one_query", new_keys=1500, cache="no_past", causal=False),
    Attention("more_keys_than_queries", new=30, new_keys=170, past=(12, 100), rotary=0),
    Attention("fewer_keys_than_queries", new=140, new_keys=9, past=(200,), cache="growing", rotary=0),
    Attention("queries_before_the_first_key", new=200, new_keys=50, cache="none"),
    *cross("cache_only_read", PROMPT, CHUNK, DECODE, new_keys=0, rotary=0),
    *cross("cache_only_read_separate", DRAFT, new_keys=0, cache="separate"),
    *cross("cache_only_read_no_present", CHUNK, DECODE, new_keys=0, cache="unreturned"),
    Attention("query_seqlens", new=150, past=(0, 300, 77, 9), real=(150, 1, 0, 131), rotary=0, smoke=True),
    Attention("query_seqlens_draft", new=4, past=(900, 0, 5), real=(2, 0, 4), cache="separate"),
    Attention("query_seqlens_only_read", new=20, past=(50, 3), real=(7, 20), new_keys=0),
]

OPTION_CASES = [
    *everywhere("rotary", rotary=0),
    *cross("rotary_interleaved", CHUNK, DECODE, rotary=0, interleaved=True),
    *cross("rotary_partial", PROMPT, DECODE, rotary=32),
    *cross("rotary_width_20", CHUNK, DRAFT, rotary=20),
    *cross("rotary_width_24_interleaved", PROMPT, DECODE, rotary=24, interleaved=True),
    *cross("rotary_head_size_80", PROMPT, DECODE, rotary=0, head_size=80),
    *cross("position_ids", PROMPT, DECODE, rotary=0, positions="int64"),
    *cross("position_ids_int32", CHUNK, DRAFT, rotary=0, positions="int32"),
    *cross("table_row_per_token", PROMPT, DECODE, rotary=0, positions="tables", cache="growing"),
    *cross("table_row_per_token_shared", CHUNK, DRAFT, rotary=0, positions="shared_tables"),
    *cross("norm", PROMPT, DECODE, norm=True),
    *cross("norm_then_rotary", CHUNK, DRAFT, norm=True, rotary=0, packed=True, smoke=(CHUNK, DRAFT)),
    *cross("scale", PROMPT, DECODE, scale=1.0),
    *cross("scale_negative", CHUNK, DECODE, scale=-0.05),
    *cross("scale_and_softcap_zero", DRAFT, scale=0.0, softcap=0.0),
    *cross("scores_rise_past_overflow", CHUNK, DECODE, drift=(0, 120)),
    *cross("scores_fall_past_underflow", CHUNK, DRAFT, drift=(20, -120)),
    # Hopper caps by a polynomial while the largest score is well inside the cap. These enter and leave that range.
    *(
        replace(
            CHUNK, name=f"softcap_{cap}_scores_from_{first}_to_{last}", past=(900,), softcap=cap, drift=(first, last)
        )
        for cap, first, last in ((50.0, 0, 70), (50.0, 16, 16), (30.0, -2, -200), (50.0, -40, 10), (1e4, 20, 400))
    ),
    *cross("scores_all_far_below_zero", PROMPT, DECODE, drift=(-110, -110)),
    *cross("not_causal", PROMPT, CHUNK, DRAFT, causal=False),
    *everywhere("window_100", window=100, smoke=(CHUNK,)),
    *cross("window_1", PROMPT, DECODE, window=1),
    *cross("window_0_hides_all", PROMPT, DECODE, window=0),
    *cross("window_wider_than_keys", CHUNK, window=2**31 - 1),
    Attention("window_skips_tiles", new=700, window=256, heads=2, kv_heads=1, head_size=128),
    Attention("window_long_decode", past=(5000, 1000), window=1024, kv_heads=1, smoke=True),
    *everywhere("softcap", softcap=3.0),
    *cross("softcap_50", CHUNK, DECODE, softcap=50.0, smoke=(CHUNK,)),
    *(replace(CHUNK, name=f"softcap_rotary_{size}", softcap=3.0, rotary=0, head_size=size) for size in (96, 192, 256)),
    *everywhere("sinks", sinks="heads"),
    *cross("smooth_softmax", PROMPT, DECODE, sinks="smooth"),
    *cross("sinks_with_nothing_visible", PROMPT, DECODE, sinks="heads", mask="all"),
    *everywhere("bias", bias="random"),
    *cross("bias_shared_by_heads", CHUNK, DECODE, bias="random", bias_broadcast="h"),
    *cross("bias_shared_by_entries", PROMPT, DRAFT, bias="random", bias_broadcast="b", causal=False),
    *everywhere("bias_infinite", bias="infinite", bias_broadcast="bh"),
    *cross("bias_lowest_float", CHUNK, DECODE, bias="lowest", causal=False),
    *cross("bias_after_softcap", CHUNK, DRAFT, bias="infinite", softcap=2.0, sinks="heads", smoke=(CHUNK, DRAFT)),
    *everywhere("mask_left", mask="left", rotary=0, smoke=(CHUNK, DECODE)),
    *everywhere("mask_holes", mask="holes", mask_type=np.bool_, smoke=(PROMPT,)),
    *cross("mask_right", PROMPT, DECODE, mask="right", mask_type=np.int32, causal=False),
    *cross("mask_ones", CHUNK, DECODE, mask="ones"),
    *cross("mask_hides_an_entry", CHUNK, DECODE, mask="all", softcap=5.0),
    *cross("mask_and_window", CHUNK, DRAFT, mask="holes", window=70, cache="growing"),
    *cross("mask_no_cache", PROMPT, mask="holes", cache="none", causal=False),
    *cross("scores_out", DRAFT, qk_output=1, softcap=4.0, bias="random", window=300, smoke=(DRAFT,)),
    *cross("scores_out", PROMPT, qk_output=1, mask="holes", rotary=0),
    *cross("weights_out", CHUNK, DECODE, qk_output=2, sinks="heads", mask="left", total_is_capacity=True),
    Attention("sliding_decode", past=(10, 63, 64, 300), window=64, spare=0, cache="sliding", rotary=0, smoke=True),
    Attention("sliding_decode_with_slack", past=(47, 48, 56, 57, 500), window=40, spare=8, cache="sliding"),
    Attention("sliding_prompt_longer_than_cache", new=300, window=50, spare=14, cache="sliding", rotary=0),
    Attention("sliding_chunk", new=70, past=(500, 3), window=130, cache="sliding_separate", bias="random"),
    Attention(
        "sliding_query_seqlens", new=9, past=(90, 40, 2), real=(9, 0, 4), window=16, cache="sliding", mask="holes"
    ),
    Attention("sliding_only_read", past=(200, 7), window=32, cache="sliding", new_keys=0),
]

ENCODER = Attention("encoder", new=333, past=(0, 0), cache="none", causal=False, heads=2)
MASK_CASES = [
    *cross("two_sided_window", ENCODER, CHUNK, DRAFT, causal=False, left=64, right=64, smoke=(ENCODER,)),
    *cross("left_window_alone", ENCODER, DECODE, causal=False, left=0),
    *cross("right_window_alone", ENCODER, causal=False, right=7, mask="holes"),
    *cross("left_and_local_window", PROMPT, left=20, window=90, right=5),
    *cross("bidirectional_prefix", PROMPT, CHUNK, causal=False, ranges="prefix", smoke=(CHUNK,)),
    *cross("streaming_chunks", ENCODER, DRAFT, causal=False, ranges="chunks", shared_masks=True),
    *cross("key_starts", CHUNK, DECODE, ranges="starts", mask="left", smoke=(DECODE,)),
    *cross("ranges_in_no_order", ENCODER, CHUNK, DRAFT, ranges="random"),
    *everywhere("documents", segments="runs", smoke=(PROMPT,)),
    *cross("image_windows", ENCODER, segments="runs", mask_type=np.int32, head_size=80, shared_masks=True),
    *cross("segments_with_gaps", ENCODER, CHUNK, DECODE, segments="scattered", smoke=(CHUNK,)),
    *cross("image_blocks", PROMPT, CHUNK, DRAFT, segments="images", window=40, mask="left"),
    *cross("image_blocks_in_a_window", PROMPT, CHUNK, segments="images", window=40, window_bounds_images=True),
    *cross("image_blocks_with_gaps", PROMPT, DRAFT, segments="scattered_images", window=9, smoke=(DRAFT,)),
    *cross("segments_weights_out", DRAFT, segments="scattered", qk_output=2),
    *cross("segments_int8", CHUNK, DECODE, segments="images", window=30, quantised="int8"),
    *cross("relative_bias", ENCODER, CHUNK, DECODE, DRAFT, bias="relative", smoke=(ENCODER, DRAFT)),
    *cross("relative_bias_total_is_capacity", DRAFT, bias="relative", bias_broadcast="h", total_is_capacity=True),
    *cross("relative_bias_own_keys", ENCODER, bias="relative", new_keys=70),
    *cross("relative_bias_one_head_a_tile", PROMPT, CHUNK, bias="relative", heads=2, head_size=48, mask="left"),
    *cross("relative_bias_infinite", ENCODER, bias="relative_infinite", heads=2, kv_heads=2),
    *cross("relative_bias_unscaled", ENCODER, bias="relative", heads=2, kv_heads=2, scale=1.0, head_size=32),
    *cross("relative_bias_window", ENCODER, bias="relative", left=37, right=50, softcap=5.0, head_size=80),
    Attention("relative_bias_split", new=70, past=(2500, 3), real=(70, 21), heads=1, kv_heads=1, bias="relative"),
    *cross("bias_for_each_key", PROMPT, CHUNK, DRAFT, bias="random", bias_broadcast="q"),
    *cross("projection_bias", ENCODER, CHUNK, DECODE, qkv_bias=True, packed=True, smoke=(ENCODER,)),
    *cross("projection_bias_separate", ENCODER, qkv_bias=True, heads=6, value_head_size=40, mask="all"),
    *cross("projection_bias_sinks", ENCODER, qkv_bias=True, sinks="heads"),
    *cross("projection_bias_rotary", ENCODER, DRAFT, qkv_bias=True, rotary=0),
    Attention("projection_bias_few_queries", new=3, new_keys=900, cache="none", causal=False, qkv_bias=True),
    # A short tail of keys, and rows that leave warps idle.
    *(
        replace(ENCODER, name=f"encoder_{tokens}_head_size_{size}", new=tokens, head_size=size, packed=True)
        for tokens, size in ((9, 32), (65, 32), (77, 40), (144, 48), (160, 64), (257, 72), (128, 80), (530, 24))
    ),
]

TEXTS = Varlen("texts", new=200, real=(200, 0, 1, 77, 130, 16), heads=2, packed=True)
WORDS = Varlen("words", new=256, real=(3, 7, 1, 0, 12, 5), heads=6, kv_heads=6, head_size=32)
LONG_HEADS = replace(TEXTS, name="long_heads", head_size=128, heads=4)
VARLEN_CASES = [
    *cross("plain", TEXTS, WORDS, LONG_HEADS, smoke=(TEXTS, WORDS)),
    *cross("no_batch_axis", TEXTS, batch_axis=False, packed=False, value_head_size=40),
    *cross("causal", TEXTS, WORDS, LONG_HEADS, causal=True),
    *cross("projection_bias", TEXTS, WORDS, LONG_HEADS, qkv_bias=True),
    *cross("rotary_norm", TEXTS, WORDS, LONG_HEADS, rotary=0, positions="tables", norm=True, causal=True),
    *cross("rotary_by_column", TEXTS, WORDS, rotary=16, padding="holes", qkv_bias=True, smoke=(TEXTS,)),
    *cross("kept_rows_are_no_keys", TEXTS, WORDS, LONG_HEADS, mask="holes"),
    *cross("softcap_sinks", TEXTS, softcap=3.0, sinks="heads"),
    *cross("misaligned", TEXTS, misaligned=True, head_size=20),
    *(
        case
        for padding in ("right", "left", "holes")
        for case in (
            *cross(f"window_{padding}", TEXTS, WORDS, padding=padding, left=20, right=30),
            *cross(f"bias_{padding}", TEXTS, WORDS, padding=padding, bias="random"),
            *cross(f"relative_bias_{padding}", TEXTS, LONG_HEADS, padding=padding, bias="relative"),
        )
    ),
    *cross("causal_window_holes", LONG_HEADS, padding="holes", causal=True, window=50),
    *cross("ranges", TEXTS, padding="holes", ranges="chunks", smoke=(TEXTS,)),
    *cross("segments", TEXTS, WORDS, padding="left", segments="scattered"),
    Varlen("one_full_entry", new=300, real=(300,), columns=True, bias="random", bias_broadcast="q"),
    Varlen("many_short_entries", new=40, real=tuple(range(40)), head_size=32),
    Varlen("no_tokens", new=4, real=(0, 0)),
]

ROWWISE_CASES = [
    Norm("layer_norm", smoke=True),
    Norm("layer_norm_alone", residual=None, per_channel=""),
    Norm("pre_norm", shape=(3, 1024), returns_sum=True),
    Norm("rms_norm", shape=(1, 1, 4096), rms=True, per_channel="weight", returns_sum=True),
    Norm("rms_norm_one_plus_weight", rms=True, per_channel="weight", weight_offset=1.0),
    Norm("residual_shared_by_entries", residual=(1, 5, 384)),
    Norm("residual_of_lower_rank", shape=(2, 3, 4, 96), residual=(4, 96)),
    Norm("mean_far_from_zero", mean=100.0),
    Norm("many_rows", shape=(700, 768)),
    *(Norm(f"many_rows_of_{n}", shape=(1_100_000 // n, n), returns_sum=True) for n in (200, 768, 1000, 1160)),
    Norm("norm_misaligned", misaligned=True, returns_sum=True, smoke=True),
    Norm("norm_of_no_rows", shape=(1, 0, 64)),
    *(Norm(f"norm_of_{n}", shape=(3, n), returns_sum=n > 99) for n in (1, 7, 40, 333, 2056, 8200, 16_384, 40_000)),
    *(
        Norm(f"{name}_narrow_{narrow.replace(' ', '_and_')}", narrow=narrow, **options)
        for narrow in ("input", "output", "input output")
        for name, options in {
            "layer_norm": {},
            "misaligned": {"misaligned": True, "returns_sum": True, "smoke": True},
            "sum_beyond_float16": {"shape": (3, 1024), "rms": True, "residual_deviation": 1e5, "returns_sum": True},
            "shared_residual": {"shape": (2, 3, 333), "residual": (3, 333)},
            "many_rows": {"shape": (1100, 1000), "returns_sum": True},
            "three_chunks": {"shape": (2, 8200)},
            "four_chunks": {"shape": (2, 16_384), "returns_sum": True},
            "long_rows_beyond_float16": {"shape": (2, 20_001), "residual_deviation": 1e5},
        }.items()
    ),
    Norm("no_residual_narrow_output", residual=None, narrow="output"),
    *(
        Activation(name, activation=name, smoke=name == "gelu")
        for name in ("gelu", "gelu_tanh", "silu", "relu", "identity")
    ),
    *(Activation(f"{name}_far_out", activation=name, deviation=300.0) for name in ("gelu", "gelu_tanh", "silu")),
    Activation("quick_gelu", activation="silu", alpha=1.702, bias=False),
    Activation("gate_then_up", activation="silu", gated=1),
    Activation("up_then_gate", gated=2, shape=(5, 42), smoke=True),
    Activation("separate_up", activation="gelu_tanh", up=True, bias=False, shape=(100, 1000)),
    Activation("activation_of_one_row", shape=(33,)),
    Activation("activation_misaligned", misaligned=True),
    Activation("activation_of_no_rows", shape=(0, 8), gated=1),
]

QUANTISED_CASES = [
    *(
        case
        for kind in CACHE_TYPES
        for case in (
            *cross(kind, PROMPT, DECODE, quantised=kind, smoke=(DECODE,) if kind in ("int8", "fp8") else ()),
            *cross(f"{kind}_per_channel", CHUNK, DRAFT, quantised=kind, per_channel="kv", rotary=0, norm=True),
        )
    ),
    *cross("int8_keys_per_channel", DECODE, quantised="int8", per_channel="k", rotary=0, mask="left"),
    *cross("fp8_values_per_channel", CHUNK, quantised="fp8", per_channel="v", mask="holes", smoke=(CHUNK,)),
    *cross("int8_growing", CHUNK, DECODE, quantised="int8", cache="growing", packed=True),
    *cross("int4_separate", DRAFT, quantised="int4", cache="separate", rotary=0, interleaved=True, smoke=(DRAFT,)),
    *cross("int4_head_size_20", CHUNK, DECODE, quantised="int4", head_size=20, rotary=10),
    *cross("int8_head_size_80", CHUNK, DECODE, quantised="int8", head_size=80, per_channel="kv"),
    *cross("fp8_window_softcap_sinks", DRAFT, quantised="fp8", window=200, softcap=5.0, sinks="heads"),
    *cross("int8_sliding", CHUNK, DRAFT, quantised="int8", window=40, cache="sliding"),
    *cross("int8_weights_out", DRAFT, quantised="int8", qk_output=2),
]

SPARSE_CASES = [
    *everywhere("blocks_64", block=64, layouts=4, smoke=(CHUNK, DECODE)),
    *everywhere("blocks_16", block=16, layouts=2, pattern="random", smoke=(PROMPT,)),
    *cross("blocks_32", PROMPT, DRAFT, block=32, pattern="random"),
    *cross("blocks_128", CHUNK, DECODE, block=128, layouts=2, pattern="random"),
    *cross("blocks_5", PROMPT, DRAFT, block=5, layouts=2, pattern="random"),
    *cross("packed_rotary", PROMPT, DECODE, block=64, layouts=2, packed=True, rotary=0),
    *cross("rotary_partial_interleaved", CHUNK, block=32, rotary=24, interleaved=True, scale=0.2),
    *cross("growing", PROMPT, CHUNK, DECODE, block=64, layouts=4, cache="growing"),
    *cross("separate", DRAFT, block=64, cache="separate"),
    *cross("total_is_capacity", CHUNK, DECODE, block=64, layouts=2, total_is_capacity=True, spare=300),
    *everywhere("unsorted_repeated_above_diagonal", block=32, layouts=2, pattern="messy", smoke=(DRAFT,)),
    *cross("empty_block_rows", PROMPT, CHUNK, DECODE, block=64, layouts=4, pattern="empty_rows"),
    *cross("mask_left", PROMPT, DECODE, block=64, layouts=2, mask="left", rotary=0, positions="tables"),
    *cross("mask_holes", CHUNK, DRAFT, block=32, pattern="random", mask="holes"),
    *cross("no_cache", PROMPT, block=64, layouts=2, cache="none"),
    *cross("every_block", CHUNK, block=64, pattern="dense"),
    *(case for size in (20, 80, 256) for case in cross(f"head_size_{size}", CHUNK, DRAFT, block=64, head_size=size)),
    Attention("phi3_small", new=900, heads=8, kv_heads=2, head_size=128, block=64, layouts=8),
    Attention("right_padded", new=150, past=(0, 0, 0), real=(150, 1, 77), padded=True, block=16, layouts=2),
    Attention("layouts_cut_across_groups", new=70, past=(100,), heads=6, kv_heads=2, block=16, layouts=3),
    Attention("one_of_everything", heads=1, kv_heads=1, block=64, spare=0),
    Attention("long_decode", past=(6000,), heads=8, kv_heads=2, head_size=128, block=64, layouts=8),
]

MIXED = Attention("mixed", new=150, past=(0, 700, 33, 5, 260), real=(150, 1, 0, 4, 131), head_size=128)
PAGED_CASES = [
    *cross("pages_16", PROMPT, CHUNK, DECODE, DRAFT, MIXED, page=16, smoke=(DECODE, MIXED)),
    *cross("pages_64", DECODE, MIXED, page=64, packed=True, rotary=0),
    *cross("pages_256", PROMPT, DECODE, MIXED, page=256),
    *cross("no_metadata", DECODE, MIXED, page=32, metadata=False),
    *cross("loose_metadata", DECODE, MIXED, page=32, total_is_capacity=True, spare=500),
    *cross("no_cache_outputs", DECODE, MIXED, page=16, cache="unreturned"),
    *cross("separate", DRAFT, page=16, cache="separate"),
    *cross("slot_mapping", DRAFT, MIXED, page=16, slot_mapping=True, rotary=0, smoke=(DRAFT,)),
    *cross("norm_rotary_interleaved", DECODE, MIXED, page=32, norm=True, rotary=0, interleaved=True),
    *cross("table_row_per_token", DECODE, MIXED, page=16, rotary=64, positions="tables"),
    *cross("rotary_offset", DECODE, MIXED, page=32, rotary=64, rotary_offset=56),
    *cross("window_frees_pages", DECODE, MIXED, page=16, window=100),
    *cross("not_causal", MIXED, page=128, causal=False),
    *cross("not_causal_window", DRAFT, MIXED, page=16, causal=False, window=30),
    *cross("softcap_sinks", DECODE, MIXED, page=16, softcap=3.0, sinks="heads", scale=0.1),
    *(case for size in (20, 80, 256) for case in cross(f"head_size_{size}", DRAFT, MIXED, page=16, head_size=size)),
    *(case for kind in CACHE_TYPES for case in cross(kind, DECODE, MIXED, page=32, quantised=kind, rotary=0)),
    *cross("int8_per_channel", DRAFT, MIXED, page=16, quantised="int8", per_channel="kv", smoke=(MIXED,)),
    Attention("shared_prefix", new=40, past=(64, 100, 64), real=(40, 1, 3), page=16, shared_pages=4),
    Attention("prefix_written_in_the_same_call", new=32, past=(0, 32, 32), real=(32, 1, 9), page=16, shared_pages=2),
    # Entries that check a draft: each reads the tokens that those before it write, over two spans of keys.
    *(
        Attention(
            f"{count}_entries_read_each_other", past=tuple(range(300, 300 + count)), page=16, shared_pages=30, **more
        )
        for count, more in (
            (5, {"smoke": True}),
            (31, {"quantised": "int8", "rotary": 0}),
            (32, {"norm": True, "head_size": 128, "metadata": False}),
            (33, {}),
        )
    ),
    Attention("draft_reads_another_draft", new=4, past=(125, 129, 133), page=64, shared_pages=3, slot_mapping=True),
    Attention("one_of_everything", heads=1, kv_heads=1, page=16, spare=0),
]

MANY_TEXTS = Varlen("texts", new=200, real=(200, 0, 1, 77, 130, 16, 64, 199) * 8, heads=12, kv_heads=12)
MANY_ENTRIES = Attention("entries", new=200, past=(0,) * 40, heads=12, kv_heads=12, head_size=32, cache="none")
# Too slow for every CPU ISA, and only a GPU has schedules that need such sizes.
LARGE_CASES = [
    replace(CHUNK, name="caches_outgrow_l2", past=(261,), heads=5, kv_heads=5, total_is_capacity=True, spare=22_000),
    Attention("many_tiles_for_each_processor", new=390, past=(0,) * 9, heads=16, kv_heads=4, mask="left"),
    # Each block takes several tiles, among them some with no rows, no real rows or no keys.
    *cross("many_tiles_ragged", MANY_TEXTS, qkv_bias=True),
    *cross("many_tiles_relative_bias", MANY_TEXTS, bias="relative", padding="holes"),
    *cross("many_tiles_segments", MANY_ENTRIES, segments="scattered_images", window=50),
    *cross("many_tiles_ranges", MANY_ENTRIES, ranges="random", causal=False, kv_heads=4, head_size=40),
    *cross("many_tiles_no_keys", MANY_ENTRIES, mask="all", causal=False, bias="relative", head_size=80),
    *cross("many_tiles_right_padded", MANY_ENTRIES, real=tuple(range(1, 200, 5)), padded=True, cache="in_place"),
    Attention("decode_with_no_split", past=tuple(range(300)), heads=8, kv_heads=8, head_size=32),
    Attention("decode_with_the_most_splits", past=(70_000,), heads=4, kv_heads=1),
    # Enough tiles that each keeps long runs of a quantised cache to itself.
    *(
        Attention(f"{name}_in_long_runs", past=(2100, 700) * 7, heads=8, kv_heads=8, head_size=32, **options)
        for name, options in {
            "int8_rising": {"quantised": "int8", "drift": (-120, 120)},
            "int4_left_padded": {"quantised": "int4", "mask": "left", "softcap": 4.0},
            "fp8_paged_window": {"quantised": "fp8", "page": 16, "window": 1500},
        }.items()
    ),
]

CASES = {
    f"{family}-{case.name}": case
    for family, cases in {
        "rotary": ROTARY_CASES,
        "gqa": SHAPE_CASES + OPTION_CASES,
        "quantised": QUANTISED_CASES,
        "sparse": SPARSE_CASES,
        "paged": PAGED_CASES,
        "masks": MASK_CASES,
        "varlen": VARLEN_CASES,
        "rowwise": ROWWISE_CASES,
    }.items()
    for case in cases
}
