"""The search for one lam: a grid for the global minimum, then a root of the criterion's slope."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.selection.choice import Choice, Previous, slope_of
from jaxspline.selection.criteria import CLEAR_GAIN, Criterion
from jaxspline.solvers.summary import Profiler
from jaxspline.support.arrays import epsilon, only_if, safe_divide
from jaxspline.support.devices import varying_like

MAX_STEPS = 50
# A rougher curve must owe its gain to at least this many points. With long tails, two or three that
# happen to agree would otherwise pass for detail.
FEWEST_GAINERS = 4
# How far past the grid, in log lam, a df may be looked for.
DF_REACH = 30.0
# The slopes of these criteria are unit-free, and rise about this fast.
SLOPES = {"default": 0.5, "reml": 0.4, "gcv": 0.8}
# Once an IRLS step changes log lam and the curve by less than this, no other minimum can take over.
SETTLED = 0.05


class Bracket(NamedTuple):
    """Where to look for a root of the criterion's slope."""

    start: Array
    # The rate at which the slope is expected to rise there.
    curvature: Array
    lo: Array
    hi: Array
    # The longest step.
    stride: Array
    # What the default has decided: see `Criterion`.
    predictive: Array
    # Whether the start is the root already.
    exact: Array | None = None


def choose(
    profiler: Profiler, criterion: Criterion, leave_out: bool, before: Previous | None
) -> Choice:
    """The best log lam. The arguments must be constants to derivatives.

    Args:
        leave_out: whether the default may ask the profiler for leave-one-out errors.
        before: the choice of the last IRLS step. Once that has settled, the grid is not needed.
    """
    sizes = profiler.sizes

    def slope(log_lam: Array, criterion: Criterion) -> Array:
        return slope_of(log_lam, (criterion, profiler))

    def confirms(smooth: Array, rough: Array) -> Array:
        """GCV takes all leverages as equal, which misleads it where the noise is uneven."""
        errors = lax.map(profiler.leave_one_out, jnp.stack([smooth, rough]))
        totals, gains = errors.sum(axis=1) + sizes.rounding, errors[0] - errors[1]
        clear = sizes.n * jnp.log(totals[0] / totals[1]) > CLEAR_GAIN
        return clear & (gains.sum() ** 2 > FEWEST_GAINERS * (gains**2).sum())

    def from_grid() -> tuple[Bracket, Array]:
        """Also whether the data lie on a line."""
        profile = profiler.on_grid()
        scores = criterion.scores_on_grid(profiler, profile)
        found = bracket_on_grid(criterion, profile.log_lam, scores, confirms if leave_out else None)
        return found, profile.summary.rss[-1] <= sizes.rounding

    if before is None:
        bracket, on_line = from_grid()
    else:
        # A little aside, since two slopes at one place would differ by rounding error alone.
        numbers = jnp.array([SLOPES.get(criterion.name, 1), -jnp.inf, jnp.inf, 1])
        near = Bracket(before.log_lam + 0.01, *numbers, before.predictive)  # type: ignore[call-arg]
        settled, exact = before.moved < SETTLED, before.moved < profiler.tolerance / 100
        bracket, on_line = only_if(~settled, from_grid, (near, jnp.asarray(False)))
        bracket = bracket._replace(
            start=jnp.where(exact, before.log_lam, bracket.start), exact=exact
        )

    choice = minimise(criterion, bracket, slope, profiler.tolerance)
    log_lam, line = choice.log_lam, sizes.rank <= sizes.null_dimension
    if criterion.name == "df":
        line |= criterion.target <= sizes.null_dimension
        log_lam = jnp.where(criterion.target >= sizes.rank, -jnp.inf, log_lam)
    else:
        line |= on_line | (sizes.n <= sizes.null_dimension + 1)  # every lam then has one score
    log_lam = jnp.where(line, jnp.inf, log_lam)
    return choice._replace(log_lam=log_lam, interior=choice.interior & jnp.isfinite(log_lam))


def bracket_on_grid(
    criterion: Criterion,
    grid: Array,
    scores: Array,
    confirms: Callable[[Array, Array], Array] | None = None,
) -> Bracket:
    """About the best of these scores.

    Args:
        confirms: a second opinion on whether the second log lam predicts better than the first.
    """
    predictive = jnp.asarray(False)
    if criterion.name == "default":
        (of_reml, of_gcv), predictive, clearest = _arbitrate(grid, scores)
        if confirms:
            predictive = only_if(predictive, partial(confirms, of_reml, clearest), predictive)
        follows_gcv = predictive | (not criterion.is_laplace and of_gcv > of_reml)
        start = jnp.where(follows_gcv, of_gcv, of_reml)
    else:
        start, curvature = _deepest_dip(grid, scores)
    if criterion.name in SLOPES:
        curvature = jnp.full_like(start, SLOPES[criterion.name])
    reach, stride = DF_REACH if criterion.name == "df" else 0.0, jnp.maximum(grid[1] - grid[0], 1)
    return Bracket(start, curvature, grid[0] - reach, grid[-1] + reach, stride, predictive)


def minimise(
    criterion: Criterion,
    bracket: Bracket,
    slope: Callable[[Array, Criterion], Array],
    tolerance: float,
) -> Choice:
    """The best log lam, which is inf past the bracket's end."""

    def usable_slope(log_lam: Array) -> Array:
        value = slope(log_lam, criterion.decided(bracket.predictive))
        # Only a fit too close to interpolation has no score, so the way out is up.
        return jnp.where(jnp.isfinite(value), value, -1)

    log_lam = _find_root(usable_slope, bracket, tolerance)
    flat, interior = log_lam >= bracket.hi, (log_lam > bracket.lo) & (log_lam < bracket.hi)
    return Choice(
        jnp.where(flat, jnp.inf, log_lam), interior, jnp.asarray(True), bracket.predictive
    )


