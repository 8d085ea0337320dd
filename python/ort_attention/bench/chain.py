"""Independent copies of one call in a real session, with every tensor bound by address.

Several copies make a short call outweigh the cost of `run`, and keep decode's caches out of the processor's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ort_attention.bench.workloads import Array
from ort_attention.graph.domain import DOMAIN, OPSET
from ort_attention.runtime.installation import onnxruntime
from ort_attention.runtime.library import register_operators
from ort_attention.runtime.sessions import quiet_options

ORT_DOMAIN = "com.microsoft"
_ALIGNMENT = 64  # as ONNX Runtime aligns its own tensors
_HUGE_PAGE = 2 << 20  # NumPy asks for these from 4 MiB on, and the limits are measured on them


def _onnx_type(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


class Chain:
    def __init__(self) -> None:
        self.outputs: list[Array] = []  # one for each copy
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}

    def input(self, values: Array) -> str:
        """A graph input with its own copy of the values."""
        alignment = _HUGE_PAGE if values.nbytes >= _HUGE_PAGE // 2 else _ALIGNMENT
        memory = np.empty(values.nbytes + 2 * alignment, np.uint8)
        start = -memory.ctypes.data % alignment
        name = f"input{len(self._inputs)}"
        self._inputs[name] = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        self._inputs[name][...] = values
        return name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def add(self, op: str, *inputs: str, domain: str = "", in_place: Sequence[str] = (), **attributes: Any) -> str:
        """Appends a node and names its first output. Its others are written over the inputs named `in_place`."""
        names = [f"node{len(self._nodes)}_{slot}" for slot in range(1 + len(in_place))]
        self._outputs.update({name: self._inputs[source] for name, source in zip(names[1:], in_place, strict=True)})
        self._nodes.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
        return names[0]

    def keep(self, name: str, like: Array) -> Array:
        """Makes a value a graph output, and returns its memory."""
        self._outputs[name] = self._inputs.pop(self.input(np.zeros_like(like)))
        return self._outputs[name]

    def _model(self) -> bytes:
        inputs, outputs = (
            [helper.make_tensor_value_info(name, _onnx_type(array), array.shape) for name, array in arrays.items()]
            for arrays in (self._inputs, self._outputs)
        )
        graph = helper.make_graph(self._nodes, "chain", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid(*opset) for opset in (("", 21), (ORT_DOMAIN, 1), (DOMAIN, OPSET))]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def start(self, threads: int) -> None:
        options = register_operators(quiet_options(threads))
        # Otherwise this session's idle threads would take cores from the contender that runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime().InferenceSession(self._model(), options, ["CPUExecutionProvider"])
        self._binding = binding = self._session.io_binding()
        for arrays, bind in ((self._inputs, binding.bind_input), (self._outputs, binding.bind_output)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, _onnx_type(array), list(array.shape), array.ctypes.data)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)
