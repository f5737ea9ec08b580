"""How smooth the user wants the curve: a lam, a criterion or a df."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, Host, cast, read, unrounded
from jaxspline.data.sample import Units
from jaxspline.selection.choice import Choice, Previous
from jaxspline.selection.criteria import CRITERIA, Criterion, Noise
from jaxspline.solvers.summary import Sizes
from jaxspline.support.batching import Shape
from jaxspline.support.checks import one_of
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import EitherArray


class Smoothness(Pytree):
    # "lam", "log_lam" or "df", which `value` then holds, "default" or a criterion's name. "joint"
    # holds the log lam that was chosen for the batch, which is NaN if its df was out of reach.
    rule: str = static()
    value: EitherArray
    # Whether one lam is to be chosen for the whole batch.
    joint: bool = static(default=False)
    # In an IRLS step: the last step's choice, and what is known of the noise.
    previous: Previous | None = None
    noise: Noise | None = None
    # Whether the user left lam to the default, whose bands also allow for short data.
    guarded: bool = static(default=False)
    # Whether the value's last axis runs over the lams of one model.
    several: bool = static(default=False)

    @staticmethod
    def read(
        lam: ArrayLike | str | None, df: ArrayLike | None, dtype: np.dtype, joint: bool = False
    ) -> Smoothness:
        if df is not None:
            if lam is not None:
                raise ValueError(f"give lam or df, not both; found lam={lam!r} and df={df!r}.")
            target = unrounded(read(df, "df"), dtype)
            if joint and target.shape:
                raise ValueError(f"joint_lam takes one df, the mean, found shape {target.shape}.")
            return Smoothness("df", target, bool(joint))
        if lam is None:
            return Smoothness("default", np.zeros((), dtype), bool(joint), guarded=True)
        if isinstance(lam, str):
            rule = one_of(lam, "lam, if not a number,", CRITERIA)
            return Smoothness(rule, np.zeros((), dtype), bool(joint))
        if joint:
            raise ValueError("joint_lam chooses lam, so give a criterion's name or df, not a lam.")
        values = read(lam, "lam")
        if not isinstance(values, Host):
            return Smoothness("lam", cast(values, dtype))
        with np.errstate(divide="ignore", invalid="ignore"):  # lam itself may overflow float32
            return Smoothness("log_lam", np.asarray(np.log(values.minus())))

    @staticmethod
    def of_logs(log_lam: Array) -> Smoothness:
        """From given log lams, which are on a last axis even if there is only one."""
        several = log_lam.shape[-1] > 1
        return Smoothness("log_lam", log_lam if several else log_lam[..., 0], several=several)

    def logs(self) -> Array:
        """The inverse of `of_logs`."""
        return self.given_log_lam() if self.several else self.given_log_lam()[..., None]

    @property
    def shape(self) -> Shape:
        """The batch shape."""
        return self.value.shape[: self.value.ndim - self.several]

    def shapes(self) -> dict[str, Shape]:
        """The batch shape, under the name of the argument that gave it."""
        return {"df" if self.rule == "df" else "lam": self.shape}

    @property
    def given(self) -> bool:
        return self.rule in ("lam", "log_lam", "joint")

    @property
    def by_data(self) -> bool:
        """Whether the data alone say how smooth the curve is."""
        return not self.given and self.rule != "df"

    @property
    def needs_drift(self) -> bool:
        """Whether this IRLS step may choose lam by Laplace REML."""
        return self.noise is not None and self.noise.correction is not None and self.by_data

    def as_given(self) -> Smoothness:
        """For a stage that only checks lam: 1 in place of a rule, so that all share a program."""
        if self.given:
            return self
        return Smoothness("log_lam", np.zeros(self.value.shape), several=self.several)

    def times(self, log_factor: float) -> Smoothness:
        if not (self.given and log_factor):
            return self
        return Smoothness("log_lam", self.given_log_lam() + log_factor)

    def in_step(self, noise: Noise | None, previous: Previous | None) -> Smoothness:
        """For an IRLS step, whose working data may have a known noise."""
        return self if self.given else self._replace(noise=noise, previous=previous)

    def criterion(self, units: Units | None = None) -> Criterion:
        """The rule that is to choose lam, in the units of a solver if it knows the noise."""
        noise = self.noise
        if noise and units:
            noise = noise._replace(least=noise.least / units.weight_scale / units.y_scale**2)
        return Criterion(self.rule, jnp.where(jnp.isfinite(self.value), self.value, 0), noise)

    def before(self, log_unit: Array) -> Previous | None:
        """The last IRLS step's choice, in the solver's units and as a constant."""
        own = self.previous
        return own and stop_gradient(own._replace(log_lam=own.log_lam - log_unit))

    def unless_held(self, choice: Choice, log_unit: Array) -> Choice:
        """The choice of a search, or the last IRLS step's if lam is to stay."""
        if not (before := self.before(log_unit)):
            return choice
        held, stays = before.log_lam, before.stays
        near = abs(held - choice.log_lam) < 0.05  # then it was merely slow, and moves as it would
        log_lam = jnp.where(stays, held, choice.log_lam)
        return choice._replace(log_lam=log_lam, interior=choice.interior & (near | ~stays))

    def given_log_lam(self) -> Array:
        """NaN for a bad lam. At 0 and inf the derivative is zero."""
        if self.rule != "lam":
            return self.value
        ordinary = (self.value > 0) & (self.value < jnp.inf)
        at_ends = jnp.log(stop_gradient(self.value))
        return jnp.where(ordinary, jnp.log(jnp.where(ordinary, self.value, 1)), at_ends)

    def unpenalized(self) -> Array:
        return self.given & (self.given_log_lam() == -jnp.inf)

    def given_to_solver(self, log_unit: Array) -> Array:
        log_lam = self.given_log_lam()
        return jnp.where(jnp.isnan(log_lam), 0, log_lam - log_unit)

    def reported(self, log_lam: Array, log_unit: Array) -> Array:
        """The user's log lam, from the solver's."""
        return self.given_log_lam() if self.given else log_lam + log_unit

    def final_status(self, status: Array, sizes: Sizes, finite: Array) -> Array:
        reachable = (self.value >= sizes.null_dimension) & (self.value <= sizes.rank)
        return first_fault(
            (status != 0, status),
            (self.rule == "df" and ~reachable, Status.BAD_DF),
            (~finite, Status.NOT_FINITE),
        )

    def lam_status(self) -> Array:
        fault = Status.BAD_DF if self.rule == "joint" else Status.BAD_LAM
        return first_fault((self.given & jnp.isnan(self.given_log_lam()).any(), fault))
