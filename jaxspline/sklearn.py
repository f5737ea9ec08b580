"""A regressor and a transformer for scikit-learn: `pip install "jaxspline[sklearn]"`.

As scikit-learn expects, they take and give NumPy arrays and work in float64, whatever JAX's
setting is.
"""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxspline as js
from jaxspline.bases.lookups import by_term
from jaxspline.bases.unpenalized import Line
from jaxspline.data.arrays import ArrayLike
from jaxspline.likelihoods.losses import Tilted
from jaxspline.support.checks import one_of
from jaxspline.terms.reading import parse_bases


class SplineRegressor(RegressorMixin, BaseEstimator):
    """An additive model with a smooth term for each feature, or one curve for one feature.

    Args:
        n_interior: the interior knots of each smooth term, at its feature's quantiles. By default
            there are as many as the data need.
        bases: as in `additive_model`, where None now stands for those knots.
        lam, family, dispersion: as in `additive_model`.
        loss, shape: as in `penalized_spline`, for a single feature.

    Attributes:
        fit_: the `Fit`, in float64. To use it, turn JAX's x64 mode on.

    >>> X = np.linspace(0, 1, 50)[:, None]
    >>> js.sklearn.SplineRegressor().fit(X, X[:, 0] ** 2).predict([[0.5]]).round(3).tolist()
    [0.25]
    """

    def __init__(
        self,
        n_interior: int | None = None,
        *,
        bases: Any = None,
        lam: Any = None,
        family: str = "gaussian",
        loss: str | Tilted = "squared",
        shape: str | None = None,
        dispersion: float | None = None,
    ) -> None:
        self.n_interior = n_interior
        self.bases = bases
        self.lam = lam
        self.family = family
        self.loss = loss
        self.shape = shape
        self.dispersion = dispersion

    def fit(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """The weights are precisions. Unlike a `sample_weight`, 2 is not the row twice over."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        options = {"lam": self.lam, "family": self.family, "weights": weights}
        options["dispersion"] = self.dispersion
        with jax.enable_x64(True):
            used = X if weights is None else X[np.asarray(weights) > 0]
            bases = self._terms(used)
            if self.loss == "squared" and self.shape is None:
                self.fit_: js.Fit = js.additive_model(X, y, bases, **options)
            elif X.shape[1] == 1:
                options |= {"loss": self.loss, "shape": self.shape}
                basis = _as_basis(bases[0], used[:, 0])
                if basis is not None and not basis._takes_penalty:
                    options["lam"] = 0
                self.fit_ = js.penalized_spline(X[:, 0], y, basis, **options)
            else:
                raise ValueError(f"loss and shape are for one feature, found {X.shape[1]}.")
        if self.fit_.batch_shape:
            raise ValueError("lam and loss must ask for one fit, not a batch.")
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The mean, on the data's scale."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        with jax.enable_x64(True):
            return np.array(self.fit_.mean(X if isinstance(self.fit_, js.AdditiveFit) else X[:, 0]))

    def _terms(self, X: np.ndarray) -> list[Any]:
        asked, groups = parse_bases(self.bases, X.shape[1])
        columns = by_term(groups, list(zip(asked, X.T, strict=True)))
        return [
            tuple(item for item, _ in term)
            if len(term) > 1
            else term[0][0] or self._smooth(term[0][1])
            for term in columns
        ]

    def _smooth(self, x: np.ndarray) -> js.Basis | None:
        if self.n_interior is None:
            return None
        return js.BSplineBasis(js.quantile_knots(x, self.n_interior))

    def __getstate__(self) -> dict[str, object]:
        """As NumPy arrays, since JAX would round its own when they are unpickled."""
        state = dict(super().__getstate__())
        return state | ({"fit_": jax.device_get(state["fit_"])} if "fit_" in state else {})


def _as_basis(term: str | js.Basis | None, x: np.ndarray) -> js.Basis | None:
    """The basis of a term for one feature, which may have been given by name."""
    if not isinstance(term, str):
        return term
    return Line(js.quantile_knots(x, 0)) if term == "linear" else js.Categorical(x)


class SplineTransformer(TransformerMixin, BaseEstimator):
    """Replaces each feature by the functions of a basis.

    Args:
        n_interior: the interior knots for each feature.
        kind: "bspline", "natural" or "periodic".
        degree: of B-splines, plain or periodic.
        knots: "quantile" or "uniform" over each feature's range; or the knots themselves, for
            all features, as a periodic basis needs.

    Attributes:
        bases_: the basis of each feature.

    >>> js.sklearn.SplineTransformer(2).fit_transform(np.arange(10.0).reshape(5, 2)).shape
    (5, 12)
    """

    def __init__(
        self,
        n_interior: int = 4,
        *,
        kind: str = "bspline",
        degree: int = 3,
        knots: str | ArrayLike = "quantile",
    ) -> None:
        self.n_interior = n_interior
        self.kind = kind
        self.degree = degree
        self.knots = knots

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        X = validate_data(self, X, dtype=np.float64)
        with jax.enable_x64(True):
            self.bases_ = [self._basis(column) for column in X.T]
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        with jax.enable_x64(True):
            return np.hstack([basis(x) for basis, x in zip(self.bases_, X.T, strict=True)])

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        check_is_fitted(self)
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        pairs = zip(names, self.bases_, strict=True)
        return np.array([f"{name}_{i}" for name, basis in pairs for i in range(basis.size)], object)

    def _basis(self, x: np.ndarray) -> js.Basis:
        knots = self.knots
        if isinstance(knots, str):
            even = one_of(knots, "knots, if not numbers,", ("quantile", "uniform")) == "uniform"
            # The quantiles of two ends are evenly spaced, and allow for a constant feature.
            knots = js.quantile_knots([x.min(), x.max()] if even else x, self.n_interior)
        if one_of(self.kind, "kind", ("bspline", "natural", "periodic")) == "natural":
            return js.NaturalBasis(knots)
        return (js.PeriodicBasis if self.kind == "periodic" else js.BSplineBasis)(
            knots, self.degree
        )
