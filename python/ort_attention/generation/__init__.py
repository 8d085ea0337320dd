"""Runs a decoder token by token."""

from ort_attention.generation.generator import Generator

__all__ = ["Generator"]
