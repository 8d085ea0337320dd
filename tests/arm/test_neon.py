"""The case table on the NEON kernels, through replay.cc under an emulator. Run it with .ci/arm."""

import os
import shlex
import struct
import subprocess

import numpy as np
import pytest

from tests.cpu.test_tiles import NAMES as PREFILL_NAMES
from tests.ops import codes
from tests.ops.call import CACHE_INPUT, INPUTS, OUTPUTS, onnx_type
from tests.ops.cases import CASES, PROMPT
from tests.ops.inputs import prepared
from tests.ops.tolerance import BF16, FP16, FP32, assert_matches

COMMAND = shlex.split(os.environ.get("ORT_ATTENTION_REPLAY", ""))
NO_BUILD = "needs the cross build that .ci/arm makes"
PRECISIONS = (FP32, FP16, BF16)


def pytest_generate_tests(metafunc):
    """Emulation is slow, so the cases take the three types in turn. The smoke cases take all."""
    if "precision" not in metafunc.fixturenames:
        return
    rows = [
        pytest.param(name, precision, id=f"{name}-{precision.name}")
        for index, (name, case) in enumerate(CASES.items())
        for precision in (PRECISIONS if case.smoke else [PRECISIONS[index % len(PRECISIONS)]])
    ]
    skipped = pytest.param(None, None, marks=pytest.mark.skip(reason=NO_BUILD))
    metafunc.parametrize(("name", "precision"), rows if COMMAND else [skipped])


def emulated(cpu):
    environment = os.environ | {"ORT_ATTENTION_ISA": "neon", "QEMU_CPU": cpu}
    return subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


@pytest.fixture(scope="module")
def replay():
    """The Cortex-A53 has the base instruction set and nothing more."""
    with emulated("cortex-a53") as process:
        yield process


@pytest.fixture(scope="module")
def replay_with_bfmmla():
    if not COMMAND:
        pytest.skip(NO_BUILD)
    with emulated("max,sve=off,pauth=off") as process:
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


@pytest.mark.parametrize("name", PREFILL_NAMES)
def test_bfmmla_matches_the_reference(name, replay_with_bfmmla):
    call, expected = prepared(CASES[name], BF16.dtype)
    assert_matches(call, run(replay_with_bfmmla, call, expected), expected, BF16, name)


def test_bfmmla_is_chosen_where_there_is_one(replay_with_bfmmla, replay):
    """It rounds the weights, which shows in the last bits."""
    call, expected = prepared(PROMPT, BF16.dtype)
    plain, rounded = (run(process, call, expected)["output"] for process in (replay, replay_with_bfmmla))
    assert plain.tobytes() != rounded.tobytes()
