"""Caches in standard operators. They are handled as float32 codes: the values themselves, unless quantised."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ort_attention.errors import InputError
from ort_attention.graph.reading import attribute
from ort_attention.passes.unfuse.terms import Expansion, Term

FLOAT8_TYPES = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E4M3FNUZ)
_INT4 = ir.DataType.UINT8  # two codes a byte, each stored as code + 8
_LARGEST_CODE = {ir.DataType.INT8: 127.0, _INT4: 7.0}
_CACHE_SLOT = 3


def cache_type(node: ir.Node) -> ir.DataType | None:
    """The type of a quantised cache; None for any other."""
    if attribute(node, "k_quant_type", "NONE") == "NONE":
        return None
    cache = node.inputs[_CACHE_SLOT] if len(node.inputs) > _CACHE_SLOT else None
    if cache is None or cache.dtype not in (*FLOAT8_TYPES, *_LARGEST_CODE):
        raise InputError(f"node {node.name!r} is quantised, but the model declares no quantised type for its cache")
    return cache.dtype


class Codec:
    """Converts rows of K or of V, [..., kv head, channel], between values, codes and the stored form."""

    def __init__(self, e: Expansion, scale_name: str, channels: Term) -> None:
        self._e, self._type, self._channels = e, cache_type(e.node), channels
        self.blank = -8.0 if self._type == _INT4 else 0.0  # the code of bytes that are zero
        if self._type:
            per_channel = e.attribute(f"{scale_name[0]}_quant_type") == "PER_CHANNEL"
            self._scale = e[scale_name].reshape(-1, channels if per_channel else 1)

    def codes(self, values: Term) -> Term:
        if not self._type:
            return values
        if self._type in FLOAT8_TYPES:
            return (values / self._scale).cast(self._type).floats()
        largest = _LARGEST_CODE[self._type]
        return (values / self._scale).op("Round").op("Clip", -largest - 1, largest)

    def values(self, codes: Term) -> Term:
        return codes * self._scale if self._type else codes

    def load(self, stored: Term) -> Term:
        """Of rank 4, with the channels last."""
        if self._type != _INT4:
            return stored.floats()
        high = (stored.floats() / 16.0).op("Floor")
        pairs = (stored.floats() - high * 16.0).unsqueeze(-1).join(high.unsqueeze(-1), axis=-1)
        return pairs.reshape(*map(stored.dim, range(3)), stored.dim(3) * 2).part(-1, 0, self._channels) - 8.0

    def store(self, codes: Term) -> Term:
        if not self._type:
            return self._e.restore_type(codes)
        if self._type == _INT4:
            nibbles = (codes + 8.0).join(codes.part(-1, 0, 1) * 0.0, axis=-1)  # a spare channel, for an odd count
            codes = nibbles.part(-1, 0, -1, 2) + nibbles.part(-1, 1, step=2) * 16.0
        return codes.cast(self._type)


@dataclass(frozen=True)
class Lengths:
    """Per entry, each [batch, 1]."""

    keys: Term
    new_keys: Term
    new_position: Term


class ContiguousCache:
    """The past and the new rows side by side, from which any position's row is gathered."""

    def __init__(self, e: Expansion, past_name: str, codec: Codec, new: Term, lengths: Lengths) -> None:
        self._e, self._codec, self._lengths, self._new_rows = e, codec, lengths, new.dim(1)
        pieces = [codec.codes(new), e.filled(codec.blank, [new.dim(0), 1, new.dim(2), new.dim(3)])]
        self._past_rows = e[past_name].floats().dim(2) if past_name in e else e.length(0)
        if past_name in e:
            pieces.insert(0, codec.load(e[past_name]).transpose(0, 2, 1, 3))
        self._rows = pieces[0].join(*pieces[1:], axis=1)
        self._sliding = e.attribute("sliding_window_cache", 0)

    def _origin(self, tokens: Term) -> Term:
        """The position in row 0 of a cache that has seen so many tokens."""
        if not self._sliding:
            return self._e.length(0)
        step = self._past_rows - self._e.attribute("local_window_size") + 1
        return ((tokens - self._past_rows).at_least(0) + step - 1) // step * step

    def _codes_at(self, position: Term) -> Term:
        e, lengths, blank = self._e, self._lengths, self._past_rows + self._new_rows
        new = position - lengths.new_position
        old = (position - self._origin(lengths.new_position)).at_least(0).at_most(blank)
        row = e.where(
            (new < 0) | self._new_rows.equals(0), old, e.where(new < lengths.new_keys, new + self._past_rows, blank)
        )
        return self._rows.op("GatherND", row.unsqueeze(-1), batch_dims=1)

    def values(self, total: Term) -> Term:
        """[batch, position, kv head, channel]"""
        return self._codec.values(self._codes_at(self._e.count(total)))

    def present(self, total: Term) -> Term:
        e, rows = self._e, self._past_rows
        if not self._sliding:
            rows = e.where(self._new_rows.equals(0), rows, rows.at_least(total))
        return self._codec.store(self._codes_at(self._origin(self._lengths.keys) + e.count(rows)).transpose(0, 2, 1, 3))


class PagedCache:
    """All pages as one list of slots, after the new rows were written."""

    def __init__(self, e: Expansion, name: str, codec: Codec, new: Term, slots: Term) -> None:
        self._codec, self._pages = codec, codec.load(e[name])
        row = self._pages.dim(2), self._pages.dim(3)
        # A spare slot at the end takes the writes to slot -1.
        rows = self._pages.reshape(self._pages.dim(0) * self._pages.dim(1), *row).join(e.filled(0.0, [1, *row]), axis=0)
        self._rows = rows.op("ScatterND", (slots % rows.dim(0)).unsqueeze(-1), codec.codes(new))

    def values(self, slots: Term) -> Term:
        return self._codec.values(self._rows.take(slots))

    def present(self) -> Term:
        return self._codec.store(self._rows.part(0, 0, -1).op("Reshape", self._pages.op("Shape"), allowzero=1))
