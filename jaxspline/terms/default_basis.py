"""Bases placed by the data. Their size does not depend on n, so absent rows change nothing."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases import knots as placing
from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.penalties import Penalty
from jaxspline.data.origin import Origin
from jaxspline.data.rows import along_axis, usable_rows
from jaxspline.data.sample import Data
from jaxspline.support.batching import Shape
from jaxspline.support.compiling import compiled
from jaxspline.support.groups import map_in_groups
from jaxspline.support.types import EitherArray, Numbers

DEFAULT_SPANS = 37
# An x is a stray if it lies this many times as far beyond the outer deciles as they do apart.
_STRAY = 10


class Placement(NamedTuple):
    """How many knots a column gets, and whether they are evenly spaced or at its quantiles."""

    knots: placing.Count
    even: bool = False


def default_basis(origin: Origin, data: Data, penalty: Penalty, spans: int) -> Basis:
    even = penalty.kind == "difference"  # differences measure roughness only on even knots
    (knots,) = place_knots(data, [Placement(spans + 1, even)])
    return bsplines_on(origin, knots, 3 if even else max(3, penalty.order))


def bsplines_on(origin: Origin, offsets: Numbers, degree: int) -> Basis:
    if np.shape(origin.high) != offsets.shape[:-1]:
        origin = jax.tree.map(lambda part: np.broadcast_to(part, offsets.shape[:-1]), origin)
    return BSplineBasis._assemble(
        offsets=offsets, origin=origin, degree=degree, extrapolate="linear"
    )


def place_knots(data: Data, placements: Sequence[Placement | None]) -> list[EitherArray]:
    """Knots among the x in use, as offsets from their origin, for each column that wants any."""
    columns, y, weights = tuple(x.terms[0] for x in data.columns), data.y, data.weights
    if any(isinstance(part, jax.Array) for part in (*columns, y, weights)):
        return _knots_on_device(columns, y, weights, data.grid, tuple(placements))
    knots = _knots(columns, y, weights, grid=data.grid, placements=placements, xp=np)
    return jax.tree.map(lambda own: own.astype(data.precision), knots)


def _knots(
    columns: Sequence[Numbers],
    y: Numbers,
    weights: Numbers | None,
    *,
    grid: Shape,
    placements: Sequence[Placement | None],
    xp: ModuleType,
) -> list[Numbers | None]:
    usable = usable_rows(columns, y, weights, grid, xp)
    return [
        placement and _among(x, along_axis(usable, grid, column), placement, xp)
        for column, (x, placement) in enumerate(zip(columns, placements, strict=True))
    ]


def _among(x: Numbers, used: Numbers, placement: Placement, xp: ModuleType) -> Numbers:
    first = (0,) * (used.ndim - 1)
    if xp is np and first and used.size and x.ndim == 1 and (used == used[first]).all():
        knots = _among(x, used[first], placement, np)
        return np.broadcast_to(knots, used.shape[:-1] + knots.shape)
    x, (count, even) = xp.where(used, xp.broadcast_to(x, used.shape), np.nan), placement
    quantiles = placing.host_quantiles if xp is np else placing.quantiles
    if not even or count == 2:
        return quantiles(x, count)
    # Even knots cover the bulk of x, and the end spans reach out to any strays.
    lo, low, *_, high, hi = xp.moveaxis(quantiles(x, 11)[..., None], -2, 0)
    reach = _STRAY * (high - low)
    ends = quantiles(xp.where((x >= low - reach) & (x <= high + reach), x, np.nan), 2)
    knots = placing.spread(ends[..., 0], ends[..., 1], xp.linspace(0, 1, count, dtype=x.dtype), xp)
    return xp.concatenate([lo, knots[..., 1:-1], hi], axis=-1)


@partial(compiled, static_argnums=(3, 4))
def _knots_on_device(
    columns: tuple[Array, ...],
    y: Array,
    weights: Array | None,
    grid: Shape,
    placements: tuple[Placement | None, ...],
) -> list[Numbers | None]:
    return map_in_groups(
        partial(_knots, grid=grid, placements=placements, xp=jnp),
        y.shape[-1],
        (columns, columns[0].shape[:-1]),
        *((part, () if part is None else part.shape[:-1]) for part in (y, weights)),
    )
