"""The plugin provider in a session: what it claims, its neighbours, its memory, and how Python sets it up."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_attention
from models.decoder import DecoderConfig, build_decoder
from ort_attention import InputError
from ort_attention.files import save_model
from ort_attention.runtime import library, plugin
from tests.amd.targets import ABSENCE, IS_HIP, NEIGHBOURS, target
from tests.ops.backends import CPU_PROVIDER, CUDA_PROVIDER, Run
from tests.ops.inputs import Attention, prepared
from tests.ops.tolerance import assert_matches

DECODER = DecoderConfig(hidden=128, head_size=32)
STEP = Attention("step", past=(700, 7), rotary=0)
needs_plugin = pytest.mark.skipif(bool(ABSENCE), reason=ABSENCE or "")
beside_each = pytest.mark.parametrize("neighbour", [CPU_PROVIDER, *NEIGHBOURS])


@pytest.fixture(autouse=True)
def full_float32(monkeypatch):
    """On an NVIDIA GPU, our float32 products would otherwise use TF32."""
    monkeypatch.setenv("ORT_ATTENTION_TF32", "0")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(build_decoder(DECODER), folder / "original.onnx")
    ort_attention.fuse(folder / "original.onnx", verify=False).save(folder / "fused.onnx")
    return folder / "original.onnx", folder / "fused.onnx"


def start(model, neighbour, options=None):
    providers = [plugin.PROVIDER, (neighbour, {"use_tf32": 0} if neighbour == CUDA_PROVIDER else {})]
    return ort_attention.InferenceSession(model, options, providers, verify=False)


def generate(session, seed=0, prompt=70, steps=3):
    """The last logits of a left-padded prompt and of each step after it."""
    tokens = np.random.default_rng(seed).integers(DECODER.vocabulary, size=(2, prompt + steps))
    mask = (np.arange(prompt + steps) >= np.array([[0], [prompt // 3]])).astype(np.int64)
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    names = [value.name for value in session.get_inputs() if "past" in value.name]
    caches = [np.zeros((2, DECODER.kv_heads, 0, DECODER.head_size), np.float32)] * len(names)
    found = []
    for begin, end in zip([0, *range(prompt, prompt + steps)], range(prompt, prompt + steps + 1), strict=True):
        feeds = {"input_ids": tokens[:, begin:end], "attention_mask": mask[:, :end]}
        feeds |= {"position_ids": positions[:, begin:end], **dict(zip(names, caches, strict=True))}
        logits, *caches = session.run(None, feeds)
        found.append(logits[:, -1])
    return np.stack(found)


def assert_generates_alike(session, original, **arguments):
    expected = generate(onnxruntime.InferenceSession(original, providers=[CPU_PROVIDER]), **arguments)
    np.testing.assert_allclose(generate(session, **arguments), expected, atol=1e-4 * np.abs(expected).max())


@needs_plugin
@beside_each
def test_a_fused_model_matches_and_only_our_nodes_are_claimed(models, neighbour, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = start(models[0], neighbour, options)
    assert_generates_alike(session, models[0])

    events = [event.get("args") or {} for event in json.loads(Path(session.end_profiling()).read_text())]
    placed = {(event["op_name"], event["provider"]) for event in events if "provider" in event}
    ours = {op for op, provider in placed if provider == plugin.PROVIDER}
    others = {op for op, provider in placed if provider != plugin.PROVIDER}
    # A copy from the host that the CPU provider runs ends on the host, which the emulator would not notice.
    expected = {"GroupQueryAttention", "AddNorm", "BiasActivation", "MemcpyFromHost", "MemcpyToHost"}
    assert "GroupQueryAttention" in ours
    assert ours <= expected
    assert not others & expected
    if neighbour == CUDA_PROVIDER:
        assert ("MatMul", neighbour) in placed
        assert "MemcpyToHost" not in ours, "tensors went through the host between the two providers"


@needs_plugin
@beside_each
def test_concurrent_runs_do_not_disturb_each_other(models, neighbour):
    session = start(models[1], neighbour)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_generates_alike(session, models[0], seed=seed, prompt=9 + seed), range(8)))


@needs_plugin
@pytest.mark.parametrize("neighbour", [None, *NEIGHBOURS])
def test_a_refused_call_leaves_the_session_usable(neighbour):
    where = target(neighbour=neighbour)
    call, expected = prepared(STEP, where.dtype)
    session = where.session(call.model())
    with pytest.raises(Exception, match="GroupQueryAttention: seqlens_k"):
        Run(where, call.with_inputs(seqlens_k=np.zeros(5, np.int32)), expected, session).launch()
    where.check(call, expected, session=session)


@needs_plugin
def test_running_out_of_memory_leaves_the_session_usable(tmp_path):
    where = target()
    call, expected = prepared(Attention("prompt", new=20, cache="none"), where.dtype)
    model = call.model()
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    session = where.session(model)
    terabyte = np.memmap(tmp_path / "holes", where.dtype, "w+", shape=(1, 1 << 29, 1 << 10))
    with pytest.raises(Exception, match=r"(?i)memory|allocate"):
        session.run(None, call.inputs | {"query": terabyte})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(where.check, call, expected, session=session).result()
    where.check(call, expected, session=session)


@needs_plugin
def test_outputs_outlive_their_session_and_are_not_recycled_while_held():
    where = target()
    call, expected = prepared(Attention("prompt", new=20, cache="no_past"), where.dtype)
    session = where.session(call.model())
    run = Run(where, call, {}, session)
    run.launch()
    held = run.binding.get_outputs()
    for _ in range(3):
        Run(where, call.with_inputs(query=-call.inputs["query"]), {}, session).launch()
    del run, session
    arrays = [np.empty(value.shape(), where.dtype) for value in held]
    onnxruntime.copy_tensors(held, [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays])
    assert_matches(call, dict(zip(call.outputs, arrays, strict=True)), expected, where.precision)


@needs_plugin
def test_options_serve_a_second_session_but_not_other_providers(models):
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        assert start(models[1], CPU_PROVIDER, options).get_providers() == [plugin.PROVIDER, CPU_PROVIDER]
    with pytest.raises(InputError, match="already have other providers" if IS_HIP else "no HIP kernels"):
        ort_attention.InferenceSession(models[1], options, [plugin.MIGRAPHX_PROVIDER])
    with pytest.raises(InputError, match=r"device_id must name one of the \d GPUs that were found, but is '99'"):
        ort_attention.InferenceSession(models[1], providers=[(plugin.PROVIDER, {"device_id": 99})])


@needs_plugin
@pytest.mark.parametrize("through", ["register", "InferenceSession"])
def test_ours_goes_ahead_of_migraphx(models, through, monkeypatch, recwarn):
    """The CPU provider stands in for MIGraphX."""
    added, add = [], onnxruntime.SessionOptions.add_provider

    def add_provider(options, name, provider_options):
        added.append((name, options.has_providers()))
        add(options, CPU_PROVIDER, provider_options)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [plugin.MIGRAPHX_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime.SessionOptions, "add_provider", add_provider)
    monkeypatch.setenv("ORT_ATTENTION_LIBRARY", ort_attention.get_library_path())
    if through == "register":
        options = ort_attention.register(ort_attention.register(onnxruntime.SessionOptions()))
        session = onnxruntime.InferenceSession(models[1], options)
    else:
        session = ort_attention.InferenceSession(models[1], providers=[plugin.MIGRAPHX_PROVIDER, plugin.PROVIDER])
    assert added == [(plugin.MIGRAPHX_PROVIDER, True)]
    assert session.get_providers()[0] == plugin.PROVIDER
    assert_generates_alike(session, models[0], prompt=5)
    if through == "InferenceSession":
        assert any("MIGraphX took no part" in str(warning.message) for warning in recwarn)
        with pytest.raises(InputError, match="create a new one"):
            session.set_providers([plugin.MIGRAPHX_PROVIDER])


def test_without_hip_kernels_migraphx_is_refused(monkeypatch):
    monkeypatch.delenv("ORT_ATTENTION_LIBRARY", raising=False)
    monkeypatch.setattr(library, "_HIP_FILE", "absent.so")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [plugin.MIGRAPHX_PROVIDER, CPU_PROVIDER])
    with pytest.warns(RuntimeWarning, match="misreads it.*ORT_ATTENTION_HIP=ON"):
        ort_attention.register(onnxruntime.SessionOptions())
    for provider in (plugin.MIGRAPHX_PROVIDER, plugin.ROCM_PROVIDER):
        with pytest.raises(InputError, match="no HIP kernels"):
            ort_attention.InferenceSession(build_decoder(DECODER), providers=[provider])
