"""`tune`: gradient descent on held-out loss, in lam and the knots."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.bases.knots import spread
from jaxspline.bases.penalties import Penalty
from jaxspline.fitting.fit import Fit, exponential, raise_if_failed
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.support.arrays import nan_unless
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.host import ArrayLike
from jaxspline.support.indexing import Batched
from jaxspline.support.origin import Origin
from jaxspline.support.pytree import Pytree
from jaxspline.support.status import Status, first_fault
from jaxspline.tuning.loss import Loss, Problem, Task, least

# One step of the optimiser moves log lam this many times as far as a log gap between knots.
LAM_STRIDE = 3.0
# No gap shrinks below this fraction of what it was at the start.
LEAST_GAP = 1e-3
STARTING_GRID = 48


class History(Pytree):
    """The path of the descent, with the steps on the first axis after any batch axes."""

    loss: Array
    log_lam: Array
    offsets: Array
    origin: Origin

    @property
    def lam(self) -> Any:
        return exponential(self.log_lam)

    @property
    def knots(self) -> Any:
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
    validation: Any = 5,
    learn: Sequence[str] | None = None,
    loss: Loss | None = None,
    optimizer: Any = None,
    steps: int = 200,
    key: Array | None = None,
    penalty: str = "derivative",
    order: int = 2,
) -> Tuned:
    """Learn lam, the interior knots or both by gradient descent on `validation_loss`.

    The descent is one compiled loop on unit-free parameters. The knots stay in order, the ends
    stay put and a repeated knot stays repeated.

    Args:
        x, y, basis, weights, validation, loss, key, penalty, order: as in `validation_loss`.
        lam: where lam starts, or stays if it is not learned: a number or a criterion's name. By
            default a learned lam starts at the best of a grid, and a fixed one is REML's.
        learn: ("lam",), ("knots",) or both. None learns all that there is.
        optimizer: any optax optimiser. By default, Adam with a decaying step.
        steps: the number of steps.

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
    task = Task.read(x, y, basis, lam, weights, validation, loss, penalty, order, key)
    if "lam" in learned and basis is not None:  # it may start from zero, but will not stay there
        Penalty.checked(penalty, order, basis)
    from_grid = lam is None and "lam" in learned
    tuned = _tune_batch(task, learned, from_grid, optimizer, whole_number(steps, "steps", 1))
    raise_if_failed(tuned.fit.code, task.on_host)
    return tuned


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _tune_batch(
    task: Task, learned: frozenset[str], from_grid: bool, optimizer: Any, steps: int
) -> Tuned:
    return task.map(lambda problem: _tune(problem, learned, from_grid, optimizer, steps))


def _tune(
    problem: Problem, learned: frozenset[str], from_grid: bool, optimizer: Any, steps: int
) -> Tuned:
    model, smoothness, first_trial = problem.model, problem.smoothness, problem.trial(problem.model)
    if from_grid:
        grid = jnp.linspace(first_trial.lowest, first_trial.highest, STARTING_GRID)
        start = grid[least(lax.map(lambda at: problem.score(first_trial.predict(at)), grid))]
    elif smoothness.given:
        start = smoothness.given_to_solver(problem.log_unit)
    else:
        start = model.fit(problem.data, smoothness, problem.status).log_lam - problem.log_unit
        start = jnp.where(jnp.isnan(start), 0, start)
    if "lam" in learned:  # at 0 and inf there is no slope to follow
        start = jnp.nan_to_num(start, neginf=first_trial.lowest, posinf=first_trial.highest)

    def objective(moves: dict[str, Array]) -> tuple[Array, tuple[Array, Array]]:
        log_lam, knots, trial = start + LAM_STRIDE * moves.get("lam", 0), model.knots, first_trial
        if "knots" in moves:
            knots = _move_knots(knots, moves["knots"])
            trial = problem.trial(model.with_knots(knots))
        return problem.score(trial.predict(log_lam)), (log_lam, knots)

    still = {"lam": jnp.zeros_like(start), "knots": jnp.zeros_like(model.knots[1:])}
    moves = {name: still[name] for name in learned}
    scores, (log_lams, offsets) = descend(objective, moves, optimizer, steps)

    best, log_lams = least(scores), log_lams + problem.log_unit
    status = first_fault(
        (problem.status != 0, problem.status), (~jnp.isfinite(scores[best]), Status.BAD_LOSS)
    )
    fit = model.with_knots(offsets[best]).fit(
        problem.data, Smoothness("log_lam", log_lams[best]), status
    )
    path = nan_unless(status == 0, (problem.in_user_units(scores), log_lams, offsets))
    return Tuned(fit, path[0][best], History(*path, model.origin))


def _move_knots(knots: Array, moves: Array) -> Array:
    """Stretch each gap by `exp(move)`, within the same ends."""
    gaps = jnp.diff(knots) / (knots[-1] - knots[0])
    shares = (1 - LEAST_GAP) * jax.nn.softmax(jnp.log(gaps) + moves) + LEAST_GAP * gaps
    moved = spread(knots[0], knots[-1], jnp.pad(jnp.cumsum(shares), (1, 0)))
    # Each knot copies the first of its repeats, which rounding might otherwise part.
    moved = moved[jnp.searchsorted(knots, knots, method="compare_all")]
    return jnp.where(knots == knots[-1], knots, moved)


def descend(
    objective: Callable[[Any], tuple[Array, Any]], start: Any, optimizer: Any, steps: int
) -> tuple[Array, Any]:
    """The objective's value and auxiliary output at each step of an optax descent."""
    import optax  # takes a tenth of a second, and only tuning needs it

    if optimizer is None:
        # A short memory keeps the steps long as a valley flattens.
        schedule = optax.cosine_decay_schedule(0.1, steps, alpha=0.01)
        optimizer = optax.adam(schedule, b1=0.7, b2=0.8, eps=1e-12)
    optimizer = optax.with_extra_args_support(optimizer)

    def step(state: Any, first: Array) -> tuple[Any, tuple[Array, Any]]:
        params, memory, unit = state
        (value, extra), gradient = jax.value_and_grad(objective, has_aux=True)(params)
        # The optimiser sees the loss as a multiple of the first, so that no unit matters.
        unit = jnp.where(first & jnp.isfinite(value) & (value != 0), abs(value), unit)
        gradient = jax.tree.map(
            lambda part: jnp.where(jnp.isfinite(part), part / unit, 0), gradient
        )
        with jax.numpy_dtype_promotion("standard"):  # optax mixes integers and floats
            updates, memory = optimizer.update(
                gradient,
                memory,
                params,
                value=value / unit,
                grad=gradient,
                value_fn=lambda params: objective(params)[0] / unit,
            )
        return (optax.apply_updates(params, updates), memory, unit), (value, extra)

    unit = jnp.ones((), jax.tree.leaves(start)[0].dtype)
    return lax.scan(step, (start, optimizer.init(start), unit), jnp.arange(steps) == 0)[1]
