"""One call of one operator: what the reference evaluates and what a backend runs."""

from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper

DOMAIN = "ai.ort_attention"
ROTARY, GQA, SPARSE, PAGED = "RotaryEmbedding", "GroupQueryAttention", "SparseAttention", "PagedAttention"
VARLEN, NORM, ACTIVATION = "VarlenAttention", "AddNorm", "BiasActivation"

# Spelled out rather than asked of the library: saved models depend on this order.
INPUTS = {
    ROTARY: ("input", "position_ids", "cos_cache", "sin_cache", "key", "angles"),
    GQA: (
        *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache"),
        *("sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight"),
        *("k_norm_weight", "query_seqlens", "key_mask", "key_starts", "key_ends", "query_segments", "key_segments"),
        *("relative_bias", "qkv_bias"),
    ),
    SPARSE: (
        *("query", "key", "value", "past_key", "past_value", "block_row_indices", "block_col_indices"),
        *("total_sequence_length", "key_total_sequence_lengths", "cos_cache", "sin_cache", "key_mask"),
    ),
    PAGED: (
        *("query", "key", "value", "key_cache", "value_cache", "cumulative_sequence_length", "past_seqlens"),
        *("block_table", "cos_cache", "sin_cache", "slot_mapping", "head_sink", "q_norm_weight", "k_norm_weight"),
        *("k_scale", "v_scale", "attention_metadata"),
    ),
    VARLEN: (
        *("query", "key", "value", "cumulative_sequence_length", "total_sequence_length", "token_positions"),
        *("cos_cache", "sin_cache", "attention_bias", "head_sink", "q_norm_weight", "k_norm_weight", "key_mask"),
        *("key_starts", "key_ends", "query_segments", "key_segments", "relative_bias", "qkv_bias"),
    ),
    NORM: ("input", "residual", "bias", "weight", "shift", "output_like"),
    ACTIVATION: ("input", "bias", "up"),
}
OUTPUTS = {
    ROTARY: ("output", "key_output"),
    GQA: ("output", "present_key", "present_value", "output_qk"),
    SPARSE: ("output", "present_key", "present_value"),
    PAGED: ("output", "key_cache_out", "value_cache_out"),
    VARLEN: ("output",),
    NORM: ("output", "sum"),
    ACTIVATION: ("output",),
}
# The inputs of VarlenAttention that are packed like its tokens.
PER_TOKEN = ("query", "key", "value", "key_mask", "key_starts", "key_ends", "query_segments", "key_segments")
HOST_INPUTS = ("total_sequence_length", "attention_metadata")
CACHE_INPUT = {
    "present_key": "past_key",
    "present_value": "past_value",
    "key_cache_out": "key_cache",
    "value_cache_out": "value_cache",
}
TYPED_BY = CACHE_INPUT | {"output": "output_like", "sum": "residual"}  # an output has the type of this input, if given


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(nodes, inputs, outputs, initializers=()):
    """A model that the oldest supported ONNX Runtime loads. `inputs` and `outputs` map names to numpy types."""

    def declare(types):
        return [helper.make_tensor_value_info(name, onnx_type(dtype), None) for name, dtype in types.items()]

    graph = helper.make_graph(nodes, "test", declare(inputs), declare(outputs), initializers)
    opsets = [helper.make_opsetid(*opset) for opset in (("", 21), (DOMAIN, 1), ("com.microsoft", 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _slots(order, present):
    names = [name if name in present else "" for name in order]
    while names and not names[-1]:
        names.pop()
    return names


@dataclass(frozen=True, eq=False)
class Call:
    op: str
    inputs: dict  # name -> array; an absent input has no entry
    attributes: dict = field(default_factory=dict)
    outputs: tuple = ("output",)
    in_place: bool = False  # each cache output is bound to its input's memory
    misaligned: bool = False  # tensors start one element past an aligned address
    domain: str = DOMAIN

    @property
    def dtype(self):
        return self.inputs[INPUTS[self.op][0]].dtype

    def output_type(self, name):
        like = self.inputs.get(TYPED_BY.get(name))
        return self.dtype if like is None else like.dtype

    def with_inputs(self, **changes):
        """A copy with these inputs replaced; None removes one."""
        return replace(self, inputs={k: v for k, v in (self.inputs | changes).items() if v is not None})

    def with_attributes(self, **changes):
        return replace(self, attributes={k: v for k, v in (self.attributes | changes).items() if v is not None})

    def node(self):
        inputs, outputs = _slots(INPUTS[self.op], self.inputs), _slots(OUTPUTS[self.op], self.outputs)
        return helper.make_node(self.op, inputs, outputs, name="node", domain=self.domain, **self.attributes)

    def model(self):
        inputs = {name: array.dtype for name, array in self.inputs.items()}
        model = make_model([self.node()], inputs, {name: self.output_type(name) for name in self.outputs})
        if self.domain != DOMAIN:  # ONNX Runtime's own PagedAttention must know its inputs' ranks
            for value, array in zip(model.graph.input, self.inputs.values(), strict=True):
                value.type.CopyFrom(helper.make_tensor_type_proto(onnx_type(array.dtype), [None] * array.ndim))
        return model
