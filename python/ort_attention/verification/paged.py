"""Compares a paged decoder with the contiguous one that it was made from."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import find_logits
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError
from ort_attention.files.tensors import weight_bytes
from ort_attention.passes.cache.paged import REQUEST_INPUTS
from ort_attention.runtime.installation import onnxruntime
from ort_attention.verification import Check, Verification
from ort_attention.verification.budget import Budget, OverBudget
from ort_attention.verification.compare import Difference, largest_difference
from ort_attention.verification.host import RunError, hosting
from ort_attention.verification.limits import Limit, Noise, floor, precisions_by_output
from ort_attention.verification.readers import table_rows
from ort_attention.verification.runners import Rig, Runner

_PAGE_SIZE = 16


def verify_paged(contiguous: ir.Model, paged: ir.Model, result: Verification, seconds: float | None = None) -> None:
    """Serves three requests that overlap, on shuffled pages, and compares each with what it gets alone."""
    try:
        onnxruntime()
    except InputError as error:
        result.give_up(str(error))
        return
    with hosting() as host:
        try:
            result.checks += _serve(contiguous, paged, Rig(host, Budget(weight_bytes(contiguous), seconds)))
        except (OverBudget, RunError) as error:
            result.give_up(f"the paged model was not compared: {error}")


def _serve(contiguous: ir.Model, paged: ir.Model, rig: Rig) -> Iterator[Check]:
    calls = [(21, 5, 0), (1, 14, 18), (1, 1, 1)]  # new tokens of each request
    signature, random = Signature(contiguous), np.random.default_rng(0)
    tokens = signature.find(Role.TOKENS)
    assert tokens is not None
    texts = [random.integers(table_rows(tokens.value) or 2, size=sum(sizes)) for sizes in zip(*calls, strict=True)]
    logits, whole, server = find_logits(paged).name or "", Runner(contiguous, rig), Runner(paged, rig)
    prompts = [_prompt(signature, text) for text in texts]
    alone = [whole.run(prompt)[logits] for prompt in prompts]
    keys = precisions_by_output(contiguous)[logits]
    least, noise = floor(keys, keys, Limit.MODEL), Noise(whole, rig, optimize=False)

    @functools.cache
    def measured() -> float:
        return max(noise.limits(p, {logits: a}, []).get(logits, 0) for p, a in zip(prompts, alone, strict=True))

    table = random.permutation(2 * len(texts)).reshape(-1, 2)
    shapes = {p.name: [table.size, _PAGE_SIZE, *p.shape({Axis.BATCH: 1, Axis.PAST: 0})[1::2]] for p in signature.pasts}
    caches = {past.name: np.zeros(shapes[past.name], past.dtype.numpy()) for past in signature.pasts}
    shared, done = {past.present or "": past.name for past in signature.pasts}, np.zeros(len(texts), int)
    for sizes in calls:
        spans = [np.arange(start, start + size) for start, size in zip(done, sizes, strict=True)]
        by_role = {Role.TOKENS: _join(texts, spans), Role.POSITIONS: np.concatenate(spans)}
        lengths = {Axis.BATCH: 1, Axis.NEW: sum(sizes)}
        feeds = {e.name: np.full(e.shape(lengths), by_role[e.role]) for e in signature.inputs if e.role in by_role}
        requests = ([0, *itertools.accumulate(sizes)], done, table, [max(sizes), max(done + sizes)])
        feeds |= {name: np.array(values, np.int32) for name, values in zip(REQUEST_INPUTS, requests, strict=True)}
        name = f"requests of {', '.join(map(str, sizes))} tokens"
        try:
            outputs = server.run(feeds | caches, shared=shared)
        except RunError as error:
            yield Check.of("pages", name, Difference(math.inf, "", f"the paged model fails: {error}"), least)
            return
        caches, done = {past: outputs[present] for present, past in shared.items()}, done + sizes
        expected = _join([each[0] for each in alone], spans)
        if found := largest_difference({logits: expected}, {logits: outputs[logits][0]}, []):
            yield Check.of("pages", name, found, least if found.error <= least else max(least, min(measured(), 1)))


def _prompt(signature: Signature, text: np.ndarray) -> dict[str, np.ndarray]:
    values = {Role.TOKENS: text, Role.POSITIONS: np.arange(len(text)), Role.MASK: 1}
    sizes = {Axis.BATCH: 1, Axis.PAST: 0, Axis.NEW: len(text), Axis.TOTAL: len(text)}
    return {e.name: np.full(e.shape(sizes), values.get(e.role, 0), e.dtype.numpy()) for e in signature.inputs}


def _join(arrays: list[np.ndarray], spans: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array[span] for array, span in zip(arrays, spans, strict=True)])
