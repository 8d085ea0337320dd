"""A process that holds sessions on the CPU for verification, which may kill it at any moment.

It reads pickled requests from standard input, each the name of a method of `Sessions` and its arguments. It answers
each with an error's text or None, and the result.
"""

from __future__ import annotations

import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from ort_attention.errors import describe_error
from ort_attention.runtime.binding import bind
from ort_attention.runtime.installation import onnxruntime
from ort_attention.runtime.values import to_array, to_value

_FATAL_ONLY = 4


class Sessions:
    def __init__(self) -> None:
        self._loaded: dict[int, Any] = {}

    def load(self, key: int, source: bytes | str, config: Mapping[str, str], library: str, optimize: bool) -> None:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.register_custom_ops_library(library)
        # Each of these would hold on to memory, and a deep model has thousands of intermediate values.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.enable_mem_reuse = optimize
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # sessions take turns
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for name, value in config.items():
            options.add_session_config_entry(name, value)
        self._loaded[key] = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        self._loaded[key].disable_fallback()

    def load_reference(self, key: int, source: bytes) -> None:
        from onnx.reference import ReferenceEvaluator

        self._loaded[key] = ReferenceEvaluator(source)

    def run(
        self, key: int, arrays: Mapping[str, np.ndarray], outputs: Sequence[str], shared: Mapping[str, str]
    ) -> dict[str, np.ndarray]:
        """`shared` names, for an output, the input whose buffer it is written to."""
        session = self._loaded[key]
        if not hasattr(session, "io_binding"):
            with np.errstate(all="ignore"):
                return dict(zip(outputs, map(np.asarray, session.run(outputs, arrays)), strict=True))
        buffers = {name: np.array(arrays[name], order="C") for name in shared.values()}
        values = {name: to_value(buffer) for name, buffer in buffers.items()}
        binding = bind(
            session, {**arrays, **values}, outputs, {output: values[name] for output, name in shared.items()}
        )
        session.run_with_iobinding(binding)
        results = zip(outputs, binding.get_outputs(), strict=True)
        return {n: buffers[shared[n]] if n in shared else np.array(to_array(v)) for n, v in results if v.is_tensor()}

    def clear(self) -> None:
        self._loaded.clear()


def _listen(source: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """In a thread of its own, so that the process ends with its parent even in the middle of a run."""
    try:
        while True:
            requests.put(pickle.load(source))
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # ONNX Runtime prints
    # On Windows, a library that looks at standard input as it loads would wait for the listener's read to end.
    source = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(source, requests), daemon=True).start()
    sessions = Sessions()
    while True:
        pickle.dump(_answer(sessions, *requests.get()), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _answer(sessions: Sessions, method: str, arguments: Sequence[Any]) -> tuple[str | None, Any]:
    try:
        return None, getattr(sessions, method)(*arguments)
    except Exception as error:  # ONNX Runtime's errors share no base class
        return describe_error(error), None


if __name__ == "__main__":
    main()
