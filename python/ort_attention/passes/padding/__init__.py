"""Runs the layers on a batch's real tokens only: they are gathered once, and scattered once."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.symbolic import Shapes, Unknown
from ort_attention.analysis.token_rows import Demand, Grid, blind_row_reader, leading_pick, masked_attention
from ort_attention.analysis.token_rows.mapping import QUANTISERS
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import is_our_attention, named_inputs
from ort_attention.graph.reading import node_name, op, tidy
from ort_attention.graph.stamp import rule_out_left_padding
from ort_attention.passes.options import Options
from ort_attention.passes.padding.region import choose_region
from ort_attention.passes.padding.writing import pack_region
from ort_attention.passes.report import Change

KIND = "padding"


def _named(reader: ir.Node | ir.Value) -> str:
    if isinstance(reader, ir.Value):
        return f"the output '{reader.name}'"
    return f"{reader.op_type} node '{node_name(reader)}'"


def blind_rows_matter(model: ir.Model, options: Options) -> Change | None:
    """Says why, if a fused model may depend on what it gives for a padding token that sees no key."""
    if (reader := blind_row_reader(model, waive_picks=bool(options.skip_padding))) is None:
        return None
    helps = not options.skip_padding and blind_row_reader(model, waive_picks=True) is None
    hint = "if it picks only real tokens, --skip-padding is safe and faster"
    return Change(KIND, f"The mask stays a bias, since {_named(reader)} may read padding", 0, hint if helps else None)


def limit_padding(model: ir.Model, options: Options) -> list[Change]:
    """`skip_padding` takes every picked token to be real, and under left padding the first is not."""
    if not options.skip_padding or (pick := leading_pick(model)) is None:
        return []
    rule_out_left_padding(model)
    summary = f"Left padding may change the answers, since {_named(pick)} then picks padding"
    return [Change(KIND, summary, 0, "pad on the right, or leave out --skip-padding")]


def _demand(graph: ir.Graph, grid: Grid, *, waive: bool) -> Demand:
    return Demand(graph, grid, waived=graph.outputs if waive else (), waive_scales=waive, keep_pooled=True)


def _layers(region: list[ir.Node]) -> int:
    return sum(map(is_our_attention, region))


def _obstacle(demand: Demand, layers: list[ir.Node]) -> str:
    reader = next(
        (demand.needed[each.outputs[0]] for each in reversed(layers) if each.outputs[0] in demand.needed), None
    )
    if reader is None:
        return "the attention has an input or a size that packed tokens cannot take"
    if isinstance(reader, ir.Value):
        return f"{_named(reader)} has rows for it"
    if op(reader) in QUANTISERS:
        return "it counts in the range of the dynamic quantisation"
    return f"{_named(reader)} may read it"


def _skip(model: ir.Model, layers: list[ir.Node], asked: bool) -> list[Change]:
    build = Builder.of(model)
    try:
        grid = Grid(Shapes(model.graph, build.opset), layers[0])
    except Unknown as error:
        return [Change(KIND, f"Padding is still computed: {error}", 0)]
    if grid.length != grid.keys or grid.length == 1:
        return []  # a cache, or cross-attention
    demand = _demand(model.graph, grid, waive=asked)
    region, changes = choose_region(demand), []
    if count := _layers(region):
        zeros = ", whose rows of the outputs are zeros" * asked
        summary = f"{count} of {len(layers)} layers skip padding{zeros}"
        cost = "this takes one synchronisation on a GPU, so a CUDA graph needs --no-skip-padding"
        changes.append(Change(KIND, summary, count, cost))
    if count < len(layers):
        helps = not asked and _layers(choose_region(_demand(model.graph, grid, waive=True))) > count
        gain = "with --skip-padding, a batch that is half padding takes about half the time, and those rows are zeros"
        where = " in the others" * bool(count)
        changes.append(
            Change(KIND, f"Padding is still computed{where}: {_obstacle(demand, layers)}", 0, gain if helps else None)
        )
    if count:
        pack_region(build, demand, region)
        tidy(model)
    return changes


def skip_padding(model: ir.Model, options: Options) -> list[Change]:
    asked = options.skip_padding
    if asked is False or (options.attention_only and not asked):
        return []
    changes = []
    for layers in masked_attention(model.graph).values():
        if not any("past_key" in named_inputs(node) for node in layers):
            changes += _skip(model, layers, bool(asked))
    if asked and not changes:
        changes.append(Change(KIND, "No padding is skipped: no layer without a cache has a padding mask", 0))
    return changes
