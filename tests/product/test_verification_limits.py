"""Verification passes no wrong model, refuses no right one, and keeps to its budget."""

import signal
import subprocess
import sys
import time

import onnx_ir as ir
import psutil
import pytest
from onnx import helper

import ort_attention
from ort_attention.analysis.signature import Role, Signature
from ort_attention.analysis.symbolic import Shapes
from ort_attention.files import save_model
from ort_attention.generation import calibration
from ort_attention.generation import decoder as generator
from ort_attention.graph.builder import Builder
from ort_attention.verification import budget, verify_models
from ort_attention.verification.host import hosting
from ort_attention.verification.judge import Judge
from tests.product.samples import attention_nodes, decoder, fused_decoder, text_model
from tests.rewrite.graphs import FLOAT, Graph

SLOW = """g (float[n] x) => (float[n] y) <int64 trips = {4000000000}, bool yes = {1}> {
    y = Loop(trips, yes, x) <body = step (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
        on = Identity(go)  b = Sin(a) }> }"""


def test_a_quantiser_raises_the_limit_only_of_what_it_feeds():
    text = """g (float[n] x) => (float[n] side, float[n] y) <float step = {0.1}, float gain = {%s}>
        { q = QuantizeLinear(x, step)  side = DequantizeLinear(q, step)  y = Mul(x, gain) }"""
    result = verify_models(text_model(text % "1.0"), text_model(text % "1.01"))
    assert (result.status, result.first_failure.output) == ("different", "y")


def test_the_limit_of_a_quantised_output_is_its_own_noise():
    text = """g (float[n, 500] x) => (float[n, 500] y) <float gain = {%s}>
        { z = Mul(x, gain)  q, step, zero = DynamicQuantizeLinear(z)  y = DequantizeLinear(q, step, zero) }"""
    first = text_model(text % "1.0")
    assert verify_models(first, text_model(text % "1.0005")).status == "equal"
    assert verify_models(first, text_model(text % "1.1")).status == "different"


def test_integers_of_unknown_meaning_vary():
    text = "g (int64[batch, n] kinds) => (float[batch, n] y) { x = Cast<to = 1>(kinds)  y = %s }"
    assert verify_models(text_model(text % "Identity(x)"), text_model(text % "Mul(x, x)")).status == "different"


def test_a_token_that_the_graph_looks_for_turns_up():
    text = """g (int64[batch, n] input_ids) => (float[batch, n] y) <int64 image = {%d}>
        { found = Equal(input_ids, image)  y = Cast<to = 1>(found) }"""
    assert verify_models(text_model(text % 5000), text_model(text % 5001)).status == "different"


def test_states_and_tables_are_told_from_caches():
    inputs = "float[b, 2, p, 8] past_sink_key, float[b, 16, 3] past_conv, float[1, 64, 4] cos_cache, int64[b] x_lens"
    model = text_model(f"g ({inputs}) => (float[b, 16, 3] present_conv) {{ present_conv = Relu(past_conv) }}")
    assert [entry.role for entry in Signature(model).inputs] == [Role.PAST, Role.STATE, Role.OTHER, Role.LENGTHS]


def test_sizes_come_from_the_relations_that_the_graph_proves():
    text = """g (float[2, m] a, float[2, n] b) => (float[2, m] y) { c = Concat<axis = 1>(b, b, b)  y = %s(a, c) }"""
    assert verify_models(text_model(text % "Add"), text_model(text % "Add")).status == "equal"
    assert verify_models(text_model(text % "Add"), text_model(text % "Sub")).status == "different"


def test_random_numbers_are_the_same_in_both_models():
    text = "g (float[n] x) => (float[n] y) { noise = RandomNormalLike(x)  y = %s(x, noise) }"
    assert verify_models(text_model(text % "Add"), text_model(text % "Add")).status == "equal"
    assert verify_models(text_model(text % "Add"), text_model(text % "Sub")).status == "different"


def test_an_8_bit_cache_is_judged(monkeypatch):
    options = {"kv_cache": "int8", "calibrate": [range(90)]}
    good = ort_attention.fuse(fused_decoder(), **options)
    assert [check.scope for check in good.verification.checks] == ["cache"]
    assert "decode after 19" in [check.name for check in ort_attention.verify(decoder(), good.model).checks]

    def too_low(*arguments):
        return {name: peak / 50 for name, peak in calibration.channel_peaks(*arguments).items()}

    monkeypatch.setattr("ort_attention.api.channel_peaks", too_low)
    with pytest.raises(ort_attention.MismatchError, match="calibrate on more text"):
        ort_attention.fuse(fused_decoder(), **options)


def test_the_static_cache_that_a_gpu_gets_is_verified(monkeypatch):
    def rewrite_badly(model, **options):
        attention_nodes(model)[0].attributes.add(ir.AttrFloat32("scale", 0.5))
        return rewrite_model(model, **options)

    assert generator._choose_cache(fused_decoder(), "cuda", notes := [])[1] == "static"
    rewrite_model = generator.rewrite_model
    monkeypatch.setattr(generator, "rewrite_model", rewrite_badly)
    assert generator._choose_cache(fused_decoder(), "cuda", notes)[1] == "in place"
    assert "in attention layer 0" in notes[0]


def test_unverified_is_a_warning_and_can_be_made_an_error(command, exported, tmp_path):
    arguments = ["fuse", exported, "-o", tmp_path / "out", "--verify-seconds", 0]
    refused = command(*arguments, "--require-verified")
    assert (refused.status, (tmp_path / "out").exists()) == (1, False)
    written = command(*arguments)
    assert (written.status, "unverified" in written.err, "--verify-seconds" in written.err) == (0, True, True)


