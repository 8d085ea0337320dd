"""Runs a call through a real ONNX Runtime session, on each backend that this machine has."""

import os
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import ort_attention
from ort_attention import _native
from tests.ops import codes, memory, reference
from tests.ops.call import CACHE_INPUT, HOST_INPUTS, PAGED, onnx_type
from tests.ops.tolerance import BF16, FP16, FP32, PRECISIONS, Precision, assert_matches

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def session_options(**config):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(ort_attention.get_library_path()))
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = 2
    for key, value in ({"session.intra_op.allow_spinning": "0"} | config).items():
        options.add_session_config_entry(key, value)
    return options


@dataclass(frozen=True)
class Target:
    """A backend at one precision. Its name is in the test's id, for `pytest -k "cuda-sm90 and bf16"`."""

    device: str
    kernels: str  # an ISA, or a GPU path
    precision: Precision

    def __str__(self):
        return f"{self.device}-{self.kernels}-{self.precision.name}"

    @property
    def dtype(self):
        return self.precision.dtype

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def memory(self):
        return memory.GpuMemory if self.on_gpu else memory.HostMemory

    def session(self, model, options=None, **provider_options):
        options = options or session_options()
        if self.on_gpu:
            # With this entry, a node that the CUDA provider does not take is an error.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            options.intra_op_num_threads = 1
            tf32 = str(int(self.precision != FP32))
            provider, provider_options = CUDA_PROVIDER, {"use_tf32": tf32} | provider_options
            environment = {"ORT_ATTENTION_GPU_KERNELS": self.kernels, "ORT_ATTENTION_TF32": tf32}
        else:
            provider, environment = CPU_PROVIDER, {"ORT_ATTENTION_ISA": self.kernels}
        with mock.patch.dict(os.environ, environment):
            providers = [(provider, provider_options)]
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
        session.disable_fallback()
        assert session.get_providers()[0] == provider, f"{provider} did not start"
        return session

    def check(self, call, expected=None, label="", session=None):
        """Runs the call, compares every output with the reference, and returns the outputs."""
        expected = expected or reference.evaluate(call)
        try:
            results = Run(self, call, expected, session).execute()
        except Exception as error:
            raise pytest.fail.Exception(f"{label} {self} {error}".strip(), pytrace=False) from None
        assert_matches(call, results, expected, self.precision, f"{label} {self}")
        return results


class Run:
    """A call's tensors in the target's memory, bound to a session.

    `expected` gives the outputs' shapes. ONNX Runtime allocates those that it lacks.
    """

    def __init__(self, target, call, expected, session=None):
        self.target, self.call = target, call
        self.session = session or target.session(call.model())
        caches = {CACHE_INPUT[name] for name in expected if name in CACHE_INPUT}
        self.written = caches if call.in_place or call.op == PAGED else set()
        self.inputs, self.outputs = {}, {}
        for name, array in call.inputs.items():
            self.inputs[name] = self._tensor(name, array.shape, array.dtype, writable=name in self.written)
            self.inputs[name].write(array)
        for name, wanted in expected.items():
            if call.in_place and name in CACHE_INPUT:
                self.outputs[name] = self.inputs[CACHE_INPUT[name]]
                continue
            dtype, (*leading, channels) = call.output_type(name), wanted.value.shape
            channels = (channels + 1) // 2 if dtype == codes.INT4 else channels
            self.outputs[name] = self._tensor(name, (*leading, channels), dtype, writable=True)
        self.bind()

    def bind(self):
        """Binds by address, the one way that works for every type, device and release."""

        def arguments(name, tensor):
            return name, tensor.device, 0, onnx_type(tensor.dtype), list(tensor.shape), tensor.address

        self.binding = self.session.io_binding()
        for name, tensor in self.inputs.items():
            self.binding.bind_input(*arguments(name, tensor))
        for name in self.call.outputs:
            if name in self.outputs:
                self.binding.bind_output(*arguments(name, self.outputs[name]))
            else:
                self.binding.bind_output(name, self.target.device)

    def _tensor(self, name, shape, dtype, writable):
        place = memory.HostMemory if name in HOST_INPUTS else self.target.memory
        return memory.Tensor(place, shape, dtype, writable=writable, misaligned=self.call.misaligned)

    def launch(self):
        self.target.memory.synchronize()  # the session's stream does not wait for our copies
        self.session.run_with_iobinding(self.binding)
        self.target.memory.synchronize()

    def changed_inputs(self):
        return {
            name
            for name, array in self.call.inputs.items()
            if not np.array_equal(memory.as_bytes(self.inputs[name].read()), memory.as_bytes(array))
        }

    def results(self):
        overrun = [name for name, tensor in self.outputs.items() if not tensor.guards_are_intact()]
        assert not overrun, f"wrote outside {overrun}"
        return {name: tensor.read() for name, tensor in self.outputs.items()}

    def execute(self):
        self.launch()
        changed = self.changed_inputs() - self.written
        assert not changed, f"wrote to the inputs {sorted(changed)}"
        return self.results()


def _gpu_paths():
    """The GPU paths that can run here, best first."""
    if CUDA_PROVIDER not in onnxruntime.get_available_providers() or "cuda" not in _native.backends:
        return []
    try:
        major = memory.compute_capability()
    except (OSError, RuntimeError):  # no driver, or no GPU
        return []
    return ["sm90"] * (major == 9) + ["sm80"] * (major >= 8) + ["portable"]


ISAS, GPU_PATHS = list(_native.cpu_isas()), _gpu_paths()
CPU_TARGETS = [Target("cpu", isa, precision) for precision in (FP32, FP16, BF16) for isa in ISAS]
GPU_TARGETS = [Target("cuda", path, precision) for precision in PRECISIONS for path in GPU_PATHS]
# Targets of one type are adjacent, so that consecutive tests share one evaluation of the reference.
TARGETS = sorted(CPU_TARGETS + GPU_TARGETS, key=lambda target: target.dtype.name)
# Every kernel family once, and every device once, each in its most used type.
EACH_BACKEND = [t for t in TARGETS if t.precision == (FP16 if t.on_gpu else FP32)]
EACH_DEVICE = [t for t in EACH_BACKEND if t.kernels in ISAS[:1] + GPU_PATHS[:1]]
CPU = Target("cpu", ISAS[0], FP32)


def on(targets):
    """Parametrises a test's `target`. Put it nearest the function, so that the target varies fastest."""
    return pytest.mark.parametrize("target", targets, ids=str) if targets else _needs_gpu


def _needs_gpu(test):
    skipped = pytest.param(
        None, id="no-gpu", marks=pytest.mark.skip(reason="needs a GPU, onnxruntime-gpu and a CUDA build")
    )
    return pytest.mark.parametrize("target", [skipped])(test)


def gpu_only(targets):
    return [target for target in targets if target.on_gpu]
