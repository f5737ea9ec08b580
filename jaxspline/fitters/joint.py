"""One lam for a whole batch: the best by the sum of the curves' scores."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.sample import Data
from jaxspline.fitters.method import Method
from jaxspline.selection import search
from jaxspline.selection.choice import Choice, stationary
from jaxspline.selection.criteria import Criterion
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.summary import Solver
from jaxspline.support.arrays import epsilon, safe_divide, stop_gradient_unless, take
from jaxspline.support.groups import map_in_groups
from jaxspline.support.types import PyTree

GRID_SIZE = 128
_Inputs = tuple[Method, Data, Smoothness]


def choose_jointly(method: Method, data: Data, smoothness: Smoothness) -> Smoothness:
    inputs = (method if method.batch_shape else method.set_up(), data, smoothness)
    choice = _search(*stop_gradient(inputs))
    criterion = smoothness.criterion().decided(choice.predictive)
    log_lam = stationary(_slope, choice.log_lam, choice.interior, (criterion, inputs))
    return Smoothness("joint", log_lam, guarded=smoothness.guarded)


def _over_curves(function: Callable[..., PyTree], inputs: _Inputs, shared: PyTree) -> PyTree:
    """`function(method, solver, log unit of lam, whether it counts, shared)` for each curve.

    A curve that failed, or that is the same at every lam, does not count.
    """
    method, data, smoothness = inputs

    def one(method: Method, smoothness: Smoothness, shared: PyTree, *columns: PyTree) -> PyTree:
        sample = method.clean(data.curve(*columns))
        posed = method.set_up().pose(sample, smoothness, smoothness.lam_status())
        solver = posed.method.solver(posed.sample)
        sizes = solver.sizes
        informs = (sizes.rank > sizes.null_dimension) & (sizes.n > sizes.null_dimension + 1)
        counts = (posed.status == 0) & (informs | (smoothness.rule == "df"))
        solver, log_unit, shared = stop_gradient_unless(counts, (solver, posed.log_unit, shared))
        return function(method, solver, log_unit, counts, shared)

    settings = [(method, method.batch_shape), (smoothness, ()), (shared, ())]
    return map_in_groups(one, method.footprint(data.y.shape[-1]), *settings, *data.arguments())


def _slope(log_lam: Array, inputs: tuple[Criterion, _Inputs]) -> Array:
    def pulls(
        _: Method, solver: Solver, log_unit: Array, counts: Array, shared: tuple[Criterion, Array]
    ) -> list[Array]:
        return [jnp.where(counts, own, 0) for own in shared[0].pulls(solver, shared[1] - log_unit)]

    criterion, batch = inputs
    return criterion.slope([own.sum() for own in _over_curves(pulls, batch, (criterion, log_lam))])


def _profile(
    method: Method, solver: Solver, log_unit: Array, counts: Array, criterion: Criterion
) -> tuple[Array, ...]:
    """One curve's scores, the ends of their grid, and its room for df about the target."""
    profiler, sizes = method.profiler(solver, criterion.name), solver.sizes
    found = profiler.on_grid()
    scores = criterion.scores_on_grid(profiler, found)
    worst = jnp.where(jnp.isfinite(scores), scores, -jnp.inf).max(axis=-1, keepdims=True)
    ends = found.log_lam[0] + log_unit, found.log_lam[-1] + log_unit
    room = jnp.stack([criterion.target - sizes.null_dimension, sizes.rank - criterion.target])
    scored = counts & jnp.isfinite(worst).all()
    scores = jnp.where(scored, jnp.where(jnp.isfinite(scores), scores, worst), 0)
    return scored, *ends, scores, jnp.where(counts, room, 0)


def _search(method: Method, data: Data, smoothness: Smoothness) -> Choice:
    """The best log lam, in the user's units."""
    criterion, inputs = smoothness.criterion(), (method, data, smoothness)
    counts, lo, hi, scores, room = _over_curves(_profile, inputs, criterion)
    start = jnp.where(counts, lo, jnp.inf).min(initial=jnp.inf)
    stop = jnp.where(counts, hi, -jnp.inf).max(initial=-jnp.inf)
    grid = jnp.where(counts.any(), jnp.linspace(start, stop, GRID_SIZE), 0)
    scores = map_in_groups(_on_grid, GRID_SIZE, (grid, ()), ((lo, hi, scores), counts.shape))
    batch_axes, count = tuple(range(counts.ndim)), counts.sum(dtype=grid.dtype)
    mean = safe_divide(scores.sum(axis=batch_axes), count)
    if criterion.name == "default":  # in a mean of many curves, a smaller gain is clear
        mean = mean.at[2].divide(jnp.sqrt(jnp.maximum(count, 1)))

    def slope(log_lam: Array, criterion: Criterion) -> Array:
        return _slope(log_lam, (criterion, inputs))

    choice = search.minimise(
        criterion, search.bracket_on_grid(criterion, grid, mean), slope, epsilon(grid) ** 0.6
    )
    log_lam = jnp.where(counts.any(), choice.log_lam, jnp.inf)
    if criterion.name == "df":
        above_least, below_most = room.sum(axis=batch_axes)
        log_lam = jnp.where(above_least > 0, jnp.where(below_most > 0, log_lam, -jnp.inf), jnp.inf)
        log_lam = jnp.where((above_least >= 0) & (below_most >= 0), log_lam, jnp.nan)
    return choice._replace(log_lam=log_lam, interior=choice.interior & jnp.isfinite(log_lam))


def _on_grid(grid: Array, profile: tuple[Array, Array, Array]) -> Array:
    """One curve's scores on the common grid. Beyond its own, the curve hardly changes."""
    lo, hi, scores = profile[0], profile[1], profile[2].T
    place = jnp.clip(jnp.nan_to_num((grid - lo) / (hi - lo)), 0, 1) * (len(scores) - 1)
    below = jnp.minimum(place.astype(jnp.int32), len(scores) - 2)
    left, right = take(scores, below).T, take(scores, below + 1).T
    return left + (right - left) * jnp.broadcast_to(place - below.astype(place.dtype), left.shape)
