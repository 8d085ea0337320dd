"""Rewrites of a fused decoder that change the form of its cache, and with it the model's inputs and outputs."""
