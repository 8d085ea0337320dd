"""The `ort-attention` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ort_attention.cli import terminal
from ort_attention.errors import InputError, MismatchError, describe_error
from ort_attention.graph.domain import version
from ort_attention.runtime.installation import import_problem

_COMMANDS = {
    "fuse": "rewrite a model or a folder to use our operators, and verify the result",
    "verify": "check that two models give the same answers",
    "generate": "stream text from a decoder or an encoder-decoder",
    "bench": "time a model before and after fusing, or the operators against ONNX Runtime's",
    "unfuse": "expand our operators into standard ONNX",
    "cache": "list or clear the fused models that enable() keeps",
    "info": "show versions, instruction sets, GPUs and backends",
}
_EPILOG = """examples:
  ort-attention fuse smollm2 -o smollm2-fused
  ort-attention generate smollm2-fused "Why is the sky blue?"
  ort-attention fuse --help

exit status: 0 done; 1 outputs differ, or --strict or --require-verified objects;
2 bad input or usage; 3 a fault in ort-attention"""
_DIFFERENT, _BAD_INPUT, _OUR_FAULT, _SIGNALLED = 1, 2, 3, 128
_YOUNG_OBJECTS = 50_000  # at Python's default of 700, a sixth of the time goes into searching graphs for garbage


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise InputError(message)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)  # it logs raw names, about faults that we report
    gc.set_threshold(_YOUNG_OBJECTS)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # As an exception, a polite kill still removes the files that were being written.
    earlier_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
            args = _parser(arguments[0] if arguments else "").parse_args(arguments)
            status = int(args.run(args))
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        return _SIGNALLED + getattr(signal, "SIGPIPE", 13)
    except Exception as error:
        status, message = _explain(error)
        terminal.fail(message, as_json="--json" in arguments)
        return status
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


def _parser(chosen: str) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    description = "Faster attention for any exported transformer, as an ONNX Runtime plugin."
    parser = _Parser("ort-attention", description=description, epilog=_EPILOG, formatter_class=layout)
    parser.add_argument("--version", action="version", version=version() if chosen == "--version" else "")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, formatter_class=layout)
        # Only the chosen one is imported: that is quicker, and `info` must work where the others cannot.
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, MismatchError):
        return _DIFFERENT, str(error)
    if isinstance(error, InputError | OSError):
        return _BAD_INPUT, str(error)
    if isinstance(error, MemoryError):
        return _BAD_INPUT, f"out of memory. {error}"
    if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
        return _BAD_INPUT, import_problem(error)
    if type(error).__module__.startswith("onnxruntime"):
        return _BAD_INPUT, f"ONNX Runtime fails: {describe_error(error)}"
    print(terminal.clean("".join(traceback.format_exception(error)), multiline=True), file=sys.stderr)
    return _OUR_FAULT, "this is a fault in ort-attention; please report it with the lines above"
