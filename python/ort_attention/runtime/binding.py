"""Binds a call's inputs and outputs, and with them a cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ort_attention.runtime.values import to_value


def bind(
    session: Any,
    inputs: Mapping[str, Any],
    outputs: Iterable[str],
    buffers: Mapping[str, Any] | None = None,
    device: str = "cpu",
    binding: Any = None,
) -> Any:
    """An IOBinding: a new one, or `binding`, which keeps what is not named.

    `inputs` are OrtValues, or arrays on the host. An output that has one of the `buffers` is written there: a present
    that gets its past's is updated in place. ONNX Runtime allocates the others, on `device`.
    """
    binding = binding or session.io_binding()
    # An OrtValue does not keep alive the array whose memory it shares.
    binding.arrays = {name: np.require(x, requirements="C") for name, x in inputs.items() if isinstance(x, np.ndarray)}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, to_value(binding.arrays[name]) if name in binding.arrays else value)
    for name in outputs:
        if buffers and name in buffers:
            binding.bind_ortvalue_output(name, buffers[name])
        else:
            binding.bind_output(name, device)
    return binding
