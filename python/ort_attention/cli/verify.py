"""`ort-attention verify`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ort_attention.cli import options, reports, terminal
from ort_attention.errors import InputError
from ort_attention.files import as_model
from ort_attention.graph.operators import our_nodes
from ort_attention.verification import verify_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """examples:
  ort-attention verify model.onnx fused.onnx
  ort-attention verify vision.onnx vision-fused.onnx --inputs photo.npz"""
    parser.add_argument("first", type=Path, help="the model that is taken to be right")
    parser.add_argument("second", type=Path, help="the model to check")
    options.add_inputs(parser)
    parser.add_argument(
        "--tolerance",
        type=options.number(float, 0),
        help="the largest difference allowed in an output, over its largest value (default: by the models' type)",
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    models, inputs = [as_model(args.first), as_model(args.second)], options.load_inputs(args.inputs)
    if inputs is None and any(node.op_type == "PagedAttention" for model in models for node in our_nodes(model)):
        raise InputError("a paged model has inputs of its own; 'fuse --paged' checks it against its original")
    with terminal.progress() as progress:
        verification = verify_models(*models, inputs=inputs, tolerance=args.tolerance, progress=progress)
    if not verification.checks:
        raise InputError(f"cannot compare: {'; '.join(verification.notes)}")
    if args.json:
        terminal.print_json(reports.verification_json(verification))
    else:
        reports.print_checks(verification)
        reports.print_verdict(verification)
    return int(bool(verification.failures))
