"""`tune`: gradient descent on held-out loss, in lam and the knots."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
lazy import optax
lazy from tqdm.auto import tqdm

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.origin import Origin
from jaxspline.fitters.fit import Fit, exponential, raise_if_failed
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import nan_unless
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.compiling import FEW_NUMBERS, compiled, under_trace
from jaxspline.support.float64 import as_precision, in_float64
from jaxspline.support.indexing import Batched
from jaxspline.support.pytree import Pytree
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import Numbers, PyTree
from jaxspline.tuning.descent import Descent, State, Step
from jaxspline.tuning.held_out import NEVER_SCORED
from jaxspline.tuning.loss import Loss, Problem, Task, least

# A progress bar moves in this many strides.
STRIDES = 20


class History(Pytree):
    """The path of the descent, with the steps on the first axis after any batch axes."""

    loss: Array
    log_lam: Array
    offsets: Array
    origin: Origin

    @property
    def lam(self) -> Numbers:
        return exponential(self.log_lam)

    @property
    def knots(self) -> Numbers | None:
        return self.origin.restore(self.offsets)

    def _describe(self) -> str:
        return f"{self.loss.shape[-1]} steps of loss, lam and knots"


class Tuned(Batched):
    """The result of `tune`.

    Attributes:
        fit: the fit to all of x and y at the best step's lam and knots.
        loss: the held-out loss at that step.
        history: `loss`, `lam` and `knots` at every step.
    """

    fit: Fit
    loss: Array
    history: History

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.fit.batch_shape


def tune(
    x: ArrayLike,
    y: ArrayLike,
    basis: Basis | None = None,
    *,
    lam: ArrayLike | str | None = None,
    weights: ArrayLike | None = None,
    validation: object = 5,
    learn: Sequence[str] | None = None,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 200,
    key: Array | None = None,
    penalty: str = "derivative",
    order: int = 2,
    objective: Callable[[Fit], Array] | None = None,
    progress: bool = False,
) -> Tuned:
    """Learn lam, the interior knots or both by gradient descent on `validation_loss`.

    The descent is one compiled loop on unit-free parameters. The knots stay in order, the ends
    stay put and a repeated knot stays repeated. After the first step they jump to where
    `free_knot_spline`'s search puts them, if that is clearly better on the held-out points. A
    prior keeps them from following a few such points.

    Args:
        x, y, basis, weights, validation, loss, key, penalty, order: as in `validation_loss`.
        lam: where lam starts, or stays if it is not learned: a number or a criterion's name. By
            default a learned lam starts at the best of a grid, and a fixed one is the fitters' own.
        learn: ("lam",), ("knots",) or both. None learns all that there is.
        optimizer: any optax optimiser. By default, Adam with a decaying step.
        steps: the number of steps.
        objective: `objective(fit)` is a number to minimise in place of the held-out loss, such as
            the loss of a model that uses the curve. The fit is to all of x and y.
        progress: whether to show a progress bar. There is none under `jit` or `vmap`.

    >>> x = np.linspace(-1, 1, 200)
    >>> basis = js.BSplineBasis([-1, 0.4, 1], degree=1)
    >>> tuned = js.tune(x, abs(x - 0.1), basis, lam=0, learn=("knots",))
    >>> round(float(tuned.fit.spline.knots[1]), 2)
    0.1
    """
    learnable = ("lam",) if basis is None else ("lam", "knots")
    names = learnable if learn is None else (learn,) if isinstance(learn, str) else learn
    learned = frozenset(one_of(name, "each item of learn", ("lam", "knots")) for name in names)
    if "knots" in learned and basis is None:
        raise ValueError(
            'learn has "knots", which needs a basis: the smoothing spline has one at every x.'
        )
    if not learned:
        raise ValueError('learn is empty. Give ("lam",), ("knots",) or both.')
    if optimizer is not None and not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.05), found {optimizer!r}.")
    if objective is not None:
        if not callable(objective):
            raise TypeError(f"objective must be a function of a fit, found {objective!r}.")
        if (
            loss is not None
            or key is not None
            or not (isinstance(validation, int) and validation == 5)
        ):
            raise ValueError("objective replaces the held-out loss: drop loss, validation and key.")
        validation = NEVER_SCORED
    task = Task.read(x, y, basis, lam, weights, validation, loss, penalty, order, key)
    if "lam" in learned and basis is not None:  # it may start from zero, but will not stay there
        Penalty.checked(penalty, order, basis)
    from_grid = lam is None and "lam" in learned
    descent = Descent(
        tuple(sorted(learned)), from_grid, optimizer, whole_number(steps, "steps", 1), objective
    )
    if under_trace():
        tuned = in_float64(_in_one_go, task, descent)
    else:
        tuned = in_float64(_in_stages, task, descent, progress)
    raise_if_failed(tuned.fit.code, task.on_host)
    return tuned


def _map[Result](
    task: Task, descent: Descent, function: Callable[..., Result], *arguments: PyTree
) -> Result:
    return task.map(function, *arguments, groupable=not (descent.objective or descent.optimizer))


@compiled
def _in_one_go(task: Task, descent: Descent) -> Tuned:
    def one(problem: Problem) -> Tuned:
        return _finish(
            descent, problem, *descent.advance(problem, descent.begin(problem), descent.steps)
        )

    return _map(task, descent, one)


def _in_stages(task: Task, descent: Descent, progress: bool) -> Tuned:
    """The same descent, in stages that compile apart. A progress bar takes it in strides."""
    state = _begin(task, descent)
    if not progress:
        state, path = _advance(task, descent, descent.steps, state)
        return _finish_strides(task, descent, state, [path])
    stride, paths = -(-descent.steps // STRIDES), []
    with tqdm(total=descent.steps, unit="step") as bar:
        for done in range(0, descent.steps, stride):
            state, path = jax.block_until_ready(_advance(task, descent, stride, state))
            paths.append(path)
            bar.update(min(stride, descent.steps - done))
    return _finish_strides(task, descent, state, paths)


@compiled
def _begin(task: Task, descent: Descent) -> State:
    return _map(task, descent, descent.begin)


@partial(compiled, static_argnames="steps")
def _advance(task: Task, descent: Descent, steps: int, state: State) -> tuple[State, Step]:
    advance = partial(descent.advance, steps=steps)
    return _map(task, descent, advance, (state, state.searched.shape))


@partial(compiled, brief_up_to=10 * FEW_NUMBERS)
def _finish_strides(task: Task, descent: Descent, state: State, paths: list[Step]) -> Tuned:
    def one(problem: Problem, state: State, paths: list[Step]) -> Tuned:
        path = jax.tree.map(lambda *parts: jnp.concatenate(parts)[: descent.steps], *paths)
        return _finish(descent, problem, state, path)

    return _map(task, descent, one, (state, state.searched.shape), (paths, state.searched.shape))


def _finish(descent: Descent, problem: Problem, state: State, path: Step) -> Tuned:
    def from_given(given: Array, steps: Array) -> Array:
        return jnp.where(state.searched, jnp.concatenate([given[None], steps[:-1]]), steps)

    scores, log_lams, offsets = map(from_given, state.given, path, strict=True)
    best, log_lams = least(scores), log_lams + problem.log_unit
    status = first_fault(
        (problem.status != 0, problem.status), (~jnp.isfinite(scores[best]), Status.BAD_LOSS)
    )
    fit = problem.model.with_knots(offsets[best]).least_squares(
        problem.unsorted, Smoothness("log_lam", log_lams[best]), status
    )
    losses = scores if descent.objective else problem.in_user_units(scores)
    history = nan_unless(status == 0, (losses, log_lams, offsets))
    tuned = Tuned(fit, history[0][best], History(*history, problem.model.origin))
    return as_precision(tuned, problem.sample.precision)
