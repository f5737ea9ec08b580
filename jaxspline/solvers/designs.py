"""Passes over the data of a model with several inputs: scattered points, or a grid."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.lookups import Lookups, row_products
from jaxspline.polynomial.sums import sum_chunks, sum_per_piece
from jaxspline.support.arrays import epsilon, matmul, pinned, with_value

# Sums for each pair of terms take far less arithmetic than a dense product, but each pair is
# compiled by itself and has a table of its own.
MOST_PAIRED_TERMS, LARGEST_TABLE = 6, 2**17


class Moments(NamedTuple):
    """With X the design and r the response: X'WX, X'Wr and r'Wr."""

    gram: Any
    cross: Array
    square: Array


def consistent(values: Array) -> Array:
    """Values of functions whose Gram matrix is positive to within each entry's own rounding."""
    return pinned(with_value(jnp.where(abs(values) > epsilon(values), values, 0), values))


class Scattered(NamedTuple):
    lookups: Lookups
    x: tuple[Array, ...]

    def values(self, coef: Array) -> Array:
        return self.lookups.values(coef, self.x)

    def variance(self, root: Array) -> Array:
        return self.lookups.variance(root, self.x)

    def moments(self, y: Array, weights: Array, *, gram: bool = True) -> Moments:
        indices = self.lookups.indices()
        pairs = list(itertools.combinations(indices, 2))
        largest = max([a.size * b.size for a, b in pairs] + [a.size * a.shape[1] for a in indices])
        if not gram or (len(indices) <= MOST_PAIRED_TERMS and largest <= LARGEST_TABLE):
            return self._by_cells(y, weights, gram)

        def add_up(lookups: Lookups, y: Array, w: Array, *x: Array) -> Array:
            rows = jnp.concatenate([consistent(lookups.rows(x)[0]), y[:, None]], axis=1)
            return matmul(rows.T, w[:, None] * rows)

        total = sum_chunks(add_up, self.lookups, y, weights, *self.x)
        return Moments(total[:-1, :-1], total[:-1, -1], total[-1, -1])

    def _by_cells(self, y: Array, weights: Array, gram: bool) -> Moments:
        indices, size = self.lookups.indices(), self.lookups.size
        count = len(indices)
        pairs = list(itertools.combinations_with_replacement(range(count), 2)) if gram else []

        def add_up(lookups: Lookups, y: Array, w: Array, *x: Array) -> Any:
            cells, values = zip(*lookups.live(x)[0], strict=True)
            values = tuple(map(consistent, values))
            blocks = []
            for i, j in pairs:
                cell, cells_in_all = cells[i], len(indices[i])
                if i != j:
                    cell = cell * len(indices[j]) + cells[j]
                    cells_in_all *= len(indices[j])
                products = row_products(values[i] * w[:, None], values[j])
                blocks.append(sum_per_piece(cell, products, cells_in_all))
            crosses = [
                sum_per_piece(cell, own * (w * y)[:, None], len(table))
                for cell, own, table in zip(cells, values, indices, strict=True)
            ]
            return blocks, crosses, (w * y * y).sum()

        blocks, crosses, square = sum_chunks(add_up, self.lookups, y, weights, *self.x)
        cross = jnp.zeros_like(y, shape=size).at[_flat(indices)].add(_flat(crosses))
        if not gram:
            return Moments(None, cross, square)
        places = [
            indices[i][:, :, None] * size + indices[i][:, None, :]
            if i == j
            else indices[i][:, None, :, None] * size + indices[j][None, :, None, :]
            for i, j in pairs
        ]
        halves = [block / (1 + (i == j)) for block, (i, j) in zip(blocks, pairs, strict=True)]
        half = jnp.zeros_like(y, shape=size**2).at[_flat(places)].add(_flat(halves))
        half = half.reshape(size, size)
        return Moments(half + half.T, cross, square)


def _flat(arrays: list[Array]) -> Array:
    return jnp.concatenate([array.ravel() for array in arrays])


class Grid(NamedTuple):
    """One tensor term on all combinations of some x for each axis, the last running fastest.

    Each sum is taken one axis at a time, so the design is never formed.
    """

    designs: tuple[Array, ...]

    def values(self, coef: Array) -> Array:
        return _along_each_axis([design.T for design in self.designs], coef)

    def _gram(self, weights: Array) -> Array:
        sizes = [design.shape[1] for design in self.designs]
        paired = _along_each_axis(
            [row_products(design, design) for design in self.designs], weights
        )
        paired = paired.reshape([size for size in sizes for _ in range(2)])
        order = [*range(0, paired.ndim, 2), *range(1, paired.ndim, 2)]
        return paired.transpose(order).reshape(-1, math.prod(sizes))

    def variance(self, root: Array) -> Array:
        points = jnp.zeros_like(root, shape=math.prod(map(len, self.designs)))
        return jax.linear_transpose(self._gram, points)(matmul(root, root.T))[0]

    def moments(self, y: Array, weights: Array, *, gram: bool = True) -> Moments:
        cross = _along_each_axis(self.designs, weights * y)
        return Moments(self._gram(weights) if gram else None, cross, (weights * y * y).sum())


def _along_each_axis(matrices: Any, flat: Array) -> Array:
    """Each product uses up the first axis and adds a last one."""
    return functools.reduce(lambda a, m: matmul(a.reshape(len(m), -1).T, m), matrices, flat).ravel()


Design = Scattered | Grid
