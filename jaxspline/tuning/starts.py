"""Where the descents begin: at the given knots, and at those that backward elimination finds.

Descent alone cannot carry knots far, as to a narrow peak. But knots that were searched for have
fitted some noise, so that start must pay for itself. The constants were set on the "design" half of
benchmarks/tuning.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.knots import spread
from jaxspline.bases.lookups import Lookups, by_term
from jaxspline.data.sample import Sample
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.method import Method
from jaxspline.fitters.residuals import working_residuals
from jaxspline.knots.data import Ground, extent
from jaxspline.knots.removal import thinned_knots
from jaxspline.knots.search import MAX_DEGREE, MAX_KNOTS
from jaxspline.likelihoods.family import Family
from jaxspline.likelihoods.objective import Cases
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.cells import Scattered
from jaxspline.support.batching import Shape, map_alike, mean_over_curves
from jaxspline.support.compiling import FEW_NUMBERS, compiled
from jaxspline.support.devices import gathered
from jaxspline.support.float64 import widened
from jaxspline.support.indexing import select
from jaxspline.support.types import PyTree
from jaxspline.tuning.descent import Descent, Knots, Point, Start
from jaxspline.tuning.landscapes import can_fail
from jaxspline.tuning.task import Problem, Task

# The values of lam that are tried where nothing says where to start, and on searched knots.
PROBES, PROBES_AFTER_SEARCH = 24, 6
# How far log lam is expected to move from the default's choice, and log gaps from given knots and
# from searched ones.
LAM_SPREAD, GIVEN_SPREAD, SEARCHED_SPREAD = 0.7, 0.4, 1.5
# In multiples of chance for each knot: what a search must gain to be tried, and then to be kept.
TO_TRY, TO_KEEP = 4.0, 4.0
# With this gain, the given knots need no descent if the searched ones start with less loss.
SURE = 25.0
# Shared knots are searched for on at most this many curves.
MOST_SEARCHED = 32


# For each column that was searched, its knots and what they gained for each one.
_Found = dict[int, tuple[Array, Array]]


class _Lams(NamedTuple):
    """The log lam to start from, and the range in which it matters."""

    first: Array
    lowest: Array
    highest: Array


class _Term(NamedTuple):
    """What one term has to fit, given the pilot's other terms, and what the pilot left of that."""

    sample: Sample
    residuals: Array


def searchable(model: Method, descent: Descent) -> list[int]:
    """The columns whose knots are learned and can be searched for: those that are whole terms."""
    if not any(descent.learns_knots):
        return []
    alone = np.repeat(model.groups, model.groups) == 1
    return [
        place
        for place, axis in enumerate(model.axes)
        if alone[place] and descent.learns_knots[place]
        if 1 <= axis.degree <= MAX_DEGREE and 1 <= axis.offsets.shape[-1] - 2 <= MAX_KNOTS
    ]


@partial(compiled, brief_up_to=10 * FEW_NUMBERS)
def starts(task: Task, descent: Descent, pilot: Fit | None) -> tuple[Start, Array | None]:
    """One or two starts, on the first axis after those of a batch whose curves descend apart.

    For curves that descend together it also says which have a loss at first, if that is in doubt.

    Args:
        pilot: a fit on the given knots, if lam is to start from it or knots are searched for.
    """
    batch, places = task.batch_shape, searchable(task.model, descent)
    checks = descent.together and can_fail(task) and not descent.downstream

    def one(problem: Problem, pilot: Fit | None) -> PyTree:
        lams = _lams(problem, descent, pilot)
        terms = _terms(problem, pilot, places) if pilot and places else []
        status = problem.status
        if checks:
            status = (
                problem._replace(smoothness=Smoothness.of_logs(lams.first)).at_given_lam().status
            )
        if descent.shared_knots:
            return status, lams, terms
        found = _search(problem.model, places, jax.tree.map(lambda own: own[None], terms))
        if descent.joint_lam:
            return status, lams, (knots_of(problem.model), found)
        return _both_starts(task, descent, lams, knots_of(problem.model), found, 1)

    each = task.map(one, (pilot, pilot.batch_shape if pilot else ()))
    if not descent.together:
        return each, None
    status, lams = gathered(each[:2])
    if descent.joint_lam:
        counts = (status == 0) & jnp.isfinite(lams.first).all(axis=-1)
        lams = jax.tree.map(lambda own: mean_over_curves(own, counts | ~counts.any()), lams)
    if descent.shared_knots:
        terms = select(each[2], _some_curves(batch))
        knots, found = knots_of(task.model), _search(task.model, places, terms)
    else:
        knots, found = gathered(each[2])
    both = _both_starts(task, descent, lams, knots, found, math.prod(batch))
    return both, status == 0 if checks else None


def knots_of(model: Method) -> Knots:
    return widened(tuple(axis.offsets for axis in model.axes))


def has_own_lam(task: Task, descent: Descent) -> bool:
    """Whether lam is the one that was given or that the fitters choose, and not a grid's best."""
    if task.smoothness.rule != "default" or not descent.learns_lam:
        return True
    can_choose = task.objective is None or "default" in task.objective.rules
    return can_choose and any(descent.learns_knots) and not descent.downstream


