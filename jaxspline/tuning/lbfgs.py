"""L-BFGS (Nocedal and Wright 2006, section 7.2) that takes one evaluation a step, and stops.

The directions are optax's. Its line searches would compile the held-out loss twice more, so here a
step that does not go downhill is simply tried again, shorter, as the next step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
lazy import optax

from jaxspline.support.arrays import either, safe_divide
from jaxspline.support.types import PyTree

# Bounds on the greatest change of a parameter: in the first step, in any, and in one worth taking.
FIRST_STEP, LONGEST_STEP, SHORTEST_STEP = 0.25, 1.0, 1e-5
# The share of the promised gain that a step must achieve (Armijo's condition).
SUFFICIENT = 1e-4


class Search(NamedTuple):
    """The best point so far, and the step from it that is being tried."""

    point: Array
    value: Array
    slope: Array
    step: Array
    curvatures: PyTree
    # How many steps in a row have promised next to nothing.
    futile: Array

    @staticmethod
    def at(point: Array) -> Search:
        zeros, curvatures = jnp.zeros_like(point), optax.scale_by_lbfgs().init(point)
        return Search(point, jnp.full((), jnp.inf, float), zeros, zeros, curvatures, jnp.int32(0))

    @property
    def converged(self) -> Array:
        return (self.futile >= 2) | (abs(self.step).max() < SHORTEST_STEP)

    def update(
        self, value: Array, slope: Array, scales: Array, tolerance: Array
    ) -> tuple[Search, Array]:
        """The next search, given what was found at `point + step`, and whether that was accepted.

        Args:
            scales: changes of the parameters that have about the same effect.
            tolerance: a gain that is not worth a step.
        """
        point, promised = self.point + self.step, -(self.slope * self.step).sum()
        accepted = value < self.value - SUFFICIENT * promised

        # Where the loss bends downwards, the curvatures so far say nothing of the way on.
        curved = ((slope - self.slope) * self.step).sum() > 0
        method = optax.scale_by_lbfgs()
        curvatures = either(curved, self.curvatures, method.init(point))
        direction, curvatures = method.update(slope * scales, curvatures, point / scales)
        size = abs(direction * scales).max()
        bold = jnp.clip(2 * abs(self.step).max(), FIRST_STEP, LONGEST_STEP)
        length = jnp.where(curved, jnp.minimum(size, LONGEST_STEP), bold)
        step = -direction * scales * safe_divide(length, size)
        futile = jnp.where(-(slope * step).sum() < tolerance, self.futile + 1, 0)
        onward = Search(point, value, slope, step, curvatures, futile)

        # The minimum of the parabola through both values with the first slope.
        share = promised / (2 * (value - self.value + promised))
        share = jnp.clip(jnp.nan_to_num(share), 0.1, 0.5)
        futile = jnp.where(share * promised < tolerance, self.futile + 1, self.futile)
        return either(
            accepted, onward, self._replace(step=share * self.step, futile=futile)
        ), accepted
