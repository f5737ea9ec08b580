"""One curve's descent on held-out loss, in stages that can be compiled apart."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
lazy import optax

from jaxspline.bases.knots import spread, stretch_gaps
from jaxspline.fitters.fit import Fit
from jaxspline.knots.data import Ground
from jaxspline.knots.search import MAX_DEGREE, MAX_KNOTS, best_knots
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import safe_divide, safe_sqrt
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.types import PyTree
from jaxspline.tuning.loss import Problem, least
from jaxspline.tuning.models import Trial

# A class reads its annotations, which without these aliases would import optax at once.
type Optimizer = optax.GradientTransformation
type OptimizerState = optax.OptState

# One step of the optimiser moves log lam this many times as far as a log gap between knots.
LAM_STRIDE = 3.0
STARTING_GRID = 48
# How far log gaps are expected to move, if the data show that knots matter, and if they do not.
FREE, HELD = 2.0, 0.4


class Step(NamedTuple):
    score: Array
    log_lam: Array
    knots: Array


class State(NamedTuple):
    given: Step
    # Whether the search found better knots than those given, and where the descent then starts.
    searched: Array
    start: Step
    # The weight of the prior on the log gaps' moves, in units of the score.
    restraint: Array
    moves: dict[str, Array]
    memory: OptimizerState


class Descent(Pytree):
    """What is learned, and how."""

    learned: tuple[str, ...] = static()
    from_grid: bool = static()
    optimizer: Optimizer | None = static()
    steps: int = static()
    objective: Callable[[Fit], Array] | None = static()

    def begin(self, problem: Problem) -> State:
        knots, searched = problem.model.knots, jnp.bool_(False)
        if "knots" in self.learned and _can_search(problem):
            rivals = jnp.stack([knots, _searched_knots(problem)])
            both, losses = lax.map(functools.partial(self._start_at, problem), rivals)
            given, found = (Step(*(part[i] for part in both)) for i in (0, 1))
            searched = (found.score < given.score) & (jnp.diff(knots) > 0).all()
            if losses is not None:
                searched &= _is_significant(problem, losses[0] - losses[1])
                losses = jnp.where(searched, losses[1], losses[0])
            start = jax.tree.map(functools.partial(jnp.where, searched), found, given)
        else:
            given, losses = self._start_at(problem, knots)
            start = given
        restraint = jnp.zeros_like(given.score)
        if "knots" in self.learned and losses is not None:
            # Squared normal errors scatter by sqrt(2) times their mean.
            expected = jnp.where(searched | (not _can_search(problem)), FREE, HELD)
            restraint = (
                _standard_error(problem, losses) / jnp.sqrt(2 * _count(problem)) / expected**2
            )
        still = {"lam": jnp.zeros_like(given.log_lam), "knots": jnp.zeros_like(knots[1:])}
        moves = {name: still[name] for name in self.learned}
        return State(given, searched, start, restraint, moves, self._optimizer().init(moves))

    def advance(self, problem: Problem, state: State, steps: int) -> tuple[State, Step]:
        """The state after so many more steps, and the path to it."""
        start, optimizer = state.start, self._optimizer()
        # The optimiser sees the loss as a multiple of the first, so that no unit matters.
        unit = jnp.where(jnp.isfinite(start.score) & (start.score != 0), abs(start.score), 1)
        fixed = None if "knots" in self.learned else problem.trial(problem.model)

        def penalized(moves: dict[str, Array]) -> tuple[Array, Step]:
            log_lam, knots, prior = start.log_lam + LAM_STRIDE * moves.get("lam", 0), start.knots, 0
            if "knots" in moves:
                knots = stretch_gaps(knots, moves["knots"])
                prior = state.restraint * (moves["knots"] ** 2).sum()  # type: ignore[assignment]
            trial = fixed or problem.trial(problem.model.with_knots(knots))
            score = self._score(problem, trial, knots, log_lam)[0]
            return (score + prior) / unit, Step(score, log_lam, knots)

        def step(state: State, _: None) -> tuple[State, Step]:
            (value, here), slope = jax.value_and_grad(penalized, has_aux=True)(state.moves)
            slope = jax.tree.map(lambda part: jnp.where(jnp.isfinite(part), part, 0), slope)
            with jax.numpy_dtype_promotion("standard"):  # optax mixes integers and floats
                updates, memory = optimizer.update(
                    slope,
                    state.memory,
                    state.moves,
                    value=value,
                    grad=slope,
                    value_fn=lambda moves: penalized(moves)[0],
                )
            moves = optax.apply_updates(state.moves, updates)
            return state._replace(moves=moves, memory=memory), here

        return lax.scan(step, state, length=steps)

    def _optimizer(self) -> optax.GradientTransformation:
        # A short memory keeps the steps long as a valley flattens.
        schedule = optax.cosine_decay_schedule(0.1, self.steps, alpha=0.01)
        own = self.optimizer or optax.adam(schedule, b1=0.7, b2=0.8, eps=1e-12)
        return optax.with_extra_args_support(own)

    def _score(
        self, problem: Problem, trial: Trial, knots: Array, log_lam: Array
    ) -> tuple[Array, Array | None]:
        """The score, and the held-out points' losses if there are any."""
        if self.objective is None:
            losses = problem.losses(trial.predict(log_lam))
            return problem.mean(losses), losses
        smoothness = Smoothness("log_lam", log_lam + problem.log_unit)
        value = problem.call(
            self.objective,
            problem.model.with_knots(knots).least_squares(
                problem.unsorted, smoothness, problem.status
            ),
        )
        if jnp.shape(value):
            raise ValueError(f"objective must return one number, found shape {jnp.shape(value)}.")
        return value, None

    def _start_at(self, problem: Problem, knots: Array) -> tuple[Step, optax.OptState]:
        model, smoothness = problem.model.with_knots(knots), problem.smoothness
        trial = problem.trial(model)
        if self.from_grid:
            grid = jnp.linspace(trial.lowest, trial.highest, STARTING_GRID)
        elif smoothness.given:
            grid = smoothness.given_to_solver(problem.log_unit)[None]
        else:
            chosen = (
                model.least_squares(problem.unsorted, smoothness, problem.status).log_lam.astype(
                    float
                )
                - problem.log_unit
            )
            grid = jnp.where(jnp.isnan(chosen), 0, chosen)[None]
        if "lam" in self.learned:  # at 0 and inf there is no slope to follow
            grid = jnp.nan_to_num(grid, neginf=trial.lowest, posinf=trial.highest)

        def keep_better(best: PyTree, log_lam: Array) -> tuple[PyTree, None]:
            score, losses = self._score(problem, trial, knots, log_lam)
            better = (least(jnp.stack([best[0].score, score])) == 1) | (log_lam == grid[0])
            own = Step(score, log_lam, knots), losses
            return jax.tree.map(functools.partial(jnp.where, better), own, best), None

        blank = None if self.objective else jnp.zeros_like(problem.held_out.y)
        return lax.scan(keep_better, (Step(grid[0], grid[0], knots), blank), grid)[0]


