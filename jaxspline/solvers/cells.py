"""The designs of a model with several inputs, which are reduced by way of their Gram matrix."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.bases.lookups import Lookups, row_products
from jaxspline.data.sample import Response
from jaxspline.polynomial.sums import CHUNK, fold_chunks, sum_chunks, sum_per_piece
from jaxspline.solvers.triangle import Moments, Triangle
from jaxspline.support import dense
from jaxspline.support.arrays import matmul, only_if, pinned, with_value
from jaxspline.support.devices import varying_like
from jaxspline.support.float64 import EPSILON
from jaxspline.support.pytree import Pytree

# Sums for each pair of terms take far less arithmetic than a dense product, but each pair is
# compiled by itself and has a table of its own.
MOST_PAIRED_TERMS, LARGEST_TABLE = 6, 2**17
# Columns that agree to six digits count as aliased, since float32 data have seven.
_ALIASED = 1e-12
# Sums of squares keep ten digits of what is this much smaller than their largest terms.
_SWAMPED = 1e-6


class Scattered(Pytree):
    """The functions at scattered points, whose products are summed for each cell of the knots."""

    lookups: Lookups
    x: tuple[Array, ...]

    @staticmethod
    def of(lookups: Lookups, x: tuple[Array, ...], grid: Sequence[Array] = ()) -> Scattered:
        """The quickest design for these points, which may be all combinations of a grid's axes."""
        if grid:
            pairs = zip(lookups.axes, grid, strict=True)
            return Grid(
                lookups, x, tuple(_rows(Lookups((axis,), (1,)), [own]) for axis, own in pairs)
            )
        return Dense(lookups, x, _rows(lookups, x)) if x[0].size <= CHUNK else Scattered(lookups, x)

    def values(self, coef: Array) -> Array:
        return self.lookups.values(coef, self.x)

    def variance(self, root: Array) -> Array:
        return self.lookups.variance(root, self.x)

    def moments(self, response: Response) -> Moments:
        y, weights = response.scaled()
        return Moments(*self._sums(weights * y, weights), (weights * y * y).sum())

    def reduce(self, response: Response) -> Triangle:
        """By Cholesky, unless a few heavy rows would swamp the others in the sums."""
        self, response = stop_gradient((self, response))
        (y, weights), size = response.scaled(), self.lookups.size
        n = (weights > 0).sum(dtype=float)
        triangle = self._from_moments(self.moments(response), y, weights, jnp.minimum(n, size))
        if response.weights.dtype == bool:
            return triangle
        heavy = (weights > _SWAMPED * weights.max()).sum(dtype=float)
        swamped = heavy < jnp.minimum(n / 2, 4 * size)
        return only_if(swamped, lambda: self._from_rows(y, weights, triangle.rank), triangle)

    def _from_moments(self, moments: Moments, y: Array, weights: Array, rank: Array) -> Triangle:
        factor, ridge = _ridged_cholesky(moments.gram)
        inverse = dense.invert_triangle(factor)
        response = matmul(moments.cross, inverse)

        def refined() -> tuple[Array, Array]:
            """One step of the corrected seminormal equations (Björck 1987)."""
            residuals = y - self.values(matmul(inverse, response))
            step = matmul(self._sums(weights * residuals, None)[1], inverse)
            return response + step, (weights * residuals**2).sum() - (step**2).sum()

        unexplained = moments.square - (response**2).sum()
        cancels = unexplained < _SWAMPED * moments.square
        response, unexplained = only_if(cancels, refined, (response, unexplained))
        factor = jnp.where(jnp.diagonal(moments.gram)[None, :] > 0, factor, 0)
        resolution = jnp.maximum(_ALIASED, 8 * ridge)
        return Triangle(factor, response, jnp.maximum(unexplained, 0), rank, resolution, None)

    def _from_rows(self, y: Array, weights: Array, rank: Array) -> Triangle:
        """By QR of the weighted rows themselves, a chunk at a time."""

        def absorb(triangle: Array, y: Array, weights: Array, *x: Array) -> Array:
            rows = jnp.sqrt(weights)[:, None] * jnp.c_[_rows(self.lookups, x), y]
            return dense.upper_triangle(jnp.concatenate([triangle, rows]))

        size = self.lookups.size + 1
        whole = fold_chunks(absorb, jnp.zeros((size, size)), size, y, weights, *self.x)
        lightest = jnp.where(weights > 0, weights, jnp.inf).min() / weights.max()
        resolution = jnp.maximum(_ALIASED * lightest, (1e3 * EPSILON) ** 2)
        return Triangle(whole[:-1, :-1], whole[:-1, -1], whole[-1, -1] ** 2, rank, resolution, None)

    def _sums(self, weighted_y: Array, weights: Array | None) -> tuple[Array, Array]:
        """X'WX, which is zero without weights, and the product of X' and the weighted y."""
        indices, size = self.lookups.indices(), self.lookups.size
        pairs = list(itertools.combinations_with_replacement(range(len(indices)), 2))
        largest = max(
            indices[i].size * (indices[j].size if i != j else indices[i].shape[1]) for i, j in pairs
        )
        if weights is None:
            return self._by_cells(weighted_y, weighted_y, [])
        if len(indices) <= MOST_PAIRED_TERMS and largest <= LARGEST_TABLE:
            return self._by_cells(weighted_y, weights, pairs)

        def add_up(lookups: Lookups, weighted_y: Array, weights: Array, *x: Array) -> Array:
            rows = _rows(lookups, x)
            return matmul(rows.T, jnp.c_[weights[:, None] * rows, weighted_y])

        total = sum_chunks(add_up, self.lookups, weighted_y, weights, *self.x)
        return total[:, :size], total[:, size]

    def _by_cells(
        self, weighted_y: Array, weights: Array, pairs: list[tuple[int, int]]
    ) -> tuple[Array, Array]:
        indices, size = self.lookups.indices(), self.lookups.size

        def add_up(
            lookups: Lookups, weighted_y: Array, weights: Array, *x: Array
        ) -> tuple[list[Array], list[Array]]:
            cells, values = zip(*lookups.live(x)[0], strict=True)
            values = tuple(map(_consistent, values))
            blocks = []
            for i, j in pairs:
                cell, cells_in_all = cells[i], len(indices[i])
                if i != j:
                    cell = cell * len(indices[j]) + cells[j]
                    cells_in_all *= len(indices[j])
                products = row_products(values[i] * weights[:, None], values[j])
                blocks.append(sum_per_piece(cell, products, cells_in_all))
            crosses = [
                sum_per_piece(cell, own * weighted_y[:, None], len(table))
                for cell, own, table in zip(cells, values, indices, strict=True)
            ]
            return blocks, crosses

        blocks, crosses = sum_chunks(add_up, self.lookups, weighted_y, weights, *self.x)
        cross, half = jnp.zeros(size).at[_flat(indices)].add(_flat(crosses)), jnp.zeros(size**2)
        if pairs:
            places = [
                indices[i][:, :, None] * size + indices[i][:, None, :]
                if i == j
                else indices[i][:, None, :, None] * size + indices[j][None, :, None, :]
                for i, j in pairs
            ]
            halves = [block / (1 + (i == j)) for block, (i, j) in zip(blocks, pairs, strict=True)]
            half = half.at[_flat(places)].add(_flat(halves))
        half = half.reshape(size, size)
        return half + half.T, cross


