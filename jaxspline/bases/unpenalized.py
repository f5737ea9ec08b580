"""The terms of an additive model that take no penalty: a line and a factor."""

from collections.abc import Sequence

import numpy as np

from jaxspline.bases.bspline import BSplineBasis
from jaxspline.data.arrays import ArrayLike, Values, cast, precision, read
from jaxspline.data.factors import Level, read_factor
from jaxspline.data.origin import Origin
from jaxspline.support.arrays import is_traced
from jaxspline.support.checks import whole_number
from jaxspline.support.pytree import static
from jaxspline.support.types import Numbers


class Line(BSplineBasis):
    """A term with no bend, and so no penalty."""

    def __init__(self, ends: ArrayLike) -> None:
        self._start(ends, 1, "linear")

    @property
    def _takes_penalty(self) -> bool:
        return False


class Categorical(BSplineBasis):
    """In `additive_model`, a term with a free value for each level of its column.

    Args:
        levels: the numbers or the text that the column may hold, or how many levels there are if
            they are 0, 1, ... Numbers are sorted, and text keeps its order.

    >>> js.Categorical([3, 1, 7]).levels.tolist()
    [1.0, 3.0, 7.0]
    >>> js.Categorical(["low", "high"])(["high"]).tolist()
    [[0.0, 1.0]]
    """

    # The levels, if they are text or need more digits than the knots have. The knots are then
    # their positions.
    labels: tuple[Level, ...] | None = static(default=None)

    def __init__(self, levels: ArrayLike) -> None:
        if not np.ndim(levels):
            levels = np.arange(whole_number(levels, "levels, if not a list,", 1))
        factor = read_factor(levels, "levels")
        if not factor.levels:
            raise ValueError("levels has no values: all of them are missing.")
        if any(isinstance(level, str) for level in factor.levels):
            as_given = dict.fromkeys(factor.codes[factor.codes >= 0].tolist())
            self._set(labels=tuple(factor.levels[code] for code in as_given))
        elif not _stay_apart(sorted(factor.levels)):
            self._set(labels=tuple(sorted(factor.levels)))
        # There is no origin, so that a level is rounded in the same way wherever it comes from.
        knots = _steps(sorted(self._numbers_of(factor.levels, "levels")))
        self._set(offsets=knots, origin=Origin.zero((), knots.dtype), degree=0, extrapolate="nan")

    @property
    def levels(self) -> Numbers:
        """The levels, in the order of the coefficients."""
        if self.labels is None:
            return self.knots[..., :-1]
        return np.array(self.labels, object if len(set(map(type, self.labels))) > 1 else None)

    @property
    def _takes_penalty(self) -> bool:
        return False

    @property
    def _only_at_knots(self) -> bool:
        return True

    def _read(self, x: ArrayLike, name: str) -> Values:
        if self.labels is None:
            return read(x, name)
        if is_traced(x):
            raise TypeError(
                f"{name} is traced, so it cannot hold the levels {self._describe()}. Close over "
                "the column, or fit with levels numbered 0, 1, 2, ..."
            )
        factor = read_factor(x, name)
        return factor.recoded(self._numbers_of(factor.levels, name))

    def _numbers_of(self, levels: Sequence[Level], name: str) -> Sequence[Level]:
        """Where these levels lie among the knots. A label that is not ours lies outside them."""
        if self.labels is None:
            return levels
        found, own = ({isinstance(level, str) for level in part} for part in (levels, self.labels))
        if found and not found & own:
            raise TypeError(f"{name} holds {levels[0]!r}, but its levels are {self._describe()}.")
        positions = {level: position for position, level in enumerate(self.labels)}
        return [positions.get(level, -1) for level in levels]

    def _describe(self) -> str:
        if self.labels is None:
            return f"{self.size} levels"
        return ", ".join([*map(repr, self.labels[:5]), *["..."] * (self.size > 5)])


def _steps(levels: Sequence[Level]) -> np.ndarray:
    """Knots at these rising numbers and one more to end the last step, in the working precision."""
    values = np.array(levels, np.float64)
    return cast(np.append(values, values[-1] + (np.ptp(values) or 1)), precision())


def _stay_apart(levels: Sequence[Level]) -> bool:
    """Whether rounding leaves these numbers distinct from each other and from other integers."""
    knots = _steps(levels)
    return bool(np.spacing(abs(knots).max()) <= np.diff(knots).min(initial=1))
