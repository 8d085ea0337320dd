"""What is measured on a GPU, against whom, and the target of each row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from benchmarks.masks import mask_rows
from benchmarks.rows import Goal, Mean, Row
from ort_attention.bench.shapes import Shape


def prefill(tokens: int, **options: Any) -> Shape:
    return Shape(tokens, tokens, **options)


def decode(total: int, **options: Any) -> Shape:
    return Shape(1, total, **options)


def _phase(shape: Shape) -> str:
    return "decode" if shape.new == 1 else "prefill"


_BEAT_ORT = Goal("ort", 1.0)
_TORCH = Goal("cudnn", 1.0), Goal("flash")
_PREFILL, _DECODE = prefill(4096), decode(8192, batch=8)

MEANS = [Mean("noncausal", "cudnn", 1.1), Mean("prefill", "cudnn", 1.12), Mean("decode", "cudnn", 1.12)]


def _noncausal_rows() -> list[Row]:
    calls = {
        "BERT": ["b64 s128 h12 d64", "b32 s512 h12 d64"],
        "MiniLM": ["b64 s256 h12 d32"],
        "ViT": ["b64 s197 h12 d64"],
        "Whisper": ["b4 s1500 h20 d64"],
        "UNet": ["b2 s4096 h8 d40", "b2 s4096 t77 h8 d40"],
        "Flux": ["s4608 h24 d128"],
        "video": ["s32768 h12 d128"],
    }
    rows = [
        Row("noncausal", label, Shape.parse(f"noncausal {text}"), (_BEAT_ORT, Goal("cudnn", 1.0)))
        for label, texts in calls.items()
        for text in texts
    ]
    return [*rows, Row("noncausal", "VAE", Shape.parse("noncausal s16384 h1 d512"), (Goal("ort", 1.2),))]


def _core_rows() -> list[Row]:
    prompts = prefill(1024, batch=4), _PREFILL, prefill(16384), prefill(4096, head_size=64)
    steps = decode(1024), decode(8192), decode(65536), decode(4096, batch=32), decode(32768, heads=8, kv_heads=1)
    rows = [Row("prefill", "prefill", shape, (_BEAT_ORT, *_TORCH, Goal("flash", 0.9, "sm80"))) for shape in prompts]
    for shape in steps:
        share = 0.9 if shape in steps[2:4] else None
        rows.append(Row("decode", "decode", shape, (_BEAT_ORT, *_TORCH), read_share=share))
    for new, plain in ((2, decode(32768)), (4, decode(32768)), (8, decode(32768)), (8, _DECODE)):
        rows.append(Row("draft", "draft", replace(plain, new=new), (Goal("plain", 1 / 1.3),), plain))
    gemma4 = {"heads": 8, "kv_heads": 2, "head_size": 512}
    shapes = prefill(4096, **gemma4), decode(4096, **gemma4), decode(8192, batch=8, **gemma4)
    return rows + [Row("large heads", _phase(shape), shape, (Goal("ort", 1.2),)) for shape in shapes]


def _sparse_rows() -> list[Row]:
    rows = [Row("sparse", "sparse", prefill(8192, sparse=True), (Goal("ort", 1.8),))]
    for count in (1, 8):
        shape = decode(32768, batch=8, sparse=True, most_layouts=count)
        # "Time follows the visible keys": within a quarter of dense attention over as many keys.
        goals = Goal("plain", 1 / 1.25), Goal("ort")
        keys = shape.total * shape.bytes_read() // replace(shape, sparse=False).bytes_read()
        rows.append(Row("sparse", f"sparse x{count}", shape, goals, decode(keys, batch=8)))
    return rows


def _rotary_rows() -> list[Row]:
    single, both = (Goal("copy", 0.85), Goal("ort")), (Goal("copy", 0.8), Goal("ort", 2.0))
    narrow = prefill(16384, heads=16, head_size=80, rotary=True)
    return [
        Row("rotary", "rotary", prefill(8192, rotary=True), single),
        Row("rotary", "rotary", narrow, single),
        Row("rotary", "angles q+k", replace(narrow, batch=2, query_and_key=True), both),
    ]


def _option_rows() -> list[Row]:
    rows = []
    for plain in (_PREFILL, _DECODE):
        longer = plain.total + 1024
        shapes = {
            "rotary in": replace(plain, rotary_inside=True),
            "window": replace(prefill(8192) if plain is _PREFILL else decode(32768, batch=8), window=plain.total),
            "sinks": replace(plain, sinks=True),
            "mask ones": replace(plain, left_padding=0),
            "mask left": replace(plain, new=longer if plain is _PREFILL else 1, total=longer, left_padding=1024),
            "softcap": replace(plain, softcap=50.0),
        }
        for label, shape in shapes.items():
            goals = (Goal("plain", 1 / (1.2 if shape.softcap else 1.1)),)
            rows.append(Row("options", label, shape, goals, plain, shape.flops() / plain.flops()))
        rows.append(
            Row("options", "norm, rotary", replace(plain, norm=True, rotary_inside=True), (Goal("plain"),), plain)
        )
    return rows


def _shape_rows() -> list[Row]:
    shapes = []
    for base in (prefill(2048), decode(8192, batch=4)):
        shapes += [replace(base, head_size=size) for size in (80, 96)]
        shapes.append(replace(base, heads=16, head_size=256))
        shapes += [replace(base, heads=heads, kv_heads=kv) for heads, kv in ((32, 32), (24, 8), (28, 4), (32, 2))]
    shapes += [prefill(333, batch=3), prefill(3001), Shape(500, 5003), decode(5003, batch=3)]
    return [Row("shapes", _phase(shape), shape, (_BEAT_ORT,)) for shape in shapes]


def _unfused_rows() -> list[Row]:
    rows, goals = [], (Goal("unfused", 1.0),)
    for shape in (prefill(2048), decode(8192)):
        rows.append(Row("unfused", "float32", shape, goals, dtype="float32"))
        rows.append(Row("unfused", "float32 bias", replace(shape, bias=True), goals, dtype="float32"))
        rows.append(Row("unfused", "bias", replace(shape, bias=True), goals))
    return rows


def _cache_rows() -> list[Row]:
    rows, long, wide = [], decode(32768, batch=8), decode(4096, batch=32)
    for kind, speedup in (("int8", 1.6), ("fp8", 1.6), ("int4", None)):
        rows.append(Row("quantised", kind, replace(long, cache=kind), (Goal("plain", speedup), _BEAT_ORT), long))
    for plain in (Shape(2048, 4096), Shape(64, 32768)):
        rows.append(Row("quantised", "int8", replace(plain, cache="int8"), (Goal("plain"), Goal("ort")), plain))
    goals = Goal("plain", 1 / 1.1), _BEAT_ORT
    short = decode(32768), decode(4096, batch=8)
    for page, plain in ((16, wide), (256, wide), (16, short[0]), (16, short[1]), (256, replace(wide, cache="int8"))):
        rows.append(Row("paged", f"page {page} {plain.cache}".strip(), replace(plain, page=page), goals, plain))
    rows.append(Row("paged", "page 256", replace(_PREFILL, page=256), (Goal("plain"), _BEAT_ORT), _PREFILL))
    return rows


ROWS = [
    *_noncausal_rows(),
    *mask_rows(16384, 4096),
    *_core_rows(),
    *_sparse_rows(),
    *_rotary_rows(),
    *_option_rows(),
    *_shape_rows(),
    *_unfused_rows(),
    *_cache_rows(),
]
