"""Loops of small steps as one CPU kernel. XLA would spend most of their time on dispatch.

XLA does this by itself only for the very smallest steps, but it obeys a mark on a call. JAX 0.12
ignores the mark beside arrays of over 256 kB. Before 0.12 the compiler aborts if a marked call has
an argument that it does not use, and JAX's own differentiation makes such calls. So the call is a
primitive: a transformation of it is again one call, which is marked only at the very end.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxspline.support.devices import varying_like


def tight_scan(
    step: Callable[..., Any], start: Any, items: Any, *, reverse: bool = False, fused: bool = False
) -> Any:
    """`lax.scan` of elementwise steps, with curves in vector lanes under `vmap`.

    Args:
        fused: compute derivatives in the same pass as values, which rules out reverse mode.
    """
    scan = partial(lax.scan, jax.checkpoint(step, prevent_cse=False), reverse=reverse)
    return _in_one_kernel(scan, fused, varying_like(start, items), items)


def _in_one_kernel(function: Callable[..., Any], fused: bool, *arguments: Any) -> Any:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)

    @jax.jit
    def flat(*operands: Array) -> list[Array]:
        count = len(closed.consts)
        return jax.core.eval_jaxpr(closed.jaxpr, operands[:count], *operands[count:])

    operands = (*closed.consts, *jax.tree.leaves(arguments))
    flat.trace(*operands)  # now, while any `shard_map` is in force
    kernel = partial(_kernel.bind, function=flat, types=tuple(closed.out_avals), fused=fused)
    results = (flat if _adds_up_lanes(closed.jaxpr) else kernel)(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _adds_up_lanes(jaxpr: Any) -> bool:
    """As the gradient of a shared input does. XLA calls a library for that, unlike a kernel."""
    return any(
        (equation.primitive.name == "reduce_sum" and equation.params["axes"])
        or any(map(_adds_up_lanes, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _plain(*operands: Array, function: Any, **_: Any) -> list[Array]:
    return function(*operands)


def _marked(*operands: Array, function: Any, **_: Any) -> list[Array]:
    if any(any(jax.typeof(operand).sharding.spec) for operand in operands):
        return function(*operands)  # a kernel cannot span devices

    @jax.jit
    def using_all(*operands: Array) -> Any:
        with set_xla_metadata(xla_cpu_small_call="false", inlineable="true"):
            firsts = [
                lax.slice(a, [0] * a.ndim, [1] * a.ndim).astype(bool) for a in operands if a.size
            ]
            return function(*operands), firsts

    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return using_all(*operands)[0]


def _of_some(function: Any, operands: Sequence[Any], places: Sequence[int]) -> Any:
    """As a function of the operands in these places."""

    def restricted(*given: Array) -> list[Array]:
        own = dict(zip(places, given, strict=True))
        return function(*(own.get(place, operand) for place, operand in enumerate(operands)))

    return restricted


def _jvp(operands: Any, tangents: Any, *, function: Any, types: Any, fused: bool) -> Any:
    places = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    restricted = _of_some(function, operands, places)

    def both() -> Any:
        return jax.jvp(restricted, [operands[i] for i in places], [tangents[i] for i in places])

    if fused:
        return _in_one_kernel(both, True)
    values = _kernel.bind(*operands, function=function, types=types, fused=False)
    return values, _in_one_kernel(lambda: both()[1], False)


def _transpose(cotangents: Any, *operands: Any, function: Any, **_: Any) -> list[Any]:
    places = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

    # An unused result may have infinite derivatives, so it must not meet a cotangent of zeros.
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def used_results(*linear: Array) -> list[Array]:
        results = _of_some(function, operands, places)(*linear)
        return [results[i] for i in used]

    def pull_back() -> Any:
        zeros = [ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in places]
        return jax.vjp(used_results, *zeros)[1]([cotangents[i] for i in used])

    own = dict(zip(places, _in_one_kernel(pull_back, False), strict=True))
    return [own.get(place) for place in range(len(operands))]


def _batch(operands: Any, axes: Any, *, function: Any, types: Any, fused: bool) -> Any:
    """The lanes go last. A result that is the same in all of them is computed once."""
    operands = [
        a if axis is None else jnp.moveaxis(a, axis, -1)
        for a, axis in zip(operands, axes, strict=True)
    ]
    in_axes = [None if axis is None else -1 for axis in axes]
    out_axes: list[int | None] = [None] * len(types)
    probe = jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def note_axes(size: int, batched: Any, results: Any) -> Any:
        out_axes[:] = [-1 if varies else None for varies in batched[0]]
        return results, batched[0]

    jax.eval_shape(jax.vmap(lambda *own: probe(function(*own)), in_axes), *operands)
    results = _in_one_kernel(jax.vmap(function, in_axes, out_axes), fused, *operands)
    return results, [
        axis and result.ndim - 1 for result, axis in zip(results, out_axes, strict=True)
    ]


_kernel = core.Primitive("one_kernel")
_kernel.multiple_results = True
_kernel.def_impl(_plain)
_kernel.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_kernel, mlir.lower_fun(_plain, multiple_results=True))
mlir.register_lowering(_kernel, mlir.lower_fun(_marked, multiple_results=True), platform="cpu")
ad.primitive_jvps[_kernel] = _jvp
ad.primitive_transposes[_kernel] = _transpose
batching.primitive_batchers[_kernel] = _batch
