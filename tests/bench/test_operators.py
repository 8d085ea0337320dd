import numpy as np
import pytest

from ort_attention import _native
from ort_attention.bench import graphs, machine, operators
from ort_attention.bench.shapes import Shape
from ort_attention.bench.table import GROUPS
from ort_attention.bench.workloads import Workload
from ort_attention.errors import InputError, MismatchError


def test_every_row_reads_back_from_its_name():
    for shape in (shape for shapes in GROUPS.values() for shape in shapes):
        assert Shape.parse(str(shape)) == shape


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("s8 x3", "unknown word 'x3'"),
        ("s0", "unknown word 's0'"),
        ("h4/2", "needs a length"),
        ("s9 t8", "s must be at most t"),
        ("s8 h5/2", "multiple of the KV heads"),
        ("t8 page24", "power of two"),
        ("rotary s8 d7", "must be even"),
        ("sparse s8 w4", "take no window"),
        ("noncausal s8 int8", "takes no other kind"),
        ("s999999999", "must fit in 8 GiB"),
    ],
)
def test_a_bad_shape_is_explained(text, complaint):
    with pytest.raises(InputError, match=complaint):
        Shape.parse(text)


@pytest.mark.parametrize("text", ["b2 s70 t90 h4/2 d8", "s300 h4/2 d8 w17", "sparse s1500 h8/2 d8", "noncausal s9 t7"])
def test_flops_count_the_visible_scores(text):
    shape = Shape.parse(text)
    visible = shape.visible(np.arange(shape.new))
    scores = shape.batch * visible.sum() * shape.heads / len(visible)
    assert shape.flops() == pytest.approx(4 * shape.head_size * scores)


@pytest.mark.parametrize(
    ("text", "peers"),
    [
        ("s40 h4/2 d16", {"ort", "unfused"}),
        ("b2 t70 h4/2 d16 w9", {"ort", "unfused", "plain"}),
        ("sparse s1200 h2/1 d16", {"ort", "unfused"}),
        ("noncausal b2 s40 t9 h4 d16", {"ort", "unfused"}),
        ("rotary s5 t9 h3 d16", {"ort", "unfused"}),
        ("s40 h4/2 d16 bfloat16", {"plain"}),
        ("t70 h4/2 d16 fp8 float16", {"plain"}),
        ("b2 s3 t70 h4/2 d16 page16 int4", {"plain"}),
    ],
)
def test_each_contender_passes_the_check_and_is_timed(text, peers, monkeypatch):
    monkeypatch.setattr(operators, "_MAX_COPIES", 2)
    result = operators.measure(Shape.parse(text), 1, operators.PEERS, seconds=0)
    assert set(result.ratios) >= peers
    assert all(ratio > 0 for ratio in result.ratios.values())
    assert not set(result.absent) & set(result.ratios)


def test_a_wrong_answer_is_never_timed(monkeypatch):
    def forget_a_key(self, cache):
        past = cache.copy()
        past[:, :, 5] = 0
        return past

    monkeypatch.setattr(Workload, "past", forget_a_key)
    with pytest.raises(MismatchError, match="ort-attention gives a wrong answer"):
        operators.measure(Shape.parse("t70 h4/2 d16"), 1, {}, seconds=0)


def test_a_wrong_peer_is_left_out(monkeypatch):
    monkeypatch.setattr(graphs, "_unfused_rotary", lambda chain, _: lambda query: chain.add("Neg", query))
    result = operators.measure(Shape.parse("rotary s4 h2 d16"), 1, {"unfused": operators.PEERS["unfused"]}, seconds=0)
    assert "wrong answer" in result.absent["unfused"]
    assert result.ratios == {}


def test_the_table_has_speed_ups_and_no_target(command):
    out = command("bench", "--shape", "s16 h4/2 d16", "--threads", 1, "--seconds", 0).out
    assert out.splitlines()[2].split() == ["1", "thread", "ours", "ORT", "unfused", "limit"]
    assert out.count("x)") == 2


def test_json_and_plot(command, tmp_path):
    arguments = "--shape", "s16 h4/2 d16", "--threads", 1, 2, "--seconds", 0, "--plot", tmp_path / "speed.svg"
    results = command("bench", *arguments, "--json").json["results"]
    assert [(entry["shape"], entry["threads"]) for entry in results] == [("prefill s16 h4/2 d16", n) for n in (1, 2)]
    timings = results[0]["timings"]
    assert results[0]["ratios"]["ort"] == timings["ort"]["milliseconds"] / timings["ours"]["milliseconds"]
    assert "prefill s16 h4/2 d16" in (tmp_path / "speed.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--lengths", 8], "--lengths needs a model"),
        (["model.onnx", "--shape", "s8"], "leave them or the model out"),
        (["--plot", "speed.txt"], "must end in one of"),
        (["--plot", "absent/speed.png"], "a folder that exists"),
        (["--threads", 0], "must be from 1"),
    ],
)
def test_bad_usage(command, arguments, complaint):
    result = command("bench", *arguments)
    assert result.status == 2
    assert complaint in result.err


@pytest.mark.parametrize(("bound", "work"), [("fma", 1e9), ("read", 1e8), ("copy", 1 << 20)])
def test_the_limits_are_plausible(bound, work, monkeypatch):
    """The bounds catch a loop that the compiler removed, and nothing else."""
    monkeypatch.setattr(machine, "uncached_bytes", lambda: 1 << 20)
    assert 0 < work / machine.seconds_at_limit(bound, work, 1) < 2e12


def test_the_probes_refuse_bad_arguments():
    with pytest.raises(RuntimeError, match="isa must name an instruction set"):
        _native.measure_fma("mmx", 1)
    with pytest.raises(RuntimeError, match="threads must be in"):
        _native.measure_read(1 << 20, 0)
    with pytest.raises(RuntimeError, match="bytes must be in"):
        _native.measure_copy(1, 1)
