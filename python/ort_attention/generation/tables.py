"""Computes a decoder's rotary tables once for all positions, in place of a dozen small nodes in every step."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.files.tensors import weight_bytes
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import named_inputs, our_nodes, set_input
from ort_attention.graph.reading import drop_unused_inputs, tidy
from ort_attention.runtime import sessions

_TABLES = ("cos_cache", "sin_cache")
_MOST_BYTES = 16 << 20  # of constants that the tables depend on


def tabulate_rotary(model: ir.Model, capacity: int) -> None:
    """For one unpadded sequence, where a token's position is its row in the cache. Changes nothing if in doubt."""
    nodes = [(node, named_inputs(node)) for node in our_nodes(model) if node.graph is model.graph]
    nodes = [
        (n, inputs)
        for n, inputs in nodes
        if {"past_key", "cos_cache"} <= inputs.keys() and "position_ids" not in inputs
    ]
    names = sorted({inputs[table].name or "" for _, inputs in nodes for table in _TABLES if inputs[table].producer()})
    if not names or (tables := _evaluate(model, names, capacity)) is None:
        return
    build = Builder.of(model)
    constants = {name: build.constant(table) for name, table in tables.items()}
    for node, inputs in nodes:
        if all(inputs[table].name in constants for table in _TABLES):
            for table in _TABLES:
                set_input(node, table, constants[inputs[table].name or ""])
    tidy(model)


def _evaluate(model: ir.Model, names: list[str], capacity: int) -> dict[str, np.ndarray] | None:
    part = model.clone()
    values = ir.convenience.create_value_mapping(part.graph)
    part.graph.outputs.clear()
    part.graph.outputs.extend(values[name] for name in names)
    tidy(part)
    drop_unused_inputs(part)
    inputs = Signature(part).inputs
    if weight_bytes(part) > _MOST_BYTES or [entry.role for entry in inputs] != [Role.POSITIONS]:
        return None
    (entry,) = inputs

    def at(positions: np.ndarray) -> dict[str, np.ndarray]:
        shape = entry.shape({Axis.BATCH: 1, Axis.NEW: len(positions)})
        feed = np.broadcast_to(positions, shape).astype(entry.dtype.numpy())
        values = session.run_with_ort_values(names, {entry.name: sessions.to_value(feed)})
        return {name: sessions.to_array(value).copy() for name, value in zip(names, values, strict=True)}

    try:
        session = sessions.create_session(part, sessions.quiet_options(threads=1))
        whole = at(np.arange(capacity))
        # LongRoPE and dynamic scaling choose their frequencies by the largest position in the call.
        alone = {position: at(np.array([position])) for position in {min(1, capacity - 1), capacity // 2, capacity - 1}}
    except Exception:  # the model has fewer positions, or a type that the CPU cannot run
        return None
    for name, table in whole.items():
        if table.shape[:-1] != (1, capacity):
            return None
        if not all(np.abs(rows[name][0, 0] - table[0, row]).max() <= 1e-6 for row, rows in alone.items()):
            return None
    return {name: table[0] for name, table in whole.items()}
