"""To SciPy's `PPoly`."""

import numpy as np
lazy from scipy.interpolate import PPoly

from jaxspline.support.types import Numbers


def to_ppoly(knots: Numbers, coef: Numbers, drift_terms: int | None) -> PPoly:
    """From rising powers about each piece's left knot. Each tail becomes a span of its own."""
    wide = np.flatnonzero(np.diff(knots) > 0)
    breaks, spans = np.r_[knots[wide], knots[-1]], coef[..., wide + 1, :]
    extrapolate: bool | str = True
    if drift_terms is None:
        width, terms = np.ptp(knots) or 1.0, coef.shape[-1]
        about = np.polynomial.Polynomial([-width, 1])
        moved = np.array([np.pad((about**k).coef, (0, terms - k - 1)) for k in range(terms)])
        spans = np.concatenate([coef[..., :1, :] @ moved, spans, coef[..., -1:, :]], axis=-2)
        breaks = np.r_[knots[0] - width, breaks, knots[-1] + width]
    else:
        extrapolate = "periodic" if drift_terms == 1 else False
    return PPoly(spans[..., ::-1].swapaxes(-1, -2), breaks, extrapolate, coef.ndim - 2)
