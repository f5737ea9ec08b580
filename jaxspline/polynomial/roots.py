"""Roots and extrema of one curve within its knots, with static shapes.

Between the roots of its derivative a polynomial is monotone, so bisection finds each of its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.polynomial import powers
from jaxspline.polynomial.pieces import Pieces, derivative, evaluate
from jaxspline.support.arrays import epsilon, nan_unless, safe_divide, take, variation
from jaxspline.support.exporting import exportable


@exportable
class Extrema(NamedTuple):
    """Local extrema in rising x, padded with NaN."""

    x: Array
    value: Array
    # 1 for a maximum, -1 for a minimum and 0 for padding.
    kind: Array


def _bisect(coef: Array, nodes: Array) -> Array:
    """A root between each pair of nodes, or the later node if the sign does not change."""
    coef, start, stop = coef[:, None, :], nodes[:, :-1], nodes[:, 1:]
    sign = jnp.sign(powers.horner(coef, start))

    def halve(_: Array, ends: Array) -> Array:
        middle = (ends[0] + ends[1]) / 2
        same = jnp.sign(powers.horner(coef, middle)) == sign
        return jnp.stack([jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)])

    return lax.fori_loop(0, jnp.finfo(nodes.dtype).nmant + 2, halve, jnp.stack([start, stop]))[1]


class _Outline(NamedTuple):
    """The curve at nodes between which it is monotone, all spans in a row. Constants."""

    piece: Array
    t: Array
    # 0 within rounding of zero; NaN past the last span that has a width.
    sign: Array
    # Whether the curve passes through zero on the way from the node before, and where.
    crosses: Array
    crossing: Array


def _outline(pieces: Pieces, size: Array) -> _Outline:
    """`size` is the magnitude of each piece's rounding errors, over epsilon."""
    pieces, size = stop_gradient((pieces, size))
    wide = jnp.diff(pieces.knots) > 0
    span = jnp.nonzero(wide, size=wide.size, fill_value=0)[0].astype(jnp.int32)
    used = jnp.arange(wide.size) < wide.sum()
    coef = take(pieces.finite_coef[1:-1], span)
    start, stop = (take(end, span)[:, None] for end in pieces.span_ends())
    nodes = jnp.concatenate([start, stop], axis=1)
    for order in reversed(range(1, coef.shape[1] - 1)):
        nodes = jnp.concatenate([start, _bisect(powers.differentiate(coef, order), nodes), stop], 1)

    values = powers.horner(coef[:, None, :], nodes)
    noise = 8 * epsilon(values) * take(size[1:-1], span)
    # Where the curve is continuous both sides of a knot must agree, or a root there counts twice.
    following = jnp.roll(values[:, 0], -1)
    next_noise = jnp.roll(noise, -1)
    agree = abs(values[:, -1] - following) <= noise + next_noise
    joined = agree & jnp.pad(used[1:], (0, 1))
    sign = jnp.where(abs(values) <= noise[:, None], 0, jnp.sign(values))
    sign = sign.at[:, -1].set(jnp.where(joined, jnp.roll(sign[:, 0], -1), sign[:, -1]))
    sign = nan_unless((used & pieces.defined[1:-1].all())[:, None], sign)
    crosses = jnp.pad(sign[:, :-1] * sign[:, 1:] < 0, ((0, 0), (1, 0)))
    crossing = jnp.concatenate([start, _bisect(coef, nodes)], axis=1)
    piece = jnp.broadcast_to(span[:, None] + 1, nodes.shape)
    return _Outline(*(part.ravel() for part in (piece, nodes, sign, crosses, crossing)))


def _magnitude(pieces: Pieces) -> Array:
    """For each piece, the sum of the sizes of its terms."""
    reach = jnp.pad(jnp.maximum(*map(abs, pieces.span_ends())), 1)
    return powers.horner(abs(pieces.finite_coef), reach)


def _positions(pieces: Pieces, piece: Array, t: Array) -> Array:
    """x from t, with the derivatives that keep the piece's polynomial at its present value."""
    coef = take(pieces.finite_coef, piece)
    for _ in range(2):  # each of Newton's steps doubles the number of orders that are right
        t -= safe_divide(
            variation(powers.horner(coef, t)), powers.horner(powers.differentiate(coef, 1), t)
        )
    x = take(pieces.frame.anchor, piece) + take(pieces.frame.scale, piece) * t
    return stop_gradient(
        jnp.clip(x, take(pieces.knots, piece - 1), take(pieces.knots, piece))
    ) + variation(x)


def _first(found: Array, count: int) -> tuple[Array, Array]:
    """The indices of the first `count` that were found, and which of them are real."""
    return jnp.nonzero(found, size=count, fill_value=0)[0], jnp.arange(count) < found.sum()


def room(pieces: Pieces) -> int:
    """As many as a curve with these pieces can have, of roots or of extrema."""
    return (pieces.knots.size - 1) * max(pieces.coef.shape[-1] - 1, 1)


def solve(pieces: Pieces, target: Array, count: int) -> Array:
    """Where the curve equals the target. A flat stretch counts once, at its start."""
    known = jnp.isfinite(target)
    size = _magnitude(pieces)
    pieces = pieces._replace(coef=pieces.coef.at[:, 0].add(-jnp.where(known, target, 0)))
    outline = _outline(pieces, size)
    zero = outline.sign == 0
    touches = zero & ~jnp.pad(zero[:-1], (1, 0))
    index, real = _first((outline.crosses | touches) & known, count)
    t = jnp.where(outline.crosses, outline.crossing, outline.t)
    return nan_unless(real, _positions(pieces, outline.piece[index], t[index]))


def extrema(pieces: Pieces, count: int) -> Extrema:
    """Where the slope changes sign, by passing through zero or at a kink."""
    slopes = derivative(pieces, 1)
    # A slope from differences of coefficients carries their rounding.
    size = _magnitude(slopes) + _magnitude(pieces) / pieces.frame.scale / 8
    outline = _outline(slopes, size)
    sign, node = outline.sign, jnp.arange(outline.sign.size)
    last_signed = lax.cummax(jnp.where(abs(sign) == 1, node, -1))
    before = jnp.pad(last_signed[:-1], (1, 0), constant_values=-1)
    if pieces.drift is not None:
        before = jnp.where(before < 0, last_signed[-1], before)
    index, real = _first((before >= 0) & (sign * sign[before] < 0), count)

    # Without a crossing, the turn is at the node before, where the slope is zero or jumps.
    at = jnp.where(outline.crosses[index], index, jnp.maximum(index - 1, 0))
    t = jnp.where(outline.crosses[index], outline.crossing[at], outline.t[at])
    kink = ~outline.crosses[index] & (sign[at] != 0)
    smooth = _positions(slopes, outline.piece[at], t)
    x = nan_unless(real, jnp.where(kink, take(pieces.knots, outline.piece[index] - 1), smooth))
    return Extrema(x, evaluate(pieces, x), jnp.where(real, -sign[index], 0).astype(jnp.int32))
