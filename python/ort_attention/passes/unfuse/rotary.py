"""The rotary embedding in standard operators."""

from __future__ import annotations

from ort_attention.passes.unfuse.terms import Expansion, Term


def rotate(x: Term, cos: Term, sin: Term, interleaved: bool, first: int = 0) -> Term:
    """Rotates pairs of the last axis from channel `first`. The tables have a column for each pair."""
    half = cos.dim(-1)
    end = half * 2 + first
    if interleaved:
        left, right = x.part(-1, first, end, 2), x.part(-1, first + 1, end, 2)
    else:
        left, right = x.part(-1, first, half + first), x.part(-1, half + first, end)
    left, right = left * cos - right * sin, right * cos + left * sin
    if interleaved:
        pairs = left.unsqueeze(-1).join(right.unsqueeze(-1), axis=-1)
        rotated = pairs.op("Reshape", left.op("Shape").part(0, 0, -1).join(half * 2, axis=0), allowzero=1)
    else:
        rotated = left.join(right, axis=-1)
    pieces = [x.part(-1, 0, first)] * bool(first) + [rotated, x.part(-1, end)]
    return pieces[0].join(*pieces[1:], axis=-1)


def look_up(table: Term, rows: Term) -> Term:
    """Rows of a table whose leading axes, one or two, are taken as one."""
    return table.floats().op("Flatten", axis=-1).take(rows)


def token_rows(e: Expansion, table: Term, batch: Term, tokens: Term) -> Term:
    """[batch, tokens]: the rows of a table that has one for each token, of each entry or of all."""
    rows = table.floats().op("Flatten", axis=-1).dim(0)
    return (e.count(batch).unsqueeze(1) * table.dim(-2) + e.count(tokens)) % rows.at_least(1)


def expand_rotary(e: Expansion) -> list[Term]:
    x = e["input"]
    batch, tokens = x.dim(0), x.dim(-2)
    tables = (e["angles"].op("Cos"), e["angles"].op("Sin")) if "angles" in e else (e["cos_cache"], e["sin_cache"])
    if "position_ids" in e:
        ids = e["position_ids"]
        rows = ids.integers() + e.where(ids.has_rank(2), 0, e.count(tokens).unsqueeze(0))
    else:
        rows = token_rows(e, tables[0], batch, tokens)
    cos, sin = (look_up(table, rows).unsqueeze(1, 3) for table in tables)

    heads, by_head = e.attribute("num_heads", 0), x.has_rank(4)
    head_size = e.where(by_head, x.dim(-1), x.dim(-1) // heads if heads else cos.dim(-1) * 2)
    if width := e.attribute("rotary_embedding_dim", 0):
        cos, sin = cos.part(-1, 0, width // 2), sin.part(-1, 0, width // 2)

    def rotated(operand: Term) -> Term:
        # Heads lie before the tokens or after them. One view serves both, with a 1 in the other place.
        view = batch, e.where(by_head, operand.dim(1), [1]), tokens, operand.dim(-1) // head_size, head_size
        result = rotate(operand.floats().reshape(*view), cos, sin, e.attribute("interleaved", 0))
        return e.restore_type(result.op("Reshape", operand.op("Shape"), allowzero=1))

    return [rotated(e[name]) for name in ("input", "key") if name in e]
