"""Loops of small steps as one CPU kernel. XLA would spend most of their time on dispatch.

XLA does this by itself only for the very smallest steps, but it obeys a mark on a call. The mark
has no public contract, so it is set only on the versions of JAX that are known to honour it. On
any other the loop is a plain scan, with the same results. JAX 0.12 ignores the mark if two of the
loop's kernels each touch 256 kB or more, so the arrays that it scans must be small.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jaxspline.support.devices import varying_like
from jaxspline.support.regions import Flat, Region

HONOURS_MARK = jax.__version_info__ < (0, 13)
# The steps that a GPU's compiler sees at once. It takes longer to compile more.
UNROLL = 8


def tight_scan[State, Item, Row](
    step: Callable[[State, Item], tuple[State, Row]],
    start: State,
    items: Item,
    *,
    reverse: bool = False,
    fused: bool = False,
) -> tuple[State, Row]:
    """Run `lax.scan` of elementwise steps, with curves in vector lanes under `vmap`.

    Args:
        fused: compute derivatives in the same pass as values, which rules out reverse mode.
    """
    scan = partial(lax.scan, jax.checkpoint(step, prevent_cse=False), reverse=reverse)
    kernel = Region(
        on_cpu=_marked, elsewhere=_unrolled, accepts=_is_elementwise, fused=fused, lanes=True
    )
    return kernel.run(scan, varying_like(start, items), items)


def by_platform[Result](
    cpu: Callable[..., Result], gpu: Callable[..., Result], *arguments: object, fused: bool = False
) -> Result:
    """Compute either function of the arguments, which must be all the traced values that it uses.

    `lax.platform_dependent` would trace, batch and differentiate both, which for a large GPU
    algorithm takes longer than all the rest of a first call on a CPU.

    Args:
        fused: as in `tight_scan`.
    """
    scope = partial(jax.enable_x64, jax.config.read("jax_enable_x64"))
    return Region(scope, fused=fused, lanes=True).run(cpu, *arguments, on_gpu=gpu)


def _is_elementwise(jaxpr: core.Jaxpr) -> bool:
    """The gradient of a shared input is not: it adds up lanes, for which XLA calls a library."""
    return not any(
        (equation.primitive.name == "reduce_sum" and equation.params["axes"])
        or not all(map(_is_elementwise, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _unrolled(contents: Flat, *operands: Array) -> list[Array]:
    """Unroll each scan, since a GPU would launch several kernels for every step."""

    def rewritten(value: object) -> object:
        if not isinstance(value, core.Jaxpr):
            return value
        return value.replace(eqns=list(map(with_unrolling, value.eqns)))

    def with_unrolling(equation: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: rewritten(own) for name, own in equation.params.items()}
        return equation.replace(
            params=params | {"unroll": UNROLL} if "unroll" in params else params
        )

    return core.jaxpr_as_fun(rewritten(jax.make_jaxpr(contents)(*operands)))(*operands)


def _marked(contents: Flat, *operands: Array) -> list[Array]:
    sharded = any(any(jax.typeof(operand).sharding.spec) for operand in operands)
    if sharded or not HONOURS_MARK:  # a kernel cannot span devices
        return contents(*operands)

    @jax.jit
    def kernel(*operands: Array) -> list[Array]:
        with set_xla_metadata(xla_cpu_small_call="false", inlineable="true"):
            return contents(*operands)

    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return kernel(*operands)
