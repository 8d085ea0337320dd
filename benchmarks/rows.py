"""What a row is: one thing to measure, whom to measure it against, and its targets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ort_attention.bench.shapes import Shape

Record = dict[str, Any]
# By contender: `us` and `spread` if it was timed, and `failure` if it refused the call or gave a wrong answer.
Results = dict[str, Record]

TITLES = {
    "original": "original",  # a whole model, as it was exported
    "optimised": "optimizer",  # what onnxruntime.transformers.optimizer makes of it
    "packed": "packed",  # that, in its packing mode
    "best": "ORT's best",  # the fastest of those three
    "builder": "builder",  # the model that onnxruntime-genai's builder makes of the same weights
    "rebuilt": "builder, fused",
    "loop": "a loop",  # the optimizer's file, on one text at a time
    "skipping": "skipping",  # ours, fused with --skip-padding
    "ort": "ORT",  # its com.microsoft operator
    "cudnn": "cuDNN",
    "flash": "FlashAttention-2",
    "torch": "torch",
    "openvino": "OpenVINO",
    "unfused": "unfused",  # the standard operators
    "limit": "the limit",  # the same work at the processor's FMA rate or bandwidth
    "copy": "a copy",  # of as many bytes
    "plain": "plain",  # ours on the row's twin, which lacks the option that the row is about
    "serial": "one thread",  # ours
    "sm80": "sm80",  # ours, forced onto that family of kernels
}


@dataclass(frozen=True)
class Goal:
    """`subject` must be at least `speedup` times as fast as `peer`. With no speedup, the peer is only shown."""

    peer: str
    speedup: float | None = None
    subject: str = "ours"


@dataclass(frozen=True)
class Settings:
    """How one row is run."""

    dtype: str
    peers: tuple[str, ...]
    variants: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # ours, with these variables set
    threads: int = 1
    seconds: float = 0.0
    once: bool = False
    device: str = "cpu"
    models: Path = Path()


@dataclass(frozen=True)
class ModelCall:
    """One batch for a whole model. If some of it is padding, ours is fused with --skip-padding."""

    model: str
    batch: int
    tokens: int  # 0 for images
    real: float = 1.0  # the share that is no padding
    left: bool = False

    def sizes(self) -> str:
        sizes = f"{self.batch} x {self.tokens}" if self.tokens else f"{self.batch} images"
        return sizes + f", {self.real:.0%} real" * (self.real < 1) + ", padded on the left" * self.left


@dataclass(frozen=True)
class Generation:
    """A phase of a decoder, or an encoder-decoder from end to end. Models are folders, or presets of models/."""

    model: str
    tokens: int  # of the prompt; 0 for 30 s of audio
    phase: str = "run"  # or "prefill" or "decode"
    builder: str = ""
    answer: int = 0  # the tokens that an encoder-decoder makes

    def sizes(self) -> str:
        if self.answer:
            return f"{f'{self.tokens} tokens' if self.tokens else '30 s'} to {self.answer} tokens"
        return f"{'prefill of' if self.phase == 'prefill' else 'step after'} {self.tokens:,}"


@dataclass(frozen=True)
class Row:
    group: str
    label: str
    shape: Shape | ModelCall | Generation
    goals: tuple[Goal, ...]
    plain: Shape | ModelCall | None = None
    plain_scale: float = 1.0  # brings the plain twin's time to the same number of visible scores
    read_share: float | None = None  # of the best read bandwidth seen in the run
    dtype: str | None = None  # in place of the run's
    threads: int | None = None  # likewise; the row is left out on a machine with fewer cores

    @property
    def name(self) -> str:
        return f"{self.label} {self.shape.sizes()}" if self.label else str(self.shape)


@dataclass(frozen=True)
class Mean:
    """A target for the geometric mean of a group's speedups over a peer."""

    group: str
    peer: str
    speedup: float
