"""One lam for a whole batch: the best by the sum of the curves' scores."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.sample import Data
from jaxspline.fitters.method import Method
from jaxspline.selection import criteria, search
from jaxspline.selection.choice import stationary
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.summary import Solver
from jaxspline.support.arrays import epsilon, safe_divide, stop_gradient_unless, take
from jaxspline.support.groups import map_in_groups
from jaxspline.support.types import PyTree

GRID_SIZE = 128
_Inputs = tuple[Method, Data, Smoothness]


def choose_jointly(method: Method, data: Data, smoothness: Smoothness) -> Smoothness:
    inputs = (method if method.batch_shape else method.set_up(), data, smoothness)
    log_lam, interior = _search(*stop_gradient(inputs))
    return Smoothness("joint", stationary(_slope, log_lam, interior, inputs))


def _over_curves(function: Callable[..., PyTree], inputs: _Inputs, shared: Array | None) -> PyTree:
    """`function(method, solver, log unit of lam, say, target df, shared)` for each curve.

    A curve that failed, or that is the same at every lam, has no say.
    """
    method, data, smoothness = inputs

    def one(
        method: Method, smoothness: Smoothness, shared: Array | None, *columns: PyTree
    ) -> PyTree:
        sample = method.clean(data.curve(*columns))
        posed = method.set_up().pose(sample, smoothness, smoothness.lam_status())
        solver = posed.method.solver(posed.sample)
        sizes = solver.sizes
        informs = (sizes.rank > sizes.null_dimension) & (sizes.n > sizes.null_dimension + 1)
        counts = (posed.status == 0) & (informs | (smoothness.rule == "df"))
        solver, log_unit, target, shared = stop_gradient_unless(
            counts, (solver, posed.log_unit, smoothness.value, shared)
        )
        say = jnp.where(counts, criteria.say(smoothness.rule, sizes), 0)
        return function(method, solver, log_unit, say, target, shared)

    settings = [(method, method.batch_shape), (smoothness, ()), (shared, ())]
    return map_in_groups(one, method.footprint(data.y.shape[-1]), *settings, *data.arguments())


def _total_pulls(log_lam: Array, inputs: _Inputs) -> list[Array]:
    criterion = inputs[2].rule

    def pulls(
        _: object, solver: Solver, log_unit: Array, say: Array, target: Array, at: Array
    ) -> list[Array]:
        own = criteria.pulls(criterion, solver, at - log_unit, target)
        return [jnp.where(say > 0, say * pull, 0) for pull in own]

    return [pull.sum() for pull in _over_curves(pulls, inputs, log_lam)]


def _slope(log_lam: Array, inputs: _Inputs) -> Array:
    return criteria.slope(inputs[2].rule, _total_pulls(log_lam, inputs))


def _search(method: Method, data: Data, smoothness: Smoothness) -> tuple[Array, Array]:
    """The best log lam in the user's units, and whether the slope is zero there."""
    criterion, inputs = smoothness.rule, (method, data, smoothness)

    def profile(
        method: Method, solver: Solver, log_unit: Array, say: Array, target: Array, _: None
    ) -> tuple[Array, ...]:
        profiler, sizes = method.profiler(solver, criterion), solver.sizes
        found = profiler.on_grid()
        scores = criteria.scores_on_grid(criterion, profiler, found, target)
        worst = jnp.where(jnp.isfinite(scores), scores, -jnp.inf).max()
        scores = jnp.where(jnp.isfinite(scores), scores, worst) - worst
        ends = found.log_lam[0] + log_unit, found.log_lam[-1] + log_unit
        counts = (say > 0) & jnp.isfinite(worst)
        room = jnp.where(
            say > 0, jnp.stack([target - sizes.null_dimension, sizes.rank - target]), 0
        )
        return counts, *ends, jnp.where(counts, say * scores, 0), room

    counts, lo, hi, scores, room = _over_curves(profile, inputs, None)
    start, stop = (
        jnp.where(counts, lo, jnp.inf).min(initial=jnp.inf),
        jnp.where(counts, hi, -jnp.inf).max(initial=-jnp.inf),
    )
    grid = jnp.where(counts.any(), jnp.linspace(start, stop, GRID_SIZE), 0)
    each = counts.shape
    scores = map_in_groups(_on_grid, GRID_SIZE, (grid, ()), ((lo, hi, scores), each))
    batch_axes = tuple(range(counts.ndim))
    mean = safe_divide(scores.sum(axis=batch_axes), counts.sum(dtype=grid.dtype))
    slope = partial(_slope, inputs=inputs)
    log_lam, interior = search.minimise(criterion, grid, mean, slope, epsilon(grid) ** 0.6)
    log_lam = jnp.where(counts.any(), log_lam, jnp.inf)
    if criterion == "df":
        above_least, below_most = room.sum(axis=batch_axes)
        log_lam = jnp.where(above_least > 0, jnp.where(below_most > 0, log_lam, -jnp.inf), jnp.inf)
        log_lam = jnp.where((above_least >= 0) & (below_most >= 0), log_lam, jnp.nan)
    return log_lam, interior & jnp.isfinite(log_lam)


def _on_grid(grid: Array, profile: tuple[Array, Array, Array]) -> Array:
    """One curve's scores on the common grid. Beyond its own, the curve hardly changes."""
    lo, hi, scores = profile
    place = jnp.clip(jnp.nan_to_num((grid - lo) / (hi - lo)), 0, 1) * (len(scores) - 1)
    below = jnp.minimum(place.astype(jnp.int32), len(scores) - 2)
    left, right = take(scores, below), take(scores, below + 1)
    return left + (right - left) * (place - below.astype(place.dtype))
