"""Finds numbers for the free sizes that a graph accepts, as small and as different from each other as it allows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from ort_attention.analysis.symbolic.expressions import Atom, Integer, factors, terms_of, variables
from ort_attention.analysis.symbolic.interpreter import Shapes

Sizes = dict[Atom, int]
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_MULTIPLES = (2, 4, 8, 16, 32, 64, 7, 14, 28, 56, 112, 224, 3, 12, 48, 96, 128, 256, 320, 512, 1024, 4096)
_USUAL = (224, 256, 384, 448, 512, 3000, 1)  # of images and spectrograms
_LARGEST_SIDE = 1024


def _changes(start: Mapping[Atom, int], sizes: Sequence[Atom], demand: Integer) -> Iterator[Sizes]:
    groups = [[size] for size in sizes[::-1]] + [list(sizes)] * (len(sizes) > 1)
    for factor, group in itertools.product(_MULTIPLES, groups):
        yield {size: start[size] * factor for size in group}
    for size, step in itertools.product(sizes, range(1, 9)):
        yield {size: start[size] + step}
    for divisor in (2, 4, 8, 64):
        yield {size: max(start[size] // divisor, 2) for size in sizes}
    for number, group in itertools.product((*_USUAL, *map(abs, terms_of(demand).values())), groups):
        yield dict.fromkeys(group, number)
    for size, other in itertools.permutations(sizes, 2):
        yield {size: start[other]}
    for size in sizes:
        yield {size: sum(start[other] for other in sizes if other is not size)}
    yield from (dict.fromkeys(sizes, side) for side in range(2, _LARGEST_SIDE + 1))


def accepted_near(shapes: Shapes, wanted: Mapping[Atom, int], wishes: Sequence[Integer] = ()) -> Sizes:
    """`wanted` has a number for each free size. A demand that no change meets is passed over: ask `accepts`.

    Each of `wishes` is made at least 0 too, where the graph allows.
    """
    demands = [(each, False) for each in shapes.algebra.facts] + [(each, True) for each in shapes.relations.unsolved]
    demands += [(each, False) for each in wishes]
    sizes, met = dict(wanted), list[tuple[Integer, bool]]()

    def holds(demand: tuple[Integer, bool], sizes: Sizes) -> bool:
        number = shapes.evaluate(demand[0], sizes)
        return number == 0 if demand[1] else number >= 0

    for demand in demands:
        within = [size for size in sizes if size in variables(demand[0])]
        for change in itertools.chain([{}], _changes(sizes, within, demand[0])):
            affected = (each for each in met if not variables(each[0]).isdisjoint(change))
            if holds(demand, tried := sizes | change) and all(holds(each, tried) for each in affected):
                sizes = tried
                met.append(demand)
                break
    return sizes


def example(shapes: Shapes, number: int) -> Sizes:
    """Different for each `number`, and with more than one token left after any strides."""
    ranked = enumerate(shapes.free_sizes, number)
    strided = [dim - 2 - number for dim in shapes.all_dims() if any(atom.kind == "floor" for atom in factors(dim))]
    return accepted_near(shapes, {size: _PRIMES[rank % len(_PRIMES)] for rank, size in ranked}, strided)
