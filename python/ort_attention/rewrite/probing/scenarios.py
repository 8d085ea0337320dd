"""Finds input sizes that a graph accepts.

Dimension names prove little: one length may go by three names. So every name starts with sizes of its own, caches and
masks get the roles that their use suggests, and dimensions are tied together only where the graph fails otherwise.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ort_attention.rewrite.graphs import ancestry, attribute, op, operands, readers
from ort_attention.rewrite.probing.facts import Facts
from ort_attention.rewrite.probing.kernels import ELEMENTWISE
from ort_attention.rewrite.probing.probe import Probe
from ort_attention.rewrite.probing.shapes import Invalid, Shape, Unknown

LONGEST = 2**21  # tokens in the long scenario, which costs nothing because only shapes are computed
_MAX_TRIALS = 400

Symbol = Hashable  # a dimension's name, or (input, axis) if it has none
Sizes = Mapping[Symbol, int]
BATCH, PAST = ("role", "batch"), ("role", "past")

# For dimensions that are no token counts: pixels, padded blocks, audio frames.
_COARSE_SIZES = ((224, 256, 896), (256, 512, 8192), (3000, 4000, 48000))

# The inputs of attention nodes that are caches.
_PAST_INPUTS = {"Attention": (4, 5), "MultiHeadAttention": (6, 7), "GroupQueryAttention": (3, 4)}
_PAST_INPUTS["SparseAttention"] = _PAST_INPUTS["GroupQueryAttention"]


def is_mask(value: ir.Value) -> bool:
    """Whether a model input is a mask. An integer one is taken to hold only 0 and 1."""
    if value.shape is None or len(value.shape) < 2:
        return False
    users = readers(value)
    only_tested = bool(users) and all(
        op(user) == "Cast" and attribute(user, "to") == ir.DataType.BOOL for user in users
    )
    return value.dtype == ir.DataType.BOOL or "mask" in str(value.name).lower() or only_tested


def _symbol(value: ir.Value, axis: int) -> Symbol | int:
    assert value.shape is not None
    dim = value.shape[axis]
    if isinstance(dim, int) and dim >= 0:
        return dim
    return (None if isinstance(dim, int) else dim.value) or (value, axis)


def _past_axis(value: ir.Value, used: set[ir.Node], rank: int) -> int | None:
    """The axis along which new tokens are appended to an input, if it is a cache."""
    for node in readers(value):
        if node not in used:
            continue
        if op(node) == "Concat" and node.inputs[0] is value and len(node.inputs) == 2:
            return attribute(node, "axis") % rank
        if any(value in node.inputs[index : index + 1] for index in _PAST_INPUTS.get(node.op_type, ())):
            return 2
        if op(node) in ("Cast", "Identity", "Slice", "Split"):
            for output in node.outputs:
                if (axis := _past_axis(output, used, rank)) is not None:
                    return axis
    return None


def find_pasts(inputs: Iterable[ir.Value], used: set[ir.Node]) -> dict[ir.Value, int]:
    """The inputs that the `used` nodes treat as caches, each with the axis of its tokens."""
    ranks = {value: len(value.shape or ()) for value in inputs}
    return {value: axis for value, rank in ranks.items() if rank >= 3 and (axis := _past_axis(value, used, rank))}


@dataclass(frozen=True)
class Plan:
    """Each input dimension as a sum of numbers and free symbols, and each symbol's size in the three scenarios."""

    dims: dict[ir.Value, list[tuple[Symbol | int, ...]]]
    sizes: dict[Symbol, tuple[int, ...]] = field(default_factory=dict)
    lengths: frozenset[Symbol] = frozenset()  # the symbols that count tokens and may take any size
    pinned: frozenset[ir.Node] = frozenset()

    def scenario(self, index: int) -> dict[Symbol, int]:
        return {symbol: sizes[index] for symbol, sizes in self.sizes.items()}

    def shapes(self, sizes: Sizes) -> dict[ir.Value, Shape]:
        return {
            value: tuple(sum(term if isinstance(term, int) else sizes[term] for term in dim) for dim in dims)
            for value, dims in self.dims.items()
        }

    def tied(self, symbol: Symbol, *terms: Symbol | int) -> Plan:
        dims = {
            value: [tuple(new for old in dim for new in (terms if old == symbol else (old,))) for dim in dims]
            for value, dims in self.dims.items()
        }
        sizes = {other: sizes for other, sizes in self.sizes.items() if other != symbol}
        return replace(self, dims=dims, sizes=sizes, lengths=self.lengths - {symbol})

    def resized(self, sizes: Mapping[Symbol, tuple[int, ...]]) -> Plan:
        return replace(self, sizes={**self.sizes, **sizes}, lengths=self.lengths - set(sizes))

    def with_longest(self, total: int) -> Plan:
        """The long scenario with at most `total` tokens, past and new together."""
        sizes = dict(self.sizes)
        past = total // 3 if PAST in self.lengths else 0
        for rank, symbol in enumerate(symbol for symbol in sizes if symbol in self.lengths and symbol != PAST):
            sizes[symbol] = (*sizes[symbol][:2], max(total - past - rank, 1))
        if past:
            sizes[PAST] = (*sizes[PAST][:2], past)
        return replace(self, sizes=sizes)


