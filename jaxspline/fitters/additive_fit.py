"""The result of fitting a surface or an additive model."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.lookups import Orders, by_term
from jaxspline.bases.spline import assemble_spline
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import TensorBasis
from jaxspline.data.origin import Origin
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.on_basis import CoefficientPosterior
from jaxspline.support.arrays import matmul, nan_unless, out_of_reach
from jaxspline.support.batching import map_batch
from jaxspline.support.compiling import FEW_NUMBERS, compiled
from jaxspline.support.exporting import exportable

# A term with fewer degrees of freedom than this has no effect of its own.
_NO_DF = 1e-5


@exportable
class TermPosterior(NamedTuple):
    covariance_root: Array
    term_df: Array
    # Of each function, over the data.
    means: Array

    def variance(
        self, surface: Surface, x: Sequence[Array], deriv: Orders | int
    ) -> tuple[Array, Array]:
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
        column is called on plain x. With `intercept` the terms add up to the whole. A term that
        the data cannot tell from earlier ones is NaN, and adds nothing to the whole.
        """
        return _split(self._bare())[1]

    @property
    def intercept(self) -> Array:
        return _split(self._bare())[0]

    def _describe(self) -> str:
        if out_of_reach(self) or self.batch_shape or not self.ok:
            return super()._describe()
        basis, (_, term_df, means) = self.spline.basis, jax.device_get(self.posterior)
        names = by_term(basis.groups, basis.names or range(len(basis.axes)))
        terms = zip(
            by_term(basis.groups, basis.axes), by_term(basis._term_sizes(), means), strict=True
        )
        notes = []
        for own, df, (axes, seen) in zip(names, term_df, terms, strict=True):
            title = ("column " if len(own) == 1 else "columns ") + " × ".join(map(repr, own))
            lost = np.count_nonzero(seen) - 1 - round(float(df)) if axes[0]._only_at_knots else 0
            if df < _NO_DF:
                notes.append(f"{title} is aliased and cannot be estimated")
            elif lost > 0:
                notes.append(f"{lost} levels of {title} are aliased")
        return "; ".join([super()._describe(), *notes])


@partial(compiled, brief_up_to=FEW_NUMBERS)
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
            coef, root = nan_unless(~(df < _NO_DF), (coef, root))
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
