"""The design of one basis, which is reduced span by span.

On each piece the curve is a polynomial, so a triangle of degree + 2 rows, for the powers of the
piece's coordinate and y, holds all that its points say. Gram-Schmidt finds it without squaring the
condition number, and leaves exact zeros where a piece has too few distinct x. Long data first try
sums of powers, which take one pass where Gram-Schmidt takes degree + 2.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.bases.penalties import scatter_rows
from jaxspline.bases.tables import Lookup
from jaxspline.data.sample import Response
from jaxspline.polynomial.powers import horner_by_piece
from jaxspline.polynomial.spans import Frame, coordinate, find_piece_compactly, wrap
from jaxspline.polynomial.sums import CHUNK, fold_chunks, power_columns, sum_chunks, sum_per_piece
from jaxspline.solvers.givens import triangularise
from jaxspline.solvers.triangle import Moments, Triangle
from jaxspline.solvers.variance import variance_at
from jaxspline.support.arrays import einsum, only_if, take
from jaxspline.support.batching import first_row
from jaxspline.support.devices import varying_like
from jaxspline.support.float64 import EPSILON

# With fewer points than this to a piece, the sums of powers are unlikely to be good enough.
_WELL_FILLED = 64
# They are, if each power keeps this share of its square when the lower ones are taken out, and y
# keeps the second. That leaves 11 digits of the curve and 9 of the residual sum.
_LEAST_PIVOT, _LEAST_RESIDUAL = 1e-5, 1e-7
# What rounding can leave of a dependent column's square, when thousands of ties are added up.
_DEPENDENT = 1e-24


class Partition(NamedTuple):
    """In cross-validation, the fold that holds each row out, and how many folds there are.

    A row whose fold is that number is never held out.
    """

    fold: Array
    total: int


class Spans(NamedTuple):
    """A basis at the observations. An absent row may hold any x."""

    lookup: Lookup
    x: Array
    piece: Array
    present: Array

    @staticmethod
    def of(lookup: Lookup, x: Array, present: Array) -> Spans:
        if lookup.periodic:
            x = wrap(lookup.knots, jnp.where(present, x, 0).astype(float))
        return Spans(lookup, x, find_piece_compactly(lookup.breaks, x.astype(float)), present)

    def place(self) -> tuple[Array, Array]:
        """Each observation's piece, and its coordinate there."""
        return _place(self.lookup.frame, self.piece, self.x, self.present)

    def values(self, coef: Array) -> Array:
        return horner_by_piece(self.lookup.combine(coef), *self.place())

    def variance(self, root: Array) -> Array:
        return variance_at(self.lookup.combine(root), *self.place())

    def reduce(self, response: Response, folds: Partition | None = None) -> Triangle:
        """With folds, there is a triangle for each training set, on a leading axis."""
        merge = partial(_merge, stop_gradient(self.lookup))
        return (jax.vmap(merge) if folds else merge)(self.by_piece(response, folds))

    def moments(self, response: Response, folds: Partition | None = None) -> Moments:
        lookup = self.lookup
        powers = scatter_rows(lookup.indices[:, None], lookup.polynomials.mT, lookup.size)

        def of_functions(products: Array) -> Moments:
            with_powers = einsum("pab,pbj->paj", products[:, :, :-1], powers)
            gram = einsum("pai,paj->ij", powers, with_powers[:, :-1])
            return Moments(gram, with_powers[:, -1].sum(axis=0), products[:, -1, -1].sum())

        return (jax.vmap(of_functions) if folds else of_functions)(self._products(response, folds))

    def by_piece(self, response: Response, folds: Partition | None = None) -> Array:
        """For each piece, the triangle of the powers of its coordinate and, last, of y."""
        self, response = stop_gradient((self, response))
        is_long = self.x.size > max(CHUNK, _WELL_FILLED * len(self.lookup.indices))

        def exactly() -> Array:
            if not folds:
                return self._orthogonalise(response, is_long)

            def without(fold: Array) -> Array:
                weights = jnp.where(folds.fold == fold, 0.0, response.weights.astype(float))
                return self._orthogonalise(response._replace(weights=weights), is_long)

            each = jnp.arange(folds.total, dtype=folds.fold.dtype)
            return lax.map(without, each) if is_long else jax.vmap(without)(each)

        if not is_long:
            return exactly()
        products = self._products(response, folds)
        triangles = _cholesky(products.reshape(-1, *products.shape[-2:])).reshape(products.shape)
        left, whole = (jnp.diagonal(own, axis1=-2, axis2=-1) for own in (triangles**2, products))
        sharp = (left >= _LEAST_PIVOT * whole)[..., :-1].all()
        sharp &= left[..., -1].sum() >= _LEAST_RESIDUAL * whole[..., -1].sum()
        return only_if(~sharp, exactly, triangles)

    def _products(self, response: Response, folds: Partition | None) -> Array:
        """For each piece, the weighted sums of the products of those same columns."""
        pieces, _, terms = self.lookup.polynomials.shape
        slots = pieces * (folds.total + 1 if folds else 1)
        exponents = np.r_[: 2 * terms - 1, :terms, 0]
        y_exponents = np.repeat([0, 1, 2], [2 * terms - 1, terms, 1])[None, :]

        def add_up(shared: tuple[Frame, Array, Array], *chunk: Array) -> Array:
            piece, t, y, w = _observations(*shared, *chunk[:4])
            factor = jnp.where(y_exponents == 1, (w * y)[:, None], (w * y * y)[:, None])
            rows = power_columns(t, exponents) * jnp.where(y_exponents == 0, w[:, None], factor)
            return sum_per_piece(piece + pieces * chunk[4] if folds else piece, rows, slots)

        shared = stop_gradient((self.lookup.frame, response.centre, response.scale))
        columns = (self.piece, self.x, response.y, response.weights, *(folds or ())[:1])
        totals = sum_chunks(add_up, shared, *columns)
        if folds:  # add up the other folds: taking one from the total would leave rounding
            others = ~np.eye(folds.total, folds.total + 1, dtype=bool)[:, :, None, None]
            totals = jnp.where(others, totals.reshape(1, folds.total + 1, pieces, -1), 0).sum(
                axis=1
            )
        # The totals are those of t**k to twice the degree, of y t**k to the degree, and of y**2.
        row, column = np.ogrid[: terms + 1, : terms + 1]
        return totals[..., row + column + (terms - 1) * (np.maximum(row, column) == terms)]

    def _orthogonalise(self, response: Response, in_chunks: bool) -> Array:
        pieces, _, terms = self.lookup.polynomials.shape
        columns = (self.piece, self.x, response.y, response.weights)

        def rows(*chunk: Array) -> tuple[Array, Array]:
            piece, t, y, w = _observations(
                self.lookup.frame, response.centre, response.scale, *chunk
            )
            is_y = np.arange(terms + 1)[None, :] == terms
            own = jnp.where(is_y, y[:, None], power_columns(t, np.r_[:terms, 0]))
            return piece, jnp.sqrt(w)[:, None] * own

        if not in_chunks:
            return _gram_schmidt(*rows(*columns), pieces)

        def absorb(triangles: Array, *chunk: Array) -> Array:
            """The triangles so far count as further points."""
            piece, own = rows(*chunk)
            piece = jnp.r_[np.arange(pieces, dtype=np.int32).repeat(terms + 1), piece]
            return _gram_schmidt(piece, jnp.r_[lax.collapse(triangles, 0, 2), own], pieces)

        start = jnp.zeros((pieces, terms + 1, terms + 1))
        return fold_chunks(absorb, start, 8 * pieces * terms, *columns)