class Dense(Scattered):
    """For few points, the design matrix itself, which takes the least compiling."""

    matrix: Array

    def values(self, coef: Array) -> Array:
        return matmul(self.matrix, coef)

    def variance(self, root: Array) -> Array:
        return (matmul(self.matrix, root) ** 2).sum(axis=1)

    def _sums(self, weighted_y: Array, weights: Array | None) -> tuple[Array, Array]:
        weighted = self.matrix.T * (0 if weights is None else weights[None, :])
        return matmul(weighted, self.matrix), matmul(weighted_y, self.matrix)


class Grid(Scattered):
    """One tensor term on all combinations of some x for each axis, the last running fastest.

    Each sum is taken one axis at a time (Currie, Durbán and Eilers 2006), so the design is never
    formed.
    """

    designs: tuple[Array, ...]

    def values(self, coef: Array) -> Array:
        return _along_each_axis([design.T for design in self.designs], coef)

    def variance(self, root: Array) -> Array:
        points = jnp.zeros_like(root, shape=math.prod(map(len, self.designs)))
        return jax.linear_transpose(self._gram, points)(matmul(root, root.T))[0]

    def _gram(self, weights: Array) -> Array:
        sizes = [design.shape[1] for design in self.designs]
        paired = _along_each_axis([row_products(own, own) for own in self.designs], weights)
        paired = paired.reshape([size for size in sizes for _ in range(2)])
        order = [*range(0, paired.ndim, 2), *range(1, paired.ndim, 2)]
        return paired.transpose(order).reshape(-1, math.prod(sizes))

    def _sums(self, weighted_y: Array, weights: Array | None) -> tuple[Array, Array]:
        gram = self._gram(0 * weighted_y if weights is None else weights)
        return gram, _along_each_axis(self.designs, weighted_y)


def _consistent(values: Array) -> Array:
    """Values of functions whose Gram matrix is positive to within each entry's own rounding."""
    return pinned(with_value(jnp.where(abs(values) > EPSILON, values, 0), values))


def _rows(lookups: Lookups, x: Sequence[Array]) -> Array:
    return _consistent(lookups.rows(x)[0])


def _flat(arrays: list[Array]) -> Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _along_each_axis(matrices: Sequence[Array], flat: Array) -> Array:
    """Each product uses up the first axis and adds a last one."""
    return functools.reduce(lambda a, m: matmul(a.reshape(len(m), -1).T, m), matrices, flat).ravel()


def _ridged_cholesky(gram: Array) -> tuple[Array, Array]:
    """A triangle R with R'R = gram + ridge * diag(gram), and the least ridge that allows one.

    The terms share the constant, so the matrix itself is singular. A function that no observation
    meets is cut off from the others exactly.
    """
    diagonal = jnp.diagonal(gram)

    def with_more(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge = 8 * state[1]
        return dense.cholesky(gram + jnp.diag(jnp.where(diagonal > 0, ridge * diagonal, 1))), ridge

    def failed(state: tuple[Array, Array]) -> Array:
        return jnp.isnan(state[0][-1, -1]) & (state[1] < math.sqrt(EPSILON))

    start = jnp.full_like(gram, jnp.nan), jnp.asarray(math.sqrt(len(gram)) * EPSILON / 4)
    return lax.while_loop(failed, with_more, varying_like(start))
