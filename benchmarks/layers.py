"""A Kolmogorov-Arnold layer on a batch of 4,096, with every peer set to the same function.

The backward pass gives the gradients in the coefficients, in x and in any learned knots.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspline as js
from benchmarks.data import clamped, uneven_knots
from benchmarks.harness import Case, Peer, Work

BATCH, WIDTH = 4096, 64


def _timed(function: Any, parameters: Any, x: Any, backward: bool) -> Work:
    """The answer is the output, or else the gradient in x."""
    if not backward:
        return partial(jax.jit(lambda *inputs: (None, function(*inputs))), parameters, x)
    gradient = jax.grad(lambda *inputs: (function(*inputs) ** 2).sum(), (0, 1))
    return partial(jax.jit(gradient), parameters, x)


def _in_torch(module: Any, function: Any, x: Any, backward: bool) -> Work:
    import torch

    inputs = torch.tensor(np.asarray(x), requires_grad=backward)

    def work() -> Any:
        with torch.set_grad_enabled(backward):
            output = function(inputs)
            if backward:
                output = torch.autograd.grad((output**2).sum(), [inputs, *module.parameters()])[0]
        return None, output.numpy()

    return work


def layer_case(spans: int, knots: str, backward: bool, outputs: int = WIDTH) -> Case:
    from scipy.interpolate import BSpline

    even = knots == "even"
    breaks = js.uniform_knots(-1, 1, spans - 1) if even else 2 * uneven_knots(spans + 3) - 1
    options: Any = {"key": jax.random.key(0), "learn_knots": knots == "learned"}
    layer = js.SplineLayer(js.BSplineBasis(breaks), WIDTH, outputs, **options)
    x = jnp.asarray(np.random.default_rng(0).uniform(-0.999, 0.999, (BATCH, WIDTH)))
    coef = np.asarray(layer.coef)

    # Two peers continue the knots past the ends, which takes other coefficients.
    beyond, at = (
        2 / spans * np.arange(1, 4),
        np.interp(np.arange(0.1, spans, 0.2), range(spans + 1), breaks),
    )
    extended = np.r_[-1 - beyond[::-1], breaks, 1 + beyond]
    designs = [BSpline.design_matrix(at, t, 3).toarray() for t in (extended, clamped(breaks))]
    unclamped = np.einsum("jk,iko->oij", np.linalg.lstsq(*designs)[0], coef)

    def jaxkan() -> Work:
        from flax import nnx
        from jaxkan.layers.Spline import SplineLayer

        peer = SplineLayer(
            WIDTH, outputs, 3, spans, residual=None, external_weights=False, add_bias=False
        )
        peer.grid.item = jnp.tile(jnp.asarray(extended), (WIDTH, 1))
        peer.c_basis[...] = jnp.asarray(unclamped, peer.c_basis[...].dtype)
        graph, parameters, rest = nnx.split(peer, nnx.Param, ...)
        return _timed(
            lambda own, x: nnx.merge(graph, own, rest, copy=True)(x), parameters, x, backward
        )

    def inkan() -> Work:
        import torch
        from inkan import KANLayer

        peer = KANLayer(WIDTH, outputs, spans).to(torch.tensor(coef).dtype)
        weights = np.c_[unclamped.reshape(outputs, -1), np.zeros((outputs, WIDTH))]
        peer.weight.data.copy_(torch.tensor(weights))
        work = _in_torch(peer, peer, x, backward)
        work()  # it compiles
        return work

    def torchcurves() -> Work:
        import torch
        from torchcurves import BSplineCurve

        knots = torch.tensor(clamped(breaks).astype(coef.dtype))
        peer = BSplineCurve(WIDTH, outputs, 3, knots, input_map="real.clamp").to(knots.dtype)
        peer.control_points.data.copy_(torch.tensor(coef))
        return _in_torch(peer, lambda x: peer(x).sum(dim=1), x, backward)

    def answer(result: Any) -> Any:
        return result[1]

    peers = [Peer("jaxkan", jaxkan, 4 if even else 2, "jaxkan", answer)]
    if even:
        peers += [
            Peer(peer.__name__, peer, 2, peer.__name__, answer) for peer in (inkan, torchcurves)
        ]
    ours = _timed(lambda layer, x: layer(x), layer, x, backward)
    return Case(ours, peers if outputs > 1 else [], answer, targets_in_float64=False)


CASES = {
    f"layer, {spans} {knots} spans, {'with backward' if backward else 'forward'}": partial(
        layer_case, spans, knots, backward
    )
    for knots in ("even", "uneven", "learned")
    for spans in (8, 64)
    for backward in (False, True)
} | {
    f"layer, {spans} even spans, one output": partial(layer_case, spans, "even", False, 1)
    for spans in (8, 64, 512)
}
