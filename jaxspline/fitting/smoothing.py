"""`smoothing_spline`: the exact cubic smoothing spline."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.fitting.data import Columns, Data, Sample, clean
from jaxspline.fitting.fit import Fit, assemble_fit, raise_if_failed
from jaxspline.fitting.sites import from_sites, gaps_after, sorted_by_x, x_unit
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.polynomial.curve import PiecewisePolynomial, from_pieces
from jaxspline.polynomial.spans import find_piece
from jaxspline.solvers.smoother import Sites, Smoother
from jaxspline.support.arrays import (
    common_precision,
    frozen,
    frozen_unless,
    nan_unless,
    take,
)
from jaxspline.support.batching import batch_shape, map_batch_in_groups
from jaxspline.support.host import ArrayLike
from jaxspline.support.origin import Origin
from jaxspline.support.sorting import host_order
from jaxspline.support.status import first_fault


def smoothing_spline(
    x: ArrayLike,
    y: ArrayLike,
    *,
    lam: ArrayLike | str | None = None,
    df: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Fit:
    """Minimise `sum(w * (y - g(x))**2) + lam * integral(g''(t)**2)` over all smooth g.

    The answer is the natural cubic spline with a knot at every distinct x. It interpolates at
    lam = 0, is the least-squares line at lam = inf and goes on in straight lines outside the
    data. Time and memory are O(n).

    Args:
        x, y, lam, df, weights: as in `penalized_spline`.

    >>> fit = js.smoothing_spline([0, 1, 2], [0, 1, 0], lam=1 / 9)
    >>> [round(value, 3) for value in fit([0, 1, 2]).tolist()]
    [0.167, 0.667, 0.167]
    """
    columns = Columns.read(x, y, weights)
    origin, data = columns.with_own_origin()
    smoothness = Smoothness.read(lam, df, data.y.dtype)
    batch_shape(data=columns.batch_shape, **smoothness.shapes())
    fit = _fit_batch(origin, host_order(data.x.terms[0]), data, smoothness)
    raise_if_failed(fit.code, columns.on_host)
    return fit


@jax.jit
def _fit_batch(origin: Origin, order: Array | None, data: Data, smoothness: Smoothness) -> Fit:
    def one(origin: Origin, smoothness: Smoothness, *data: Any) -> Fit:
        sample = sorted_by_x(clean(Data(*data), origin), order)
        return smooth(origin, sample, smoothness, smoothness.lam_status())

    origin, data, smoothness = common_precision((origin, data, smoothness))
    own = [(origin, data.x.shape[:-1]), (smoothness, smoothness.shape)]
    return map_batch_in_groups(one, data.y.shape[-1], *own, *data.arguments())


def log_lam_unit(sample: Sample) -> Array:
    """The user's log lam less the solver's."""
    return 3 * jnp.log(x_unit(sample)) + jnp.log(sample.units.weight_scale)


def smoother_of(sample: Sample) -> Smoother:
    return Smoother.of(gaps_after(sample.x, x_unit(sample)), sample.y, sample.weights)


def smooth(origin: Origin, sample: Sample, smoothness: Smoothness, fault: Array) -> Fit:
    """Fit one curve to a sample in order. `fault` is the status so far."""
    status = first_fault((sample.status != 0, sample.status), (fault != 0, fault))
    sample, smoothness = frozen_unless(status == 0, (sample, smoothness))
    unit, log_unit = x_unit(sample), log_lam_unit(sample)
    solver = smoother_of(sample)
    log_lam = smoothness.resolve(solver, log_unit)
    cubics, summary, _ = solver.solve(log_lam)
    status = smoothness.final_status(status, solver.sizes, jnp.isfinite(summary.rss + summary.df))
    pieces = from_sites(sample.x, nan_unless(status == 0, cubics * sample.units.y_scale), unit)
    log_scale = 2 * (solver.sizes.least_df - 1) * jnp.log(unit)
    return assemble_fit(
        from_pieces(pieces, origin, sample.units.level),
        ChainPosterior(solver.sites.weights, solver.sites.log_balance, log_lam),
        summary._replace(log_det=summary.log_det + log_scale),
        solver.sizes,
        sample,
        smoothness.reported(log_lam, log_unit),
        status,
    )


class ChainPosterior(NamedTuple):
    """Enough to sweep again, which costs less than storing every message of every fit."""

    weights: Array
    log_balance: Array
    log_lam: Array

    def variance(self, curve: PiecewisePolynomial, x: Array, deriv: int) -> tuple[Array, Array]:
        knots, unit = curve.pieces.knots, frozen(curve.pieces.frame.scale)
        valid = jnp.isfinite(x) & jnp.isfinite(curve.pieces.coef[0, 0])
        x = jnp.where(valid, x, frozen(knots[0]))
        piece = find_piece(knots, x)
        before = jnp.where(piece > 0, x - take(knots, jnp.maximum(piece - 1, 0)), 0)
        after = jnp.where(
            piece < knots.size, take(knots, jnp.minimum(piece, knots.size - 1)) - x, 0
        )
        sites = Sites(gaps_after(knots, unit), self.weights, frozen(self.log_balance))
        variance = sites.variance(self.log_lam, piece, before / unit, after / unit, deriv)
        return nan_unless(valid, variance), unit
