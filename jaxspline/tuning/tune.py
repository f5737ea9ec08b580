"""`tune`: gradient descent on held-out loss, in lam and the knots."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import optax
lazy from tqdm.auto import tqdm

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tensor import AdditiveBasis
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.origin import Origin
from jaxspline.fitters.batches import fit_curves
from jaxspline.fitters.fit import Fit, as_given
from jaxspline.fitters.method import Method
from jaxspline.likelihoods.losses import Tilted
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import nan_unless
from jaxspline.support.batching import map_batch
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.compiling import FEW_NUMBERS, compiled, under_trace
from jaxspline.support.float64 import as_precision, in_float64
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import EitherArray
from jaxspline.tuning import landscapes
from jaxspline.tuning.descent import Descent, Point, Start, State
from jaxspline.tuning.results import History, Tuned
from jaxspline.tuning.starts import has_own_lam, searchable, starts
from jaxspline.tuning.task import Bases, Problem, Score, Task, read_task

# A progress bar moves in this many strides.
STRIDES = 20


def tune(
    x: ArrayLike,
    y: ArrayLike,
    basis: Bases = None,
    *,
    loss: str | Tilted = "squared",
    family: str = "gaussian",
    score: Score | None = None,
    joint_lam: bool = False,
    shared_knots: bool = False,
    lam: ArrayLike | str | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    dispersion: ArrayLike | None = None,
    shape: str | None = None,
    validation: object = 5,
    learn: Sequence[str] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 200,
    key: Array | None = None,
    penalty: str = "derivative",
    order: int = 2,
    objective: Callable[[Fit], Array] | None = None,
    progress: bool = False,
) -> Tuned:
    """Learn lam, the interior knots or both by gradient descent on `validation_loss`.

    The knots stay in order, the ends stay put and a repeated knot stays repeated. A second descent
    starts from knots that a search has placed, and is kept if it is clearly better.
    While knots are learned, priors keep them and lam from following the held-out points' noise.

    Args:
        x, y, basis, loss, family, score, weights, offset, trials, shape, validation, key, penalty,
            order: as in `validation_loss`.
        joint_lam: learn one lam for the whole batch, by the mean of the curves' losses.
        shared_knots: likewise, learn one set of knots for the whole batch.
        lam: where lam starts, or stays if it is not learned: a number or a criterion's name. By
            default it is the fitters' own, or the best of a grid if it alone is learned.
        dispersion: as in `penalized_spline`.
        learn: ("lam",), ("knots",) or both. None learns all that there is.
        optimizer: any optax optimiser, which then takes every step. The default is L-BFGS, which
            stops when it has converged.
        steps: the most steps.
        objective: `objective(fit)` is a number to minimise in place of the held-out loss, such as
            the loss of a model that uses the curve. The fit is to all of x and y. It is one
            curve's, or with `joint_lam` or `shared_knots` the whole batch's.
        progress: whether to show a progress bar. There is none under `jit` or `vmap`.

    >>> x = np.linspace(-1, 1, 200)
    >>> basis = js.BSplineBasis([-1, 0.4, 1], degree=1)
    >>> tuned = js.tune(x, abs(x - 0.1), basis, lam=0, learn=("knots",))
    >>> round(float(tuned.fit.spline.knots[1]), 2)
    0.1
    """
    if optimizer is not None and not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.05), found {optimizer!r}.")
    if objective is not None:
        if not callable(objective):
            raise TypeError(f"objective must be a function of a fit, found {objective!r}.")
        if score or key is not None or not (isinstance(validation, int) and validation == 5):
            raise ValueError(
                "objective replaces the held-out loss: drop score, validation and key."
            )
    task, length, on_host = read_task(
        x,
        y,
        basis,
        lam=lam,
        validation=validation,
        weights=weights,
        loss=loss,
        family=family,
        offset=offset,
        trials=trials,
        dispersion=dispersion,
        shape=shape,
        score=score,
        penalty=penalty,
        order=order,
        key=key,
        may_pad=objective is None,  # which sees the weight of each row
    )
    learns_lam, learns_knots = _read_learn(learn, task.model)
    if learns_lam and isinstance(basis, Basis):  # lam may start from zero, but will not stay there
        Penalty.checked(penalty, order, basis)
    _check_sharing(task, joint_lam, shared_knots)
    if lam is None and not learns_lam and task.objective and "default" not in task.objective.rules:
        raise ValueError(f"with {task.objective.name}, give a number as lam or learn it.")
    descent = Descent(
        learns_lam,
        learns_knots,
        bool(joint_lam and task.batch_shape),
        bool(shared_knots and task.batch_shape),
        optimizer,
        whole_number(steps, "steps", 1),
        objective,
    )
    tuned = in_float64(_tune, task, descent, progress=progress and not under_trace())
    return tuned._replace(fit=as_given(tuned.fit, length, on_host))


def _read_learn(learn: Sequence[str] | None, model: Method) -> tuple[bool, tuple[bool, ...]]:
    """Whether lam is learned, and whether each column's knots are."""
    movable = [axis._takes_penalty and axis.offsets.shape[-1] > 2 for axis in model.axes]
    names = ("lam", "knots") if learn is None else (learn,) if isinstance(learn, str) else learn
    learned = {one_of(name, "each item of learn", ("lam", "knots")) for name in names}
    if not learned:
        raise ValueError('learn is empty. Give ("lam",), ("knots",) or both.')
    if (
        learn is not None
        and "knots" in learned
        and not (movable and ("lam" in learned or any(movable)))
    ):
        raise ValueError('learn has "knots", which needs a basis with interior knots.')
    return "lam" in learned, tuple(own and "knots" in learned for own in movable)


