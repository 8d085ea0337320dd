"""Files that are still being written, and the removal of those that a killed process left behind."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import sys
import time
from pathlib import Path

from ort_attention.files.tensors import identity_of

_PREFIX, _SUFFIX = ".ort-attention-", ".partial"
_ABANDONED_SECONDS = 24 * 3600  # where a folder cannot be locked


class Partials:
    """A writer holds a shared lock on each folder, so whoever gets it exclusively knows that no writer is alive.

    A data file is renamed before its model. So the name of the model's partial file ends in the data's identity, and as
    long as that partial file exists, the data belongs to no model.
    """

    def __init__(self) -> None:
        self._files: list[Path] = []
        self._new_folders: list[Path] = []
        self._entered: set[Path] = set()
        self._locks = contextlib.ExitStack()

    def create(self, folder: Path, data: Path | None = None) -> Path:
        self._enter(folder)
        return self._touch(folder, f"{secrets.token_hex(6)}-{_mark(data)}" if data else secrets.token_hex(6))

    def reserve(self, path: Path) -> Path | None:
        """The partial file for `path`, unless that name is taken or another writer is about to take it."""
        self._enter(path.parent)
        with contextlib.suppress(FileExistsError):
            partial = self._touch(path.parent, hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16])
            if not os.path.lexists(path):
                return partial
            self._files.pop().unlink()
        return None

    def rename(self, partial: Path, path: Path) -> None:
        partial.replace(path)
        self._files.remove(partial)

    def close(self) -> None:
        """Removes what was not renamed."""
        with self._locks:
            for partial in self._files:
                _remove(partial)
        for folder in reversed(self._new_folders):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _touch(self, folder: Path, name: str) -> Path:
        (path := folder / f"{_PREFIX}{name}{_SUFFIX}").touch(exist_ok=False)
        self._files.append(path)
        return path

    def _enter(self, folder: Path) -> None:
        if folder in self._entered:
            return
        self._entered.add(folder)
        for missing in [each for each in (*reversed(folder.parents), folder) if not each.exists()]:
            missing.mkdir(exist_ok=True)
            self._new_folders.append(missing)
        self._locks.enter_context(lock := _FolderLock(folder))
        is_alone = lock.take(exclusive=True)
        for partial in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                if is_alone or (is_alone is None and time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS):
                    _remove(partial)
        lock.take(exclusive=False)


class _FolderLock(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._handle = None
        with contextlib.suppress(OSError):  # Windows opens no folder
            self._handle = os.open(folder, os.O_RDONLY)
            self.callback(os.close, self._handle)

    def take(self, *, exclusive: bool) -> bool | None:
        """None where the system has no such lock. Only a shared lock is waited for."""
        if sys.platform == "win32" or self._handle is None:
            return None
        import fcntl

        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except OSError as error:
            return False if isinstance(error, BlockingIOError) else None
        return True


def _mark(file: Path) -> str:
    return "-".join(map(str, identity_of(file)))


def _remove(partial: Path) -> None:
    with contextlib.suppress(OSError):
        mark = partial.name.removeprefix(_PREFIX).removesuffix(_SUFFIX).partition("-")[2]
        for data in partial.parent.glob("*.data") if mark and partial.exists() else ():
            if data.is_file() and _mark(data) == mark:
                data.unlink()
        partial.unlink()
