"""Good knots in one short pass: start with many, and remove the least useful one at a time.

This is backward elimination (Smith 1982), and far quicker than the search, to compile and to run.
The knots stay at quantiles of x, so a descent should follow.

To remove a knot is to forbid the jump in the highest derivative there. In whitened coefficients z
that jump is a'z, so the residual sum rises by (a'z)**2 / a'a, and every other a loses its part
along this one.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.knots.data import Ground
from jaxspline.knots.descent import Curves, jumps_at_knots, unit_basis
from jaxspline.support import dense
from jaxspline.support.arrays import matmul, safe_divide

# The fewest knots to start with: one for each hundredth of the points, with 100 cubic functions.
PLENTY = 96


def thinned_knots(ground: Ground, count: int) -> tuple[Array, Array]:
    """This many knots that suit all the curves, and the residual sum on them."""
    room = max(PLENTY, 2 * count)
    knots = ground.quantile_knots(jnp.asarray(float(room)), room)
    basis = unit_basis(knots, ground.degree)

    def fit(curve: Curves) -> tuple[Array, Array, Array]:
        design, response = curve.rows(basis)
        triangle, ridge = design.reduce(response), curve.ridge(basis.size)
        rows = jnp.r_[jnp.c_[triangle.factor, triangle.response], jnp.pad(ridge, ((0, 0), (0, 1)))]
        whole = dense.upper_triangle(rows)
        jumps = matmul(jumps_at_knots(design.lookup), dense.invert_triangle(whole[:-1, :-1]))
        return jumps, whole[:-1, -1:].mT, triangle.unexplained + whole[-1, -1] ** 2

    jumps, whitened, rss = jax.vmap(fit)(ground.curves)

    def remove(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        jumps, kept = state
        squares = (jumps**2).sum(axis=2)
        worth = safe_divide((jumps * whitened).sum(axis=2) ** 2, squares).sum(axis=0)
        least = jnp.where(kept, worth, jnp.inf).argmin()
        along = jumps[:, least, None]
        shares = safe_divide((jumps * along).sum(axis=2), squares[:, least, None])
        return (jumps - shares[..., None] * along, kept.at[least].set(False)), worth[least]

    (_, kept), rises = lax.scan(remove, (jumps, jnp.ones(room, bool)), length=room - count)
    return jnp.sort(jnp.where(kept, knots, 1))[:count], rss.sum() + rises.sum()
