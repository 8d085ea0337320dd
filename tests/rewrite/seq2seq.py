"""A small encoder-decoder, in the files that optimum makes of one."""

import json

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from ort_attention.files import save_model
from tests.rewrite.graphs import BOOL, FLOAT, INT64, LOWEST, Decoder, Graph

KINDS = ("key", "value")


class Step(Decoder):
    """The decoder of the first call, or with `has_cache` of the later ones. It counts its own positions."""

    layers, kv_heads, hidden = 2, 4, 32
    has_mask = False

    def __init__(self, **changes):
        super().__init__(**changes)
        self.weights = {}

    def shared(self, name, *shape):
        """Both decoders have the same weights, under the same names."""
        name = f"{name}.{self.layer}"
        random = np.random.default_rng(list(name.encode()))
        self.weights[name] = (random.standard_normal(shape) * 1.5 / np.sqrt(shape[-1])).astype(np.float32)
        return name

    def linear(self, x, name):
        product = self.MatMul(x, self.shared(name, self.hidden, self.hidden))
        return self.Add(product, self.shared(f"{name}_bias", self.hidden))

    def past(self, side, kind):
        return self.input(f"past_key_values.{self.layer}.{side}.{kind}", FLOAT, ["batch", 4, f"{side}_rows", 8])

    def first_position(self):
        return self.past_length

    def model(self):
        self.layer, self.ids = 0, self.input("input_ids", INT64, ["batch", "tokens"])
        self.seen = self.input("encoder_attention_mask", INT64, ["batch", "encoder_rows"])
        self.mask = self.has_mask and self.input("attention_mask", INT64, ["batch", "total"])
        self.states = self.has_cache or self.input("encoder_hidden_states", FLOAT, ["batch", "encoder_rows", 32])
        self.past_length = self.size("past_key_values.0.decoder.key", 2) if self.has_cache else self.constant(0)
        count = self.size(self.ids, 1)
        self.total = self.Add(self.past_length, count)
        self.rows = self.Unsqueeze(self.Range(self.past_length, self.total, 1), [1])
        self.columns = self.Range(0, self.total, 1)
        positions = self.Range(self.first_position(), self.Add(self.first_position(), count), 1)
        x = self.Gather(self.shared("tokens", self.vocabulary, 32), self.ids)
        x = self.Add(x, self.Gather(self.shared("positions", 2048, 32), positions))
        for layer in range(self.layers):
            self.layer = layer
            x = self.cross(self.own(x))
        self.output(self.MatMul(x, self.shared("head", 32, self.vocabulary)), "logits", ["batch", "tokens", 50])
        self.outputs.insert(0, self.outputs.pop())
        self.initializers += [onnx.numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        return Graph.model(self)

    def visible(self):
        return super().visible() if self.has_mask else self.rule()

    def projected(self, x, side):
        """The keys for the product come from before those that are kept, as in a trace."""
        parts = [self.Reshape(self.linear(x, f"{side}_{kind}"), [0, 0, 4, 8]) for kind in KINDS]
        return self.Transpose(parts[0], perm=[0, 2, 3, 1]), *(self.Transpose(p, perm=[0, 2, 1, 3]) for p in parts)

    def kept(self, side, *tensors):
        for kind, tensor in zip(KINDS, tensors, strict=True):
            self.output(tensor, f"present.{self.layer}.{side}.{kind}", ["batch", 4, f"{side}_present", 8])

    def attention(self, x, side, keys, values, masked):
        scores = self.scale(self.MatMul(self.split_heads(self.linear(x, f"{side}_query")), keys))
        mixed = self.merge_heads(self.mix(self.softmax(masked(scores)), values))
        return self.Add(x, self.linear(mixed, f"{side}_out"))

    def own(self, x):
        keys, *new = self.projected(x, "decoder")
        if self.has_cache:
            new = [self.join(self.past("decoder", kind), each) for kind, each in zip(KINDS, new, strict=True)]
            keys = self.Transpose(new[0], perm=[0, 1, 3, 2])
        self.kept("decoder", *new)
        return self.attention(x, "decoder", keys, new[1], self.masked)

    def cross(self, x):
        if self.has_cache:
            keys, values = self.Transpose(self.past("encoder", "key"), perm=[0, 1, 3, 2]), self.past("encoder", "value")
        else:
            keys, stored, values = self.projected(self.states, "encoder")
            self.kept("encoder", stored, values)
        bias = self.Where(self.Unsqueeze(self.Cast(self.seen, to=BOOL), [1, 2]), 0.0, LOWEST)
        return self.attention(x, "encoder", keys, values, lambda scores: self.Add(scores, bias))


def merged(later=None, **changes):
    """`later` are changes to the decoder of the later calls alone."""
    steps = {"else_branch": Step(has_cache=False, **changes), "then_branch": Step(**changes | (later or {}))}
    graphs = {name: ir.to_proto(step.model()).graph for name, step in steps.items()}
    g, outputs, weights = Graph(), list(graphs["else_branch"].output), steps["else_branch"].weights
    g.inputs += {each.name: each for graph in graphs.values() for each in graph.input}.values()
    g.initializers += [each for each in graphs["else_branch"].initializer if each.name in weights]
    branches = {}
    for name, graph in graphs.items():
        nothing = onnx.numpy_helper.from_array(np.zeros((0, 4, 1, 8), np.float32))
        absent = [each.name for each in outputs if each not in graph.output]
        nodes = [*graph.node, *(helper.make_node("Constant", [], [each], value=nothing) for each in absent)]
        results = [helper.make_tensor_value_info(each.name, FLOAT, None) for each in outputs]
        own = [each for each in graph.initializer if each.name not in weights]
        branches[name] = helper.make_graph(nodes, name, [], results, own)
    flag = g.input("use_cache_branch", BOOL, [1])
    g.nodes.append(helper.make_node("If", [flag], [each.name for each in outputs], **branches))
    g.outputs = outputs
    return g.model()


def write_folder(folder, *, is_merged):
    g = Graph()
    embedded = g.Gather(g.weight(50, 32) * 5, g.input("input_ids", INT64, ["batch", "tokens"]))
    g.output(embedded, "last_hidden_state", ["batch", "tokens", 32])
    separate = {"decoder_model": Step(has_cache=False).model(), "decoder_with_past_model": Step().model()}
    for name, model in ({"decoder_model_merged": merged()} if is_merged else separate).items():
        save_model(model, folder / f"{name}.onnx")
    save_model(g.model(), folder / "encoder_model.onnx")
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": 1, "forced_bos_token_id": 2}))
    return folder
