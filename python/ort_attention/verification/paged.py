"""Compares a paged decoder with the contiguous one that it was made from."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.decoder import find_logits
from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.errors import InputError
from ort_attention.passes.cache.paged import REQUEST_INPUTS
from ort_attention.runtime import sessions
from ort_attention.runtime.binding import bind
from ort_attention.runtime.installation import onnxruntime
from ort_attention.verification import Check, Verification
from ort_attention.verification.compare import Limit, default_tolerance, largest_difference, precisions
from ort_attention.verification.feeds import table_rows
from ort_attention.verification.runners import Runner

_PAGE_SIZE = 16


def verify_paged(contiguous: ir.Model, paged: ir.Model, result: Verification) -> None:
    """Serves three requests that overlap, on shuffled pages, and compares each with what it gets alone."""
    try:
        onnxruntime()
    except InputError as error:
        result.note(str(error))
        return
    calls = [(21, 5, 0), (1, 14, 18), (1, 1, 1)]  # new tokens of each request
    signature, random = Signature(contiguous), np.random.default_rng(0)
    tokens = signature.find(Role.TOKENS)
    assert tokens is not None
    texts = [random.integers(table_rows(tokens.value) or 2, size=sum(sizes)) for sizes in zip(*calls, strict=True)]
    logits, whole = find_logits(paged).name or "", Runner(contiguous, optimize=True)
    alone = [whole.run(_prompt(signature, text))[logits][0] for text in texts]
    del whole

    session = sessions.create_session(paged, sessions.quiet_options())
    table = random.permutation(2 * len(texts)).reshape(-1, 2)
    shapes = {p.name: [table.size, _PAGE_SIZE, *p.shape({Axis.BATCH: 1, Axis.PAST: 0})[1::2]] for p in signature.pasts}
    caches = {past.name: sessions.empty_value(shapes[past.name], past.dtype, "cpu") for past in signature.pasts}
    tolerance, done = default_tolerance(precisions(contiguous), Limit.AFTER_LAYERS), np.zeros(len(texts), int)
    for sizes in calls:
        spans = [np.arange(start, start + size) for start, size in zip(done, sizes, strict=True)]
        by_role = {Role.TOKENS: _join(texts, spans), Role.POSITIONS: np.concatenate(spans)}
        feeds = {
            e.name: np.broadcast_to(by_role[e.role], e.shape({Axis.BATCH: 1, Axis.NEW: sum(sizes)})).astype(
                e.dtype.numpy()
            )
            for e in signature.inputs
            if e.role in by_role
        }
        requests = ([0, *itertools.accumulate(sizes)], done, table, [max(sizes), max(done + sizes)])
        feeds |= {name: np.array(values, np.int32) for name, values in zip(REQUEST_INPUTS, requests, strict=True)}
        presents = {past.present or "": caches[past.name] for past in signature.pasts}
        session.run_with_iobinding(binding := bind(session, feeds | caches, [logits, *presents], presents))
        actual = sessions.to_array(binding.get_outputs()[0])[0]
        found = largest_difference({logits: _join(alone, spans)}, {logits: actual}, [])
        if found:
            result.checks.append(
                Check.of("pages", f"requests of {', '.join(map(str, sizes))} tokens", found, tolerance)
            )
        done = done + sizes


def _prompt(signature: Signature, text: np.ndarray) -> dict[str, np.ndarray]:
    values = {Role.TOKENS: text, Role.POSITIONS: np.arange(len(text)), Role.MASK: 1}
    sizes = {Axis.BATCH: 1, Axis.PAST: 0, Axis.NEW: len(text), Axis.TOTAL: len(text)}
    return {e.name: np.full(e.shape(sizes), values.get(e.role, 0), e.dtype.numpy()) for e in signature.inputs}


def _join(arrays: list[np.ndarray], spans: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array[span] for array, span in zip(arrays, spans, strict=True)])
