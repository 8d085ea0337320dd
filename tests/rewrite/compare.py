"""Runs a model before and after the rewrite. It shares nothing with the product's own verification."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

import ort_attention
from ort_attention.graph.operators import LENGTH_INPUT
from ort_attention.passes.pipeline import rewrite_model

# (past, new) tokens: a prompt, a decode step and a continued prefill.
STEPS = ((0, 9), (9, 1), (7, 4))
# Where the rewritten models run. The originals stay on the CPU.
DEVICE = os.environ.get("ORT_ATTENTION_TEST_DEVICE", "cpu")


def on_device(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), DEVICE, 0)


def open_session(model, optimize=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort_attention.register(options)
    on_cuda = DEVICE == "cuda" and "ai.ort_attention" in model.opset_imports
    provider = ("CUDAExecutionProvider", {"use_tf32": "0"}) if on_cuda else ("CPUExecutionProvider", {})
    session = onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), options, [provider], enable_fallback=0
    )
    session.disable_fallback()
    assert session.get_providers()[0] == provider[0]
    return session


def rewritten(model, **options):
    fused = model.clone()
    report = rewrite_model(fused, **options)
    is_standard = "SimplifiedLayerNormalization" not in operators(model)
    if is_standard and all(value.shape is not None for value in model.graph.outputs):
        onnx.checker.check_model(ir.to_proto(fused))
    assert [value.name for value in fused.graph.outputs] == [value.name for value in model.graph.outputs]
    assert [v.name for v in fused.graph.inputs if v.name != LENGTH_INPUT] == [v.name for v in model.graph.inputs]
    return fused, report


def operators(model):
    return [node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant"]


def decoder_feeds(model, past, new, padded=True):
    """A batch with no padding, left padding, right padding and holes."""
    random, total = np.random.default_rng(past + new), past + new
    mask = np.ones((4 if padded else 1, total), np.int64)
    mask[1:2, : total // 3] = mask[2:3, total - total // 4 :] = mask[3:4, 1::3] = 0
    feeds = {
        "input_ids": random.integers(0, 50, (len(mask), new)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past:],
    }
    for value in model.graph.inputs:
        if value.name.startswith("past"):
            shape = (len(mask), value.shape[1], past, value.shape[3] if isinstance(value.shape[3], int) else 16)
            feeds[value.name] = random.standard_normal(shape).astype(value.dtype.numpy())
    return {value.name: feeds[value.name] for value in model.graph.inputs if value.name in feeds}, mask.astype(bool)


def run(session, feeds):
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def run_in_place(session, feeds, total):
    """With caches that have spare rows, full of NaN."""
    binding, buffers, feeds = session.io_binding(), {}, dict(feeds)
    if any(each.name == LENGTH_INPUT for each in session.get_inputs()):
        feeds[LENGTH_INPUT] = np.array([total], np.int32)
        if "attention_mask" in feeds:
            feeds["attention_mask"] = np.pad(feeds["attention_mask"], ((0, 0), (0, 5)))
    for name, array in feeds.items():
        if name.startswith("past"):
            array = np.pad(array, ((0, 0), (0, 0), (0, total + 5 - array.shape[2]), (0, 0)), constant_values=np.nan)
        value = on_device(array)
        binding.bind_ortvalue_input(name, value)
        buffers[name.replace("past_key_values", "present")] = value
    names = [each.name for each in session.get_outputs()]
    for name in names:
        binding.bind_ortvalue_output(name, buffers[name]) if name in buffers else binding.bind_output(name)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    results = dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
    return {name: array[:, :, :total] if name in buffers else array for name, array in results.items()}


def assert_same_on_real_tokens(expected, actual, real, tolerance):
    for name, wanted in expected.items():
        got = actual[name]
        assert got.shape == wanted.shape, name
        if name == "logits":
            wanted, got = (each[real[:, -each.shape[1] :]] for each in (wanted, got))
        elif name.startswith("present") and wanted.shape[2] == real.shape[1]:
            wanted, got = (each.swapaxes(1, 2)[real] for each in (wanted, got))
        np.testing.assert_allclose(got, wanted, atol=tolerance * max(np.abs(wanted).max(), 1), rtol=0, err_msg=name)


def check_decoder(model, steps=STEPS, tolerance=2e-5, padded=True, **options):
    """Rewrites a copy, and compares it with a growing cache and, if the report allows, in place."""
    fused, report = rewritten(model, **options)
    before, after = open_session(model), open_session(fused)
    has_cache = any(value.name.startswith("past") for value in model.graph.inputs)
    for past, new in steps:
        past, new = (past, new) if has_cache else (0, past + new)
        feeds, real = decoder_feeds(model, past, new, padded and new < 100)
        expected = run(before, feeds)
        if not report.static_cache:
            assert_same_on_real_tokens(expected, run(after, feeds), real, tolerance)
        if report.in_place:
            assert_same_on_real_tokens(expected, run_in_place(after, feeds, past + new), real, tolerance)
    return fused, report


def check_on(model, feeds, tolerance=2e-5):
    """Rewrites a copy, and compares all of its outputs on each of `feeds`."""
    fused, report = rewritten(model)
    before, after = open_session(model), open_session(fused)
    for each in feeds:
        assert_same_on_real_tokens(
            *({f"all of {name}": array for name, array in run(s, each).items()} for s in (before, after)),
            None,
            tolerance,
        )
    return fused, report
