"""The Cox-de Boor recursion, run once a span on polynomials in place of numbers."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.polynomial.powers import pad_last
from jaxspline.polynomial.spans import Frame
from jaxspline.support.arrays import safe_divide


def knot_windows(extended: Array, first: Array, width: int) -> Array:
    """The `width` knots from each index in `first` on."""
    return extended[first[:, None] + jnp.arange(width, dtype=first.dtype)[None, :]]


def cox_de_boor(windows: Array, frame: Frame) -> Array:
    """The B-splines that live on each span, as polynomials in the span's frame.

    One step raises the degree to k, and a term with a zero denominator counts as zero:

        B[i, k] = (x - t[i]) / (t[i+k] - t[i]) * B[i, k-1]
                + (t[i+k+1] - x) / (t[i+k+1] - t[i+1]) * B[i+1, k-1]

    Args:
        windows: for each span, the `degree` knots up to its left end and the `degree` knots from
            its right end.

    Returns:
        Shape (spans, degree + 1 functions, degree + 1 powers).
    """
    degree = windows.shape[1] // 2
    start = jnp.ones_like(frame.anchor, shape=(len(windows), 1, 1))
    start = jnp.pad(start, ((0, 0), (0, degree), (0, degree)))
    if not degree:
        return start
    anchor, scale = frame.anchor[:, None, None], frame.scale[:, None, None]

    def raise_degree(splines: Array, ends: tuple[Array, Array]) -> tuple[Array, None]:
        left, right = (end[:, :, None] for end in ends)
        share = safe_divide(1.0, right - left)
        sloped = (scale * share) * pad_last(splines[..., :-1], 1, 0)
        rising = ((anchor - left) * share) * splines + sloped
        falling = ((right - anchor) * share) * splines - sloped
        return falling + jnp.pad(rising[:, :-1], ((0, 0), (1, 0), (0, 0))), None

    step, function = np.ogrid[1 : degree + 1, : degree + 1]
    function = np.minimum(function, step - 1)  # the functions past these are still zero
    ends = tuple(
        windows[:, i].swapaxes(0, 1) for i in (degree - step + function, degree + function)
    )
    return lax.scan(raise_degree, start, ends)[0]  # type: ignore[arg-type]


def power_coefficients(windows: Array, count: int, xp: ModuleType = jnp) -> Array:
    """The B-spline coefficients of 1, x, x**2, ..., by Marsden's identity.

    The coefficient of x**k is the mean of all products of k of a function's inner knots, which
    are its row of `windows`.
    """
    one = xp.ones(windows.shape[:-1], windows.dtype)
    means = [one, *[0 * one] * (count - 1)][:count]
    for seen in range(1, windows.shape[-1] + 1):
        for power in reversed(range(1, count)):
            with_knot = windows[..., seen - 1] * means[power - 1]
            means[power] = means[power] + (with_knot - means[power]) * (power / seen)
    return xp.stack(means, axis=-1) if count else windows[..., :0]
