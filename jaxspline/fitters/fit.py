"""The result of every fitter."""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.lookups import Orders
from jaxspline.data.arrays import ArrayLike, cast, read
from jaxspline.data.lengths import at_round_length, trimmed
from jaxspline.data.origin import Points
from jaxspline.fitters.statistics import Statistics
from jaxspline.likelihoods.families import FAMILIES
from jaxspline.polynomial.powers import per_unit
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.selection.widening import Widening
from jaxspline.support.arrays import (
    common_precision,
    is_traced,
    nan_unless,
    out_of_reach,
    safe_sqrt,
)
from jaxspline.support.batching import (
    Shape,
    batch_shape,
    largest_row,
    map_batch,
    query_batch,
    with_queries,
)
from jaxspline.support.compiling import FEW_NUMBERS, compiled, fetch
from jaxspline.support.float64 import as_precision
from jaxspline.support.groups import map_in_groups
from jaxspline.support.indexing import Batched
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status
from jaxspline.support.types import Numbers, PyTree


class Posterior(Protocol):
    def variance(self, curve: Any, x: Array, deriv: int) -> tuple[Array, Array]:
        """The variance of a derivative of the curve at the offsets x, with its unit of x.

        This is for noise of variance one at the solver's weight of one. It is NaN where the
        curve is undefined.
        """


class Selection(Pytree):
    """How cross-validation chose the number of knots.

    Attributes:
        scores: the mean squared error on held-out data with 0, 1, 2, ... interior knots.
    """

    scores: Array
    best: Array

    @property
    def n_interior(self) -> Array:
        """The number chosen."""
        return self.best.astype(jnp.int32)


