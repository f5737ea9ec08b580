"""The steps of the smoothing spline's Kalman filter, in a factored information form.

The spline is the posterior mean of an integrated Wiener process (Wahba 1978; Wecker and Ansley
1983), whose state is the value f and the slope s. A filter's information at a point is the least
cost of all that lies to one side of it, as a function of f and s there. Kept in the form

    (f + lever * s - mean)**2 / variance + precision * s**2 - 2 * pull * s

its variance and precision are built from sums of positive terms, and nothing is ever divided by
a gap. So ties, near-ties, any weights and any lam need no special case.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Information(NamedTuple):
    variance: Array
    lever: Array
    mean: Array
    precision: Array
    pull: Array

    def mirrored(self) -> Information:
        """The same cost with x running the other way."""
        return self._replace(lever=-self.lever, pull=-self.pull)

    @property
    def slope(self) -> Array:
        """The s of least cost."""
        return self.pull * slope_variance(self.precision)

    @property
    def value(self) -> Array:
        """The f of least cost."""
        return self.mean - self.lever * self.slope


def vague(like: Array) -> float:
    """A variance so large that it says nothing: that of an absent point, or of no points."""
    return float(jnp.finfo(like.dtype).max) / 256


def nothing(like: Array) -> Information:
    zero = jnp.zeros_like(like)
    return Information(zero + vague(like), zero, zero, zero, zero)


@jax.custom_jvp
def reciprocal(value: Array) -> Array:
    return 1 / value


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    inverse = reciprocal(*primals)
    return inverse, -(tangents[0] * inverse) * inverse  # JAX's rule squares first, and overflows


def informative(precision: Array) -> Array:
    return precision > 1e6 / vague(precision)


def slope_variance(precision: Array) -> Array:
    """Zero until a second distinct x is seen, which holds the slope at zero."""
    known = informative(precision)
    return jnp.where(known, reciprocal(jnp.where(known, precision, 1)), 0)


@jax.custom_jvp
def shares(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """The reciprocal of the sum of two variances, and each one's share of that sum."""
    inverse = 1 / (first + second)
    return inverse, first * inverse, second * inverse


@shares.defjvp
def _shares_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    # In this form no derivative is ever multiplied by a vague variance, which would overflow.
    inverse, first, second = values = shares(*primals)
    d_first, d_second = (tangent * inverse for tangent in tangents)
    moved = d_first * second - d_second * first
    return values, (-(d_first + d_second) * inverse, moved, -moved)


def in_parallel(first: Array, second: Array, first_share: Array, second_share: Array) -> Array:
    """The product over the sum, from the larger share, which cannot have underflowed."""
    smaller = first < second
    return jnp.where(smaller, first, second) * jnp.where(smaller, second_share, first_share)


def predict(state: Information, gap: Array, diffusion: Array) -> tuple[Information, Array]:
    """Carry the information across a gap in which bending costs `integral(f''**2) / diffusion`.

    Also returns the fraction by which the determinant of its covariance grows.
    """
    variance, lever, mean, precision, pull = state
    bend, middle = diffusion * gap, lever - gap / 2
    loosening = precision * bend
    kept = reciprocal(1 + loosening)
    added = bend * (gap * gap / 12 + middle * middle * kept)
    moved = Information(
        variance + added,
        middle * kept - gap / 2,
        mean - (bend * kept) * middle * pull,
        precision * kept,
        pull * kept,
    )
    return moved, loosening + (1 + loosening) * (added * reciprocal(variance))


def update(state: Information, y: Array, noise: Array) -> tuple[Information, Array]:
    """Add the cost `(f - y)**2 / noise`. Also returns how much the least cost rises."""
    variance, lever, mean, precision, pull = state
    weight, gain, kept = shares(variance, noise)
    miss, torque = mean - y, weight * lever
    sharper = precision + torque * lever
    seen = Information(
        in_parallel(variance, noise, gain, kept),
        lever * kept,
        mean - gain * miss,
        sharper,
        pull + torque * miss,
    )
    unexplained = jnp.where(informative(sharper), precision * slope_variance(sharper), 1)
    surprise = miss - lever * state.slope
    return seen, (weight * unexplained * surprise) * surprise


def join(left: Information, right: Information) -> Information:
    """The sum of two costs at one point."""
    weight, of_right, of_left = shares(left.variance, right.variance)
    arm = left.lever - right.lever
    precision = left.precision + right.precision + weight * arm * arm
    pull = left.pull + right.pull + weight * arm * (left.mean - right.mean)
    return Information(
        in_parallel(left.variance, right.variance, of_right, of_left),
        of_left * left.lever + of_right * right.lever,
        of_left * left.mean + of_right * right.mean,
        precision,
        pull,
    )


def bending(left: Information, right: Information, slope: Array) -> tuple[Array, Array]:
    """f'' and f''' just right of the point where the filters meet, over the diffusion."""
    miss = (left.mean - right.mean) - (left.lever - right.lever) * slope
    force = miss * reciprocal(left.variance + right.variance)
    return -(right.lever * force + (right.precision * slope - right.pull)), force


def uncertainty(left: Information, right: Information, deriv: int, diffusion: Array) -> Array:
    """The variance of a derivative where the filters meet, up to a term that data do not alter."""
    both = join(left, right)
    inverse = slope_variance(both.precision)
    if deriv < 2:
        return inverse if deriv else both.variance + both.lever * inverse * both.lever
    weight = reciprocal(left.variance + right.variance)
    share_left, share_right = left.precision * inverse, right.precision * inverse
    if deriv == 2:
        levers = share_left * right.lever**2 + share_right * left.lever**2
        return -diffusion * (share_left * right.precision + weight * levers) * diffusion
    return -diffusion * weight * (share_left + share_right) * diffusion * float(deriv == 3)
