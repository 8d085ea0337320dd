"""What a fused model records about itself. These keys are part of the file format."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ort_attention.errors import InputError
from ort_attention.graph.domain import DOMAIN, OPSET, version

if TYPE_CHECKING:
    import onnx_ir as ir

VERSION_KEY = "ort_attention.version"
IN_PLACE_KEY = "ort_attention.safe_in_place"
LEFT_PADDING_KEY = "ort_attention.left_padding"
# A model that ONNX Runtime has optimised and saved imports every custom domain of the process at this version.
_ANY_OPSET = 1000


def stamp(model: ir.Model, *, safe_in_place: bool) -> None:
    model.metadata_props[VERSION_KEY] = version()
    model.metadata_props[IN_PLACE_KEY] = "true" if safe_in_place else "false"


def remove_stamp(model: ir.Model) -> None:
    for key in (VERSION_KEY, IN_PLACE_KEY):
        model.metadata_props.pop(key, None)


def is_safe_in_place(model: ir.Model) -> bool:
    """Whether each past may be bound to the same preallocated buffer as its present."""
    return model.metadata_props.get(IN_PLACE_KEY) == "true"


def rule_out_left_padding(model: ir.Model) -> None:
    """Outlasts `unfuse`, whose result gives the fused model's answers."""
    model.metadata_props[LEFT_PADDING_KEY] = "false"


def takes_left_padding(model: ir.Model) -> bool:
    return model.metadata_props.get(LEFT_PADDING_KEY) != "false"


def check_opset(model: ir.Model, subject: str = "the model") -> None:
    if (opset := model.opset_imports.get(DOMAIN, OPSET)) > OPSET and opset != _ANY_OPSET:
        writer = model.metadata_props.get(VERSION_KEY)
        raise InputError(
            f"{subject} uses opset {opset} of {DOMAIN}, and this ort-attention knows opset {OPSET}; "
            f"upgrade to {f'ort-attention {writer} or later' if writer else 'a later ort-attention'}"
        )
