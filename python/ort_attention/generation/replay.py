"""The buffers of a decode step that CUDA replays as a graph."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from ort_attention.analysis.signature import Input
from ort_attention.runtime import sessions

_ALIGNMENT = 256


class InputBuffer:
    """All inputs of a step, end to end in one device buffer, since each copy to a GPU costs several kernels' time."""

    def __init__(self, feeds: dict[str, np.ndarray], binding: Any, device: str) -> None:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in feeds.values()]
        self._host = np.zeros(sum(sizes), np.uint8)
        self._device = sessions.to_value(self._host.copy(), device)
        self._views = {}
        for (name, array), offset in zip(feeds.items(), itertools.accumulate(sizes, initial=0), strict=False):
            self._views[name] = np.ndarray(array.shape, array.dtype, self._host, offset)
            binding.bind_input(name, device, 0, array.dtype, list(array.shape), self._device.data_ptr() + offset)

    def upload(self, feeds: dict[str, np.ndarray]) -> None:
        for name, array in feeds.items():
            self._views[name][...] = array
        self._device.update_inplace(self._host)


class FixedStep(NamedTuple):
    """The buffers of a decode step. A captured graph holds their addresses, so they are refilled, never replaced."""

    fed: list[Input]
    inputs: InputBuffer
    logits: Any
    binding: Any
    options: Any
