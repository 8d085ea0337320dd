"""Writes models so that a full disk or a kill leaves the input and any earlier output whole."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

import onnx
import onnx_ir as ir

from ort_attention.errors import InputError, first_cause
from ort_attention.files import wire
from ort_attention.files.load import load_model
from ort_attention.files.partials import Partials
from ort_attention.files.tensors import (
    LARGE_BYTES,
    FileTensor,
    JoinedTensor,
    all_tensors,
    file_parts,
    identity_of,
    replace_tensors,
    weight_bytes,
    write_tensor,
)
from ort_attention.graph.stamp import VERSION_KEY

ONE_FILE_BYTES = 1900 << 20  # protobuf stops at 2 GiB, and the nodes need room too
_ALIGNMENT = 4096  # lets ONNX Runtime map a weight where it lies


def save_model(model: ir.Model, path: str | os.PathLike[str]) -> None:
    with Transaction() as transaction:
        transaction.add_model(model, Path(path))


def serialize(model: ir.Model, place: Callable[[ir.TensorProtocol], tuple[Path, int] | None]) -> onnx.ModelProto:
    """The model as a proto. `place` gives a tensor's relative file and offset, or None to put it in the proto."""

    def stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol | None:
        if where := place(tensor):
            shape = ir.Shape(tensor.shape.numpy())
            location, offset = where[0].as_posix(), where[1]  # a model written on Windows must load elsewhere
            return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")
        is_external = isinstance(tensor, ir.ExternalTensor)
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name) if is_external else None

    try:
        with contextlib.ExitStack() as undo:
            replace_tensors(model, stand_in, undo)
            return ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model is damaged and cannot be written: {first_cause(error)}") from error


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE_BYTES


def _is_external(tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, JoinedTensor):
        return any(map(_is_external, tensor.parts))
    return isinstance(tensor, ir.ExternalTensor) and not (isinstance(tensor, FileTensor) and tensor.inline)


def data_files(model: ir.Model) -> set[Path]:
    return {part.file for tensor in all_tensors(model) for part in file_parts(tensor) if not part.inline}


def write_data(tensors: dict[int, ir.TensorProtocol], file: BinaryIO, path: Path) -> dict[int, FileTensor]:
    """Returns where each tensor lies, once `file` has the name `path`."""
    written = {}
    for key, tensor in tensors.items():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        written[key] = FileTensor(tensor, path, file.tell(), inline=False)
        write_tensor(tensor, file)
    return written


