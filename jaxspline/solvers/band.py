"""Penalized least squares in time linear in the size, for many curves with the same x.

The curves lie on the last axis. The data's Gram matrix is factorised by Cholesky, and its rows are
merged with the penalty's by Givens rotations, so the error is about the precision times the root
of lam over the data's weight. The null space has no columns of its own, so lam must be moderate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.bases.tables import Lookup
from jaxspline.support import dense
from jaxspline.support.arrays import epsilon, flushed, safe_divide, safe_sqrt, stored, take
from jaxspline.support.loops import tight_scan
from jaxspline.support.types import PyTree


class Band(NamedTuple):
    # For each point, the first live function and the values of those that are live.
    first: Array
    values: Array
    # Row j of the penalty's triangular root, from column j on.
    penalty: Array

    @staticmethod
    def of(lookup: Lookup, x: Array, penalty: Array) -> Band:
        piece, values, _ = lookup.at(x, 0)
        size, width = lookup.size, values.shape[-1]
        return Band(take(lookup.indices[:, 0], piece), values, _as_band(penalty, size, width))

    def evaluate(self, coef: Array) -> Array:
        terms = [take(coef, self.first + i) * own[:, None] for i, own in enumerate(self.values.T)]
        return stored(sum(terms[1:], terms[0]))

    def normal_rows(self, y: Array, weights: Array) -> Array:
        """Row j of the Gram matrix from column j on, then entry j of the right-hand side."""
        size, width = self.penalty.shape
        left, right = np.triu_indices(width, m=width + 1)
        with_one = jnp.pad(self.values, ((0, 0), (0, 1)), constant_values=1)

        def add(sums: Array, point: tuple[Array, ...]) -> tuple[Array, None]:
            first, products, y, w = point
            rows = products[:, None] * jnp.where((right == width)[:, None], (w * y)[None], w[None])
            place: Any = {"start_index": first, "axis": 0, "allow_negative_indices": False}
            before = lax.dynamic_slice_in_dim(sums, slice_size=1, **place)
            return lax.dynamic_update_slice_in_dim(sums, before + rows[None], **place), None

        # This is twice as quick as a scatter.
        points = (self.first, self.values[:, left] * with_one[:, right], y, weights)
        sums = tight_scan(add, jnp.zeros_like(y, shape=(size, len(left), y.shape[1])), points)[0]
        entry = np.where(right == width, width, right - left)
        shifted = [
            jnp.pad(sums[: size - a, i], ((a, 0), (0, 0))) for i, a in enumerate(left.tolist())
        ]
        return jnp.stack(
            [sum(shifted[i] for i in np.flatnonzero(entry == k)) for k in range(width + 1)], axis=1
        )

    def triangle(self, normal_rows: Array, root_lam: Array) -> Array:
        """The rows of the whole problem's triangle, in the same form."""
        width, zero = self.penalty.shape[1], jnp.zeros_like(normal_rows[0, 0])

        def shift(rows: list[list[Array]]) -> list[list[Array]]:
            return [[*row[:-1], zero, row[-1]] for row in rows[1:]] + [[zero] * 2]

        def step(state: PyTree, given: PyTree) -> PyTree:
            (owed, open_rows), (normal, penalty) = state, given
            row = [normal[k] - owed[0][k] for k in range(width + 1)]
            inverse = safe_divide(
                1.0, safe_sqrt(jnp.where(row[0] > 8 * epsilon(zero) * normal[0], row[0], 0))
            )
            row = [entry * inverse for entry in row]
            owed = [
                [o + row[a] * entry for o, entry in zip(owed[a], row[a:], strict=True)]
                for a in range(width)
            ]
            for passing in (row, [*(root_lam * entry + zero for entry in penalty), zero]):
                for a in range(width):
                    open_rows[a], passing = _rotate(open_rows[a], passing)
            return (shift(owed), shift(open_rows)), jnp.stack(open_rows[0])

        empty = [[zero] * (width + 1 - a) for a in range(width)]
        return tight_scan(step, (empty, empty), (normal_rows, self.penalty), fused=True)[1]

    def solve(self, y: Array, weights: Array, root_lam: Array) -> Array:
        triangle = self.triangle(self.normal_rows(y, weights), root_lam)

        def step(later: list[Array], row: Array) -> tuple[list[Array], Array]:
            coef = (row[-1] - sum(row[k + 1] * own for k, own in enumerate(later))) / row[0]
            return [coef, *later][: len(later)], coef

        later = [jnp.zeros_like(triangle[0, 0])] * (triangle.shape[1] - 2)
        return tight_scan(step, later, triangle, reverse=True)[1]

    def df(self, weights: Array, root_lam: Array) -> Array:
        """The derivative of the log determinant in the log of all the weights."""
        rows = self.normal_rows(weights, weights)
        pivots, rates = jax.jvp(lambda rows: self.triangle(rows, root_lam)[:, 0], (rows,), (rows,))
        return 2 * (rates / pivots).sum(axis=0)

    def is_exact(self, weights: Array, lam: Array) -> Array:
        """Whether data with at least these weights leave half the digits or more."""
        rows = self.normal_rows(weights[:, None], weights[:, None])
        pivots, diagonal = self.triangle(rows, jnp.zeros_like(lam))[:, 0, 0], rows[:, 0, 0]
        stiffness = lam * (self.penalty**2).sum(axis=1).max()
        return (pivots**2 > 1e-3 * diagonal).all() & (stiffness * epsilon(lam) < diagonal.mean())


def _rotate(pivot: list[Array], passing: list[Array]) -> tuple[list[Array], list[Array]]:
    norm = safe_sqrt(flushed(pivot[0] ** 2 + passing[0] ** 2))
    inverse = safe_divide(1.0, norm)
    cosine, sine = jnp.where(norm > 0, pivot[0] * inverse, 1), passing[0] * inverse
    pairs = list(zip(pivot[1:], passing[1:], strict=True))
    return [norm, *(cosine * a + sine * b for a, b in pairs)], [
        cosine * b - sine * a for a, b in pairs
    ]


def _as_band(rows: Array, size: int, width: int) -> Array:
    triangle = dense.upper_triangle(jnp.pad(rows, ((0, max(size - len(rows), 0)), (0, 0))))
    return jnp.stack([jnp.pad(jnp.diagonal(triangle, k), (0, k)) for k in range(width)], axis=1)
