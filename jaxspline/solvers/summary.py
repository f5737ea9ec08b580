"""The contract of a solver: it turns a lam into the same few numbers."""

from typing import NamedTuple, Protocol

from jax import Array

# Residuals of this many epsilons, on y of size one, may be rounding error.
ROUNDING = 32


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


class Sizes(NamedTuple):
    """What the criteria need to know of the data, whatever lam is."""

    n: Array
    # The degrees of freedom at lam = inf and at lam = 0.
    least_df: Array
    most_df: Array
    # A residual sum this small is rounding error.
    rounding: Array


class Solver(Protocol):
    """One data set and one penalty. All methods are differentiable, in the solver's leaves too."""

    @property
    def sizes(self) -> Sizes: ...

    def summary(self, log_lam: Array) -> Summary: ...

    def leave_one_out(self, log_lam: Array) -> Array:
        """The weighted sum of squared errors in predicting each observation from the others."""


class Survey(NamedTuple):
    """Summaries, perhaps rough, on an even grid from all but unpenalized to all but flat."""

    log_lam: Array
    summary: Summary


class Scout(Solver, Protocol):
    """A solver made for one criterion to try many lam, at the price of all other derivatives."""

    @property
    def tolerance(self) -> float:
        """How closely log lam is worth finding."""

    def survey(self) -> Survey:
        """For REML, only `rss + penalty` and `log_det` need be right; otherwise, the rest."""