class Transaction:
    """Writes each file under a fresh name, and renames them all when the `with` block ends without an error."""

    def __init__(self) -> None:
        self._partials = Partials()
        self._renames: list[tuple[Path, Path]] = []
        self._copies: dict[tuple[Path, int | None, int], FileTensor] = {}  # where external data was written to
        self._moved: list[tuple[ir.Model, dict[int, FileTensor]]] = []
        self._obsolete: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._commit()
        finally:
            self._partials.close()

    def add_bytes(self, content: bytes, path: Path) -> None:
        with self._replacement(path) as file:
            file.write(content)

    def add_copy(self, source: Path, path: Path) -> None:
        with self._replacement(path) as file, source.open("rb") as reader:
            shutil.copyfileobj(reader, file)

    def add_model(self, model: ir.Model, path: Path) -> dict[str, FileTensor]:
        """The weights go in a second file if they came from one, or if they do not fit the first.

        Returns where the large initializers will lie.
        """
        path = Path(os.path.realpath(path.parent), path.name)
        if path in data_files(model):
            raise InputError(f"cannot write '{path}': it holds the weights of the input")
        tensors = list(all_tensors(model))
        # What is about to be replaced may be the file that the model's weights are read from.
        replaced = [tensor for tensor in tensors if any(part.file == path for part in file_parts(tensor))]
        # A link is replaced, not followed: the data of its target belongs to someone else.
        earlier = None if path.is_symlink() else _load_if_model(path)
        if any(map(_is_external, tensors)) or weight_bytes(model) > ONE_FILE_BYTES:
            with _writing(path):
                written, data = self._write_data(model, path, data_files(earlier) if earlier else set())

            def place(tensor: ir.TensorProtocol) -> tuple[Path, int] | None:
                new = written.get(id(tensor))
                return None if new is None else (new.file.relative_to(path.parent), new.offset or 0)

            with self._replacement(path, data) as file:
                file.write(serialize(model, place).SerializeToString())
        else:
            with self._replacement(path) as file:
                written = _write_whole(model, file, path)
        self._moved.append((model, {id(tensor): written[id(tensor)] for tensor in replaced if id(tensor) in written}))
        if earlier:
            self._obsolete |= _written_for(earlier, path) - data_files(model)
        values = model.graph.initializers.items()
        return {name: written[id(value.const_value)] for name, value in values if id(value.const_value) in written}

    def _write_data(self, model: ir.Model, path: Path, own: set[Path]) -> tuple[dict[int, FileTensor], Path | None]:
        """Also returns the new partial file, if one was needed.

        Weights in the `own` data files of the model that is being replaced stay where they are, and weights that
        several models share are written once.
        """
        written: dict[int, FileTensor] = {}
        pending: dict[int, ir.TensorProtocol] = {}
        for tensor in filter(is_large, all_tensors(model)):
            known = None
            if isinstance(tensor, FileTensor):
                tensor.check_unchanged()
                known = tensor if tensor.file in own else self._copies.get(tensor.extent)
            if known is not None and known.file.is_relative_to(path.parent):
                written[id(tensor)] = known
            else:
                pending[id(tensor)] = tensor
        if not pending:
            return written, None
        names = (path.with_name(f"{_stem(path)}{f'.{number}' if number else ''}.data") for number in itertools.count())
        taken = {target.parent.resolve() / target.name for _, target in self._renames}
        data_path, partial = next(
            (name, found) for name in names if name not in taken and (found := self._partials.reserve(name))
        )
        with _synced(partial) as file:
            written |= write_data(pending, file, data_path)
        self._copies |= {old.extent: written[key] for key, old in pending.items() if isinstance(old, FileTensor)}
        self._renames.append((partial, data_path))
        return written, partial

    @contextlib.contextmanager
    def _replacement(self, path: Path, data: Path | None = None) -> Iterator[BinaryIO]:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write '{path}': it exists and is not a file")
        with _writing(path):
            with _synced(partial := self._partials.create(path.parent, data)) as file:
                yield file
            if path.exists():
                shutil.copymode(path, partial)
        self._renames.append((partial, path))

    def _commit(self) -> None:
        for partial, path in self._renames:
            with _writing(path):
                self._partials.rename(partial, path)
        for model, moved in self._moved:
            for tensor in moved.values():
                tensor.identity = identity_of(tensor.file)
            replace_tensors(model, lambda tensor, moved=moved: moved.get(id(tensor)))  # type: ignore[misc]
        for folder in {file.parent for file in self._obsolete}:
            for neighbour in filter(None, map(_load_if_model, folder.glob("*.onnx*"))):
                self._obsolete -= data_files(neighbour)
        for file in self._obsolete:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows keeps what a session has mapped
                file.unlink()


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror or error}") from error


def _stem(model_path: Path) -> str:
    """What the names of its data files begin with. They are stored in the model, so they must be UTF-8."""
    return model_path.name.encode(errors="ignore").decode()


def _written_for(model: ir.Model, path: Path) -> set[Path]:
    """Its data files that have the names that we give. Exporters use the unnumbered one too."""
    number = r"(\.\d+)?" if VERSION_KEY in model.metadata_props else r"\.\d+"
    pattern = re.compile(rf"{re.escape(_stem(path))}{number}\.data")
    return {file for file in data_files(model) if file.parent == path.parent and pattern.fullmatch(file.name)}


def _load_if_model(path: Path) -> ir.Model | None:
    try:
        return load_model(path)
    except InputError:
        return None


def _write_whole(model: ir.Model, file: BinaryIO, path: Path) -> dict[int, FileTensor]:
    values = model.graph.initializers.items()
    weights = {name: v.const_value for name, v in values if v.const_value is not None and is_large(v.const_value)}
    streamed = set(map(id, weights.values()))
    proto = serialize(model, lambda tensor: (path, 0) if id(tensor) in streamed else None)
    small = [tensor for tensor in proto.graph.initializer if tensor.name not in weights]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(small)
    offsets = wire.write_with_weights(file, proto, weights)
    return {id(t): FileTensor(t, path, at, inline=True) for t, at in zip(weights.values(), offsets, strict=True)}
