"""What ONNX Runtime's own optimizer for transformers makes of a model: the best that a user has without us."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ort_attention.analysis.signature import Role, Signature
from ort_attention.files import save_model


def optimise(model: ir.Model, device: str, kind: str | None = None) -> Any:
    """Its OnnxModel, whose `model` is a ModelProto. It has one set of patterns for each `kind` of model."""
    from onnxruntime.transformers.optimizer import optimize_model

    kind = kind or ("bert" if Signature(model).find(Role.TOKENS) else "vit")
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it warns of each pattern that does not match
    try:
        with tempfile.TemporaryDirectory(prefix="ort-attention-") as folder:
            save_model(model, path := Path(folder, "model.onnx"))
            return optimize_model(str(path), kind, opt_level=0, use_gpu=device == "cuda")
    finally:
        logging.disable(level)
