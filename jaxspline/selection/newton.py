"""The search over several lam: Newton's method in their logarithms (Wood 2011)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.selection import criteria
from jaxspline.selection.choice import Choice
from jaxspline.solvers.expansion import Expansion
from jaxspline.solvers.penalized import System
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support import dense
from jaxspline.support.arrays import matmul, safe_divide
from jaxspline.support.devices import varying_like
from jaxspline.support.float64 import EPSILON

FULL_STEPS = 40
# The longest step, and that of a term that is all but a line and on its way there.
STRIDE, LEAP = 3.0, 10.0


def _score(criterion: str, summary: Summary, sizes: Sizes, known: Array) -> Array:
    """On the scale of a log-likelihood."""
    if criterion == "laplace":
        return criteria.laplace(summary, known.mean())
    if criterion == "gcv":
        return sizes.n / 2 * criteria.log_gcv(summary, sizes)
    return criteria.reml(summary, sizes)


def _determinant_weights(criterion: str, known: Array) -> Array:
    """Each lam sees a known variance of its own, which weighs the determinant's slope in it."""
    return known / known.mean() if criterion == "laplace" else jnp.ones_like(known)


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
    score: Array
    step: Array
    penalized_df: Array
    # The largest, among the lam that are free to move.
    slope: Array


def choose(criterion: str, system: System, known: Array, previous: Array | None) -> Choice:
    """The best log lams, starting from any previous ones that are not NaN."""
    sizes, (lo, hi, start) = system.sizes, _range(system)
    if previous is not None:
        start = jnp.where(jnp.isnan(previous), start, previous)
    acts = matmul(system.stiffness, (system.design**2).sum(axis=0)) > 0
    share = _determinant_weights(criterion, known)
    # With no more observations than that, every lam has the same score.
    moot = ~acts | (sizes.n <= sizes.null_dimension + 1)

    def visit(log_lam: Array) -> _Point:
        fit = Expansion.of(system, log_lam)

        def score(step: Array) -> Array:
            summary = fit.summary(step)
            if criterion == "laplace":
                summary = summary._replace(log_det=fit.summary(share * step).log_det)
            return _score(criterion, summary, sizes, known)

        zero = jnp.zeros_like(log_lam)
        curvature, slope = jax.jacfwd(lambda at: (jax.grad(score)(at),) * 2, has_aux=True)(zero)
        held = moot | ((log_lam <= lo) & (slope > 0)) | ((log_lam >= hi) & (slope < 0))
        step = _newton_step(slope, curvature, held, fit.penalized_df)
        step = jnp.clip(log_lam + step, lo, hi) - log_lam
        return _Point(
            log_lam,
            _score(criterion, fit.centre, sizes, known),
            step,
            fit.penalized_df,
            jnp.where(held, 0, abs(slope)).max(),
        )

    def improve(state: tuple[_Point, Array]) -> tuple[_Point, Array]:
        best, count = state
        trial = visit(jnp.clip(best.log_lam + best.step, lo, hi))
        df = best.penalized_df, trial.penalized_df
        rise = (
            trial.score
            - best.score
            + ((1 - share) * safe_divide(df[0] * df[1], df[0] + df[1]) * best.step).sum()
        )
        noise = 1e3 * EPSILON * (abs(best.score) + sizes.n + len(system.aliased))
        better = (count == 0) | (rise <= noise)
        # Where rounding blurs the scores the steps could go on for ever, so in the end they shrink.
        reach = LEAP * 0.8 ** jnp.maximum(count - FULL_STEPS, 0).astype(lo.dtype)
        trial = trial._replace(step=jnp.clip(trial.step, -reach, reach))
        shorter = best._replace(step=best.step / 3)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), trial, shorter), count + 1

    def unfinished(state: tuple[_Point, Array]) -> Array:
        best, count = state
        return (count == 0) | (abs(best.step).max() > EPSILON**0.28)

    first = _Point(
        jnp.where(moot, hi, start),
        jnp.zeros_like(sizes.n),
        jnp.zeros_like(start),
        jnp.zeros_like(start),
        jnp.zeros_like(sizes.n),
    )
    best, count = lax.while_loop(unfinished, improve, varying_like((first, jnp.int32(0)), system))
    log_lam = best.log_lam + best.step
    converged = (count <= FULL_STEPS) | (best.slope < 1)
    flat, interior = log_lam > hi - 1e-3, (log_lam > lo + 1e-3) & (log_lam <= hi - 1e-3)
    return Choice(jnp.where(flat, jnp.inf, log_lam), interior, converged)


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
