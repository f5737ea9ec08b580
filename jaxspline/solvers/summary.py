"""The contract of a solver: it turns a lam into the same few numbers."""

from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxspline.support.float64 import EPSILON


def noise_floor(precision: str) -> float:
    """The size of a residual that may be rounding error, in data or fit, for y near 1."""
    return max(4 * float(np.finfo(precision).eps), 32 * EPSILON)


class Summary(NamedTuple):
    """A penalized least-squares fit at one lam, in the solver's unit-free scale."""

    rss: Array
    # lam times the roughness
    penalty: Array
    df: Array
    # n - df, which a solver may know more exactly than the subtraction would
    residual_df: Array
    # log det(X'WX + lam P) - log det+(lam P)
    log_det: Array
    # Each lam's part of the penalty, and the part of df that it acts on, if there may be several.
    by_lam: tuple[Array, Array] | None = None


class Sizes(NamedTuple):
    """What the criteria need to know of the data, whatever lam is."""

    n: Array
    # The degrees of freedom at lam = inf and at lam = 0.
    null_dimension: Array
    rank: Array
    # A residual sum this small is rounding error.
    rounding: Array


class Solver(Protocol):
    """One data set and one penalty. All methods are differentiable, in the solver's leaves too."""

    @property
    def sizes(self) -> Sizes: ...

    def summary(self, log_lam: Array) -> Summary: ...

    def leave_one_out(self, log_lam: Array) -> Array:
        """The weighted sum of squared errors in predicting each observation from the others."""


class Profile(NamedTuple):
    """Summaries, perhaps rough, on an even grid from all but unpenalized to all but flat."""

    log_lam: Array
    summary: Summary


class Profiler(Solver, Protocol):
    """A solver made for one criterion to try many lam, at the price of all other derivatives."""

    @property
    def tolerance(self) -> float:
        """How closely log lam is worth finding."""

    def on_grid(self) -> Profile:
        """For REML, only `rss + penalty` and `log_det` need be right; otherwise, the rest."""
