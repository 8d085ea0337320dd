"""A mask of a known kind leaves no tensor with a value for each query and key, not even of booleans."""

import math

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import ort_attention
from ort_attention.analysis.symbolic import Shapes
from tests.rewrite.compare import check_decoder, decoder_feeds, rewritten
from tests.rewrite.graphs import BOOL, INT64, Decoder
from tests.rewrite.test_masks import buckets, by_length, documents, image_blocks, on_both_sides, speech_chunks
from tests.rewrite.test_models import alibi_from_the_mask
from tests.rewrite.test_spellings import alibi
from tests.rewrite.test_twists import also

ARENA_BYTES = 48 << 20  # 8,192 x 8,192 booleans take 64 MiB


def image_windows(g):
    """As Qwen2.5-VL has them: between offsets, which follow from the image."""
    offsets = g.CumSum(g.Add(g.Gather(g.Gather(g.ids, 0), [0, -1] * 4), 1), 0)
    windows = g.ReduceSum(g.Cast(g.GreaterOrEqual(g.rows, offsets), to=INT64), [1], keepdims=0)
    return g.Equal(g.Unsqueeze(windows, [1]), windows)


def standard_windows(g, q, k, v):
    g.opset = 25
    return g.merge_heads(g.Attention(q, k, v, left_window_size=5, right_window_size=2))


KINDS = {
    "band": ({"rule": lambda g: g.LessOrEqual(g.Abs(g.lag()), 4)}, "window 4 left and 4 right"),
    "standard_windows": ({"attend": standard_windows}, "window 5 left and 2 right"),
    "chunks": (also(lambda g: g.Equal(g.Div(g.rows, 8), g.Div(g.columns, 8))), "key ranges"),
    "prefix": ({"rule": lambda g: g.Or(g.causal(), by_length(g))}, "key ranges"),
    "speech_chunks": ({"rule": speech_chunks}, "key ranges"),
    "documents": ({"visible": documents}, "segments"),
    "image_windows": ({"visible": image_windows}, "segments"),
    "image_blocks": ({"rule": image_blocks}, "segments"),
    "image_blocks_within_a_window": ({"rule": lambda g: g.And(image_blocks(g), g.Less(g.lag(), 5))}, "segments"),
    "types": (also(lambda g: g.Equal(*on_both_sides(g, g.Cast(g.Mod(g.ids, 2), to=BOOL)))), "segments"),
    "lengths": ({"visible": by_length}, "padding"),
    "queries_and_keys": ({"visible": lambda g: g.And(*on_both_sides(g, g.Cast(g.mask, to=BOOL)))}, "key ranges"),
    "alibi": ({"scale": lambda g, s: g.Add(s, alibi(g))}, "relative bias"),
    "alibi_from_the_mask": ({"scale": lambda g, s: g.Add(s, alibi_from_the_mask(g))}, "bias by key"),
    "buckets": ({"scale": lambda g, s: g.Add(s, buckets(g)), "visible": Decoder.padding}, "relative bias"),
}


def largest_tensor(model, tokens):
    shapes = Shapes(model.graph, model.opset_imports[""])
    sizes = {size: tokens if size.args[1] else 1 for size in shapes.free_sizes}
    assert all(size.args[0].is_graph_input() for size in sizes)
    values = (value for node in model.graph for value in node.outputs)
    return max(math.prod(shapes.evaluate(dim, sizes) for dim in shapes.dims(value)) for value in values)


@pytest.mark.parametrize("name", KINDS)
def test_tensors_grow_linearly(name):
    changes, absorbed = KINDS[name]
    fused, report = check_decoder(Decoder(has_cache=False, layers=2, **changes).model(), [(0, 1), (0, 37)])
    assert all(absorbed in layer.absorbed and "bias" not in layer.absorbed for layer in report.layers)
    for tokens in (8192, 32768):
        assert largest_tensor(fused, tokens) <= 64 * tokens


@pytest.fixture(scope="module")
def run_in_a_small_arena():
    """Our operators take their scratch from the session's allocator too."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"max_mem": ARENA_BYTES}))

    def run(model, tokens):
        options = ort_attention.register(onnxruntime.SessionOptions())
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.use_env_allocators", "1")
        session = onnxruntime.InferenceSession(
            ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(["logits"], decoder_feeds(model, 0, tokens, padded=False)[0])[0]

    return run


@pytest.mark.parametrize("name", ["band", "prefix", "image_blocks", "alibi_from_the_mask", "buckets"])
def test_a_long_text_fits_in_less_memory_than_its_mask_took(name, run_in_a_small_arena):
    model = Decoder(has_cache=False, **KINDS[name][0]).model()
    with pytest.raises(Exception, match="Available memory"):
        run_in_a_small_arena(model, 8192)
    assert np.isfinite(run_in_a_small_arena(rewritten(model)[0], 8192)).all()
