"""The families that `family=` can name."""

from jaxspline.likelihoods.binomial import Binomial
from jaxspline.likelihoods.family import Family
from jaxspline.likelihoods.poisson import Poisson

# Gaussian data are fitted by least squares, with no IRLS.
FAMILIES: dict[str, Family | None] = {
    "gaussian": None,
    "poisson": Poisson(),
    "binomial": Binomial(),
}
