"""Pictures of fits, with matplotlib: `pip install "jaxspline[plot]"`.

Each function draws on `ax` if it is given, or else on a new figure, and returns the axes.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

import jaxspline as js
from jaxspline.bases.lookups import by_term
from jaxspline.data.arrays import ArrayLike, Host, read
from jaxspline.data.dates import as_dates
from jaxspline.data.tables import Table, match_table
from jaxspline.support.checks import one_of
from jaxspline.support.types import Numbers

POINTS = 500


def fit(
    fit: js.Fit,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    level: float | None = 0.95,
    deriv: int = 0,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """One fit with its band and knots, and the data if they are given.

    A fit with a family is drawn on the data's scale, so give y as rates or proportions. Points
    that a loss left no weight are crosses, and do not set the limits.

    Args:
        level: of the band; None for no band.
        deriv: draw this derivative of the curve instead.
        style: passed to matplotlib for the curve, such as `color` or `label`.
    """
    _check_single(fit)
    if (x is None) != (y is None):
        raise ValueError("give both x and y to draw the data, or neither.")
    ax, curve = _axes(ax, fit.spline), fit.spline
    at = _across(curve)
    (line,) = ax.plot(at, np.asarray(fit(at, deriv) if deriv else fit.mean(at)), **style)
    if level is not None:
        band = map(np.asarray, fit.interval(at, level, deriv))
        ax.fill_between(at, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    if x is not None:
        x, y = _plottable(x, "x"), _plottable(y, "y")
        judged = fit.weights is not None and np.shape(fit.weights) == y.shape
        rejected = np.asarray(fit.weights) == 0 if judged else np.zeros(y.shape, bool)
        ax.plot(x[~rejected], y[~rejected], ".", color="0.55", markersize=4, zorder=1)
        if rejected.any():
            low, high = ax.set_ylim(ax.get_ylim())
            ax.plot(x[rejected], y[rejected].clip(low, high), "x", color="C3", clip_on=False)
    if isinstance(curve, js.Spline):  # a smoothing spline's knots are just the data's x
        _rug(ax, np.unique(curve.knots), line.get_color())
    return ax


def basis(basis: js.Basis, *, deriv: int = 0, ax: Axes | None = None) -> Axes:
    """Each function of a basis, or a derivative of each, and the knots."""
    if not isinstance(basis, js.Basis) or basis.batch_shape:
        raise TypeError(f"basis must be one basis for one axis, found {basis!r}.")
    ax, at = _axes(ax, basis), _across(basis)
    ax.plot(at, np.asarray(basis(at, deriv)))
    _rug(ax, np.asarray(basis.knots), "black")
    return ax


def criterion(
    x: ArrayLike,
    y: ArrayLike,
    basis: js.Basis | None = None,
    *,
    lam: str = "reml",
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The score "reml" or "gcv" against λ, with the chosen λ marked and df along the top.

    Args:
        basis: for `penalized_spline`; without one the fit is `smoothing_spline`.
        options: passed to the fitter, such as `weights` or `family`.
    """

    def fitted(**smoothness: Any) -> js.Fit:
        if basis is None:
            return js.smoothing_spline(x, y, **smoothness, **options)
        return js.penalized_spline(x, y, basis, **smoothness, **options)

    best = fitted(lam=one_of(lam, "lam", ("reml", "gcv")))
    _check_single(best)
    centre = float(best.log_lam)
    if not math.isfinite(centre):  # the line is best: show the way to it
        line = fitted(lam=np.inf)
        centre = float(fitted(df=float(line.df) + 0.5).log_lam)
    lams = np.exp(centre + np.linspace(-9, 9, 55))
    fits = fitted(lam=lams)
    scores = np.asarray(getattr(fits, lam))
    if np.isnan(scores).all():
        raise ValueError(f"this kind of fit has no {lam} score.")
    ax = _axes(ax)
    ax.semilogx(lams, scores)
    if math.isfinite(best.log_lam):
        ax.plot(float(best.lam), float(getattr(best, lam)), "o", color="C3")
    ax.set(xlabel="λ", ylabel=lam.upper())
    top = ax.secondary_xaxis("top", xlabel="df")
    top.set_xticks(lams[::9], [f"{df:.3g}" for df in np.asarray(fits.df)[::9]])
    top.minorticks_off()
    return ax


