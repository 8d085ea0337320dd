"""Lets a session that `enable` fused answer with the original model, once the fused one has failed on a call."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from ort_attention.errors import describe_error
from ort_attention.runtime.installation import onnxruntime

# A binding belongs to one session and may have been written to, so `run_with_iobinding` cannot be repeated.
_METHODS = ("run", "run_with_ort_values")
_ATTRIBUTE = "_ort_attention_fallback"
_NODE_FAILED = "Non-zero status code returned while running"

_log = logging.getLogger("ort_attention")


class _Fallback:
    def __init__(self, name: str, create_stock: Callable[[], Any]) -> None:
        self.name, self.is_taken = name, False
        self._create_stock, self._stock, self._lock = create_stock, None, threading.Lock()

    def stock(self) -> Any:
        with self._lock:
            self._stock = self._stock or self._create_stock()
            return self._stock


def attach(session: Any, name: str, create_stock: Callable[[], Any]) -> None:
    """`create_stock` must not refer to `session`, whose memory would then wait for the cycle collector."""
    _wrap_methods()
    setattr(session, _ATTRIBUTE, _Fallback(name, create_stock))


def detach(session: Any) -> None:
    vars(session).pop(_ATTRIBUTE, None)


@functools.cache
def _wrap_methods() -> None:
    """For good, since sessions outlive `disable`."""
    for name in _METHODS:
        setattr(onnxruntime().InferenceSession, name, _wrapped(getattr(onnxruntime().InferenceSession, name)))


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(session: Any, *args: Any, **kwargs: Any) -> Any:
        if (fallback := vars(session).get(_ATTRIBUTE)) is None:
            return method(session, *args, **kwargs)
        if fallback.is_taken:
            return method(fallback.stock(), *args, **kwargs)
        try:
            return method(session, *args, **kwargs)
        except Exception as error:  # ONNX Runtime's errors share no base class
            if _NODE_FAILED not in str(error):
                raise
            reason = describe_error(error)
            try:
                stock = fallback.stock()
            except Exception as obstacle:
                _log.warning("%r cannot go back to the original: %r", fallback.name, describe_error(obstacle))
                raise error from None
        outputs = method(stock, *args, **kwargs)  # if this fails too, the inputs are at fault
        fallback.is_taken = True
        _log.warning("%r runs unfused from now on: %r", fallback.name, reason)
        return outputs

    return run
