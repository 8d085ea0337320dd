"""Corrects guessed input shapes by the relations between dimensions that the graph proves."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ort_attention.analysis.symbolic import Atom, Shapes, accepted_near
from ort_attention.graph.reading import inline_functions, op

InputShapes = dict[str, list[int]]

_DATA_DEPENDENT_SIZE = 16


class Relations:
    def __init__(self, model: ir.Model) -> None:
        self._model = model

    @functools.cached_property
    def _graph(self) -> ir.Graph:
        if not self._model.functions:
            return self._model.graph
        inline_functions(model := self._model.clone())
        return model.graph

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._graph, self._model.opset_imports.get("", 0))

    def nearest(self, guess: InputShapes) -> InputShapes:
        """Shapes near the guess that meet what the graph demands, such as equal lengths or an even height."""
        shapes, sizes = self._shapes, self._sizes(guess)
        known = [value for value in self._graph.inputs if value.name in guess and shapes.has_dims(value)]
        return guess | {str(v.name): [shapes.evaluate(dim, sizes) for dim in shapes.dims(v)] for v in known}

    def accepts(self, guess: InputShapes) -> bool:
        return self._shapes.accepts(self._wanted(guess))

    def most_keys(self, guess: InputShapes) -> int | None:
        """The length of the longest softmax at those shapes, if it is known."""
        shapes, sizes = self._shapes, self._sizes(guess)
        scores = [node.outputs[0] for node in self._graph if op(node) == "Softmax" and shapes.has_dims(node.outputs[0])]
        return max((shapes.evaluate(dims[-1], sizes) for value in scores if (dims := shapes.dims(value))), default=None)

    def _sizes(self, guess: InputShapes) -> dict[Atom, int]:
        return accepted_near(self._shapes, self._wanted(guess))

    def _wanted(self, guess: InputShapes) -> dict[Atom, int]:
        def wanted(value: object, axis: object) -> int:
            shape = guess.get(value.name or "", []) if isinstance(value, ir.Value) else []
            return shape[axis] if isinstance(axis, int) and axis < len(shape) else _DATA_DEPENDENT_SIZE

        return {size: wanted(*size.args[:2]) for size in self._shapes.free_sizes}