def history(tuned: js.Tuned, *, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """The held-out loss, λ and the knots' paths over the steps of `tune`.

    Each column with knots to learn has axes of its own. A batch must share lam and the knots.
    """
    path, several = tuned.history, isinstance(tuned.history.offsets, tuple)
    own_knots = any(own.size and own.ndim > 2 for own in jax.tree.leaves(path.offsets))
    if own_knots or path.log_lam.ndim > 1 + several:
        raise ValueError("the curves of this batch have paths of their own. Plot one: tuned[i].")
    loss, each = np.asarray(path.loss), path.knots
    knots = [np.asarray(own) for own in (each if isinstance(each, tuple) else [each]) if own.size]
    knots = [own for own in knots if len(knots) == 1 or own.shape[-1] > 2]
    if axes is None:
        count = 2 + len(knots)
        axes = plt.subplots(1, count, figsize=(3.6 * count, 3.2), layout="constrained")[1]
    axes[0].plot(loss)
    axes[0].plot(np.nanargmin(loss), np.nanmin(loss), "o", color="C3")
    axes[0].set(xlabel="step", ylabel="held-out loss")
    axes[1].plot(np.asarray(path.log_lam) / math.log(10))
    axes[1].set(xlabel="step", ylabel="log₁₀ λ")
    for ax, own in zip(axes[2:], knots, strict=False):
        ax.plot(own, color="C0")
        ax.set(xlabel="step", ylabel="knots")
    return axes


def batch(
    fits: js.Fit, *, most: int = 200, deriv: int = 0, ax: Axes | None = None, **style: Any
) -> Axes:
    """The curves of a batch, each over its own range. Failed ones are left out.

    Args:
        most: of a larger batch, this many evenly spaced curves are drawn.
    """
    if not isinstance(fits, js.Fit) or isinstance(fits, js.AdditiveFit) or not fits.batch_shape:
        raise TypeError(f"fits must be a batch of fits of one column, found {fits!r}.")
    good = np.argwhere(np.asarray(fits.ok))
    if not len(good):
        raise ValueError(f"no curve of this batch succeeded: {fits!r}")
    shown = fits[tuple(good[np.linspace(0, len(good) - 1, min(most, len(good))).astype(int)].T)]
    ax, at = _axes(ax, fits.spline), _across(shown.spline)
    style = {"color": "C0", "linewidth": 1, "alpha": min(1, 3 / len(shown) ** 0.5)} | style
    ax.plot(at.T, np.asarray(shown(at, deriv) if deriv else shown.mean(at)).T, **style)
    return ax


def terms(
    model: js.AdditiveFit, X: ArrayLike | None = None, *, level: float = 0.95, axes: Any = None
) -> Sequence[Axes]:
    """Each term of an additive model, on the link's scale, with any X along the top.

    A tensor term is a map over its first two columns, with any others at their middle.
    """
    if not isinstance(model, js.AdditiveFit) or model.batch_shape:
        raise TypeError(f"model must be one additive model or surface, found {model!r}.")
    parts, whole = model.terms, model.spline.basis
    if axes is None:
        columns = min(len(parts), 3)
        rows = -(-len(parts) // columns)
        size = (3.8 * columns, 3.2 * rows)
        axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1]
        for spare in axes.ravel()[len(parts) :]:
            spare.remove()
    axes = np.ravel(axes)[: len(parts)]
    names = whole.names or [f"column {i}" for i in range(len(whole.axes))]
    data = [None] * len(names) if X is None else match_table(X, whole.names, len(names)).columns
    each = (by_term(whole.groups, items) for items in (whole.axes, names, data))
    for term, ax, bases, labels, x in zip(parts, axes, *each, strict=True):
        if len(bases) > 1:
            _map(term, ax, bases)
            ax.set_ylabel(labels[1], parse_math=False)
        elif isinstance(bases[0], js.Categorical):
            levels = np.asarray(bases[0].levels)
            value, high = np.asarray(term(levels)), np.asarray(term.interval(levels, level)[1])
            ax.errorbar(range(len(levels)), value, high - value, fmt="o")
            labels_of_levels = bases[0].labels or (str(own).removesuffix(".0") for own in levels)
            ticks = list(map(str, labels_of_levels))
            slanted = {"rotation": 30, "ha": "right"} if sum(map(len, ticks)) > 30 else {}
            ax.set_xticks(range(len(levels)), ticks, parse_math=False, **slanted)
        else:
            fit(term, level=level, ax=ax)
            if x[0] is not None:
                _rug(ax, np.unique(_plottable(x[0], "X")), "0.4", top=True)
        ax.set_xlabel(labels[0], parse_math=False)
        ax.set_title(f"df = {float(term.df):.1f}")
    return axes


def _map(term: js.Fit, ax: Axes, bases: Sequence[js.Basis]) -> None:
    across = [_across(axis, 60) for axis in bases]
    grids = np.meshgrid(*across[:2], *(at[30:31] for at in across[2:]))
    points = Table([grid.ravel() for grid in grids], None)
    values = np.asarray(term(points)).reshape(60, 60)
    limit = np.nanmax(abs(values))
    mesh = ax.pcolormesh(
        *across[:2], values, cmap="RdBu_r", vmin=-limit, vmax=limit, shading="gouraud"
    )
    ax.figure.colorbar(mesh, ax=ax)


def _check_single(fit: js.Fit) -> None:
    if not isinstance(fit, js.Fit):
        raise TypeError(f"this draws a js.Fit, found {type(fit).__name__}.")
    if fit.batch_shape or isinstance(fit, js.AdditiveFit):
        raise TypeError(f"this draws one curve. Use plot.batch or plot.terms for {fit!r}.")
    if not fit.ok:
        raise ValueError(f"there is nothing to draw: {fit!r}")


def _axes(ax: Any, subject: Any = None) -> Any:
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    if subject is not None and np.asarray(subject.knots).dtype.kind == "M":
        locator = dates.AutoDateLocator()
        ax.xaxis_date()
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    return ax


def _across(subject: js.Basis | js.Spline, count: int = POINTS) -> np.ndarray:
    """Even points from the first knot to the last, for each curve."""
    knots = np.asarray(subject.knots)
    knots = knots if knots.dtype.kind == "M" else knots.astype(float)
    lo, width = knots[..., :1], knots[..., -1:] - knots[..., :1]
    return np.minimum(lo + width * np.linspace(0, 1, count), knots[..., -1:])


def _plottable(values: ArrayLike, name: str) -> np.ndarray:
    values = read(values, name, dates=True)
    if not isinstance(values, Host):
        return np.asarray(values)
    return as_dates(values.value, values.remainder) if values.dated else values.minus()


def _rug(ax: Axes, x: Numbers, colour: ColorType, top: bool = False) -> None:
    ends = (0.975, 1) if top else (0, 0.03)
    ax.vlines(x, *ends, transform=ax.get_xaxis_transform(), color=colour, linewidth=0.8)
