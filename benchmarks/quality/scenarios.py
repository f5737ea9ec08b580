"""The kinds of data in the study. Each comes in two halves, with other functions and seeds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtri

import jaxspline as js

Function = Callable[[np.ndarray], np.ndarray]


class Half(NamedTuple):
    seed: int
    draws: int
    # Smooth functions on [0, 1] with a range of about two. The first two increase.
    plain: dict[str, Function]
    # Numbers of points, of cycles, of points in a cycle and of decades in x.
    sizes: tuple[int, ...]
    short: tuple[int, ...]
    cycles: tuple[int, ...]
    periods: tuple[int, ...]
    decades: tuple[int, ...]

    def noise(self, n: int, draws: int | None = None) -> np.ndarray:
        return self.random(n).normal(size=(draws or self.draws, n))

    def random(self, key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, key])


HALVES = {
    "design": Half(
        0,
        60,
        {
            "logistic": lambda x: 2 * expit(10 * (x - 0.4)),
            "exponential": lambda x: np.exp(3 * x) / 10,
            "sine": lambda x: np.sin(6 * x),
            "bump": lambda x: 2 * np.exp(-(((x - 0.5) / 0.12) ** 2)),
        },
        *((100, 500), (5, 7, 10, 15, 25), (15, 30), (7, 12), (3, 6)),
    ),
    "report": Half(
        1,
        60,
        {
            "saturation": lambda x: 2 * (1 - np.exp(-5 * x)),
            "hinge": lambda x: np.logaddexp(0, 25 * (x - 0.6)) / 5,
            "damped wave": lambda x: 1.5 * np.exp(-2 * x) * np.cos(9 * x),
            "cubic": lambda x: 20 * x * (x - 0.45) * (x - 1),
        },
        *((60, 800), (5, 8, 10, 12, 20), (20, 50), (6, 10), (4, 5)),
    ),
}


class Scenario(NamedTuple):
    """Draws of y about a true curve, and what the default is to be compared with."""

    label: str
    fitter: Callable[..., js.Fit]
    x: np.ndarray
    # On the link's scale.
    truth: np.ndarray
    y: np.ndarray
    options: Mapping[str, Any] = frozendict()
    # Changes to the options. The default's error is divided by the least of theirs.
    rivals: tuple[dict[str, Any], ...] = ({"lam": "reml"},)
    # The family and the basis size for `gam`, if it has such a fit.
    mgcv: tuple[str, int] | None = None
    # The rivals' y, if they get a cleaner one.
    clean: np.ndarray | None = None


FITTERS = (js.smoothing_spline, js.penalized_spline)
BOTH = ({"lam": "reml"}, {"lam": "gcv"})


def _each(half: Half, sizes: tuple[int, ...] = ()) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for n in sizes or half.sizes:
        x = np.linspace(0, 1, n) if n < 30 else np.sort(half.random(n + 1).random(n))
        for name, function in half.plain.items():
            yield f"{name}, n = {n}", x, function(x)


def plain_curves(half: Half) -> Iterator[Scenario]:
    """Error over REML's."""
    for label, x, truth in _each(half):
        for fitter, noise in zip(FITTERS * 2, (0.05, 0.2, 0.5, 0.05), strict=True):
            y = truth + noise * half.noise(x.size)
            yield Scenario(f"{label}, noise {noise}", fitter, x, truth, y, mgcv=("gaussian", 40))


def the_better_criterion(half: Half) -> Iterator[Scenario]:
    """Error over the better of REML and GCV, on fast cycles, x over decades and precise data."""
    u = np.linspace(0, 1, 365)
    cases = [(f"period {own}", u, np.sin(2 * np.pi * 364 * u / own), 0.3) for own in half.periods]
    for noise in (0.02, 0.2):
        cases += [(f"{own} decades", 10 ** (own * u), own * u, noise) for own in half.decades]
    cases += [(name, u, function(u), 0.01) for name, function in half.plain.items()]
    for label, x, truth, noise in cases:
        y = truth + noise * half.noise(u.size)
        label = f"{label}, noise {noise}"
        yield Scenario(label, js.smoothing_spline, x, truth, y, {}, BOTH, ("gaussian", 40))


