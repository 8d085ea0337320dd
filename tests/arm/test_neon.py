"""The case table on the NEON kernels, through replay.cc under an emulator. Run it with .ci/arm."""

import os
import shlex
import struct
import subprocess

import numpy as np
import pytest

from tests.ops import codes
from tests.ops.call import CACHE_INPUT, INPUTS, OUTPUTS, onnx_type
from tests.ops.cases import CASES
from tests.ops.inputs import prepared
from tests.ops.tolerance import BF16, FP16, FP32, assert_matches

COMMAND = shlex.split(os.environ.get("ORT_ATTENTION_REPLAY", ""))
PRECISIONS = (FP32, FP16, BF16)


def pytest_generate_tests(metafunc):
    """Emulation is slow, so the cases take the three types in turn. The smoke cases take all."""
    rows = [
        pytest.param(name, precision, id=f"{name}-{precision.name}")
        for index, (name, case) in enumerate(CASES.items())
        for precision in (PRECISIONS if case.smoke else [PRECISIONS[index % len(PRECISIONS)]])
    ]
    skipped = pytest.param(None, None, marks=pytest.mark.skip(reason="needs the cross build that .ci/arm makes"))
    metafunc.parametrize(("name", "precision"), rows if COMMAND else [skipped])


@pytest.fixture(scope="module")
def replay():
    environment = os.environ | {"ORT_ATTENTION_ISA": "neon"}
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        yield process


def send(process, items):
    for item in items:
        blob = item.tobytes() if isinstance(item, np.ndarray) else str(item).encode()
        process.stdin.write(struct.pack("<Q", len(blob)) + blob)
    process.stdin.flush()


def receive(process):
    header = process.stdout.read(8)
    assert header, f"the replay program ended with status {process.wait()}"
    return process.stdout.read(struct.unpack("<Q", header)[0])


def blank_output(call, name, expected):
    dtype, (*leading, channels) = call.output_type(name), expected.value.shape
    channels = (channels + 1) // 2 if dtype == codes.INT4 else channels
    return np.full((*leading, channels * dtype.itemsize), 0xFF, np.uint8).view(dtype)


def run(process, call, expected):
    homes = {name: CACHE_INPUT.get(name, name) if call.in_place else name for name in expected}
    buffers = call.inputs | {n: blank_output(call, n, expected[n]) for n in expected if homes[n] == n}
    index = list(buffers).index
    message = [call.op, len(call.attributes), *(item for pair in call.attributes.items() for item in pair)]
    message += [len(buffers), *buffers.values(), len(call.inputs)]
    for name, array in call.inputs.items():
        message += [INPUTS[call.op].index(name), index(name), onnx_type(array.dtype), array.ndim, *array.shape]
    message.append(len(call.outputs))
    for name in call.outputs:
        message += [OUTPUTS[call.op].index(name), index(homes[name])]
    send(process, message)

    error = receive(process).decode()
    after = {name: np.frombuffer(receive(process), x.dtype).reshape(x.shape) for name, x in buffers.items()}
    assert not error
    return {name: after[home] for name, home in homes.items()}


def test_case(name, precision, replay):
    call, expected = prepared(CASES[name], precision.dtype)
    assert_matches(call, run(replay, call, expected), expected, precision, name)
