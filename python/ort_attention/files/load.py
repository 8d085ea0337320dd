"""Opens a model file, or says in one sentence what is wrong with it."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ort_attention.errors import InputError, first_cause
from ort_attention.files import wire
from ort_attention.files.sparse import densify, has_sparse
from ort_attention.files.tensors import FileTensor, all_tensors, identity_of, replace_tensors
from ort_attention.graph.reading import all_nodes
from ort_attention.graph.stamp import check_opset

_LFS_POINTER = b"version https://git-lfs"

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model


def as_model(source: ModelSource) -> ir.Model:
    """A model that may be changed without changing `source`. A folder must hold just one."""
    if isinstance(source, str | os.PathLike):
        return load_model(_only_model(Path(source)))
    if isinstance(source, bytes):
        try:
            source = onnx.ModelProto.FromString(source)
        except DecodeError as error:
            raise InputError("the bytes are cut off or are not an ONNX model") from error
    if isinstance(source, onnx.ModelProto):
        source = _deserialize(copy.deepcopy(source) if has_sparse(source.graph) else source, "the model")
    if not isinstance(source, ir.Model):
        raise TypeError(f"expected a path, bytes, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}")
    model = source.clone()
    _settle_opsets(model, "the model")
    _find_external_data(model, None)
    return model


def _only_model(path: Path) -> Path:
    if not path.is_dir():
        return path
    if len(models := find_models(path)) > 1:
        raise InputError(f"'{path}' holds {len(models)} models; name one, such as '{models[0]}'")
    return models[0]


def find_files(folder: Path) -> list[Path]:
    """The files in a folder and below it, but for hidden ones. Links are followed, unless they lead back up."""

    def walk(folder: Path, above: set[Path]) -> Iterator[Path]:
        above = above | {folder.resolve()}
        for path in (path for path in folder.iterdir() if not path.name.startswith(".")):
            if not path.is_dir():
                yield path
            elif os.access(path, os.R_OK | os.X_OK) and not any(
                visited.is_relative_to(path.resolve()) for visited in above
            ):
                yield from walk(path, above)

    return sorted(walk(folder, set()))


def find_models(folder: Path) -> list[Path]:
    if models := [path for path in find_files(folder) if path.suffix.lower() == ".onnx"]:
        return models
    raise InputError(f"'{folder}' holds no .onnx file")


def load_model(path: str | os.PathLike[str]) -> ir.Model:
    """Loads the graph. Large weights stay on disk, whether they are external data or part of the file."""
    path = Path(path)
    _check_file(path, f"'{path}'")
    identity = identity_of(path)
    try:
        with path.open("rb") as file:
            proto, places = wire.read_without_weights(file)
    except DecodeError as error:
        raise InputError(f"'{path}' is cut off or is not an ONNX model") from error
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}") from error
    model = _deserialize(proto, f"'{path}'")
    _settle_opsets(model, f"'{path}'")
    _find_external_data(model, path)
    for name, place in places.items():
        value = model.graph.initializers[name]
        assert value.const_value is not None
        _check_length(path, value.const_value, len(place))
        value.const_value = FileTensor(value.const_value, path.resolve(), place.start, inline=True, identity=identity)
    return model


def data_locations(path: Path) -> set[str]:
    """The external data files that a model names, whether they exist or not."""
    try:
        with path.open("rb") as file:
            model = _deserialize(wire.read_without_weights(file)[0], f"'{path}'")
    except DecodeError as error:
        raise InputError(f"'{path}' is cut off or is not an ONNX model") from error
    return {os.fspath(tensor.location) for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor)}


def _deserialize(proto: onnx.ModelProto, subject: str) -> ir.Model:
    # The opset follows the graph in the file, so a cut between the two still parses.
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{subject} is cut off or is not an ONNX model: it lacks a graph or an opset")
    densify(proto.graph, subject)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise InputError(f"{subject} is not a valid ONNX model: {first_cause(error)}") from error
    for node in all_nodes(model):
        # Protobuf hands over a string that is no UTF-8 as bytes.
        names = (node.op_type, node.domain, node.name, *node.attributes, *(value.name for value in node.outputs))
        if any(isinstance(name, bytes) for name in names):
            raise InputError(f"{subject} is damaged: a name in it is not UTF-8 text")
    for value in (*(value for node in all_nodes(model) for value in node.inputs if value), *model.graph.outputs):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise InputError(f"{subject} is damaged: nothing in it computes '{value.name}'")
    _sort(model, subject)
    return model


def _settle_opsets(model: ir.Model, subject: str) -> None:
    check_opset(model, subject)
    # The standard domain has two names. onnx_ir settles on one for nodes, but not for imports.
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))


def _sort(model: ir.Model, subject: str) -> None:
    """Some converters append their nodes out of order, and ONNX Runtime accepts that."""
    try:
        model.graph.sort()
        for function in model.functions.values():
            function.sort()
    except ValueError as error:
        raise InputError(f"{subject} is damaged: its nodes form a cycle") from error


def _find_external_data(model: ir.Model, path: Path | None) -> None:
    find_file = functools.cache(_find_data_file)

    def find(tensor: ir.TensorProtocol) -> FileTensor | None:
        if not isinstance(tensor, ir.ExternalTensor) or isinstance(tensor, FileTensor):
            return None
        owner = path or Path(tensor.base_dir, "model")
        return _external_tensor(owner, tensor, find_file(owner, os.fspath(tensor.location)))

    replace_tensors(model, find)


def _check_file(path: Path, subject: str) -> None:
    if not path.exists():
        raise InputError(f"{subject} does not exist")
    if not path.is_file():
        raise InputError(f"{subject} is not a file")
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"{subject} cannot be read: {error.strerror}") from error
    if not start:
        raise InputError(f"{subject} is empty")
    if start == _LFS_POINTER:
        raise InputError(f"{subject} is a Git LFS pointer; run 'git lfs pull' to fetch the real file")


def _find_data_file(model_path: Path, location: str) -> Path:
    subject = f"the external data '{location}' of '{model_path}'"
    if "\0" in location:
        raise InputError(f"{subject} is not a file name")
    if Path(location).anchor:  # before it is resolved: on Windows it may name another computer
        raise InputError(f"{subject} lies outside the model's folder")
    file = Path(os.path.realpath(model_path.parent / location))
    folders = [model_path.parent.resolve(), model_path.resolve().parent]
    if ".." not in Path(location).parts:
        folders += _hub_stores(model_path)
    if not any(file.is_relative_to(folder) for folder in folders):
        raise InputError(f"{subject} lies outside the model's folder")
    if not file.exists():
        raise InputError(f"{subject} is missing; it must be copied along with the model")
    _check_file(file, subject)
    return file


def _hub_stores(model_path: Path) -> list[Path]:
    """A snapshot in Hugging Face's cache is made of links into its repository's blobs, or into those that all share."""
    repositories = [folder.parent for folder in model_path.parent.resolve().parents if folder.name == "snapshots"]
    stores = [
        (root / "blobs").resolve()
        for each in repositories
        if each.name.startswith("models--")
        for root in (each, each.parent)
    ]
    return stores + [folder for folder in model_path.resolve().parents[:2] if folder.name == "blobs"]


def _check_length(model_path: Path, tensor: ir.TensorProtocol, length: int) -> None:
    if tensor.dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) or length != tensor.nbytes:
        raise InputError(
            f"'{model_path}' is damaged: '{tensor.name}' has {length} bytes, which is not {tensor.dtype}{tensor.shape}"
        )


def _external_tensor(model_path: Path, tensor: ir.ExternalTensor, file: Path) -> FileTensor:
    _check_length(model_path, tensor, tensor.length or tensor.nbytes)
    offset, size = tensor.offset or 0, file.stat().st_size
    if not 0 <= offset <= size - tensor.nbytes:
        raise InputError(
            f"the external data '{tensor.location}' of '{model_path}' is cut off: "
            f"it has {size} bytes, and '{tensor.name}' ends at {offset + tensor.nbytes}"
        )
    return FileTensor(tensor, file, offset, inline=False, identity=identity_of(file))
