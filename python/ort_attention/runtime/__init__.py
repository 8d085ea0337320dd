"""Finds ONNX Runtime and the operator library, chooses providers, and makes sessions."""
