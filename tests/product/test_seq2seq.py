"""The caches of encoder-decoders, over several steps with the buffers really shared."""

import numpy as np
import pytest

import ort_attention
from ort_attention import Generator
from tests.rewrite.compare import on_device, open_session, operators, run
from tests.rewrite.seq2seq import Step, merged, write_folder

CAPACITY = 12


def fused(model, **options):
    return ort_attention.fuse(model, verify=False, **options)


def assert_same_in_place(original, model, counts=(3, 1, 2, 1)):
    """A first call and some steps. The unused rows of the buffers hold NaN."""
    before, after, random = open_session(original), open_session(model, optimize=True), np.random.default_rng(0)
    names = [each.name for each in after.get_inputs()]
    feeds = {name: np.zeros((2, 4, 0, 8), np.float32) for name in names if "past" in name}
    feeds["encoder_hidden_states"] = random.standard_normal((2, 5, 32), np.float32)
    feeds["encoder_attention_mask"] = np.array([[1] * 5, [1, 1, 1, 0, 0]])
    buffers = {name: np.full((2, 4, CAPACITY, 8), np.nan, np.float32) for name in names if "decoder" in name}
    shared = {name: on_device(buffer) for name, buffer in buffers.items()}
    for count, total in zip(counts, np.cumsum(counts), strict=True):
        feeds |= {"input_ids": random.integers(50, size=(2, count)), "use_cache_branch": np.array([total > count])}
        feeds["attention_mask"] = np.ones((2, total), np.int64)
        expected = run(before, {each.name: feeds[each.name] for each in before.get_inputs()})
        if "used_cache_length" in names:
            feeds["used_cache_length"] = np.array([total], np.int32)
            feeds["attention_mask"] = np.pad(feeds["attention_mask"], ((0, 0), (0, CAPACITY - total)))
        binding = after.io_binding()
        for name in names:
            binding.bind_ortvalue_input(name, shared.get(name) or on_device(feeds[name]))
        for name in expected:
            buffer = shared.get(name.replace("present", "past_key_values"))
            binding.bind_ortvalue_output(name, buffer) if buffer else binding.bind_output(name)
        binding.synchronize_inputs()
        after.run_with_iobinding(binding)
        for (name, wanted), got in zip(expected.items(), binding.copy_outputs_to_cpu(), strict=True):
            past = name.replace("present", "past_key_values")
            if wanted.size:
                np.testing.assert_allclose(got[:, :, :total] if past in buffers else got, wanted, atol=2e-4)
                feeds[past] = wanted
            else:
                assert not got.size


def test_a_cache_inside_an_if_is_safe_in_place():
    result = ort_attention.fuse(merged(has_mask=True))
    assert (result.report.in_place, result.verification.status) == (True, "equal")
    assert any("in place" in check.name for check in result.verification.checks)
    assert_same_in_place(merged(has_mask=True), result.model)
    again = fused(result.model).report
    assert (again.in_place, again.changed) == (True, False)


@pytest.mark.parametrize(
    "changes",
    [{}, {"has_mask": True}, {"later": {"masked": lambda g, scores: scores}}],
    ids=["no mask", "a mask", "traced with one token"],
)
def test_a_static_cache_removes_the_if(changes):
    result = fused(fused(merged(**changes)).model, static_cache=True)
    assert operators(result.model).count("GroupQueryAttention") == 4
    assert "If" not in operators(result.model)
    assert_same_in_place(merged(**changes), result.model)
    again = fused(result.model).report
    assert (again.in_place, again.static_cache, again.changed) == (True, True, False)


@pytest.mark.parametrize(
    "later",
    [
        {"first_position": lambda g: g.Add(g.past_length, 1)},
        {"scale": lambda g, scores: g.Mul(scores, 0.3)},
        {"rule": lambda g: g.And(g.causal(), g.Less(g.lag(), 100))},
        {"linear": lambda g, x, name: Step.linear(g, x, name.replace("decoder_out", "encoder_out"))},
    ],
    ids=["positions", "scale", "window", "weight"],
)
def test_branches_that_differ_stay(later):
    with pytest.raises(ort_attention.InputError, match="not shown to give the same 'logits'"):
        fused(merged(later), static_cache=True)


def test_verification_judges_a_static_cache_without_a_mask():
    model = fused(Step().model(), static_cache=True).model
    assert ort_attention.verify(Step().model(), model).status == "equal"
    wrong = Step(first_position=lambda g: g.constant(0)).model()
    assert ort_attention.verify(wrong, model).failures


def test_the_report_says_what_a_growing_cache_costs_and_what_to_do():
    report = fused(merged()).report
    assert "no attention mask" in report.in_place_reason
    assert "0.512 MB for every 1,000 tokens; --static-cache" in report.in_place_hint


@pytest.mark.parametrize("is_merged", [True, False])
def test_the_generator_keeps_the_cache_in_place(command, tmp_path, is_merged):
    (tmp_path / "original").mkdir()
    source = write_folder(tmp_path / "original", is_merged=is_merged)
    assert command("fuse", source, "-o", tmp_path / "fused", "--static-cache", "--no-verify").status == 0
    generators = [Generator(folder, capacity=CAPACITY) for folder in (source, tmp_path / "fused")]
    assert [generator.cache for generator in generators] == ["growing", "static"]
    # The second batch has the shapes of the first, and so its buffers.
    for prompts in ([[5, 6, 7], [8]], [[9, 3], [4, 20, 21]], [[30, 31]]):
        steps = [[[token]] * len(prompts) for token in (3, 4)] + [[[5, 6]] * len(prompts)]
        expected, actual = (np.stack([g.prefill(prompts), *map(g.extend, steps)]) for g in generators)
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    given = generators[1].prefill([1, 2], {"input_ids": np.array([[30, 31]])})
    np.testing.assert_allclose(given, expected[0, 0], atol=2e-4)
