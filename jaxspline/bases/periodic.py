"""The periodic B-spline basis."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.recursion import cox_de_boor, knot_windows
from jaxspline.bases.tables import Live
from jaxspline.data.arrays import ArrayLike
from jaxspline.polynomial.spans import Frame
from jaxspline.support.arrays import safe_divide
from jaxspline.support.types import Numbers


def extend(knots: Numbers, degree: int, xp: ModuleType = jnp) -> Array:
    """The knots with `degree` more from the neighbouring periods at each end."""
    spans = len(knots) - 1
    place = np.arange(-degree, spans + degree + 1)
    turn, index = np.divmod(place, spans)
    moved = knots[index] + xp.asarray(turn, knots.dtype) * (knots[-1] - knots[0])
    return xp.where(place == spans, knots[-1], moved)


class PeriodicBasis(Basis):
    """Splines that repeat, with the knots' range as the period and one function for each span.

    Any x is wrapped into that range. The curve is as smooth where the ends meet as at any knot.

    >>> months = js.PeriodicBasis(js.uniform_knots(0, 12, 5))
    >>> months.size, bool(np.allclose(months(1.5), months(25.5)))
    (6, True)
    """

    def __init__(self, knots: ArrayLike, degree: int = 3) -> None:
        self._start(knots, degree, "periodic")

    @property
    def size(self) -> int:
        return self.offsets.shape[-1] - 1

    def _extended(self) -> Array:
        return extend(self.offsets, self.degree)

    def _on_spans(self, span: Array, frame: Frame) -> Live:
        windows = knot_windows(self._extended(), span + 1, 2 * self.degree)
        return Live(span, cox_de_boor(windows, frame))

    def _power_coefficients(self, count: int) -> Array:
        return jnp.ones((self.size, min(count, 1)), self.offsets.dtype)

    def _differentiate(self, working: Array) -> tuple[Basis, Array]:
        if not self.degree:
            return self, jnp.zeros_like(working)
        knots = self._extended()[1:]
        widths = knots[self.degree : self.degree + self.size] - knots[: self.size]
        steps = jnp.roll(working, -1) - working
        return self._replace(degree=self.degree - 1), safe_divide(self.degree * steps, widths)
