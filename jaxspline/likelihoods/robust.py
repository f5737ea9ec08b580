"""Robust fits: an M-estimate with Tukey's biweight (Beaton and Tukey 1974)."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Sample
from jaxspline.likelihoods.objective import Cases, Iterate, Objective, Regression, WorkingData
from jaxspline.likelihoods.pilot import Pilot, pilot
from jaxspline.likelihoods.spread import Extent, bend_allowance, closeness
from jaxspline.likelihoods.windows import Series
from jaxspline.selection.criteria import CRITERIA, Noise
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.support.arrays import safe_divide, safe_sqrt, take
from jaxspline.support.batching import Shape

# In standard deviations: 95% efficient on normal noise. The weights then keep this much of the
# noise's variance.
CUTOFF, KEPT_VARIANCE = 4.685, 0.828
# The least variance of rounded y, in squared steps: twice that of the rounding itself.
ROUNDING_VARIANCE = 1 / 6


class _Measured(NamedTuple):
    """What is measured of the data before any fit."""

    pilot: Pilot
    extent: Extent
    series: Series


class Robust(Objective):
    """A point far enough away has no weight at all, in the curve or in the scale.

    Its memory is the pilot's slack, which widens the cut-off until sharp features have been fitted.
    """

    rules: ClassVar[tuple[str, ...]] = ("df", "default", *CRITERIA)

    @property
    def name(self) -> str:
        return 'loss="robust"'

    def prepare(self, sample: Sample, cases: Cases) -> tuple[Objective, Cases]:
        series = Series.of(sample.x, cases)
        extent = Extent.of(series)
        found = pilot(series, extent, take(self._factors(cases), series.order))
        found = found._replace(
            curve=series.restored(found.curve), slack=series.restored(found.slack)
        )
        return self, cases._replace(measured=_Measured(found, extent, series))

    def start(self, cases: Cases, lams: Shape) -> tuple[Iterate, Array]:
        found = cases.measured.pilot
        return Iterate(found.curve, jnp.maximum(found.scale, found.least)), found.slack

    def _factors(self, cases: Cases) -> Array:
        share = cases.weights * (cases.n / cases.weights.sum())
        return jnp.sqrt(jnp.where(cases.present, share, 1))

    def _trust(self, cases: Cases, point: Iterate, slack: Array) -> tuple[Array, Array]:
        """Each point's share of its weight, and its residual."""
        residuals = (cases.y - point.fitted) * self._factors(cases)
        allowance = self._factors(cases) * bend_allowance(cases.measured.series, point.fitted)
        trust = closeness(residuals, jnp.hypot(CUTOFF * point.scale, allowance) + slack) ** 2
        return jnp.where(cases.present, trust, 0), residuals

    def working(self, cases: Cases, point: Iterate, memory: Array) -> WorkingData:
        # Rounded y have steps that are no part of the curve, so lam takes those for noise.
        least = (
            ROUNDING_VARIANCE * cases.measured.extent.resolution**2 * cases.weights.sum() / cases.n
        )
        noise = Noise(least, jnp.asarray(True))
        return WorkingData(cases.y, cases.weights * self._trust(cases, point, memory)[0], noise)

    def update(
        self, cases: Cases, point: Iterate, slack: Array, found: Regression
    ) -> tuple[Iterate, Array, Array]:
        least, size = cases.measured.pilot.least, cases.measured.extent.size
        trust, residuals = self._trust(cases, point._replace(fitted=found.fitted), slack)
        square = jnp.where(trust > 0, trust * residuals**2, 0).sum()
        variance = safe_divide(square, jnp.maximum(trust.sum() - found.df, 1)) / KEPT_VARIANCE
        scale = jnp.maximum(safe_sqrt(variance), jnp.maximum(point.scale / 2, least))
        change = cases.largest(found.fitted - point.fitted) + abs(scale - point.scale)
        left = jnp.where(slack > point.scale, slack / 2, 0)
        return Iterate(found.fitted, scale), left, (change + cases.largest(slack)) / (size + scale)

    def loss(self, y: Array, fitted: Array, scale: Array) -> Array:
        """Tukey's, which is the squared error near the curve and level beyond the cut-off."""
        return (CUTOFF * scale) ** 2 / 3 * (1 - closeness(y - fitted, CUTOFF * scale) ** 3)

    def loss_scale(self, sample: Sample) -> Array:
        return self.start(self.prepare(sample, Cases.of(sample))[1], ())[0].scale

    def scores(
        self, cases: Cases, point: Iterate, memory: Array, last: Outcome, plain: Scores
    ) -> Scores:
        return plain._replace(sigma=plain.sigma / KEPT_VARIANCE**0.5)
