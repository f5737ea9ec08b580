"""Penalties as square roots: rows D with `|D @ coef|**2` = the roughness."""

import math
from types import ModuleType
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.tables import Lookup
from jaxspline.polynomial import powers
from jaxspline.support.arrays import safe_sqrt
from jaxspline.support.checks import one_of, whole_number


class Space(Protocol):
    """What a penalty needs of a basis."""

    @property
    def offsets(self) -> Array: ...
    @property
    def degree(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def periodic(self) -> bool: ...
    def _lookup(self) -> Lookup: ...
    def _power_coefficients(self, count: int) -> Array: ...


def scatter_rows(indices: Array, values: Array, size: int) -> Array:
    """Dense rows from the indices and values of their nonzero entries, on the last axis."""
    column = jnp.arange(size, dtype=indices.dtype)[(None,) * (indices.ndim - 1)]
    terms = [
        jnp.where(indices[..., entry, None] == column, values[..., entry, None], 0)
        for entry in range(indices.shape[-1])
    ]
    return sum(terms[1:], terms[0])


class Penalty(NamedTuple):
    """A measure of roughness: the squared `order`-th derivative, or difference of coefficients."""

    kind: str
    order: int

    @staticmethod
    def checked(kind: str, order: int, basis: Space | None) -> Penalty:
        kind = one_of(kind, "penalty", ("derivative", "difference"))
        order = whole_number(order, "order", most=15)
        if basis is not None and kind == "derivative" and order > basis.degree:
            raise ValueError(
                f"a derivative penalty needs order <= degree, found order={order} and "
                f'degree={basis.degree}. Use penalty="difference" or a lower order.'
            )
        return Penalty(kind, order)

    @staticmethod
    def bridging(degree: int) -> Penalty:
        """What an unpenalized fit minimises where it has no data."""
        return Penalty("derivative", min(degree, 2)) if degree else Penalty("difference", 1)

    def for_fit(self, basis: Space, lookup: Lookup | None = None) -> tuple[Array, Array]:
        """The unit-free root and the null space; of differences where there is no derivative.

        Such a fit is a fault unless lam is zero, when the penalty only bridges empty spans.
        """
        own = (
            self.root(basis, stop_gradient(basis.offsets[-1] - basis.offsets[0]), lookup),
            self.null_space(basis),
        )
        spare = Penalty("difference", self.order)
        if self.kind == "difference" or spare.null_space(basis).shape != own[1].shape:
            return own
        exists, roots = self.exists(basis), (own[0], spare.root(basis, 1.0))
        tall = [jnp.pad(rows, ((0, max(map(len, roots)) - len(rows)), (0, 0))) for rows in roots]
        return jnp.where(exists, tall[0], tall[1]), jnp.where(
            exists, own[1], spare.null_space(basis)
        )

    def exists(self, basis: Space, xp: ModuleType = jnp) -> Array:
        """Whether the basis is smooth enough for this penalty at every interior knot."""
        knots, too_many = basis.offsets, basis.degree - self.order + 2
        if self.kind == "difference" or not self.order or knots.size < too_many:
            return xp.asarray(True)
        first, last = knots[: knots.size - too_many + 1], knots[too_many - 1 :]
        inside = (first > knots[0]) & (first < knots[-1])
        ends = (knots == knots[0]).sum() + (knots == knots[-1]).sum() - 1
        at_seam = basis.periodic and ends >= too_many
        return ~(((first == last) & inside).any() | at_seam)

    def root(self, basis: Space, unit: Array | float, lookup: Lookup | None = None) -> Array:
        """The rows D, for x measured in multiples of `unit`."""
        if self.kind == "difference":
            return _differences(basis, self.order)
        # Gauss quadrature with this many nodes is exact on each span.
        knots = basis.offsets
        nodes, weights = powers.gauss_rule(basis.degree - self.order + 1, knots)
        lookup = basis._lookup() if lookup is None else lookup
        anchor, scale = (part[1:-1, None] for part in lookup.frame)
        half = jnp.diff(knots)[:, None] / 2
        t = ((knots[:-1, None] - anchor + half) + half * nodes[None, :]) / scale
        slopes = powers.differentiate(lookup.polynomials[1:-1], self.order, scale / unit)
        share = safe_sqrt(half / unit * weights[None, :])
        values = powers.horner(slopes[:, None], t[:, :, None]) * share[:, :, None]
        rows = scatter_rows(lookup.indices[1:-1, None], values, basis.size)
        return rows.reshape(-1, basis.size)

    def null_space(self, basis: Space) -> Array:
        """Columns of coefficients of the curves that cost nothing, by rising degree."""
        if self.kind == "derivative":
            return basis._power_coefficients(self.order)
        count = min(self.order, 1 if basis.periodic else basis.size)
        columns = np.vander(np.linspace(-1, 1, basis.size), count, increasing=True)
        return jnp.asarray(columns, basis.offsets.dtype)

    def log_units(self, basis: Space) -> tuple[Array, Array]:
        """What it takes to return from the unit-free coordinates to the user's.

        Returns:
            The log of the factor on lam when `unit` is the knots' range, and the log of the
            determinant that turns `null_space` into plain powers of x or of the index.
        """
        log_range = stop_gradient(jnp.log(basis.offsets[-1] - basis.offsets[0]))
        degrees = math.comb(self.null_space(basis).shape[1], 2)
        if self.kind == "derivative":
            return (2 * self.order - 1) * log_range, degrees * (log_range - math.log(2))
        zero = jnp.zeros_like(log_range)
        return zero, zero + degrees * math.log(max(basis.size - 1, 1) / 2)


def _differences(basis: Space, order: int) -> Array:
    rows = jnp.eye(basis.size, dtype=basis.offsets.dtype)
    for _ in range(order):
        rows = jnp.roll(rows, -1, axis=0) - rows if basis.periodic else rows[1:] - rows[:-1]
    return rows
