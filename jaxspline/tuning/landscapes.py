"""The landscapes of a descent: one curve's held-out loss, or the mean of a batch's."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxspline.data.origin import Origin
from jaxspline.fitters.batches import fit_curves
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.method import Method
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support import dense
from jaxspline.support.arrays import nan_unless, stop_gradient_unless
from jaxspline.support.batching import mean_over_curves
from jaxspline.support.compiling import compiled
from jaxspline.support.devices import gathered
from jaxspline.support.status import Status, first_fault
from jaxspline.tuning.descent import Descent, Landscape, Point
from jaxspline.tuning.folds import ValidationSet
from jaxspline.tuning.predictions import is_linear
from jaxspline.tuning.task import Problem, Scored, Task


def of_curve(problem: Problem, descent: Descent) -> Landscape:
    """The loss of one curve, as a function of its own lam and knots."""
    moves_knots = any(descent.learns_knots)
    fixed = None if moves_knots or descent.downstream else problem.predictor(problem.model)

    def landscape(point: Point) -> Scored:
        model, smoothness = (
            model_at(problem.model, descent, point),
            Smoothness.of_logs(point.log_lam),
        )
        if descent.downstream:
            fit = model.fit(problem.sample, smoothness, problem.objective)
            return _by_objective(problem.task, descent.downstream, fit)
        return problem.scored(*(fixed or problem.predictor(model))(smoothness))

    return landscape


def of_batch(task: Task, descent: Descent, sound: Array | None) -> Landscape:
    """The mean loss of curves that descend together. Those whose data are at fault do not count.

    Args:
        sound: which curves had a loss at the start, if their folds' fits can fail. Only they count.
    """

    def one(problem: Problem, sound: Array | None) -> tuple[Scored, Array]:
        counts = (problem.status == 0) & (True if sound is None else sound)
        model, smoothness = stop_gradient_unless(counts, (problem.model, problem.smoothness))
        scored = problem._replace(model=model, smoothness=smoothness).at_given_lam()
        if not can_fail(problem.task):  # this estimate is one that `condensed` leaves as it is
            scored = scored._replace(chance=scored.loss * (problem.share**2).sum())
        return scored, counts

    def landscape(point: Point) -> Scored:
        model, smoothness = model_at(task.model, descent, point), Smoothness.of_logs(point.log_lam)
        if descent.downstream:
            fit = fit_curves(model, task.data, smoothness, task.objective)
            return _by_objective(task, descent.downstream, fit)
        moved = task._replace(model=model, smoothness=smoothness)
        scored, counts = gathered(moved.map(one, (sound, () if sound is None else sound.shape)))
        status = jnp.where(counts | ~counts.any(), scored.status, 0).max()
        loss, chance = nan_unless(status == 0, [mean_over_curves(a, counts) for a in scored[:2]])
        return Scored(loss, chance, status)

    return landscape


def can_fail(task: Task) -> bool:
    """Whether sound data may have no held-out loss, which plain least squares rules out."""
    return bool(task.score) or not is_linear(task.model, task.objective)


def model_at(model: Method, descent: Descent, point: Point) -> Method:
    return model.with_knots(point.knots) if any(descent.learns_knots) else model


def _by_objective(task: Task, objective: Callable[[Fit], Array], fit: Fit) -> Scored:
    value = task.call(objective, fit)
    if value.shape:
        raise ValueError(f"objective must return one number, found shape {value.shape}.")
    fault = fit.status.min()  # which is OK unless every curve has failed
    status = first_fault((jnp.isnan(value), jnp.where(fault != 0, fault, Status.BAD_LOSS)))
    return Scored(value, jnp.zeros(()), status)


def condensed(task: Task, descent: Descent) -> Task:
    """As few curves as have the same mean loss, where many differ in nothing but y.

    Held-out errors are then the same linear function of each y, so their mean square depends on
    the batch only through Y'Y. The rows of R, in Y = QR, have that too and are no more than n.
    """
    data, validation = task.data, task.validation
    alike = bool(data.gaps_alike) and not any(shape for _, shape in validation.arguments())
    alike &= descent.joint_lam and (descent.shared_knots or not any(descent.learns_knots))
    squared = not (can_fail(task) or descent.downstream)
    many = task.batch_shape == data.y.shape[:-1] and math.prod(task.batch_shape) > data.y.shape[-1]
    if (
        not (alike and squared and many)
        or task.model.batch_shape
        or isinstance(validation, ValidationSet)
    ):
        return task
    y = _triangle(data.y, task.model.is_levelled)
    level = Origin.zero(y.shape[:-1], data.level.high.dtype)
    return task._replace(data=data._replace(y=y, level=level))


@compiled
def _triangle(y: Array, centred: bool) -> Array:
    rows = y.reshape(-1, y.shape[-1]).astype(float)
    rows -= jnp.where(centred, jnp.nanmean(rows, axis=1, keepdims=True), 0)
    present = ~jnp.isnan(rows[:1])
    triangle = dense.upper_triangle(jnp.where(present, rows, 0))
    return nan_unless(present, triangle * math.sqrt(len(triangle) / len(rows)))
