"""The fused models that `enable` keeps on disk. A hit reads two small files, and imports no `onnx`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ort_attention.errors import InputError

_DEFAULT_GIB = 10
_RETRY_SECONDS = 24 * 3600
_MOST_DIGESTS = 1000
_KEY = re.compile("[0-9a-f]{64}")
_MODEL, _RECORD = "model.onnx", "entry.json"


@dataclass(frozen=True)
class Record:
    """What became of one model with one set of options."""

    source: str
    summary: str  # for people
    has_file: bool = False  # whether there is a fused model to load instead
    needs_library: bool = False
    is_failure: bool = False  # then it is tried again after a day
    created: float = dataclasses.field(default_factory=time.time)


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: Record

    @property
    def model(self) -> Path:
        return self.folder / _MODEL

    @property
    def last_used(self) -> float:
        with contextlib.suppress(OSError):
            return (self.folder / _RECORD).stat().st_mtime
        return 0

    @property
    def size(self) -> int:
        with contextlib.suppress(OSError):  # another process may be removing it
            return sum(file.stat().st_size for file in self.folder.iterdir())
        return 0


class Store:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get("ORT_ATTENTION_CACHE") or platformdirs.user_cache_dir("ort-attention", False))
        text = os.environ.get("ORT_ATTENTION_CACHE_GIB") or str(_DEFAULT_GIB)
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text):
            raise InputError(f"ORT_ATTENTION_CACHE_GIB must be a number of GiB, not {text!r}")
        self.limit = math.floor(float(text) * 2**30)
        self._models, self._digests = self.folder / "models", self.folder / "digests"

    def digest(self, model: Path, find_data: Callable[[], Iterable[Path]]) -> str:
        """Of the content of a model and its data files. It is remembered for as long as none of them is touched."""
        memo = self._digests / key_of(os.fsencode(model.absolute()))
        with contextlib.suppress(OSError, ValueError, TypeError):
            digest, files = json.loads(memo.read_bytes())
            if all(_state(Path(file)) == state for file, state in files):
                return str(digest)
        states = [(str(model.absolute()), _state(model))]
        states += [(str(file), _state(file)) for file in sorted(find_data())]
        digest = key_of(*(_file_digest(Path(file)) for file, _ in states))
        self._make_folders()
        (partial := memo.with_name(f"{memo.name}.{secrets.token_hex(4)}")).write_text(json.dumps([digest, states]))
        try:
            partial.replace(memo)
        except PermissionError:  # on Windows, while another process reads it
            partial.unlink()
        return digest

    def find(self, key: str) -> Entry | None:
        entry = _read(self._models / key)
        if entry is None or (entry.record.is_failure and time.time() - entry.record.created > _RETRY_SECONDS):
            return None
        with contextlib.suppress(OSError):  # the cache may be part of a read-only image
            os.utime(entry.folder / _RECORD)
        return entry

    def make(self, key: str, build: Callable[[Path], Record]) -> Entry:
        """`build` may write a model to the path that it gets. Of several processes, one builds and the others wait."""
        self._make_folders()
        with self._locked(key, wait=True):
            if entry := self.find(key):
                return entry
            folder = self._models / key
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            try:
                record = build(folder / _MODEL)
                # Until the record is there, and whole, nobody uses the folder.
                (folder / _RECORD).write_text(json.dumps(dataclasses.asdict(record)))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            self._trim(self.limit)
        return Entry(folder, record)

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        return sorted(filter(None, map(_read, self._folders())), key=lambda entry: -entry.last_used)

    def remove(self, folder: Path) -> None:
        """Unless it is being built. Sessions that have it loaded keep working."""
        import filelock

        with contextlib.suppress(filelock.Timeout), self._locked(folder.name, wait=False):
            (folder / _RECORD).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)

    def clear(self) -> None:
        self._trim(-1, digests=0)

    def _trim(self, limit: int, digests: int = _MOST_DIGESTS) -> None:
        entries = self.entries()
        totals = itertools.accumulate(entry.size for entry in entries)
        surplus = [entry.folder for entry, total in zip(entries, totals, strict=True) if total > limit]
        for folder in surplus + [folder for folder in self._folders() if not _read(folder)]:  # as a kill leaves it
            self.remove(folder)
        with contextlib.suppress(OSError):
            memos = [memo for memo in self._digests.glob("*") if _KEY.match(memo.name)]
            for memo in sorted(memos, key=lambda memo: -memo.stat().st_mtime)[digests:]:
                memo.unlink()

    def _folders(self) -> list[Path]:
        return [folder for folder in self._models.glob("*") if _KEY.fullmatch(folder.name)]

    def _make_folders(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        for folder in (self._models, self._digests):
            folder.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def _locked(self, key: str, *, wait: bool) -> Iterator[None]:
        import filelock

        with filelock.FileLock(self._models / f"{key}.lock", timeout=-1 if wait else 0):
            yield


def key_of(*parts: bytes | str) -> str:
    return hashlib.sha256(b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _state(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _read(folder: Path) -> Entry | None:
    try:
        return Entry(folder, Record(**json.loads((folder / _RECORD).read_bytes())))
    except (OSError, TypeError, ValueError):
        return None
