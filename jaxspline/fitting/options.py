"""Reading `loss` and `family`, and choosing the way to fit from them."""

from typing import Any

import jax

from jaxspline.data.arrays import cast
from jaxspline.data.sample import Data
from jaxspline.fitting.batches import fit_batch
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.method import Method
from jaxspline.fitting.reweighting import reweight_batch
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.objectives.families import FAMILIES
from jaxspline.objectives.losses import Robust, Tilted
from jaxspline.objectives.objective import Objective
from jaxspline.support.checks import one_of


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


def fit_curves(
    method: Method, data: Data, smoothness: Smoothness, objective: Objective | None
) -> Fit:
    if objective is None:
        return fit_batch(method, data, smoothness)
    objective = jax.tree.map(lambda leaf: cast(leaf, data.y.dtype), objective)
    return reweight_batch(method, data, smoothness, objective)
