"""A chain of nodes in a real ONNX Runtime session, bound to torch tensors by address."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

import ort_attention
from ort_attention.graph.domain import DOMAIN, OPSET

PROVIDER = "CUDAExecutionProvider"
ORT_DOMAIN = "com.microsoft"
_ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}

# A device tensor, a constant that stays on the host, the name of a value, or an absent input.
Operand: TypeAlias = Tensor | np.ndarray | str | None


class Chain:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}

    def add(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[Tensor] = (), domain: str = "", **attributes: Any
    ) -> str:
        """Appends a node and names its first output, which stays in the graph unless `outputs` has memory for it."""
        names = [f"node{len(self._nodes)}_{slot}" for slot in range(max(len(outputs), 1))]
        self._outputs.update(zip(names, outputs, strict=False))
        operands = [self._name(operand) for operand in inputs]
        while not operands[-1]:
            operands.pop()
        self._nodes.append(helper.make_node(op, operands, names, domain=domain, **attributes))
        return names[0]

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, np.ndarray):
            self._constants.append(numpy_helper.from_array(operand, f"constant{len(self._constants)}"))
            return self._constants[-1].name
        if isinstance(operand, Tensor):
            self._inputs[f"tensor{id(operand)}"] = operand
            return f"tensor{id(operand)}"
        return operand or ""

    def _model(self) -> bytes:
        inputs, outputs = (
            [helper.make_tensor_value_info(name, _ONNX_TYPES[x.dtype], [None] * x.ndim) for name, x in tensors.items()]
            for tensors in (self._inputs, self._outputs)
        )
        graph = helper.make_graph(self._nodes, "chain", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid(*opset) for opset in (("", 18), (ORT_DOMAIN, 1), (DOMAIN, OPSET))]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def start(self, environment: Mapping[str, str], capture: bool) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = [(PROVIDER, {"enable_cuda_graph": str(int(capture))})]
        with mock.patch.dict(os.environ, environment):
            if any(node.domain == DOMAIN for node in self._nodes):
                ort_attention.register(options)
            self._session = onnxruntime.InferenceSession(self._model(), options, providers, enable_fallback=0)
        self._session.disable_fallback()
        if self._session.get_providers()[0] != PROVIDER:
            raise RuntimeError(f"{PROVIDER} did not start")
        self._binding = binding = self._session.io_binding()
        for tensors, bind in ((self._inputs, binding.bind_input), (self._outputs, binding.bind_output)):
            for name, tensor in tensors.items():
                assert tensor.is_contiguous()
                bind(name, tensor.device.type, 0, _ONNX_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())

    def run(self) -> None:
        """Returns when the GPU is done."""
        self._session.run_with_iobinding(self._binding)
