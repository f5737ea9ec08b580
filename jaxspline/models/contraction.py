"""For each row of x, the sum over its inputs of a spline of each, for many outputs at once.

Inputs lie on the last axis throughout, so that they fill the vector lanes.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.recursion import cox_de_boor, power_coefficients
from jaxspline.bases.tables import Live
from jaxspline.polynomial import powers
from jaxspline.polynomial.spans import Frame, coordinate, find_piece, wrap
from jaxspline.support.arrays import einsum, exceeds, matmul, stored, take
from jaxspline.support.batching import first_row
from jaxspline.support.types import PyTree

# With at most this many outputs, each looks up its own polynomials. More share a dense design.
NARROW = 2
# The entries of a dense design that a CPU makes at a time.
DESIGN_ENTRIES = 2**20


def spline_sums(basis: Basis, even: bool, coef: Array, x: Array) -> Array:
    """From finite x of shape (rows, inputs), and coef of shape (inputs, size, outputs)."""
    if coef.shape[-1] <= NARROW:
        return jnp.stack(
            [splines(basis, even, own, x).sum(axis=1) for own in jnp.unstack(coef, axis=-1)], axis=1
        )
    x = _wrapped(basis, x)
    if even:
        coef, local = _as_cardinal(basis, coef), partial(_cardinal_values, basis)
    else:
        local = partial(_live_values, _Tables.of(basis, even))
        if basis.periodic:
            coef = coef[:, np.arange(basis.size + basis.degree) % basis.size]
    size = coef.shape[1]
    flat = coef.swapaxes(0, 1).reshape(-1, coef.shape[-1])

    def on_rows(x: Array) -> Array:
        design = _design(size, *jax.tree.map(stored, local(x)))
        return matmul(design.reshape(x.shape[0], len(flat)), flat)

    def in_chunks(x: Array) -> Array:
        count = -(-len(x) * len(flat) // DESIGN_ENTRIES)
        chunks = jnp.pad(x, ((0, -len(x) % count), (0, 0))).reshape(count, -1, x.shape[1])
        return lax.collapse(lax.map(jax.checkpoint(on_rows), chunks), 0, 2)[: len(x)]

    if not exceeds(x.shape[0] * len(flat), 2 * DESIGN_ENTRIES):
        return on_rows(x)
    return lax.platform_dependent(x, cpu=in_chunks, default=on_rows)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _design(size: int, first: Array, values: list[Array]) -> Array:
    """Shape (rows, size, inputs), from the first live function and the live ones' values."""
    place = jnp.arange(size, dtype=first.dtype)[None, :, None] - first[:, None, :]
    design = jnp.zeros((), values[0].dtype)
    for step, value in enumerate(values):
        design = jnp.where(place == step, value[:, None, :], design)
    return stored(design)


@_design.defjvp
def _design_jvp(size: int, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """A scatter is slower than selecting, but its transpose is a gather, far quicker than sums."""
    design, first = _design(size, *primals), primals[0]
    row, column = (lax.broadcasted_iota(first.dtype, first.shape, axis) for axis in (0, 1))
    start = (row * size + first) * first.shape[1] + column
    places = jnp.stack([start + step * first.shape[1] for step in range(len(primals[1]))])
    change = (
        jnp.zeros_like(design)
        .ravel()
        .at[places]
        .add(
            jnp.stack(tangents[1]),
            unique_indices=True,
            mode="promise_in_bounds",
            wrap_negative_indices=False,
        )
    )
    return design, change.reshape(design.shape)


class _Tables(NamedTuple):
    """The pieces of all inputs, one after another."""

    knots: Array
    even: bool
    frame: Frame
    live: Live

    @staticmethod
    def of(basis: Basis, even: bool) -> _Tables:
        def one(basis: Basis) -> tuple[Frame, Live]:
            return basis._frame(), basis._live(basis._frame())

        if isinstance(basis.offsets, np.ndarray) and (basis.offsets == basis.offsets[0]).all():
            each = jax.tree.map(
                lambda leaf: lax.broadcast(leaf, basis.batch_shape),
                one(jax.tree.map(jnp.asarray, first_row(basis))),
            )
        else:
            each = jax.vmap(one)(basis)
        tables = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), each)
        return _Tables(basis.offsets, even, *tables)

    def place(self, x: Array) -> tuple[Array, Array]:
        """Each point's row of the tables, and its coordinate there."""
        inputs, pieces = len(self.knots), self.knots.shape[1] + 1
        own = jax.vmap(_even_piece if self.even else find_piece, (0, 1), 1)(self.knots, x)
        piece = stored(own + pieces * jnp.arange(inputs, dtype=own.dtype)[None])
        return piece, stored(coordinate(self.frame, piece, x))


