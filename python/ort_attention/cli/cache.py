"""`ort-attention cache`."""

from __future__ import annotations

import argparse
import datetime

from ort_attention.cli import options, terminal
from ort_attention.runtime.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """examples:
  ort-attention cache
  ort-attention cache clear

ORT_ATTENTION_CACHE names another folder, and ORT_ATTENTION_CACHE_GIB another limit."""
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="default: list")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    store = Store()
    if args.action == "clear":
        store.clear()
    entries = [
        {
            "source": entry.record.source,
            "result": entry.record.summary,
            "bytes": entry.size,
            "last_used": datetime.datetime.fromtimestamp(entry.last_used).astimezone().isoformat(" ", "minutes"),
        }
        for entry in store.entries()
    ]
    total = sum(entry.size for entry in store.entries())
    if args.json:
        terminal.print_json({"folder": str(store.folder), "bytes": total, "limit": store.limit, "entries": entries})
        return 0
    if entries:
        terminal.print_table(("model", "result", "bytes", "last used"), [list(entry.values()) for entry in entries])
    terminal.say(f"{store.folder}: {len(entries)} entries, {total / 2**30:.2f} of {store.limit / 2**30:g} GiB.")
    return 0
