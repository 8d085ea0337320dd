"""The operators, for those who build graphs themselves.

In an onnxscript function, call them on `opset`, with inputs in order and None for those left out. In a torch module,
call the functions here, with inputs and attributes by name. Under `torch.onnx.export` each becomes one node; outside
it, that node runs in ONNX Runtime on the CPU, without gradients, so that a module can be checked before its export.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from onnxscript.values import Opset

from ort_attention.graph.domain import DOMAIN, OPSET
from ort_attention.graph.operators import schema
from ort_attention.runtime import sessions

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "add_norm",
    "bias_activation",
    "group_query_attention",
    "opset",
    "paged_attention",
    "rotary_embedding",
    "sparse_attention",
    "varlen_attention",
]

opset = Opset(DOMAIN, OPSET)

_FLOAT_ATTRIBUTES = (
    "scale",
    "softcap",
    "qk_norm_epsilon",
    "q_norm_epsilon",
    "k_norm_epsilon",
    "epsilon",
    "weight_offset",
    "alpha",
)
_Result = tuple[Sequence[Any], Any]  # an output's shape and its torch type


def rotary_embedding(input: Tensor, **arguments: Any) -> Any:
    """Returns the rotated `input`, or with `key`, both."""
    operands = [x for x in (input, arguments.get("key")) if x is not None]
    results = _call("RotaryEmbedding", {"input": input, **arguments}, [(x.shape, x.dtype) for x in operands])
    return results if len(results) > 1 else results[0]


def group_query_attention(query: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Returns `output`, `present_key`, `present_value` and, with `qk_output`, `output_qk`.

    Give `total_sequence_length` as an integer, such as `past_key.shape[2] + query.shape[1]`.
    """
    return _contiguous("GroupQueryAttention", query, arguments)