def _place(frame: Frame, piece: Array, x: Array, present: Array) -> tuple[Array, Array]:
    piece = piece.astype(jnp.int32)
    return piece, jnp.where(present, coordinate(frame, piece, x.astype(float)), 0)


def _observations(
    frame: Frame, centre: Array, scale: Array, piece: Array, x: Array, y: Array, weights: Array
) -> tuple[Array, Array, Array, Array]:
    y, weights = Response(y, weights, centre, scale).scaled()
    return *_place(frame, piece, x, weights > 0), y, weights


def _gram_schmidt(piece: Array, rows: Array, count: int) -> Array:
    """The triangle of each piece's rows, by modified Gram-Schmidt on all pieces at once."""

    def products(rows: Array, column: Array) -> Array:
        return sum_per_piece(piece, rows * rows[:, column, None], count)

    def remove(rows: Array, column: Array, shares: Array, _: Array) -> Array:
        return rows - rows[:, column, None] * take(shares, piece)

    return _eliminate(products, remove, rows, count)


def _cholesky(products: Array) -> Array:
    """The same triangles from each piece's sums of products."""

    def remove(left: Array, _: Array, shares: Array, row: Array) -> Array:
        return left - shares[:, :, None] * row[:, None, :]

    return _eliminate(lambda left, column: left[:, column], remove, products, len(products))


def _eliminate(
    products: Callable[[Array, Array], Array],
    remove: Callable[..., Array],
    start: Array,
    count: int,
) -> Array:
    """Take each column in turn out of the later ones. A dependent one leaves a row of zeros."""
    width = start.shape[-1]

    def step(state: tuple[Array, Array], column: Array) -> tuple[tuple[Array, Array], Array]:
        left, triangles = state
        row = products(left, column)
        square, explained = row[:, column, None], (triangles[:, :, column, None] ** 2).sum(axis=1)
        counts = (square > _DEPENDENT * explained) & (jnp.arange(width)[None, :] >= column)
        shares = jnp.where(counts, row / square, 0)
        own = jnp.where(counts, row * lax.rsqrt(square), 0)
        triangles = jnp.where(jnp.arange(width)[None, :, None] == column, own[:, None], triangles)
        return (remove(left, column, shares, row), triangles), column

    state = varying_like((start, jnp.zeros((count, width, width))))
    return lax.scan(step, state, jnp.arange(width))[0][1]


def on_functions(triangles: Array, polynomials: Array) -> Array:
    """Rows with the inner products that these polynomials have at each piece's points."""
    terms = triangles[:, :-1, None, :-1] * polynomials[:, None]
    rows = terms.sum(axis=-1)
    # A function that is zero at a knot must not seem to be determined by a point on that knot.
    return jnp.where(abs(rows) > 8 * EPSILON * abs(terms).sum(axis=-1), rows, 0)


def _merge(lookup: Lookup, triangles: Array) -> Triangle:
    """One triangle for the coefficients, from those of the pieces."""
    rows, size = on_functions(triangles, lookup.polynomials), lookup.size
    unwrapped = size + (rows.shape[-1] - 1) * lookup.periodic
    factor, response, leftover = triangularise(
        first_row(lookup.indices.T), rows, triangles[:, :-1, -1], unwrapped
    )
    rank = jnp.minimum((jnp.diagonal(factor) != 0).sum(dtype=float), size)
    if lookup.periodic:
        factor = jnp.pad(factor, ((0, 0), (0, -len(factor) % size)))
        factor = factor.reshape(len(factor), -1, size).sum(axis=1)
        # A function that crosses the seam was counted at both ends.
        rank = jnp.minimum(rank, factor.any(axis=0).sum(dtype=float))
    deficient = lookup.periodic | (rank < size)
    unexplained = leftover + (triangles[:, -1, -1] ** 2).sum()
    return Triangle(factor, response, unexplained, rank, jnp.asarray(_DEPENDENT), deficient)
