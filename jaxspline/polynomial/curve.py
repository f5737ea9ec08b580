"""What every curve can do, written once on its polynomial pieces."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
lazy from scipy.interpolate import PPoly

from jaxspline.data.arrays import ArrayLike, Host, Values, cast, precision, read
from jaxspline.data.lengths import at_round_length
from jaxspline.data.origin import Origin, Points
from jaxspline.polynomial import pieces as calculus
from jaxspline.polynomial import powers, roots
from jaxspline.polynomial.pieces import Pieces
from jaxspline.polynomial.scipy_format import to_ppoly
from jaxspline.polynomial.spans import Frame, in_order, inwards, read_knots
from jaxspline.support.arrays import (
    common_precision,
    epsilon,
    nan_unless,
    out_of_reach,
    stop_gradient_unless,
)
from jaxspline.support.batching import (
    Shape,
    batch_shape,
    first_row,
    largest_row,
    map_batch,
    query_batch,
    rows_are_equal,
    with_queries,
)
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import FEW_NUMBERS, compiled
from jaxspline.support.devices import Argument
from jaxspline.support.float64 import nearest_in
from jaxspline.support.groups import Shortcut, map_in_groups
from jaxspline.support.indexing import Batched
from jaxspline.support.types import EitherArray, Numbers, PyTree


class Curve(Batched):
    """A piecewise polynomial function of x, or a batch of them."""

    # Added to the pieces, so that y on a large offset keeps its digits.
    level: Origin

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def _origin(self) -> Origin:
        raise NotImplementedError

    def _pieces(self) -> Pieces:
        """One curve's pieces, in x less its origin and y less its level."""
        raise NotImplementedError

    def _at(self, x: Array, deriv: int) -> Array:
        """One curve, or a derivative, at these offsets and without its level."""
        raise NotImplementedError

    def _map[Result](
        self, function: Callable[..., Result], *arguments: tuple[PyTree, Shape]
    ) -> Result:
        """`function(curve, *arguments)` for each curve of the batch."""
        return map_batch(function, (self, self.batch_shape), *arguments)

    @property
    def _cycle(self) -> EitherArray | None:
        """The knots' offsets if the curve repeats exactly, or else None."""
        raise NotImplementedError

    @property
    def _repeating_knots(self) -> EitherArray | None:
        """The same, also if the curve drifts from period to period."""
        return self._cycle

    def _read(self, x: ArrayLike, name: str) -> tuple[Values, np.dtype]:
        values = read(x, name, dates=True)
        query_batch(self.batch_shape, values.shape, name)
        return values, precision(self, values)

    def _locate(self, x: ArrayLike) -> Points:
        return self._origin.locate(*self._read(x, "x"), cycle=self._cycle)

    def _read_deriv(self, deriv: int) -> int:
        return whole_number(deriv, "deriv")

    def _values(self, points: Points, deriv: int) -> Array:
        return _evaluate(self, points, deriv)

    def _simplified(self) -> Curve:
        """The same curves, in a form that takes less compiling."""
        return self

    def _nan_unless(self, ok: Array) -> Curve:
        raise NotImplementedError

    def _offsets(self, points: Points) -> Array:
        return self._origin.offsets(points, self._cycle)

    def _map_points[Result](self, function: Callable[..., Result], *queries: PyTree) -> Result:
        """`function(curve, *queries)` for each curve and its own share of the queries."""
        curve, *queries = common_precision((self, *queries))  # type: ignore[assignment]
        return curve._map(function, *with_queries(self.batch_shape, *queries))

    def _levelled_pieces(self) -> Pieces:
        pieces = self._pieces()
        return pieces._replace(coef=pieces.coef.at[:, 0].set(self.level.add_to(pieces.coef[:, 0])))

    def __call__(self, x: ArrayLike, deriv: int = 0) -> Array:
        """The curve, or its `deriv`-th derivative, at x.

        One curve maps any shape of x to the same shape. A batch of shape B maps a number to
        shape B, and shape (m,) or B + (m,) to B + (m,).
        """
        evaluate = partial(_evaluate, deriv=self._read_deriv(deriv))
        return at_round_length(evaluate, self._simplified(), self._locate(x))

    def derivative(self, order: int = 1) -> Curve:
        """The derivative as a curve, outside the knots too."""
        return _derivative(self, whole_number(order, "order"))

    def antiderivative(self) -> PiecewisePolynomial:
        """The antiderivative that is zero at the first knot, outside the knots too."""
        return _antiderivative(self)

    def integrate(self, a: ArrayLike, b: ArrayLike) -> Array:
        """The exact integral from a to b. The limits broadcast, and pair with a batch as x does."""
        lower, upper = (
            self._origin.locate(*self._read(end, name), name) for end, name in ((a, "a"), (b, "b"))
        )
        batch_shape(a=lower.shape, b=upper.shape)
        return _integrate(self, lower, upper)

    def roughness(self, order: int = 2) -> Array:
        """The exact integral of the squared derivative over the knots' range, span by span."""
        return _roughness(self, whole_number(order, "order"))

    def solve(self, value: ArrayLike = 0.0, *, size: int | None = None) -> Numbers:
        """The x within the knots at which the curve equals `value`, rising, padded with NaN.

        Each value, broadcast with the batch, gets the first `size` solutions on a new last axis;
        by default there is room for all. A flat stretch counts once, at its start, and a jump
        over the value does not count. Gradients are implicit.
        """
        values = read(value, "value")
        batch_shape(curves=self.batch_shape, value=values.shape)
        origin, x = _solve(self, Points.exactly(values, precision(self, values)), _room(size))
        return origin.restore(x)

    def extrema(self, *, size: int | None = None) -> roots.Extrema:
        """The local extrema between the end knots, or over one period, as `(x, value, kind)`.

        Kinks count. They come in rising x, padded to `size` with NaN. `kind` is 1 for a maximum,
        -1 for a minimum and 0 for padding. Gradients are implicit.
        """
        origin, found = _extrema(self, _room(size))
        x: EitherArray = origin.restore(found.x)
        return found._replace(x=x)

    def project(self, basis: Any) -> Any:
        """The `Spline` in a basis with the least integrated squared error over that basis's knots.

        It is this same curve whenever the basis can hold it. Where the curve is undefined
        nothing is fitted, and coefficients that matter only there are zero.
        """
        return projection(basis, self)


