"""Quantile curves, in two stages.

The check loss has a corner, and so no curvature from which to choose lam or find standard errors.
Those come from the loss with its corner rounded. An interior-point method then finds the exact
minimum at that lam.
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.arrays import ArrayLike
from jaxspline.data.sample import Sample
from jaxspline.objectives.losses import Tilted
from jaxspline.objectives.objective import Cases, Found, Guess, Last, Objective, Working
from jaxspline.objectives.spread import closeness, measure, rescale
from jaxspline.support.arrays import epsilon, frozen
from jaxspline.support.batching import Shape

# The corner's width, in units of the residuals' scale times sqrt(q (1 - q)).
ROUNDING = 0.6
# A residual of this many times the scale has next to no say in lam.
CUTOFF = 12


def _within(residual: Array, limit: Array) -> Array:
    return jnp.where(abs(residual) < limit, residual, frozen(jnp.sign(residual) * limit))


class Quantile(Tilted):
    """As `loss`, the check loss, so that a share q of the points lies below the curve.

    The objective is `sum(w * max(q * r, (q - 1) * r)) + lam * roughness`, with r = y - f(x).

    Args:
        q: between 0 and 1. An array makes a batch, such as several quantiles of the same data.

    >>> x = np.linspace(0, 1, 100)
    >>> y = x + np.random.default_rng(0).normal(size=100)
    >>> fit = js.smoothing_spline(x, y, loss=js.Quantile(0.9))
    >>> round(float(np.mean(y < np.asarray(fit(x)))), 1)
    0.9
    """

    # Squared error has twice the slope.
    lam_factor: ClassVar[float] = 0.5

    def __init__(self, q: ArrayLike) -> None:
        self._read(q, "q")

    def prepare(self, sample: Sample, cases: Cases) -> tuple[Objective, Cases]:
        # If y is constant so are all its quantiles, and there is no scale to measure error by.
        varies = cases.largest(cases.y - cases.y[cases.present.argmax()]) > 0
        measured = cases._replace(spread=measure(sample.x, cases, jnp.ones_like(cases.y)))
        return self._replace(level=jnp.where(varies, self.level, 0.5)), measured

    def start(self, cases: Cases, lams: Shape) -> tuple[Guess, Any]:
        return cases.spread.first_guess(), None

    def _rounded(self, cases: Cases, guess: Guess) -> tuple[Array, Array, Array]:
        """The loss's slope, the curvature of a parabola above it, and the share that is its own."""
        width = ROUNDING * jnp.sqrt(self.level * (1 - self.level)) * guess.scale
        residual = _within(cases.y - guess.fitted, CUTOFF * guess.scale) / width
        cosine = 1 / jnp.sqrt(1 + residual**2)
        slope = self.level - 0.5 + residual * cosine / 2
        return slope, cosine / (2 * width), cases.mean(cosine**3) / cases.mean(cosine)

    def working(self, cases: Cases, guess: Guess, memory: Any) -> Working:
        """On average the weights are the density of the noise at the quantile."""
        slope, curvature, share = self._rounded(cases, guess)
        density = share * curvature
        variance = self.level * (1 - self.level) * cases.mean(cases.weights) / cases.mean(density)
        # A far point near an end would draw the curve out, and that roughness would spoil lam.
        trust = 1e-3 + closeness(cases.y - guess.fitted, CUTOFF * guess.scale) ** 2
        weights = cases.weights * density * trust
        return Working(guess.fitted + slope / density, weights, jnp.sqrt(variance))

    def advance(
        self, cases: Cases, guess: Guess, memory: None, found: Found
    ) -> tuple[Guess, Any, Array]:
        # Less than twice the step that the parabolas allow is sure to go downhill.
        gain = frozen(jnp.minimum(1.8 * self._rounded(cases, guess)[2], 1))
        fitted = guess.fitted + gain * (found.fitted - guess.fitted)
        found = found._replace(fitted=fitted)
        scale, change = rescale(cases, guess, found, cases.y - fitted)
        # This stage gives only lam and the statistics, which need half the digits.
        return Guess(fitted, scale), None, change * epsilon(change) ** 0.15

    def statistics(self, cases: Cases, guess: Guess, memory: Any, last: Last) -> dict[str, Array]:
        """As for a least-squares fit that is as precise."""
        _, weights, sigma = self.working(cases, guess, memory)
        assert sigma is not None
        density, undefined = weights.sum() / cases.weights.sum(), jnp.full_like(cases.n, jnp.nan)
        return {
            "weights": weights / density,
            "weight_scale": last.fit.weight_scale / density,
            "sigma": sigma / jnp.sqrt(density),
            "gcv": undefined,
            "reml": undefined,
        }

    def sequel(self, cases: Cases, guess: Guess, df: Array) -> tuple[Objective, Any]:
        unit = guess.scale + cases.spread.size / 100
        y = jnp.clip((cases.y - guess.fitted) / unit, -1e6, 1e6)
        barrier = 0.4 * self.level * (1 - self.level)
        larger = barrier + (abs(y) + jnp.sqrt(y**2 + 4 * barrier**2)) / 2
        smaller = barrier / (1 - barrier / larger)
        parts = jnp.where(y[None] > 0, jnp.stack([larger, smaller]), jnp.stack([smaller, larger]))
        memory = Interior(parts, barrier / parts, barrier, unit, guess.fitted, cases.n / df, 0 * df)
        return ExactQuantile(self.level), memory


