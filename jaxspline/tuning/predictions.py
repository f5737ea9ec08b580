"""Predict each held-out observation from a fit that has not seen it.

Any model can be fitted again for each fold. Least squares has two quicker ways to the same numbers.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.data.sample import Sample
from jaxspline.fitters.method import Method
from jaxspline.fitters.on_basis import OnBasis
from jaxspline.likelihoods.irls import irls
from jaxspline.likelihoods.objective import Objective
from jaxspline.polynomial.powers import horner_by_piece
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.spans import Partition, Spans
from jaxspline.solvers.terms import Rows, TermSolver, motion_of
from jaxspline.solvers.triangle import Moments, Triangle
from jaxspline.support.status import Status, first_fault
from jaxspline.tuning.folds import HeldOut, Validation

# From a given lam to the predictions, measured from y's origin, and the status of their fits.
# Whatever does not depend on lam has been done already.
Predictor = Callable[[Smoothness], tuple[Array, Array]]
# Up to this many folds are fitted side by side. More go in turn, to bound the memory.
ABREAST = 10


def is_linear(model: Method, objective: Objective | None) -> bool:
    """Whether the fit at a given lam is linear in y."""
    return objective is None and model.is_linear


def predictor(
    model: Method,
    objective: Objective | None,
    sample: Sample,
    held_out: HeldOut,
    validation: Validation,
) -> Predictor:
    """Prepare to predict the held-out observations, in the quickest way that the model allows."""
    model = model.set_up()
    if is_linear(model, objective) and validation.singly:
        return _without_each_point(model, sample)
    if is_linear(model, objective) and isinstance(model, OnBasis):
        return _from_one_pass(model, sample, held_out, validation.count)
    return partial(_by_refitting, model, objective, sample, held_out, validation.count)


def _by_refitting(
    model: Method,
    objective: Objective | None,
    sample: Sample,
    held_out: HeldOut,
    count: int,
    smoothness: Smoothness,
) -> tuple[Array, Array]:
    def fitted_to(rows: Sample) -> tuple[Array, Array]:
        if objective:
            outcome = irls(model.for_irls(rows), objective, rows, smoothness)[0]
        else:
            outcome = model.solve(rows, smoothness, first_fault())[0]
        level = outcome.curve.level.above(sample.units.origin)
        return model.values(outcome, held_out.columns) + level, outcome.status

    def without(fold: Array) -> tuple[Array, Array]:
        held = held_out.fold == fold
        weights = jnp.where(held, jnp.zeros_like(sample.weights), sample.weights)
        rest = sample._replace(weights=weights, n=weights.astype(bool).sum(dtype=float))
        values, status = fitted_to(rest)
        status = jnp.where(status == Status.NO_EVENTS, Status.FOLD_HAS_ALL_EVENTS, status)
        scored = held & (held_out.weights > 0)
        return jnp.where(scored, values, 0), jnp.where(scored.any(), status, 0)

    if held_out.fold is None:
        return fitted_to(sample)
    folds = jnp.arange(count, dtype=jnp.int32)
    if count <= ABREAST:
        values, statuses = jax.vmap(without)(folds)
        return values.sum(axis=0), statuses.max()

    def add(total: Array, fold: Array) -> tuple[Array, Array]:
        values, status = jax.checkpoint(without)(fold)
        return total + values, status

    values, statuses = lax.scan(add, jnp.zeros_like(held_out.y), folds)
    return values, statuses.max()


def _without_each_point(model: Method, sample: Sample) -> Predictor:
    """Leave-one-out errors follow from the fit to all points (Allen 1974)."""
    posed = model.pose(sample, Smoothness("default", jnp.zeros(())), first_fault())
    solver = model.solver(posed.sample)

    def predict(smoothness: Smoothness) -> tuple[Array, Array]:
        values = model.left_out(solver, smoothness.given_to_solver(posed.log_unit))
        return sample.units.centre + sample.units.y_scale * values, first_fault()

    return predict


def _from_one_pass(model: OnBasis, sample: Sample, held_out: HeldOut, count: int) -> Predictor:
    """On one basis, a single pass over the data gives the triangle of every training set."""
    terms, units = model.ready, sample.units
    lookup, log_unit = terms.smooths[0].lookup, model.log_unit(sample)
    design = Spans.of(lookup, sample.given.columns[0], sample.present)
    folds = None if held_out.fold is None else Partition(held_out.fold, count)
    rows, moved = Rows(design, sample.response), motion_of(terms)

    def solver_of(triangle: Triangle, change: Moments) -> TermSolver:
        return TermSolver.of(triangle, terms, sample.n, model.precision)._replace(change=change)

    def curve(solver: TermSolver, log_lam: Array) -> Array:
        return lookup.combine(solver._replace(moved=moved).solve(log_lam).coef)

    reduced = rows.reduce(sample.given.like, folds), rows.change(model.basis.size, folds)
    solvers = (jax.vmap(solver_of) if folds else solver_of)(*reduced)

    def predict(smoothness: Smoothness) -> tuple[Array, Array]:
        log_lam = smoothness.given_to_solver(log_unit)
        if folds is None:
            piece, t = Spans.of(lookup, held_out.columns[0], held_out.weights > 0).place()
            table = curve(solvers, log_lam)
        else:
            curves, (piece, t) = jax.vmap(curve, (0, None))(solvers, log_lam), design.place()
            piece += curves.shape[1] * jnp.minimum(folds.fold, count - 1)
            table = lax.collapse(curves, 0, 2)
        return units.centre + units.y_scale * horner_by_piece(table, piece, t), first_fault()

    return predict
