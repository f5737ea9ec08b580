"""Sorting, which XLA does slowly on the CPU, by the fastest way that the input allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.support.arrays import near_host, only_if
from jaxspline.support.types import EitherArray, Numbers


@jax.custom_jvp
def sort(x: Array) -> Array:
    """Sort the last axis, NaN last. As integers, floats sort several times faster."""
    integer = jnp.dtype(f"int{8 * x.dtype.itemsize}")

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    keys = flip_negatives(lax.bitcast_convert_type(jnp.where(jnp.isnan(x), jnp.nan, x), integer))
    return lax.bitcast_convert_type(flip_negatives(lax.sort(keys, is_stable=False)), x.dtype)


@sort.defjvp
def _sort_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return jax.jvp(jnp.sort, primals, tangents)


def host_order(x: Numbers) -> EitherArray | None:
    """The stable order of each row if NumPy can see the values at no cost, or else None."""
    return stable_order(np.asarray(x)) if near_host(x) else None


def stable_order(x: np.ndarray) -> np.ndarray:
    """Of the last axis of a NumPy array. NaN may stand anywhere in it."""
    if x.ndim > 1:
        if (x[..., 1:] >= x[..., :-1]).all() or not (x < np.fmax.accumulate(x, axis=-1)).any():
            return np.tile(np.arange(x.shape[-1], dtype=np.int32), (*x.shape[:-1], 1))
        return np.argsort(x, axis=-1, kind="stable").astype(np.int32)
    if np.isnan(x[-1]) and (end := x.size - int(np.isnan(x[::-1]).argmin())) < x.size:
        return np.r_[stable_order(x[:end]), np.arange(end, x.size, dtype=np.int32)]  # padding
    if (x[1:] >= x[:-1]).all():
        return np.arange(x.size, dtype=np.int32)
    order = np.argsort(x)
    ordered = x[order]
    tied = ordered[1:] == ordered[:-1]
    if tied.any():  # sorting (run, position) pairs beats NumPy's stable sort of floats
        order[1:] += np.cumsum(~tied) << 32
        order = np.sort(order) & 0xFFFFFFFF
    return order.astype(np.int32)


def device_order(x: Array, present: Array) -> Array:
    """The stable order of one row's present values, without a sort if they are in order."""
    x = stop_gradient(x)

    def in_order_around_absent() -> Array:
        known = jnp.where(present, x, -jnp.inf)
        return ((known == lax.cummax(known)) | ~present).all()

    plainly = (x[1:] >= x[:-1]).all()
    ordered = only_if(~plainly & ~present.all(), in_order_around_absent, plainly)
    return only_if(
        ~ordered,
        lambda: jnp.argsort(x, stable=True).astype(jnp.int32),
        jnp.arange(x.size, dtype=jnp.int32),
    )
