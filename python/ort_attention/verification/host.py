"""Keeps the worker process that runs the models, and stops it when it overruns the budget.

ONNX Runtime cannot be interrupted while it loads a model or runs a node, and made-up inputs can crash it or make it
take any amount of memory. In a process of its own, none of that reaches the caller.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import psutil

from ort_attention.verification.budget import Budget, OverBudget

_POLL_SECONDS = 0.01
_NO_MEMORY = re.compile("bad_alloc|bad allocation|(Failed|Unable) to allocate|MemoryError")
_current: contextvars.ContextVar[Host] = contextvars.ContextVar("host")


class RunError(Exception):
    """A model did not load, or refused its inputs."""


class Host:
    def __init__(self) -> None:
        self.loaded: set[int] = set()  # the keys of the sessions that the worker holds
        self._process: psutil.Popen | None = None
        self._thread = futures.ThreadPoolExecutor(1, "ort-attention")

    def ask(self, method: str, *arguments: Any, budget: Budget, most_bytes: int | None = None) -> Any:
        """Calls a method of `runtime.worker.Sessions`, which may take `most_bytes` more than the worker has."""
        budget.check_time()
        process = self._process = self._process or _start()
        limit = min(budget.total_bytes, _private_bytes(process) + (most_bytes or budget.total_bytes))
        try:
            answer = self._thread.submit(_exchange, process, (method, arguments))
            while not futures.wait([answer], _POLL_SECONDS).done:
                budget.check_time()
                if _private_bytes(process) > limit:
                    raise OverBudget(f"a call takes more than the budget of {(most_bytes or limit) >> 20} MiB")
            error, result = answer.result()
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
            status = process.returncode
            self.stop()
            if status == -getattr(signal, "SIGKILL", 0):
                raise OverBudget("the system ended a call, probably for lack of memory") from None
            raise RunError(f"the process that ran it ended with status {status}") from None
        except BaseException:
            self.stop()
            raise
        if error and _NO_MEMORY.search(error):
            raise OverBudget("a call takes more memory than there is")
        if error:
            raise RunError(error)
        return result

    def clear(self) -> None:
        if self._process and self.loaded:
            self.loaded.clear()
            with contextlib.suppress(OverBudget, RunError):
                self.ask("clear", budget=Budget(0, seconds=10))

    def stop(self) -> None:
        process, self._process = self._process, None
        self.loaded.clear()
        if process:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            # Leaving the block closes the pipes, which flushes, and waits.
            with contextlib.suppress(OSError), process:
                pass

    def close(self) -> None:
        self.stop()
        self._thread.shutdown()


@contextlib.contextmanager
def hosting() -> Iterator[Host]:
    """Blocks inside this one share its worker, which takes a moment to start."""
    if outer := _current.get(None):
        try:
            yield outer
        finally:
            outer.clear()
        return
    with contextlib.closing(Host()) as host:
        token = _current.set(host)
        try:
            yield host
        finally:
            _current.reset(token)


def _start() -> psutil.Popen:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise RunError("this program has no Python interpreter to run it in")
    command = [sys.executable, "-P", "-m", "ort_attention.runtime.worker"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        # There an environment's python.exe only launches the real one, whose memory could not be watched.
        command[0], environment["__PYVENV_LAUNCHER__"] = sys._base_executable, sys.executable
    pipe = subprocess.PIPE
    return psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


def _exchange(process: psutil.Popen, request: object) -> Any:
    pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _private_bytes(process: psutil.Popen) -> int:
    """Weights that are mapped from their file do not count, since the system can drop them. On macOS they do."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(memory.vms if sys.platform == "win32" else memory.rss - getattr(memory, "shared", 0))