class Fit(Batched):
    """A fitted curve with its statistics, or a batch of them. Call it like the curve.

    Attributes:
        spline: the curve.
        log_lam: the logarithm of `lam`, which does not overflow whatever the units.
        df: the effective degrees of freedom, the trace of the smoother matrix.
        selection: how the number of knots was chosen, if it was: a `Selection` from
            `regression_spline`, or a `KnotChoice` from `free_knot_spline`.
        family: the one that it was fitted with. The curve and `se` are on its link's scale.
    """

    spline: Any
    log_lam: Array
    df: Array
    statistics: Statistics
    posterior: Any
    weight_scale: Array
    # Floats, because an integer leaf would break `jax.grad` with respect to a fit.
    count: Array
    code: Array
    selection: Any
    family: str = static(default="gaussian")
    widening: Widening | None = None

    @classmethod
    def _of(
        cls,
        outcome: Outcome,
        precision: str,
        scores: Scores | None = None,
        family: str = "gaussian",
    ) -> Self:
        """The fit that users get, in their precision. All of it is NaN if it failed."""
        ok, scores = outcome.status == Status.OK, scores or outcome.scores()
        curve = outcome.curve._nan_unless(ok)
        shown = {name: getattr(scores, name) for name in Statistics._fields}
        fit = cls(
            spline=curve._replace(level=curve.level.in_precision(precision)),
            log_lam=nan_unless(ok, outcome.log_lam),
            df=nan_unless(ok, outcome.summary.df),
            statistics=Statistics.of(**nan_unless(ok, shown)),
            posterior=outcome.posterior,
            weight_scale=scores.weight_scale,
            count=outcome.totals.n,
            code=outcome.status.astype(float),
            selection=None,
            family=family,
            widening=scores.widening,
        )
        return as_precision(fit, precision)

    def __call__(self, x: ArrayLike, deriv: int = 0) -> Array:
        """The fitted curve, or its `deriv`-th derivative, at x."""
        return self.spline(x, deriv)

    def se(self, x: ArrayLike, deriv: int = 0) -> Array:
        """The posterior standard error of the curve, or of a derivative, at x, given lam.

        With the default lam, a quantile or free knots it is widened for what that leaves out.
        """
        return self._query(_standard_error, x, deriv)

    def mean(self, x: ArrayLike) -> Array:
        """The curve on the data's scale: the rate for counts, the probability for trials."""
        return self(x) if self.family == "gaussian" else self._query(_mean, x, 0)

    def interval(self, x: ArrayLike, level: float = 0.95, deriv: int = 0) -> tuple[Array, Array]:
        """The two ends of a pointwise band for `mean`, or for a derivative of the curve."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, found {level}.")
        reach = NormalDist().inv_cdf(0.5 + level / 2)
        return self._query(partial(_interval, reach=reach), x, deriv)

    def _query(self, function: Callable[..., PyTree], x: ArrayLike, deriv: int) -> PyTree:
        function = partial(function, deriv=self.spline._read_deriv(deriv))
        return at_round_length(function, self._bare(), self.spline._locate(x))

    def _bare(self) -> Self:
        """Without what queries do not need, and whose shapes would only compile them again."""
        return self._replace(statistics=self.statistics._replace(weights=None), selection=None)

    def _map_weights(self, function: Callable[[Array], Array]) -> Self:
        weights = jax.tree.map(function, self.statistics.weights)
        return self._replace(statistics=self.statistics._replace(weights=weights))

    def leverage(self, x: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """How much observations at x with these weights pull their own fitted values.

        At the fit's own x and weights this is the diagonal of the smoother matrix.
        """
        points = self.spline._locate(x)
        given = cast(read(1.0 if weights is None else weights, "weights"), points.dtype)
        batch_shape(x=points.shape, weights=given.shape)
        query_batch(self.batch_shape, given.shape, "weights")
        if len(points.shape) == 1 and isinstance(given, np.ndarray) and given.size == 1:
            given = np.broadcast_to(given, np.broadcast_shapes(given.shape, points.shape))
        return at_round_length(_leverage, self._bare(), points, given)

    @property
    def lam(self) -> Numbers:
        """The smoothing parameter in the data's own units; NumPy float64 if float32 overflows."""
        return exponential(self.log_lam)

    @property
    def sigma(self) -> Array:
        """The noise at unit weight, `sqrt(RSS / (n - df))`; NaN if the curve interpolates."""
        return self.statistics.shown("sigma")

    @property
    def dispersion(self) -> Array:
        """The square of `sigma`. With a family, the variance over the one that it assumes."""
        return self.sigma**2

    @property
    def gcv(self) -> Array:
        """The generalized cross-validation score, `n * RSS / (n - df)**2`."""
        return self.statistics.shown("gcv")

    @property
    def reml(self) -> Array:
        """Minus the restricted log-likelihood, with the variance profiled out."""
        return self.statistics.shown("reml")

    @property
    def weights(self) -> Numbers | None:
        """With a `loss` or a `family`, each row's final weight; NaN if it is absent."""
        return self.statistics.shown("weights")

    @property
    def n(self) -> Array:
        """The number of observations used."""
        return self.count.astype(jnp.int32)

    @property
    def status(self) -> Array:
        """A `Status` value for each curve."""
        return self.code.astype(jnp.int32)

    @property
    def ok(self) -> Array:
        return ~self.code.astype(bool)

    @property
    def batch_shape(self) -> Shape:
        return self.df.shape

    def _describe(self) -> str:
        if out_of_reach(self):
            where = "traced" if is_traced(self) else "on several machines"
            return f"{where}, batch_shape={self.batch_shape}"
        codes = np.asarray(self.code).astype(int)
        if self.batch_shape:
            found = zip(*np.unique(codes, return_counts=True), strict=True)
            counts = [f"{count} {Status(code).name}" for code, count in found]
            df = np.asarray(self.df)[codes == 0]
            spread = [f"df from {df.min():.3g} to {df.max():.3g}"] if df.size else []
            return ", ".join([f"batch_shape={self.batch_shape}", *counts, *spread])
        if codes:
            return f"{Status(int(codes)).name}: {Status(int(codes)).message}"
        numbers = {"df": self.df, "lam": self.lam, "sigma": self.sigma}
        style: Any = {"float_kind": "{:.4g}".format}
        shown = [
            f"{name}={np.array2string(np.asarray(value), separator=', ', formatter=style)}"
            for name, value in numbers.items()
        ]
        return ", ".join([f"n={int(self.count)}", *shown, f"spline={self.spline!r}"])