def sparse_attention(query: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Returns `output`, `present_key` and `present_value`. Give `total_sequence_length` as an integer."""
    return _contiguous("SparseAttention", query, arguments)


def paged_attention(query: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Returns `output` and both caches. Use the returned caches: torch does not know that the node writes in place."""
    caches = [_required(arguments, name) for name in ("key_cache", "value_cache")]
    results = [_output(query, arguments), *((cache.shape, cache.dtype) for cache in caches)]
    return _call("PagedAttention", {"query": query, **arguments}, results)


def varlen_attention(query: Tensor, **arguments: Any) -> Tensor:
    """Returns `output`. Give `total_sequence_length`, the padded length, as an integer."""
    total = _on_host(_required(arguments, "total_sequence_length"), query)
    inputs = {"query": query, **arguments, "total_sequence_length": total}
    return _call("VarlenAttention", inputs, [_output(query, arguments)])[0]


def add_norm(input: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Returns `output` and `sum`."""
    likes = [input if (like := arguments.get(name)) is None else like for name in ("output_like", "residual")]
    return _call("AddNorm", {"input": input, **arguments}, [(input.shape, like.dtype) for like in likes])


def bias_activation(input: Tensor, **arguments: Any) -> Tensor:
    """Returns `output`."""
    channels = input.shape[-1] // 2 if arguments.get("gated") else input.shape[-1]
    return _call("BiasActivation", {"input": input, **arguments}, [([*input.shape[:-1], channels], input.dtype)])[0]


def _on_host(length: Any, like: Tensor) -> Tensor:
    import torch

    return torch.scalar_tensor(length, dtype=torch.int32, device=like.device)


def _required(arguments: dict[str, Any], name: str) -> Any:
    if arguments.get(name) is None:
        raise TypeError(f"the argument {name} is required")
    return arguments[name]


def _head_sizes(query: Tensor, arguments: dict[str, Any]) -> list[int]:
    """Of K and of V."""
    heads, kv_heads = _required(arguments, "num_heads"), _required(arguments, "kv_num_heads")
    if arguments.get("key") is None:
        return [query.shape[-1] // (heads + 2 * kv_heads)] * 2
    return [_required(arguments, name).shape[-1] // kv_heads for name in ("key", "value")]


def _output(query: Tensor, arguments: dict[str, Any]) -> _Result:
    value_size = _head_sizes(query, arguments)[1]
    return [*query.shape[:-1], arguments["num_heads"] * value_size], query.dtype


def _contiguous(op_type: str, query: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, ...]:
    import torch

    total = _required(arguments, "total_sequence_length")
    if isinstance(total, torch.Tensor):
        raise TypeError("total_sequence_length must be an integer, not a tensor, since it gives the outputs' shapes")
    results, key = [_output(query, arguments)], arguments.get("key")
    # A length that is only known to be symbolic is never 0 to torch.
    appends = key is None or not isinstance(key.shape[1], int) or key.shape[1] > 0
    grows = appends and not arguments.get("sliding_window_cache")
    for name, size in zip(("past_key", "past_value"), _head_sizes(query, arguments), strict=True):
        if (past := arguments.get(name)) is None:
            results.append(([query.shape[0], arguments["kv_num_heads"], total, size], query.dtype))
        else:
            rows = torch.sym_max(past.shape[2], total) if grows else past.shape[2]
            results.append(([*past.shape[:2], rows, past.shape[3]], past.dtype))
    if arguments.get("qk_output"):
        results.append(([query.shape[0], arguments["num_heads"], query.shape[1], total], query.dtype))
    total = _on_host(total, query)
    return _call(op_type, {"query": query, **arguments, "total_sequence_length": total}, results)


def _call(op_type: str, arguments: dict[str, Any], results: Sequence[_Result]) -> tuple[Tensor, ...]:
    import torch

    names = schema(op_type)
    given = {name: value for name, value in arguments.items() if value is not None}
    if unknown := [name for name in given if name not in (*names["inputs"], *names["attributes"])]:
        raise TypeError(f"{op_type} has no input or attribute {unknown[0]!r}")
    last = max(index for index, name in enumerate(names["inputs"]) if name in given)
    inputs = [given.get(name) for name in names["inputs"][: last + 1]]
    attributes = {
        name: float(value) if name in _FLOAT_ATTRIBUTES else int(value) if isinstance(value, bool) else value
        for name, value in given.items()
        if name in names["attributes"]
    }
    shapes, dtypes = zip(*results, strict=True)
    if not (torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export()):
        return _run(op_type, inputs, attributes, dtypes)
    if torch.jit.is_tracing():
        raise RuntimeError(f"{op_type} can only be exported with torch.onnx.export(..., dynamo=True)")
    name = f"{DOMAIN}::{op_type}"
    return tuple(
        torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes, version=OPSET)
    )


def _run(op_type: str, inputs: list[Any], attributes: dict[str, Any], dtypes: Sequence[Any]) -> tuple[Tensor, ...]:
    import torch
    from onnx_ir import tensor_adapters

    # Copies, because PagedAttention writes to its inputs.
    arrays = {f"input_{i}": ir.tensor(x.detach().cpu()).numpy().copy() for i, x in enumerate(inputs) if x is not None}
    values = {name: ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in arrays.items()}
    outputs = [ir.val(f"output_{i}", tensor_adapters.from_torch_dtype(dtype)) for i, dtype in enumerate(dtypes)]
    slots = [values.get(f"input_{i}") for i in range(len(inputs))]
    node = ir.node(op_type, slots, attributes, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(list(values.values()), outputs, nodes=[node], opset_imports={"": 21, DOMAIN: OPSET}, name=op_type)
    session = sessions.create_session(ir.Model(graph, ir_version=10), sessions.quiet_options())
    results = session.run_with_ort_values(None, {name: sessions.to_value(array) for name, array in arrays.items()})
    return tuple(
        torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(dtype).to(inputs[0].device)
        for array, dtype in zip(map(sessions.to_array, results), dtypes, strict=True)
    )
