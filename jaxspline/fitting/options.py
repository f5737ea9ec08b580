"""Reading `loss`, `family`, `offset` and `trials`, and choosing the way to fit from them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspline.fitting.batches import fit_batch
from jaxspline.fitting.data import Columns, Data, typical
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.method import Method
from jaxspline.fitting.reweighting import reweight_batch
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.objectives.families import FAMILIES
from jaxspline.objectives.losses import Asymmetric, Robust, Tilted
from jaxspline.objectives.objective import Objective
from jaxspline.support.batching import batch_shape
from jaxspline.support.checks import one_of
from jaxspline.support.host import ArrayLike, Host, cast, read
from jaxspline.support.origin import Origin


def read_objective(loss: Any, family: str, smoothness: Smoothness) -> Objective | None:
    """None for plain least squares."""
    objective: Objective | None = FAMILIES[one_of(family, "family", FAMILIES)]
    if not isinstance(loss, Tilted):
        one_of(loss, "loss, if not js.Quantile(q) or js.Asymmetric(p),", ("squared", "robust"))
    if loss != "squared":
        own = Robust() if loss == "robust" else loss
        if objective:
            raise ValueError(f"{own.name} cannot go with {objective.name}. Give one of them.")
        objective = own
    if objective is None:
        return None
    if smoothness.joint:
        raise ValueError(f"joint_lam cannot go with {objective.name}.")
    if not smoothness.given and smoothness.rule not in objective.rules:
        others = "".join(f', lam="{rule}"' for rule in objective.rules if rule != "df")
        raise ValueError(
            f'lam cannot be chosen by "{smoothness.rule}" with {objective.name}. Give a number as '
            f"lam{others} or df."
        )
    return objective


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
    # An absent row must not put NaN into the gradient of a shared one.
    absent = xp.isnan(y) | xp.isnan(weights) | xp.isnan(given) | (weights == 0)
    absent |= (given == (0 if offset is None else -np.inf)) & (y == 0)
    y, weights, given = (xp.where(absent, 1, part) for part in (y, weights, given))
    with np.errstate(all="ignore"):
        exposure = given if offset is None else xp.exp(given)
        weights = weights * xp.where(exposure == 0, 1, exposure)  # an infinite rate is a fault
        rates = [xp.where(absent, np.nan, y / exposure), weights]
    return Columns(
        columns.x, *(Host(part.astype(dtype), weak=False) if on_host else part for part in rates)
    )


def fit_curves(
    method: Method, data: Data, smoothness: Smoothness, objective: Objective | None
) -> Fit:
    if objective is None:
        return fit_batch(method, data, smoothness)
    objective = jax.tree.map(lambda leaf: cast(leaf, data.y.dtype), objective)
    shapes = [shape for _, shape in data.arguments()]
    batch_shape(
        data=np.broadcast_shapes(*shapes, method.batch_shape),
        loss=objective.batch_shape,
        **smoothness.shapes(),
    )
    return reweight_batch(method, data, smoothness, objective)


def origin_for(objective: Objective | None, columns: Columns, data: Data, levelled: bool) -> Data:
    """With an origin of y that suits the objective: none for counts, and none set by outliers."""
    if objective is None or not levelled or not isinstance(columns.y, Host):
        return data
    if objective.family == "gaussian" and (
        data.y.dtype == np.float64 or isinstance(objective, Asymmetric)  # outliers are no matter
    ):
        return data
    used = objective.family == "gaussian" and typical(columns.y.minus())
    level, y = Origin.split(columns.y, data.y.dtype, used)
    return data._replace(y=y, level=level)
