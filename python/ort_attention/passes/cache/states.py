"""Makes the states of convolutions and recurrences safe in place: every read of a state comes before its write."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.signature import Role, Signature
from ort_attention.graph.builder import Builder
from ort_attention.graph.operators import is_our_attention
from ort_attention.graph.reading import ancestry, data_needs, op, readers, tidy

States = dict[ir.Value, ir.Value]  # each with the output that callers bind to its buffer


def find_states(model: ir.Model) -> States:
    outputs = {value.name: value for value in model.graph.outputs}
    entries = [entry for entry in Signature(model).carried if entry.role == Role.STATE and entry.present]
    return {e.value: outputs[e.present] for e in entries if not any(map(is_our_attention, e.value.consumers()))}


def obstacle(states: States) -> str | None:
    for state, present in states.items():
        if present.producer() is None or state not in ancestry([present], data_needs):
            return f"'{present.name}' may be written before '{state.name}' is read"
        pairs = zip(state.shape or (), present.shape or (), strict=False)
        if state.dtype != present.dtype or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            return f"'{present.name}' does not fit the buffer of '{state.name}'"
    return None


def read_copies(model: ir.Model, states: States) -> bool:
    """Lets one node copy each state, which the write then depends on. Returns whether any needed that."""
    exposed = [state for state, present in states.items() if not _is_copied(state, present)]
    if not exposed:
        return False
    build = Builder.of(model)
    for state in exposed:
        uses = [(node, index) for node, index in state.uses() if node in readers(state)]
        # ONNX Runtime would remove an Identity, or let it share its input's buffer.
        copy = build.unshared("Max", state, state)
        copy.type, copy.shape = state.type, state.shape
        for node, index in uses:
            node.replace_input_with(index, copy)
    tidy(model)
    return True


def _is_copied(state: ir.Value, present: ir.Value) -> bool:
    first, *others = readers(state)
    return not others and op(first) in ("Concat", "Max") and len(first.inputs) > 1 and first is not present.producer()
