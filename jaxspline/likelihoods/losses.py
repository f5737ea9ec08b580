"""Losses that charge points above and below the curve differently."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.data.arrays import ArrayLike, Host, read
from jaxspline.data.observations import Centring
from jaxspline.likelihoods.objective import (
    Cases,
    Iterate,
    Memory,
    Objective,
    Regression,
    WorkingData,
)
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.support.batching import Shape
from jaxspline.support.status import Status, first_fault


class Tilted(Objective):
    """A loss that charges `level` for a point above the curve and `1 - level` for one below."""

    level: Array

    def _read(self, level: ArrayLike, name: str) -> None:
        values = read(level, name)
        self._set(level=values.value.copy() if isinstance(values, Host) else values)
        if isinstance(values, Host) and not values.shape and not 0 < self.level < 1:
            raise ValueError(f"{name} must lie strictly between 0 and 1, found {level}.")

    @property
    def name(self) -> str:
        return f"loss=js.{type(self).__name__}(...)"

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.level)

    def fault(self, cases: Cases) -> Array:
        return first_fault((~((self.level > 0) & (self.level < 1)), Status.BAD_LEVEL))


class Asymmetric(Tilted):
    """As `loss`, squared error weighted by p above the curve and by 1 - p below it.

    With a small p the curve is the baseline under a spectrum's peaks (Eilers and Boelens); in
    general it is the p-th expectile. The data cannot tell a broad peak from the baseline, so give
    `lam` or `df`.

    Args:
        p: between 0 and 1. An array makes a batch.

    >>> x = np.linspace(0, 1, 100)
    >>> spectrum = x + 5 * np.exp(-(((x - 0.5) / 0.02) ** 2))
    >>> baseline = js.smoothing_spline(x, spectrum, lam=1, loss=js.Asymmetric(0.001))
    >>> round(float(baseline(0.5)), 2)
    0.5
    """

    rules: ClassVar[tuple[str, ...]] = ("df",)
    centring: ClassVar[Centring] = "used"

    def __init__(self, p: ArrayLike = 0.01) -> None:
        self._read(p, "p")

    def start(self, cases: Cases, lams: Shape) -> tuple[Iterate, Memory]:
        """With all points below, the first step is plain least squares."""
        top = jnp.where(cases.present, cases.y, -jnp.inf).max()
        size = cases.mean(abs(cases.y - cases.mean(cases.y))) + cases.largest(cases.y) / 100
        return Iterate(jnp.full_like(cases.y, top), jnp.zeros_like(top)), jnp.where(
            size > 0, size, 1
        )

    def working(self, cases: Cases, point: Iterate, memory: Memory) -> WorkingData:
        above = cases.y > point.fitted
        return WorkingData(cases.y, cases.weights * jnp.where(above, self.level, 1 - self.level))

    def update(
        self, cases: Cases, point: Iterate, size: Array, found: Regression
    ) -> tuple[Iterate, Memory, Array]:
        crossed = (cases.y > point.fitted) != (cases.y > found.fitted)
        change = cases.largest(jnp.where(crossed, cases.y - found.fitted, 0)) / size
        return point._replace(fitted=found.fitted), size, change

    def loss(self, y: Array, fitted: Array, scale: Array) -> Array:
        return jnp.where(y > fitted, self.level, 1 - self.level) * (y - fitted) ** 2

    def scores(
        self, cases: Cases, point: Iterate, memory: Memory, last: Outcome, plain: Scores
    ) -> Scores:
        return plain._replace(reml=jnp.full_like(cases.n, jnp.nan))