def _can_search(problem: Problem) -> bool:
    basis: Any = getattr(problem.model, "basis", None)
    return 1 <= basis.degree <= MAX_DEGREE and 1 <= basis.offsets.size - 2 <= MAX_KNOTS


def _searched_knots(problem: Problem) -> Array:
    """The least-squares knots for the training data, parted a little so that a penalty exists."""
    basis: Any = getattr(problem.model, "basis", None)
    knots, sample = problem.model.knots, jax.tree.map(lambda leaf: leaf[None], problem.sample)
    ground = Ground.of(stop_gradient(sample), basis.degree, stop_gradient((knots[0], knots[-1])))
    found = jnp.pad(best_knots(ground, knots.size - 2, thorough=False), 1, constant_values=(0, 1))
    given = (knots - knots[0]) / (knots[-1] - knots[0])
    return spread(knots[0], knots[-1], 0.98 * found + 0.02 * given)


def _count(problem: Problem) -> Array:
    """Of the held-out points, allowing for unequal weights."""
    weights = problem.held_out.weights.astype(problem.held_out.y.dtype)
    return jnp.maximum(safe_divide(weights.sum() ** 2, (weights**2).sum()), 1)


def _standard_error(problem: Problem, losses: Array) -> Array:
    return safe_sqrt(problem.mean((losses - problem.mean(losses)) ** 2) / _count(problem))


def _is_significant(problem: Problem, gains: Array) -> Array:
    """The search has seen the points in folds, so there each knot gains something by chance."""
    seen = problem.held_out.fold is not None
    needed = 1 + seen * (problem.model.knots.size - 2)
    return problem.mean(gains) ** 2 > needed * _standard_error(problem, gains) ** 2