def _first_plan(inputs: Sequence[ir.Value], used: set[ir.Node]) -> Plan:
    dims = {value: [(_symbol(value, axis),) for axis in range(len(value.shape or ()))] for value in inputs}
    pasts = find_pasts(inputs, used)
    masks = [value for value in inputs if is_mask(value)]
    main = next((value for value in inputs if value not in pasts and value not in masks and len(dims[value]) > 1), None)

    past: tuple[Symbol | int, ...] = ()
    for value, axis in pasts.items():
        if not isinstance(dims[value][axis][0], int):
            dims[value][axis] = (PAST,)
        past = dims[value][axis]
    plan = Plan(dims)
    if main is not None:
        if not isinstance(batch := dims[main][0][0], int):
            plan = plan.tied(batch, BATCH)
        plan = _tie_to_main_input(plan, main, list(pasts), masks, past)

    symbols = dict.fromkeys(term for dims in plan.dims.values() for dim in dims for term in dim)
    free = [symbol for symbol in symbols if not isinstance(symbol, int) and symbol not in (BATCH, PAST)]
    sizes: dict[Symbol, tuple[int, ...]] = {BATCH: (2, 3, 2), PAST: (4, 6, 4)}
    sizes |= {symbol: (3, 5, 3) if rank == 0 else (7 + rank, 11 + 2 * rank, 9) for rank, symbol in enumerate(free)}
    sizes = {symbol: size for symbol, size in sizes.items() if symbol in symbols}
    return replace(plan, sizes=sizes, lengths=frozenset(sizes) - {BATCH})


def _tie_to_main_input(
    plan: Plan, main: ir.Value, pasts: list[ir.Value], masks: list[ir.Value], past: tuple[Symbol | int, ...]
) -> Plan:
    """Caches and masks share the main input's batch, and a mask is as wide as the keys unless its name is another's."""
    dims = plan.dims
    named_elsewhere = {dim for value in dims if value not in masks for dim in dims[value]}
    tokens = dims[main][-2 if len(dims[main]) == 4 else 1]
    for value in pasts + masks:
        first = dims[value][0]
        if not isinstance(first[0], int) and len(dims[value]) != 3 and (value in pasts or first not in named_elsewhere):
            dims[value][0] = dims[main][0]
    for value in masks:
        width = dims[value][-1]
        of_encoder = "encoder" in str(value.name)
        if not isinstance(width[0], int) and not of_encoder and (width not in named_elsewhere or width == tokens):
            dims[value][-1] = past + tokens
    return plan


class Probes:
    """Hands out one probe for each set of input shapes, so that no shape is worked out twice."""

    def __init__(self, facts: Facts, opset: int) -> None:
        self.facts, self.opset = facts, opset
        self._made: dict[object, Probe] = {}

    def __call__(self, plan: Plan, sizes: Sizes) -> Probe:
        shapes = plan.shapes(sizes)
        key = (*shapes.values(), plan.pinned)
        if key not in self._made:
            self._made[key] = Probe(self.facts, self.opset, shapes, plan.pinned)
        return self._made[key]


