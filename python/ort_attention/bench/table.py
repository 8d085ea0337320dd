"""The calls that `bench --groups` names."""

from __future__ import annotations

from ort_attention.bench.shapes import Shape

_GROUPS = {
    "prefill": ["s512", "s2048", "s4096 h9/3 d64"],
    "decode": ["t512", "t4096", "t4096 h9/3 d64", "t16384 h8/1"],
    "sparse": ["sparse s4096 h8/2", "s3000 w256"],
    "rotary": ["rotary s2048 h32"],
    "small": ["s16", "s16 h9/3 d64", "t16 h9/3 d64", "rotary s16 h32"],
    "noncausal": [
        *("noncausal b32 s32 h12 d32", "noncausal b8 s128 h12 d64", "noncausal b4 s197 h12 d64"),
        *("noncausal s1500 h6 d64", "noncausal s4096 t77 h8 d40"),
    ],
    "types": ["s2048 bfloat16", "t4096 float16", "t4096 bfloat16"],
    "caches": ["t32768 int8", "t32768 fp8", "t32768 int4", "t32768 page16", "t32768 page256"],
    "neighbours": [
        *("s2051 h28/4", "s2049 h8/8 d80", "s2500 h12/4 d96", "s2048 h8/4 d256"),
        *("t4099 h28/4", "t5001 h32/32 d80", "t4500 h12/4 d96", "t4096 h8/4 d256"),
    ],
}
GROUPS = {name: [Shape.parse(text) for text in texts] for name, texts in _GROUPS.items()}
