"""Fit a batch in the quickest way that its shapes allow."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Data, Sample
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.joint import choose_jointly
from jaxspline.fitting.method import Method
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.support.arrays import common_precision
from jaxspline.support.batching import first_row, map_batch, rows_are_equal
from jaxspline.support.compiling import compiled
from jaxspline.support.devices import Argument
from jaxspline.support.groups import Shortcut, map_in_groups


@compiled
def fit_batch(method: Method, data: Data, smoothness: Smoothness) -> Fit:
    def one(sample: Sample, method: Method, smoothness: Smoothness) -> Fit:
        return method.fit(sample, smoothness, smoothness.lam_status())

    method, data, smoothness = common_precision((method, data, smoothness))
    if smoothness.joint:
        smoothness = choose_jointly(method, data, smoothness)
    return map_curves(one, method, data, smoothness, share=True)


def map_curves(
    function: Callable[..., Any],
    method: Method,
    data: Data,
    smoothness: Smoothness,
    *others: Argument,
    copies: int = 1,
    share: bool = False,
    groupable: bool = True,
) -> Any:
    """`function(sample, method, smoothness, *others)` for each curve.

    Args:
        copies: how many fits of a curve the function holds at once.
        share: whether to do only once what does not depend on y, if the curves differ in nothing
            else. The function must then take no derivative but in lam.
        groupable: false if the function may close over traced values, as users' ones may.
    """

    def one(x: Any, y: Any, level: Any, weights: Any, method: Method, *rest: Any) -> Any:
        return function(method.clean(Data(x, y, level, weights)), method, *rest)

    def shortcut(*arguments: Argument) -> Shortcut | None:
        (x, x_rows), (y, rows), _, (weights, weight_rows), *rest = arguments
        if not share or x_rows or weight_rows or not rows or smoothness.shape:
            return None
        first = [first_row(tree) if shape else tree for tree, shape in arguments]
        # Shapes cannot tell whether the same rows are absent, or the default knots are the same.
        alike = ((jnp.isnan(y) == jnp.isnan(y[:1])) & ~jnp.isinf(y)).all()
        alike &= rows_are_equal([tree for tree, shape in rest if shape])
        method, *settings = first[4:]
        tuned = method.for_like_curves(method.clean(Data(*first[:4])), math.prod(rows), *settings)

        def prepare() -> Callable[..., Any]:
            ready = tuned.prepare() if tuned else method

            def quickly(_: Any, own_y: Array, level: Any, *__: Any) -> Any:
                sample = ready.clean(Data(x, own_y, level, weights, like=y[0]))
                return function(sample, ready, *settings)

            return quickly

        return Shortcut(alike & tuned.applies if tuned else alike, prepare)

    settings = [(method, method.batch_shape), (smoothness, smoothness.shape), *others]
    if not groupable:
        return map_batch(one, *data.arguments(), *settings)
    points = copies * method.footprint(data.y.shape[-1])
    return map_in_groups(one, points, *data.arguments(), *settings, shortcut=shortcut)
