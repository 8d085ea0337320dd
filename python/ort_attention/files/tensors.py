"""Tensors that stay on disk, and the walk over all tensors of a model."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from ort_attention.errors import InputError

# Smaller tensors are shapes, scales and tables, which shape inference and the fuser must be able to read.
LARGE_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20


Identity = tuple[int, int, int]


def identity_of(file: Path) -> Identity:
    """What changes when a file is replaced or written to."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class FileTensor(ir.ExternalTensor):
    """A range of a file that `load_model` has checked: external data, or weights inside the model's own file.

    The location is absolute. That turns off onnx_ir's checks, which refuse the links in Hugging Face's cache.
    """

    def __init__(
        self, like: ir.TensorProtocol, file: Path, offset: int, *, inline: bool, identity: Identity | None = None
    ) -> None:
        shape = ir.Shape(like.shape.numpy())
        super().__init__(file, offset, like.nbytes, like.dtype, shape=shape, name=like.name or "")
        self.file = file
        self.inline = inline
        self.identity = identity  # of the file when it was loaded

    @property
    def extent(self) -> tuple[Path, int | None, int]:
        """The same for tensors of several models that share their bytes."""
        return self.file, self.offset, self.nbytes

    def check_unchanged(self) -> None:
        if self.identity is not None and not (self.file.exists() and identity_of(self.file) == self.identity):
            raise InputError(f"'{self.file}' was changed or removed after the model was read from it; read it again")

    def numpy(self) -> np.ndarray:
        self.check_unchanged()
        if sys.platform != "win32":
            return super().numpy()
        array = super().numpy().copy()
        self.release()  # Windows cannot replace a file that is mapped
        return array

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return b"".join(_chunks(self))


class JoinedTensor(ir.LazyTensor):
    """Weights joined along `axis`, which are read only while it is written.

    Each of `parts` holds as many columns as `widths` says. Of all those end to end, it has the ones in `order`.
    """

    def __init__(
        self, parts: Sequence[ir.TensorProtocol], widths: Sequence[int], order: np.ndarray, axis: int, name: str
    ) -> None:
        dims, dtype = list(parts[0].shape.numpy()), parts[0].dtype
        dims[axis] = dims[axis] // widths[0] * len(order)
        super().__init__(self._read, dtype, ir.Shape(dims), name=name)
        self.parts, self._widths, self._order, self._rows = parts, widths, order, math.prod(dims[:axis])

    def _read(self) -> ir.Tensor:
        data = np.frombuffer(b"".join(self.pieces()), self.dtype.numpy())
        return ir.Tensor(data.reshape(self.shape.numpy()), self.dtype, name=self.name)

    def pieces(self) -> Iterator[bytes | memoryview]:
        is_in_order = np.array_equal(self._order, np.arange(sum(self._widths)))
        if is_in_order and self._rows == 1:
            yield from itertools.chain.from_iterable(map(_chunks, self.parts))
            return
        column = self.parts[0].nbytes // (self._rows * self._widths[0])  # its bytes in one row
        rows = max(_CHUNK_BYTES // (column * sum(self._widths)), 1)
        readers = [_chunks(part, rows * width * column) for part, width in zip(self.parts, self._widths, strict=True)]
        for chunks in zip(*readers, strict=True):
            pairs = zip(chunks, self._widths, strict=True)
            joined = np.concatenate([np.frombuffer(c, np.uint8).reshape(-1, width, column) for c, width in pairs], 1)
            yield (joined if is_in_order else joined[:, self._order]).tobytes()


def file_parts(tensor: ir.TensorProtocol) -> list[FileTensor]:
    """Where on disk its data lies."""
    parts = tensor.parts if isinstance(tensor, JoinedTensor) else [tensor]
    return [part for part in parts if isinstance(part, FileTensor)]


def _chunks(tensor: ir.TensorProtocol, size: int = _CHUNK_BYTES) -> Iterator[bytes | memoryview]:
    if not isinstance(tensor, FileTensor):
        content = memoryview(tensor.tobytes())
        yield from (content[done : done + size] for done in range(0, len(content), size))
        return
    tensor.check_unchanged()
    with tensor.file.open("rb") as source:
        source.seek(tensor.offset or 0)
        for done in range(0, tensor.nbytes, size):
            wanted = min(size, tensor.nbytes - done)
            if len(chunk := source.read(wanted)) != wanted:
                raise OSError(f"{tensor.file} was cut short while it was being read")
            yield chunk


def write_tensor(tensor: ir.TensorProtocol, target: BinaryIO) -> None:
    target.writelines(tensor.pieces() if isinstance(tensor, JoinedTensor) else _chunks(tensor))


def same_content(first: ir.TensorProtocol, second: ir.TensorProtocol, *, start_only: bool = False) -> bool:
    if first is second:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype == ir.DataType.STRING:
        return False
    pairs = zip(_chunks(first, LARGE_BYTES), _chunks(second, LARGE_BYTES), strict=True)
    return all(bytes(a) == bytes(b) for a, b in itertools.islice(pairs, 1 if start_only else None))


def all_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    found: list[ir.TensorProtocol] = []
    replace_tensors(model, found.append)
    return iter(found)


def replace_tensors(
    model: ir.Model,
    replace: Callable[[ir.TensorProtocol], ir.TensorProtocol | None],
    undo: contextlib.ExitStack | None = None,
) -> None:
    """Offers each initializer and tensor attribute to `replace`, which returns another, or None to keep it.

    Closing `undo` puts the old ones back.
    """
    undo = undo or contextlib.ExitStack()
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None and (new := replace(value.const_value)) is not None:
                undo.callback(setattr, value, "const_value", value.const_value)
                value.const_value = new
        for node in graph:
            for old in [each for each in node.attributes.values() if not each.is_ref()] if node.attributes else ():
                if old.type == ir.AttributeType.GRAPH:
                    graphs.append(old.value)
                elif old.type == ir.AttributeType.GRAPHS:
                    graphs += old.value
                elif old.type == ir.AttributeType.TENSOR and (new := replace(old.value)) is not None:
                    undo.callback(node.attributes.add, old)
                    node.attributes[old.name] = ir.AttrTensor(old.name, new)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in all_tensors(model) if tensor.dtype != ir.DataType.STRING)
