"""The contract of a basis, and all that follows from it.

A basis says, for each span, which coefficients are live and which polynomial each contributes.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases import penalties
from jaxspline.bases.tables import Live, Lookup
from jaxspline.data.arrays import ArrayLike, Values, precision, read
from jaxspline.data.lengths import at_round_length
from jaxspline.data.origin import Origin, Points
from jaxspline.polynomial.curve import batch_note
from jaxspline.polynomial.pieces import Pieces
from jaxspline.polynomial.spans import Frame, in_order, inwards, local_frame, read_knots, wide_spans
from jaxspline.support.arrays import (
    common_precision,
    exceeds,
    is_traced,
    matmul,
    nan_unless,
    take,
    with_value,
)
from jaxspline.support.batching import Shape, map_batch, query_batch, with_queries
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import FEW_NUMBERS, compiled
from jaxspline.support.indexing import Batched
from jaxspline.support.pytree import static
from jaxspline.support.status import Status
from jaxspline.support.types import EitherArray, Numbers

MAX_DEGREE = 15
# Of a dense design or penalty: 4 GB in float32.
MAX_ENTRIES = 10**9


def check_dense(rows: Shape, size: int, advice: str) -> None:
    if exceeds(math.prod(rows) * size, MAX_ENTRIES):
        raise ValueError(
            f"a dense matrix of shape {(*rows, size)} is past the limit of {MAX_ENTRIES:,} "
            f"entries. {advice}."
        )


class Basis(Batched):
    """A space of curves. A subclass gives `size`, `_on_spans` and `_power_coefficients`."""

    # The knots, measured from the origin.
    offsets: EitherArray
    origin: Origin
    degree: int = static()
    extrapolate: str = static()

    def _start(self, knots: ArrayLike, degree: int, extrapolate: str) -> None:
        degree = whole_number(degree, "degree", most=MAX_DEGREE)
        values = read_knots(knots)
        origin, offsets = Origin.split(
            values, precision(values), periodic=extrapolate == "periodic"
        )
        self._set(offsets=offsets, origin=origin, degree=degree, extrapolate=extrapolate)
        if isinstance(offsets, np.ndarray) and offsets.ndim == 1 and not self._valid(np):
            raise ValueError(Status.BAD_KNOTS.message)

    @property
    def size(self) -> int:
        """The number of functions, and so of coefficients."""
        raise NotImplementedError

    def _on_spans(self, span: Array, frame: Frame) -> Live:
        """The live functions of each given span, in the frame given with it."""
        raise NotImplementedError

    def _power_coefficients(self, count: int) -> Array:
        """Columns of coefficients for those of the first `count` powers of x that are in the space.

        The powers are of `self._standardized(x)`.
        """
        raise NotImplementedError

    def _in_bsplines(self, working: Array) -> tuple[Basis, Array]:
        """One curve in B-splines, plain or periodic. Those two bases give `_differentiate`."""
        return self, working

    def _differentiate(self, working: Array) -> tuple[Basis, Array]:
        raise NotImplementedError

    def _valid(self, xp: ModuleType = jnp) -> Array:
        return in_order(self.offsets, xp)

    # A basis whose own coefficients are ill-conditioned keeps working ones beside them.

    def _working_of(self, coef: Values, dtype: np.dtype) -> Values:
        return coef

    def _coef_of(self, working: Array, level: Origin) -> Numbers:
        return level.restore(working)

    def _penalty_root(self, penalty: penalties.Penalty) -> Array:
        """Rows that act on the basis's own coefficients, in the user's units."""
        return penalty.root(self, unit=1.0)

    def _local(self, x: Array, deriv: int) -> tuple[Array, Array]:
        return self._live_at(x, deriv)

    @property
    def knots(self) -> Numbers:
        """The knots, ends included: NumPy float64 or dates where a JAX array would lose digits."""
        return self.origin.restore(self.offsets)

    @property
    def batch_shape(self) -> Shape:
        return self.offsets.shape[:-1]

    @property
    def periodic(self) -> bool:
        return self.extrapolate == "periodic"

    def __call__(self, x: ArrayLike, deriv: int = 0) -> Array:
        """The design matrix: each function, or its derivative, at x. Shape x.shape + (size,)."""
        points = self._locate(x)
        rows = (*self.batch_shape, *points.shape[-1:]) if self.batch_shape else points.shape
        check_dense(rows, self.size, "Use basis.local(x), the sparse design, or a js.Spline")
        design = partial(_dense_design, deriv=whole_number(deriv, "deriv"))
        if self.size > 256:  # padding would cost more than compiling
            return design(self, points)
        return at_round_length(design, self, points)

    def local(self, x: ArrayLike, deriv: int = 0) -> tuple[Array, Array]:
        """The sparse design: `(indices, values)` of the functions that are live at x."""
        return at_round_length(
            partial(_local_design, deriv=whole_number(deriv, "deriv")), self, self._locate(x)
        )

    def penalty(self, order: int = 2) -> Array:
        """The matrix P with `coef @ P @ coef` = the integral of the squared `order`-th derivative.

        The integral runs over the knots' range. It is exact, and differentiable in the knots.
        """
        penalty = penalties.Penalty.checked("derivative", order, self)
        on_host = isinstance(self.offsets, np.ndarray) and not self.batch_shape
        if on_host and not penalty.exists(self, np):
            raise ValueError(Status.REPEATED_KNOTS.message)
        return _penalty_matrix(self, penalty)

    def difference_penalty(self, order: int = 2) -> Array:
        """The matrix P with `coef @ P @ coef` = the sum of squared `order`-th differences."""
        return _penalty_matrix(self, penalties.Penalty.checked("difference", order, self))

    def _describe(self) -> str:
        count = self.offsets.shape[-1]
        knots = f"{count} knots"
        if not (self.batch_shape or is_traced(self)):
            lo, hi = np.asarray(self.knots)[[0, -1]]
            knots += f" from {lo} to {hi}" if self.origin.dated else f" from {lo:.7g} to {hi:.7g}"
        options = f"degree={self.degree}, extrapolate={self.extrapolate!r}"
        return f"{knots}, {options}, size={self.size}{batch_note(self)}"

    def _read(self, x: ArrayLike, name: str) -> Values:
        """Points at which to evaluate the basis, as numbers or dates."""
        return read(x, name, dates=True)

    def _locate(self, x: ArrayLike) -> Points:
        values = self._read(x, "x")
        query_batch(self.batch_shape, values.shape)
        return self._points(values, precision(self.offsets, values))

    def _points(self, x: Values, dtype: np.dtype, name: str = "x") -> Points:
        return self.origin.locate(x, dtype, name, self._cycle)

    @property
    def _cycle(self) -> EitherArray | None:
        return self.offsets if self.periodic else None

    # The methods below take one row of knots.

    def _checked(self) -> tuple[Array, Self]:
        """Whether the knots are in order, and a basis that is safe to compute with either way."""
        ok = self._valid()
        spare = jnp.arange(self.offsets.size, dtype=self.offsets.dtype)
        return ok, self._replace(offsets=jnp.where(ok, self.offsets, spare))

    def _standardized(self, x: Array) -> Array:
        """x in fixed units of half the range, from the middle knot, where digits matter most."""
        knots = stop_gradient(self.offsets)
        return 2 * (x - knots[knots.size // 2]) / (knots[-1] - knots[0])

    def _frame(self) -> Frame:
        """Held fixed, so that gradients reach the knots through the small table of pieces alone."""
        return local_frame(stop_gradient(self.offsets), self.degree)

    def _breaks(self) -> Array:
        knots = self.offsets
        if self.extrapolate not in ("linear", "polynomial") or not self.degree:
            return knots
        knots = stop_gradient(knots)
        wide, first, last = wide_spans(knots, self.degree)[1], knots == knots[0], knots == knots[-1]
        moves = (first & (wide & first[:-1]).any()) | (last & (wide & last[1:]).any())
        return jnp.where(moves, inwards(knots), knots)

    def _defined(self) -> Array:
        """Which pieces have values."""
        spans = jnp.ones(self.offsets.size - 1, bool)
        return jnp.pad(spans, 1, constant_values=self.extrapolate != "nan")

    def _live(self, frame: Frame) -> Live:
        """The live functions of every piece. The tails follow the rule of extrapolation."""
        knots = self.offsets
        first, last = (knots == knots[0]).sum() - 1, (knots < knots[-1]).sum() - 1
        span = jnp.clip(jnp.arange(-1, knots.size), first, last).astype(jnp.int32)
        if self.extrapolate in ("polynomial", "periodic"):
            return self._on_spans(span, frame)
        # Expand a tail about its end knot, cut the series short, then move to the tail's frame.
        about = jnp.concatenate([knots[:1], frame.anchor[1:-1], knots[-1:]])
        live = self._on_spans(span, Frame(about, frame.scale))
        piece, power = np.ogrid[: knots.size + 1, : self.degree + 1]
        terms = {"linear": 2, "constant": 1}.get(self.extrapolate, 0)
        kept = (piece % knots.size > 0) | (power < terms)
        polynomials = jnp.where(kept[:, None, :], live.polynomials, 0)
        if self.degree and terms == 2:
            shift = (frame.anchor - about) / frame.scale
            moved = polynomials[..., 1:2] * shift[:, None, None]
            polynomials += jnp.where(power[None] == 0, moved, 0)
        return Live(live.first, polynomials)

    def _curve(self, coef: Array) -> Pieces:
        """The pieces of the curve with these coefficients."""
        return self._lookup().curve(coef)

    def _lookup(self) -> Lookup:
        ok, basis = self._checked()
        frame = basis._frame()
        live = basis._live(frame)
        tables = (
            basis.offsets,
            basis._breaks(),
            frame,
            ok & basis._defined(),
            live.indices(self.size),
        )
        return Lookup(*tables, live.polynomials, self.size, self.periodic, self._only_at_knots)

    def _live_at(self, x: Array, deriv: int) -> tuple[Array, Array]:
        lookup = self._lookup()
        piece, values, valid = lookup.at(x, deriv)
        if not deriv and self._nonnegative:  # rounding must not turn a zero into -1e-17
            inside = (piece > 0) & (piece < self.offsets.size)
            values = with_value(jnp.where(inside[..., None] & (values < 0), 0, values), values)
        return take(lookup.indices, piece), nan_unless(valid[..., None], values)

    @property
    def _nonnegative(self) -> bool:
        return True

    @property
    def _takes_penalty(self) -> bool:
        """As a term of an additive model."""
        return True

    @property
    def _only_at_knots(self) -> bool:
        """Whether it is undefined anywhere but at each span's left end."""
        return False


