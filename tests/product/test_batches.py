"""The generator on batches, long prompts, hybrids and encoder-decoders."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import ort_attention
from models.decoder import DecoderConfig, build_contrib_decoder
from ort_attention import Generator
from ort_attention.files import save_model
from ort_attention.graph.builder import END, Builder
from ort_attention.graph.reading import tidy
from tests.product.samples import decoder, fused_decoder, text_model, write_tokenizer

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [40], [20, 21, 22]]
STEPS = np.array([[1, 2, 3], [4, 5, 6], [7, 8, 9]])


def hybrid():
    """A decoder with a convolution's state, and a recurrent one that is also read beside the way to its write."""
    model = decoder()
    build, logits = Builder.of(model), model.graph.outputs[0]
    tokens = build.unsqueeze(build.cast(model.graph.inputs[0], ir.DataType.FLOAT), 1)
    real = build("Slice", model.graph.inputs[1], build("Neg", build.dimension(tokens, 2)), [END], [1])
    tokens = build("Mul", tokens, build.unsqueeze(build.cast(real, ir.DataType.FLOAT), 1))
    window, total = (ir.val(f"past_{name}", ir.DataType.FLOAT, ["batch", 1, 2]) for name in ("conv", "recurrent"))
    model.graph.inputs.extend([window, total])
    joined = build("Concat", window, tokens, axis=2)
    mixed = build("Conv", joined, np.full((1, 1, 3), 0.01, np.float32))
    sums = build("Add", build("CumSum", mixed, 2), build("Slice", total, [0], [1], [2]))
    presents = {
        "conv": build("Slice", joined, [-2], [END], [2]),
        "recurrent": build("Add", build("ReduceSum", mixed, [2]), total),
    }
    result = build("Add", logits, build.transpose(sums, [0, 2, 1]))
    result.name, result.type, result.shape, logits.name = "logits", logits.type, logits.shape, "plain"
    model.graph.outputs[0] = result
    for name, present in presents.items():
        present.name, present.type = f"present_{name}", window.type
        model.graph.outputs.append(present)
    tidy(model)
    return model


def stretched():
    """As with LongRoPE, the angles depend on the largest position in the call."""
    model = decoder()
    angles = next(node for node in model.graph if node.op_type == "Mul")
    build, positions = Builder.of(model), angles.inputs[0]
    angles.replace_input_with(0, build("Div", positions, build("Max", build("ReduceMax", positions), np.ones((), "f"))))
    tidy(model)
    return model


def along(generator, prompts, steps):
    return np.stack([generator.prefill(prompts), *map(generator.step, steps)])


MODELS = {
    "unfused": (decoder, "growing"),
    "fused": (lambda: fused_decoder(window=4), "in place"),
    "static": (lambda: ort_attention.fuse(fused_decoder(), static_cache=True, verify=False).model, "static"),
    "counts its mask": (lambda: build_contrib_decoder(DecoderConfig()), "growing"),
    "hybrid": (lambda: ort_attention.fuse(hybrid(), verify=False).model, "in place"),
    "static hybrid": (lambda: ort_attention.fuse(hybrid(), static_cache=True, verify=False).model, "static"),
    "stretched": (stretched, "growing"),
}


@pytest.mark.parametrize("name", MODELS)
def test_in_a_batch_and_in_chunks_each_prompt_gets_what_it_gets_alone(name):
    model, cache = MODELS[name][0](), MODELS[name][1]
    alone, together = Generator(model, capacity=10), Generator(model, capacity=10, batched=True, chunk=3)
    expected = np.stack([along(alone, prompt, steps) for prompt, steps in zip(PROMPTS, STEPS.T, strict=True)], axis=1)
    assert together.cache == cache
    for _ in range(2):
        np.testing.assert_allclose(along(together, PROMPTS, STEPS), expected, atol=1e-4)
    with pytest.raises(ort_attention.InputError, match="batch has 3"):
        together.step([1, 2])


