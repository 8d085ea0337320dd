"""Random chains of nodes, some of which mix tokens. Whatever the analysis makes of one, the answers must stay."""

import os

import numpy as np
import pytest

from tests.padding.encoder import MASK, Encoder, packed_layers
from tests.rewrite.graphs import FLOAT, Decoder

# Equal sizes tempt an analysis to take one axis for another.
SQUARE = np.resize(np.pad(MASK, ((0, 0), (3, 4))), (16, 16))


def step(g, x, random):
    """From [batch, token, 16] to the same, by way of another order of the axes."""
    order = random.permutation(3).tolist()
    axis = int(random.integers(-3, 3)) if random.random() < 0.3 else order.index(2)
    moved, gate = g.Transpose(x, perm=order), g.Transpose(g.weights(), perm=order)
    shape = g.Shape(moved)
    steps = [
        lambda: g.Tanh(moved),
        lambda: g.Mul(moved, gate),
        lambda: g.Add(moved, gate),
        lambda: g.Where(g.Equal(gate, float(random.integers(2))), 0.5, moved),
        lambda: g.Add(moved, g.Softmax(moved, axis=axis)),
        lambda: g.Sub(moved, g.ReduceMean(moved, [axis])),
        lambda: g.Add(moved, g.Unsqueeze(g.ReduceMax(moved, [axis], keepdims=0), [axis])),
        lambda: g.Add(moved, g.Unsqueeze(g.Gather(moved, int(random.integers(-1, 1)), axis=axis), [axis])),
        lambda: g.Add(moved, g.Slice(moved, [-1], [2**62], [axis])),
        lambda: g.Slice(moved, [-1], [-(2**62)], [axis], [-1]),
        lambda: g.Concat(g.Slice(moved, [1], [2**62], [axis]), g.Slice(moved, [0], [1], [axis]), axis=axis),
        lambda: g.Reshape(g.Softmax(g.Flatten(moved, axis=int(random.integers(1, 3))), axis=-1), shape),
        lambda: g.Reshape(g.MatMul(g.Reshape(moved, [-1, 16]), g.weight(16, 16)), shape),
        lambda: g.Reshape(g.Transpose(g.Reshape(moved, [-1, 4, 4]), perm=[0, 2, 1]), shape),
        lambda: g.Reshape(g.Transpose(moved, perm=random.permutation(3).tolist()), shape),
        lambda: g.Add(moved, g.Cast(g.size(moved, axis), to=FLOAT)),
        lambda: g.Add(moved, g.TopK(moved, [1], axis=axis, outputs=2)[0]),
    ]
    return g.Transpose(steps[random.integers(len(steps))](), perm=np.argsort(order).tolist())


@pytest.mark.parametrize("seed", range(int(os.environ.get("ORT_ATTENTION_SEEDS", 16))))
def test_answers_stay(seed):
    random = np.random.default_rng(seed)

    def chain(g, x):
        for _ in range(random.integers(3)):
            x = step(g, x, random)
        return x

    def head(g, x):
        x = chain(g, x)
        return g.Gather(x, 0, axis=1) if seed % 3 == 0 else g.Mul(x, g.weights())

    changes = {"shape": (16, 16)} if seed % 2 else {}
    changes |= {"visible": Decoder.visible} if seed % 5 == 0 else {}
    packed_layers(Encoder(between=chain, head=head, **changes).model(), [SQUARE, *[MASK] * (1 - seed % 2)], 1e-4)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ORT_ATTENTION_SEEDS", 16))))
def test_answers_stay_when_pooling_picks_tokens(seed):
    random = np.random.default_rng(seed)

    def head(g, x):
        for _ in range(random.integers(1, 4)):
            x = g.Add(x, step(g, g.MatMul(x, g.weight(16, 16)), random))
        return g.Gather(x, random.integers(-9, 9, [2] * random.integers(2)), axis=1)

    changes = {"shape": (16, 16)} if seed % 2 else {}
    packed_layers(Encoder(head=head, **changes).model(), [SQUARE, *[MASK] * (1 - seed % 2)], 1e-4)
