"""The second derivatives of a cubic interpolant, from a diagonally dominant tridiagonal system."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.kalman.filters import LONG
from jaxspline.support.arrays import safe_divide


def _previous(values: Array) -> Array:
    return jnp.pad(values[:-1], (1, 0))


def _next(values: Array) -> Array:
    return jnp.pad(values[1:], (0, 1))


def _solve(lower: Array, diagonal: Array, upper: Array, _: object, rhs: Array) -> Array:
    if rhs.size <= LONG:
        return _eliminate(lower, diagonal, upper, rhs)
    return lax.platform_dependent(lower, diagonal, upper, rhs, cpu=_eliminate, default=_reduce)


def _reduce(lower: Array, diagonal: Array, upper: Array, rhs: Array) -> Array:
    """Parallel cyclic reduction. Each step squares the neighbours' weight, which starts at 1/2."""

    def step(level: Array, rows: Array) -> Array:
        lower, upper, rhs = rows
        before, after = jnp.roll(rows, 2**level, axis=1), jnp.roll(rows, -(2**level), axis=1)
        new = [-lower * before[0], -upper * after[1], rhs - lower * before[2] - upper * after[2]]
        return jnp.stack(new) / (1 - lower * before[1] - upper * after[0])[None]

    rows = jnp.stack([lower.at[0].set(0), upper.at[-1].set(0), rhs]) / diagonal[None]
    return lax.fori_loop(0, 8, step, rows)[2]


def _eliminate(lower: Array, diagonal: Array, upper: Array, rhs: Array) -> Array:
    def forward(carried: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        lower, diagonal, upper, rhs = row
        carried = jnp.stack([upper, rhs - lower * carried[1]]) / (diagonal - lower * carried[0])
        return carried, carried

    def backward(after: Array, row: Array) -> tuple[Array, Array]:
        value = row[1] - row[0] * after
        return value, value

    reduced = lax.scan(forward, jnp.zeros_like(rhs, shape=2), (lower, diagonal, upper, rhs))[1]
    return lax.scan(backward, jnp.zeros_like(rhs[0]), reduced, reverse=True)[1]


def solve_tridiagonal(lower: Array, diagonal: Array, upper: Array, rhs: Array) -> Array:
    """Without pivoting. A derivative costs one more solve."""
    return lax.custom_linear_solve(
        lambda values: lower * _previous(values) + diagonal * values + upper * _next(values),
        rhs,
        solve=partial(_solve, lower, diagonal, upper),
        transpose_solve=partial(_solve, _previous(upper), diagonal, _next(lower)),
    )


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
        return solve_tridiagonal(lower, jnp.where(unknown, diagonal, 1), upper, rhs)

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
