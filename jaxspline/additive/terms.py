"""The kinds of term, and reading which kind each column is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tensor import TensorBasis
from jaxspline.fitting.data import Columns, Data, usable_rows
from jaxspline.fitting.default_basis import bsplines_on, place_knots
from jaxspline.support.arrays import out_of_reach
from jaxspline.support.checks import whole_number
from jaxspline.support.host import ArrayLike, Host, cast, read
from jaxspline.support.origin import Points

# The knots of a default term, by the number of its columns: 20, 144 and 216 coefficients.
DEFAULT_KNOTS = {1: 18, 2: 10, 3: 4}


class Line(BSplineBasis):
    """A term with no bend, and so no penalty."""

    @property
    def _takes_penalty(self) -> bool:
        return False


class Categorical(BSplineBasis):
    """In `additive_model`, a term with a free value for each level of its column.

    Args:
        levels: the numbers that the column may hold, or how many there are if they are 0, 1, ...

    >>> js.Categorical([3, 1, 7]).levels.tolist()
    [1.0, 3.0, 7.0]
    """

    def __init__(self, levels: ArrayLike) -> None:
        if not np.ndim(levels):
            levels = np.arange(whole_number(levels, "levels, if not a list,", 1))
        values = read(np.asarray(levels), "levels")
        assert isinstance(values, Host)
        levels = np.unique(values.minus()[np.isfinite(values.value)])
        if not levels.size:
            raise ValueError("levels has no values: all of them are missing.")
        last = levels[-1] + (np.ptp(levels) or 1)
        self._start(Host(np.append(levels, last)), 0, "nan")
        if np.spacing(abs(self.offsets).max()) > min(np.diff(levels).min(initial=1), 1):
            raise ValueError("levels need more digits than float32 has. Number them 0, 1, 2, ...")

    @property
    def levels(self) -> Any:
        return self.knots[..., :-1]

    @property
    def _takes_penalty(self) -> bool:
        return False

    @property
    def _only_at_knots(self) -> bool:
        return True

    def _describe(self) -> str:
        return f"{self.size} levels"


def read_terms(bases: Any, count: int) -> tuple[list[Any], list[int]]:
    """What was asked for each column, and the number of columns in each term."""
    if not isinstance(bases, Sequence) or isinstance(bases, str):
        bases = [bases] * (1 if isinstance(bases, TensorBasis) else count)
    asked: list[Any] = []
    groups = []
    for term in bases:
        own = (
            term.axes
            if isinstance(term, TensorBasis)
            else term
            if isinstance(term, tuple)
            else (term,)
        )
        kinds = (None, "linear", "categorical")[: 3 if len(own) == 1 else 1]
        for item in own:
            named = (item is None or isinstance(item, str)) and item in kinds
            if not (named or (isinstance(item, Basis) and (len(own) == 1 or item._takes_penalty))):
                raise TypeError(
                    'each item of bases must be None, a basis, "linear", "categorical", '
                    "js.Categorical(levels), or for a tensor term a js.TensorBasis or a tuple of "
                    f"None and smooth bases; found {item!r}."
                )
            if isinstance(item, Basis) and item.extrapolate == "zero":
                raise ValueError(
                    'a basis with extrapolate="zero" cannot be a term, which is centred.'
                )
        asked += own
        groups.append(len(own))
    if len(asked) != count:
        raise ValueError(
            f"bases covers {len(asked)} columns, but X has {count} on its last axis. Each row of X "
            "is one observation, and a tensor term takes one column for each of its axes."
        )
    return asked, groups


def make_axis(
    asked: Any, width: int, columns: Columns, dtype: np.dtype, penalty: Penalty
) -> tuple[Basis, Points]:
    """The basis of one column of a term with `width` columns, and that column's points.

    Args:
        columns: their x is this column, and their y is NaN wherever another column is.
    """
    if isinstance(asked, str) and asked == "categorical":
        if out_of_reach(columns.x):
            raise TypeError('"categorical" cannot see traced values. Give js.Categorical(levels).')
        values = columns.x.minus() if isinstance(columns.x, Host) else columns.x
        if columns.on_host:
            y, weights = (None if part is None else cast(part, dtype) for part in columns[1:])
            values = np.where(usable_rows(values, y, weights, np), values, np.nan)
        asked = Categorical(np.ravel(values))
    if isinstance(asked, Basis):
        if asked._takes_penalty:
            Penalty.checked(*penalty, asked)
        return asked, asked._points(columns.x, dtype, "X")
    origin, x = columns.split(columns.x, dtype)
    weights = None if columns.weights is None else cast(columns.weights, dtype)
    data = Data(Points((x,), True), cast(columns.y, dtype), origin, weights)
    if asked == "linear":
        return Line._assemble(**vars(bsplines_on(origin, place_knots(data, 2, True), 1))), data.x
    knots = place_knots(data, DEFAULT_KNOTS.get(width, 2), penalty.kind == "difference")
    return bsplines_on(origin, knots, max(3, penalty.order)), data.x
