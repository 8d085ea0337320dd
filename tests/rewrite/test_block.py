"""The rest of the block: merged projections, folded biases, norms and activations."""

import math

import numpy as np
import onnx_ir as ir
import pytest

import ort_attention
from ort_attention.analysis.facts import Facts
from ort_attention.files.load import load_model
from ort_attention.files.tensors import JoinedTensor
from tests.padding.encoder import Encoder, packed_layers
from tests.rewrite.compare import STEPS, check_decoder, check_on, decoder_feeds, open_session, operators, rewritten, run
from tests.rewrite.graphs import FLOAT, INT64, Decoder, Graph
from tests.rewrite.test_spellings import cut_by_group, packed

MICROSOFT = {"domain": "com.microsoft"}
FLOAT16 = 10


class Transformer(Decoder):
    """Pre-norm blocks with a gated feed-forward part."""

    layers, inner, opset = 2, 48, 23

    def vector(self, size=None):
        return 1 + self.random.standard_normal(size or self.hidden) / 4

    def linear(self, x, rows, columns):
        return self.MatMul(x, self.weight(rows, columns))

    def normalise(self, x):
        return self.Mul(self.vector(), self.rms(x))

    def activate(self, x):
        return self.Mul(x, self.Sigmoid(x))

    def gate(self, x):
        return self.Mul(self.activate(self.linear(x, self.hidden, self.inner)), self.linear(x, self.hidden, self.inner))

    def project(self, x):
        return [
            self.split_heads(self.linear(x, self.hidden, n * self.head_size)) for n in (4, self.kv_heads, self.kv_heads)
        ]

    def block(self, x):
        x = self.Add(x, self.linear(self.attend(*self.project(self.normalise(x))), 32, self.hidden))
        return self.Add(self.linear(self.gate(self.normalise(x)), self.inner, self.hidden), x)


def biased(g, x, rows, columns):
    return g.Add(g.weight(columns), g.MatMul(x, g.weight(rows, columns)))


def by_gemm(g, x, rows, columns):
    product = g.Gemm(g.Reshape(x, [-1, rows]), g.weight(rows, columns).T.copy(), g.weight(columns), transB=1)
    return g.Reshape(product, g.Concat(g.Shape(x, end=2), [columns], axis=0))


def in_int8(per_channel, dtype):
    def linear(g, x, rows, columns):
        shape, middle = (columns,) * per_channel, 128 * (dtype == np.uint8)
        codes = (g.random.integers(-60, 60, (rows, columns)) + middle).astype(dtype)
        zero = np.asarray(g.random.integers(0, 3, shape) + middle).astype(dtype)
        activations, scale, offset = g.DynamicQuantizeLinear(x, outputs=3)
        product = g.Cast(g.MatMulInteger(activations, codes, offset, zero), to=FLOAT)
        return g.Add(g.Mul(product, g.Mul(scale, (1 + g.random.random(shape)) / 200)), g.weight(columns))

    return linear


def in_one_int8_node(g, x, rows, columns):
    codes = g.random.integers(-60, 60, (rows, columns), np.int8)
    return g.DynamicQuantizeMatMul(x, codes, (1 + g.random.random()) / 200, "", g.weight(columns), **MICROSOFT)


def in_bits(bits, zero_points):
    def linear(g, x, rows, columns):
        blocks = rows // 16
        codes = g.random.integers(0, 256, (columns, blocks, 2 * bits), np.uint8)
        scales = (1 + g.random.random(columns * blocks)) / 2**bits / 2
        zeros = [g.random.integers(100, 140, columns * math.ceil(blocks * bits / 8), np.uint8)] * zero_points
        return g.MatMulNBits(x, codes, scales, *zeros, K=rows, N=columns, bits=bits, block_size=16, **MICROSOFT)

    return linear


PROJECTIONS = {
    "float": Transformer.linear,
    "biased": biased,
    "gemm": by_gemm,
    "int8": in_int8(False, np.int8),
    "int8_per_channel": in_int8(True, np.uint8),
    "int8_in_one_node": in_one_int8_node,
    "four_bits": in_bits(4, False),
    "four_bits_with_zero_points": in_bits(4, True),
    "eight_bits": in_bits(8, True),
}


def products(model):
    return sum("MatMul" in name or name == "Gemm" for name in operators(model))


@pytest.mark.parametrize("name", PROJECTIONS)
def test_a_block_has_four_products(name):
    # A code that rounds the other way moves a quantised result by a step.
    tolerance = 2e-2 if "int8" in name else 2e-5
    fused, report = check_decoder(Transformer(linear=PROJECTIONS[name]).model(), STEPS[1:], tolerance, padded=False)
    assert products(fused) == 8
    assert [operators(fused).count(each) for each in ("AddNorm", "BiasActivation", "Sigmoid", "Sqrt")] == [4, 2, 0, 0]
    assert report.in_place, report.in_place_reason


