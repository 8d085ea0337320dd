"""A small decoder whose every step a test can spell differently, or twist."""

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
LOWEST = float(np.finfo(np.float32).min)


class Graph:
    """`g.Add(x, 1.0)` adds a node. Numbers, lists and arrays among the inputs become initializers."""

    opset = 18

    def __init__(self):
        self.nodes, self.inputs, self.outputs, self.initializers = [], [], [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*inputs, outputs=1, domain="", **attributes):
            names = [f"{op_type}_{len(self.nodes)}_{index}" for index in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op_type, inputs, names, domain=domain, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape):
        return self.random.standard_normal(shape) * 1.5 / np.sqrt(shape[0])

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, value, name, shape=None, dtype=FLOAT):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, dtype, shape))

    def size(self, value, axis):
        return self.Gather(self.Shape(value), axis)

    def model(self):
        graph = helper.make_graph(self.nodes, "test", self.inputs, self.outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return ir.from_proto(helper.make_model(graph, opset_imports=opsets, ir_version=10))


class Decoder(Graph):
    """Llama's attention. `Decoder(scale=...)` replaces a method or a size; a method gets the decoder as `g`."""

    layers, heads, kv_heads, head_size, hidden, vocabulary = 1, 4, 2, 8, 16, 50
    has_cache = True

    def __init__(self, **changes):
        super().__init__()
        for name, change in changes.items():
            assert hasattr(type(self), name), name
            setattr(self, name, change.__get__(self) if callable(change) else change)

    def model(self):
        self.ids = self.input("input_ids", INT64, ["batch", "tokens"])
        self.mask = self.input("attention_mask", INT64, ["batch", "total" if self.has_cache else "tokens"])
        self.positions = self.input("position_ids", INT64, ["batch", "tokens"])
        shape = ["batch", self.kv_heads, "past", self.head_size]
        names = [f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value")]
        self.pasts = [self.input(f"past_key_values.{name}", FLOAT, shape) for name in names if self.has_cache]

        self.past_length = self.size(self.pasts[0], 2) if self.has_cache else self.constant(0)
        self.total = self.Add(self.past_length, self.size(self.ids, 1))
        self.rows = self.Unsqueeze(self.Range(self.past_length, self.total, 1), [1])
        self.columns = self.Range(0, self.total, 1)
        self.cos, self.sin = self.tables(self.angles())
        x = self.Gather(self.random.standard_normal((self.vocabulary, self.hidden)), self.ids)
        for layer in range(self.layers):
            self.layer = layer
            x = self.block(x)
        self.output(x, "logits", ["batch", "tokens", self.hidden])
        self.outputs.insert(0, self.outputs.pop())
        return super().model()

    def block(self, x):
        mixed = self.attend(*self.project(x))
        return self.Add(x, self.MatMul(mixed, self.weight(self.heads * self.head_size, self.hidden)))

    def angles(self):
        frequencies = 100.0 ** -np.linspace(0, 1, self.head_size // 2)
        return self.Mul(self.Cast(self.Unsqueeze(self.positions, [1, 3]), to=FLOAT), frequencies)

    def tables(self, angles):
        doubled = self.Concat(angles, angles, axis=-1)
        return self.Cos(doubled), self.Sin(doubled)

    def project(self, x):
        counts = (self.heads, self.kv_heads, self.kv_heads)
        return [self.split_heads(self.MatMul(x, self.weight(self.hidden, n * self.head_size))) for n in counts]

    def split_heads(self, x):
        return self.Transpose(self.Reshape(x, [0, 0, -1, self.head_size]), perm=[0, 2, 1, 3])

    def norm(self, x):
        return x

    def rms(self, x, axes=(-1,), epsilon=1e-2):
        return self.Div(x, self.Sqrt(self.Add(self.ReduceMean(self.Mul(x, x), list(axes)), epsilon)))

    def halves(self, x):
        return self.Split(x, axis=-1, num_outputs=2, outputs=2)

    def swap(self, x):
        first, second = self.halves(x)
        return self.Concat(self.Neg(second), first, axis=-1)

    def rotate(self, x):
        return self.Add(self.Mul(x, self.cos), self.Mul(self.swap(x), self.sin))

    def prepare_query(self, q):
        return self.rotate(self.norm(q))

    def prepare_key(self, k):
        return self.rotate(self.norm(k))

    def join(self, past, new):
        return self.Concat(past, new, axis=2)

    def keep(self, present, name):
        self.output(present, name, ["batch", self.kv_heads, "present", self.head_size])
        return present

    def append(self, new, kind):
        if not self.has_cache:
            return new
        return self.keep(self.join(f"past_key_values.{self.layer}.{kind}", new), f"present.{self.layer}.{kind}")

    def repeat(self, x):
        copies = self.Expand(self.Unsqueeze(x, [2]), [1, 1, self.heads // self.kv_heads, 1, 1])
        return self.Reshape(copies, [0, self.heads, -1, self.head_size])

    def repeat_values(self, x):
        return self.repeat(x)

    def scores(self, q, k):
        return self.scale(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])))

    def scale(self, scores):
        return self.Mul(scores, self.head_size**-0.5)

    def cap(self, scores, cap=2.0):
        return self.Mul(self.Tanh(self.Div(scores, cap)), cap)

    def causal(self):
        return self.LessOrEqual(self.columns, self.rows)

    def lag(self):
        return self.Sub(self.rows, self.columns)

    def rule(self):
        return self.causal()

    def padding(self):
        return self.Unsqueeze(self.Cast(self.mask, to=BOOL), [1, 2])

    def visible(self):
        return self.And(self.rule(), self.padding())

    def masked(self, scores):
        return self.Add(scores, self.Where(self.visible(), 0.0, LOWEST))

    def softmax(self, scores):
        return self.Softmax(scores, axis=-1)

    def mix(self, weights, v):
        return self.MatMul(weights, v)

    def merge_heads(self, x):
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def attend(self, q, k, v):
        q, k, v = self.prepare_query(q), self.append(self.prepare_key(k), "key"), self.append(v, "value")
        weights = self.softmax(self.masked(self.scores(q, self.repeat(k))))
        return self.merge_heads(self.mix(weights, self.repeat_values(v)))
