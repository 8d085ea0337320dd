"""Tensors in host or GPU memory, each in an allocation of its own so that sanitizers see every overrun."""

import ctypes
import functools
import math
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p

import numpy as np

GUARD_BYTES = 256
GUARD_BYTE = 0xFF  # NaN in float32, float16, bfloat16 and float8e4m3fn


class HostMemory:
    device = "cpu"

    def __init__(self, size):
        self._bytes = np.empty(size, np.uint8)
        self.address = self._bytes.ctypes.data

    def fill(self, byte):
        self._bytes[:] = byte

    def write(self, offset, data):
        self._bytes[offset : offset + len(data)] = data

    def read(self, offset, size):
        return self._bytes[offset : offset + size].copy()

    @staticmethod
    def synchronize():
        pass


class _Driver:
    """The CUDA driver comes with every GPU, so these tests need no array library and no caching allocator."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), 0)

    def _call(self, function, *arguments):
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"{function}: {(name.value or b'error').decode()} ({status})")

    def __call__(self, function, *arguments):
        self._call("cuCtxSetCurrent", self._context)  # a context is current per thread
        self._call(function, *arguments)


driver = functools.cache(_Driver)


def compute_capability():
    """The major version of GPU 0."""
    major, attribute = c_int(), 75
    driver()("cuDeviceGetAttribute", byref(major), attribute, 0)
    return major.value


def free_gpu_bytes():
    free, total = c_size_t(), c_size_t()
    driver()("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


class GpuMemory:
    device = "cuda"
    address = 0

    def __init__(self, size):
        self._driver, self._size, pointer = driver(), size, c_uint64()
        self._driver("cuMemAlloc_v2", byref(pointer), c_size_t(size))
        self.address = pointer.value

    def __del__(self):
        if self.address:
            # Unchecked: after a kernel's fault every call fails, and the test has reported the first.
            self._driver._library.cuMemFree_v2(c_uint64(self.address))

    def fill(self, byte):
        self._driver("cuMemsetD8_v2", c_uint64(self.address), c_ubyte(byte), c_size_t(self._size))

    def write(self, offset, data):
        if len(data):
            target = c_uint64(self.address + offset)
            self._driver("cuMemcpyHtoD_v2", target, c_void_p(data.ctypes.data), c_size_t(len(data)))

    def read(self, offset, size):
        data = np.empty(size, np.uint8)
        if size:
            self._driver("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), c_uint64(self.address + offset), c_size_t(size))
        return data

    @staticmethod
    def synchronize():
        driver()("cuCtxSynchronize")


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Tensor:
    """A tensor that an operator may write starts out poisoned, between two guards."""

    def __init__(self, memory_type, shape, dtype, *, writable=False, misaligned=False):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.size = math.prod(self.shape) * self.dtype.itemsize
        self._guard = GUARD_BYTES * writable
        self._offset = self._guard + self.dtype.itemsize * misaligned
        self._memory = memory_type(max(self._offset + self.size + self._guard, 1))
        self.device, self.address = memory_type.device, self._memory.address + self._offset
        if writable:
            self._memory.fill(GUARD_BYTE)

    def write(self, array, first_element=0):
        assert array.dtype == self.dtype
        assert first_element * self.dtype.itemsize + array.nbytes <= self.size
        self._memory.write(self._offset + first_element * self.dtype.itemsize, as_bytes(array))

    def read(self, shape=None, first_element=0):
        shape = self.shape if shape is None else shape
        offset, size = first_element * self.dtype.itemsize, math.prod(shape) * self.dtype.itemsize
        return self._memory.read(self._offset + offset, size).view(self.dtype).reshape(shape)

    def guards_are_intact(self):
        starts = self._offset - self._guard, self._offset + self.size
        return all((self._memory.read(start, self._guard) == GUARD_BYTE).all() for start in starts)
