"""The natural cubic spline basis."""

from types import ModuleType

import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.tables import Live
from jaxspline.data.arrays import ArrayLike
from jaxspline.polynomial.spans import Frame, in_order
from jaxspline.support.arrays import take


class NaturalBasis(Basis):
    """Cubic splines that are straight beyond the end knots, with one function for each knot.

    The functions are cubic B-splines, with the outermost at each end shared out between its two
    neighbours so that the second derivative is zero there. The end knots must not be repeated.

    >>> basis = js.NaturalBasis([0, 1, 2, 4])
    >>> basis.size, float(abs(basis([0, 4, 9], deriv=2)).max()) < 1e-6
    (4, True)
    """

    def __init__(self, knots: ArrayLike) -> None:
        self._start(knots, 3, "linear")

    @property
    def size(self) -> int:
        return self.offsets.shape[-1]

    @property
    def _nonnegative(self) -> bool:
        return False

    def _valid(self, xp: ModuleType = jnp) -> Array:
        knots = self.offsets
        return in_order(knots, xp) & (knots[1] > knots[0]) & (knots[-1] > knots[-2])

    def _overhangs(self) -> tuple[Array, Array]:
        """At each end, how far the outermost B-spline's coefficient lies past the next two."""
        knots, second = self.offsets, min(2, self.size - 1)
        left = (knots[1] - knots[0]) / (knots[second] - knots[0])
        return left, (knots[-1] - knots[-2]) / (knots[-1] - knots[-1 - second])

    def _on_spans(self, span: Array, frame: Frame) -> Live:
        bsplines = BSplineBasis._like(self)._on_spans(span, frame).polynomials
        width, last = min(4, self.size), self.size - 1
        first = jnp.clip(span - 1, 0, self.size - width)
        # How much of each live B-spline goes into each live function.
        source = span[:, None, None] + jnp.arange(-1, 3, dtype=span.dtype)[None, None, :]
        own = first[:, None, None] + jnp.arange(width, dtype=span.dtype)[None, :, None]
        share = (own == source).astype(bsplines.dtype)
        for outer, distance, overhang in zip(
            (source < 0, source > last), (own, last - own), self._overhangs(), strict=True
        ):
            folded = take(
                jnp.stack([1 + overhang, -overhang, 0 * overhang]), jnp.minimum(distance, 2)
            )
            share = jnp.where(outer, folded, share)
        return Live(first, (share[..., None] * bsplines[:, None]).sum(axis=2))

    def _power_coefficients(self, count: int) -> Array:
        return BSplineBasis._like(self)._power_coefficients(min(count, 2))[1:-1]

    def _in_bsplines(self, working: Array) -> tuple[Basis, Array]:
        left, right = self._overhangs()
        before = working[:1] + left * (working[:1] - working[1:2])
        after = working[-1:] + right * (working[-1:] - working[-2:-1])
        return BSplineBasis._like(self), jnp.concatenate([before, working, after])
