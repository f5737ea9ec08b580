"""One column's basis and penalty, in coordinates that make the penalty diagonal.

This is the mixed-model form of a smooth (Wood 2017, Generalized Additive Models, section 5.8): the
curves that the penalty leaves free are unknowns of their own, and each other unknown costs its
square. So no lam, however large, can swamp what it does not penalize.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tables import Lookup
from jaxspline.support import dense
from jaxspline.support.arrays import log_geometric_mean, matmul, variation
from jaxspline.support.compiling import compiled
from jaxspline.support.float64 import EPSILON, widened
from jaxspline.support.pytree import Pytree, static

# Up to about this many knots, setting up takes little time even if it is not optimised.
_FEW_KNOTS = 50


class Measure(NamedTuple):
    """The size of a quadratic form in the coefficients: the penalty, or the integrated square."""

    # The log of the factor that returns it to the user's units.
    log_unit: Array
    # The logs of the geometric mean and of the greatest of its diagonal entries.
    log_typical: Array
    log_largest: Array

    @staticmethod
    def of(rows: Array, log_unit: Array) -> Measure:
        diagonal = (rows**2).sum(axis=0)
        typical = log_geometric_mean(diagonal)
        return Measure(log_unit, typical, jnp.maximum(jnp.log(diagonal.max()), typical))


class Motion(NamedTuple):
    """Matrices of a `Smooth`, as functions of its knots."""

    columns: Array
    penalty: Array
    mass: Array


class Smooth(Pytree):
    """A basis in float64 that is safe to compute with, and its coordinates."""

    basis: Basis
    lookup: Lookup
    # Whether the user's knots were in order, and whether the penalty exists on them.
    in_order: Array
    has_penalty: Array
    # The coefficients of the unknowns are the columns of `bends + null space @ mixing`, with the
    # free ones first. The penalty is `stiffness` on the diagonal.
    columns: Array
    bends: Array
    mixing: Array
    stiffness: Array
    # For a free unknown, the log of the factor that makes it a plain power of x, as REML has them.
    log_sizes: Array
    roughness: Measure
    # In a tensor product, the unknowns are also orthonormal over the knots' range.
    mass: Measure | None
    penalty: Penalty = static()

    @property
    def free(self) -> int:
        """The dimension of the penalty's null space."""
        return len(self.mixing)

    def motion(self) -> Motion:
        """The columns, the penalty and the integrated square, with their derivatives in the knots.

        The unknowns keep their coefficients as the knots move, except that the free ones stay free.
        """
        identity = jnp.eye(self.basis.size)
        if not self.basis._takes_penalty:
            return Motion(self.columns, 0 * identity, identity)
        rough, null_space = self.penalty.for_fit(self.basis, self.lookup)
        columns = self.columns + variation(matmul(null_space, self.mixing))

        def moving(rows: Array, diagonal: Array) -> Array:
            return jnp.diag(diagonal) + variation(matmul(rows.T, rows))

        penalty = moving(matmul(rough, self.bends), self.stiffness)
        if self.mass is None:
            return Motion(columns, penalty, identity)
        size = matmul(_mass_root(self.basis, self.penalty, self.lookup), columns)
        return Motion(columns, penalty, moving(size, jnp.diagonal(identity)))