def _lams(problem: Problem, descent: Descent, pilot: Fit | None) -> _Lams:
    sample, smoothness = problem.sample, problem.smoothness
    if problem.objective:  # lam is measured against the weights of IRLS
        objective, cases = problem.objective.prepare(sample, Cases.of(sample))
        weights = objective.working(cases, *objective.start(cases, ())).weights
        sample = sample.reweighted(cases.y, jnp.where(cases.present, weights, 0))
    posed = problem.model.pose(sample, smoothness, problem.status)
    ends = problem.model.log_lam_range(posed) + posed.log_unit.reshape(1, -1)
    lowest, highest = jnp.nan_to_num(ends, posinf=0, neginf=0)

    log_lam = smoothness.logs() if smoothness.given else (lowest + highest) / 2
    if pilot and not smoothness.given and has_own_lam(problem.task, descent):
        log_lam = pilot.log_lam.astype(float).reshape(-1)
    if descent.learns_lam:  # at 0 and inf there is no slope to follow
        within = jnp.clip(jnp.nan_to_num(log_lam), lowest, highest)
        log_lam = jnp.where(~jnp.isinf(log_lam) & smoothness.given, log_lam, within)
    return _Lams(log_lam, lowest, highest)


def _some_curves(batch: Shape) -> tuple[np.ndarray, ...]:
    count = math.prod(batch)
    return np.unravel_index(np.linspace(0, count - 1, min(count, MOST_SEARCHED), dtype=int), batch)


def _terms(problem: Problem, pilot: Fit, places: list[int]) -> list[_Term]:
    """Partial residuals (Hastie and Tibshirani 1990, chapter 4) of the pilot's working data."""
    pilot, sample = widened(pilot), problem.sample
    lookups = problem.model.ready.lookups()  # type: ignore[attr-defined]
    family = problem.objective if isinstance(problem.objective, Family) else None
    fitted, residuals, weights = working_residuals(
        pilot, sample, Scattered(lookups, sample.columns), family
    )
    if problem.objective and not family:
        # A loss would take a feature that the pilot has missed for outliers, and hide it.
        reach = extent(fitted, weights > 0) + 3 * jnp.nan_to_num(pilot.sigma)
        residuals = jnp.clip(residuals, -reach, reach)
    coef = by_term(lookups.sizes, jnp.nan_to_num(pilot.spline.working))
    term_of = np.repeat(np.arange(len(coef)), lookups.groups)

    def term(place: int) -> _Term:
        x = sample.columns[place]
        curve = Lookups((lookups.axes[place],), (1,)).values(coef[term_of[place]], [x])
        own = sample._replace(columns=(x,), ranges=()).reweighted(curve + residuals, weights)
        return _Term(own, residuals / own.units.y_scale)

    return list(map(term, places))


def _search(model: Method, places: list[int], terms: list[_Term]) -> _Found:
    """For each place, the least-squares knots of some curves, and their gain for each knot.

    Knots that are not worth a try are the given ones, with no gain.
    """

    def search(item: tuple[_Term, PyTree, Array]) -> tuple[Array, Array]:
        (samples, residuals), axis, given = item
        ground, count = Ground.of(samples, axis.degree, (given[0], given[-1])), given.size - 2
        before = (ground.curves.weights * residuals**2).sum()
        found, rss = thinned_knots(ground.with_noise(before / jnp.maximum(ground.n, 1)), count)
        spare = jnp.maximum(ground.n - len(residuals) * axis.size - count, 0)
        gain = spare * jnp.log((before + ground.floor) / (rss + ground.floor))
        # They are parted a little, so that a penalty exists.
        found = 0.98 * jnp.pad(found, 1, constant_values=(0, 1))
        found = spread(given[0], given[-1], found + 0.02 * (given - given[0]) / jnp.ptp(given))
        worthwhile = (gain > TO_TRY * (count + 2)) & (jnp.diff(given) > 0).all()
        return jnp.where(worthwhile, found, given), jnp.where(worthwhile, gain / count, 0)

    axes, knots = model.axes, knots_of(model)
    items = [(term, axes[place], knots[place]) for term, place in zip(terms, places, strict=True)]
    return dict(zip(places, map_alike(search, items), strict=True))


def _both_starts(
    task: Task, descent: Descent, lams: _Lams, knots: Knots, found: _Found, curves: int
) -> Start:
    """The start at the given knots and, if there was a search, the one at those that it found."""
    own_lam, priors = has_own_lam(task, descent), float(not descent.downstream)
    from_pilot = own_lam and any(descent.learns_knots) and not task.smoothness.given
    given = Start(
        Point(lams.first, knots),
        probes=jnp.int32(0 if own_lam else PROBES),
        lowest=lams.lowest,
        highest=lams.highest,
        lam_precision=jnp.asarray(priors * from_pilot / LAM_SPREAD**2),
        gap_precisions=tuple(jnp.full(own.shape[:-1], priors / GIVEN_SPREAD**2) for own in knots),
        charge=jnp.zeros(()),
        limit=jnp.int32(descent.steps),
        gives_way=jnp.asarray(False),
    )
    if not found:
        return jax.tree.map(lambda own: own[None], given)

    moved, precisions, searched_for = list(knots), list(given.gap_precisions), jnp.zeros(())
    for place, (offsets, gain) in found.items():
        moved[place] = offsets
        precisions[place] = jnp.where(gain > 0, priors / SEARCHED_SPREAD**2, precisions[place])
        searched_for += (gain > 0).sum(dtype=float) * (offsets.shape[-1] - 2)
    probes = descent.learns_lam * (PROBES_AFTER_SEARCH if own_lam else PROBES)
    searched = given._replace(
        point=Point(lams.first, tuple(moved)),
        probes=jnp.where(searched_for > 0, jnp.int32(probes), 0),
        highest=(lams.lowest + lams.highest) / 2 if own_lam else lams.highest,
        lam_precision=jnp.zeros(()),
        gap_precisions=tuple(precisions),
        charge=TO_KEEP * searched_for / curves,
        limit=jnp.where(searched_for > 0, given.limit, 0),
    )
    if not (descent.downstream or descent.together):
        sure = jnp.stack([gain for _, gain in found.values()]).max() > SURE
        given = given._replace(gives_way=sure)
    return jax.tree.map(lambda *own: jnp.stack(own), given, searched)
