"""The search over several lam: Newton's method in their logarithms (Wood 2011)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.selection.choice import Choice
from jaxspline.selection.criteria import CLEAR_GAIN, GCV_GUARD, REML_GUARD, Criterion, guard
from jaxspline.solvers.expansion import Expansion
from jaxspline.solvers.penalized import System
from jaxspline.solvers.summary import Sizes
from jaxspline.support import dense
from jaxspline.support.arrays import either, matmul, safe_divide
from jaxspline.support.devices import varying_like
from jaxspline.support.float64 import EPSILON

FULL_STEPS = 40
# The longest step, and that of a term that is all but a line and on its way there.
STRIDE, LEAP = 3.0, 10.0
# This far below the balance, in log lam, a term keeps most of its roughest mode.
PROBE = 3.0


def _range(system: System) -> tuple[Array, Array, Array]:
    """The least and the greatest log lam worth trying, and one to start from.

    That is on the rough side, since from the smooth side a wave looks like noise about a line. At
    the lam that balances data and penalty, about half of a smooth's df are left.
    """
    weight, stiffness = (system.design**2).sum(axis=0)[None, :], system.stiffness
    smoothest = jnp.log(safe_divide(weight, stiffness).sum(axis=1))
    lo = jnp.maximum(system.log_floor - 0.2 * math.log(EPSILON), system.log_least)
    hi = jnp.maximum(smoothest, lo) - 0.55 * math.log(EPSILON)
    modes = (stiffness > 0).sum(axis=1, dtype=float)
    affordable = system.sizes.n / (4 * len(lo))
    start = system.log_balance + 4 * jnp.log(jnp.maximum(modes / (2 * affordable), 1))
    return lo, hi, jnp.clip(start, lo, jnp.maximum(smoothest, lo))


class _Point(NamedTuple):
    log_lam: Array
    # Half the criterion's, which is on the scale of a log-likelihood.
    score: Array
    step: Array
    penalized_df: Array
    # The share by which the criterion's slope counts each of those df more than the score's does.
    excess: Array
    # The largest, among the lam that are free to move.
    slope: Array
    # The GCV score, and what a unit step to the rough side promises to take off it.
    gcv: Array
    promise: Array


class _Search(NamedTuple):
    best: _Point
    visits: Array
    # The default follows REML, and then GCV if that has promised a clear gain at some lam.
    predictive: Array
    rival: Array
    rival_gcv: Array


def choose(criterion: Criterion, system: System, previous: Array | None) -> Choice:
    """The best log lams, starting from any previous ones that are not NaN."""
    sizes, (lo, hi, start) = system.sizes, _range(system)
    # Before it starts, the default has GCV look for cycles that only the roughest fits show.
    probe, probes = system.log_balance - PROBE, jnp.asarray(criterion.name == "default")
    if previous is not None:
        start = jnp.where(jnp.isnan(previous), start, previous)
        probes &= jnp.isnan(previous).all()
    acts = matmul(system.stiffness, (system.design**2).sum(axis=0)) > 0
    # With no more observations than that, every lam has the same score.
    moot = ~acts | (sizes.n <= sizes.null_dimension + 1)

    def visit(log_lam: Array, predictive: Array) -> _Point:
        fit = Expansion.of(system, log_lam)
        slope, curvature, score, excess, gcv, gcv_slope = _local(criterion, fit, sizes, predictive)
        held = moot | ((log_lam <= lo) & (slope > 0)) | ((log_lam >= hi) & (slope < 0))
        step = _newton_step(slope, curvature, held, fit.penalized_df)
        step = jnp.clip(log_lam + step, lo, hi) - log_lam
        steepest, promise = jnp.where(held, 0, abs(slope)).max(), jnp.maximum(gcv_slope, 0).sum()
        return _Point(log_lam, score, step, fit.penalized_df, excess, steepest, gcv, promise)

    def improve(search: _Search) -> _Search:
        best, count = search[:2]
        log_lam = jnp.where(count < 0, probe, best.log_lam + best.step)
        trial = visit(jnp.clip(log_lam, lo, hi), search.predictive)
        df = best.penalized_df, trial.penalized_df
        excess = (best.excess + trial.excess) / 2 * safe_divide(df[0] * df[1], df[0] + df[1])
        rise = trial.score - best.score - (excess * best.step).sum()
        noise = 1e3 * EPSILON * (abs(best.score) + sizes.n + len(system.aliased))
        better = (count == 0) | (count > 0) & (rise <= noise)
        # Where rounding blurs the scores the steps could go on for ever, so in the end they shrink.
        reach = LEAP * 0.8 ** jnp.maximum(count - FULL_STEPS, 0).astype(lo.dtype)
        trial = trial._replace(step=jnp.clip(trial.step, -reach, reach))
        best = either(better, trial, best._replace(step=best.step / 3))
        search = search._replace(best=best, visits=count + 1)
        return _with_rival(search, trial, sizes) if criterion.name == "default" else search

    zero, zeros = jnp.zeros_like(sizes.n), jnp.zeros_like(start)
    first = _Point(jnp.where(moot, hi, start), zero, zeros, zeros, zeros, zero, zero, zero)
    search = _Search(first, -probes.astype(jnp.int32), jnp.asarray(False), zeros, zero + jnp.inf)
    best, count, predictive, *_ = lax.while_loop(_unfinished, improve, varying_like(search, system))
    log_lam = best.log_lam + best.step
    converged = (count <= FULL_STEPS) | (best.slope < 1)
    flat, interior = log_lam > hi - 1e-3, (log_lam > lo + 1e-3) & (log_lam <= hi - 1e-3)
    return Choice(jnp.where(flat, jnp.inf, log_lam), interior, converged, predictive)


def _unfinished(search: _Search) -> Array:
    return (search.visits <= 0) | (abs(search.best.step).max() > EPSILON**0.28)


def _local(
    criterion: Criterion, fit: Expansion, sizes: Sizes, predictive: Array
) -> tuple[Array, ...]:
    """The slope and the curvature, then the score, the excess, and GCV's score and slope."""
    predictive = {"reml": False, "gcv": True}.get(criterion.name, predictive)  # type: ignore[assignment]

    def scores(step: Array) -> Array:
        summary = fit.summary(step)
        both = criterion.reml(summary, sizes), criterion.gcv(summary, sizes)
        return jnp.stack([*both, summary.log_det, summary.df])

    def slope(step: Array) -> tuple[Array, tuple[Array, ...]]:
        (reml, gcv, by_log_det, _), found = jax.jacfwd(lambda at: (scores(at),) * 2, has_aux=True)(
            step
        )
        excess = jnp.zeros_like(step)
        if criterion.is_laplace:
            excess += jnp.where(predictive, 0, criterion.correction - 1)
        if criterion.name == "default":
            push = jnp.where(predictive, GCV_GUARD, REML_GUARD) * guard(found[3], sizes)
            excess += safe_divide(push, found[3] - sizes.null_dimension)
        value = (jnp.where(predictive, gcv, reml) + excess * by_log_det) / 2
        return value, (value, jnp.where(predictive, found[1], found[0]) / 2, excess, found[1], gcv)

    curvature, (value, *rest) = jax.jacfwd(slope, has_aux=True)(jnp.zeros(len(fit.shares)))
    return value, curvature, *rest


