"""Reads and writes model files without holding their weights in memory."""

from ort_attention.files.load import ModelSource, as_model, load_model
from ort_attention.files.save import Transaction, save_model

__all__ = ["ModelSource", "Transaction", "as_model", "load_model", "save_model"]
