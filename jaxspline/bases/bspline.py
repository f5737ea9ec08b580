"""The B-spline basis."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.recursion import cox_de_boor, knot_windows, power_coefficients
from jaxspline.bases.tables import Live
from jaxspline.data.arrays import ArrayLike
from jaxspline.polynomial.spans import Frame
from jaxspline.support.arrays import safe_divide
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.compiling import sends_constants

# Each rule of extrapolation, and the rule that the derivative then follows.
EXTRAPOLATIONS = {
    "linear": "constant",
    "polynomial": "polynomial",
    "constant": "zero",
    "zero": "zero",
    "nan": "nan",
}


class BSplineBasis(Basis):
    """All splines of one degree on given knots, as B-splines: nonnegative, local, summing to one.

    With k interior knots there are `degree + 1 + k` functions.

    Args:
        knots: nondecreasing breakpoints, both ends included. A knot that stands m times leaves
            `degree - m` continuous derivatives.
        degree: from 0 (steps) to 15.
        extrapolate: what a curve does outside the knots. It follows its tangent ("linear"),
            its end polynomial ("polynomial") or its end value ("constant"), or it is "zero" or
            "nan". Derivatives obey the same rule.
        continuity: the highest derivative that is continuous at the knots, from -1 (jumps) to
            `degree - 1`, the default. It repeats each interior knot as often as that takes.

    >>> basis = js.BSplineBasis([0, 1, 2], degree=1)
    >>> basis([0.5, 2.0]).tolist()
    [[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]
    """

    @sends_constants
    def __init__(
        self,
        knots: ArrayLike,
        degree: int = 3,
        *,
        extrapolate: str = "linear",
        continuity: int | None = None,
    ) -> None:
        self._start(knots, degree, one_of(extrapolate, "extrapolate", EXTRAPOLATIONS))
        if continuity is not None:
            copies = degree - whole_number(continuity, "continuity", -1, degree - 1)
            last = self.offsets.shape[-1] - 1
            self._set(offsets=self.offsets[..., np.r_[0, np.arange(1, last).repeat(copies), last]])

    @staticmethod
    def _like(basis: Basis) -> BSplineBasis:
        """The B-splines with another basis's knots, degree and extrapolation."""
        return BSplineBasis._assemble(**vars(basis))

    @property
    def size(self) -> int:
        return self.offsets.shape[-1] - 1 + self.degree

    def _extended(self) -> Array:
        """The knots with each end standing `degree + 1` times."""
        return jnp.pad(self.offsets, self.degree, mode="edge")

    def _on_spans(self, span: Array, frame: Frame) -> Live:
        windows = knot_windows(self._extended(), span + 1, 2 * self.degree)
        return Live(span, cox_de_boor(windows, frame))

    def _power_coefficients(self, count: int) -> Array:
        knots = self._standardized(self._extended())
        return power_coefficients(
            knot_windows(knots, jnp.arange(self.size) + 1, self.degree), count
        )

    def _differentiate(self, working: Array) -> tuple[Basis, Array]:
        rule = EXTRAPOLATIONS[self.extrapolate]
        lower = self._like(self)._replace(degree=max(self.degree - 1, 0), extrapolate=rule)
        if not self.degree:
            return lower, jnp.zeros_like(working)
        knots = self._extended()[1:-1]
        widths = knots[self.degree :] - knots[: -self.degree]
        return lower, safe_divide(self.degree * jnp.diff(working), widths)
