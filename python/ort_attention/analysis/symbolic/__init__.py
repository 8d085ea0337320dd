"""Proves things about a graph for all sizes and all input values, by running it on symbols."""

from ort_attention.analysis.kernels import Unknown
from ort_attention.analysis.symbolic.examples import accepted_near, example
from ort_attention.analysis.symbolic.expressions import Atom, Integer, Poly
from ort_attention.analysis.symbolic.interpreter import Shapes

__all__ = ["Atom", "Integer", "Poly", "Shapes", "Unknown", "accepted_near", "example"]
