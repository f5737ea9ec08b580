"""Coordinates in which all the penalties of a model are diagonal.

On each axis they are orthonormal over the knots' range, so their products make every penalty of a
tensor term diagonal too. Then no lam, however large, can swamp what it does not penalize.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxspline.bases.basis import Basis
from jaxspline.bases.lookups import by_term
from jaxspline.bases.penalties import Penalty
from jaxspline.solvers import dense
from jaxspline.solvers.penalized import penalized_columns
from jaxspline.support.arrays import epsilon, frozen, known_value, matmul
from jaxspline.support.batching import map_alike
from jaxspline.support.pytree import Pytree, static


class AxisModes(Pytree):
    # The coefficients of each mode, in columns, those that the penalty leaves free first.
    columns: Array
    # The penalty and the integral of the square. Both are diagonal, but their derivatives are not.
    penalty: Array
    mass: Array
    # The log of the factors that return them to the user's units.
    log_units: Array
    # For a free mode, the log of the factor that makes it a plain power of x, as REML has them.
    log_sizes: Array
    free: int = static()

    @staticmethod
    def of(basis: Basis, penalty: Penalty) -> "AxisModes":
        identity = jnp.eye(basis.size, dtype=basis.offsets.dtype)
        if not basis._takes_penalty:
            width = jnp.log(basis.offsets[-1] - basis.offsets[0]) * basis.degree
            no_units = jnp.zeros(2, identity.dtype)
            return AxisModes(
                identity, 0 * identity, identity, no_units, width * identity[0], basis.size
            )
        unit, size_measure = frozen(basis.offsets[-1] - basis.offsets[0]), penalty._replace(order=0)
        (rough, null_space), size = penalty.for_fit(basis), size_measure.root(basis, unit)
        # A knot repeated at an end leaves a function that is zero everywhere.
        dead = (size == 0).all(axis=0)
        held = jnp.diag(dead.astype(size.dtype))
        rough, size = jnp.concatenate([rough, held]), jnp.concatenate([size, held])
        null_space, free = jnp.where(dead[:, None], 0, null_space), null_space.shape[1]

        kept = penalized_columns(frozen(null_space), (~dead).astype(size.dtype))
        bends = matmul(
            identity[:, kept], dense.invert_triangle(dense.upper_triangle(rough[:, kept]))
        )
        triangle = dense.upper_triangle(matmul(size, jnp.concatenate([null_space, bends], axis=1)))
        null_space = matmul(null_space, dense.invert_triangle(triangle[:free, :free]))
        lengths, turn = triangle[0, free:], triangle[free:, free:]
        if free < basis.size:
            lengths, turn = dense.singular(turn)
            lengths = jnp.maximum(lengths, epsilon(lengths) * lengths[0])
        turn = turn.T / lengths[None, :]
        bends = matmul(bends, turn)
        level = bends - matmul(null_space, matmul(triangle[:free, free:], turn))
        columns = jnp.concatenate([null_space, level], axis=1)

        rough, size = jnp.pad(matmul(rough, bends), ((0, 0), (free, 0))), matmul(size, columns)
        log_step = penalty.log_units(basis)[1] / max(math.comb(free, 2), 1)
        return AxisModes(
            columns,
            known_value(jnp.diag(jnp.pad(lengths**-2, (free, 0))), matmul(rough.T, rough)),
            known_value(identity, matmul(size.T, size)),
            jnp.stack([part.log_units(basis)[0] for part in (penalty, size_measure)]),
            jnp.log(abs(jnp.diagonal(triangle)))
            + log_step * jnp.arange(basis.size, dtype=size.dtype),
            free,
        )


class Modes(Pytree):
    axes: tuple[AxisModes, ...]
    groups: tuple[int, ...] = static()

    @staticmethod
    def of(axes: Sequence[Basis], groups: tuple[int, ...], penalty: Penalty) -> "Modes":
        return Modes(
            tuple(map_alike(functools.partial(AxisModes.of, penalty=penalty), axes)), groups
        )

    def _terms(self) -> list[Sequence[AxisModes]]:
        return by_term(self.groups, self.axes)

    def to_coef(self) -> Array:
        return block_diag(*(_kron([axis.columns for axis in term]) for term in self._terms()))

    def free(self) -> np.ndarray:
        """The places of the modes that no penalty touches."""
        masks = [[np.arange(len(a.mass)) < a.free for a in term] for term in self._terms()]
        return np.flatnonzero(np.concatenate([functools.reduce(np.kron, own) for own in masks]))

    def log_units(self) -> Array:
        """For each axis, the user's log lam less that in these coordinates."""
        return jnp.stack(
            [
                axis.log_units[0] + sum(other.log_units[1] for other in term if other is not axis)
                for term in self._terms()
                for axis in term
            ]
        )

    def log_sizes(self) -> Array:
        def add(left: Array, right: Array) -> Array:
            return (left[:, None] + right[None, :]).ravel()

        terms = [[axis.log_sizes for axis in term] for term in self._terms()]
        return jnp.concatenate([functools.reduce(add, term) for term in terms])

    def stiffness(self) -> Array:
        """The diagonal of each axis's penalty, in rows."""
        blocks = [
            jnp.stack([_kron([jnp.diagonal(part) for part in own]) for own in _factors(term)])
            for term in self._terms()
        ]
        return frozen(block_diag(*blocks))

    def penalty(self, lams: Array) -> Array:
        blocks = []
        for term, own in zip(self._terms(), by_term(self.groups, lams), strict=True):
            blocks.append(
                sum(lam * _kron(parts) for lam, parts in zip(own, _factors(term), strict=True))
            )
        return block_diag(*blocks)


def _factors(term: Sequence[AxisModes]) -> list[list[Array]]:
    """For each axis, the matrices whose Kronecker product is its penalty."""
    return [
        [axis.penalty if i == j else axis.mass for j, axis in enumerate(term)]
        for i in range(len(term))
    ]


def _kron(parts: list[Array]) -> Array:
    return functools.reduce(jnp.kron, parts)
