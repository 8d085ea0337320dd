"""The ways to run a model for comparison. Each loads its model when it is first used."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Axis, Role, Signature
from ort_attention.files.save import serialize
from ort_attention.graph.operators import named_inputs, our_nodes
from ort_attention.graph.reading import constant_of
from ort_attention.runtime import sessions
from ort_attention.runtime.library import get_library_path
from ort_attention.verification.budget import Budget, OverBudget
from ort_attention.verification.compare import Arrays
from ort_attention.verification.host import Host, RunError

_SPARE_ROWS = 11
_keys = itertools.count()


@dataclass(frozen=True)
class Rig:
    """Where the models of one verification run."""

    host: Host
    budget: Budget
    prepack: bool = False  # whether kernels may keep a faster copy of their weights
    in_turns: bool = False  # whether only one model is loaded at a time


class Runner:
    def __init__(self, model: ir.Model | Callable[[], ir.Model], rig: Rig, *, optimize: bool = False) -> None:
        self._source = model
        self._rig, self._host, self._budget = rig, rig.host, rig.budget
        self._optimize = optimize
        self._key = next(_keys)
        self._load_error: RunError | None = None

    @functools.cached_property
    def model(self) -> ir.Model:
        return self._source if isinstance(self._source, ir.Model) else self._source()

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.model)

    def load(self) -> RunError | None:
        """Returns why the model does not load. A worker that was stopped has forgotten it."""
        if self._key not in self._host.loaded and not self._load_error:
            self._budget.check_time()
            if self._rig.in_turns:
                self._host.clear()
            try:
                self._load()
                self._host.loaded.add(self._key)
            except RunError as error:
                self._load_error = error
        return self._load_error

    def run(
        self,
        arrays: Arrays,
        *,
        in_place: bool = False,
        shared: Mapping[str, str] | None = None,
        most_bytes: int | None = None,
    ) -> Arrays:
        """`in_place` binds each past and present to one buffer with room to spare; `shared` binds them as they are."""
        if error := self.load():
            raise error
        inputs = [entry for entry in self.signature.inputs if entry.name in arrays]
        arrays = {entry.name: arrays[entry.name].astype(entry.dtype.numpy(), copy=False) for entry in inputs}
        used_length, rows = self.signature.find(Role.USED_LENGTH), {}
        if in_place or (used_length and used_length.name not in arrays):
            rows = self._preallocate(arrays)
            shared = {entry.present: entry.name for entry in self.signature.carried if entry.present}
        request = self._key, arrays, self.signature.outputs, shared or {}
        outputs = self._host.ask("run", *request, budget=self._budget, most_bytes=most_bytes or self._budget.call_bytes)
        return {name: array[rows[name]] if name in rows else array for name, array in outputs.items()}

    @functools.cached_property
    def _loadable(self) -> sessions.Loadable:
        try:
            return sessions.loadable(self.model)
        except OSError as error:
            raise OverBudget(f"weights cannot be copied to {tempfile.gettempdir()} (set TMPDIR): {error}") from error

    def _load(self) -> None:
        source, config, _ = self._loadable
        config = config | {"session.disable_prepacking": str(int(not (self._optimize or self._rig.prepack)))}
        self._host.ask("load", self._key, source, config, get_library_path(), self._optimize, budget=self._budget)

    @functools.cached_property
    def _rotary_rows(self) -> set[int]:
        """A cache's capacity may not pass the rows of a table that positions are looked up in."""
        tables = (constant_of(named_inputs(node).get("cos_cache")) for node in our_nodes(self.model))
        return {table.shape.numpy()[0] for table in tables if table is not None and len(table.shape) == 2}

    def _preallocate(self, arrays: Arrays) -> dict[str, tuple[slice, ...]]:
        """Moves each past into a larger buffer. Returns, for each present, the rows that will be in use."""
        mask, used = self.signature.find(Role.MASK), {}
        entries = [entry for entry in self.signature.inputs if entry.name in arrays]
        sizes = {axis: size for e in entries for axis, size in zip(e.axes, arrays[e.name].shape, strict=False)}
        if mask is None and not {Axis.PAST, Axis.NEW} <= sizes.keys():
            raise RunError("it has a static cache and no mask, so its length must be given")
        total = arrays[mask.name].shape[-1] if mask else sizes[Axis.PAST] + sizes[Axis.NEW]
        spare = max(min([_SPARE_ROWS, *(rows - total for rows in self._rotary_rows)]), 0)
        for past in self.signature.pasts:
            axis, old = past.axes.index(Axis.PAST), arrays[past.name]
            # NaN shows it if a row beyond the length reaches an output.
            filler = np.nan if past.dtype.is_floating_point() else 0
            buffer = np.full((*old.shape[:axis], total + spare, *old.shape[axis + 1 :]), filler, old.dtype)
            leading = (slice(None),) * axis
            buffer[(*leading, slice(old.shape[axis]))] = old
            arrays[past.name], used[past.present or ""] = buffer, (*leading, slice(total))
        if used_length := self.signature.find(Role.USED_LENGTH):
            arrays[used_length.name] = np.array([total], used_length.dtype.numpy())
        if used_length and mask:
            for entry in self.signature.inputs:
                if entry is mask or entry.axes == (Axis.BATCH, Axis.TOTAL):
                    arrays[entry.name] = np.pad(arrays[entry.name], [(0, 0), (0, spare)])
        return used


class ReferenceRunner(Runner):
    """The `onnx` package's own evaluator: slow, but it defines the standard operators."""

    def _load(self) -> None:
        source = serialize(self.model, lambda _: None).SerializeToString()
        self._host.ask("load_reference", self._key, source, budget=self._budget)