def exponential(log_lam: Array) -> Numbers:
    if not out_of_reach(log_lam) and log_lam.dtype == np.float32:
        logs = fetch(log_lam, np.float64)
        if (np.isfinite(logs) & (abs(logs) > 87)).any():
            return np.exp(logs)
    return jnp.exp(log_lam)


def raise_if_failed(status: Array, on_host: bool) -> None:
    """One curve of host data fails loudly. Anything else carries its status."""
    if on_host and not status.shape and not is_traced(status) and (code := int(fetch(status))):
        raise ValueError(Status(code).message)


def as_given[AnyFit: Fit](fit: AnyFit, length: int, on_host: bool) -> AnyFit:
    """Raise if that is due, and show no weights of padding."""
    raise_if_failed(fit.code, on_host)
    return fit._map_weights(partial(trimmed, length=length, axis=-1))


def _map_points(function: Callable[..., Array], fit: Fit, *queries: Points | Array) -> Array:
    fit, *queries = common_precision((fit, *queries))  # type: ignore[assignment]
    arguments = [(fit, fit.batch_shape), *with_queries(fit.batch_shape, *queries)]
    if not fit.batch_shape:
        return map_batch(function, *arguments)
    return map_in_groups(function, largest_row(*arguments), *arguments)


def _variance(fit: Fit, points: Points, deriv: int | Orders) -> tuple[Array, Array]:
    return fit.posterior.variance(fit.spline, fit.spline._offsets(points), deriv)


@partial(compiled, brief_up_to=4 * FEW_NUMBERS, static_argnames="deriv")
def _standard_error(fit: Fit, points: Points, deriv: int | Orders) -> Array:
    def one(fit: Fit, points: Points) -> Array:
        variance, x_unit = _variance(fit, points, deriv)
        known = ~jnp.isnan(variance) & ~jnp.isnan(fit.sigma)
        bounded = known & (variance < jnp.inf)
        sigma = jnp.where(bounded, fit.sigma, 0) / jnp.sqrt(fit.weight_scale)
        if fit.widening:
            sigma *= jnp.where(bounded, fit.widening.at(fit.spline._offsets(points)), 0)
        order = deriv if isinstance(deriv, int) else 1  # a mixed derivative has one unit for all
        error = per_unit(sigma * safe_sqrt(jnp.where(bounded, variance, 0)), x_unit, order)
        return jnp.where(bounded, error, jnp.where(known, jnp.inf, jnp.nan))

    return _map_points(one, fit, points)


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="deriv")
def _mean(fit: Fit, points: Points, deriv: int | Orders) -> Array:
    return _on_scale_of_data(fit, fit.spline._values(points, deriv), deriv)


@partial(compiled, brief_up_to=4 * FEW_NUMBERS, static_argnames="deriv")
def _interval(fit: Fit, points: Points, deriv: int | Orders, reach: float) -> tuple[Array, ...]:
    curve, error = fit.spline._values(points, deriv), _standard_error(fit, points, deriv)
    return tuple(_on_scale_of_data(fit, curve + side * error, deriv) for side in (-reach, reach))


def _on_scale_of_data(fit: Fit, curve: Array, deriv: int | Orders) -> Array:
    known = ~jnp.isnan(curve)
    family = None if np.any(deriv) else FAMILIES[fit.family]
    return nan_unless(known, family.inverse_link(jnp.where(known, curve, 0))) if family else curve


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _leverage(fit: Fit, points: Points, weights: Array) -> Array:
    def one(fit: Fit, points: Points, weights: Array) -> Array:
        variance = _variance(fit, points, 0)[0]
        shape = np.broadcast_shapes(variance.shape, weights.shape)
        variance, weights = jnp.broadcast_to(variance, shape), jnp.broadcast_to(weights, shape)
        known = fit.ok & ~jnp.isnan(variance) & ~(weights < 0)
        counts = known & (weights > 0)
        share = jnp.where(counts, weights, 0) / fit.weight_scale
        return nan_unless(known, share * jnp.where(counts, variance, 0))

    return _map_points(one, fit, points, weights)
