version: str
backends: list[str]
cuda_architectures: str

def operators() -> dict[str, dict[str, list[str]]]:
    """The names of each operator's `inputs`, `outputs` and `attributes`."""

def cpu_isas() -> list[str]:
    """The instruction sets that can run here, best first."""

def measure_fma(isa: str, threads: int) -> float:
    """GFLOP/s of independent fused multiply-adds."""

def measure_read(bytes: int, threads: int) -> float:
    """GB/s of reading a buffer."""

def measure_copy(bytes: int, threads: int) -> float:
    """GB/s of copying a buffer."""
