"""Fit one curve or a batch, in the quickest way that its shapes allow."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.data.origin import Origin, Points
from jaxspline.data.sample import Data, Sample
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.joint import choose_jointly
from jaxspline.fitters.method import Method
from jaxspline.likelihoods.objective import Objective
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import is_traced
from jaxspline.support.batching import first_row, map_batch, rows_are_equal
from jaxspline.support.compiling import compiled, fetch, under_trace
from jaxspline.support.devices import Argument, is_sharded
from jaxspline.support.float64 import in_float64, widened
from jaxspline.support.groups import Shortcut, map_in_groups
from jaxspline.support.types import EitherArray


def fit_curves(
    method: Method, data: Data, smoothness: Smoothness, objective: Objective | None = None
) -> Fit:
    """The way into the engine for every penalized fit."""
    if under_trace() and not (method.batch_shape or is_traced(method)):
        # Constant knots are set up now, which keeps that work out of the caller's program.
        with jax.core.eval_context():
            method = jax.tree.map(fetch, in_float64(type(method).set_up, method))
    return in_float64(_fit_curves, method, data, smoothness, objective)


def _fit_curves(
    method: Method, data: Data, smoothness: Smoothness, objective: Objective | None
) -> Fit:
    if not (under_trace() or method.batch_shape or is_sharded((method, data, smoothness))):
        method = method.set_up()
        alone = not (smoothness.shape or any(shape for _, shape in data.arguments()))
        if alone and not (objective or smoothness.joint):
            return method.fit_in_stages(data, smoothness) or _fit_batch(method, data, smoothness)
        if data.gaps_alike and not smoothness.shape and _can_share(method, smoothness, objective):
            # The host asks first, so that only one of the two ways is compiled.
            applies = _shortcut_applies(method, data, smoothness, objective)
            data = data._replace(gaps_alike=applies is None or bool(fetch(applies)))
            return _fit_batch(method, data, smoothness, objective, checked=True)
    return _fit_batch(method, data, smoothness, objective)


def _can_share(method: Method, smoothness: Smoothness, objective: Objective | None) -> bool:
    return method.can_share(smoothness, objective) and not (objective and objective.batch_shape)


@compiled
def _shortcut_applies(
    method: Method, data: Data, smoothness: Smoothness, objective: Objective | None
) -> EitherArray | None:
    """For curves that differ only in y, whether any shortcut of the method's own applies."""
    first = (0,) * (data.y.ndim - 1)
    y, level = jax.tree.map(lambda leaf: leaf[first], (data.y, data.level))
    sample, count = method.clean(data._replace(y=y, level=level)), math.prod(data.y.shape[:-1])
    shortcut = method.for_like_curves(sample, count, *widened((smoothness, objective)))
    return shortcut and shortcut.applies


@partial(compiled, static_argnames="checked")
def _fit_batch(
    method: Method,
    data: Data,
    smoothness: Smoothness,
    objective: Objective | None = None,
    checked: bool = False,
) -> Fit:
    def one(sample: Sample, method: Method, smoothness: Smoothness, own: Objective | None) -> Fit:
        return method.fit(sample, smoothness, own)

    smoothness, objective = widened((smoothness, objective))
    if smoothness.joint:
        smoothness = choose_jointly(method, data, smoothness)
    losses = () if objective is None else objective.batch_shape
    share = _can_share(method, smoothness, objective)
    return map_curves(
        one, method, data, smoothness, (objective, losses), share=share, checked=checked
    )


def map_curves[Result](
    function: Callable[..., Result],
    method: Method,
    data: Data,
    smoothness: Smoothness,
    *others: Argument,
    copies: int = 1,
    share: bool = False,
    checked: bool = False,
    groupable: bool = True,
) -> Result:
    """Compute `function(sample, method, smoothness, *others)` for each curve.

    Args:
        copies: how many fits of a curve the function holds at once.
        share: whether to do only once what does not depend on y, if the curves differ in nothing
            else. The function must then take no derivative but in lam.
        checked: whether the method's own shortcut is known to apply.
        groupable: false if the function may close over traced values, as users' ones may.
    """

    def one(
        x: tuple[Points, ...],
        y: Array,
        level: Origin,
        weights: Array,
        method: Method,
        *rest: object,
    ) -> Result:
        return function(method.clean(data.curve(x, y, level, weights)), method.set_up(), *rest)

    def shortcut(*arguments: Argument) -> Shortcut | None:
        (x, x_rows), (y, rows), _, (weights, weight_rows), *rest = arguments
        if not share or x_rows or weight_rows or not rows or smoothness.shape:
            return None
        # Shapes cannot tell whether the same rows are absent, or the default knots are the same.
        if data.gaps_alike is False:
            return None
        conditions = [] if data.gaps_alike else [(_gaps(y) == _gaps(y[:1])).all()]
        conditions += [rows_are_equal(tree) for tree, shape in rest if shape]
        first = [first_row(tree) if shape else tree for tree, shape in arguments]
        method, *settings = first[4].set_up(), *first[5:]
        tuned = method.for_like_curves(method.clean(data.curve(*first[:4])), rows[0], *settings)
        conditions += [tuned.applies] if tuned and not checked else []

        def prepare() -> Callable[..., Result]:
            ready = tuned.prepare() if tuned else method

            def quickly(_: object, own_y: Array, level: Origin, *__: object) -> Result:
                own = data.curve(x, own_y, level, weights)._replace(like=y[0])
                return function(ready.clean(own), ready, *settings)

            return quickly

        return Shortcut(not conditions or jnp.stack(conditions).all(), prepare)

    method = method if method.batch_shape else method.set_up()
    settings = [(method, method.batch_shape), (smoothness, smoothness.shape), *others]
    if not groupable:
        return map_batch(one, *data.arguments(), *settings)
    points = copies * method.footprint(data.y.shape[-1])
    return map_in_groups(one, points, *data.arguments(), *settings, shortcut=shortcut)


def _gaps(y: Array) -> Array:
    """Equal in two curves where both are absent or both are sound."""
    return jnp.where(jnp.isinf(y), jnp.nan, jnp.isnan(y).astype(y.dtype))