class Interior(NamedTuple):
    """Each residual is `unit * (parts[0] - parts[1])`, and the loss's slope is `q - slacks[0]`."""

    parts: Array
    slacks: Array
    # What each product of a part and its slack is to become.
    barrier: Array
    unit: Array
    start: Array
    # About how many points hold up each part of the curve.
    crowd: Array
    rounds: Array


class ExactQuantile(Objective):
    """A primal-dual interior-point method. Each of its Newton steps is a least-squares fit."""

    level: Array
    lam_factor: ClassVar[float] = 0.5

    @property
    def _force(self) -> Array:
        """The size of a typical slope of the loss; one for the median."""
        return frozen(4 * self.level * (1 - self.level))

    def _newton(self, cases: Cases, fitted: Array, memory: Interior) -> tuple[Array, Array]:
        """The change in the loss's slope if these were the fitted values, and its rate."""
        parts, slacks, barrier, unit, start, crowd, _ = memory
        # The weights must stay within the precision of each other. This ceiling, and the floor
        # below, shorten steps but do not change where they lead.
        ceiling = self._force * crowd * epsilon(unit) ** -0.3
        curvature = 1 / ((parts / slacks).sum(axis=0) + 1 / ceiling)
        residual = (_within(cases.y - start, 1e6 * unit) - (fitted - start)) / unit
        return (residual - barrier * (1 / slacks[0] - 1 / slacks[1])) * curvature, curvature

    def working(self, cases: Cases, guess: Guess, memory: Interior) -> Working:
        change, curvature = self._newton(cases, guess.fitted, memory)
        slope, travelled = self.level - memory.slacks[0], abs(guess.fitted - memory.start)
        floor = (self._force / 2 + abs(slope)) / (1 + travelled / (10 * memory.unit))
        curvature += 3 * epsilon(curvature) ** 0.25 * frozen(floor)
        step = (slope + change) / curvature
        return Working(guess.fitted + memory.unit * step, cases.weights * curvature / memory.unit)

    def advance(
        self, cases: Cases, guess: Guess, memory: Interior, found: Found
    ) -> tuple[Guess, Any, Array]:
        parts, slacks, barrier, unit, start, crowd, rounds = memory
        change = self._newton(cases, frozen(found.fitted), memory)[0]
        d_slacks = jnp.stack([-change, change])
        d_parts = (barrier - parts * (slacks + d_slacks)) / slacks
        # The next curve does not need this one to be feasible, so each point goes as far as it can.
        fall = jnp.maximum(-d_parts / parts, -d_slacks / slacks).max(axis=0)
        gain = jnp.where(cases.present, 1 / jnp.maximum(fall / 0.98, 1), 0)
        parts, slacks = parts + gain[None] * d_parts, slacks + gain[None] * d_slacks
        gap = cases.mean((parts * slacks).mean(axis=0))
        # A barrier below the rounding error of the fits makes the rounds restless, so it rises.
        lowest = epsilon(gap) ** 0.5 / crowd * 1.15 ** jnp.maximum(rounds - 40, 0)
        lowest = self._force * jnp.minimum(lowest, epsilon(gap) ** 0.38)
        moved = cases.largest((found.fitted - guess.fitted) / (unit + abs(found.fitted - start)))
        # Points on the curve may trade slope for ever, but none may be cut short.
        unrest = jnp.maximum(gap - 2 * lowest, 0) + cases.mean((1 - gain) * abs(change)) * crowd
        memory = memory._replace(
            parts=parts, slacks=slacks, barrier=jnp.maximum(gap / 5, lowest), rounds=rounds + 1
        )
        return guess._replace(fitted=found.fitted), memory, moved / 3 + unrest / self._force
