"""The table of polynomial pieces behind every curve, and its calculus."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.polynomial import powers
from jaxspline.polynomial.spans import Frame, coordinate, find_piece_compactly, tabulated, wrap
from jaxspline.support.arrays import epsilon, nan_unless, take
from jaxspline.support.exporting import exportable


@exportable
class Pieces(NamedTuple):
    """One curve: `coef[i]` is the polynomial of piece i in its frame, or NaN if undefined.

    A curve with a `drift` repeats. That polynomial p, in periods since the first knot, is how it
    departs from repeating exactly: f(x) = f(wrapped x) + p(x) - p(wrapped x).
    """

    knots: Array
    frame: Frame
    coef: Array
    drift: Array | None = None

    def expanded(self) -> Pieces:
        """With a full frame. To save memory, no anchors means the left knots, with one scale."""
        if self.frame.anchor is not None:
            return self
        anchor = jnp.concatenate([self.knots[:1], self.knots])
        return self._replace(frame=Frame(anchor, jnp.full_like(anchor, self.frame.scale)))

    @property
    def defined(self) -> Array:
        return jnp.isfinite(self.coef).all(axis=-1)

    @property
    def finite_coef(self) -> Array:
        """Zeros in place of undefined pieces, so that NaN stays out of gradients."""
        return jnp.where(self.defined[:, None], self.coef, 0)

    def span_ends(self) -> tuple[Array, Array]:
        """Where each span starts and stops, in its own coordinate."""
        anchor, scale = self.frame.anchor[1:-1], self.frame.scale[1:-1]
        return (self.knots[:-1] - anchor) / scale, (self.knots[1:] - anchor) / scale


def place(
    knots: Array, frame: Frame, defined: Array, x: Array, periodic: bool
) -> tuple[Array, Array, Array]:
    """Each point's piece, its coordinate there, and whether the curve has a value at it.

    `defined` is 1 for a piece that has values, and 2 if it has one at infinity too.
    """
    finite = jnp.isfinite(x)
    safe = jnp.where(finite, x, stop_gradient(knots[0]))
    safe = wrap(knots, safe) if periodic else safe
    piece = find_piece_compactly(knots, safe if periodic else x)
    frame, defined = tabulated((frame, defined.astype(x.dtype)), x)
    t = jnp.where(finite, coordinate(frame, piece, safe), 0)
    return piece, t, ~jnp.isnan(x) & (take(defined, piece) > (~finite).astype(x.dtype))


def evaluate(pieces: Pieces, x: Array, deriv: int = 0) -> Array:
    knots, frame, _, drift = pieces
    coef = powers.differentiate(pieces.finite_coef, deriv, frame.scale)
    flat = drift is None and (coef[:, 1:] == 0).all(axis=1)
    defined = jnp.where(pieces.defined, jnp.where(flat, 2, 1), 0)
    piece, t, valid = place(knots, frame, defined, x, drift is not None)
    value = powers.horner_by_piece(tabulated(coef, x), piece, t)
    if drift is not None and drift.size > deriv + 1:
        period = knots[-1] - knots[0]
        drift = powers.differentiate(drift, deriv, period)
        x = jnp.where(valid, x, 0)
        value += powers.horner(drift, (x - knots[0]) / period)
        value -= powers.horner(drift, (wrap(knots, x) - knots[0]) / period)
    return jnp.where(valid, value, jnp.nan)


def derivative(pieces: Pieces, order: int) -> Pieces:
    knots, frame, _, drift = pieces
    coef = powers.differentiate(pieces.finite_coef, order, frame.scale)
    if drift is not None:
        drift = powers.differentiate(drift, order, knots[-1] - knots[0])
    return Pieces(knots, frame, jnp.where(pieces.defined[:, None], coef, jnp.nan), drift)


def _primitives(pieces: Pieces) -> tuple[Array, Array]:
    """Each piece's integral from its left knot (the left tail's from the first); spans' areas."""
    knots, frame = pieces.knots, pieces.frame
    coef = powers.integrate(pieces.finite_coef) * frame.scale[:, None]
    entry = (jnp.concatenate([knots[:1], knots]) - frame.anchor) / frame.scale
    coef = coef.at[:, 0].set(-powers.horner(coef, entry))
    return coef, powers.horner(coef[1:-1], pieces.span_ends()[1])


def _running(areas: Array) -> Array:
    """For each piece, the sum over the spans before it."""
    return jnp.pad(jnp.cumsum(areas), (2, 0))


def antiderivative(pieces: Pieces) -> Pieces:
    """The antiderivative that is zero at the first knot."""
    knots, frame, _, drift = pieces
    coef, areas = _primitives(pieces)
    coef = coef.at[:, 0].add(_running(areas))
    if drift is not None:
        drift = powers.integrate(drift) * (knots[-1] - knots[0])
        drift = drift.at[1].add(areas.sum() - drift.sum())
    defined = pieces.defined & pieces.defined[1:-1].all()
    return Pieces(knots, frame, jnp.where(defined[:, None], coef, jnp.nan), drift)


def definite_integral(pieces: Pieces, a: Array, b: Array) -> Array:
    """Unlike a difference of antiderivatives, it takes no rounding from outside the limits."""
    limits = jnp.stack([a, b])
    if pieces.drift is not None:
        ends = evaluate(antiderivative(pieces), limits)
        return nan_unless(~jnp.isnan(ends).any(axis=0), ends[1] - ends[0])
    for tail, far in ((0, -jnp.inf), (-1, jnp.inf)):
        adds_nothing = (limits == far) & (pieces.coef[tail] == 0).all()
        limits = jnp.where(adds_nothing, pieces.knots[tail], limits)
    coef, areas = _primitives(pieces)
    piece, t, valid = place(pieces.knots, pieces.frame, pieces.defined, limits, False)
    # Multiples of one quantum add up exactly, and what remains of each area is tiny.
    total = jnp.maximum(stop_gradient(abs(areas).sum()), jnp.finfo(a.dtype).tiny / epsilon(a))
    quantum = jnp.ldexp(2 * epsilon(a) * jnp.ones_like(total), jnp.frexp(total)[1])
    coarse = stop_gradient(jnp.round(areas / quantum) * quantum)
    undefined = (~pieces.defined[1:-1]).astype(a.dtype)
    whole, rest, gaps = (
        jnp.diff(take(_running(part), piece), axis=0)[0]
        for part in (coarse, areas - coarse, undefined)
    )
    partial = powers.horner_by_piece(coef, piece, t)
    return nan_unless(valid.all(axis=0) & (gaps == 0), whole + (rest + (partial[1] - partial[0])))


def roughness(pieces: Pieces, order: int) -> Array:
    """The integral of the squared derivative over the spans, by exact quadrature."""
    coef = powers.differentiate(pieces.finite_coef, order, pieces.frame.scale)[1:-1]
    nodes, weights = powers.gauss_rule(coef.shape[-1], coef)
    start, stop = (end[:, None] for end in pieces.span_ends())
    values = powers.horner(coef[:, None, :], start + (stop - start) * (nodes[None, :] + 1) / 2)
    total = (values * jnp.diff(pieces.knots)[:, None] * values * weights[None, :]).sum() / 2
    return jnp.where(pieces.defined[1:-1].all(), total, jnp.nan)
