"""Texts, sounds or images through an encoder and its decoder, as optimum exports them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import check_decoder
from ort_attention.analysis.signature import Axis, Input, Role, Signature
from ort_attention.errors import InputError
from ort_attention.files import load_model
from ort_attention.generation.decoder import Cache, Decoder, Rows, call
from ort_attention.generation.prepare import expose_logits
from ort_attention.generation.text import start_tokens
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind

_ENCODER = "encoder_model.onnx"
_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"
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
    """A model that runs once for each prompt."""

    def __init__(self, model: ir.Model, device: str, threads: int) -> None:
        self.signature, self._device = Signature(model), device
        # Each session has threads of its own. These would go on spinning, on the cores that the next session needs.
        options = sessions.configure(sessions.quiet_options(threads), {"session.force_spinning_stop": "1"})
        self._session = sessions.create_session(model, options, device)

    def run(self, values: Mapping[str, Any], buffers: Mapping[str, Any]) -> dict[str, Any]:
        """Takes what it needs of `values`, by name."""
        if missing := [entry.name for entry in self.signature.inputs if entry.name not in values]:
            raise InputError(f"the model also needs '{missing[0]}', which a text does not give")
        feeds = {entry.name: _as_type(values[entry.name], entry) for entry in self.signature.inputs}
        binding = bind(self._session, feeds, self.signature.outputs, buffers, self._device)
        binding.synchronize_inputs()
        call(self._session, binding, None, 0)
        return dict(zip(self.signature.outputs, binding.get_outputs(), strict=True))


def _as_type(value: Any, entry: Input) -> Any:
    return value.astype(entry.dtype.numpy(), copy=False) if isinstance(value, np.ndarray) else value


def _present(past: Input) -> str:
    return past.name.replace("past_key_values", "present")


class EncoderDecoder(Decoder):
    """The encoder runs once, and the keys and values of cross-attention stay where the first call left them."""

    def __init__(self, parts: list[Path], *, capacity: int, device: str, threads: int, cache: Cache | None) -> None:
        encoder, *first, decoder = map(load_model, parts)
        super().__init__(decoder, capacity=capacity, device=device, threads=threads, cache=cache)
        self._chunk = 1  # a step is exported with one token
        self._folder = parts[0].parent
        for model in first:
            expose_logits(model, last_only=True)
        self._encoder, *self._first = (_Part(model, device, threads) for model in (encoder, *first))
        self._stored = [e for e in self._signature.inputs if e.role == Role.PAST and Axis.ENCODER in e.axes]
        self._shapes: list[tuple[int, ...]] = []  # of the encoder's last inputs

    def _check(self, signature: Signature) -> None:
        check_decoder(signature, has_encoder=True)

    def _static_sizes(self) -> dict[Axis, int]:
        return {Axis.PAST: self.capacity, Axis.TOTAL: self.capacity}

    def prefill(self, prompts: list[list[int]], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """With `inputs` for the encoder, the prompts are the decoder's."""
        if not inputs:
            inputs, prompts = _as_text(prompts), [start_tokens(self._folder)] * len(prompts)
        if len(lengths := set(map(len, prompts))) > 1:
            raise InputError(f"the decoder's prompts must be equally long, but have {sorted(lengths)} tokens")
        shapes, self._shapes = self._shapes, [np.shape(array) for array in inputs.values()]
        earlier, self._groups = self._groups[0] if self._groups and shapes == self._shapes else None, []
        rows = self._begin(np.zeros((len(prompts), 1), np.int64), earlier)
        rows.given = earlier.given if earlier and rows.fixed else {}
        self._encode(rows, inputs)
        _, end = self._note(rows, np.array(prompts))
        logits = self._read(self._call_first(rows, end))
        rows.length, self._groups = end, [rows]
        return list(logits)

    def _encode(self, rows: Rows, inputs: Mapping[str, np.ndarray]) -> None:
        name = self._encoder.signature.outputs[0]
        rows.given[_STATES] = self._encoder.run(inputs, {name: rows.given[_STATES]} if rows.given else {})[name]
        entries = [*self._signature.inputs, *(entry for part in self._first for entry in part.signature.inputs)]
        if entry := next((entry for entry in entries if entry.name == _MASK), None):
            mask = np.asarray(inputs.get("attention_mask", np.ones(rows.given[_STATES].shape()[:2])))
            if _MASK in rows.given:
                rows.given[_MASK].update_inplace(_as_type(mask, entry))
            else:
                rows.given[_MASK] = sessions.to_value(np.array(mask, entry.dtype.numpy()), self.device)

    def _call_first(self, rows: Rows, end: int) -> Any:
        """Begins the decoder's own cache, and stores the keys and values of cross-attention. Returns the logits."""
        buffers = {_present(entry): rows.given.get(entry.name) for entry in self._stored}
        if self._first:
            feeds = self._feeds(rows, 0, end, signature=self._first[0].signature)
            outputs = self._first[0].run(rows.given | feeds, buffers if rows.fixed else {})
            logits = next(iter(outputs.values()))
            for past in self._signature.pasts:
                self._adopt(rows, past, outputs[_present(past)])
        else:
            sizes = {Axis.BATCH: len(rows.tokens), Axis.ENCODER: 0}
            unread = {entry.name: np.zeros(entry.shape(sizes), entry.dtype.numpy()) for entry in self._stored}
            binding = self._bind(rows, self._feeds(rows, 0, end) | unread, {self._logits: None} | buffers)
            logits, *others = self._call(rows, binding)
            outputs = dict(zip(buffers, others, strict=False))
        if not rows.fixed:
            rows.given |= {entry.name: outputs[_present(entry)] for entry in self._stored}
        return logits

    def _adopt(self, rows: Rows, past: Input, begun: Any) -> None:
        if self.cache == "growing":
            rows.carried[past.name] = begun
            return
        array = sessions.to_array(begun)
        spare = [
            (0, self.capacity - size if axis == Axis.PAST else 0)
            for axis, size in zip(past.axes, array.shape, strict=True)
        ]
        rows.carried[past.name].update_inplace(np.pad(array, spare))


def _as_text(prompts: list[list[int]]) -> dict[str, np.ndarray]:
    lengths = np.array([[len(prompt)] for prompt in prompts])
    mask = np.arange(lengths.max()) < lengths
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(prompts)
    return {"input_ids": tokens, "attention_mask": mask}
