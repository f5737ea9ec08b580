"""The search over several lam: Newton's method in their logarithms."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.fitting import criteria
from jaxspline.fitting.search import stationary
from jaxspline.solvers import dense
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.solvers.terms import Expansion, TermSolver
from jaxspline.support.arrays import divide, epsilon, matmul
from jaxspline.support.devices import varying_like

FULL_STEPS = 40
# The longest step, and that of a term that is all but a line and on its way there.
STRIDE, LEAP = 3.0, 10.0


class Choice(NamedTuple):
    # inf where the term is best without its penalized part.
    log_lam: Array
    interior: Array
    converged: Array
    # Within the tolerance of that lam.
    fit: Expansion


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


def first_guess(solver: TermSolver) -> Array:
    """On the rough side, since from the smooth side a wave looks like noise about a line."""
    halving, (lo, hi) = solver.halving(), solver.log_range()
    grid = jnp.linspace(lo, hi + 3, 32)
    df = jnp.nansum(jax.nn.sigmoid(halving[None] - grid[:, :, None]), axis=-1)
    modes = jnp.isfinite(halving).sum(axis=1, dtype=lo.dtype)
    wanted = jnp.minimum(modes / 2, solver.n / (4 * len(lo)))
    return jnp.take_along_axis(grid, jnp.argmin(abs(df - wanted[None]), axis=0)[None], axis=0)[0]


class _Point(NamedTuple):
    log_lam: Array
    score: Array
    step: Array
    fit: Expansion
    # The largest, among the lam that are free to move.
    slope: Array


def minimise(criterion: str, solver: TermSolver, known: Array, start: Array) -> Choice:
    """The solver must be a constant to derivatives."""
    sizes, tiny = solver.sizes, epsilon(start)
    (lo, hi), acts = solver.log_range(), jnp.isfinite(solver.halving()).any(axis=1)
    lo, hi = lo + 0.4 * math.log(tiny), hi - 0.55 * math.log(tiny)
    share = _determinant_weights(criterion, known)
    # With no more observations than that, every lam has the same score.
    moot = ~acts | (sizes.n <= sizes.least_df + 1)

    def visit(log_lam: Array) -> _Point:
        fit = solver.expand(log_lam)

        def score(step: Array) -> Array:
            summary = fit.summary(step)
            if criterion == "laplace":
                summary = summary._replace(log_det=fit.summary(share * step).log_det)
            return _score(criterion, summary, sizes, known)

        zero = jnp.zeros_like(log_lam)
        slope, curvature = jax.grad(score)(zero), jax.hessian(score)(zero)
        held = moot | ((log_lam <= lo) & (slope > 0)) | ((log_lam >= hi) & (slope < 0))
        step = _newton_step(slope, curvature, held, fit.penalized_df)
        step = jnp.clip(log_lam + step, lo, hi) - log_lam
        return _Point(
            log_lam,
            _score(criterion, fit.centre, sizes, known),
            step,
            fit,
            jnp.where(held, 0, abs(slope)).max(),
        )

    def improve(state: tuple[_Point, Array]) -> tuple[_Point, Array]:
        best, count = state
        trial = visit(jnp.clip(best.log_lam + best.step, lo, hi))
        df = best.fit.penalized_df, trial.fit.penalized_df
        rise = (
            trial.score
            - best.score
            + ((1 - share) * divide(df[0] * df[1], df[0] + df[1]) * best.step).sum()
        )
        noise = 16 * tiny * (abs(best.score) + sizes.n + len(solver.idle))
        better = (count == 0) | (rise <= noise)
        # Where rounding blurs the scores the steps could go on for ever, so in the end they shrink.
        reach = LEAP * 0.8 ** jnp.maximum(count - FULL_STEPS, 0).astype(lo.dtype)
        trial = trial._replace(step=jnp.clip(trial.step, -reach, reach))
        shorter = best._replace(step=best.step / 3)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), trial, shorter), count + 1

    def unfinished(state: tuple[_Point, Array]) -> Array:
        best, count = state
        return (count == 0) | (abs(best.step).max() > tiny**0.28)

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(solver.expand, start))
    first = _Point(
        jnp.where(moot, hi, start),
        jnp.zeros_like(sizes.n),
        jnp.zeros_like(start),
        empty,
        jnp.zeros_like(sizes.n),
    )
    best, count = lax.while_loop(unfinished, improve, varying_like((first, jnp.int32(0)), solver))
    log_lam = best.log_lam + best.step
    converged = (count <= FULL_STEPS) | (best.slope < 1)
    flat, interior = log_lam > hi - 1e-3, (log_lam > lo + 1e-3) & (log_lam <= hi - 1e-3)
    return Choice(jnp.where(flat, jnp.inf, log_lam), interior, converged, best.fit)


def _newton_step(slope: Array, curvature: Array, held: Array, penalized_df: Array) -> Array:
    """Downhill even where the score is not convex."""
    own = jnp.diagonal(curvature)
    scale = jnp.where(held, 0, divide(1.0, jnp.sqrt(jnp.maximum(abs(own), abs(slope) / STRIDE))))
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


def with_derivatives(criterion: str, choice: Choice, solver: TermSolver, known: Array) -> Array:
    """The chosen log lam, as a function of all that the solver depends on."""

    def slope(log_lam: Array, inputs: Any) -> Array:
        solver, known = inputs

        def parts(log_lam: Array) -> Array:
            summary = solver.solve(log_lam).summary
            return jnp.stack([_score(criterion, summary, solver.sizes, known), summary.log_det / 2])

        if criterion != "laplace":
            return jax.grad(lambda log_lam: parts(log_lam)[0])(log_lam)
        of_score, of_determinant = jax.jacrev(parts)(log_lam)
        return of_score + (_determinant_weights(criterion, known) - 1) * of_determinant

    return stationary(slope, choice.log_lam, choice.interior, (solver, known))