def centred(g, x):
    return g.Sub(x, g.ReduceMean(x, [-1]))


def in_float32(g, x):
    return g.Cast(g.Mul(g.rms(g.Cast(x, to=FLOAT)), g.Add(1.0, g.weight(16))), to=FLOAT)


NORMS = {
    "reciprocal": lambda g, x: g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [2]), 1e-3)))),
    "sum_and_power": lambda g, x: g.Mul(g.Pow(g.Add(g.ReduceSumSquare(x, [-1]), 0.1), -0.5), x),
    "one_plus_weight": in_float32,
    "scaled_twice": lambda g, x: g.Mul(g.Mul(g.Mul(g.rms(x), 0.7), g.vector()), g.vector().reshape(1, 1, -1)),
    "layer_norm_in_parts": lambda g, x: g.Add(g.Mul(g.rms(centred(g, x)), g.vector()), g.vector()),
    "layer_norm": lambda g, x: g.LayerNormalization(x, g.vector(), g.vector(), epsilon=1e-2),
    "rms_node": lambda g, x: g.RMSNormalization(x, g.vector()),
    "simplified_node": lambda g, x: g.SimplifiedLayerNormalization(x, g.vector(), epsilon=1e-2),
    "skip_node": lambda g, x: g.SkipLayerNormalization(
        x, g.Neg(g.Abs(x)), *(g.vector() for _ in range(3)), **MICROSOFT
    ),
}
NEAR_NORMS = {
    "over_tokens": lambda g, x: g.rms(x, axes=(1,)),
    "over_two_axes": lambda g, x: g.rms(x, axes=(1, 2)),
    "epsilon_outside": lambda g, x: g.Div(x, g.Add(g.Sqrt(g.ReduceMean(g.Mul(x, x), [-1])), 0.1)),
    "no_root": lambda g, x: g.Div(x, g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 0.1)),
    "of_another_tensor": lambda g, x: g.Div(g.Abs(x), g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 0.1))),
    "only_the_variance_centred": lambda g, x: g.Div(
        x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred(g, x), 2.0), [2]), 0.1))
    ),
}


@pytest.mark.parametrize("name", NORMS | NEAR_NORMS)
def test_a_norm_is_one_node_and_a_near_miss_stays(name):
    fused, _ = check_decoder(Transformer(normalise=(NORMS | NEAR_NORMS)[name]).model(), STEPS[2:], padded=False)
    assert operators(fused).count("AddNorm") == 4 * (name in NORMS)
    assert name in NEAR_NORMS or not any("Reduce" in each or "Normaliz" in each for each in operators(fused))


def test_a_scale_after_the_shift_stays_behind_the_norm():
    model = Transformer(normalise=lambda g, x: g.Mul(NORMS["layer_norm"](g, x), g.vector())).model()
    assert operators(check_decoder(model, STEPS[2:])[0]).count("AddNorm") == 4


def gelu(g, x, root=2**0.5):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, root)), 1.0)), 0.5)


def gelu_tanh(g, x, cubic=0.044715):
    inner = g.Mul(g.Mul(x, (2 / math.pi) ** 0.5), g.Add(g.Mul(g.Pow(x, 2.0), cubic), 1.0))
    return g.Mul(g.Mul(0.5, x), g.Add(1.0, g.Tanh(inner)))


ACTIVATIONS = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda g, x: g.Mul(g.Sigmoid(g.Mul(x, 1.702)), x),
    "gelu_node": lambda g, x: g.Gelu(x, approximate="tanh"),
    "bias_gelu_node": lambda g, x: g.BiasGelu(x, g.vector(48), **MICROSOFT),
    "quick_gelu_node": lambda g, x: g.QuickGelu(x, **MICROSOFT),
    "relu": lambda g, x: g.Relu(x),
}
NEAR_ACTIVATIONS = {
    "other_root": lambda g, x: gelu(g, x, 1.41),
    "other_cubic": lambda g, x: gelu_tanh(g, x, 0.045),
    "shifted_sigmoid": lambda g, x: g.Mul(x, g.Sigmoid(g.Add(x, 0.5))),
    "sigmoid_alone": lambda g, x: g.Sigmoid(x),
}


@pytest.mark.parametrize("name", ACTIVATIONS | NEAR_ACTIVATIONS)
def test_an_activation_is_one_node_and_a_near_miss_stays(name):
    model = Transformer(activate=(ACTIVATIONS | NEAR_ACTIVATIONS)[name], layers=1).model()
    assert operators(check_decoder(model, STEPS[2:])[0]).count("BiasActivation") == (name in ACTIVATIONS)


