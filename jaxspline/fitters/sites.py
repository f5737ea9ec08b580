"""Curves with a knot at every x: putting the data in order, and the pieces together."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspline.data.sample import Sample
from jaxspline.polynomial.pieces import Pieces
from jaxspline.polynomial.spans import Frame
from jaxspline.support.arrays import only_if, stored, take
from jaxspline.support.sorting import device_order


def sorted_by_x(sample: Sample, order: Array | None) -> Sample:
    """Sort the rows, and move each absent one to the x of a present neighbour."""
    order = device_order(sample.x, sample.present) if order is None else order
    weights = take(sample.weights, order)
    present = weights.astype(bool)

    def nearest_present() -> Array:
        position = jnp.arange(order.size, dtype=order.dtype)
        return take(
            order, lax.cummax(jnp.where(present, position, present.argmax().astype(order.dtype)))
        )

    source = only_if(~present.all(), nearest_present, order)
    # From the rows as they came, which saves a masked copy of each column.
    x = stored(jnp.where(sample.n > 0, take(sample.given.columns[0], source), 0)).astype(float)
    y = sample.response._replace(y=take(sample.given.y, order), weights=weights).scaled()[0]
    return sample._replace(columns=(x,), y=y, weights=weights)


def x_unit(lo: Array, hi: Array) -> Array:
    return jnp.where(hi > lo, hi - lo, 1)


def gaps_after(x: Array, unit: Array) -> Array:
    return jnp.pad(jnp.diff(x), (0, 1)) / unit


def from_sites(x: Array, table: Array, unit: Array) -> Pieces:
    """The curve with these polynomials, in `(x - site) / unit`, and straight tails."""
    piece, power = jnp.arange(len(table) + 1)[:, None], jnp.arange(table.shape[1])[None, :]
    bends = (piece > 0) & (piece < len(table)) | (power < 2)
    return Pieces(
        x, Frame(None, unit), jnp.where(bends, take(table, jnp.maximum(piece[:, 0] - 1, 0)), 0)
    )
