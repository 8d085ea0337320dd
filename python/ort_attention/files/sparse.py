"""Makes sparse initializers dense, as ONNX Runtime does when it loads them. onnx_ir has no form for them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from ort_attention.errors import InputError

_MOST_BYTES = 1 << 30


def has_sparse(graph: onnx.GraphProto) -> bool:
    return any(each.sparse_initializer for each in _graphs(graph))


def densify(graph: onnx.GraphProto, subject: str) -> None:
    total = 0
    for each in _graphs(graph):
        for sparse in each.sparse_initializer:
            about = f"the sparse initializer '{sparse.values.name}' of {subject}"
            if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
                raise InputError(f"{about} is external data, which is not supported; save it inside the model")
            try:
                values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
                if (total := total + math.prod(sparse.dims) * values.itemsize) > _MOST_BYTES:
                    raise InputError(f"{about} is too large: sparse initializers may take 1 GiB as dense ones")
                dense = np.zeros(list(sparse.dims), values.dtype)
                # The indices are either flat, or one row of coordinates for each value.
                dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
            except (IndexError, KeyError, TypeError, ValueError) as error:
                raise InputError(f"{about} is damaged: {error}") from error
            each.initializer.append(numpy_helper.from_array(dense, sparse.values.name))
        del each.sparse_initializer[:]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from _graphs(attribute.g)