@partial(compiled, brief_up_to=_FEW_KNOTS, static_argnames=("penalty", "in_tensor"))
def set_up(basis: Basis, penalty: Penalty, in_tensor: bool) -> Smooth:
    """Do all the work that depends on the knots alone. It compiles once for each size of basis."""
    in_order, basis = widened(basis)._checked()
    lookup, size = basis._lookup(), basis.size
    fixed, table = stop_gradient((basis, lookup))
    if not basis._takes_penalty:
        identity, zero = jnp.eye(size), jnp.zeros(())
        log_width = jnp.log(fixed.offsets[-1] - fixed.offsets[0]) * basis.degree
        unknowns = (identity, 0 * identity, identity, jnp.zeros(size), log_width * identity[0])
        unmeasured = Measure(zero, zero, zero)
        return Smooth(basis, lookup, in_order, in_order, *unknowns, unmeasured, None, penalty)

    rough, null_space = penalty.for_fit(fixed, table)
    free, dead = null_space.shape[1], dead_functions(rough)
    kept = penalized_functions(dead, free)
    triangle = dense.gram_schmidt(
        matmul(jnp.concatenate([rough, jnp.diag(dead.astype(float))]), kept)
    )[1]
    bends = jnp.pad(matmul(kept, dense.invert_triangle(triangle)), ((0, 0), (free, 0)))
    log_unit, log_determinant = penalty.log_units(fixed)
    place = jnp.arange(size, dtype=float)
    smooth = Smooth(
        basis=basis,
        lookup=lookup,
        in_order=in_order,
        has_penalty=penalty.exists(basis),
        columns=bends + jnp.pad(null_space, ((0, 0), (0, size - free))),
        bends=bends,
        mixing=jnp.eye(free, size),
        stiffness=jnp.where(place < free, 0.0, 1.0),
        log_sizes=log_determinant / max(math.comb(free, 2), 1) * place,
        roughness=Measure.of(rough, log_unit),
        mass=None,
        penalty=penalty,
    )
    return _orthonormal(smooth, dead) if in_tensor else smooth


def dead_functions(rough: Array) -> Array:
    """A knot repeated at an end leaves a function that is zero everywhere. It is held at zero."""
    return (rough == 0).all(axis=0) & (len(rough) > 0)


def penalized_functions(dead: Array, free: int) -> Array:
    """Columns that select all functions but the middle ones, which the null space replaces."""
    size = len(dead)
    first = jnp.clip(dead.argmin() + ((~dead).sum() - free) // 2, 0, size - free)
    kept = jnp.arange(size - free)
    return (
        jnp.arange(size)[:, None] == jnp.where(kept < first, kept, kept + free)[None, :]
    ).astype(float)


def _mass_root(basis: Basis, penalty: Penalty, lookup: Lookup) -> Array:
    unit = stop_gradient(basis.offsets[-1] - basis.offsets[0])
    return penalty._replace(order=0).root(basis, unit, lookup)


def _orthonormal(smooth: Smooth, dead: Array) -> Smooth:
    """Turn to the penalty's eigenbasis, whose products make all penalties of a tensor diagonal."""
    basis, lookup = stop_gradient((smooth.basis, smooth.lookup))
    size, free = _mass_root(basis, smooth.penalty, lookup), smooth.free
    null_space = jnp.where(dead[:, None], 0, smooth.columns[:, :free])
    bends = smooth.bends[:, free:]
    rows = jnp.concatenate([size, jnp.diag(dead.astype(float))])
    triangle = dense.upper_triangle(matmul(rows, jnp.concatenate([null_space, bends], axis=1)))
    lengths, turn = triangle[0, free:], triangle[free:, free:]
    if free < basis.size:
        lengths, turn = dense.singular(turn)
        lengths = jnp.maximum(lengths, EPSILON * lengths[0])
    turn = turn.T / lengths[None, :]
    overlap = jnp.concatenate([jnp.eye(free), -matmul(triangle[:free, free:], turn)], axis=1)
    mixing = matmul(dense.invert_triangle(triangle[:free, :free]), overlap)
    bends = jnp.pad(matmul(bends, turn), ((0, 0), (free, 0)))
    return smooth._replace(
        columns=bends + matmul(null_space, mixing),
        bends=bends,
        mixing=mixing,
        stiffness=jnp.pad(lengths**-2, (free, 0)),
        log_sizes=smooth.log_sizes + jnp.log(abs(jnp.diagonal(triangle))),
        mass=Measure.of(size, smooth.penalty._replace(order=0).log_units(basis)[0]),
    )