def test_strict_fails_on_attention_that_no_matcher_noticed(command, tmp_path):
    model = decoder()
    softmax = next(node for node in model.graph if node.op_type == "Softmax")
    softmax.domain, softmax.op_type, model.opset_imports["other"] = "other", "FastSoftmax", 1
    save_model(model, tmp_path / "model.onnx")
    result = command("fuse", tmp_path / "model.onnx", "-o", tmp_path / "f.onnx", "--strict", "--no-verify", "--json")
    assert (result.status, result.json["left"]) == (1, 1)


def test_a_classifiers_softmax_is_no_attention():
    model = decoder()
    model.graph.outputs.append(Builder.of(model)("Softmax", model.graph.outputs[0]))
    assert not ort_attention.fuse(model, verify=False).report.left


def test_a_call_that_never_ends_is_stopped():
    result = verify_models(text_model(SLOW), text_model(SLOW), seconds=1)
    assert (result.status, "budget of 1 s" in result.notes[0]) == ("unverified", True)


def test_a_call_that_takes_too_much_memory_is_stopped(monkeypatch):
    monkeypatch.setattr(budget, "_CALL_BYTES", 32 << 20)
    model = text_model("""g (float[1] x) => (float y) <int64[1] size = {100000000}>
        { wide = Expand(x, size)  waves = Sin(wide)  y = ReduceMax<keepdims = 0>(waves) }""")
    assert "32 MiB" in verify_models(model, model).notes[0]


@pytest.mark.parametrize(
    ("line", "limit", "statistics"),
    [("0::/pod/box", "pod/memory.max", "anon"), ("4:memory:/hidden", "memory/memory.limit_in_bytes", "total_rss")],
)
def test_a_containers_memory_limit_counts(tmp_path, line, limit, statistics):
    (tmp_path / limit).parent.mkdir()
    (tmp_path / limit).write_text("1000\n")
    (tmp_path / limit).with_name("memory.stat").write_text(f"{statistics} 300\nfile 600\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    assert list(budget._room_in_cgroups(tmp_path / "cgroup", tmp_path)) == [700]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_command_and_its_worker_in_the_middle_of_a_call(tmp_path, number):
    save_model(text_model(SLOW), path := tmp_path / "slow.onnx")
    start = "import signal; signal.signal(2, signal.default_int_handler); import ort_attention.__main__"
    with psutil.Popen([sys.executable, "-c", start, "verify", path, path], stderr=subprocess.PIPE) as run:
        while not (workers := run.children()) or workers[0].cpu_times().user < 1:
            assert run.poll() is None
            time.sleep(0.05)
        run.send_signal(number)
        assert run.wait(20) in (128 + number, -number)
        assert not run.stderr.read()
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, 5)[1])


def test_a_shift_says_nothing_about_the_shape_of_what_it_is_added_to():
    model = text_model("""g (float[1, n] wave, float[1, 8, 1] shift) => (float[1, 8, t] z)
        { x = other.Spectrum(wave)  y = Add(x, shift)  z = Relu(y) }""")
    assert not Shapes(model.graph, 18).has_dims(model.graph[1].outputs[0])


def test_a_comparison_that_the_budget_cut_short_is_not_equal(command, exported, monkeypatch):
    def run_out_at_the_whole_models(judge, *arguments, **options):
        if judge.scope == "model":
            raise budget.OverBudget("the budget ran out")
        return compare(judge, *arguments, **options)

    compare = Judge.compare
    monkeypatch.setattr(Judge, "compare", run_out_at_the_whole_models)
    with pytest.warns(RuntimeWarning, match="unverified.*budget ran out"):
        result = ort_attention.fuse(exported).verification
    assert (result.status, bool(result.checks)) == ("unverified", True)
    shown = command("verify", exported, exported)
    assert (shown.status, "Equal" in shown.out, "unfinished" in shown.err) == (2, False, True)


def test_an_8_bit_cache_does_not_vouch_for_a_rewrite_that_is_unverified():
    with pytest.raises(ort_attention.MismatchError, match="unverified"):
        ort_attention.fuse(decoder(), kv_cache="int8", calibrate=[range(90)], verify_seconds=0, require_verified=True)


def test_whole_models_with_a_chaotic_output_are_compared_before_the_chaos():
    def vocoder(gain):
        g = Graph()
        hidden = g.MatMul(g.input("x", FLOAT, ["batch", "tokens", 16]), g.weight(16, 16) * gain)
        g.nodes.append(helper.make_node("MatMul", [hidden, g.constant(g.weight(16, 16))], ["phase"]))
        g.output(g.Sin(g.Mul("phase", 1e7)), "wave")
        return g.model()

    assert verify_models(vocoder(1), vocoder(1.01)).first_failure.output == "input of phase"
    rounded = verify_models(vocoder(1), vocoder(1 + 1e-6))
    assert (rounded.status, "'wave'" in rounded.notes[0]) == ("equal", True)


def test_large_models_are_loaded_in_turns(monkeypatch):
    monkeypatch.setattr("ort_attention.verification.judge._SHARED_BYTES", -1)
    first, second = (text_model(f"g (float[2, n] x) => (float[2, n] y) {{ y = {op}(x) }}") for op in ("Abs", "Relu"))
    counts = []
    with hosting() as host:
        result = verify_models(first, second, progress=lambda _: counts.append(len(host.loaded)))
    assert (result.status, max(counts)) == ("different", 1)
