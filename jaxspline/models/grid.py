"""A layer's knots. No optimiser can touch them, because they are text in its pytree structure."""

import functools
import json

import jax
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.knots import host_quantiles, stretch_gaps
from jaxspline.bases.natural import NaturalBasis
from jaxspline.bases.periodic import PeriodicBasis
from jaxspline.bases.spline import check_basis
from jaxspline.bases.truncated import TruncatedPowerBasis
from jaxspline.data.origin import Origin
from jaxspline.support.arrays import is_traced
from jaxspline.support.status import Status
from jaxspline.support.types import Numbers, PyTree

# Adapted knots are this part even, so that no stretch of the range is left without any.
EVEN_SHARE = 0.1

_KINDS = {
    kind.__name__: kind for kind in (BSplineBasis, NaturalBasis, PeriodicBasis, TruncatedPowerBasis)
}


def freeze(basis: Basis, rows: int) -> str:
    """A basis with one set of knots, or with one for each of these rows."""
    if is_traced(check_basis(basis)):
        raise TypeError(
            "basis has traced knots, but a layer's grid is part of its structure. Make the basis "
            "from NumPy values, and use learn_knots=True to train them."
        )
    if basis.batch_shape not in ((), (rows,)):
        raise ValueError(
            f"basis must have one set of knots, or one for each of {rows} inputs; found batch "
            f"shape {basis.batch_shape}."
        )
    offsets = np.asarray(basis.offsets, float)
    if not all(basis._replace(offsets=row)._valid(np) for row in np.atleast_2d(offsets)):
        raise ValueError(Status.BAD_KNOTS.message)
    origin = basis.origin.in_float64(0 * offsets[..., :1])[..., 0]
    options = [type(basis).__name__, basis.degree, basis.extrapolate, basis.origin.dated]
    return json.dumps([*options, origin.tolist(), offsets.tolist()])


@functools.lru_cache(maxsize=256)
def thaw(grid: str, dtype: np.dtype) -> Basis:
    kind, degree, extrapolate, dated, origin, offsets = json.loads(grid)
    high = np.asarray(origin, dtype)
    low = np.asarray(np.asarray(origin) - high, dtype)
    error = np.zeros_like(high) if extrapolate == "periodic" else None
    return _KINDS[kind]._assemble(
        offsets=np.asarray(offsets, dtype),
        origin=Origin(high, low, dated, error),
        degree=degree,
        extrapolate=extrapolate,
    )


def moved(basis: Basis, moves: Array | None) -> Basis:
    """With each row's gaps stretched by `exp(moves)`."""
    if moves is None:
        return basis
    basis = for_each(basis, len(moves))
    return basis._replace(offsets=jax.vmap(stretch_gaps)(basis.offsets, moves))


def for_each(basis: Basis, rows: int) -> PyTree:
    if basis.batch_shape:
        return basis
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (rows, *leaf.shape)), basis)


def subdivided(knots: Numbers, parts: int) -> Numbers:
    """Rows of knots with each span cut into equal parts. A repeated knot is repeated no further."""
    gaps, fractions = np.diff(knots), np.arange(parts) / parts
    kept = np.any(gaps > 0, axis=0)[:, None] | (fractions == 0)
    return np.c_[(knots[:, :-1, None] + gaps[..., None] * fractions)[:, kept], knots[:, -1]]


def adapted(basis: Basis, rows: np.ndarray, n_interior: int) -> Numbers:
    """Knots near the quantiles of each row of offsets, or even ones where it has no spread."""
    lo, hi = np.asarray(basis.offsets, float)[:, [0, -1]].T
    rows = np.where(np.isfinite(rows), rows, np.nan)
    if basis.periodic:
        rows = np.c_[lo[:, None] + (rows - lo[:, None]) % (hi - lo)[:, None], lo, hi]
    knots = host_quantiles(rows, n_interior + 2)
    rounding = 64 * knots.shape[1] * np.finfo(basis.offsets.dtype).eps * abs(knots).max(axis=1)
    has_spread = np.fmax.reduce(rows, axis=1) - np.fmin.reduce(rows, axis=1) > rounding
    lo, hi = np.where(has_spread, knots[:, 0], lo), np.where(has_spread, knots[:, -1], hi)
    even = np.linspace(lo, hi, n_interior + 2, axis=1)
    return np.where(has_spread[:, None], knots + EVEN_SHARE * (even - knots), even)


def is_even(basis: Basis) -> bool:
    """Whether fixed knots are evenly spaced, to within their rounding."""
    knots = basis.offsets
    even = np.linspace(knots[..., 0], knots[..., -1], knots.shape[-1], axis=-1, dtype=float)
    return bool(
        (abs(knots - even) <= np.finfo(knots.dtype).eps * abs(even).max(-1, keepdims=True)).all()
    )
