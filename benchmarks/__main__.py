"""The command line."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import benchmarks
from benchmarks import pages, report
from benchmarks.cpu import rows as cpu
from benchmarks.gpu import rows as gpu
from benchmarks.models import rows as models
from benchmarks.rows import TITLES, Generation, ModelCall, Record, Row, Settings
from benchmarks.worker import Worker
from ort_attention.bench import machine

EXAMPLES = """examples:
  python -m benchmarks cpu --groups noncausal prefill decode
  python -m benchmarks cuda --types float16 bfloat16 --json run.json
  python -m benchmarks cuda --groups prefill decode --peers --library release=old/libort_attention.so
  python -m benchmarks cpu --rows s2048 --peers --variant ORT_ATTENTION_ISA=avx2
  python -m benchmarks cpu --models build/models --groups ragged full
  ncu --set full -k regex:Attention python -m benchmarks cuda --rows "prefill s4096 h32/8 d128" --peers --once
  python -m benchmarks cuda --load run.json --publish"""

ROWS = {"cpu": cpu.ROWS + models.CPU_ROWS, "cuda": gpu.ROWS + models.GPU_ROWS}
MEANS = {"cpu": cpu.MEANS + models.CPU_MEANS, "cuda": gpu.MEANS}
KERNELS = {"cpu": "benchmarks.cpu.measure", "cuda": "benchmarks.gpu.measure"}
MODELS: dict[type, str] = {ModelCall: "benchmarks.models.measure", Generation: "benchmarks.models.generators"}


def _variant(text: str) -> tuple[str, dict[str, str]]:
    settings = [setting.partition("=") for setting in text.split(",")]
    if not all(name and equals for name, equals, _ in settings):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE[,NAME=VALUE...], got {text!r}")
    return text.replace("ORT_ATTENTION_", ""), {name: value for name, _, value in settings}


def _library(text: str) -> tuple[str, dict[str, str]]:
    name, _, path = text.partition("=")
    if not Path(path).is_file() or name in (*TITLES, "ours"):
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, with a name that no peer has, got {text!r}")
    return name, {"ORT_ATTENTION_LIBRARY": path}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, benchmarks.__doc__, EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("device", choices=ROWS)
    add("--list", action="store_true", help="name the chosen rows and their groups, and measure nothing")
    add("--groups", nargs="+", metavar="GROUP", help="only these groups")
    add("--rows", nargs="+", default=[""], metavar="TEXT", help="only rows whose name contains one of these")
    add(
        "--models",
        type=Path,
        metavar="FOLDER",
        help="what benchmarks.models.files and .exports made; else only kernels",
    )
    add("--types", nargs="+", choices=("float16", "bfloat16"), default=["float16"], help="on a GPU")
    add("--threads", type=int, default=machine.cores(), help="on the CPU; default: one a core")
    add("--seconds", type=float, default=0.5, help="for each contender, but a GPU's kernels, which replay nine times")
    add("--peers", nargs="*", choices=TITLES, default=TITLES, metavar="PEER", help=f"{', '.join(TITLES)}; or none")
    add("--variant", action="append", type=_variant, default=[], metavar="NAME=VALUE", help="also ours with this set")
    add("--library", action="append", type=_library, default=[], metavar="NAME=FILE", help="also another build of ours")
    add("--once", action="store_true", help="on a GPU, check one node, with no graph and no timing, for a profiler")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="give up a row after this long")
    add("--json", type=Path, metavar="FILE", help="write the run here")
    add("--load", type=Path, metavar="FILE", help="show a saved run and measure nothing")
    add("--chart", type=Path, metavar="FILE", help="draw the run")
    add("--publish", action="store_true", help="write the run's tables and charts into the docs")
    return parser


def _chosen_rows(arguments: argparse.Namespace) -> list[Row]:
    return [
        row
        for row in ROWS[arguments.device]
        if row.group in (arguments.groups or [row.group])
        and any(text in row.name for text in arguments.rows)
        and (row.threads or 1) <= machine.cores()
        and (arguments.models or arguments.list or type(row.shape) not in MODELS)
    ]


def _settings(row: Row, dtype: str, arguments: argparse.Namespace) -> Settings:
    peers = dict.fromkeys(name for goal in row.goals for name in (goal.peer, goal.subject) if name in arguments.peers)
    variants, threads = dict(arguments.library + arguments.variant), row.threads or arguments.threads
    shared = arguments.seconds, arguments.once, arguments.device, arguments.models
    return Settings(row.dtype or dtype, tuple(peers), variants, threads, *shared)


def _measure(rows: list[Row], arguments: argparse.Namespace) -> Record:
    device, worker = arguments.device, Worker(arguments.timeout)
    run: Record = {"device": device, "machine": {}, "rows": [], "targets": []}
    if not arguments.once:
        try:
            run["machine"] = worker.call(KERNELS[device], "measure_machine")
        except Exception as error:
            sys.exit(f"a GPU's rows need CUDA, onnxruntime-gpu and torch with CUDA: {error!r}")
        if device == "cpu":
            run["machine"]["description"] += f"; {arguments.threads} threads"
    print(report.heading(run))
    types = arguments.types if device == "cuda" else ["float32"]
    for dtype in types:
        print(dtype)
        for row in (row for row in rows if not row.dtype or dtype == types[0]):
            settings = _settings(row, dtype, arguments)
            module = MODELS.get(type(row.shape), KERNELS[device])
            try:
                results = worker.call(module, "measure_row", row, settings)
            except Exception as error:
                results = {name: {} for name in settings.peers} | {"ours": {"failure": f"{error!r}"}}
            run["rows"].append(report.make_record(row, settings.dtype, results))
            print(report.row_lines(run["rows"][-1]), flush=True)
            run["targets"] = report.overall_targets(run, MEANS[device], list(settings.variants))
            if arguments.json:  # after every row, so that an interrupted run keeps what it has
                arguments.json.write_text(json.dumps(run, indent=1))
    worker.close()
    return run


def main(argv: list[str] | None = None) -> int:
    """Exits with 1 if one of our nodes failed or gave a wrong answer. A missed target is reported, not an error."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.load:
        run = json.loads(arguments.load.read_text())
        print(report.heading(run), *map(report.row_lines, run["rows"]), sep="\n")
    elif not (rows := _chosen_rows(arguments)):
        parser.error("no row matches; --list names them, and those of whole models need --models")
    elif arguments.list:
        print(*(f"{row.group:<12}{row.name}" for row in rows), sep="\n")
        return 0
    else:
        run = _measure(rows, arguments)
    print(report.summary(run))
    if arguments.chart:
        pages.draw_chart(run, run["rows"], arguments.chart)
    if arguments.publish:
        pages.publish(run, pages.PAGES)
    return int(any("failure" in record["results"]["ours"] for record in run["rows"]))


if __name__ == "__main__":
    sys.exit(main())
