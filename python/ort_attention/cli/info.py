"""`ort-attention info`."""

from __future__ import annotations

import argparse
import ctypes
import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ort_attention.cli import options, terminal
from ort_attention.errors import InputError, describe_error
from ort_attention.graph.domain import DOMAIN, OPSET, native
from ort_attention.runtime import plugin
from ort_attention.runtime.installation import onnxruntime, overlap_problem
from ort_attention.runtime.library import get_library_path

if TYPE_CHECKING:
    import numpy as np

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
# The type, tokens and head size of the calls whose GPU kernels are named.
_TRIALS = {
    "float16 prefill, heads of 64": ("float16", 256, 64),
    "float16 prefill, heads of 128": ("float16", 256, 128),
    "float16 decode": ("float16", 1, 128),
    "float32 prefill": ("float32", 256, 64),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ort-attention info --json"
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    build, gpus = native(), _gpus()
    runtime_problem = _problem(onnxruntime)
    facts = {
        "version": build.version,
        "domain": DOMAIN,
        "opset": OPSET,
        "operators": list(build.operators()),
        "library": _problem(get_library_path) or get_library_path(),
        "python": platform.python_version(),
        "onnx": importlib.metadata.version("onnx"),
        "onnxruntime": None if runtime_problem else onnxruntime().__version__,
        "providers": [] if runtime_problem else onnxruntime().get_available_providers(),
        "isa": os.environ.get("ORT_ATTENTION_ISA") or build.cpu_isas()[0],
        "isas": build.cpu_isas(),
        "cuda_architectures": build.cuda_architectures,
        "gpus": gpus,
        "problem": runtime_problem or overlap_problem(),
    }
    backends = {name: _backend(name, runtime_problem, bool(gpus)) for name in ("cpu", "cuda", "hip")}
    kernels = {call: _gpu_kernel(*trial) for call, trial in _TRIALS.items() if backends["cuda"]["usable"]}
    if args.json:
        terminal.print_json(facts | {"backends": backends, "cuda_kernels": kernels})
        return 0
    rows = [(name.replace("_", " "), ", ".join(v) if isinstance(v, list) else v) for name, v in facts.items() if v]
    rows += [(f"{name} backend", state["reason"] or "works") for name, state in backends.items()]
    rows += [(f"kernel for {call}", kernel) for call, kernel in kernels.items() if kernel]
    terminal.print_table(("", ""), rows)
    return 0


def _problem(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Exception as error:
        return describe_error(error)
    return None


def _backend(name: str, runtime_problem: str | None, has_gpu: bool) -> dict[str, Any]:
    not_built = _problem(lambda: get_library_path(name))
    reason: str | None
    if name == "hip":
        reason = "not built" if not_built else runtime_problem or _problem(_find_amd_host)
    else:
        no_gpu = "no NVIDIA GPU or driver was found" if name == "cuda" and not has_gpu else None
        reason = not_built or runtime_problem or no_gpu or _problem(lambda: _try_a_node(name))
    return {"built": not not_built, "usable": not reason, "reason": reason}


def _find_amd_host() -> None:
    if plugin.ROCM_PROVIDER not in plugin.amd_providers():
        plugin.load(get_library_path("hip"))


def _run_node(op: str, feeds: dict[str, np.ndarray], device: str, **attributes: int) -> np.ndarray:
    """The first output. Only a real run shows that driver, runtime and kernels fit together."""
    import onnx_ir as ir

    from ort_attention.runtime import sessions

    given = {name: ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape) for name, array in feeds.items()}
    inputs, output = (
        [*map(given.get, native().operators()[op]["inputs"])],
        ir.val("y", next(iter(given.values())).dtype),
    )
    node = ir.node(op, inputs, attributes, domain=DOMAIN, outputs=[output])
    graph = ir.Graph([*given.values()], [output], nodes=[node], opset_imports={"": 18, DOMAIN: OPSET}, name="info")
    return sessions.create_session(ir.Model(graph, ir_version=8), sessions.quiet_options(1), device).run(None, feeds)[0]


def _try_a_node(device: str) -> None:
    """A quarter turn of one pair of channels."""
    import numpy as np

    arrays = {"input": [[[1, 0]]], "cos_cache": [[0]], "sin_cache": [[1]]}
    feeds = {name: np.array(data, np.float32) for name, data in arrays.items()} | {
        "position_ids": np.zeros(1, np.int64)
    }
    if (result := _run_node("RotaryEmbedding", feeds, device).ravel().tolist()) != [0, 1]:
        raise InputError(f"a trial rotation gave {result}, not [0, 1]")


def _gpu_kernel(dtype: str, tokens: int, head_size: int) -> str | None:
    import numpy as np

    feeds = dict.fromkeys(("query", "key", "value"), np.zeros((1, tokens, head_size), dtype))
    feeds |= {"seqlens_k": np.array([tokens - 1], np.int32), "total_sequence_length": np.array(tokens, np.int32)}
    failure = _problem(lambda: _run_node("GroupQueryAttention", feeds, "cuda", num_heads=1, kv_num_heads=1))
    return failure or native().take_gpu_kernel()


def _gpus() -> list[str]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, found = ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        device, name, digits = ctypes.c_int(), ctypes.create_string_buffer(256), [ctypes.c_int(), ctypes.c_int()]
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        for digit, attribute in zip(digits, _CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, device)
        found.append(f"{name.value.decode(errors='replace')} (sm_{digits[0].value}{digits[1].value})")
    return found