class _Search:
    def __init__(self, probes: Probes, targets: Sequence[ir.Value]) -> None:
        self.probes, self.facts, self.targets = probes, probes.facts, targets
        self.trials = 0

    def failure(self, plan: Plan, scenario: int) -> tuple[Invalid | None, Probe]:
        self.trials += 1
        probe = self.probes(plan, plan.scenario(scenario))
        for target in self.targets:
            try:
                probe.shape(target)
            except Invalid as error:
                return error, probe
            except Unknown:
                continue
        return None, probe

    def progress(self, plan: Plan) -> float:
        """The depth at which the graph first fails."""
        for scenario in (0, 1):
            if (error := self.failure(plan, scenario)[0]) is not None:
                return self.facts[error.node.outputs[0]].depth + scenario / 2
        return float("inf")

    def repairs(self, plan: Plan, error: Invalid, probe: Probe) -> Iterator[Plan]:
        """Changes that might let the failing node pass, those that assume least first."""
        sources = set(ancestry(error.node.outputs))
        reached = {term for value in plan.dims if value in sources for dim in plan.dims[value] for term in dim}
        symbols = [symbol for symbol in plan.sizes if symbol in reached]
        movable = [symbol for symbol in reversed(symbols) if symbol not in (BATCH, PAST)]
        for symbol in movable:
            others = [other for other in symbols if other != symbol]
            yield from (plan.tied(symbol, other) for other in others)
            yield from (plan.tied(symbol, *pair) for pair in itertools.combinations(others, 2) if BATCH not in pair)
        for sizes in _COARSE_SIZES:
            yield from (plan.resized({symbol: sizes}) for symbol in movable)
            yield plan.resized(dict.fromkeys(movable, sizes))
        for size in _sizes_at(error.node, probe):
            fixed = [symbol for symbol in movable if size > 1 and size not in plan.sizes[symbol]]
            yield from (plan.tied(symbol, size) for symbol in fixed)
        if op(error.node) in ELEMENTWISE and len(error.node.inputs) == 2:
            first, second = (self.facts[value].from_shapes for value in operands(error.node))
            if first != second:
                yield replace(plan, pinned=plan.pinned | {error.node})
        if BATCH in symbols:
            yield plan.tied(BATCH, 1)

    def repaired(self, plan: Plan) -> Plan:
        reached = self.progress(plan)
        while reached != float("inf"):
            error, probe = self.failure(plan, int(reached % 1 > 0))
            assert error is not None
            best = None
            for candidate in self.repairs(plan, error, probe):
                if self.trials > _MAX_TRIALS or reached == float("inf"):
                    break
                if (progress := self.progress(candidate)) >= reached + 1 or progress == float("inf"):
                    best, reached = candidate, progress
            if best is None:
                break
            plan = best
        return plan

    def lengthened(self, plan: Plan) -> Plan:
        """Make the third scenario as long as the graph allows, so that anything clipped to a length shows."""
        total = LONGEST
        while total > 8:
            error, probe = self.failure(plan.with_longest(total), 2)
            if error is None:
                return plan.with_longest(total)
            tables = [size for size in _sizes_at(error.node, probe) if 8 < size < total // 2]
            total = max(tables) if tables and total == LONGEST else total * 3 // 4 if total < 2**13 else total // 2
        return replace(plan, sizes={symbol: (*sizes[:2], sizes[0]) for symbol, sizes in plan.sizes.items()})


def _sizes_at(node: ir.Node, probe: Probe) -> list[int]:
    sizes: set[int] = set()
    for value in operands(node):
        try:
            sizes.update(probe.shape(value))
        except Unknown:
            continue
    return sorted(sizes, reverse=True)


def find_plan(model_inputs: Sequence[ir.Value], targets: Sequence[ir.Value], probes: Probes) -> Plan:
    """Three sets of input sizes, two short and one long, at which as many of `targets` as possible have a shape."""
    sources = set(ancestry(targets))
    used = {node for value in sources if (node := value.producer()) is not None}
    inputs = [value for value in model_inputs if value in sources and value.const_value is None]
    search = _Search(probes, targets)
    plan = search.repaired(_first_plan([value for value in inputs if value.shape is not None], used))
    short = [probes(plan, plan.scenario(index)) for index in (0, 1)]
    search.targets = [target for target in targets if all(probe.has_shape(target) for probe in short)]
    return search.lengthened(plan)