def at_points[Result](
    function: Callable[[Basis, Array], Result], basis: Basis, points: Points
) -> Result:
    def one(basis: Basis, points: Points) -> Result:
        return function(basis, basis.origin.offsets(points, basis._cycle))

    basis, points = common_precision((basis, points))
    batch = basis.batch_shape
    return map_batch(one, (basis, batch), *with_queries(batch, points))


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="deriv")
def _local_design(basis: Basis, points: Points, deriv: int) -> tuple[Array, Array]:
    return at_points(lambda basis, x: basis._local(x, deriv), basis, points)


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="deriv")
def _dense_design(basis: Basis, points: Points, deriv: int) -> Array:
    indices, values = _local_design(basis, points, deriv)
    if values.shape[-1] == basis.size and not basis.periodic:
        return values
    design = penalties.scatter_rows(indices, values, basis.size)
    return nan_unless(~jnp.isnan(values[..., :1]), design)


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="penalty")
def _penalty_matrix(basis: Basis, penalty: penalties.Penalty) -> Array:
    rows = (*basis.batch_shape, basis.size)
    check_dense(rows, (basis.degree + 1) * basis.size, "Use spline.roughness(), which needs none")

    def one(basis: Basis) -> Array:
        ok, basis = basis._checked()
        rows = basis._penalty_root(penalty)
        return nan_unless(ok & penalty.exists(basis), matmul(rows.T, rows))

    return map_batch(one, (basis, basis.batch_shape))