@singledispatch
def projection(basis: object, curve: Curve) -> Curve:
    """Bases are built on curves, so bases/projection.py supplies the case of a basis."""
    raise TypeError(f"basis must be a basis such as js.BSplineBasis(knots), found {basis!r}.")


def _room(size: int | None) -> int | None:
    return None if size is None else whole_number(size, "size", 1)


class PiecewisePolynomial(Curve):
    """A curve given by its polynomials, with explicit tails and no basis.

    Args:
        knots: k nondecreasing breakpoints.
        coef: shape (..., k + 1, degree + 1). The rows are the left tail, the k - 1 spans and the
            right tail, each in rising powers of x less its left knot. The left tail is in powers
            of x less the first knot.

    >>> ramp = js.PiecewisePolynomial([0, 2], [[0, 0], [0, 1], [2, 0]])
    >>> ramp([-1, 1, 5]).tolist()
    [0.0, 1.0, 2.0]
    """

    origin: Origin
    pieces: Pieces

    def __init__(self, knots: ArrayLike, coef: ArrayLike) -> None:
        breaks, table = read_knots(knots), read(coef, "coef")
        if table.ndim < 2 or table.shape[-2] != breaks.shape[-1] + 1 or not table.shape[-1]:
            raise ValueError(
                f"coef must have shape (..., {breaks.shape[-1] + 1}, degree + 1), a row for each "
                f"span and each tail, found {table.shape}."
            )
        batch_shape(knots=breaks.shape[:-1], coef=table.shape[:-2])
        dtype = precision(breaks, table)
        level, polynomials = Origin.zero(table.shape[:-2], dtype), cast(table, dtype)
        if isinstance(table, Host):
            level, constants = Origin.split(Host(table.minus()[..., 0]), dtype)
            polynomials = np.concatenate([constants[..., None], polynomials[..., 1:]], axis=-1)
        self._set(**vars(_from_powers(*Origin.split(breaks, dtype), level, polynomials)))

    @property
    def knots(self) -> Numbers:
        return self.origin.restore(self._without_padding(self.pieces.knots))

    def _without_padding(self, per_knot: Numbers) -> Numbers:
        """Absent points leave copies of the last knot, which one curve need not show."""
        if self.batch_shape or out_of_reach(self):
            return per_knot
        knots = np.asarray(self.pieces.knots)
        return np.asarray(per_knot)[: max((knots < knots[-1]).sum() + 1, 2)]

    @property
    def coef(self) -> Numbers:
        """The polynomials as the constructor takes them; in NumPy float64 unless traced."""
        table, scale = _about_left_knots(self)
        if out_of_reach(self):
            coef = powers.in_units_of_x(table, scale)
            return coef.at[..., 0].set(self.level.add_to(coef[..., 0]))
        coef = powers.in_units_of_x(np.asarray(table, float), np.asarray(scale, float), np)
        coef[..., 0] = self.level.in_float64(coef[..., 0])
        return coef if self.batch_shape else np.r_[self._without_padding(coef), coef[-1:]]

    @property
    def degree(self) -> int:
        return self.pieces.coef.shape[-1] - 1

    @property
    def batch_shape(self) -> Shape:
        return self.pieces.knots.shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        return self.pieces.coef.dtype

    @property
    def _origin(self) -> Origin:
        return self.origin

    def _pieces(self) -> Pieces:
        return self.pieces.expanded()

    def _at(self, x: Array, deriv: int) -> Array:
        """After a stray x, the last span's terms cancel at its end. The tail then has the value."""
        pieces = self._pieces()
        knots, (anchor, scale), coef, _ = stop_gradient(pieces)
        if not deriv and pieces.drift is None:
            last = (knots < knots[-1]).sum()
            t, terms = (knots[-1] - anchor[last]) / scale[last], coef[last]
            size, tail = powers.horner(abs(terms), abs(t)), coef[-1, 0]
            agree = abs(powers.horner(terms, t) - tail) < 16 * epsilon(tail) * size
            cancels = agree & (size > 256 * (abs(terms[0]) + abs(tail))) & (anchor[-1] == knots[-1])
            moves = cancels & (knots == knots[-1])
            pieces = pieces._replace(knots=jnp.where(moves, inwards(knots), knots))
        return calculus.evaluate(pieces, x, deriv)

    def _on_rounded_knots(self, precision: str) -> PiecewisePolynomial:
        """The same polynomials, expanded about the knots that this precision can hold."""
        pieces, knots = self.pieces, nearest_in(self.pieces.knots, precision)
        moved = ((knots - pieces.knots) / pieces.frame.scale).astype(self.dtype)
        coef = powers.taylor(pieces.coef, jnp.concatenate([moved[:1], moved]))
        return self._replace(pieces=pieces._replace(knots=knots, coef=coef))

    def _nan_unless(self, ok: Array) -> PiecewisePolynomial:
        return self._replace(pieces=self.pieces._replace(coef=nan_unless(ok, self.pieces.coef)))

    def _map[Result](
        self, function: Callable[..., Result], *arguments: tuple[PyTree, Shape]
    ) -> Result:
        """Each curve's tables are as large as its data, so a batch goes in groups."""
        if not self.batch_shape:
            return super()._map(function, *arguments)

        def with_shared_knots(curves: Argument, *others: Argument) -> Shortcut | None:
            if not curves[1] or any(shape for _, shape in others):
                return None
            placing = curves[0].origin, curves[0].pieces._replace(coef=None, drift=None)
            origin, pieces = first_row(placing)

            def quickly(own: PiecewisePolynomial, *rest: object) -> Result:
                placed = pieces._replace(coef=own.pieces.coef, drift=own.pieces.drift)
                return function(from_pieces(placed, origin, own.level), *rest)

            return Shortcut(rows_are_equal(placing), lambda: quickly)

        own = (self, self.batch_shape)
        points = max(self.pieces.knots.shape[-1], largest_row(*arguments))
        return map_in_groups(function, points, own, *arguments, shortcut=with_shared_knots)

    def to_scipy(self) -> PPoly:
        """The same curve as a `scipy.interpolate.PPoly`, with a span for each tail."""
        drift_terms = None if self.pieces.drift is None else self.pieces.drift.shape[-1]
        return to_ppoly(
            self.origin.shared_row(self._without_padding(self.pieces.knots)), self.coef, drift_terms
        )

    @property
    def _cycle(self) -> Numbers | None:
        drift = self.pieces.drift
        return self.pieces.knots if drift is not None and drift.shape[-1] == 1 else None

    @property
    def _repeating_knots(self) -> Numbers | None:
        return None if self.pieces.drift is None else self.pieces.knots

    def _describe(self) -> str:
        count = self._without_padding(self.pieces.knots).shape[-1]
        return f"degree={self.degree}, {count} knots{batch_note(self)}"


