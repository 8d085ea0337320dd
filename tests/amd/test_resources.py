"""The compiler's report on each kernel of a HIP build, which it leaves in the library: no spills, and the LDS fits."""

import os
import re
import subprocess
from pathlib import Path

import pytest

LIBRARY = os.environ.get("ORT_ATTENTION_HIP_BUILD")
WAVE_SIZES = {"gfx90a": 64, "gfx942": 64, "gfx1030": 32, "gfx1100": 32}
BUILT = [name for name in WAVE_SIZES if not LIBRARY or f"--{name}".encode() in Path(LIBRARY).read_bytes()]
FAMILIES = {
    "MfmaAttention",
    "PortableAttention",
    *(
        f"{x}Kernel"
        for x in ("Merge", "Prepare", "Rotary", "Copy", "Dequantise", "Norm", "Activation", "Reach", "Summary")
    ),
}

pytestmark = [
    pytest.mark.skipif(not LIBRARY, reason="needs the HIP build that .ci/hip makes"),
    pytest.mark.parametrize("architecture", BUILT or ["none"]),
]


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def code_objects(architecture, tmp_path):
    """A file for each source of the library."""
    library, files = Path(LIBRARY).read_bytes(), []
    for offset, size in re.findall(rf"--{architecture}\s.*offset=(\d+)&size=(\d+)", run("roc-obj-ls", LIBRARY)):
        files.append(tmp_path / f"{offset}.o")
        files[-1].write_bytes(library[int(offset) :][: int(size)])
    return files


def test_no_kernel_spills_or_outgrows_the_lds(architecture, code_objects):
    """LDS that a launch asks for is not in the report; the emulator refuses too much of that."""
    notes = run("llvm-readelf-19", "--notes", *code_objects)
    kernels = [dict(re.findall(r"(?m)^    \.(\w+): +(\S+)$", entry)) for entry in re.split(r"(?m)^  - ", notes)]
    kernels = [kernel for kernel in kernels if "name" in kernel]
    assert {family for family in FAMILIES for kernel in kernels if family in kernel["name"]} == FAMILIES
    limits = {"sgpr_spill_count": 0, "vgpr_spill_count": 0, "private_segment_fixed_size": 0}
    limits["group_segment_fixed_size"] = 64 << 10
    excess = [f"{k['name']} {field} {k[field]}" for k in kernels for field in limits if int(k[field]) > limits[field]]
    assert not excess, "\n".join(["See Reread in gpu/common/hip.h for spills of scalar registers.", *excess])
    assert {int(kernel["wavefront_size"]) for kernel in kernels} == {WAVE_SIZES[architecture]}


def test_cdna_builds_use_the_matrix_cores_in_every_type(architecture, code_objects):
    code = run("llvm-objdump-19", "--disassemble", f"--mcpu={architecture}", *code_objects)
    types = set(re.findall(r"v_mfma_f32_16x16x\d+_?(f32|f16|bf16)", code))
    assert types == ({"f32", "f16", "bf16"} if WAVE_SIZES[architecture] == 64 else set())
