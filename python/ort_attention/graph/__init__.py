"""Reads and builds onnx_ir graphs. Knows our operators' schemas, and the stamp in a model's metadata."""