@pytest.mark.parametrize("order", [1, -1])
def test_a_gate_is_read_from_one_projection_where_it_lies(order):
    def gate(g, x):
        first, second = g.halves(biased(g, x, g.hidden, 2 * g.inner))[::order]
        return g.Mul(second, g.activate(first))

    assert "Split" not in operators(check_decoder(Transformer(gate=gate).model(), STEPS[2:])[0])


def test_a_packed_projection_in_another_order_is_reordered_in_its_weights():
    fused, _ = check_decoder(Transformer(**packed(cut_by_group)).model(), STEPS[2:])
    (first, _) = (node for node in fused.graph if node.op_type == "GroupQueryAttention")
    assert first.inputs[0].producer().op_type == "MatMul"


def test_an_encoder_adds_its_biases_in_its_nodes_and_unfuses():
    model = Transformer(has_cache=False, linear=biased, rotate=lambda g, x: x, visible=Decoder.padding).model()
    feeds = decoder_feeds(model, 0, 9)[0]
    fused, _ = check_on(model, [feeds])
    assert operators(fused).count("Add") == 2  # the last block's, which no norm follows
    ort_attention.unfuse_model(fused)
    assert {node.domain for node in fused.graph} == {""}
    np.testing.assert_allclose(*(run(open_session(each), feeds)["logits"] for each in (fused, model)), atol=1e-4)


def test_attention_only_leaves_the_rest():
    fused, report = rewritten(Transformer().model(), attention_only=True)
    assert (products(fused), report.changes) == (14, [])


def test_a_cast_that_changes_the_type_stays():
    def merge_heads(g, x):
        indices = g.MaxPool(g.Unsqueeze(g.Cast(g.ids, to=FLOAT), [1]), kernel_shape=[1], outputs=2)[1]
        return g.Add(Decoder.merge_heads(g, x), g.Transpose(g.Cast(indices, to=FLOAT), perm=[0, 2, 1]))

    check_decoder(Transformer(merge_heads=merge_heads, layers=1).model(), STEPS[2:], padded=False)


def first_projection(model):
    return next(node for node in model.graph if node.op_type == "MatMul")


@pytest.mark.parametrize("reason", ["overridable", "shared_with_a_file", "tied", "read_twice"])
def test_a_weight_that_is_needed_as_it_is_stays(reason):
    model, options = Transformer(layers=1).model(), {}
    node = first_projection(model)
    weight = node.inputs[1]
    if reason == "overridable":
        model.graph.inputs.append(weight)
    elif reason == "shared_with_a_file":
        options["shared_weights"] = frozenset([weight.name])
    else:
        model.graph.append(copy := ir.node("Neg", [weight if reason == "tied" else node.outputs[0]]))
        copy.outputs[0].name, copy.outputs[0].dtype = "copy", ir.DataType.FLOAT
        model.graph.outputs.append(copy.outputs[0])
    fused, _ = check_decoder(model, STEPS[2:], padded=False, **options)
    assert products(fused) == 6
    assert weight.name in fused.graph.initializers


def test_layers_that_share_their_weights_share_the_merged_ones():
    def linear(g, x, rows, columns):
        count = vars(g).setdefault("calls", [0] * g.layers)
        count[g.layer] += 1
        weights = vars(g).setdefault("weights", {})
        if g.layer == 0:
            weights[count[0]] = g.constant(g.weight(rows, columns))
        return g.MatMul(x, weights[count[g.layer]])

    fused, _ = check_decoder(Transformer(linear=linear).model(), STEPS[2:])
    assert len({node.inputs[1] for node in fused.graph if node.op_type == "MatMul"}) == 4


def test_a_contrib_node_loses_the_split_and_the_norms_before_it():
    g = Graph()
    g.opset = 21
    x, mask = g.input("x", FLOAT, ["batch", "tokens", 16]), g.input("mask", INT64, ["batch", "tokens"])
    q, k, v = g.Split(g.MatMul(x, g.weight(16, 64)), [32, 16, 16], axis=-1, outputs=3)
    q, k = (
        g.Reshape(g.SimplifiedLayerNormalization(g.Reshape(each, [0, -1, 8]), g.weight(8)), [0, -1, width])
        for each, width in ((q, 32), (k, 16))
    )
    lengths = [g.Cast(each, to=6) for each in (g.Sub(g.ReduceSum(mask, [1]), 1), g.size(mask, 1))]
    g.output(
        g.GroupQueryAttention(q, k, v, "", "", *lengths, num_heads=4, kv_num_heads=2, outputs=3, **MICROSOFT)[0], "y"
    )
    feeds = {"x": g.random.standard_normal((2, 5, 16), np.float32), "mask": np.ones((2, 5), np.int64)}
    fused, _ = check_on(g.model(), [feeds])
    assert not {"Split", "Reshape", "AddNorm", "SimplifiedLayerNormalization"} & set(operators(fused))


