"""The result of fitting a surface or an additive model."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.bases.lookups import Orders, by_term
from jaxspline.bases.spline import assemble_spline
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import TensorBasis
from jaxspline.data.origin import Origin
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.on_basis import CoefficientPosterior
from jaxspline.support.arrays import matmul, nan_unless
from jaxspline.support.batching import map_batch
from jaxspline.support.compiling import compiled
from jaxspline.support.exporting import exportable


@exportable
class TermPosterior(NamedTuple):
    covariance_root: Array
    term_df: Array
    # Of each function, over the data.
    means: Array

    def variance(self, surface: Surface, x: Any, deriv: Orders | int) -> tuple[Array, Array]:
        deriv, lookups = surface._read_deriv(deriv), surface.basis._lookups()
        unit, root = lookups.unit(deriv), jnp.nan_to_num(self.covariance_root)
        known = ~jnp.isnan(lookups.values(surface.working, x))
        return nan_unless(known, lookups.variance(root, x, deriv, unit)), unit


class AdditiveFit(Fit):
    """A `Fit` of several columns. Call it on rows of X; `deriv` has an order for each column.

    `lam` has an entry for each column, which is inf for a linear or categorical one, and `df` is
    the total.
    """

    @property
    def terms(self) -> tuple[Fit, ...]:
        """Each term as a `Fit` of its own, with its curve, `se`, `df` and `lam`.

        A term has weighted mean zero over the data and is on the link's scale. One of a single
        column is called on plain x. With `intercept` the terms add up to the whole.
        """
        return _split(self._bare())[1]

    @property
    def intercept(self) -> Array:
        return _split(self._bare())[0]


@compiled
def _split(fit: AdditiveFit) -> tuple[Array, tuple[Fit, ...]]:
    def one(fit: AdditiveFit) -> tuple[Array, tuple[Fit, ...]]:
        surface, basis = fit.spline, fit.spline.basis
        root, term_df, means = fit.posterior
        shares = means * jnp.where(means == 0, 0, surface.working)
        blocks = [
            by_term(basis._term_sizes(), part) for part in (surface.working, shares, root, means)
        ]
        terms: list[Fit] = []
        for axes, names, log_lam, df, coef, share, root, means in zip(
            by_term(basis.groups, basis.axes),
            by_term(basis.groups, basis.names or ()),
            by_term(basis.groups, fit.log_lam),
            term_df,
            *blocks,
            strict=True,
        ):
            coef, root = coef - share.sum(), root - matmul(means, root)[None, :]
            own = {**vars(fit), "df": df, "log_lam": log_lam, "family": "gaussian"}
            if len(axes) == 1:
                own["spline"], own["log_lam"] = assemble_spline(axes[0], coef), log_lam[0]
                own["posterior"] = CoefficientPosterior(root, jnp.full_like(df, jnp.inf))
            else:
                level = Origin.zero((), df.dtype)
                own["spline"] = Surface._assemble(
                    basis=TensorBasis._of(axes, [len(axes)], names or None),
                    working=coef,
                    level=level,
                )
                own["posterior"] = TermPosterior(root, df[None], means)
            terms.append((Fit if len(axes) == 1 else AdditiveFit)._assemble(**own))
        return surface.level.add_to(shares.sum()), tuple(terms)

    return map_batch(one, (fit, fit.batch_shape))
