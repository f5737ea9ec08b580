"""The numbers of a fit that may be undefined although the fit is sound."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.data.lengths import placed_like
from jaxspline.support.arrays import near_host
from jaxspline.support.compiling import compiled
from jaxspline.support.exporting import exportable
from jaxspline.support.types import EitherArray


@exportable
class Statistics(NamedTuple):
    """Each is stored with -inf for NaN, so that a sound fit does not trip `jax_debug_nans`.

    An interpolant has no sigma, a quantile no GCV score and an absent row no weight.
    """

    sigma: Array
    gcv: Array
    reml: Array
    weights: Array | None = None

    @staticmethod
    def of(**numbers: Array | None) -> Statistics:
        """From numbers as users see them."""
        return Statistics(**{name: _swap(own, hide=True) for name, own in numbers.items()})

    def shown(self, name: str) -> EitherArray:
        """One of the numbers, as users see it."""
        return _swap(getattr(self, name), hide=False)


def _swap(values: EitherArray, hide: bool) -> EitherArray:
    if not isinstance(values, jax.Array | np.ndarray | np.generic):
        return values
    if not near_host(values):
        return _swap_on_device(values, hide)
    on_host: np.ndarray = np.asarray(values)  # where a new length compiles nothing
    if not (np.isnan(on_host) if hide else on_host == -np.inf).any():
        return values
    with jax.ensure_compile_time_eval():
        return placed_like(_swapped(on_host, hide, np), values)


def _swapped(values: EitherArray, hide: bool, xp: ModuleType = jnp) -> EitherArray:
    if hide:
        return xp.where(xp.isnan(values), -np.inf, values)
    return xp.where(values == -np.inf, np.nan, values)


_swap_on_device = compiled(_swapped, static_argnums=1)