def _check_sharing(task: Task, joint_lam: bool, shared_knots: bool) -> None:
    if joint_lam and task.smoothness.shape:
        raise ValueError(f"joint_lam starts from one lam, found {task.smoothness.shape} of them.")
    if shared_knots and (not task.model.axes or task.model.batch_shape):
        raise ValueError(
            "shared_knots needs one basis for all curves, such as "
            "js.BSplineBasis(js.uniform_knots(lo, hi, 8)), and one for each smooth term."
        )


def _tune(task: Task, descent: Descent, progress: bool) -> Tuned:
    """The stages compile apart, and the two fits are those that the fitters compile too."""
    start, sound = starts(task, descent, _pilot(task, descent))
    task = task._replace(smoothness=task.smoothness.as_given())
    state, curves = _begin(descent, start), math.prod(task.batch_shape)
    advance = partial(_advance, landscapes.condensed(task, descent), descent, sound, curves=curves)
    if progress:
        stride = -(-descent.steps // STRIDES)
        with tqdm(total=descent.steps, unit="step") as bar:
            for done in range(0, descent.steps, stride):
                state = jax.block_until_ready(advance(state, np.int32(done + stride)))
                bar.update(min(stride, descent.steps - done))
    else:
        state = advance(state, np.int32(descent.steps))
    model, smoothness, loss, history, status = _finish(task, descent, state)
    fit = fit_curves(model, task.data, smoothness, task.objective)
    return Tuned(fit._replace(code=_with_status(fit.code, status)), loss, history)


def _pilot(task: Task, descent: Descent) -> Fit | None:
    """The fit on the given knots at the fitters' own lam, if anything is to start from it."""
    smoothness, objective = task.smoothness, task.objective
    if not (
        searchable(task.model, descent) or (has_own_lam(task, descent) and not smoothness.given)
    ):
        return None
    if smoothness.given:
        value = np.zeros(smoothness.value.shape[len(smoothness.shape) :], task.data.precision)
        smoothness = Smoothness("default", value, guarded=True, several=smoothness.several)
    objective = objective if objective and smoothness.rule in objective.rules else None
    return fit_curves(task.model, task.data, smoothness, objective)


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _begin(descent: Descent, start: Start) -> State:
    return map_batch(descent.begin, (start, start.charge.shape))


@partial(compiled, static_argnames="curves")
def _advance(
    task: Task, descent: Descent, sound: Array | None, state: State, until: EitherArray, curves: int
) -> State:
    def alone(problem: Problem, state: State, until: EitherArray) -> State:
        return descent.advance(landscapes.of_curve(problem, descent), state, until, 1)

    if descent.together:
        return descent.advance(landscapes.of_batch(task, descent, sound), state, until, curves)
    calls_user = bool(descent.downstream or descent.optimizer)
    return task.map(alone, (state, task.batch_shape), (until, ()), calls_user=calls_user)


@partial(compiled, brief_up_to=20 * FEW_NUMBERS)
def _finish(
    task: Task, descent: Descent, state: State
) -> tuple[Method, Smoothness, Array, History, Array]:
    """The best model and lam, with the loss, the history and the status of the descent."""
    rows = state.cost.shape[:-1]
    best, loss, losses, path, status = map_batch(_outcome, (state, rows))
    # The steps of a batch that descends together come before the batch's axes.
    path = jax.tree.map(lambda own: jnp.moveaxis(own, len(rows), -2), path)
    axes, model = task.model.axes, landscapes.model_at(task.model, descent, best)
    smoothness = Smoothness.of_logs(nan_unless((status == 0)[..., None], best.log_lam))

    origins = tuple(axis.origin for axis in task.model.with_knots(best.knots).axes)
    if isinstance(getattr(model, "basis", None), AdditiveBasis):
        smooth = jnp.broadcast_to(np.array([a._takes_penalty for a in axes]), path.log_lam.shape)
        history = History(losses, jnp.where(smooth, path.log_lam, jnp.inf), path.knots, origins)
    elif axes:
        history = History(losses, path.log_lam[..., 0], path.knots[0], origins[0])
    else:
        origin = Origin.zero(task.batch_shape, losses.dtype)
        nothing = jnp.zeros((*task.batch_shape, descent.steps, 0))
        history = History(losses, path.log_lam[..., 0], nothing, origin)
    model = as_precision(model, task.data.precision) if any(descent.learns_knots) else model
    return model, smoothness, *as_precision((loss, history), task.data.precision), status


def _outcome(states: State) -> tuple[Point, Array, Array, Point, Array]:
    """Of the better descent: its best point and loss, its losses and path, and its status."""
    winner = states.cost.argmin()
    # After a jump, the first step is still at the given knots.
    step = jnp.arange(states.losses.shape[-1], dtype=winner.dtype)
    row = jnp.clip(step - winner, 0, states.steps[winner].astype(winner.dtype) - 1)
    start = jnp.where(step > 0, winner, 0)
    losses, path = jax.tree.map(lambda own: own[start, row], (states.losses, states.path))
    least = jnp.where(jnp.isnan(losses), jnp.inf, losses).argmin()
    fault = jnp.where(states.status[0] != 0, states.status[0], Status.BAD_LOSS)
    status = first_fault((~jnp.isfinite(losses[least]), fault))
    best = jax.tree.map(lambda own: own[least], path)
    return best, *nan_unless(status == 0, (losses[least], losses, path)), status


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _with_status(code: Array, status: Array) -> Array:
    """A descent that failed leaves no lam, and the fit is to show why."""

    def one(code: Array, status: Array) -> Array:
        shown = (code == float(Status.BAD_LAM)) & (status != 0)
        return jnp.where(shown, status.astype(code.dtype), code)

    return map_batch(one, (code, code.shape), (status, status.shape))
