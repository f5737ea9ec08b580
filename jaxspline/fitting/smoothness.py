"""How smooth the user wants the curve: a lam, a criterion or a df."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.fitting.criteria import CRITERIA
from jaxspline.fitting.search import choose_log_lam
from jaxspline.solvers.summary import Scout, Sizes, Solver
from jaxspline.support.arrays import frozen
from jaxspline.support.batching import Shape
from jaxspline.support.checks import one_of
from jaxspline.support.host import ArrayLike, Host, cast, read
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault


class Smoothness(Pytree):
    # "lam", "log_lam" or "df", which `value` then holds, or the name of a criterion. "joint" holds
    # the log lam that was chosen for the batch, which is NaN if its df was out of reach.
    rule: str = static()
    value: Any
    # Whether one lam is to be chosen for the whole batch.
    joint: bool = static(default=False)

    @staticmethod
    def read(
        lam: ArrayLike | str | None, df: ArrayLike | None, dtype: np.dtype, joint: bool = False
    ) -> "Smoothness":
        if df is not None:
            if lam is not None:
                raise ValueError(f"give lam or df, not both; found lam={lam!r} and df={df!r}.")
            target = cast(read(df, "df"), dtype)
            if joint and target.shape:
                raise ValueError(f"joint_lam takes one df, the mean, found shape {target.shape}.")
            return Smoothness("df", target, bool(joint))
        if lam is None or isinstance(lam, str):
            rule = one_of("reml" if lam is None else lam, "lam, if not a number,", CRITERIA)
            return Smoothness(rule, np.zeros((), dtype), bool(joint))
        if joint:
            raise ValueError("joint_lam chooses lam, so give a criterion's name or df, not a lam.")
        values = read(lam, "lam")
        if not isinstance(values, Host):
            return Smoothness("lam", cast(values, dtype))
        with np.errstate(divide="ignore", invalid="ignore"):  # lam itself may overflow float32
            return Smoothness("log_lam", cast(np.log(values.minus()), dtype))

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def shapes(self) -> dict[str, Shape]:
        """The batch shape, under the name of the argument that gave it."""
        return {"df" if self.rule == "df" else "lam": self.shape}

    @property
    def given(self) -> bool:
        return self.rule in ("lam", "log_lam", "joint")

    def given_log_lam(self) -> Array:
        """NaN for a bad lam. At 0 and inf the derivative is zero."""
        if self.rule != "lam":
            return self.value
        ordinary = (self.value > 0) & (self.value < jnp.inf)
        at_ends = jnp.log(frozen(self.value))
        return jnp.where(ordinary, jnp.log(jnp.where(ordinary, self.value, 1)), at_ends)

    def unpenalized(self) -> Array:
        return self.given & (self.given_log_lam() == -jnp.inf)

    def given_to_solver(self, log_unit: Array) -> Array:
        log_lam = self.given_log_lam()
        return jnp.where(jnp.isnan(log_lam), 0, log_lam - log_unit)

    def resolve(self, solver: Solver, scout: Scout | None, log_unit: Array) -> Array:
        """The solver's log lam, which is the user's less `log_unit`. A given lam has no scout."""
        if scout is None:
            return self.given_to_solver(log_unit)
        target_df = jnp.where(jnp.isfinite(self.value), self.value, 0)
        return choose_log_lam(self.rule, solver, scout, target_df)

    def reported(self, log_lam: Array, log_unit: Array) -> Array:
        """The user's log lam, from the solver's."""
        return self.given_log_lam() if self.given else log_lam + log_unit

    def final_status(self, status: Array, sizes: Sizes, finite: Array) -> Array:
        reachable = (self.value >= sizes.least_df) & (self.value <= sizes.most_df)
        return first_fault(
            (status != 0, status),
            (self.rule == "df" and ~reachable, Status.BAD_DF),
            (~finite, Status.NOT_FINITE),
        )

    def lam_status(self) -> Array:
        fault = Status.BAD_DF if self.rule == "joint" else Status.BAD_LAM
        return first_fault((self.given & jnp.isnan(self.given_log_lam()), fault))
