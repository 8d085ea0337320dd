"""Turns a fused model back into standard ONNX."""

from ort_attention.passes.unfuse import unfuse_model

__all__ = ["unfuse_model"]
