"""Texts through an encoder and its decoder, as optimum exports them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError
from ort_attention.files import load_model
from ort_attention.generation.decoder import Cache, call
from ort_attention.generation.prepare import expose_logits
from ort_attention.generation.text import start_tokens
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind

_ENCODER = "encoder_model.onnx"
_DECODERS = (("decoder_model_merged.onnx",), ("decoder_model.onnx", "decoder_with_past_model.onnx"))


def find_parts(path: Path) -> list[Path] | None:
    """The encoder and then the decoder, merged or in two files, if `path` is a folder with an encoder."""
    folder = next((folder for folder in (path, path / "onnx") if (folder / _ENCODER).is_file()), None)
    if folder is None:
        return None
    for names in _DECODERS:
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in (_ENCODER, *names)]
    raise InputError(f"'{folder}' has an encoder but no decoder with a cache; export it with its past")


class _Part:
    def __init__(self, model: ir.Model, device: str, threads: int) -> None:
        self.signature, self._device = Signature(model), device
        self._session = sessions.create_session(model, sessions.quiet_options(threads), device)

    def run(self, values: dict[str, Any], length: int) -> dict[str, Any]:
        """Takes what it needs of `values`, by name."""
        if missing := [entry.name for entry in self.signature.inputs if entry.name not in values]:
            raise InputError(f"only encoder-decoders of text can generate; this one also needs '{missing[0]}'")
        feeds = {entry.name: values[entry.name] for entry in self.signature.inputs}
        for entry in self.signature.inputs:
            if isinstance(feeds[entry.name], np.ndarray):
                feeds[entry.name] = feeds[entry.name].astype(entry.dtype.numpy(), copy=False)
        binding = bind(self._session, feeds, self.signature.outputs, device=self._device)
        binding.synchronize_inputs()
        call(self._session, binding, None, length)
        return dict(zip(self.signature.outputs, binding.get_outputs(), strict=True))


class EncoderDecoder:
    """The encoder runs once, and the keys and values of cross-attention stay where the first step left them."""

    cache: Cache = "growing"
    replays = False

    def __init__(self, parts: list[Path], *, capacity: int, device: str, threads: int) -> None:
        self.notes: list[str] = []
        self._capacity, self._start = capacity, start_tokens(parts[0].parent)
        encoder, *decoders = map(load_model, parts)
        for decoder in decoders:
            expose_logits(decoder, last_only=True)
        self._encoder, *self._decoders = (_Part(model, device, threads) for model in (encoder, *decoders))
        self._values: dict[str, Any] = {}
        self._length = 0

    def prefill(self, prompts: list[list[int]]) -> list[np.ndarray]:
        lengths = np.array([[len(prompt)] for prompt in prompts])
        mask = np.arange(lengths.max()) < lengths
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(prompts)
        hidden, *_ = self._encoder.run({"input_ids": tokens, "attention_mask": mask}, 0).values()
        self._values, self._length = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}, 0
        for entry in self._decoders[0].signature.inputs:
            if entry.role == Role.PAST:  # a merged decoder wants them, though its first step reads none
                shape = entry.shape({Axis.BATCH: len(prompts), Axis.PAST: 0, Axis.ENCODER: 0})
                self._values[entry.name] = np.zeros(shape, entry.dtype.numpy())
        return self.extend(np.tile(self._start, (len(prompts), 1)))

    def extend(self, tokens: np.ndarray) -> list[np.ndarray]:
        start, end = self._length, self._length + tokens.shape[1]
        if end > self._capacity or (start and end != start + 1):
            raise InputError(f"cannot add {end - start} tokens to {start}: one at a time, up to {self._capacity}")
        step = {"input_ids": tokens, "use_cache_branch": np.array([start > 0]), "cache_position": np.arange(start, end)}
        outputs = self._decoders[-1 if start else 0].run(self._values | step, start)
        for entry in self._decoders[-1].signature.inputs:
            if entry.role == Role.PAST and (not start or Axis.ENCODER not in entry.axes):
                self._values[entry.name] = outputs[entry.name.replace("past_key_values", "present")]
        self._length = end
        return list(np.array(next(iter(outputs.values())).numpy()))
