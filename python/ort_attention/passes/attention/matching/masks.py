"""Classifies a mask by its values: causal, a window, key padding, blocks. Whatever else it is stays a bias."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.facts import can_evaluate
from ort_attention.analysis.plan import is_mask
from ort_attention.analysis.shapes import Invalid, TooLarge, Unknown
from ort_attention.analysis.survey import ONE, Survey
from ort_attention.analysis.views import Array
from ort_attention.graph.reading import FLOATS, ancestry, data_needs, made_by, operands
from ort_attention.passes.attention.matching.block import HIDDEN, Block, Term
from ort_attention.passes.attention.matching.context import Context
from ort_attention.passes.attention.matching.mask_probes import KeyMask, MaskProber, Trial

MIN_BLOCK_SIZE = 4


@dataclass(frozen=True, eq=False)
class Pattern:
    """Which keys a query sees, in the operators' terms."""

    causal: bool = False
    window: int | None = None
    key_mask: KeyMask | None = None
    blocks: Array | None = None  # [layout, block row, block column]
    block_size: int | None = None
    max_length: int | None = None

    @property
    def skips_padding(self) -> bool:
        """Whether a padding token's own result may differ from the original's."""
        return self.causal and self.key_mask is not None and self.key_mask.is_padding

    def visible(self, trial: Trial) -> Array:
        columns, positions = np.arange(trial.keys), trial.positions
        seen = trial.padding[:, None, None, :]
        if self.causal:
            seen = seen & (columns <= positions)
        if self.window:
            seen = seen & (columns > positions - self.window)
        if self.blocks is not None and self.block_size:
            layouts = np.arange(trial.heads if len(self.blocks) > 1 else 1) % len(self.blocks)
            rows = self.blocks[:, positions.ravel() // self.block_size][layouts]
            seen = seen & np.repeat(rows, self.block_size, axis=-1)[..., : trial.keys]
        return seen

    def real_rows(self, trial: Trial) -> Array:
        """Exporters disagree on what a decoder gives for a padding token, and nothing reads it."""
        if not self.skips_padding:
            return np.ones((1, 1, 1, 1), bool)
        return trial.padding[:, np.maximum(trial.positions.ravel(), 0)][:, None, :, None]

    def explains(self, trial: Trial, visible: Array) -> bool:
        expected = self.visible(trial)
        # Where the original hides every key, it gives NaN or a mean, and the operator zeros.
        wrong = (visible != expected).any(axis=-1, keepdims=True) | ~expected.any(axis=-1, keepdims=True)
        return not (wrong & self.real_rows(trial)).any()


@dataclass(frozen=True)
class Mask:
    pattern: Pattern
    bias: tuple[Term, ...] = ()


class _NotBinary(Unknown):
    pass


def _visible(trial: Trial, terms: Sequence[Term]) -> Array:
    visible = np.ones((1, 1, 1, 1), bool)
    for term in terms:
        offsets = trial.evaluate(term)
        offsets = offsets if offsets.dtype == np.float32 else offsets.astype(np.float32)
        shown = offsets == 0
        if not (shown | (offsets <= HIDDEN)).all():
            raise _NotBinary
        visible = visible & shown
    return visible


def _hidden_inputs(survey: Survey, terms: Sequence[Term], key_mask: KeyMask | None) -> bool:
    """Whether the terms depend on any data that does not pass through `key_mask`."""
    known = key_mask.value if key_mask else None

    def follow(node: ir.Node) -> list[ir.Value]:
        return [] if known in node.outputs or _is_activation(survey, node.outputs[0]) else data_needs(node)

    reached = (value for value in ancestry([term.value for term in terms], follow) if value is not known)
    return any(_is_activation(survey, value) or value in survey.facts[value].inputs for value in reached)


def _is_activation(survey: Survey, value: ir.Value) -> bool:
    return survey.facts[value].opaque and not can_evaluate(value.producer())


def _find_key_mask(survey: Survey, block: Block, terms: Sequence[Term]) -> KeyMask | None:
    if not _hidden_inputs(survey, terms, None):
        return None
    wanted = [dim for dim in (block.keys.batch, block.keys.length) if dim != ONE]
    cone = ancestry(
        [term.value for term in terms], lambda n: [] if _is_activation(survey, n.outputs[0]) else data_needs(n)
    )
    for value in sorted(cone, key=survey.depth):
        is_truth = survey.dtype(value) == ir.DataType.BOOL or (
            value.is_graph_input() and is_mask(value) and value.dtype not in FLOATS
        )
        if not is_truth or survey.facts[value].from_shapes or not survey.probes[0].has_shape(value):
            continue
        if [dim for dim in survey.dims(value) if dim != ONE] == wanted and not _hidden_inputs(
            survey, terms, KeyMask(value)
        ):
            all_true = MaskProber(survey, block, terms, KeyMask(value)).trial(survey.plan.scenario(1))
            return KeyMask(value, inverted=not _visible(all_true, terms).any())
    raise Unknown("the mask depends on more than padding")


def _observe(prober: MaskProber) -> list[tuple[Trial, Array]]:
    seen = []
    for sizes, padding in prober.cases():
        try:
            trial = prober.trial(sizes, padding=padding)
            visible = _visible(trial, prober.terms)
        except (Invalid, TooLarge):
            continue
        seen.append((replace(trial, probe=trial.probe.given({})), visible))
    longest = max((trial.keys for trial, _ in seen), default=0)
    needed = min(max(prober.thresholds, default=0) + 1, prober.limit or prober.far)
    if not seen or longest < needed:
        raise TooLarge("the mask cannot be evaluated past its constants")
    return seen


def _block_patterns(prober: MaskProber, causal: Pattern) -> Iterator[Pattern]:
    whole = prober.trial(prober.sizes(prober.limit or 0, prober.limit or 0, batch=1))
    if whole.queries != whole.keys:
        return
    visible = _visible(whole, prober.terms) & causal.visible(whole)
    edges = (visible[..., 1:] != visible[..., :-1]) & (np.arange(1, whole.keys) <= whole.positions)
    common = math.gcd(*(np.flatnonzero(edges.any(axis=(0, 1, 2))) + 1).tolist())
    for size in (size for size in range(common, MIN_BLOCK_SIZE - 1, -1) if common % size == 0):
        blocks = np.concatenate([_visible(trial, prober.terms)[0, ..., ::size] for trial in prober.every_row(size)], 1)
        count = len(blocks)
        period = next(n for n in range(1, count + 1) if count % n == 0 and (blocks[n:] == blocks[: count - n]).all())
        yield replace(causal, blocks=blocks[:period], block_size=size)


def _hypotheses(prober: MaskProber, seen: list[tuple[Trial, Array]], sparse: bool) -> Iterator[Pattern]:
    plain = Pattern(key_mask=prober.key_mask, max_length=prober.limit)
    causal = replace(plain, causal=True)
    yield from (plain, causal)
    trial, visible = max(((t, v) for t, v in seen if t.padding[0].all()), key=lambda pair: pair[0].keys)
    if window := int(np.broadcast_to(visible[0, 0, -1], trial.keys).sum()):
        yield replace(causal, window=window)
    if sparse and prober.limit:
        yield from _block_patterns(prober, causal)


class MaskReader:
    """Layers mostly share their masks, so each is probed once."""

    def __init__(self, context: Context) -> None:
        self.survey, self.build = context.survey, context.build
        self._known: dict[object, Pattern | bool | None] = {}

    def _key(self, block: Block, terms: Sequence[Term]) -> tuple[object, ...]:
        sizes = (block.queries.batch, block.queries.length, block.keys.length, block.heads)
        return (*sizes, *((self.survey.key(term.value), term.axes) for term in terms))

    def _classify(self, block: Block, terms: Sequence[Term], sparse: bool) -> Pattern | None:
        try:
            prober = MaskProber(self.survey, block, terms, _find_key_mask(self.survey, block, terms))
            seen = _observe(prober)
            for pattern in _hypotheses(prober, seen, sparse):
                rows = prober.every_row() if prober.has_table else ()
                if all(pattern.explains(*pair) for pair in seen) and all(
                    pattern.explains(trial, _visible(trial, terms)) for trial in rows
                ):
                    return pattern
        except Unknown:
            pass
        return None

    def _pattern(self, block: Block, terms: Sequence[Term], sparse: bool) -> Pattern | None:
        if not terms:
            return Pattern()
        key = (sparse, *self._key(block, terms))
        if key not in self._known:
            self._known[key] = self._classify(block, terms, sparse)
        found = self._known[key]
        return found if isinstance(found, Pattern) else None

    def _is_binary(self, block: Block, term: Term) -> bool:
        """At first sight: whether a term only hides keys."""
        key = ("binary", *self._key(block, [term]))
        if key not in self._known:
            try:
                prober = MaskProber(self.survey, block, [term], _find_key_mask(self.survey, block, [term]))
                _visible(prober.trial(self.survey.plan.scenario(1), padding=("left",)), [term])
                self._known[key] = True
            except Unknown:
                self._known[key] = False
        return bool(self._known[key])

    def _addends(self, value: ir.Value) -> list[ir.Value]:
        """Two values whose sum is `value`, if the graph shows them."""
        survey, build = self.survey, self.build
        while (node := made_by(value, "Slice", "Identity")) and survey.dims(operands(node)[0]) == survey.dims(value):
            if any(survey.scalar(steps) != 1 for steps in operands(node)[4:]):
                break
            value = operands(node)[0]
        if (node := made_by(value, "Where")) is None:
            return operands(node) if (node := made_by(value, "Add")) else []
        condition, *choices = operands(node)
        for side in (0, 1):
            if (fill := survey.scalar(choices[side])) is not None and fill <= HIDDEN:
                bias, choices[1 - side] = choices[1 - side], build.constant(0, survey.dtype(value))
                return [] if survey.scalar(bias) is not None else [bias, build("Where", condition, *choices)]
        return []

    def _summands(self, block: Block, term: Term) -> list[tuple[Term, bool]]:
        """A bias and a mask may have been combined first. Each part comes with whether it is a mask."""
        if self._is_binary(block, term):
            return [(term, True)]
        parts = []
        for value in self._addends(term.value):
            dims = self.survey.dims(value)
            axes = term.axes[len(term.axes) - len(dims) :]
            part = Term(value, tuple("one" if dim == ONE else axis for axis, dim in zip(axes, dims, strict=True)))
            parts += self._summands(block, part)
        return parts if any(is_binary for _, is_binary in parts) else [(term, False)]

    def read(self, block: Block) -> Mask:
        everything = Mask(Pattern(), tuple(block.terms))
        if block.scores_output and block.scores_output[1] == 1:  # hidden keys would show as 0 there
            return everything
        parts = [part for term in block.terms for part in self._summands(block, term)]
        bias = tuple(term for term, is_binary in parts if not is_binary)
        plain = not (bias or block.softcap or block.scores_output) and block.sinks is None
        sparse = plain and block.head_size == block.value_size
        binary = [term for term, is_binary in parts if is_binary]
        pattern = self._pattern(block, binary, sparse) or self._term_by_term(block, binary)
        return everything if pattern is None else Mask(pattern, bias)

    def _term_by_term(self, block: Block, terms: Sequence[Term]) -> Pattern | None:
        """A term that is too costly to evaluate over the whole of another's table may still be clear by itself."""
        found = [pattern for term in terms if len(terms) > 1 and (pattern := self._pattern(block, [term], False))]
        key_masks = {pattern.key_mask for pattern in found} - {None}
        if len(found) < len(terms) or len(key_masks) > 1:
            return None
        return Pattern(
            causal=any(pattern.causal for pattern in found),
            window=min((pattern.window for pattern in found if pattern.window), default=None),
            key_mask=next(iter(key_masks), None),
            max_length=min((pattern.max_length for pattern in found if pattern.max_length), default=None),
        )

    def hides_padding(self, block: Block, key_mask: KeyMask) -> bool:
        """Whether real tokens see no padding token, whatever else the mask does."""
        terms = [term for term in block.terms if not _hidden_inputs(self.survey, [term], key_mask)]
        key = ("hides", key_mask, *self._key(block, terms))
        if key not in self._known:

            def sees_padding(trial: Trial) -> Array:
                seen = ~trial.padding[:, None, None, :] & Pattern(causal=True, key_mask=key_mask).real_rows(trial)
                return functools.reduce(np.logical_and, (trial.evaluate(term) > HIDDEN for term in terms), seen)

            self._known[key] = self._never(block, terms, key_mask, sees_padding)
        return bool(self._known[key])

    def is_redundant(self, block: Block, pattern: Pattern, zeroed: Term) -> bool:
        """Whether a guard against NaN sets to zero only what the operator makes zero anyway."""
        key = (pattern, *self._key(block, [zeroed]))
        if key not in self._known:

            def zeroes_visible(trial: Trial) -> Array:
                return trial.evaluate(zeroed) & pattern.visible(trial) & pattern.real_rows(trial)

            self._known[key] = self._never(block, [zeroed], pattern.key_mask, zeroes_visible)
        return bool(self._known[key])

    def _never(
        self, block: Block, terms: Sequence[Term], key_mask: KeyMask | None, happens: Callable[[Trial], Array]
    ) -> bool:
        if _hidden_inputs(self.survey, terms, key_mask):
            return False
        try:
            prober = MaskProber(self.survey, block, terms, key_mask)
            for sizes, padding in prober.cases():
                with contextlib.suppress(Invalid, TooLarge):
                    if happens(prober.trial(sizes, padding=padding)).any():
                        return False
            return not (prober.has_table and any(happens(trial).any() for trial in prober.every_row()))
        except Unknown:
            return False
