"""The second derivatives of a cubic interpolant, from a diagonally dominant tridiagonal system."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspline.support.arrays import safe_divide


def _previous(values: Array) -> Array:
    return jnp.pad(values[:-1], (1, 0))


def curvatures(gaps: Array, secants: Array, last: Array, ends: str, slopes: Array) -> Array:
    """The second derivative M at each site, from the continuity of the slope there:

        gap[i-1] M[i-1] + 2 (gap[i-1] + gap[i]) M[i] + gap[i] M[i+1] = 6 (secant[i] - secant[i-1])

    Args:
        gaps, secants: from each site to the next; zero from the `last` real site on.
        ends: the boundary condition.
        slopes: at the two ends, if they are clamped.
    """
    site = jnp.arange(gaps.size, dtype=last.dtype)
    lower, upper = _previous(gaps), gaps
    diagonal, rhs = 2 * (lower + upper), 6 * (secants - _previous(secants))
    inner = (site > 0) & (site < last)

    def solve_at(unknown: Array, lower: Array, diagonal: Array, upper: Array, rhs: Array) -> Array:
        lower, upper, rhs = (jnp.where(unknown, part, 0) for part in (lower, upper, rhs))
        rows = lower.at[0].set(0), jnp.where(unknown, diagonal, 1), upper.at[-1].set(0)
        return lax.linalg.tridiagonal_solve(*rows, rhs[:, None])[:, 0]

    def at(values: Array, index: Array | int) -> Array:
        return values[jnp.clip(index, 0, gaps.size - 1)]

    if ends == "natural":
        return solve_at(inner, lower, diagonal, upper, rhs)
    if ends == "clamped":
        rhs += 6 * (jnp.where(site == last, slopes[1], 0) - jnp.where(site == 0, slopes[0], 0))
        return solve_at((site <= last) & (last > 0), lower, diagonal, upper, rhs)
    if ends == "periodic":
        # Add to the natural spline as much of the response to M = 1 at both ends as joins them.
        natural = solve_at(inner, lower, diagonal, upper, rhs)
        load = jnp.where(site == 1, lower, 0) + jnp.where(site == last - 1, upper, 0)
        response = jnp.where(inner, solve_at(inner, lower, diagonal, upper, -load), 1)
        first_gap, last_gap = gaps[0], at(gaps, last - 1)

        def at_seam(values: Array) -> Array:
            neighbours = first_gap * at(values, 1) + last_gap * at(values, last - 1)
            return neighbours + 2 * (first_gap + last_gap) * values[0]

        mismatch = 6 * (secants[0] - at(secants, last - 1)) - at_seam(natural)
        return natural + safe_divide(mismatch, at_seam(response)) * response

    # Not-a-knot: M at each end lies on the line through the next two, or equals the only other.
    reach = [safe_divide(gaps[0], at(gaps, 1)), safe_divide(at(gaps, last - 1), at(gaps, last - 2))]
    left, right = (jnp.where(last > 2, ratio, 0) for ratio in reach)
    from_left, from_right = jnp.where(site == 1, lower, 0), jnp.where(site == last - 1, upper, 0)
    bends = solve_at(
        inner,
        lower - from_left - from_right * right,
        diagonal + from_left * (1 + left) + from_right * (1 + right),
        upper - from_right - from_left * left,
        rhs,
    )
    start = at(bends, 1) + left * (at(bends, 1) - at(bends, 2))
    end = at(bends, last - 1) + right * (at(bends, last - 1) - at(bends, last - 2))
    return jnp.where(site == 0, start, jnp.where(site == last, end, bends))