def _arbitrate(grid: Array, scores: Array) -> tuple[Array, Array, Array]:
    """The choices of REML and GCV, whether a rougher curve clearly beats the first, and where."""
    places = jax.vmap(_deepest_dip, (None, 0))(grid, scores[:2])[0]
    # GCV at REML's choice, by the parabola through the nearest three points.
    steps = (places[0] - grid[0]) / (grid[1] - grid[0])
    nearest = jnp.clip(jnp.round(steps), 1, len(grid) - 2)
    apart, t = jnp.arange(len(grid), dtype=float) - nearest, steps - nearest
    weights = jnp.where(apart == 0, 1 - t**2, t * (t + apart) / 2)
    to_beat = jnp.where(abs(apart) < 2, weights * scores[1], 0).sum()
    rivals = scores[1] + scores[2]
    clear = (grid < places[0]) & (rivals < to_beat)
    clearest = grid[jnp.where(clear, rivals, jnp.inf).argmin()]
    return places, (places[1] < places[0]) & clear.any(), clearest


def _deepest_dip(grid: Array, scores: Array) -> tuple[Array, Array]:
    """Place and curvature of the lowest minimum, by a parabola through each dip."""
    scores = jnp.where(jnp.isfinite(scores), scores, jnp.inf)
    left, middle, right = scores[:-2], scores[1:-1], scores[2:]
    dips = (middle <= left) & (middle <= right) & jnp.isfinite(left + right)
    bend = jnp.pad(jnp.where(dips, (left - middle) + (right - middle), 0), 1)
    shift = safe_divide(jnp.pad(jnp.where(dips, left - right, 0), 1), 2 * bend)
    is_last = jnp.arange(len(grid)) == len(grid) - 1
    head_start = jnp.where(is_last, 4 * epsilon(scores) * abs(scores), 0)  # the line wins a tie
    # The next two orders rank close rivals rightly, where the scores are smooth enough for them.
    third, fourth = jnp.diff(scores, 3), jnp.pad(jnp.diff(scores, 4), 2)
    third = jnp.pad(third[:-1] + third[1:], 2) / 2
    higher = shift * (shift**2 - 1) * (third / 6 + fourth * shift / 24)
    depth = scores - bend * shift**2 / 2 + jnp.where(abs(third) + abs(fourth) < 2 * bend, higher, 0)
    best = jnp.argmin(jnp.nan_to_num(depth - head_start, nan=jnp.inf))
    step = grid[1] - grid[0]
    skew = jnp.nan_to_num(safe_divide(third * (1 - 3 * shift**2), 6 * bend))
    return grid[best] + (shift + jnp.clip(skew, -0.3, 0.3))[best] * step, bend[best] / step**2


class _Hunt(NamedTuple):
    point: Array
    previous: Array
    at_previous: Array
    # The inverse function's divided difference over the two points before.
    rate: Array
    earlier: Array
    at_earlier: Array
    # The nearest points known to lie below and above the root.
    below: Array
    above: Array
    steps_left: Array


def _find_root(function: Callable[[Array], Array], bracket: Bracket, tolerance: float) -> Array:
    """Where a function rises through zero, or the limit at which it has not yet done so.

    Inverse quadratic interpolation, with bisection when that leaves the bracket. Its error is
    about the product of the last three steps.
    """

    start, curvature, lo, hi, stride, _, exact = bracket

    def improve(hunt: _Hunt) -> _Hunt:
        point, value = hunt.point, function(hunt.point)
        below = jnp.where(value > 0, hunt.below, point)
        above = jnp.where(value > 0, point, hunt.above)
        taken, last_step = MAX_STEPS - hunt.steps_left, point - hunt.previous
        rate = jnp.where(taken > 0, safe_divide(last_step, value - hunt.at_previous), hunt.rate)
        bend = safe_divide(rate - hunt.rate, value - hunt.at_earlier) * hunt.at_previous
        curved = (taken > 1) & (abs(bend) < rate / 4)
        step = -value * (rate - jnp.where(curved, bend, 0))
        trusted = (rate > 0) & (abs(step) < stride)
        step = jnp.where(trusted, step, jnp.where(value > 0, -stride, stride))
        # A slope that is nearly level would send the step far past the root.
        reach = jnp.where(taken > 0, jnp.maximum(2 * abs(last_step), stride / 4), stride)
        step = jnp.clip(step, -reach, reach)
        inside = (below <= point + step) & (point + step <= above)
        target = jnp.clip(jnp.where(inside, point + step, (below + above) / 2), lo, hi)
        gain = jnp.minimum(abs(last_step), 1)
        gain *= jnp.where(curved, jnp.minimum(abs(point - hunt.earlier), 1), 1)
        error = abs(target - point) * jnp.where((taken > 0) & inside, gain, 1)
        steps_left = jnp.where(error < tolerance, 0, hunt.steps_left - 1)
        history = (point, value, rate, hunt.previous, hunt.at_previous)
        return _Hunt(target, *history, below, above, steps_left)

    far, zero = jnp.full_like(start, jnp.inf), jnp.zeros_like(start)
    history = (start, zero, safe_divide(1.0, curvature), start, zero)
    hunt = _Hunt(
        start,
        *history,
        -far,
        far,
        jnp.where(exact is not None and exact, 0, MAX_STEPS).astype(jnp.int32),
    )
    return lax.while_loop(lambda hunt: hunt.steps_left > 0, improve, varying_like(hunt)).point