def batch_note(tree: Batched) -> str:
    return f", batch_shape={tree.batch_shape}" if tree.batch_shape else ""


def from_pieces(pieces: Pieces, origin: Origin, level: Origin | None = None) -> PiecewisePolynomial:
    level = Origin.zero((), pieces.coef.dtype) if level is None else level
    return PiecewisePolynomial._assemble(level=level, origin=origin, pieces=pieces)


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _from_powers(origin: Origin, knots: Array, level: Origin, coef: Array) -> PiecewisePolynomial:
    def build(origin: Origin, knots: Array, level: Origin, coef: Array) -> PiecewisePolynomial:
        ok = in_order(knots)
        knots, coef = stop_gradient_unless(ok, (knots, coef))
        pieces = Pieces(knots, Frame(None, jnp.ones_like(knots[0])), nan_unless(ok, coef))
        return from_pieces(pieces, origin, level)

    rows, own = knots.shape[:-1], coef.shape[:-2]
    return map_batch(build, (origin, rows), (knots, rows), (level, own), (coef, own))


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _about_left_knots(curve: Curve) -> tuple[Array, Array]:
    def one(curve: Curve) -> tuple[Array, Array]:
        pieces = curve._pieces()
        anchor, scale = pieces.frame
        left = (jnp.concatenate([pieces.knots[:1], pieces.knots]) - anchor) / scale
        return nan_unless(pieces.defined[:, None], powers.taylor(pieces.finite_coef, left)), scale

    return curve._map(one)


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="deriv")
def _evaluate(curve: Curve, points: Points, deriv: int) -> Array:
    def one(curve: Curve, points: Points) -> Array:
        value = curve._at(curve._offsets(points), deriv)
        return value if deriv else curve.level.add_to(value)

    return curve._map_points(one, points)


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="order")
def _derivative(curve: Curve, order: int) -> PiecewisePolynomial:
    def one(curve: Curve) -> PiecewisePolynomial:
        pieces = calculus.derivative(curve._pieces(), order)
        return from_pieces(pieces, curve._origin, None if order else curve.level)

    return curve._map(one)


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _antiderivative(curve: Curve) -> PiecewisePolynomial:
    def one(curve: Curve) -> PiecewisePolynomial:
        return from_pieces(calculus.antiderivative(curve._levelled_pieces()), curve._origin)

    return curve._map(one)


