"""What the figures were measured on, and that machine's limits."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path

import psutil

from ort_attention.errors import InputError
from ort_attention.graph.domain import native, version
from ort_attention.runtime.installation import onnxruntime


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def isa() -> str:
    available = native().cpu_isas()
    chosen = os.environ.get("ORT_ATTENTION_ISA") or available[0]
    if chosen not in available:
        raise InputError(f"ORT_ATTENTION_ISA must be one of {', '.join(available)} on this CPU, not {chosen!r}")
    return str(chosen)


def cores() -> int:
    """The physical cores that this process may use, which is how many threads ONNX Runtime starts by default."""
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    cpus = os.sched_getaffinity(0)
    return len({_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def uncached_bytes() -> int:
    """A working set that the last-level cache cannot hold."""
    match = re.match(r"(\d+)K", _read("/sys/devices/system/cpu/cpu0/cache/index3/size"))
    return min(max(8 * 1024 * int(match[1]) if match else 0, 256 << 20), 1 << 30)


def describe() -> dict[str, str]:
    name = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "isa": isa(),
        "onnxruntime": onnxruntime().__version__,
        "ort_attention": version(),
    }


def seconds_at_limit(bound: str, work: float, threads: int) -> float:
    """How long `work` would take at this moment's limit: FLOPs for "fma", bytes for "read" and "copy"."""
    if bound == "fma":
        rate = native().measure_fma(isa(), threads)
    elif bound == "read":
        rate = native().measure_read(uncached_bytes(), threads)
    else:
        rate = native().measure_copy(max(int(work), threads << 16), threads)
    return float(work / rate / 1e9)
