"""`Generator`: one sequence or a batch, token by token."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ort_attention.errors import InputError
from ort_attention.files import ModelSource, as_model
from ort_attention.generation.decoder import Cache, Decoder
from ort_attention.generation.seq2seq import EncoderDecoder, find_parts

Tokens = Sequence[int] | Sequence[Sequence[int]] | np.ndarray


class Generator:
    """Runs a model as it is, fused or not, with the fastest kind of cache that it allows unless `cache` names one.

    `model` is a decoder, with or without recurrent states, or the folder of an encoder-decoder. `capacity` is the most
    tokens of one sequence. With `batched`, the prompts of a batch share each call where the model takes padding;
    otherwise they run in turn. A prompt is fed `chunk` tokens at a time, unless that would change the answers.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        capacity: int,
        device: str = "cpu",
        threads: int = 0,
        cache: Cache | None = None,
        every_token: bool = False,
        batched: bool = False,
        chunk: int = 2048,
    ) -> None:
        if min(capacity, chunk) < 1:
            raise InputError(f"capacity and chunk must be at least 1, but are {capacity} and {chunk}")
        self._engine: Decoder
        if parts := find_parts(Path(model)) if isinstance(model, str | os.PathLike) else None:
            if every_token:
                raise InputError("an encoder-decoder gives the last token's logits only")
            self._engine = EncoderDecoder(parts, capacity=capacity, device=device, threads=threads, cache=cache)
        else:
            self._engine = Decoder(
                as_model(model),
                capacity=capacity,
                device=device,
                threads=threads,
                cache=cache,
                every_token=every_token,
                batched=batched,
                chunk=chunk,
            )
        self.capacity, self.device, self._every_token = capacity, device, every_token
        self.cache, self.replays, self.notes = self._engine.cache, self._engine.replays, self._engine.notes
        self._batch: int | None = None  # the number of sequences, if they were given as a batch
        self._is_started = False

    def prefill(self, tokens: Tokens, inputs: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Starts anew, on one prompt or on a list of them. Returns the logits of each one's next token.

        With `every_token`, which is for one prompt, it returns those after each token. An encoder-decoder's prompt
        is for its encoder, unless that is given `inputs` by name, such as a sound: then it is the decoder's.
        """
        self._batch, self._is_started = len(tokens) if len(tokens) and np.ndim(tokens[0]) else None, False
        prompts = [np.ravel(prompt).tolist() for prompt in (tokens if self._batch else [tokens])]
        if not all(prompts) or (self._batch and self._every_token):
            raise InputError("every_token is for one prompt" if all(prompts) else "a prompt is empty")
        logits = self._engine.prefill(prompts, inputs or {})
        self._is_started = True
        return self._shaped(logits)

    def step(self, token: int | Sequence[int] | np.ndarray) -> np.ndarray:
        """Adds a token, or in a batch one to each sequence."""
        return self.extend(np.reshape(token, (-1, 1)))

    def extend(self, tokens: Tokens) -> np.ndarray:
        """Adds tokens, or in a batch equally many to each sequence."""
        if not self._is_started:
            return self.prefill(np.ravel(tokens))
        if self._batch and (np.ndim(tokens) != 2 or len(tokens) != self._batch):
            raise InputError(f"the batch has {self._batch} sequences, but the tokens have shape {np.shape(tokens)}")
        return self._shaped(self._engine.extend(np.reshape(tokens, (self._batch or 1, -1))))

    def cache_arrays(self) -> dict[str, np.ndarray]:
        """The rows of each past that are in use, for one sequence of a decoder-only model."""
        if isinstance(self._engine, EncoderDecoder) or not self._is_started:
            raise InputError("there is no decoder-only cache to read")
        return self._engine.cache_arrays()

    def _shaped(self, logits: list[np.ndarray]) -> np.ndarray:
        if self._batch:
            return np.stack([each[-1] for each in logits])
        return logits[0] if self._every_token else logits[0][-1]
