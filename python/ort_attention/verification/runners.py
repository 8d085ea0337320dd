"""The ways to run a model for comparison. Each loads its model when it is first used."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import describe_error
from ort_attention.files.save import serialize
from ort_attention.files.tensors import replace_tensors
from ort_attention.graph.reading import all_nodes
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind
from ort_attention.runtime.installation import onnxruntime
from ort_attention.verification.compare import Arrays

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SPARE_ROWS = 11


class RunError(Exception):
    """A model did not load, or refused its inputs."""


class Runner:
    def __init__(self, model: ir.Model, *, optimize: bool = False, widen: bool = False) -> None:
        self._source = model
        self._optimize = optimize
        self._widen = widen

    @functools.cached_property
    def _model(self) -> ir.Model:
        return _float32_copy(self._source) if self._widen else self._source

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self._model)

    @functools.cached_property
    def _engine(self) -> Any:
        """The loaded model, or why it did not load."""
        try:
            return self._load()
        except Exception as error:  # ONNX Runtime's errors share no base class
            return RunError(describe_error(error))

    @property
    def load_error(self) -> RunError | None:
        return self._engine if isinstance(self._engine, RunError) else None

    def run(self, arrays: Arrays, *, in_place: bool = False) -> Arrays:
        if self.load_error:
            raise self.load_error
        inputs = [entry for entry in self.signature.inputs if entry.name in arrays]
        try:
            return self._run({e.name: arrays[e.name].astype(e.dtype.numpy(), copy=False) for e in inputs}, in_place)
        except Exception as error:
            raise RunError(describe_error(error)) from error

    def _load(self) -> Any:
        options = sessions.quiet_options()
        # Each of these would hold on to memory, and a deep model has thousands of intermediate values.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.enable_mem_reuse = self._optimize
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # two sessions take turns
        if not self._optimize:
            options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        return sessions.create_session(self._model, options)

    def _run(self, arrays: Arrays, in_place: bool) -> Arrays:
        used_length = self.signature.find(Role.USED_LENGTH)
        buffers = self._preallocate(arrays) if in_place or (used_length and used_length.name not in arrays) else {}
        values = {name: sessions.to_value(array) for name, array in arrays.items()}
        shared = {past.present or "": values[past.name] for past in self.signature.pasts if past.present in buffers}
        binding = bind(self._engine, values, self.signature.outputs, shared)
        self._engine.run_with_iobinding(binding)
        outputs = zip(self.signature.outputs, binding.get_outputs(), strict=True)
        return {n: buffers[n] if n in buffers else sessions.to_array(v) for n, v in outputs if v.is_tensor()}

    def _preallocate(self, arrays: Arrays) -> Arrays:
        """Moves each past into a larger buffer. Returns, for each present, the rows that will be in use."""
        mask = self.signature.find(Role.MASK)
        assert mask is not None
        total, used = arrays[mask.name].shape[-1], {}
        for past in self.signature.pasts:
            axis, old = past.axes.index(Axis.PAST), arrays[past.name]
            # NaN shows it if a row beyond the length reaches an output.
            filler = np.nan if past.dtype.is_floating_point() else 0
            buffer = np.full((*old.shape[:axis], total + _SPARE_ROWS, *old.shape[axis + 1 :]), filler, old.dtype)
            leading = (slice(None),) * axis
            buffer[(*leading, slice(old.shape[axis]))] = old
            arrays[past.name], used[past.present or ""] = buffer, buffer[(*leading, slice(total))]
        if used_length := self.signature.find(Role.USED_LENGTH):
            arrays[used_length.name] = np.array([total], used_length.dtype.numpy())
            arrays[mask.name] = np.pad(arrays[mask.name], [(0, 0), (0, _SPARE_ROWS)])
        return used


class ReferenceRunner(Runner):
    """The `onnx` package's own evaluator: slow, but it defines the standard operators."""

    def _load(self) -> Any:
        return ReferenceEvaluator(serialize(self._model, lambda _: None))

    def _run(self, arrays: Arrays, in_place: bool) -> Arrays:
        with np.errstate(all="ignore"):
            return dict(zip(self.signature.outputs, map(np.asarray, self._engine.run(None, arrays)), strict=True))


def _float32_copy(source: ir.Model) -> ir.Model:
    def widen(tensor: ir.TensorProtocol) -> ir.TensorProtocol | None:
        return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name) if tensor.dtype in _HALF_TYPES else None

    model = source.clone()
    replace_tensors(model, widen)
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    for node in all_nodes(model):
        values += node.outputs
        for name in ("to", "dtype", "output_dtype", "softmax_precision"):
            if name in node.attributes and node.attributes[name].value in _HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    for value in values:
        if isinstance(value.type, ir.TensorType) and value.dtype in _HALF_TYPES:
            value.type = ir.TensorType(ir.DataType.FLOAT)  # a clone shares its type objects with its source
    return model
