"""Bases placed by the data. Their size does not depend on n, so absent rows change nothing."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspline.bases import knots as placing
from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.penalties import Penalty
from jaxspline.fitting.data import Data, usable_rows
from jaxspline.support.groups import map_in_groups
from jaxspline.support.origin import Origin

DEFAULT_KNOTS = 38


def default_basis(origin: Origin, data: Data, penalty: Penalty) -> Basis:
    if penalty.kind == "difference":  # differences measure roughness only on even knots
        return bsplines_on(origin, place_knots(data, DEFAULT_KNOTS, even=True), 3)
    return bsplines_on(origin, quantiles_of_data(data, DEFAULT_KNOTS), max(3, penalty.order))


def bsplines_on(origin: Origin, offsets: Any, degree: int) -> Basis:
    if np.shape(origin.high) != offsets.shape[:-1]:
        origin = jax.tree.map(lambda part: np.broadcast_to(part, offsets.shape[:-1]), origin)
    return BSplineBasis._assemble(
        offsets=offsets, origin=origin, degree=degree, extrapolate="linear"
    )


def quantiles_of_data(data: Data, count: placing.Count) -> Any:
    """Knots at the quantiles of the x in use, as offsets from its origin."""
    return place_knots(data, count, even=False)


def place_knots(data: Data, count: placing.Count, even: bool) -> Any:
    columns = (data.x.terms[0], data.y, data.weights)
    if all(part is None or isinstance(part, np.ndarray) for part in columns):
        return _knots(*columns, count=count, even=even, xp=np).astype(data.y.dtype)
    return _knots_on_device(*columns, count=count, even=even)


def _knots(x: Any, y: Any, weights: Any, *, count: Any, even: bool, xp: Any) -> Any:
    usable = usable_rows(x, y, weights, xp)
    first = (0,) * (usable.ndim - 1)
    if xp is np and first and usable.size and x.ndim == 1 and (usable == usable[first]).all():
        knots = _knots(np.where(usable[first], x, np.nan), x, None, count=count, even=even, xp=np)
        return np.broadcast_to(knots, usable.shape[:-1] + knots.shape)
    x = xp.where(usable, xp.broadcast_to(x, usable.shape), np.nan)
    knots = (placing.host_quantiles if xp is np else placing.quantiles)(x, 2 if even else count)
    if not even:
        return knots
    return placing.spread(knots[..., 0], knots[..., 1], xp.linspace(0, 1, count, dtype=x.dtype), xp)


@partial(jax.jit, static_argnames=("count", "even"))
def _knots_on_device(*columns: Any, count: placing.Count, even: bool) -> Any:
    rows = [(part, () if part is None else part.shape[:-1]) for part in columns]
    return map_in_groups(
        partial(_knots, count=count, even=even, xp=jnp), columns[0].shape[-1], *rows
    )
