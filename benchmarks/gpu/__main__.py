"""The command line."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu import report
from benchmarks.gpu.rows import GROUPS, PEERS, ROWS, Row
from benchmarks.gpu.worker import Worker

EXAMPLES = """examples:
  python -m benchmarks.gpu --types float16 bfloat16 --json run.json
  python -m benchmarks.gpu --groups prefill decode --peers --variant ORT_ATTENTION_GPU_KERNELS=sm80
  ncu --set full -k regex:Attention python -m benchmarks.gpu --rows "prefill s4096 h32/8 d128" --peers --once
  python -m benchmarks.gpu --load run.json --chart run.png"""


def _variant(text: str) -> tuple[str, dict[str, str]]:
    settings = [setting.partition("=") for setting in text.split(",")]
    if not all(name and equals for name, equals, _ in settings):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE[,NAME=VALUE...], got {text!r}")
    return text.replace("ORT_ATTENTION_", ""), {name: value for name, _, value in settings}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", None, gpu.__doc__, EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--groups", nargs="+", choices=GROUPS, default=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    add("--rows", nargs="+", default=[""], metavar="TEXT", help="only rows whose name contains one of these")
    add("--types", nargs="+", choices=("float16", "bfloat16"), default=["float16"])
    add("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help=f"{', '.join(PEERS)}; none: only ours")
    add("--variant", action="append", type=_variant, default=[], metavar="NAME=VALUE", help="also ours with this set")
    add("--once", action="store_true", help="run and check one node once, with no graph and no timing, for a profiler")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="give up a row after this long")
    add("--json", type=Path, metavar="FILE", help="write the run here")
    add("--load", type=Path, metavar="FILE", help="show a saved run and measure nothing")
    add("--chart", type=Path, metavar="FILE", help="draw the run")
    return parser


def _entrants(row: Row, arguments: argparse.Namespace) -> dict[str, dict[str, str]]:
    names = [name for goal in row.goals for name in (goal.peer, goal.subject) if name in arguments.peers]
    peers = {name: {"ORT_ATTENTION_GPU_KERNELS": "sm80"} if name == "sm80" else {} for name in names}
    return {"ours": {}, **dict(arguments.variant), **peers}


def _measure(rows: list[Row], arguments: argparse.Namespace) -> report.Record:
    worker = Worker(arguments.timeout)
    run: report.Record = {"rows": [], "targets": []}
    if not arguments.once:
        try:
            run["machine"] = worker.call("measure_machine")
        except Exception as error:
            sys.exit(f"this benchmark needs a CUDA GPU, onnxruntime-gpu and torch with CUDA: {error!r}")
        print(report.machine_line(run["machine"]))
    for dtype in arguments.types:
        print(dtype)
        for row in rows:
            if row.dtype and dtype != arguments.types[0]:
                continue
            entrants = _entrants(row, arguments)
            try:
                results = worker.call("measure_row", row, row.dtype or dtype, entrants, arguments.once)
            except Exception as error:
                results = {name: {} for name in entrants} | {"ours": {"failure": f"{error!r}"}}
            run["rows"].append(report.make_record(row, row.dtype or dtype, results))
            print(report.row_lines(run["rows"][-1]), flush=True)
            if not arguments.once:
                run["targets"] = report.overall_targets(run["machine"], run["rows"])
            if arguments.json:  # after every row, so that an interrupted run keeps what it has
                arguments.json.write_text(json.dumps(run, indent=1))
    worker.close()
    return run


def main() -> int:
    """Exits with 1 if one of our nodes failed or gave a wrong answer. A missed target is reported, not an error."""
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.load:
        run = json.loads(arguments.load.read_text())
        print(report.machine_line(run["machine"]), *map(report.row_lines, run["rows"]), sep="\n")
    else:
        rows = [row for row in ROWS if row.group in arguments.groups and any(t in row.name for t in arguments.rows)]
        if not rows:
            parser.error("no row matches; the rows are:\n" + "\n".join(row.name for row in ROWS))
        run = _measure(rows, arguments)
    print(report.summary(run))
    if arguments.chart:
        report.draw_chart(run, arguments.chart)
    return int(any("failure" in record["results"]["ours"] for record in run["rows"]))


if __name__ == "__main__":
    sys.exit(main())
