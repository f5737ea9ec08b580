"""y as an objective needs it: counts over their exposure, and an origin that suits."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspline.fitting.data import Columns, Data, typical
from jaxspline.objectives.losses import Asymmetric
from jaxspline.objectives.objective import Objective
from jaxspline.support.arrays import frozen
from jaxspline.support.host import ArrayLike, Host, cast, read
from jaxspline.support.origin import Origin


def per_exposure(
    columns: Columns, family: str, offset: ArrayLike | None, trials: ArrayLike | None
) -> Columns:
    """Counts as rates or proportions, with the exposure or the trials in the weights."""
    for name, given, needs in (("offset", offset, "poisson"), ("trials", trials, "binomial")):
        if given is not None and family != needs:
            raise ValueError(f'{name} is for family="{needs}", found family={family!r}.')
    if offset is None and trials is None:
        return columns
    name = "trials" if offset is None else "offset"
    values = read(trials if offset is None else offset, name)
    if values.shape:
        columns.check_beside(name, values)
    parts = (columns.y, Host(np.ones(())) if columns.weights is None else columns.weights, values)
    on_host, dtype = all(isinstance(part, Host) for part in parts), columns.precision(values)
    xp: Any = np if on_host else jnp
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    y, weights, given = (
        xp.broadcast_to(cast(part, np.dtype(float) if on_host else dtype), shape) for part in parts
    )
    absent = xp.isnan(y) | xp.isnan(weights) | xp.isnan(given) | (weights == 0)
    absent |= (given == (0 if offset is None else -np.inf)) & (y == 0)

    def convert(y: Any, weights: Any, given: Any) -> tuple[Any, Any]:
        exposure = given if offset is None else xp.exp(given)
        return y / exposure, weights * xp.where(exposure == 0, 1, exposure)

    with np.errstate(all="ignore"):
        rate, weight = convert(y, weights, given)
        rates = [xp.where(absent, np.nan, rate), weight]
    if not on_host:  # an absent or a bad row must not put NaN into the gradient of a shared one
        sound = jnp.isfinite(rates[0]) & jnp.isfinite(weight)
        safe = convert(*(jnp.where(sound, part, 1) for part in (y, weights, given)))
        rates = [jnp.where(sound, *pair) for pair in zip(safe, frozen(rates), strict=True)]
    return Columns(
        columns.x, *(Host(part.astype(dtype), weak=False) if on_host else part for part in rates)
    )


def origin_for(
    objective: Objective | None, columns: Columns, data: Data, *, from_zero: bool = False
) -> Data:
    """With no origin of y for counts, and one that outliers do not set for a loss.

    Args:
        from_zero: whether the rounds must know where zero is.
    """
    if objective is None or not isinstance(columns.y, Host):
        return data
    from_zero |= objective.family != "gaussian"
    if not from_zero and (data.y.dtype == np.float64 or isinstance(objective, Asymmetric)):
        return data
    level, y = Origin.split(columns.y, data.y.dtype, not from_zero and typical(columns.y.minus()))
    return data._replace(y=y, level=level)
