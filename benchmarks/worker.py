"""Rows run in a process of their own, so that a GPU fault or a hang costs one row and not the run."""

from __future__ import annotations

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _in_worker(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(module), function)(*arguments)


class Worker:
    """Calls functions in another process, and replaces that process when one fails."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pool: ProcessPoolExecutor | None = None

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_in_worker, module, function, *arguments).result(self._timeout)
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None