def test_gemmas_weight_keeps_its_precision_in_float16():
    def normalise(g, x):
        weight = 1 + (g.random.standard_normal(16) / 100).astype(np.float16).astype(np.float32)
        wide = g.Cast(g.Cast(x, to=FLOAT16), to=FLOAT)
        return g.Cast(g.Cast(g.Mul(g.rms(wide), weight), to=FLOAT16), to=FLOAT)

    fused, _ = check_decoder(Transformer(normalise=normalise, layers=1).model(), STEPS[2:], tolerance=2e-3)
    assert operators(fused).count("AddNorm") == 2


@pytest.mark.parametrize("external", [False, True])
def test_merged_weights_are_streamed_and_can_replace_their_source(tmp_path, external):
    model, path = Transformer(hidden=512, inner=640, layers=1).model(), tmp_path / "model.onnx"
    ir.save(model, path, external_data="weights" if external else None)
    feeds = decoder_feeds(model, 3, 2)[0]
    fused = ort_attention.fuse(path, verify=False)
    assert sum(isinstance(value.const_value, JoinedTensor) for value in fused.model.graph.initializers.values()) == 2
    for target in (tmp_path / "copy.onnx", path, tmp_path / "later.onnx"):
        fused.save(target)
        got, wanted = (run(open_session(each), feeds)["logits"] for each in (_in_memory(target), model))
        np.testing.assert_allclose(got[0], wanted[0], atol=1e-3)


def _in_memory(path):
    model = load_model(path)
    for value in model.graph.initializers.values():
        value.const_value = ir.tensor(np.array(value.const_value.numpy()), name=value.name)
    return model


def in_float16(bias):
    """A product between two casts, with a bias of that type."""

    def linear(g, x, rows, columns):
        y = g.MatMul(g.Cast(x, to=FLOAT16), g.weight(rows, columns).astype(np.float16))
        y = g.Cast(g.Add(y, g.weight(columns).astype(bias)) if bias == np.float16 else y, to=FLOAT)
        return g.Add(y, g.weight(columns)) if bias == np.float32 else y

    return linear


NARROWING_NORMS = {
    "weight_in_float16": lambda g, x: g.Mul(g.vector().astype(np.float16), g.Cast(g.rms(x), to=FLOAT16)),
    "weight_in_float32": lambda g, x: g.Cast(NORMS["layer_norm"](g, x), to=FLOAT16),
}


def norm_types(model):
    """Of each norm's input and output."""
    facts = Facts(model.graph)
    norms = [node for node in model.graph if node.op_type == "AddNorm"]
    return [(facts[node.inputs[0]].dtype, facts[node.outputs[0]].dtype) for node in norms]


@pytest.mark.parametrize("bias", [None, np.float16, np.float32])
@pytest.mark.parametrize("name", NARROWING_NORMS)
def test_a_float32_stream_meets_float16_products_with_no_cast(name, bias):
    model = Transformer(normalise=NARROWING_NORMS[name], linear=in_float16(bias)).model()
    fused, _ = check_decoder(model, STEPS[1:], 5e-3, padded=False)
    assert norm_types(fused) == [(FLOAT, FLOAT16)] + [(FLOAT16, FLOAT16)] * 3
    norms = [node for node in fused.graph if node.op_type == "AddNorm"]
    assert {node.inputs[0].producer().op_type for node in norms[1:]} == {"MatMul"}
    assert {reader.op_type for node in norms for reader in node.outputs[0].consumers()} == {"MatMul"}


def test_a_norm_that_is_also_the_residual_stays_in_float32():
    def block(g, x):
        x = g.normalise(g.Add(x, g.linear(g.attend(*g.project(x)), 32, g.hidden)))
        return g.normalise(g.Add(g.linear(g.gate(x), g.inner, g.hidden), x))

    fused, _ = check_decoder(Transformer(block=block, linear=in_float16(None)).model(), STEPS[1:], 5e-3, padded=False)
    assert norm_types(fused) == [(FLOAT16, FLOAT)] * 4


@pytest.mark.parametrize("head", [lambda g, x: x, lambda g, x: g.Gather(x, 0, axis=1)], ids=["tokens", "first_token"])
def test_a_norm_of_mixed_types_can_skip_padding(head):
    def between(g, x):
        total = g.Add(in_float16(np.float16)(g, x, 16, 16), x)
        return g.Add(in_float16(None)(g, g.Cast(g.rms(total), to=FLOAT16), 16, 16), total)

    model = Encoder(between=between, head=head).model()
    assert norm_types(rewritten(model)[0]) == [(FLOAT16, FLOAT16)]
    assert packed_layers(model, tolerance=5e-3, skip_padding=True)[0] == 2