def many_cycles(half: Half) -> Iterator[Scenario]:
    """Error over that of an ample basis."""
    x = np.linspace(0, 1, 1000)
    ample = js.BSplineBasis(js.uniform_knots(0, 1, 300))
    for cycles in (half.cycles[0] * 2 // 3, *half.cycles):
        for size in (1, 0.15):
            truth = 2 * x + size * np.sin(2 * np.pi * cycles * x)
            y, label = truth + 0.2 * half.noise(x.size, 12), f"{cycles} cycles of height {size}"
            rivals = ({"basis": ample},)
            yield Scenario(label, js.penalized_spline, x, truth, y, {}, rivals, ("gaussian", 40))


def short_curves(half: Half) -> Iterator[Scenario]:
    """Error over REML's."""
    for label, x, truth in _each(half, half.short):
        for noise in (0.05, 0.2):
            y, gam = truth + noise * half.noise(x.size, 500), ("gaussian", min(x.size, 10))
            yield Scenario(f"{label}, noise {noise}", js.smoothing_spline, x, truth, y, mgcv=gam)


def _counts(half: Half, spreads: tuple[float, ...]) -> Iterator[Scenario]:
    for label, x, truth in _each(half):
        random, shape = half.random(x.size), (half.draws, x.size)
        rivals = ({"lam": "reml", "dispersion": 1},)
        for fitter, mean, spread in zip(FITTERS, (40, 1), spreads, strict=True):
            curve = truth - truth.mean() + np.log(mean)
            luck = random.gamma(1 / spread, spread, shape) if spread else np.ones(shape)
            y, gam = random.poisson(np.exp(curve) * luck), ("nb" if spread else "poisson", 40)
            options = {"family": "poisson"}
            yield Scenario(f"{label}, mean {mean}", fitter, x, curve, y, options, rivals, gam)
        trials, chance = 30 if spreads[0] else 1, expit(truth - truth.mean()) * np.ones(shape)
        if spreads[0]:
            chance = random.beta(chance / spreads[0], (1 - chance) / spreads[0])
        y, options = random.binomial(trials, chance), {"family": "binomial", "trials": trials}
        gam = ("quasibinomial" if spreads[0] else "binomial", 40)
        label = f"{label}, {trials} trials"
        yield Scenario(label, FITTERS[1], x, truth - truth.mean(), y, options, rivals, gam)


def true_counts(half: Half) -> Iterator[Scenario]:
    """Error over REML's at a dispersion of 1."""
    return _counts(half, (0, 0))


def overdispersed_counts(half: Half) -> Iterator[Scenario]:
    """Error over REML's at a dispersion of 1."""
    return _counts(half, (0.1, 1.0))


def rounded_y(half: Half) -> Iterator[Scenario]:
    """Error of robust fits and medians over that of least squares."""
    for label, x, truth in _each(half):
        for fitter, noise in zip(FITTERS, (0.2, 0.4), strict=True):
            y = np.round(2 * truth + noise * half.noise(x.size))
            for name, loss in (("robust", "robust"), ("median", js.Quantile(0.5))):
                own, rivals = f"{label}, noise {noise}, {name}", ({"loss": "squared"},)
                yield Scenario(own, fitter, x, 2 * truth, y, {"loss": loss}, rivals)


def weighted_medians(half: Half) -> Iterator[Scenario]:
    """Error over that of least squares, in units of the noise."""
    for n in half.sizes:
        x = np.linspace(0, 1, n)
        for name, function in half.plain.items():
            truth = np.exp(2 * function(x))
            y, options = truth * (1 + 0.1 * half.noise(n)), {"weights": truth**-2}
            options["loss"], rivals = js.Quantile(0.5), ({"loss": "squared"},)
            yield Scenario(f"{name}, n = {n}", js.smoothing_spline, x, truth, y, options, rivals)


def outliers(half: Half) -> Iterator[Scenario]:
    """Error over that of least squares with the outliers left out."""
    for label, x, truth in _each(half, (*half.sizes, 20 * half.sizes[-1])):
        random, draws = half.random(x.size), min(half.draws, 100_000 // x.size)
        clean = truth + 0.2 * half.noise(x.size, draws)
        scattered, place = random.random(clean.shape) < 1 / 3, np.arange(x.size) / x.size
        run = abs(place - random.random((draws, 1))) < 0.04
        wild = 5 + 100 * random.random(clean.shape)
        kinds = {"a third at -999": (scattered, -999), "a third at +3": (scattered, clean + 3)}
        kinds |= {"a third wild": (scattered, wild), "a run at +10": (run, clean + 10)}
        for fitter, (name, (bad, value)) in zip(FITTERS * 2, kinds.items(), strict=True):
            y, rivals = np.where(bad, value, clean), ({"loss": "squared"},)
            options, left = {"loss": "robust"}, np.where(bad, np.nan, clean)
            yield Scenario(f"{label}, {name}", fitter, x, truth, y, options, rivals, clean=left)


def quantiles_of_uneven_noise(half: Half) -> Iterator[Scenario]:
    """Error over REML's. The noise grows twentyfold along x."""
    for label, x, truth in _each(half, half.sizes[-1:]):
        spread = 0.05 * np.exp(3 * x)
        for fitter, q in zip(FITTERS * 2, (0.5, 0.75, 0.1, 0.9), strict=True):
            y, curve = truth + spread * half.noise(x.size), truth + spread * ndtri(q)
            yield Scenario(f"{label}, q = {q}", fitter, x, curve, y, {"loss": js.Quantile(q)})


def true_shapes(half: Half) -> Iterator[Scenario]:
    """Error over that of the fit without the shape."""
    (_, first), (_, second), *_ = half.plain.items()
    shaped = [("increasing", first), ("increasing", second), ("convex", second)]
    shaped.append(("nonnegative", lambda x: np.maximum(first(x) - 1, 0) ** 2))
    for n in half.sizes:
        x = np.linspace(0, 1, n)
        for shape, function in shaped:
            for noise in (0.1, 0.5):
                y, label = function(x) + noise * half.noise(n), f"{shape}, n = {n}, noise {noise}"
                options, rivals = {"shape": shape}, ({"shape": None},)
                yield Scenario(label, js.penalized_spline, x, function(x), y, options, rivals)


def free_knots(half: Half) -> Iterator[Scenario]:
    """Error over that of six knots. The number is chosen, and then it is those six."""
    x = np.linspace(0, 1, 200)
    place = 0.4 + 0.2 * half.seed
    edgy = {"jump": 2 * x * (x > place), "peak": 2 * np.exp(-40 * abs(x - place))}
    for name, truth in ({key: own(x) for key, own in half.plain.items()} | edgy).items():
        y, six = truth + 0.2 * half.noise(x.size), {"n_interior": 6}
        yield Scenario(f"{name}, chosen", js.free_knot_spline, x, truth, y, {}, (six,))
        yield Scenario(f"{name}, six", js.free_knot_spline, x, truth, y, six, (six,))


KINDS = [
    *(plain_curves, the_better_criterion, many_cycles, short_curves),
    *(true_counts, overdispersed_counts, rounded_y, weighted_medians, outliers),
    *(quantiles_of_uneven_noise, true_shapes, free_knots),
]
