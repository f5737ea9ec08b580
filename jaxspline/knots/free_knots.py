"""`free_knot_spline`: a spline whose knots find their own places, and their own number."""

import math
from functools import partial
from types import ModuleType
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.bases.knots import count_distinct, spread
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import assemble_spline
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.lengths import padded
from jaxspline.data.observations import Observations
from jaxspline.data.origin import Origin
from jaxspline.data.sample import Data, Sample, clean
from jaxspline.fitters.fit import Fit, raise_if_failed
from jaxspline.fitters.on_basis import CoefficientPosterior, OnBasis
from jaxspline.knots import averaging
from jaxspline.knots.adaptive import Estimate
from jaxspline.knots.data import Ground, extent
from jaxspline.knots.search import FAINT_PRIOR, MAX_DEGREE, MAX_KNOTS, best_knots, explore
from jaxspline.polynomial.pieces import evaluate
from jaxspline.selection.outcome import Outcome
from jaxspline.selection.widening import Widening
from jaxspline.solvers.penalized import Solution
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support.arrays import nan_unless, safe_divide
from jaxspline.support.batching import map_batch
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled
from jaxspline.support.float64 import as_precision, in_float64, nearest_in, widened
from jaxspline.support.groups import map_in_groups
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import EitherArray, Numbers, PyTree
from jaxspline.terms.default_basis import bsplines_on


class KnotChoice(Pytree):
    """What `free_knot_spline` found when it chose the number of knots.

    Attributes:
        basis: on the best knot set, padded with copies of the last knot.
        share: the weight of the free-knot fits in the average. The rest is adaptive smoothers'.
    """

    basis: Basis
    count: Array
    share: Array

    @property
    def n_interior(self) -> Array:
        return self.count.astype(jnp.int32)

    @property
    def knots(self) -> Numbers:
        return self.basis.knots


def free_knot_spline(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_interior: int | None = None,
    degree: int = 3,
    weights: ArrayLike | None = None,
    shared_knots: bool = False,
    max_interior: int | None = None,
) -> Fit:
    """Fit a spline whose knots are learned. They may meet, at a kink or a jump.

    With `n_interior` this is the least-squares spline with that many free knots. Without, it
    aims at the least error against the true function, by averaging the best knot sets of any size
    with adaptive smoothers; `fit.selection` then holds the best set.

    The search is deterministic. `df` and the standard errors count each knot as a parameter.

    Args:
        x, y, weights: as in `penalized_spline`.
        n_interior: the number of free knots, at most 200.
        degree: from 1 to 5.
        shared_knots: find one knot set for the whole batch, by the total residual sum. Each curve
            is then the least-squares fit on it, also if the number is chosen.
        max_interior: the most knots to try. By default n / 12, but from 40 to 120.

    >>> x = np.linspace(0, 1, 60)
    >>> fit = js.free_knot_spline(x, abs(x - 0.3), n_interior=1, degree=1)
    >>> round(float(fit.spline.knots[1]), 3)
    0.3
    """
    if n_interior is not None and max_interior is not None:
        raise ValueError("give n_interior or max_interior, not both.")
    plan = _Plan(
        whole_number(degree, "degree", 1, MAX_DEGREE),
        *(
            None if count is None else whole_number(count, name, least, MAX_KNOTS)
            for count, name, least in (
                (n_interior, "n_interior", 0),
                (max_interior, "max_interior", 1),
            )
        ),
    )
    observations = padded(Observations.read(x, y, weights))
    if shared_knots and all(observations.batch_shape):
        fit = in_float64(_fit_together, *observations.with_one_origin(), plan)
    else:
        fit = in_float64(_fit_apart, *observations.with_own_origin(), plan)
    raise_if_failed(fit.code, observations.on_host)
    return fit


class _Plan(Pytree):
    degree: int = static()
    n_interior: int | None = static()
    limit: int | None = static()

    def most_knots(self, n: EitherArray, xp: ModuleType = jnp) -> EitherArray:
        return xp.clip(n // 12, 40, 120) if self.limit is None else 0 * n + self.limit

    def room(self, size: int) -> int:
        return int(self.most_knots(size, np)) if self.n_interior is None else self.n_interior


@compiled
def _fit_apart(origin: Origin, data: Data, plan: _Plan) -> Fit:
    def one(origin: Origin, *columns: PyTree) -> Fit:
        sample = _clean(data, *columns)
        ground = Ground.of(jax.tree.map(lambda leaf: leaf[None], sample), plan.degree)
        if plan.n_interior is None:
            return _averaged(sample, ground, origin, plan)
        basis = _basis(ground, best_knots(ground, plan.n_interior), origin)
        return _least_squares(sample, basis, plan.n_interior)

    origin, data = _without_derivatives((origin, data))
    points = max(data.y.shape[-1], 8 * (plan.room(data.y.shape[-1]) + 8) ** 2)
    return map_in_groups(one, points, (origin, origin.high.shape), *data.arguments())


@compiled
def _fit_together(origin: Origin, data: Data, plan: _Plan) -> Fit:
    origin, data = _without_derivatives((origin, data))
    samples = map_batch(partial(_clean, data), *data.arguments())
    batch, size = samples.n.shape, data.y.shape[-1]
    rows = jax.tree.map(
        lambda leaf: leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :]), samples
    )
    ground = Ground.of(rows, plan.degree)
    if plan.n_interior is None:
        most = plan.most_knots(rows.n.max())
        visits, goal = explore(ground, min(plan.room(size), size), most)
        knots, count, *_ = jax.tree.map(lambda leaf: leaf[goal.score(visits).argmin()], visits)
    else:
        knots, count = best_knots(ground, plan.n_interior), jnp.int32(plan.n_interior)
    basis, count = _basis(ground, knots, origin), count.astype(knots.dtype)
    each = count / jnp.maximum((rows.status == 0).sum(dtype=count.dtype), 1)

    def one(sample: Sample, basis: Basis, count: Array, each: Array) -> Fit:
        choice = KnotChoice(basis, count, jnp.ones_like(count)) if plan.n_interior is None else None
        fit = _least_squares(sample, basis, each)
        return fit._replace(selection=as_precision(choice, sample.precision))

    points = _model(data.precision, basis).footprint(size)
    return map_in_groups(one, points, (samples, batch), (basis, ()), (count, ()), (each, ()))


