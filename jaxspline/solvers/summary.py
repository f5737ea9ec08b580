"""The contract of a solver: it turns a lam into the same few numbers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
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


class Rates(NamedTuple):
    """How fast the residual sum grows, and df shrinks, with each log lam."""

    growth: Array
    shrinking: Array


def by_differentiation(summary: Callable[[Array], Summary], at: Array) -> tuple[Summary, Rates]:
    """The summary at one log lam, and its rates."""
    value, rate = jax.jvp(summary, (at,), (jnp.ones_like(at),))
    return value, Rates(
        rate.rss, jnp.where(value.df < value.residual_df, -rate.df, rate.residual_df)
    )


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

    def summary_and_rates(self, log_lam: Array) -> tuple[Summary, Rates]: ...

    def leave_one_out(self, log_lam: Array) -> Array:
        """The weighted squared error in predicting each observation from the others."""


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
        """Only what its criterion needs is right: for REML, `rss + penalty` and `log_det`."""
