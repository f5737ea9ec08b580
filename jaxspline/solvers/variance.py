"""The posterior variance of a curve on a basis."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.polynomial.powers import horner, horner_by_piece
from jaxspline.support.arrays import divide, einsum, frozen, take, variation


class Variance(NamedTuple):
    """A sum of squared polynomials on each piece, so that it cannot cancel or turn negative."""

    roots: Array
    # A polynomial that is zero, and carries the derivatives that `roots` does not.
    change: Array

    @staticmethod
    def of(curves: Array) -> "Variance":
        """From independent random curves, of shape (pieces, powers, curves)."""
        terms = curves.shape[1]
        roots = _gram_schmidt(frozen(curves))
        covariance = einsum("pai,pbi->pab", curves, curves)
        square = jnp.zeros_like(curves, shape=(len(curves), 2 * terms - 1))
        power = np.add.outer(np.arange(terms), np.arange(terms))
        return Variance(roots, variation(square.at[:, power].add(covariance)))

    def __call__(self, piece: Array, t: Array) -> Array:
        squares = horner(take(self.roots, piece), t[..., None]) ** 2
        return squares.sum(axis=-1) + horner_by_piece(self.change, piece, t)


def _gram_schmidt(curves: Array) -> Array:
    """As many polynomials as there are powers, whose squares have the same sum as the curves'."""

    def remove(remaining: Array, power: Array) -> tuple[Array, Array]:
        direction = remaining[:, power, None, :]
        direction *= divide(1.0, jnp.sqrt((direction**2).sum(axis=-1, keepdims=True)))
        along = (remaining * direction).sum(axis=-1)
        return remaining - along[..., None] * direction, along

    return lax.scan(remove, curves, jnp.arange(curves.shape[1]))[1].swapaxes(0, 1)
