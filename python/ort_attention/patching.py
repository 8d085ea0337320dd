"""`enable`: makes the sessions that a program or its libraries create run fused models."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ort_attention.errors import InputError, describe_error
from ort_attention.graph.domain import version
from ort_attention.runtime import fallback, plugin
from ort_attention.runtime.installation import CUDA_PROVIDER, onnxruntime
from ort_attention.runtime.library import get_library_path, register_operators
from ort_attention.runtime.store import Entry, Record, Store, key_of

# The Azure provider is in every stock build, and takes no node of an ordinary model.
_PROVIDERS = {"CPUExecutionProvider", CUDA_PROVIDER, "AzureExecutionProvider"}
_OVERRIDES = ("add_initializer", "add_external_initializers", "add_external_initializers_from_files_in_memory")
_OVERRIDDEN = "ort_attention.python.weights_overridden"

_log = logging.getLogger("ort_attention")


@dataclass(frozen=True)
class _Settings:
    skip_padding: bool | None


_settings: _Settings | None = None
_patches = contextlib.ExitStack()
_lock = threading.Lock()


class _Declined(Exception):
    """Why a session stays as ONNX Runtime makes it, where nothing went wrong."""


def enable(skip_padding: bool | None = None) -> contextlib.AbstractContextManager[object]:
    """From now on, every new `onnxruntime.InferenceSession` runs its model fused and verified, where that can be done.

    Otherwise it is the stock session, and the logger `ort_attention` says why. Fused models are kept on disk. As a
    context manager, it restores the earlier state at the end of the block.
    """
    return _Restore(_switch(_Settings(skip_padding)))


def disable() -> None:
    """Sessions that exist stay as they are."""
    _switch(None)


@dataclass(frozen=True)
class _Restore(contextlib.AbstractContextManager[object]):
    settings: _Settings | None

    def __exit__(self, *_: object) -> None:
        _switch(self.settings)


def _switch(settings: _Settings | None) -> _Settings | None:
    global _settings
    with _lock:
        if settings and not _settings:
            # The class is changed, not replaced, so it does not matter how or when a library imported it. This method
            # also runs for `set_providers`.
            _patch(onnxruntime().InferenceSession, "_create_inference_session", _create_session)
            for name in filter(functools.partial(hasattr, onnxruntime().SessionOptions), _OVERRIDES):
                _patch(onnxruntime().SessionOptions, name, _note_override)
        elif not settings:
            _patches.close()
        earlier, _settings = _settings, settings
    return earlier


def _patch(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    stock = vars(owner)[name]
    setattr(owner, name, functools.partialmethod(replacement, getattr(owner, name)))
    _patches.callback(setattr, owner, name, stock)


def _note_override(options: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not plugin.config_entry(options, _OVERRIDDEN):
        options.add_session_config_entry(_OVERRIDDEN, "1")
    return stock(options, *args, **kwargs)


def _create_session(
    session: Any, stock: Callable[..., None], providers: Any, provider_options: Any, *args: Any, **kwargs: Any
) -> None:
    def create(target: Any) -> None:
        stock(target, providers, provider_options, *args, **kwargs)

    fallback.detach(session)
    if (settings := _settings) is None or getattr(session, "ort_attention_as_given", False):
        return create(session)
    name, options = session._model_path or "a model in memory", session._sess_options
    try:
        skip_padding = _check(options, providers, provider_options, settings)
        store, source = Store(), session._model_path or session._model_bytes
        digest, given = _digest(store, source), dict(vars(session))
        entry = _entry(store, source, digest, skip_padding)
        if entry.record.needs_library:
            _create_fused(session, create, store, entry)
            if entry.record.has_file:
                fallback.attach(session, name, functools.partial(_create_stock, given, create, store, source, digest))
            return _log.info("%r: %s", name, entry.record.summary)
        level, reason = logging.WARNING if entry.record.is_failure else logging.INFO, entry.record.summary
    except _Declined as declined:
        level, reason = logging.INFO, str(declined)
    except Exception as error:  # whatever goes wrong here, the program can do without us
        level, reason = logging.WARNING, describe_error(error)
    _log.log(level, "%r runs unfused: %r", name, reason)
    session._sess_options = options
    return create(session)


def _check(options: Any, providers: Sequence[Any] | None, provider_options: Any, settings: _Settings) -> bool | None:
    """Declines what a fused model would not serve. Returns the `skip_padding` for this session."""
    available = onnxruntime().get_available_providers()
    chosen = {name: each for name, each in plugin.normalise(providers, provider_options).items() if name in available}
    if others := sorted(chosen.keys() - _PROVIDERS):
        raise _Declined(f"it asks for {others[0]}")
    if CUDA_PROVIDER in chosen:
        get_library_path("cuda")
    if options is not None:
        if getattr(options, "has_providers", bool)():
            raise _Declined("its options bring providers of their own")
        if options.optimized_model_filepath:
            raise _Declined("it saves its optimised model, which would then need this library")
        if plugin.config_entry(options, _OVERRIDDEN):
            raise _Declined("its options replace weights of the model")
    return False if plugin.captures_cuda_graph(chosen) else settings.skip_padding


def _create_fused(session: Any, create: Callable[[Any], None], store: Store, entry: Entry) -> None:
    """The session keeps the path that it was given, since libraries find files by it and copy the model from it."""
    given = session._model_path
    session._sess_options = register_operators(session._sess_options or onnxruntime().SessionOptions())
    try:
        session._model_path = str(entry.model) if entry.record.has_file else given
        create(session)
    except Exception as error:
        if type(error).__name__ in ("InvalidProtobuf", "NoSuchFile"):  # someone damaged the cache
            store.remove(entry.folder)
        raise
    finally:
        session._model_path = given
    if others := sorted(set(session.get_providers()) - _PROVIDERS):
        raise _Declined(f"it got {others[0]}")


def _create_stock(
    given: dict[str, Any], create: Callable[[Any], None], store: Store, source: str | bytes, digest: str
) -> Any:
    """A second session, from the attributes that the first had before its model was loaded."""
    if _digest(store, source) != digest:
        raise InputError("it was changed after the session was made")
    session = object.__new__(onnxruntime().InferenceSession)
    vars(session).update(given)
    create(session)
    return session


def _digest(store: Store, source: str | bytes) -> str:
    if isinstance(source, bytes):
        return key_of(source)
    if source.endswith(".ort"):
        raise _Declined("it is in ONNX Runtime's own format")
    return store.digest(Path(source), functools.partial(_data_files, Path(source)))


def _entry(store: Store, source: str | bytes, digest: str, skip_padding: bool | None) -> Entry:
    key = key_of(digest, version(), onnxruntime().__version__, repr(skip_padding))
    return store.find(key) or store.make(key, functools.partial(_fuse, source, skip_padding, store, digest))


def _data_files(path: Path) -> list[Path]:
    from ort_attention.files.load import data_locations, load_model

    load_model(path)  # which refuses data that lies elsewhere, or is no file
    return [path.absolute().parent / location for location in data_locations(path)]


def _fuse(source: str | bytes, skip_padding: bool | None, store: Store, digest: str, target: Path) -> Record:
    from ort_attention.api import Job, run_job
    from ort_attention.files import as_model
    from ort_attention.files.tensors import weight_bytes
    from ort_attention.graph.operators import our_nodes
    from ort_attention.passes.options import Options

    name = "a model in memory" if isinstance(source, bytes) else str(Path(source).absolute())
    model = as_model(source)
    if our_nodes(model):
        return Record(name, "it is fused already", needs_library=True)
    if weight_bytes(model) > store.limit:
        raise InputError("it is larger than the cache; set ORT_ATTENTION_CACHE_GIB")
    fused = run_job(model, Job(options=Options(skip_padding=skip_padding)))
    if not fused.report.fused:
        return Record(name, "it has no attention that can be fused")
    if fused.verification.status != "equal":
        return Record(name, f"fusing it gives a result that is {fused.verification.status}", is_failure=True)
    fused.save(target)
    if _digest(store, source) != digest:
        raise InputError("it was changed while it was being fused")
    padding = "; padding is skipped" * fused.report.did("padding")
    summary = f"{len(fused.report.fused)} of {len(fused.report.layers)} layers fused{padding}"
    return Record(name, summary, has_file=True, needs_library=True)
