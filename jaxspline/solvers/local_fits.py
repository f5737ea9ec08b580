"""Reduce the data to a few sums for each piece: all that a fit on a basis needs of it.

Sums of products square a problem's condition number, so they are taken where that is harmless.
For data that fill their spans, plain powers of each span's coordinate will do. Otherwise a
second pass works about the centre of each piece's own data, in the Dickson polynomials D[0] = 2,
D[1] = t, D[k+1] = t D[k] - a D[k-1]. They are Chebyshev's on an interval set by a, they become
plain powers as the data close in on a point, and D[j] D[k] = D[j+k] + a**k D[j-k] means that
2 * degree + 1 sums give all their products.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.data.sample import Sample
from jaxspline.polynomial.spans import Frame, coordinate
from jaxspline.polynomial.sums import CHUNK, power_columns, sum_chunks, sum_per_piece
from jaxspline.support.arrays import divide, epsilon, frozen, matmul, only_if, root, take

# With fewer points than this to a piece, some piece is likely to need the second pass.
_WELL_FILLED = 64


class RowStream(NamedTuple):
    """Rows on their way through a sum. Masking them chunk by chunk saves a copy of the data.

    An absent row has weight zero, and may hold anything else. Equal weights are booleans.
    """

    x: Array
    y: Array
    weights: Array
    # The solver's y is `(y - y_centre) / y_scale`.
    y_centre: Array
    y_scale: Array
    # In cross-validation, the fold that holds each row out.
    fold: Array | None = None
    piece: Any = None
    # The y of a curve with the same x, weights and absent rows, which a whole batch is like.
    like: Array | None = None

    @staticmethod
    def of(sample: Sample) -> "RowStream":
        ((x,), y, like), units = sample.given, sample.units
        return RowStream(x, y, sample.weights, units.centre, units.y_scale, like=like)

    def without_own_y(self) -> "RowStream":
        zeros = jnp.zeros_like(self.x)
        return self._replace(y=zeros, y_centre=zeros[0], y_scale=zeros[0] + 1, like=None)

    def total(self, function: Callable[..., Array], frame: Frame, shared: Any = None) -> Array:
        """Add up `function(shared, piece, t, y, weights, *fold)` over clean chunks."""

        def on_chunk(
            inputs: Any, piece: Array, x: Array, y: Array, w: Array, *fold: Array
        ) -> Array:
            (frame, shared, centre, scale), w = inputs, w.astype(x.dtype)
            piece = piece.astype(jnp.int32)
            t = jnp.where(w > 0, coordinate(frame, piece, x), 0)
            return function(shared, piece, t, jnp.where(w > 0, y - centre, 0) * scale, w, *fold)

        columns = [self.piece, *self[:3], *([] if self.fold is None else [self.fold])]
        constants = frozen((frame, self.y_centre, 1 / self.y_scale))
        return sum_chunks(on_chunk, (constants[0], shared, *constants[1:]), *columns)


class Centres(NamedTuple):
    """Where each piece's data lie. These only choose coordinates, so they are constants."""

    frame: Frame
    # The parameter a of the Dickson polynomials.
    spread: Array
    mean_y: Array

    def to_dickson(self, coef: Array) -> Array:
        """Rewrite polynomials, of shape (pieces, functions, powers), in the Dickson basis."""
        terms = coef.shape[-1]
        spread_powers = power_columns(self.spread, np.arange(terms) // 2)
        power, index = np.ogrid[:terms, :terms]
        pairs, odd = np.divmod(power - index, 2)
        # t**k is the sum over j of (k choose j) a**j D[k-2j].
        choose = np.vectorize(math.comb)(power, abs(pairs)) * (pairs >= 0) * (1 - odd)
        change = spread_powers[:, abs(2 * pairs) % terms] * jnp.asarray(choose[None], coef.dtype)
        return (coef[..., None] * change[:, None]).sum(axis=2)

    def polynomials(self, piece: Array, t: Array, count: int) -> list[Array]:
        """1, D[1], D[2], ... at each point."""
        spread, values = take(self.spread, piece), [jnp.full_like(t, 2), t]
        while len(values) < count:
            values.append(t * values[-1] - spread * values[-2])
        return [jnp.ones_like(t), *values[1:count]]


class Sums(NamedTuple):
    """For each piece, with q = (1, D[1], ..., D[degree]) and r = y - mean_y."""

    gram: Array  # the weighted sum of q q'
    cross: Array  # of q r
    square: Array  # of r r
    points: Array  # at least the number of observations


class Rows(NamedTuple):
    """A piece's least-squares problem in at most degree + 1 rows: `design @ p = response`."""

    design: Array
    response: Array
    # The solution less mean_y, in the Dickson basis.
    fitted: Array


def summarise(data: RowStream, frame: Frame, degree: int, folds: int) -> tuple[Centres, Sums]:
    """The sums of each training set, on a new leading axis. One fold stands for all the data."""
    constant, zeros = frozen(data), jnp.zeros_like(frame.anchor)
    if data.x.size < _WELL_FILLED * zeros.size:
        totals = _power_totals(constant._replace(fold=None), frame, 1, 1)
        centres = _recentre(frame, totals[0], 1)
        return centres, _dickson_sums(data, centres, degree, folds)

    def second_pass() -> tuple[Centres, Sums]:
        centres = _recentre(frame, totals.sum(axis=0), degree)
        return centres, _dickson_sums(constant, centres, degree, folds)

    totals = _power_totals(constant, frame, degree, folds)
    counts = jnp.where(totals[..., :1] > 0, CHUNK, jnp.zeros_like(totals[..., :1]))
    plain = _to_sums(jnp.concatenate([totals, counts], axis=-1), zeros, degree)
    first_pass = (Centres(frame, zeros, zeros), plain)
    centres, sums = only_if(~_well_conditioned(plain), second_pass, first_pass)
    return centres, _with_derivatives(degree, folds, sums, data, centres)


def _slots(piece: Array, fold: tuple[Array, ...], pieces: int) -> Array:
    return piece + pieces * fold[0] if fold else piece


def _power_totals(data: RowStream, frame: Frame, degree: int, folds: int) -> Array:
    """The weighted sums of t**k to twice the degree, of y t**k to the degree and of y**2."""
    exponents = np.r_[: 2 * degree + 1, : degree + 1, 0]
    y_exponents = np.repeat([0, 1, 2], [2 * degree + 1, degree + 1, 1])[None, :]
    pieces = frame.anchor.size

    def add_up(_: None, piece: Array, t: Array, y: Array, w: Array, *fold: Array) -> Array:
        factor = jnp.where(y_exponents == 1, (w * y)[:, None], (w * y * y)[:, None])
        rows = power_columns(t, exponents) * jnp.where(y_exponents == 0, w[:, None], factor)
        return sum_per_piece(_slots(piece, fold, pieces), rows, pieces * folds)

    return data.total(add_up, frame).reshape(folds, pieces, -1)


def _recentre(frame: Frame, totals: Array, degree: int) -> Centres:
    means = divide(totals, totals[:, :1])
    mean, mean_square = (means[:, power] * min(degree, 1) for power in (1, 2))
    variance = mean_square - mean**2
    variance = jnp.where(variance > 16 * epsilon(mean) * mean_square, variance, 0)
    stretch = jnp.maximum(jnp.sqrt(mean_square), 1)  # a tail's data may lie far out
    centred = Frame(frame.anchor + frame.scale * mean, frame.scale * stretch)
    return Centres(centred, 0.75 * variance / stretch**2, means[:, 2 * degree + 1])


def _dickson_sums(data: RowStream, centres: Centres, degree: int, folds: int) -> Sums:
    pieces = centres.spread.size

    def add_up(centres: Centres, piece: Array, t: Array, y: Array, w: Array, *fold: Array) -> Array:
        r, q = y - take(centres.mean_y, piece), centres.polynomials(piece, t, 2 * degree + 1)
        products = [w * term for term in q] + [w * r * term for term in (*q[: degree + 1], r)]
        rows = jnp.stack([*products, (w > 0).astype(t.dtype)], axis=-1)
        return sum_per_piece(_slots(piece, fold, pieces), rows, pieces * folds)

    totals = data.total(add_up, centres.frame, frozen(centres))
    return _to_sums(totals.reshape(folds, pieces, -1), centres.spread, degree)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_derivatives(
    degree: int, folds: int, sums: Sums, data: RowStream, centres: Centres
) -> Sums:
    return sums


@_with_derivatives.defjvp
def _sums_jvp(degree: int, folds: int, primals: Any, tangents: Any) -> tuple[Sums, Sums]:
    def of_data(data: RowStream) -> Sums:
        return _dickson_sums(data, primals[2], degree, folds)

    tangent = jax.jvp(of_data, (primals[1],), (tangents[1],))[1]
    return _with_derivatives(degree, folds, *primals), tangent


def _to_sums(totals: Array, spread: Array, degree: int) -> Sums:
    if len(totals) > 1:  # add up the other folds: taking one from the total would leave rounding
        others = ~np.eye(len(totals), dtype=bool)[:, :, None, None]
        totals = jnp.where(others, totals[None], 0).sum(axis=1)
    moments, cross = totals[..., : 2 * degree + 1], totals[..., 2 * degree + 1 : -2]
    row, column = np.ogrid[: degree + 1, : degree + 1]
    lesser = np.minimum(row, column)
    factor = jnp.asarray((lesser > 0) * (1 + (row == column)), moments.dtype)
    echo = power_columns(spread, lesser.ravel()).reshape(-1, *lesser.shape) * factor[None]
    gram = moments[..., row + column] + echo[None] * moments[..., abs(row - column)]
    return Sums(gram, cross, totals[..., -2], totals[..., -1])


def _well_conditioned(sums: Sums) -> Array:
    """Whether each piece with data has moments near those of evenly spread points."""
    terms = sums.gram.shape[-1]
    # Whitened by the even case, a Gram matrix within 1 of the identity is safely positive.
    to_legendre = [np.polynomial.legendre.leg2poly(np.eye(terms)[k]) for k in range(terms)]
    whiten = np.array([np.pad(p, (0, terms - len(p))) for p in to_legendre])
    whiten *= np.sqrt(2 * np.arange(terms) + 1)[:, None]
    both = jnp.asarray(np.kron(whiten, whiten).T, sums.gram.dtype)
    gram = matmul(sums.gram.reshape(-1, terms**2), both)
    departure = divide(gram, gram[:, :1]) - jnp.eye(terms, dtype=gram.dtype).reshape(1, -1)
    near = ((departure**2).sum(axis=-1) < 0.8) | (gram[:, 0] == 0)
    return near.all() & (terms <= 4 or (epsilon(gram) < 1e-10 and terms <= 8))


def to_rows(sums: Sums, centres: Centres) -> Rows:
    """Orthogonalise each piece's polynomials. With m distinct x, all but m rows are exact zeros."""
    return jax.vmap(_orthogonalise)(frozen(sums), centres.spread, centres.mean_y)


def _orthogonalise(sums: Sums, spread: Array, mean_y: Array) -> Rows:
    gram, cross, _, count = sums
    echo = gram[0, 0] * power_columns(spread[None], range(len(gram)))[0]
    size = jnp.sqrt(jnp.maximum(jnp.diagonal(gram), echo))
    # Among ties, rounding errors do not average out.
    noise = epsilon(gram) * (4 + jnp.minimum(count, CHUNK) / 4)
    index = jnp.arange(len(gram), dtype=gram.dtype)

    def step(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Rows]:
        remaining, independent = state
        polynomial = jnp.where(index[:, None] == k, remaining, 0).sum(axis=0)
        products = jnp.where(index >= k, (gram * polynomial[None, :]).sum(axis=1), 0)
        norm = (products * polynomial).sum()
        independent &= (k < count) & (norm > noise * (abs(polynomial) * size).sum() ** 2)
        inverse = divide(1.0, root(jnp.where(independent, norm, 0)))
        row, unit = products * inverse, polynomial * inverse
        response = (unit * cross).sum()
        remaining -= row[:, None] * unit[None, :]
        return (remaining, independent), Rows(row, response + row[0] * mean_y, unit * response)

    start = (jnp.diag(jnp.ones_like(size)), count > 0)
    design, response, fitted = lax.scan(step, start, index)[1]
    return Rows(design, response, fitted.sum(axis=0))


def unexplained(data: RowStream, centres: Centres, sums: Sums, rows: Rows) -> Array:
    """The residual sum about each piece's own polynomial."""
    data, sums = frozen((data, sums))
    total = sums.square.sum()
    by_difference = total - (rows.fitted * sums.cross).sum()

    def add_up(fits: tuple[Centres, Array], piece: Array, t: Array, y: Array, w: Array) -> Array:
        centres, fitted = fits
        q = centres.polynomials(piece, t, len(fitted))
        value = sum(take(coef, piece) * term for coef, term in zip(fitted, q, strict=True))
        return (w * (y - take(centres.mean_y, piece) - value) ** 2).sum()

    def by_residuals() -> Array:
        return data.total(add_up, centres.frame, (centres, rows.fitted.T))

    if data.x.size <= CHUNK:
        return by_residuals()
    cancels = by_difference < total * epsilon(total) ** 0.25
    return only_if(cancels, by_residuals, by_difference)
