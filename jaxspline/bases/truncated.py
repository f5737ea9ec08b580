"""The truncated power basis: the textbook's design and coefficients, on B-splines inside."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.recursion import power_coefficients
from jaxspline.data.arrays import ArrayLike, Host, Values, cast
from jaxspline.data.origin import Origin
from jaxspline.polynomial import powers
from jaxspline.support.arrays import matmul, nan_unless, out_of_reach, safe_sqrt, take
from jaxspline.support.batching import map_batch
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.types import EitherArray, Numbers


class TruncatedPowerBasis(BSplineBasis):
    """1, x, ..., x**degree and one `max(x - knot, 0)**degree` for each interior knot.

    These columns are nearly collinear, so curves are fitted and evaluated as the equivalent
    B-splines, and `spline.coef` is a view. Each further copy of a repeated knot has the next
    lower power. Outside the knots a curve follows its end polynomials.

    >>> js.TruncatedPowerBasis([0, 1, 4], degree=2)(3.0).tolist()
    [1.0, 3.0, 9.0, 4.0]
    """

    def __init__(self, knots: ArrayLike, degree: int = 3) -> None:
        self._start(knots, degree, "polynomial")

    def _exponents(self, knots: Numbers, xp: ModuleType = jnp) -> tuple[EitherArray, EitherArray]:
        """For each interior knot, the index of its first copy and its power (negative if none)."""
        first = (knots[..., None, :] < knots[..., 1:-1, None]).sum(axis=-1)
        index = xp.arange(1, knots.shape[-1] - 1, dtype=first.dtype)[(None,) * (knots.ndim - 1)]
        inside = (first > 0) & (knots[..., 1:-1] < knots[..., -1:])
        return first, xp.where(inside, self.degree - (index - first), -1)

    def _local(self, x: Array, deriv: int) -> tuple[Array, Array]:
        ok, basis = self._checked()
        valid = ok & jnp.isfinite(x)
        x = jnp.where(valid, x, 0).reshape(-1, 1)
        past = x - basis.offsets[None, 1:-1]
        bases = jnp.concatenate([jnp.tile(self.origin.add_to(x), self.degree + 1), past], axis=1)
        own = self._exponents(basis.offsets)[1]
        exponents = jnp.concatenate([jnp.arange(self.degree + 1, dtype=own.dtype), own])[None]
        values = jnp.zeros_like(bases)
        for power in range(deriv, self.degree + 1):
            term = math.perm(power, deriv) * bases ** (power - deriv)
            values = jnp.where(exponents == power, term, values)
        live = jnp.pad(past >= 0, ((0, 0), (self.degree + 1, 0)), constant_values=True)
        values = jnp.where(live, values, 0).reshape(*valid.shape, self.size)
        indices = jnp.broadcast_to(jnp.arange(self.size, dtype=jnp.int32), values.shape)
        return indices, nan_unless(valid[..., None], values)

    def _change_of_basis(
        self, knots: Numbers, start: EitherArray, xp: ModuleType = jnp
    ) -> EitherArray:
        """The B-spline coefficients of each function, in columns, for x = start + offset."""
        ends = [(0, 0)] * (knots.ndim - 1) + [(self.degree, self.degree)]
        window = np.add.outer(np.arange(self.size), np.arange(1, self.degree + 1))
        windows = xp.pad(knots, ends, mode="edge")[..., window]
        plain = power_coefficients(windows + start[..., None, None], self.degree + 1, xp)
        past = windows[..., :, None, :] - knots[..., None, 1:-1, None]
        first, exponent = (part[..., None, :] for part in self._exponents(knots, xp))
        shifted = power_coefficients(past, self.degree + 1, xp)
        truncated = sum(xp.where(exponent == p, shifted[..., p], 0) for p in range(self.degree + 1))
        function = np.arange(self.size)[(None,) * (knots.ndim - 1)][..., None]
        return xp.concatenate([plain, xp.where(function >= self.degree + first, truncated, 0)], -1)

    def _to_working(self) -> Array:
        return self._change_of_basis(self.offsets, self.origin.add_to(self.offsets[0] * 0))

    def _penalty_root(self, penalty: Penalty) -> Array:
        if penalty.kind == "difference":
            return matmul(penalty.root(self, 1.0), self._to_working())
        nodes, weights = powers.gauss_rule(self.degree - penalty.order + 1, self.offsets)
        half = jnp.diff(self.offsets)[:, None] / 2
        x = self.offsets[:-1, None] + half * (1 + nodes[None, :])
        return self._local(x.ravel(), penalty.order)[1] * safe_sqrt(
            half * weights[None, :]
        ).reshape(-1, 1)

    def _working_of(self, coef: Values, dtype: np.dtype) -> Values:
        if isinstance(coef, Host) and not out_of_reach(self):
            knots, high, low = (np.asarray(part, np.float64) for part in jax.tree.leaves(self))
            change = self._change_of_basis(knots, high + low, np)
            return Host((change @ coef.minus()[..., None])[..., 0])
        return _to_bsplines(self, cast(coef, dtype))

    @sends_constants
    def _coef_of(self, working: Array, level: Origin) -> Numbers:
        """In NumPy float64 unless traced: float32 cannot hold a curve in these coefficients."""
        taylor, jumps = _taylor_and_jumps(self, working)
        xp: ModuleType = jnp if out_of_reach(self, working, level) else np
        dtype = working.dtype if xp is jnp else np.float64
        taylor, jumps = xp.asarray(taylor, dtype), xp.asarray(jumps, dtype)
        width = xp.asarray(self.offsets[..., -1] - self.offsets[..., 0], dtype)
        unit = xp.broadcast_to(width, taylor.shape[:-1])
        taylor = powers.in_units_of_x(taylor, unit, xp)
        jumps = powers.in_units_of_x(jumps, unit[..., None], xp).sum(axis=-1)
        constants = jax.tree.leaves((self.origin, level))
        lo, high, low, level_high, level_low = (
            xp.broadcast_to(xp.asarray(part, dtype), taylor.shape[:-1])
            for part in (
                self.offsets[..., 0],
                *(stop_gradient(constants) if xp is jnp else constants),
            )
        )
        terms = [taylor[..., power] for power in range(self.degree + 1)]
        for done in range(self.degree):  # re-expand about x = 0 by synthetic division
            for power in reversed(range(done, self.degree)):
                terms[power] = terms[power] - (high + (low + lo)) * terms[power + 1]
        terms[0] = terms[0] + level_low + level_high
        return xp.concatenate([xp.stack(terms, axis=-1), jumps], axis=-1)


@compiled
def _to_bsplines(basis: TruncatedPowerBasis, coef: Array) -> Array:
    def one(basis: TruncatedPowerBasis, coef: Array) -> Array:
        change = basis._to_working()
        return (change.astype(coef.dtype) * coef[None, :]).sum(axis=1)

    return map_batch(one, (basis, basis.batch_shape), (coef, coef.shape[:-1]))


@compiled
def _taylor_and_jumps(basis: TruncatedPowerBasis, working: Array) -> tuple[Array, Array]:
    """The expansion about the first knot, and what each interior knot adds to it.

    Both are polynomials in x over the knots' range.
    """

    def one(basis: TruncatedPowerBasis, working: Array) -> tuple[Array, Array]:
        knots = basis.offsets.astype(working.dtype)
        pieces = basis._replace(offsets=knots)._curve(working)

        def expand(piece: Array, at: Array) -> Array:
            anchor, scale = (take(part, piece) for part in pieces.frame)
            local = powers.taylor(take(pieces.finite_coef, piece), (at - anchor) / scale)
            return powers.in_units_of_x(local, scale / (knots[-1] - knots[0]))

        first, exponent = basis._exponents(knots)
        after = (knots[None, :] <= knots[1:-1, None]).sum(axis=-1)
        steps = expand(after, knots[1:-1]) - expand(first, knots[1:-1])
        own = exponent[:, None] == jnp.arange(basis.degree + 1, dtype=exponent.dtype)[None, :]
        start = expand(jnp.zeros((), jnp.int32), knots[0])
        return nan_unless(pieces.defined.all(), (start, jnp.where(own, steps, 0)))

    return map_batch(one, (basis, basis.batch_shape), (working, working.shape[:-1]))