def _with_rival(search: _Search, trial: _Point, sizes: Sizes) -> _Search:
    """Note the most promising point for GCV, and start again there if REML ends clearly worse."""
    best, df = search.best, trial.penalized_df.sum()
    # GCV is the less steady, the fewer residuals it has.
    spare = jnp.maximum(sizes.n - sizes.null_dimension - df, 1)
    hope = trial.gcv - trial.promise + (CLEAR_GAIN + 2 * jnp.sqrt(df)) * sizes.n / spare
    leads = hope < search.rival_gcv
    rival, least = either(leads, (trial.log_lam, hope), (search.rival, search.rival_gcv))
    again = ~_unfinished(search) & ~search.predictive & (least < best.gcv)
    fresh = best._replace(log_lam=rival, step=0 * rival), jnp.int32(0), again
    return _Search(*either(again, fresh, search[:3]), rival, least)


def _newton_step(slope: Array, curvature: Array, held: Array, penalized_df: Array) -> Array:
    """Downhill even where the score is not convex."""
    own = jnp.diagonal(curvature)
    scale = jnp.where(
        held, 0, safe_divide(1.0, jnp.sqrt(jnp.maximum(abs(own), abs(slope) / STRIDE)))
    )
    values, vectors = dense.eigen(jnp.nan_to_num(scale[:, None] * curvature * scale[None, :]))
    step = -scale * matmul(vectors, matmul(scale * slope, vectors) / jnp.maximum(abs(values), 0.05))
    # Next to a line the score is a parabola in 1 / lam, on which steps in log lam would crawl.
    stiff = penalized_df < 0.3
    shrink = jnp.where(step < 0.5, (1 - 2 * step) / (1 - step), 0)
    towards_line = jnp.minimum(-jnp.log(jnp.maximum(shrink, 0)), LEAP)
    stiff_step = jnp.where(slope < 0, towards_line, jnp.where(own < 0, -STRIDE, step))
    step /= jnp.maximum(jnp.where(stiff, 0, abs(step)).max() / STRIDE, 1)
    return jnp.where(
        stiff & ~held & (step * slope < 0),
        jnp.maximum(stiff_step, -STRIDE),
        jnp.clip(step, -STRIDE, STRIDE),
    )