@partial(compiled, brief_up_to=FEW_NUMBERS)
def _integrate(curve: Curve, lower: Points, upper: Points) -> Array:
    def one(curve: Curve, lower: Points, upper: Points) -> Array:
        a, b = jnp.broadcast_arrays(curve._origin.offsets(lower), curve._origin.offsets(upper))
        return calculus.definite_integral(curve._levelled_pieces(), a, b)

    return curve._map_points(one, lower, upper)


@partial(compiled, static_argnames="size")
def _solve(curve: Curve, values: Points, size: int | None) -> tuple[Origin, Array]:
    def one(curve: Curve, value: Points) -> tuple[Origin, Array]:
        pieces = curve._pieces()
        return curve._origin, roots.solve(
            pieces, curve.level.offsets(value), size or roots.room(pieces)
        )

    curve, values = common_precision((curve, values))
    return curve._map(one, (values, values.shape))


@partial(compiled, static_argnames="size")
def _extrema(curve: Curve, size: int | None) -> tuple[Origin, roots.Extrema]:
    def one(curve: Curve) -> tuple[Origin, roots.Extrema]:
        pieces = curve._pieces()
        found = roots.extrema(pieces, size or roots.room(pieces))
        return curve._origin, found._replace(value=curve.level.add_to(found.value))

    return curve._map(one)


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="order")
def _roughness(curve: Curve, order: int) -> Array:
    def one(curve: Curve) -> Array:
        return calculus.roughness(curve._pieces() if order else curve._levelled_pieces(), order)

    return curve._map(one)
