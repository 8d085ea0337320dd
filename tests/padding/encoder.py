"""A small encoder with a head of choice, and a check that goes through every kind of padding."""

import numpy as np

from tests.rewrite.compare import open_session, operators, rewritten, run
from tests.rewrite.graphs import FLOAT, INT64, Decoder, Graph

# Full, left, right, holes, and one token.
MASK = np.array([[1] * 9, [0] * 4 + [1] * 5, [1] * 3 + [0] * 6, [1, 0, 1, 1, 0, 0, 1, 0, 1], [0] * 5 + [1] + [0] * 3])


class Encoder(Decoder):
    """Two layers without a cache. `between` follows the first, and `head` the last."""

    layers, has_cache = 2, False
    shape = ("batch", "tokens")

    def model(self):
        self.ids, self.mask, self.positions = (
            self.input(name, INT64, self.shape) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self.columns = self.Range(0, self.size(self.ids, 1), 1)
        self.rows = self.Unsqueeze(self.columns, [1])
        self.cos, self.sin = self.tables(self.angles())
        x = self.Gather(self.random.standard_normal((self.vocabulary, self.hidden)), self.ids)
        x = self.Add(x, self.Gather(self.random.standard_normal((64, self.hidden)), self.columns))
        for layer in range(self.layers):
            mixed = self.attend(*self.project(x))
            x = self.Add(x, self.MatMul(mixed, self.weight(self.heads * self.head_size, self.hidden)))
            x = x if layer else self.between(x)
        self.output(self.head(x), "y")
        return Graph.model(self)

    def visible(self):
        return self.padding()

    def between(self, x):
        return self.rms(x)

    def head(self, x):
        return x

    def weights(self):
        """The mask as [batch, token, 1]."""
        return self.Cast(self.Unsqueeze(self.mask, [2]), to=FLOAT)


def feeds_for(mask):
    ids = np.random.default_rng(0).integers(1, 50, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}


def packed_layers(model, masks=(MASK, MASK[:1], MASK[:2, 2:6]), tolerance=2e-5, **options):
    """Rewrites a copy and compares it. With `skip_padding`, the rows of padding must be zeros."""
    fused, report = rewritten(model, **options)
    before, after = open_session(model), open_session(fused, optimize=True)
    count = operators(fused).count("VarlenAttention")
    assert count == sum(change.count for change in report.changes if change.kind == "padding")
    for mask in masks:
        expected, actual = (run(session, feeds_for(mask))["y"] for session in (before, after))
        if options.get("skip_padding") and expected.shape[:2] == mask.shape:
            expected[mask == 0] = 0
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0, strict=True)
    return count, report
