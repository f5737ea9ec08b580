"""How smooth the user wants the curve: a lam, a criterion or a df."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.data.arrays import ArrayLike, Host, cast, read
from jaxspline.data.sample import Units
from jaxspline.fitting.criteria import CRITERIA
from jaxspline.fitting.search import choose_log_lam
from jaxspline.solvers.summary import Scout, Sizes, Solver
from jaxspline.support.arrays import frozen, variation
from jaxspline.support.batching import Shape
from jaxspline.support.checks import one_of
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault


class Smoothness(Pytree):
    # "lam", "log_lam" or "df", which `value` then holds, or the name of a criterion. "joint" holds
    # the log lam that was chosen for the batch, which is NaN if its df was out of reach.
    # "laplace" is REML at a known noise, which `value` holds.
    rule: str = static()
    value: Any
    # Whether one lam is to be chosen for the whole batch.
    joint: bool = static(default=False)
    # In a round of reweighting: the last round's log lam, and whether it is to stay.
    previous: tuple[Array, Array] | None = None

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

    def times(self, log_factor: float) -> "Smoothness":
        if not (self.given and log_factor):
            return self
        return Smoothness("log_lam", self.given_log_lam() + log_factor)

    def in_round(self, sigma: Array | None, log_lam: Array, stays: Array) -> "Smoothness":
        if self.given:
            return self
        if self.rule == "reml" and sigma is not None:
            return Smoothness("laplace", sigma, previous=(log_lam, stays))
        return self._replace(previous=(log_lam, stays))

    def known(self, units: Units) -> Array:
        """What the criterion is told, in the solver's units."""
        if self.rule == "laplace":
            return (self.value / (units.y_scale * jnp.sqrt(units.weight_scale))) ** 2
        return jnp.where(jnp.isfinite(self.value), self.value, 0)

    def unless_held(self, chosen: Array, log_unit: Array) -> Array:
        if self.previous is None:
            return chosen
        held, stays = self.previous[0] - log_unit, self.previous[1]
        near = abs(held - chosen) < 0.05  # then it was merely slow, and moves as the choice does
        return jnp.where(stays, held + variation(jnp.where(near, chosen, 0)), chosen)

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

    def resolve(self, solver: Solver, scout: Scout | None, log_unit: Array, units: Units) -> Array:
        """The solver's log lam, which is the user's less `log_unit`. A given lam has no scout."""
        if scout is None:
            return self.given_to_solver(log_unit)
        chosen = choose_log_lam(self.rule, solver, scout, self.known(units))
        return self.unless_held(chosen, log_unit)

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
        return first_fault((self.given & jnp.isnan(self.given_log_lam()).any(), fault))
