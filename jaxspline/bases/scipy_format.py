"""To and from SciPy's `BSpline`."""

import numpy as np
lazy from scipy.interpolate import BSpline

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.periodic import PeriodicBasis, extend
from jaxspline.data.origin import Origin
from jaxspline.support.types import Numbers


def to_bspline(basis: Basis, working: Numbers, level: Origin) -> BSpline:
    """From a B-spline or periodic basis with the batch shape of its coefficients."""
    knots = basis.origin.shared_row(basis.offsets)
    degree, coef = basis.degree, level.in_float64(working)
    if basis.periodic:
        coef = coef[..., np.arange(basis.size + degree) % basis.size]
        return BSpline(extend(knots, degree, np), coef, degree, "periodic", axis=-1)
    # SciPy needs end spans with a width, so the functions that are zero everywhere go.
    first, last = (knots == knots[0]).sum() - 1, (knots < knots[-1]).sum()
    knots, coef = np.pad(knots[first : last + 1], degree, "edge"), coef[..., first : last + degree]
    extrapolates = basis.extrapolate == "polynomial"
    if not extrapolates and basis.offsets.dtype == np.float32:
        # The ends were rounded, and must not now leave out the data that set them.
        margin = np.spacing(np.abs(np.asarray(basis.offsets)).max())
        knots[: degree + 1] -= margin
        knots[-degree - 1 :] += margin
    return BSpline(knots, coef, degree, extrapolates, axis=-1)


def from_bspline(bspline: BSpline) -> tuple[Basis, np.ndarray]:
    """A basis on SciPy's base interval, and the coefficients in it."""
    if not all(hasattr(bspline, name) for name in ("t", "c", "k", "extrapolate")):
        raise TypeError(
            f"bspline must be a scipy.interpolate.BSpline, found {type(bspline).__name__}."
        )
    t, degree = np.array(bspline.t, np.float64), int(bspline.k)
    size = len(t) - degree - 1
    coef, knots = np.moveaxis(np.array(bspline.c[:size]), 0, -1), t[degree : size + 1].copy()
    if bspline.extrapolate == "periodic":
        own = coef[..., : size - degree]
        wraps = np.allclose(
            coef, own[..., np.arange(size) % own.shape[-1]], 0, 1e-9 * abs(coef).max()
        )
        if not (wraps and np.allclose(t, extend(knots, degree, np), 0, 1e-9 * np.ptp(t))):
            raise ValueError(
                "bspline repeats, but its knots and coefficients do not, so it is not smooth where "
                "the ends meet. Set its extrapolate to False to convert one period."
            )
        return PeriodicBasis(knots, degree), own
    for _ in range(2):  # clamp the left end, mirror, and again
        _clamp_left(t, coef, degree)
        t, coef = -t[::-1], coef[..., ::-1]
    return BSplineBasis(
        knots, degree, extrapolate="polynomial" if bspline.extrapolate else "nan"
    ), coef


def _clamp_left(t: np.ndarray, coef: Numbers, degree: int) -> None:
    """Insert the first knot of the base interval until it stands `degree + 1` times, in place."""
    for level in range(1, degree + 1):
        for i in range(degree + 1 - level):
            if t[degree] > t[i + level]:
                share = (t[degree] - t[i + level]) / (t[i + degree + 1] - t[i + level])
                coef[..., i] += share * (coef[..., i + 1] - coef[..., i])
    t[:degree] = t[degree]
