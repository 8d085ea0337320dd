"""Finds input sizes that a graph accepts. Dimensions are tied together only where it fails otherwise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from ort_attention.analysis.facts import Facts
from ort_attention.analysis.kernels import ELEMENTWISE
from ort_attention.analysis.plan import BATCH, DROPPED, PAST, Plan, Sizes, guess_plan
from ort_attention.analysis.probe import Probe
from ort_attention.analysis.shapes import Invalid, Unknown
from ort_attention.graph.reading import ancestry, op, operands

LONGEST = 2**20  # tokens in the long scenario, which costs nothing because only shapes are computed
_MAX_TRIALS = 400

# For dimensions that are no token counts: pixels, padded blocks, audio frames.
_COARSE_SIZES = ((224, 256, 896), (256, 512, 8192), (3000, 4000, 480_000))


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
        return math.inf

    def repairs(self, plan: Plan, error: Invalid, probe: Probe) -> Iterator[Plan]:
        """Changes that might let the failing node pass, those that assume least first."""
        sources = set(ancestry(error.node.outputs))
        reached = {term for value in plan.dims if value in sources for dim in plan.dims[value] for term in dim}
        symbols = [symbol for symbol in plan.sizes if symbol in reached]
        movable = [symbol for symbol in reversed(symbols) if symbol not in (BATCH, PAST)]
        if DROPPED in symbols:
            yield plan.tied(DROPPED, 0)
        for symbol in movable:
            others = [other for other in symbols if other != symbol]
            yield from (plan.tied(symbol, other) for other in others)
            yield from (plan.tied(symbol, *pair) for pair in itertools.combinations(others, 2) if BATCH not in pair)
        for sizes in _COARSE_SIZES:
            yield from (plan.resized({symbol: sizes}) for symbol in movable)
            yield plan.resized(dict.fromkeys(movable, sizes))
        demands = list(itertools.product(movable, [size for size in _sizes_at(error.node, probe) if size > 1]))
        yield from (plan.resized({symbol: (2 * size, 3 * size, 256 * size)}) for symbol, size in demands)
        yield from (plan.tied(symbol, size) for symbol, size in demands)
        if op(error.node) in ELEMENTWISE and len(error.node.inputs) == 2:
            table, other = sorted((self.facts[value] for value in operands(error.node)), key=lambda fact: fact.opaque)
            if table.from_shapes and not table.sized and other.opaque:  # such as an image's position embedding
                yield replace(plan, pinned=plan.pinned | {error.node})
        if BATCH in symbols:
            yield from (plan.tied(BATCH, size) for size in (1, *_sizes_at(error.node, probe)) if size > 0)

    def repaired(self, plan: Plan) -> Plan:
        reached = self.progress(plan)
        while reached != math.inf:
            error, probe = self.failure(plan, int(reached % 1 > 0))
            assert error is not None
            best = None
            for candidate in self.repairs(plan, error, probe):
                if self.trials > _MAX_TRIALS or reached == math.inf:
                    break
                if (progress := self.progress(candidate)) >= reached + 1 or progress == math.inf:
                    best, reached = candidate, progress
            if best is None:
                break
            plan = best
        return plan

    def best(self, guesses: Sequence[Plan]) -> Plan:
        """A guess that needs no repair is better than any that does."""
        tried = []
        for plan in itertools.chain(guesses, map(self.repaired, guesses)):
            if self.progress(plan) == math.inf:
                return plan
            tried.append(plan)
            self.trials = 0
        return max(tried, key=self.progress)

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
            if op(node) == "Reshape" and value is node.inputs[1]:  # tracing may have baked a length in
                sizes.update(probe.data(value).tolist())
        except Unknown:
            continue
    return sorted(sizes, reverse=True)


def find_plan(model_inputs: Sequence[ir.Value], targets: Sequence[ir.Value], probes: Probes) -> Plan:
    """Three sets of input sizes, two short and one long, at which as many of `targets` as possible have a shape."""
    sources = set(ancestry(targets))
    used = {node for value in sources if (node := value.producer()) is not None}
    inputs = [value for value in model_inputs if value in sources and probes.facts[value].constant is None]
    search = _Search(probes, targets)
    inputs = [value for value in inputs if value.shape is not None]
    plan = search.best([guess_plan(inputs, used, widen_masks=widen) for widen in (True, False)])
    short = [probes(plan, plan.scenario(index)) for index in (0, 1)]
    search.targets = [target for target in targets if all(probe.has_shape(target) for probe in short)]
    return search.lengthened(plan)
