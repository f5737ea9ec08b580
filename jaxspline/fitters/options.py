"""Reading `loss`, `family` and `dispersion`."""

from jaxspline.data.arrays import ArrayLike, precision, read, unrounded
from jaxspline.likelihoods.families import FAMILIES
from jaxspline.likelihoods.losses import Tilted
from jaxspline.likelihoods.objective import Objective
from jaxspline.likelihoods.robust import Robust
from jaxspline.selection.criteria import CRITERIA
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.checks import one_of


def read_objective(
    loss: str | Tilted, family: str, dispersion: ArrayLike | None, smoothness: Smoothness
) -> Objective | None:
    """None for plain least squares."""
    objective: Objective | None = FAMILIES[one_of(family, "family", FAMILIES)]
    if dispersion is not None:
        if objective is None:
            raise ValueError('dispersion is for a family of counts, found family="gaussian".')
        objective = objective._replace(
            dispersion=unrounded(read(dispersion, "dispersion"), precision())
        )
    if not isinstance(loss, Tilted):
        one_of(loss, "loss, if not js.Quantile(q) or js.Asymmetric(p),", ("squared", "robust"))
    if loss != "squared":
        own = loss if isinstance(loss, Tilted) else Robust()
        if objective:
            raise ValueError(f"{own.name} cannot go with {objective.name}. Give one of them.")
        objective = own
    if objective is None:
        return None
    if smoothness.joint:
        raise ValueError(f"joint_lam cannot go with {objective.name}.")
    if not smoothness.given and smoothness.rule not in objective.rules:
        others = "".join(f', lam="{rule}"' for rule in objective.rules if rule in CRITERIA)
        way = "the data" if smoothness.guarded else f'"{smoothness.rule}"'
        raise ValueError(
            f"lam cannot be chosen by {way} with {objective.name}. Give a number as lam"
            f"{others} or df."
        )
    return objective
