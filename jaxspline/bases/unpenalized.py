"""The terms of an additive model that take no penalty: a line and a factor."""

import re
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxspline.bases.bspline import BSplineBasis
from jaxspline.data.arrays import ArrayLike, Host, Values, read
from jaxspline.data.factors import is_number, label, read_factor
from jaxspline.support.checks import whole_number
from jaxspline.support.pytree import static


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

    # Levels that are not numbers of the working precision, as text. The knots are their positions.
    labels: tuple[str, ...] | None = static(default=None)

    def __init__(self, levels: ArrayLike) -> None:
        if np.isscalar(levels):
            levels = np.arange(whole_number(levels, "levels, if not a list,", 1))
        factor = read_factor(levels, "levels")
        if not factor.levels.size:
            raise ValueError("levels has no values: all of them are missing.")
        if not (all(map(is_number, factor.levels)) and self._start_at(np.sort(factor.levels))):
            as_given = factor.levels[list(dict.fromkeys(factor.codes[factor.codes >= 0]))]
            self._set(labels=tuple(dict.fromkeys(map(label, as_given))))
            self._start_at(np.arange(len(self.levels)))

    def _start_at(self, levels: NDArray[Any]) -> bool:
        """Put a knot at each of these numbers, and say whether rounding leaves them apart."""
        values = np.asarray(levels, np.float64)
        if not abs(values).max() < 2**53:
            return False
        self._start(Host(np.append(values, values[-1] + (np.ptp(values) or 1))), 0, "nan")
        return np.spacing(abs(self.offsets).max()) <= np.diff(values).min(initial=1)

    @property
    def levels(self) -> Any:
        """The levels, in the order of the coefficients."""
        return self.knots[..., :-1] if self.labels is None else np.array(self.labels)

    @property
    def _takes_penalty(self) -> bool:
        return False

    @property
    def _only_at_knots(self) -> bool:
        return True

    def _read(self, x: ArrayLike, name: str) -> Values:
        if self.labels is None:
            return read(x, name)
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
            factor = read_factor(x, name)
            return factor.recoded(self._numbers_of(factor.levels, name))
        if self._spells_numbers:
            raise TypeError(
                f"{name} is a JAX array, which could mean the levels {self._describe()} or their "
                "positions. Give it as NumPy values or as a table."
            )
        return read(x, name)

    def _numbers_of(self, levels: NDArray[Any], name: str) -> NDArray[np.float64]:
        """Where these levels lie among the knots. A label that is not ours lies outside them."""
        if self.labels is None:
            return np.asarray(levels, np.float64)
        if levels.size and all(map(is_number, levels)) and not self._spells_numbers:
            raise TypeError(
                f"{name} holds numbers, but its levels are text: {self._describe()}. Give the text."
            )
        positions = {own: position for position, own in enumerate(self.labels)}
        return np.array([positions.get(label(level), -1) for level in levels], np.float64)

    @property
    def _spells_numbers(self) -> bool:
        return any(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", own) for own in self.labels or ())

    def _describe(self) -> str:
        if self.labels is None:
            return f"{self.size} levels"
        return ", ".join([*map(repr, self.labels[:5]), *["..."] * (self.size > 5)])
