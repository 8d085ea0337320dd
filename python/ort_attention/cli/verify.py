"""`ort-attention verify`."""

from __future__ import annotations

import argparse
from pathlib import Path

from ort_attention.api import verify
from ort_attention.cli import options, reports, terminal

_STATUSES = {"equal": 0, "different": 1, "unverified": 2}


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
        help="the largest difference allowed in an output, over its largest value (default: by its type and noise)",
    )
    options.add_verify_seconds(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    inputs = options.load_inputs(args.inputs)
    with terminal.progress() as progress:
        verification = verify(
            args.first,
            args.second,
            inputs=inputs,
            tolerance=args.tolerance,
            seconds=args.verify_seconds,
            progress=progress,
        )
    if args.json:
        terminal.print_json(reports.verification_json(verification))
    else:
        reports.print_checks(verification)
        reports.print_verdict(verification)
    if verification.status == "unverified":
        terminal.warn(f"the comparison is unfinished: {'; '.join(verification.notes)}")
    return _STATUSES[verification.status]
