"""Knots that no optimiser can touch, because they are text in a pytree's structure."""

import functools
import json
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.knots import stretch_gaps
from jaxspline.bases.natural import NaturalBasis
from jaxspline.bases.periodic import PeriodicBasis
from jaxspline.bases.spline import check_basis
from jaxspline.bases.truncated import TruncatedPowerBasis
from jaxspline.support.arrays import is_traced
from jaxspline.support.origin import Origin
from jaxspline.support.status import Status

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


def for_each(basis: Basis, rows: int) -> Any:
    if basis.batch_shape:
        return basis
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (rows, *leaf.shape)), basis)


def is_even(basis: Basis) -> bool:
    """Whether fixed knots are evenly spaced, to within their rounding."""
    knots = basis.offsets
    even = np.linspace(knots[..., 0], knots[..., -1], knots.shape[-1], axis=-1, dtype=float)
    return bool(
        (abs(knots - even) <= np.finfo(knots.dtype).eps * abs(even).max(-1, keepdims=True)).all()
    )
