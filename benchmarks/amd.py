"""Times the operators on an AMD GPU, through the plugin provider, beside MIGraphX's own where ONNX Runtime has it.

python -m benchmarks.amd
python -m benchmarks.amd "s2048 h32/8 d128 bfloat16" "t8192 b16 page16 float16"
"""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime

from ort_attention import InputError, MismatchError, get_library_path
from ort_attention.bench import graphs
from ort_attention.bench.chain import ORT_DOMAIN, Chain
from ort_attention.bench.shapes import SYNTAX, Shape
from ort_attention.bench.timing import Timing, seconds_of, take_turns
from ort_attention.bench.workloads import Workload
from ort_attention.cli import terminal
from ort_attention.errors import describe_error
from ort_attention.graph.domain import DOMAIN
from ort_attention.runtime import plugin
from ort_attention.runtime.library import register_operators
from ort_attention.runtime.sessions import quiet_options, to_value

SHAPES = [
    *(f"{shape} float16" for shape in ("s512", "s4096", "s4096 d64", "s4096 w1024", "s4096 sparse", "s4096 rotary")),
    *(f"{shape} float16" for shape in ("t4096", "t32768", "t4096 b16", "t4096 b16 page16", "t4096 b16 int8")),
    "s4096 bfloat16",
    "s2048 float32",
]
CONTENDERS = ("mfma", "portable", "migraphx")
AMD = 0x1002
# A chain's data should outgrow the GPU's last cache, and its calls outweigh the cost of a run.
CHAIN_BYTES, MAX_COPIES = 512 << 20, 16


class DeviceChain:
    """A chain whose tensors were copied to the GPU."""

    def __init__(self, chain: Chain, contender: str) -> None:
        self.chain, options, providers = chain, quiet_options(1), None
        if contender == "migraphx":
            providers = [plugin.MIGRAPHX_PROVIDER]
        else:
            # MIGraphX takes no node here, but lends its stream.
            plugin.add_providers(register_operators(options), get_library_path("hip"), {n: {} for n in _migraphx()})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with mock.patch.dict(os.environ, ORT_ATTENTION_GPU_KERNELS=contender):
            self._session = onnxruntime.InferenceSession(chain._model(), options, providers, enable_fallback=0)
        arrays = {id(array): array for array in (*chain._inputs.values(), *chain._outputs.values())}
        self._values = {key: _upload(array) for key, array in arrays.items()}
        self._binding = self._session.io_binding()
        for name, array in chain._inputs.items():
            self._binding.bind_ortvalue_input(name, self._values[id(array)])
        for name, array in chain._outputs.items():
            self._binding.bind_ortvalue_output(name, self._values[id(array)])

    def seconds_per_call(self) -> float:
        return seconds_of(partial(self._session.run_with_iobinding, self._binding)) / len(self.chain.outputs)

    def last_output(self) -> np.ndarray:
        output = np.empty_like(self.chain.outputs[-1])
        onnxruntime.copy_tensors([self._values[id(self.chain.outputs[-1])]], [to_value(output)])
        return output


def _migraphx() -> list[str]:
    return [name for name in plugin.amd_providers() if name == plugin.MIGRAPHX_PROVIDER]


def _upload(array: np.ndarray) -> Any:
    source = to_value(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, source.element_type(), "gpu", 0, AMD)
    onnxruntime.copy_tensors([source], [value])
    return value


def _checked(workload: Workload, contender: str) -> DeviceChain:
    copies = min(max(CHAIN_BYTES // workload.shape.bytes_read(), 1), MAX_COPIES)
    chain = DeviceChain(graphs.fused(workload, copies, ORT_DOMAIN if contender == "migraphx" else DOMAIN), contender)
    chain.seconds_per_call()
    workload.check(chain.last_output(), contender)
    return chain


def measure(shape: Shape, seconds: float) -> list[str]:
    workload = Workload(shape)
    chains = {name: _checked(workload, name) for name in ("mfma", "portable")}
    if _migraphx():
        try:
            chains["migraphx"] = _checked(workload, "migraphx")
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            terminal.say(f"{shape}: without MIGraphX: {describe_error(error)}")
    samples = take_turns({name: chain.seconds_per_call for name, chain in chains.items()}, seconds)
    timings = {name: Timing.of(each) for name, each in samples.items()}
    ours = timings["mfma"].milliseconds / 1e3
    times = [f"{timings[name].milliseconds * 1e3:.1f}" if name in timings else "-" for name in CONTENDERS]
    flops = "-" if shape.rotary else f"{shape.flops() / ours / 1e12:.3g}"
    return [str(shape), *times, flops, f"{shape.bytes_read() / ours / 1e9:.3g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="SHAPE", help=SYNTAX)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender and shape")
    arguments = parser.parse_args()
    try:
        plugin.load(get_library_path("hip"))
        rows = [measure(shape, arguments.seconds) for shape in [*map(Shape.parse, arguments.shapes)]]
    except (InputError, MismatchError) as error:
        sys.exit(f"error: {error}")
    terminal.print_table(("shape", *(f"{name} us" for name in CONTENDERS), "TFLOP/s", "GB/s read"), rows)


if __name__ == "__main__":
    main()
