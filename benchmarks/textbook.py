"""Interpolation, the sparse design and the other bases."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspline as js
from benchmarks.data import AT, clamped, noisy_sine, uneven_knots
from benchmarks.harness import Case, Peer, Work


def interpolate() -> Case:
    x, y = map(jnp.asarray, noisy_sine((10_000, 200)))
    middles = np.asarray(x[:, 99] + x[:, 100])[:, None] / 2

    def interpax() -> Work:
        from interpax import CubicSpline

        return partial(
            jax.jit(jax.vmap(partial(CubicSpline, bc_type="natural", check=False))), x, y
        )

    def their_values(curves: Any) -> Any:
        return jax.vmap(lambda curve, at: curve(at))(curves, middles)

    peer = Peer("interpax CubicSpline under vmap", interpax, 2, "interpax", their_values)
    return Case(partial(js.interpolating_spline, x, y), [peer], lambda curves: curves(middles))


def sparse_design() -> Case:
    x, knots = noisy_sine(10**6, ordered=False)[0], uneven_knots(64)

    def scipy() -> Work:
        from scipy.interpolate import BSpline

        return partial(BSpline.design_matrix, x, clamped(knots), 3)

    peer = Peer("SciPy design_matrix", scipy, 5, "scipy", lambda matrix: matrix.data.reshape(-1, 4))
    return Case(partial(js.BSplineBasis(knots).local, jnp.asarray(x)), [peer], lambda pair: pair[1])


def beside_bsplines(kind: Any, fits: bool) -> Case:
    x, y = map(jnp.asarray, noisy_sine(10**6, ordered=False))

    def work(kind: Any) -> Work:
        basis = kind(uneven_knots(64))
        if fits:
            return partial(js.penalized_spline, x, y, basis, lam=1.0)
        return partial(js.Spline(basis, AT[: basis.size]), x)

    return Case(work(kind), [Peer("our BSplineBasis", partial(work, js.BSplineBasis), 1 / 1.5)])


CASES = {
    "interpolate 10000 curves of 200 points": interpolate,
    "sparse design of 1e6 points": sparse_design,
    **{
        f"{kind.__name__}, {'fit' if fits else 'values at'} 1e6 points": partial(
            beside_bsplines, kind, fits
        )
        for kind in (js.NaturalBasis, js.PeriodicBasis, js.TruncatedPowerBasis)
        for fits in (False, True)
    },
}
