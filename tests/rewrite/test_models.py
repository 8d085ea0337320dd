"""Whole models in the forms that people have them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import ort_attention
from models.decoder import DecoderConfig, build_decoder
from models.rotary import build_rotary
from ort_attention.analysis.symbolic import Shapes
from ort_attention.errors import InputError
from ort_attention.graph.domain import DOMAIN
from ort_attention.graph.operators import LENGTH_INPUT
from ort_attention.graph.reading import tidy
from ort_attention.passes.pipeline import rewrite_model
from tests.rewrite.compare import STEPS, check_decoder, check_on, decoder_feeds, open_session, operators, rewritten, run
from tests.rewrite.graphs import BOOL, FLOAT, INT64, LOWEST, Decoder, Graph
from tests.rewrite.test_spellings import alibi, rotate_as_complex, rotate_partly, rotate_split, tables_by_slicing
from tests.rewrite.test_twists import also, from_table


def random_feeds(model, **sizes):
    random = np.random.default_rng(0)
    shapes = {v.name: [d if isinstance(d, int) else sizes[d.value] for d in v.shape] for v in model.graph.inputs}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_a_block_sparse_decoder():
    model = build_decoder(DecoderConfig(sparse_block=16, max_length=256))
    fused, report = check_decoder(model, steps=[*STEPS, (0, 99), (150, 1), (200, 56)])
    assert [(layer.operator, layer.block_size) for layer in report.layers] == [("SparseAttention", 16)] * 2
    assert (report.in_place, report.max_length) == (True, 256)
    assert not {"Range", "Where"} & set(operators(fused))


def block_table(size, layouts, length=192):
    blocks = np.random.default_rng(size).random((layouts, -(-length // size), -(-length // size))) < 0.4
    blocks |= np.eye(blocks.shape[1], dtype=bool)
    return (np.kron(blocks, np.ones((size, size), bool))[:, :length, :length] & np.tri(length, dtype=bool)).copy()


def by_head(g, table):
    rows = g.Slice(table, g.Unsqueeze(g.past_length, [0]), g.Unsqueeze(g.total, [0]), [1])
    return g.Slice(rows, [0], g.Unsqueeze(g.total, [0]), [2])


@pytest.mark.parametrize(("size", "layouts", "has_cache"), [(8, 1, True), (20, 2, True), (64, 4, False)])
def test_blocks_sliced_from_a_table(size, layouts, has_cache):
    table = np.tile(block_table(size, layouts), (4 // layouts, 1, 1))
    model = Decoder(has_cache=has_cache, rule=lambda g: by_head(g, table)).model()
    fused, report = check_decoder(model, steps=[(0, 90), (140, 1), (150, 42)])
    assert report.block_sizes == [size]
    (node,) = (node for node in fused.graph if node.domain == DOMAIN)
    assert node.inputs[5].producer().attributes["value"].value.shape[0] == layouts


def test_blocks_with_one_stray_element_stay_a_bias():
    table = block_table(16, 1)[0]
    table[170, 3] ^= True
    _, report = check_decoder(Decoder(rule=lambda g: from_table(g, table)).model(), steps=[(168, 4)])
    assert "bias" in report.layers[0].absorbed


def test_a_rotary_only_graph_becomes_one_node():
    model = build_rotary(heads=3, head_size=20)
    fused, report = check_on(model, [random_feeds(model, batch_size=2, sequence_length=n) for n in (1, 7)])
    assert operators(fused) == ["Reshape", "RotaryEmbedding"]  # the angles get a batch axis
    assert report.layers[0].absorbed == ("rotary", "Q and K together", "cos and sin")


@pytest.mark.parametrize("rotate", [Decoder.rotate, rotate_split, rotate_as_complex, rotate_partly])
def test_rotations_before_a_layer_that_is_left_become_one_node(rotate):
    fused, report = check_decoder(Decoder(rotate=rotate, scale=lambda g, s: g.Relu(s)).model())
    assert [layer.operator for layer in report.layers] == [None, "RotaryEmbedding"]
    assert not {"Neg", "Sub"} & set(operators(fused))


def cross_attention(query_shape, key_shape, opset=18, order=(0, 2, 1, 3)):
    g = Graph()
    g.opset = opset
    x, memory = g.input("x", FLOAT, query_shape), g.input("memory", FLOAT, key_shape)
    q, k, v = (
        g.Transpose(g.Reshape(g.MatMul(each, g.weight(16, 16)), [0, 0, 2, 8]), perm=order)
        for each in (x, memory, memory)
    )
    weights = g.Softmax(g.Div(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 3.0), axis=3)
    g.output(g.Reshape(g.Transpose(g.MatMul(weights, v), perm=np.argsort(order).tolist()), [0, 0, 16]), "y")
    return g.model()


@pytest.mark.parametrize("opset", [11, 13, 14, 17, 21, 23, 25])
def test_cross_attention_at_every_opset(opset):
    model = cross_attention(["batch", "queries", 16], ["other_name_for_batch", "keys", 16], opset)
    feeds = [
        random_feeds(model, batch=2, other_name_for_batch=2, queries=s, keys=t) for s, t in ((3, 9), (9, 1), (1, 4))
    ]
    fused, report = check_on(model, feeds)
    assert report.layers[0].fused
    assert not {"Transpose", "Reshape"} & set(operators(fused))


def test_tokens_before_the_batch():
    model = cross_attention(["queries", "batch", 16], ["keys", "batch", 16], order=(1, 2, 0, 3))
    _, report = check_on(model, [random_feeds(model, batch=b, queries=3, keys=6) for b in (1, 4)])
    assert report.layers[0].fused


def test_float16_with_the_tokens_before_the_batch_survives_the_optimiser():
    """As torch.nn.MultiheadAttention is exported. A failure is a crash in ONNX Runtime."""
    g, half = Graph(), ir.DataType.FLOAT16
    x = g.Transpose(g.input("x", half, ["batch", "tokens", 16]), perm=[1, 0, 2])
    q = g.Transpose(g.Reshape(g.MatMul(x, g.weight(16, 16).astype(np.float16)), [0, 0, 2, 8]), perm=[1, 2, 0, 3])
    mixed = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 1, 3, 2]))), q)
    rows = g.Reshape(g.Transpose(mixed, perm=[2, 0, 1, 3]), [0, 0, 16])
    g.output(g.MatMul(rows, g.weight(16, 16).astype(np.float16)), "y", dtype=half)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 5, 16)).astype(np.float16) / 2}
    fused, _ = check_on(g.model(), [feeds], tolerance=5e-3)
    plain, optimised = (run(open_session(fused, optimize), feeds)["y"] for optimize in (False, True))
    np.testing.assert_allclose(optimised, plain, atol=5e-3)


def test_dimensions_without_names():
    model = cross_attention([None, None, 16], [None, None, 16])
    feeds = random_feeds(cross_attention([2, 3, 16], [2, 9, 16]))
    assert check_on(model, [feeds])[1].layers[0].fused


def test_an_input_without_a_shape_gets_a_reason():
    _, report = rewritten(cross_attention(None, None))
    assert "'memory'" in report.left[0].reason or "'x'" in report.left[0].reason
    assert not report.changed


@pytest.mark.parametrize(("past", "new", "batch"), [(0, 9, 1), (6, 1, 1), (6, 3, 4), (0, 1, 4)])
def test_static_shapes(past, new, batch):
    model = Decoder(layers=2, has_cache=past > 0).model()
    sizes = {"batch": batch, "tokens": new, "past": past, "total": past + new, "present": past + new}
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape([dim if isinstance(dim, int) else sizes[dim.value] for dim in value.shape])
    _, report = check_decoder(model, steps=[(past, new)], padded=batch > 1)
    assert all({"rotary", "padding"} <= set(layer.absorbed) for layer in report.layers)
    assert not report.in_place


@pytest.mark.parametrize("true_hides", [False, True])
def test_padding_that_comes_from_the_tokens(true_hides):
    def padding(g):
        return g.Unsqueeze(g.Not(g.Greater(g.ids, 35)) if true_hides else g.Less(g.ids, 35), [1, 2])

    model = Decoder(has_cache=False, visible=padding).model()
    _, report = check_on(model, [decoder_feeds(model, 0, 12)[0]])
    assert "padding" in report.layers[0].absorbed


def test_a_mask_that_the_caller_builds_stays_a_bias():
    model = Decoder(masked=lambda g, s: g.Add(s, g.input("mask_4d", FLOAT, ["batch", 1, "tokens", "total"]))).model()
    feeds = decoder_feeds(model, 5, 3)[0] | {
        "mask_4d": np.where(np.random.default_rng(0).random((4, 1, 3, 8)) < 0.3, LOWEST, 0.5).astype(np.float32)
    }
    _, report = check_on(model, [feeds])
    assert {"cache", "bias"} <= set(report.layers[0].absorbed)


def test_layers_that_share_a_cache():
    def append(g, new, kind):
        if g.layer == 0:
            vars(g)[f"shared_{kind}"] = Decoder.append(g, new, kind)
        return vars(g)[f"shared_{kind}"]

    model = Decoder(layers=2, append=append).model()
    del model.graph.inputs[-2:]
    _, report = check_decoder(model)
    assert ["cache" in layer.absorbed for layer in report.layers[:2]] == [True, False]
    assert report.in_place, report.in_place_reason


def test_without_a_mask_only_a_growing_cache_works():
    _, report = check_decoder(Decoder(visible=Decoder.causal).model(), padded=False)
    assert "no attention mask" in report.in_place_reason


def test_both_branches_of_a_merged_decoder():
    g, branches = Graph(), {}
    for name, has_cache in (("then_branch", True), ("else_branch", False)):
        graph = ir.to_proto(Decoder(has_cache=has_cache).model()).graph
        graph = onnx.compose.add_prefix_graph(graph, name, rename_inputs=False)
        g.inputs = g.inputs or list(graph.input)
        branches[name] = helper.make_graph(graph.node, name, [], graph.output[:1], graph.initializer)
    g.output(g.If(g.input("use_cache_branch", BOOL, [1]), **branches), "y")
    model = g.model()
    feeds = [decoder_feeds(model, past, 3, False)[0] | {"use_cache_branch": np.array([past > 0])} for past in (0, 5)]
    fused, report = check_on(model, feeds)
    assert [{"rotary", "causal", "padding"} <= set(layer.absorbed) for layer in report.layers] == [True, True]
    assert "Softmax" not in operators(fused)


def with_softmax_in_a_function(opset):
    proto = ir.to_proto(Decoder().model())
    (softmax,) = (node for node in proto.graph.node if node.op_type == "Softmax")
    body = [helper.make_node("Softmax", ["x"], ["y"], axis=-1)]
    proto.functions.append(
        helper.make_function("local", "Weights", ["x"], ["y"], body, [helper.make_opsetid("", opset)])
    )
    proto.opset_import.append(helper.make_opsetid("local", 1))
    softmax.CopyFrom(helper.make_node("Weights", softmax.input, softmax.output, domain="local"))
    return ir.from_proto(proto)


@pytest.mark.parametrize("opset", [18, 13])
def test_a_layer_spread_over_local_functions(opset):
    _, report = check_decoder(with_softmax_in_a_function(opset))
    assert report.layers[0].fused


def test_a_function_whose_operators_differ_from_the_models_is_refused():
    with pytest.raises(InputError, match="version 12 in the function"):
        rewrite_model(with_softmax_in_a_function(12))


def test_weights_that_are_listed_as_inputs():
    model = Decoder().model()
    for value in model.graph.initializers.values():
        model.graph.inputs.append(value)
    _, report = check_decoder(model)
    assert report.in_place


def test_a_setting_with_a_default_stays_a_setting():
    def rule(g):
        return g.And(g.causal(), g.Less(g.lag(), g.input(g.constant(100), INT64, [])))

    model = Decoder(rule=rule).model()
    feeds = decoder_feeds(model, 5, 4, False)[0]
    _, report = check_on(model, [feeds, feeds | {model.graph.inputs[-1].name: np.array(3)}])
    assert "bias" in report.layers[0].absorbed


def test_a_router_is_not_attention():
    g = Graph()
    x = g.input("x", FLOAT, ["tokens", 16])
    g.output(g.MatMul(g.Softmax(g.MatMul(x, g.weight(16, 4))), g.weight(4, 16)), "y")
    assert rewritten(g.model())[1].layers == []


def test_a_model_that_is_left_alone_does_not_change():
    model = Decoder(rotate=lambda g, x: x, masked=lambda g, s: g.Where(g.visible(), g.Relu(s), LOWEST)).model()
    tidy(model)
    fused, report = rewritten(model)
    assert not report.changed
    assert ir.to_proto(fused) == ir.to_proto(model.clone())


def positions_from_the_cache(g):
    return g.Mul(g.Cast(g.Add(g.rows, 2), to=FLOAT), np.linspace(1, 0.1, 4))


@pytest.mark.parametrize(
    "changes",
    [{}, {"angles": positions_from_the_cache}, {"tables": tables_by_slicing}],
    ids=["given", "counted", "sliced"],
)
def test_a_static_cache_takes_its_length_from_one_input(changes):
    fused, report = check_decoder(Decoder(layers=2, **changes).model(), static_cache=True)
    assert report.static_cache, report.static_cache_reason
    assert (fused.graph.inputs[-1].name, fused.graph.inputs[-1].dtype) == (LENGTH_INPUT, ir.DataType.INT32)
    (width,) = (node.outputs[0] for node in fused.graph if node.op_type == "Shape" and "mask" in node.inputs[0].name)
    for _ in range(2):  # its width goes through a Gather and a Cast to total_sequence_length, and nowhere else
        (reader,) = width.consumers()
        width = reader.outputs[0]
    assert {(node.domain, index) for node, index in width.uses()} == {(DOMAIN, 6)}


def alibi_from_the_mask(g):
    """As BLOOM has it."""
    positions = g.Mul(g.Sub(g.CumSum(g.mask, 1), 1), g.mask)
    return g.Mul(g.Cast(g.Unsqueeze(positions, [1, 2]), to=FLOAT), (2.0 ** -np.arange(1, 5)).reshape(4, 1, 1))


def bias_from_a_quantised_table(g):
    codes = g.Gather(g.random.integers(256, size=(8, 4)).astype(np.uint8), g.Clip(g.lag(), 0, 7))
    return g.DequantizeLinear(g.Transpose(codes, perm=[2, 0, 1]), 0.02, np.uint8(100))


def chunks_after_the_padding(g, count=0):
    """As Llama 4 has them."""
    counts = g.CumSum(g.Cast(g.Cast(g.mask, to=BOOL), to=INT64), -1)
    pads = g.Reshape(g.ReduceSum(g.Cast(g.Equal(counts, count), to=INT64), [-1]), [-1, 1, 1, 1])
    return g.Equal(*(g.Div(g.Sub(places, pads), 4) for places in (g.rows, g.columns)))


def blocks_of_types(g):
    """As Gemma 3 has them, from an input as wide as the mask."""
    types = g.input("token_type_ids", INT64, ["batch", "total"])
    queries, keys = (g.Gather(types, places, axis=1) for places in (g.rows, g.Unsqueeze(g.columns, [0])))
    return g.Or(g.causal(), g.Unsqueeze(g.And(g.Equal(queries, keys), g.Greater(queries, 0)), [1]))


def test_image_blocks_fit_a_static_cache():
    fused = ort_attention.fuse(Decoder(rule=blocks_of_types).model(), static_cache=True)
    assert (fused.verification.status, "segments" in fused.report.layers[0].absorbed) == ("equal", True)


def test_a_sum_that_counts_the_spare_columns_of_the_mask_fits_no_static_cache():
    model = Decoder(**also(lambda g: chunks_after_the_padding(g, 9))).model()
    assert "as wide as the attention mask" in rewritten(model, static_cache=True)[1].static_cache_reason


@pytest.mark.parametrize(
    "changes",
    [
        also(chunks_after_the_padding),
        {"scale": lambda g, s: g.Add(s, alibi(g))},
        {"scale": lambda g, s: g.Add(s, bias_from_a_quantised_table(g))},
        {"scale": lambda g, s: g.Add(s, alibi_from_the_mask(g))},
        {"rule": lambda g: g.Or(g.causal(), g.Less(g.columns, 3))},
        also(lambda g: g.Equal(g.Div(g.rows, 4), g.Div(g.columns, 4))),
    ],
    ids=["chunks_after_the_padding", "relative_bias", "quantised_table", "bias_by_key", "prefix", "chunks"],
)
def test_a_mask_of_a_known_kind_fits_a_static_cache(changes):
    _, report = check_decoder(Decoder(**changes).model(), static_cache=True)
    assert report.static_cache, report.static_cache_reason


@pytest.mark.parametrize("factor", [lambda g: g.rows, lambda g: g.total], ids=["by_query", "by_length"])
def test_a_bias_rules_out_a_static_cache(factor):
    model = Decoder(scale=lambda g, s: g.Add(s, g.Mul(alibi(g), g.Cast(factor(g), to=FLOAT)))).model()
    fused, report = check_decoder(model, static_cache=True)
    assert "needs the length on the host" in report.static_cache_reason
    assert LENGTH_INPUT not in [value.name for value in fused.graph.inputs]


def test_work_grows_linearly_and_no_weight_is_read(monkeypatch):
    inferred, counts = Shapes._infer, []

    def counting(shapes, value):
        counts[-1] += 1
        return inferred(shapes, value)

    def unreadable():
        raise AssertionError("a weight was read")

    monkeypatch.setattr(Shapes, "_infer", counting)
    for layers in (4, 8, 16):
        model = Decoder(layers=layers, hidden=512).model()
        for value in model.graph.initializers.values():
            if (tensor := value.const_value).size > 4096:
                value.const_value = ir.LazyTensor(unreadable, tensor.dtype, tensor.shape)
        counts.append(0)
        assert len(rewrite_model(model).fused) == layers
    assert counts[2] - counts[1] <= 2.05 * (counts[1] - counts[0])


@pytest.mark.parametrize(("first_keys", "absorbed"), [(0, "window 300"), (2, "bias")])
def test_a_mask_is_probed_at_length_when_the_tokens_come_first(first_keys, absorbed):
    g = Graph()
    x = g.input("x", FLOAT, ["tokens", 16])
    q, k, v = (g.Transpose(g.Reshape(g.MatMul(x, g.weight(16, 16)), [-1, 2, 8]), perm=[1, 0, 2]) for _ in range(3))
    columns = g.Range(0, g.size(x, 0), 1)
    lag = g.Sub(g.Unsqueeze(columns, [1]), columns)
    visible = g.And(g.GreaterOrEqual(lag, 0), g.Or(g.Less(lag, 300), g.Less(columns, first_keys)))
    weights = g.Softmax(g.Where(visible, g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), LOWEST))
    g.output(g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[1, 0, 2]), [-1, 16]), "y")
    model = g.model()
    _, report = check_on(model, [random_feeds(model, tokens=n) for n in (1, 320)])
    assert absorbed in report.layers[0].absorbed


def test_a_cache_that_is_cut_to_its_window():
    def keep(g, present, name):
        Decoder.keep(g, g.Slice(present, [-3], [2**62], [2]), name)
        return present

    def padding(g):
        return g.Slice(Decoder.padding(g), g.Unsqueeze(g.Neg(g.total), [0]), [2**62], [3])

    model = Decoder(keep=keep, padding=padding, **also(lambda g: g.Less(g.lag(), 4))).model()
    feeds = decoder_feeds(model, 3, 2)[0]
    feeds["attention_mask"] = np.pad(feeds["attention_mask"][[0, 1, 1, 0]], ((0, 0), (6, 0)))
    _, report = check_on(model, [feeds])
    assert report.layers[0].fused
    assert not report.in_place


def test_a_mask_of_only_the_new_tokens():
    def padding(g):
        earlier = g.Expand(1, g.Concat(g.Shape(g.ids, end=1), g.Unsqueeze(g.past_length, [0]), axis=0))
        return g.Unsqueeze(g.Cast(g.Concat(earlier, g.mask, axis=1), to=BOOL), [1, 2])

    model = Decoder(padding=padding).model()
    model.graph.inputs[1].shape = model.graph.inputs[0].shape
    feeds = decoder_feeds(model, 5, 4)[0]
    _, report = check_on(model, [feeds | {"attention_mask": feeds["attention_mask"][:, 5:]}])
    assert report.layers[0].fused
    assert not report.in_place


def test_a_float_mask_may_hold_fractions():
    model = Decoder(masked=lambda g, s: g.Add(s, g.Log(g.Unsqueeze(g.mask, [1, 2])))).model()
    model.graph.inputs[1].dtype = ir.DataType.FLOAT
    feeds = decoder_feeds(model, 5, 4)[0]
    _, report = check_on(model, [feeds | {"attention_mask": feeds["attention_mask"].astype(np.float32) / 2 + 0.25}])
    assert "bias by key" in report.layers[0].absorbed


def test_multimodal_rotary():
    def tables(g, angles):
        ids = g.Cast(g.Unsqueeze(g.input("spatial_ids", INT64, [3, "batch", "tokens"]), [3]), to=FLOAT)
        whole = Decoder.tables(g, g.Mul(ids, np.linspace(1, 0.1, 4)))
        sections = [g.Split(table, [1, 1, 2] * 2, axis=-1, outputs=6) for table in whole]
        picked = [[g.Gather(part, index % 3) for index, part in enumerate(parts)] for parts in sections]
        return [g.Unsqueeze(g.Concat(*parts, axis=-1), [1]) for parts in picked]

    model = Decoder(tables=tables).model()
    feeds = decoder_feeds(model, 5, 4, False)[0] | {"spatial_ids": np.random.default_rng(0).integers(0, 99, (3, 1, 4))}
    _, report = check_on(model, [feeds])
    assert "rotary" in report.layers[0].absorbed


def test_layers_after_an_operator_that_we_do_not_know():
    def merge_heads(g, x):
        return g.Mystery(Decoder.merge_heads(g, x), domain="com.microsoft")

    model = Decoder(layers=2, merge_heads=merge_heads).model()
    assert len(rewrite_model(model).fused) == 2