def splines(basis: Basis, even: bool, coef: Array, x: Array) -> Array:
    """Each input's own spline, with coef of shape (inputs, size)."""
    tables = _Tables.of(basis, even)
    piece, t = tables.place(_wrapped(basis, x))
    lives = jax.tree.map(lambda leaf: leaf.reshape(len(coef), -1, *leaf.shape[1:]), tables.live)
    return powers.horner_by_piece(lax.collapse(jax.vmap(Live.combine)(lives, coef), 0, 2), piece, t)


def _even_piece(knots: Array, x: Array) -> Array:
    spans = knots.size - 1
    inside = jnp.clip(
        stop_gradient((x - knots[0]) * (spans / (knots[-1] - knots[0]))), 0, spans - 1
    )
    return jnp.where(
        x < knots[0], 0, jnp.where(x > knots[-1], spans + 1, inside.astype(jnp.int32) + 1)
    )


def _wrapped(basis: Basis, x: Array) -> Array:
    return jax.vmap(wrap, (0, 1), 1)(basis.offsets, x) if basis.periodic else x


def _live_values(tables: _Tables, x: Array) -> tuple[Array, list[Array]]:
    """The first live function at each x, and the value of each live one."""
    piece, t = tables.place(x)
    each = jnp.unstack(tables.live.polynomials, axis=1)
    return take(tables.live.first, piece), [powers.horner_by_piece(own, piece, t) for own in each]


def _as_cardinal(basis: Basis, coef: Array) -> Array:
    """On even knots, coefficients for shifts of one B-spline, whose values need no table."""
    degree, spans = basis.degree, basis.offsets.shape[-1] - 1
    function = np.arange(spans + degree)
    span = np.clip(function - degree // 2, 0, spans - 1)
    inner = 2.0 * ((function - degree - span)[:, None] + np.arange(1, degree + 1)) - 1
    blossom = jnp.asarray(power_coefficients(inner, degree + 1, np), coef.dtype)
    # The change is the same for every input, and exact on whole-numbered knots.
    unit = jax.tree.map(lambda leaf: leaf[0], basis)._replace(
        offsets=np.arange(spans + 1.0, dtype=coef.dtype)
    )
    with jax.ensure_compile_time_eval():
        tables = jax.jit(
            lambda unit: unit._live(unit._frame()).combine(jnp.eye(basis.size, dtype=coef.dtype))
        )(unit)
        change = einsum("jp,jpk->jk", blossom, tables[span + 1])
    return einsum("jk,iko->ijo", change, coef)


def _cardinal_values(basis: Basis, x: Array) -> tuple[Array, list[Array]]:
    degree, spans, rule = basis.degree, basis.offsets.shape[-1] - 1, basis.extrapolate
    lo, hi = basis.offsets[None, :, 0], basis.offsets[None, :, -1]
    u = (x - lo) * (spans / (hi - lo))
    first = jnp.clip(jnp.floor(stop_gradient(u)), 0, spans - 1)
    inside = u if rule == "polynomial" else jnp.where(x < lo, 0, jnp.where(x > hi, spans, u))
    with jax.ensure_compile_time_eval():
        windows = jnp.arange(1 - degree, degree + 1, dtype=x.dtype)[None]
        table = jax.jit(cox_de_boor)(windows, Frame(jnp.zeros(1, x.dtype), jnp.ones(1, x.dtype)))[0]
    values = [powers.horner(row, inside - first) for row in table]
    if rule == "linear":
        slopes = (powers.horner(powers.differentiate(row, 1), inside - first) for row in table)
        values = [value + slope * (u - inside) for value, slope in zip(values, slopes, strict=True)]
    if rule == "zero":
        values = [jnp.where((x < lo) | (x > hi), 0, value) for value in values]
    return first.astype(jnp.int32), values
