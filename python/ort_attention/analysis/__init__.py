"""Evaluates parts of a graph with NumPy: every shape, and the data of values that need no large weight."""
