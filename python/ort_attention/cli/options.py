"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import math
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_attention.analysis.signature import Signature
from ort_attention.errors import InputError
from ort_attention.files import hub


def number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least <= (value := kind(text)) <= most or not math.isfinite(value):
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse puts it in its message
    return parse


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_rewrites(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--attention-only", action="store_true", help="rewrite nothing but attention and rotary")
    parser.add_argument(
        "--skip-padding",
        action=argparse.BooleanOptionalAction,
        help="compute no padding, whose rows become zeros; by default only where no output can show that",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="inputs to verify on, by name (numpy.savez)")


def add_verify_seconds(parser: argparse.ArgumentParser) -> None:
    summary = "the most time that verifying a model may take (default: 40, and 30 more for each GiB of weights)"
    parser.add_argument("--verify-seconds", type=number(float, 0), metavar="N", help=summary)


def add_hub(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("if the model is OWNER/NAME on the Hugging Face Hub")
    summary = "a model in the repository, such as onnx/model_q4.onnx; default: model.onnx or onnx/model.onnx"
    group.add_argument("--file", action="append", default=[], metavar="PATH", help=summary)
    group.add_argument("--revision", help="a branch, tag or commit")


def from_hub(path: Path, args: argparse.Namespace) -> hub.Download | None:
    """None for a local path."""
    if hub.is_hub_name(path):
        return hub.download(path.as_posix(), args.file, args.revision)
    if args.file or args.revision:
        raise InputError(f"--file and --revision are for a model on the Hub, and '{path}' is a local path")
    return None


def one_model(path: Path, args: argparse.Namespace) -> Path:
    if len(args.file) > 1:
        raise InputError("this command takes one --file")
    return download.models[0] if (download := from_hub(path, args)) else path


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="an .onnx file, or a folder as it was exported")
    parser.add_argument("-o", "--output", required=True, help="a file or folder; it may be the input")


def inputs_for_each(path: Path | None, models: Sequence[ir.Model]) -> list[dict[str, np.ndarray] | None]:
    """Of a folder's models, those that the file has every input of get it."""
    inputs = load_inputs(path)
    if inputs is None or len(models) == 1:
        return [inputs] * len(models)
    fits = [all(entry.name in inputs for entry in Signature(model).inputs) for model in models]
    if not any(fits):
        raise InputError(f"'{path}' has all the inputs of none of the models; it has {sorted(inputs)[:8]}")
    return [inputs if fit else None for fit in fits]


def load_inputs(path: Path | None) -> dict[str, np.ndarray] | None:
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            archive = np.load(file, allow_pickle=False)
            if isinstance(archive, np.ndarray):
                raise InputError(f"'{path}' holds one unnamed array; save named ones with numpy.savez")
            return dict(archive)
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}") from error
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"'{path}' is not an .npz file of numeric arrays") from error
