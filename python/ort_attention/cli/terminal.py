"""All printing. Names from a model are shown as text: no escape sequence or markup in them takes effect."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Control characters, marks that reverse the direction of text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 160


def clean(text: str, *, multiline: bool = False) -> str:
    kept = "\n\t" if multiline else ""
    safe = _UNSAFE.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which means that outputs differ


def _console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return _Console(stderr=stderr, force_terminal=is_terminal, width=None if is_terminal else _PIPE_WIDTH)


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    _console(stderr=stderr).print(Text(clean(text), style), soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow", stderr=True)


def fail(text: str, *, as_json: bool = False) -> None:
    say(f"ort-attention: {text}", "red", stderr=True)
    if as_json:
        print_json({"error": text})


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(clean(str(cell))) for cell in row))
    console = _console()
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is going on now, on a terminal only."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda _: None
        return
    with console.status("") as status:
        yield lambda text: status.update(Text(clean(text)))
