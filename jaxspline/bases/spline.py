"""A curve in a basis."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy.interpolate import BSpline

from jaxspline.bases import scipy_format
from jaxspline.bases.basis import Basis
from jaxspline.data.arrays import ArrayLike, Values, cast, precision, read
from jaxspline.data.origin import Origin, Points
from jaxspline.polynomial.curve import Curve, batch_note
from jaxspline.polynomial.pieces import Pieces, evaluate
from jaxspline.polynomial.spans import find_piece
from jaxspline.support.arrays import (
    common_precision,
    nan_unless,
    near_host,
    stop_gradient_unless,
    take,
)
from jaxspline.support.batching import (
    Shape,
    batch_shape,
    first_row,
    largest_row,
    map_batch,
    rows_are_equal,
)
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import FEW_NUMBERS, compiled
from jaxspline.support.devices import Argument
from jaxspline.support.groups import Shortcut, map_in_groups
from jaxspline.support.indexing import select
from jaxspline.support.types import Numbers, Position, PyTree


class Spline(Curve):
    """The curve `basis(x) @ coef`, or a batch of them.

    Args:
        basis: the space of curves.
        coef: shape (..., basis.size). Leading axes make a batch.

    >>> tent = js.Spline(js.BSplineBasis([0, 1, 2], degree=1), [0, 2, 0])
    >>> float(tent(0.5)), float(tent(0.5, deriv=1)), float(tent.integrate(0, 2))
    (1.0, 2.0, 2.0)
    """

    basis: Basis
    # The coefficients less the level.
    working: Array

    def __init__(self, basis: Basis, coef: ArrayLike) -> None:
        values = read_coef(coef, check_basis(basis))
        dtype = precision(basis.offsets, values)
        values = basis._working_of(values, dtype)
        if basis.extrapolate == "zero":  # a level would show outside the knots
            level, working = Origin.zero(values.shape[:-1], dtype), cast(values, dtype)
        else:
            level, working = Origin.split(values, dtype)
        self._set(basis=basis, working=working, level=level)

    @property
    def coef(self) -> Numbers:
        """The coefficients: NumPy float64 if they lie on an offset too large for a JAX array."""
        return self.basis._coef_of(self.working, self.level)

    @property
    def knots(self) -> Numbers:
        return self.basis.knots

    @property
    def degree(self) -> int:
        return self.basis.degree

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(self.basis.batch_shape, self.working.shape[:-1])

    @property
    def dtype(self) -> np.dtype:
        return self.working.dtype

    @property
    def _origin(self) -> Origin:
        return self.basis.origin

    def _read(self, x: ArrayLike, name: str) -> tuple[Values, np.dtype]:
        return super()._read(self.basis._read(x, name), name)

    def _pieces(self) -> Pieces:
        return self.basis._curve(self.working)

    def _at(self, x: Array, deriv: int) -> Array:
        lookup = self.basis._lookup()
        knots = lookup.breaks if deriv < 2 else lookup.knots
        return evaluate(lookup.curve(self.working)._replace(knots=knots), x, deriv)

    def _offsets(self, points: Points) -> Array:
        x = super()._offsets(points)
        if not self.basis._only_at_knots:
            return x
        levels = nan_unless(~jnp.isnan(self.working), self.basis.offsets[:-1])
        level = take(jnp.pad(levels, 1, constant_values=jnp.nan), find_piece(self.basis.offsets, x))
        return nan_unless(x == level, x)

    def _simplified(self) -> Spline:
        """With one basis, if the host can see that a large batch holds copies of one."""
        batch, leaves = self.basis.batch_shape, jax.tree.leaves(self.basis)
        if (
            math.prod(batch) < 100
            or batch != self.working.shape[:-1]
            or not all(map(near_host, leaves))
        ):
            return self
        basis = jax.tree.map(np.asarray, self.basis)
        first = jax.tree.map(lambda leaf: leaf[(0,) * len(batch) + (...,)], basis)
        same = jax.tree.map(lambda leaf, row: (leaf == row).all(), basis, first)
        return self._replace(basis=first) if jax.tree.all(same) else self

    def _nan_unless(self, ok: Array) -> Spline:
        return self._replace(working=nan_unless(ok, self.working))

    def _select(self, positions: tuple[Position, ...]) -> Spline:
        def rows(tree: object, rank: int) -> PyTree:
            return select(tree, positions[len(positions) - rank :])

        own = rows((self.working, self.level), self.working.ndim - 1)
        return assemble_spline(rows(self.basis, len(self.basis.batch_shape)), *own)

    def _map[Result](
        self, function: Callable[..., Result], *arguments: tuple[PyTree, Shape]
    ) -> Result:
        def one(basis: Basis, own: tuple[Array, Origin], *rest: object) -> Result:
            return function(assemble_spline(basis, *own), *rest)

        basis, working, level = common_precision((self.basis, self.working, self.level))
        own = ((working, level), working.shape[:-1])
        if not basis.batch_shape:
            return map_batch(one, (basis, ()), own, *arguments)

        def with_one_basis(bases: Argument, _: Argument, *others: Argument) -> Shortcut | None:
            """A batch of fits holds a copy of its basis for each curve."""
            if not bases[1] or any(shape for _, shape in others):
                return None
            first = first_row(bases[0])
            return Shortcut(rows_are_equal(bases[0]), lambda: lambda _, *rest: one(first, *rest))

        points = max(4 * basis.size, largest_row(*arguments))
        return map_in_groups(
            one, points, (basis, basis.batch_shape), own, *arguments, shortcut=with_one_basis
        )

    def derivative(self, order: int = 1) -> Spline:
        """The derivative, as a spline of lower degree on the same knots."""
        return _derivative(self, whole_number(order, "order"))

    def to_scipy(self) -> BSpline:
        """The same curve as a `scipy.interpolate.BSpline`, with dates as days since 1970.

        SciPy has no linear, constant or zero extrapolation, so those become NaN.
        """
        return scipy_format.to_bspline(*_in_bsplines(self))

    @staticmethod
    def from_scipy(bspline: BSpline) -> Spline:
        """The same curve as a `scipy.interpolate.BSpline`, clamped or not, on its base interval."""
        return Spline(*scipy_format.from_bspline(bspline))

    @property
    def _cycle(self) -> Numbers | None:
        return self.basis._cycle

    def _describe(self) -> str:
        return f"{self.basis!r}{batch_note(self)}"


def check_basis(basis: object) -> Basis:
    if not isinstance(basis, Basis):
        raise TypeError(
            f"basis must be a basis such as js.BSplineBasis(knots), found {type(basis).__name__}."
        )
    return basis


def read_coef(coef: ArrayLike, basis: Any) -> Values:
    values = read(coef, "coef")
    if values.shape[-1:] != (basis.size,):
        raise ValueError(
            f"coef must have basis.size = {basis.size} entries on its last axis, found shape "
            f"{values.shape}."
        )
    batch_shape(basis=basis.batch_shape, coef=values.shape[:-1])
    return values


def assemble_spline(basis: Basis, working: Array, level: Origin | None = None) -> Spline:
    level = Origin.zero((), working.dtype) if level is None else level
    return Spline._assemble(basis=basis, working=working, level=level)


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _in_bsplines(spline: Spline) -> tuple[Basis, Array, Origin]:
    return spline._map(lambda one: (*one.basis._in_bsplines(one.working), one.level))


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="order")
def _derivative(spline: Spline, order: int) -> Spline:
    def one(spline: Spline) -> Spline:
        ok = spline.basis._checked()[0] & jnp.isfinite(spline.working).all()
        basis, working = stop_gradient_unless(ok, (spline.basis, spline.working))
        for _ in range(order):
            basis, working = basis._in_bsplines(working)
            basis, working = basis._differentiate(working)
        return assemble_spline(basis, nan_unless(ok, working), None if order else spline.level)

    return spline._map(one)
