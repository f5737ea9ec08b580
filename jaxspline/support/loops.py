"""Loops of small steps, which XLA would otherwise spend most of its time dispatching."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxspline.support.devices import varying_like


def tight_scan(step: Callable[..., Any], start: Any, items: Any, reverse: bool = False) -> Any:
    """`lax.scan` of elementwise steps, as one CPU kernel, also under `vmap` and `grad`.

    XLA does this by itself only for the very smallest steps. Its mark for such loops is a hint,
    without which they give the same answers up to thirty times more slowly. JAX 0.12 ignores it
    if an array of items exceeds 256 kB. Results are computed even if nothing uses them.
    """

    @jax.jit
    def loop(start: Any, items: Any) -> Any:
        with set_xla_metadata(xla_cpu_small_call="false", inlineable="true"):
            return lax.scan(jax.checkpoint(step, prevent_cse=False), start, items, reverse=reverse)

    def marked(start: Any, items: Any) -> Any:
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            return loop(start, items)

    return lax.platform_dependent(varying_like(start, items), items, cpu=marked, default=loop)