def _clean(data: Data, *fields: PyTree) -> Sample:
    own = data.curve(*fields)
    return clean(own, own.x.terms)


@jax.custom_jvp
def _without_derivatives(tree: object) -> PyTree:
    return tree


@_without_derivatives.defjvp
def _refuse(primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "free_knot_spline is a search, and has no derivative in its data. Give it "
        "jax.lax.stop_gradient of them, then differentiate a fit on the basis that it found."
    )


def _basis(ground: Ground, knots: Array, origin: Origin) -> Basis:
    lo, hi = ground.lo, ground.hi
    offsets = spread(lo, hi, jnp.pad(knots, 1, constant_values=(0, 1)))
    padded = jnp.pad(knots == 1, 1, constant_values=(False, True))
    offsets = nearest_in(jnp.where(padded, hi, offsets), origin.high.dtype)
    return bsplines_on(widened(origin), offsets, ground.degree)


def _least_squares(sample: Sample, basis: Basis, for_knots: Array | int) -> Fit:
    solver = _model(sample.precision, basis).set_up().solver(sample)
    extent_of_y = extent(sample.y, sample.present)

    def solve(log_lam: Array, _: None) -> tuple[Array, tuple[Array, Solution]]:
        """First by least squares, then with the search's faint prior."""
        solution = solver.solve(log_lam)
        stiffness = safe_divide(FAINT_PRIOR * solution.summary.rss, sample.n * extent_of_y**2)
        return jnp.log(stiffness), (log_lam, solution)

    both = lax.scan(solve, jnp.full_like(sample.n, -jnp.inf), length=2)[1]
    plain, tamed = jnp.ptp(both[1].coef, axis=1)
    spikes = (plain > 1.5 * tamed).astype(jnp.int32)
    log_lam, (coef, root, summary, *_) = jax.tree.map(lambda leaf: leaf[spikes], both)
    root, limit = CoefficientPosterior.of(root, solver, log_lam, sample.precision)
    estimate = Estimate(coef, root, summary.df, summary.rss)
    return _assemble(basis, estimate, for_knots, sample, limit)


def _model(precision: str, basis: Basis) -> OnBasis:
    """Differences of the coefficients exist however the knots meet, and are the search's prior."""
    return OnBasis(precision, basis, Penalty("difference", 1))


def _averaged(sample: Sample, ground: Ground, origin: Origin, plan: _Plan) -> Fit:
    found = averaging.average(ground, plan.room(sample.y.size), plan.most_knots(sample.n))
    basis = _basis(ground, found.knots, origin)
    residuals = sample.y - evaluate(basis._curve(found.estimate.coef), sample.x)
    rss = (sample.weights.astype(residuals.dtype) * residuals**2).sum()
    estimate = found.estimate._replace(rss=rss)
    fit = _assemble(basis, estimate, found.for_knots, sample, jnp.full_like(rss, jnp.inf))
    best = _basis(ground, found.best.knots, origin)
    choice = KnotChoice(best, found.best.n_interior.astype(rss.dtype), found.share)
    return fit._replace(selection=as_precision(choice, sample.precision))


def _assemble(
    basis: Basis,
    estimate: Estimate,
    for_knots: Array | int,
    sample: Sample,
    unbounded_variance: Array,
) -> Fit:
    coef, covariance_root, df, rss = estimate
    # The variances at the data add up to the number of parameters, and each knot is one more.
    widening = Widening(jnp.sqrt(1 + for_knots / jnp.maximum(df, 1)))
    df = jnp.minimum(df + for_knots, count_distinct(jnp.where(sample.present, sample.x, jnp.nan)))
    coef, n, infinite = coef * sample.units.y_scale, sample.n, jnp.full_like(df, jnp.inf)
    status = first_fault(
        (sample.status != 0, sample.status), (~jnp.isfinite(coef).all(), Status.NOT_FINITE)
    )
    coef, covariance_root = nan_unless(status == 0, (coef, covariance_root))
    outcome = Outcome(
        assemble_spline(basis, coef, sample.units.level),
        CoefficientPosterior(covariance_root, unbounded_variance),
        Summary(rss, jnp.zeros_like(rss), df, n - df, infinite),
        Sizes(n, jnp.zeros_like(n), n, jnp.finfo(n.dtype).tiny + 0 * n),
        sample.totals(),
        -infinite,
        status,
        widening,
    )
    return Fit._of(outcome, sample.precision)
