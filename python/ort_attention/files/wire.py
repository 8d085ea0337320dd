"""Reads and writes the outer fields of an ONNX file by hand, because protobuf's own parser holds every weight."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ort_attention.files.tensors import LARGE_BYTES, write_tensor

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int

    def is_large(self, number: int) -> bool:
        return self.number == number and self.end - self.payload >= LARGE_BYTES


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number has no end")


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if kind == _VARINT:
            _read_varint(file)
        size = _read_varint(file) if kind == _DELIMITED else {_VARINT: 0, _FIXED64: 8, _FIXED32: 4}.get(kind)
        if number == 0 or size is None or file.tell() + size > end:
            raise DecodeError("a field runs past its end")
        field = _Field(number, start, file.tell(), file.tell() + size)
        yield field
        start = field.end


def _read(file: BinaryIO, field: _Field) -> bytes:
    file.seek(field.start)
    return file.read(field.end - field.start)


def read_without_weights(file: BinaryIO) -> tuple[onnx.ModelProto, dict[str, range]]:
    """The model with its large initializers left empty, and where in the file the bytes of each lie."""
    model, places = onnx.ModelProto(), {}
    for outer in _fields(file, 0, os.fstat(file.fileno()).st_size):
        if not outer.is_large(_GRAPH):
            model.MergeFromString(_read(file, outer))
            continue
        for field in _fields(file, outer.payload, outer.end):
            if not field.is_large(_INITIALIZER):
                model.graph.MergeFromString(_read(file, field))
                continue
            tensor, place = model.graph.initializer.add(), None
            for part in _fields(file, field.payload, field.end):
                if part.is_large(_RAW_DATA):
                    place = range(part.payload, part.end)
                else:
                    tensor.MergeFromString(_read(file, part))
            if place is not None:
                places[tensor.name] = place
    return model, places


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _header(number: int, size: int) -> bytes:
    return _varint(number * 8 + _DELIMITED) + _varint(size)


def write_with_weights(file: BinaryIO, model: onnx.ModelProto, weights: dict[str, ir.TensorProtocol]) -> list[int]:
    """Writes `model`, which is used up, with `weights` as further initializers. Returns the offset of each."""
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    headers = [_initializer_header(name, tensor) for name, tensor in weights.items()]
    tensors: Sequence[ir.TensorProtocol] = list(weights.values())
    size = len(graph) + sum(map(len, headers)) + sum(tensor.nbytes for tensor in tensors)
    file.write(model.SerializeToString() + _header(_GRAPH, size) + graph)
    offsets = []
    for header, tensor in zip(headers, tensors, strict=True):
        file.write(header)
        offsets.append(file.tell())
        write_tensor(tensor, file)
    return offsets


def _initializer_header(name: str, tensor: ir.TensorProtocol) -> bytes:
    description = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    header = description.SerializeToString() + _header(_RAW_DATA, tensor.nbytes)
    return _header(_INITIALIZER, len(header) + tensor.nbytes) + header
