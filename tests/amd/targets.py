"""The plugin provider as a target of the case table: on an AMD GPU, an NVIDIA GPU or the lane emulator.

The library decides which. It is the installed one, unless ORT_ATTENTION_LIBRARY names another.
"""

import ctypes
import functools
import os
import weakref
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import ort_attention
from ort_attention.runtime import plugin
from tests.ops import memory
from tests.ops.backends import CUDA_PROVIDER, Target, session_options
from tests.ops.tolerance import BF16, FP16, FP32

PATH = ort_attention.get_library_path()
# A library also answers for the runtime that it was linked with.
LIBRARY = ctypes.CDLL(PATH)
IS_HIP = hasattr(LIBRARY, "hipMalloc")
IS_EMULATED = hasattr(LIBRARY, "blockIdx")
VENDOR = 0x1002 if IS_HIP else 0x10DE
KERNELS = ["mfma", "portable"] if IS_HIP else ["portable"]
NEIGHBOURS = {plugin.MIGRAPHX_PROVIDER if IS_HIP else CUDA_PROVIDER} & set(onnxruntime.get_available_providers())
PRECISIONS = (FP32, FP16, BF16)


def _absence():
    try:
        plugin.load(PATH)
    except ort_attention.InputError:
        if os.environ.get("ORT_ATTENTION_REQUIRE_PLUGIN"):
            raise
        return "needs the plugin provider and a GPU, or the emulator that .ci/hip builds"
    return None


ABSENCE = _absence()


def on_plugin(names, rows):
    """Parametrises a test, or leaves one skipped row."""
    skipped = pytest.param(*[None] * len(names), id="no-plugin", marks=pytest.mark.skip(reason=ABSENCE or ""))
    return pytest.mark.parametrize(names, [skipped] if ABSENCE else rows)


def _hip(function, *arguments):
    if status := getattr(LIBRARY, function)(*arguments):
        raise RuntimeError(f"{function}: error {status}")


class HipMemory:
    device = "gpu"
    address = 0

    def __init__(self, size):
        self._size, pointer = size, c_void_p()
        _hip("hipMalloc", byref(pointer), c_size_t(size))
        self.address = pointer.value

    def __del__(self):
        LIBRARY.hipFree(c_void_p(self.address))

    def fill(self, byte):
        self.write(0, np.full(self._size, byte, np.uint8))

    def write(self, offset, data):
        self._copy(self.address + offset, data.ctypes.data, len(data))

    def read(self, offset, size):
        data = np.empty(size, np.uint8)
        self._copy(data.ctypes.data, self.address + offset, size)
        return data

    @staticmethod
    def _copy(to, source, size, any_direction=4):
        if size:
            _hip("hipMemcpy", c_void_p(to), c_void_p(source), c_size_t(size), any_direction)

    @staticmethod
    def synchronize():
        _hip("hipDeviceSynchronize")


class Binding(onnxruntime.IOBinding):
    """ONNX Runtime's own binds by address only to devices that it has a name for, and AMD's have none."""

    @staticmethod
    def _device(name):
        arguments = ("cpu", 0) if name == "cpu" else ("gpu", 0, VENDOR)
        return onnxruntime.OrtDevice.make(*arguments)._get_c_device()

    def bind_input(self, name, device, _, *tensor):
        self._iobinding.bind_input(name, self._device(device), *tensor)

    def bind_output(self, name, device, _=0, *tensor):
        self._iobinding.bind_output(name, self._device(device), *tensor)


@dataclass(frozen=True)
class PluginTarget(Target):
    neighbour: str | None = None
    on_gpu = True
    memory = HipMemory if IS_HIP else memory.GpuMemory

    def __str__(self):
        return super().__str__() + "-beside" * bool(self.neighbour)

    def session(self, model, options=None):
        options = options or session_options(**{"session.disable_cpu_ep_fallback": "1"})
        options.intra_op_num_threads = 1
        plugin.add_providers(options, PATH, {self.neighbour: {}} if self.neighbour else {})
        with mock.patch.dict(os.environ, ORT_ATTENTION_GPU_KERNELS=self.kernels):
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
        session.disable_fallback()
        assert session.get_providers()[:-1] == [plugin.PROVIDER, *filter(None, [self.neighbour])]
        session.io_binding = functools.partial(Binding, weakref.proxy(session))
        return session


def target(kernels=KERNELS[0], precision=FP16, neighbour=None):
    return PluginTarget("plugin", kernels, precision, neighbour)
