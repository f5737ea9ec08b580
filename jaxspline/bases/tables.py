"""A basis as tables: for each piece, the functions that are live there and their polynomials."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.polynomial import powers
from jaxspline.polynomial.pieces import Pieces, place
from jaxspline.polynomial.spans import Frame
from jaxspline.support.arrays import nan_unless, take
from jaxspline.support.pytree import Pytree, static


class Live(NamedTuple):
    """For each piece, the coefficients that matter there and the polynomial of each."""

    # The live coefficients are those from `first` on, counted modulo the size.
    first: Array
    polynomials: Array

    def indices(self, size: int) -> Array:
        following = jnp.arange(self.polynomials.shape[1], dtype=jnp.int32)
        return (self.first[:, None] + following[None, :]) % size

    def combine(self, coef: Array) -> Array:
        """The polynomials of the curve with these coefficients; further axes of coef come last."""
        extra = (None,) * (coef.ndim - 1)
        live = take(coef, self.indices(len(coef)))
        return (self.polynomials[..., *extra] * live[:, :, None]).sum(axis=1)


class Lookup(Pytree):
    """One row of a basis, ready to give its live functions at many points."""

    knots: Array
    # The same, but sending a point at the far end of a wide end span to the tail. The tail's value
    # and slope are exact there, and the span's would cancel.
    breaks: Array
    frame: Frame
    defined: Array
    indices: Array
    polynomials: Array
    size: int = static()
    periodic: bool = static()
    only_at_knots: bool = static()

    def combine(self, coef: Array) -> Array:
        """The polynomials of the curve with these coefficients; further axes of coef come last."""
        return Live(self.indices[:, 0], self.polynomials).combine(coef)

    def place(self, x: Array, deriv: int) -> tuple[Array, Array, Array]:
        """Each point's piece, its coordinate there, and whether the basis is defined at it."""
        knots = self.breaks if deriv < 2 else self.knots
        return place(knots, self.frame, self.defined, x, self.periodic)

    def curve(self, coef: Array) -> Pieces:
        """The pieces of the curve with these coefficients."""
        live = take(coef, self.indices)
        finite = jnp.isfinite(live)
        table = (self.polynomials * jnp.where(finite, live, 0)[:, :, None]).sum(axis=1)
        table = nan_unless((self.defined & finite.all(axis=1))[:, None], table)
        drift = jnp.zeros(1, coef.dtype) if self.periodic else None
        return Pieces(self.knots, self.frame, table, drift)

    def at(self, x: Array, deriv: int) -> tuple[Array, Array, Array]:
        """Each point's piece, the values there, and whether those mean anything."""
        piece, t, valid = self.place(x, deriv)
        if self.only_at_knots:
            valid &= x == take(self.knots, jnp.maximum(piece - 1, 0))
        table = powers.differentiate(self.polynomials, deriv, self.frame.scale[:, None])
        return piece.astype(jnp.int32), powers.horner(take(table, piece), t[..., None]), valid
