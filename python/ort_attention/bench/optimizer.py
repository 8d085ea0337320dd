"""What ONNX Runtime's own optimizer for transformers makes of a model: the best that a user has without us."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path

import onnx_ir as ir

from ort_attention.analysis.signature import Role, Signature
from ort_attention.files import save_model
from ort_attention.graph.reading import MICROSOFT


def optimise(model: ir.Model, device: str, kind: str | None = None) -> ir.Model:
    """It has one set of patterns for each `kind` of model."""
    from onnxruntime.transformers.optimizer import optimize_model

    kind = kind or ("bert" if Signature(model).find(Role.TOKENS) else "vit")
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it warns of each pattern that does not match
    try:
        with tempfile.TemporaryDirectory(prefix="ort-attention-") as folder:
            save_model(model, path := Path(folder, "model.onnx"))
            optimised = ir.from_proto(optimize_model(str(path), kind, opt_level=0, use_gpu=device == "cuda").model)
    finally:
        logging.disable(level)
    optimised.opset_imports.setdefault(MICROSOFT, 1)
    optimised.graph.sort()
    return optimised
