"""A function of several inputs in a basis."""

from functools import partial

import jax
import numpy as np
from jax import Array

from jaxspline.bases.lookups import Orders
from jaxspline.bases.spline import read_coef
from jaxspline.bases.tensor import AdditiveBasis, Coordinates
from jaxspline.data.arrays import ArrayLike, precision
from jaxspline.data.lengths import at_round_length
from jaxspline.data.origin import Origin
from jaxspline.polynomial.curve import batch_note
from jaxspline.support.arrays import common_precision, nan_unless
from jaxspline.support.batching import Shape, map_batch, with_queries
from jaxspline.support.compiling import FEW_NUMBERS, compiled, sends_constants
from jaxspline.support.indexing import Batched, select
from jaxspline.support.types import Numbers, Position


class Surface(Batched):
    """The function `basis(X) @ coef` of the rows of X, or a batch of them.

    Args:
        basis: a `TensorBasis`.
        coef: shape (..., basis.size). Leading axes make a batch.

    >>> line = js.BSplineBasis([0, 1], degree=1)
    >>> saddle = js.Surface(js.TensorBasis(line, line), [0, 0, 0, 1])
    >>> float(saddle([0.5, 0.5])), float(saddle([0.5, 0.5], deriv=(1, 1)))
    (0.25, 1.0)
    """

    basis: AdditiveBasis
    # The coefficients less the level.
    working: Array
    level: Origin

    def __init__(self, basis: AdditiveBasis, coef: ArrayLike) -> None:
        if not isinstance(basis, AdditiveBasis):
            raise TypeError(f"basis must be a js.TensorBasis, found {type(basis).__name__}.")
        values = read_coef(coef, basis)
        dtype = precision(values, *(axis.offsets for axis in basis.axes))
        sums_to_one = len(basis.groups) == 1 and all(a.extrapolate != "zero" for a in basis.axes)
        level, working = Origin.split(values, dtype, sums_to_one)
        self._set(basis=basis, working=working, level=level)

    @property
    @sends_constants
    def coef(self) -> Numbers:
        """The coefficients. With several terms, the first holds the intercept."""
        first = self.basis._term_sizes()[0]
        head = self.level.restore(self.working[..., :first])
        xp = np if isinstance(head, np.ndarray) else jax.numpy
        return xp.concatenate([head, self.working[..., first:]], axis=-1)

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(self.basis.batch_shape, self.working.shape[:-1])

    def __call__(self, X: ArrayLike, deriv: int | Orders = 0) -> Array:
        """The function at the rows of X, or with an order for each column, a derivative.

        One function maps shape (..., p) to (...). A batch of shape B maps (m, p) or B + (m, p)
        to B + (m,).
        """
        return at_round_length(
            partial(_evaluate, deriv=self._read_deriv(deriv)), self, self._locate(X)
        )

    def _locate(self, X: ArrayLike) -> Coordinates:
        return self.basis._locate(X, self.batch_shape, self.working)

    def _read_deriv(self, deriv: int | Orders) -> Orders:
        return self.basis._read_deriv(deriv)

    def _offsets(self, points: Coordinates) -> tuple[Array, ...]:
        return self.basis._offsets(points)

    def _values(self, points: Coordinates, deriv: Orders) -> Array:
        return _evaluate(self, points, deriv)

    def _nan_unless(self, ok: Array) -> Surface:
        return self._replace(working=nan_unless(ok, self.working))

    def _select(self, positions: tuple[Position, ...]) -> Surface:
        rank = len(positions)
        working, level = select(
            (self.working, self.level), positions[rank + 1 - self.working.ndim :]
        )
        basis = select(self.basis, positions[rank - len(self.basis.batch_shape) :])
        return self._replace(basis=basis, working=working, level=level)

    def _describe(self) -> str:
        return f"{len(self.basis.axes)} columns, size={self.basis.size}{batch_note(self)}"


@partial(compiled, brief_up_to=FEW_NUMBERS, static_argnames="deriv")
def _evaluate(surface: Surface, points: Coordinates, deriv: Orders) -> Array:
    def one(basis: AdditiveBasis, own: tuple[Array, Origin], points: Coordinates) -> Array:
        values = basis._lookups().values(own[0], basis._offsets(points), deriv)
        return values if any(deriv) else own[1].add_to(values)

    surface, points = common_precision((surface, points))
    basis, own = surface.basis, ((surface.working, surface.level), surface.working.shape[:-1])
    return map_batch(
        one, (basis, basis.batch_shape), own, *with_queries(surface.batch_shape, points)
    )