def test_a_hybrid_is_safe_in_place_over_several_steps():
    fused = ort_attention.fuse(hybrid())
    assert (fused.report.in_place, fused.verification.status) == (True, "equal")
    state = next(value for value in fused.model.graph.inputs if value.name == "past_recurrent")
    assert [node.op_type for node in state.consumers()] == ["Max"]
    assert not ort_attention.fuse(fused.model).report.changed
    whole = Generator(hybrid(), capacity=10, every_token=True).prefill([*PROMPTS[0], 1, 2, 3])
    for model in (fused.model, ort_attention.fuse(fused.model, static_cache=True, verify=False).model):
        np.testing.assert_allclose(along(Generator(model, capacity=10), PROMPTS[0], [1, 2, 3]), whole[6:], atol=1e-4)


def test_a_bfloat16_state_is_not_kept_in_place_on_a_gpu(monkeypatch):
    monkeypatch.setattr("ort_attention.runtime.sessions.create_session", lambda *_, **__: None)
    model = ort_attention.fuse(hybrid(), verify=False).model
    next(value for value in model.graph.inputs if value.name == "past_conv").type = ir.TensorType(ir.DataType.BFLOAT16)
    generator = Generator(model, capacity=10, device="cuda")
    assert (generator.cache, generator.replays) == ("growing", False)
    with pytest.raises(ort_attention.InputError, match="'past_conv' is bfloat16"):
        Generator(model, capacity=10, device="cuda", cache="in place")


def test_a_state_whose_write_does_not_follow_its_read_is_not_safe():
    model = hybrid()
    write = model.graph.outputs[-1].producer()
    write.replace_input_with(1, model.graph.outputs[-2])
    assert "may be written before" in ort_attention.fuse(model, verify=False).report.in_place_reason


def test_the_command_takes_a_file_of_prompts(command, exported, tmp_path):
    (tmp_path / "prompts.txt").write_text("a long first prompt\n\nhi\n")
    arguments = ("-n", 4, "--device", "cpu", "--json")
    answers = command("generate", exported, "--prompts", tmp_path / "prompts.txt", *arguments).json["answers"]
    alone = [
        command("generate", exported, text, *arguments).json["answers"][0] for text in ("a long first prompt", "hi")
    ]
    assert answers == alone


def test_an_encoder_decoder(command, tmp_path):
    """Its next token is the sum of the prompt's tokens and of the decoder's so far, modulo 90."""
    cross, own = "past_key_values.0.encoder.key", "past_key_values.0.decoder.key"
    head = """<int64[2] ends = {1, 3}, int64[1] rows = {2}, int64[1] last = {3}, int64 n = {90}, float[2] on = {0, 1}> {
        x = Cast<to = 1>(input_ids)  new = Unsqueeze(x, ends)  %s
        both = Concat<axis = 2>(own, cross)  sum = ReduceSum(both, rows)  flat = Squeeze(sum, last)
        whole = Cast<to = 7>(flat)  token = Mod(whole, n)  logits = OneHot(token, n, on) }"""
    first = "own = Identity(new)  cross = Identity(encoder_hidden_states)"
    cache = "float[b, 1, %s, 1]"
    texts = {
        "encoder_model": """g (int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, 1, s, 1] hidden)
            <int64[2] ends = {1, 3}> { m = Mul(input_ids, attention_mask)  x = Cast<to = 1>(m)
            hidden = Unsqueeze(x, ends) }""",
        "decoder_model": f"""g (int64[b, t] input_ids, {cache % "s"} encoder_hidden_states)
            => (float[b, 1, 90] logits, {cache % "t"} own, {cache % "s"} cross) {head % first}""",
        "decoder_with_past_model": f"""g (int64[b, 1] input_ids, {cache % "p"} past, {cache % "s"} cross)
            => (float[b, 1, 90] logits, {cache % "q"} own) {head % "own = Concat<axis = 2>(past, new)"}""",
    }
    for name, text in texts.items():
        graph = (model := text_model(text)).graph
        for value in graph.inputs:
            value.name = {"past": own, "cross": cross}.get(value.name, value.name)
        for value in graph.outputs:
            value.name = {"own": own, "cross": cross}.get(value.name, value.name).replace("past_key_values", "present")
        save_model(model, tmp_path / f"{name}.onnx")
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 1}))
    (tmp_path / "prompts.txt").write_text('!"\n%')  # the tokens 1 and 2, and 5
    result = command("generate", tmp_path, "--prompts", tmp_path / "prompts.txt", "--raw", "-n", 3, "--json").json
    assert [answer["tokens"] for answer in result["answers"]] == [[4, 8, 16], [6, 12, 24]]
