"""Seeded random mixes of every option, for the combinations that nobody thought of."""

import random
from dataclasses import replace

import numpy as np

from tests.ops.inputs import CACHE_TYPES, Attention, Rotary
from tests.ops.varlen import Varlen

HEAD_SIZES = (1, 2, 7, 16, 20, 32, 48, 64, 64, 64, 64, 80, 96, 128, 128, 128, 128, 130, 192, 256)


class Dice(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, *options, otherwise=None):
        return self.choice(options) if self.chance(probability) else otherwise

    def length(self, longest):
        """Short, anywhere, or next to the edge of a tile."""
        near_edge = self.pick(16, 32, 64, 128, 256) + self.pick(-1, 0, 1)
        return min(self.pick(self.randint(1, 12), self.randint(1, longest), near_edge), longest)


def _shape(dice, name):
    kv_heads, head_size = dice.pick(1, 1, 2, 3), dice.choice(HEAD_SIZES)
    new = dice.pick(1, dice.randint(2, 8), dice.length(200), dice.length(200))
    batch, first_prompt = dice.pick(1, 1, 2, 3), dice.chance(0.3)
    case = Attention(
        name,
        new=new,
        past=tuple(0 if first_prompt else dice.length(900 if new <= 8 else 260) for _ in range(batch)),
        heads=kv_heads * dice.pick(1, 2, 3, 4, *((7, 8, 16) if new <= 8 else ())),
        kv_heads=kv_heads,
        head_size=head_size,
        packed=dice.chance(0.25),
        cache=dice.pick("in_place", "in_place", "separate", "growing"),
        spare=dice.pick(0, 1, 5, 150),
        total_is_capacity=dice.chance(0.25),
        scale=dice.maybe(0.2, 0.03, 1.0, -0.2),
        misaligned=dice.chance(0.05),
    )
    if head_size > 1 and dice.chance(0.5):
        width = dice.pick(head_size // 2, head_size // 2, dice.randint(1, head_size // 2)) * 2
        case = replace(case, rotary=width, interleaved=dice.chance(0.4))
    return case


def _real_tokens(dice, case, fewest):
    return tuple(dice.pick(case.new, dice.randint(fewest, case.new)) for _ in case.past)


def _right_padding(dice, case):
    if any(case.past) or not dice.chance(0.4):
        return case
    return replace(case, padded=True, real=_real_tokens(dice, case, 1))


def _score_options(dice, case):
    """Those that GroupQueryAttention and PagedAttention share."""
    case = replace(
        case,
        norm=dice.chance(0.2),
        softcap=dice.maybe(0.25, 2.0, 30.0),
        sinks=dice.maybe(0.25, "heads"),
        causal=dice.chance(0.8),
        window=dice.maybe(0.3, dice.length(300), otherwise=-1),
    )
    if dice.chance(0.25):
        case = replace(case, quantised=dice.choice(list(CACHE_TYPES)), per_channel=dice.pick("", "k", "v", "kv"))
    if not case.packed and dice.chance(0.15):
        case = replace(case, value_head_size=dice.choice(HEAD_SIZES))
    return case


def _lengths_and_cache(dice, case):
    kind = dice.pick("plain", "plain", "plain", "query_seqlens", "only_read", "own_keys", "sliding", "no_cache")
    if kind == "query_seqlens":
        return replace(case, real=_real_tokens(dice, case, 0), causal=True)
    if kind == "only_read":
        return replace(case, new_keys=0, packed=False, cache=dice.pick("in_place", "separate", "unreturned"))
    if kind == "own_keys":
        keys = dice.length(200)
        rotary = case.rotary if min(case.past) + keys >= case.new else None  # a negative position has no table row
        return replace(case, new_keys=keys, packed=False, rotary=rotary, rotary_offset=0)
    if kind == "sliding":
        cache, real = dice.pick("sliding", "sliding_separate"), dice.maybe(0.3, _real_tokens(dice, case, 0))
        return replace(case, cache=cache, window=dice.length(150), causal=True, total_is_capacity=False, real=real)
    if kind == "no_cache":
        case = replace(case, cache=dice.pick("none", "no_past"), past=(0,) * case.batch, quantised=None)
    elif dice.chance(0.1):
        case = replace(case, cache="unreturned")
    return _right_padding(dice, case)


def _grouped_query(dice, name):
    case = _lengths_and_cache(dice, _score_options(dice, _shape(dice, name)))
    if case.quantised and case.cache not in ("in_place", "separate", "growing"):
        case = replace(case, rotary=None, norm=False)  # the codes that attention read cannot be looked at
    return replace(
        case,
        window=case.window if case.causal else -1,
        positions=dice.maybe(0.5, "int64", "int32", "tables", "shared_tables") if not case.new_keys else None,
        sinks=case.sinks or dice.maybe(0.1, "smooth"),
        bias=dice.maybe(0.25, "random", "infinite"),
        bias_broadcast=dice.pick("", "b", "h", "bh"),
        mask=dice.maybe(0.35, "left", "right", "holes", "ones", "all"),
        mask_type=dice.pick(np.int64, np.int32, np.bool_),
        qk_output=dice.maybe(0.12, 1, 2, otherwise=0),
    )


def _mask_options(dice, case):
    """Those that GroupQueryAttention and VarlenAttention share."""
    return replace(
        case,
        left=dice.maybe(0.3, dice.length(150)),
        right=dice.maybe(0.3, dice.length(150)),
        ranges=dice.maybe(0.3, "prefix", "starts", "chunks", "random"),
        segments=dice.maybe(0.4, "runs", "scattered", "images", "scattered_images"),
        window_bounds_images=dice.chance(0.5),
        shared_masks=dice.chance(0.3),
        bias=dice.maybe(0.4, "random", "relative"),
        bias_broadcast=dice.pick("", "b", "h", "q", "bhq"),
        qkv_bias=not case.quantised and dice.chance(0.3),
    )


def _masks(dice, name):
    case = _grouped_query(dice, name)
    masked = _mask_options(dice, case)
    return replace(masked, left=None, segments=None) if case.cache.startswith("sliding") else masked


def _varlen(dice, name):
    case = _mask_options(dice, replace(_score_options(dice, _shape(dice, name)), quantised=None))
    return replace(
        Varlen(**vars(case)),
        real=tuple(dice.randint(0, case.new) for _ in range(dice.randint(1, 5))),
        window=case.window if case.causal else -1,
        padding=dice.pick("right", "left", "holes"),
        positions=dice.maybe(0.5, "tables"),
        mask=dice.maybe(0.2, "holes"),
        batch_axis=dice.chance(0.5),
    )


def _sparse(dice, name):
    case = _right_padding(dice, _shape(dice, name))
    return replace(
        case,
        block=dice.pick(4, 16, 16, 24, 32, 64, 64, 128),
        layouts=dice.choice([count for count in range(1, 9) if case.heads % count == 0]),
        pattern=dice.pick("strided", "random", "messy", "empty_rows"),
        positions=dice.maybe(0.3, "tables", "shared_tables"),
        mask=dice.maybe(0.25, "left", "holes"),
    )


def _paged(dice, name):
    case = _score_options(dice, _shape(dice, name))
    room = case.head_size - (case.rotary or case.head_size)
    return replace(
        case,
        page=dice.pick(16, 16, 32, 64, 128, 256),
        real=(case.new, *_real_tokens(dice, case, 0)[1:]),
        cache=dice.pick("in_place", "in_place", "separate", "unreturned"),
        rotary_offset=dice.randint(0, room // 8) * 8,
        slot_mapping=dice.chance(0.25),
        metadata=dice.chance(0.7),
        positions=dice.maybe(0.3, "tables"),
    )


def _rotary(dice, name):
    head_size = dice.choice(HEAD_SIZES[1:])
    whole = head_size % 2 == 0 and dice.chance(0.5)
    return Rotary(
        name,
        batch=dice.randint(1, 3),
        tokens=dice.length(70),
        heads=dice.randint(1, 9),
        head_size=head_size,
        key_heads=dice.maybe(0.5, 1, 2, 5, otherwise=0),
        rank=dice.pick(3, 4),
        width=0 if whole else 2 * dice.randint(1, head_size // 2),
        interleaved=dice.chance(0.5),
        positions=dice.pick("ids", "ids", "start", "scalar_start", "tables", "shared_tables", "angles", "batch_angles"),
        id_type=dice.pick(np.int32, np.int64),
        infer_heads=whole and dice.chance(0.5),
        misaligned=dice.chance(0.1),
    )


_FAMILIES = {
    "gqa": (_grouped_query, 200),
    "sparse": (_sparse, 50),
    "paged": (_paged, 60),
    "rotary": (_rotary, 40),
    "masks": (_masks, 50),
    "varlen": (_varlen, 40),
}


def make_mix(name):
    """Any name of the form `gqa-123` works, for a longer search than the suite's."""
    return _FAMILIES[name.partition("-")[0]][0](Dice(name), name)


MIXES = {name: make_mix(name) for family, (_, n) in _FAMILIES.items() for name in (f"{family}-{i}" for i in range(n))}
