"""Free knots, with their number given or chosen."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxspline as js
from benchmarks.adaptive import KNOWN, draws
from benchmarks.harness import Case, Peer, SelfTimed, Work, in_r, timed

TITANIUM, RECORD = Path(__file__).parents[1] / "tests/data/titanium.csv", 0.007652755


def chosen() -> Case:
    x, _, (y, *_) = draws(KNOWN["rational"])

    def mgcv(sizes: str) -> Work:
        call = f"mgcv::gam(y ~ s(x, bs='ad'{sizes}), method='REML')"
        return partial(in_r, call, "fitted(fit)", 3, "loadNamespace('mgcv')", x=x, y=y)

    sizes = {"its defaults": "", "k=80, m=8, which the curve needs": ", k=80, m=8"}
    peers = [
        Peer(f"mgcv adaptive, {name}", partial(mgcv, option), 5, "Rscript", np.asarray)
        for name, option in sizes.items()
    ]
    return Case(partial(js.free_knot_spline, x, y), peers, lambda fit: fit(x))


def titanium() -> Case:
    x, y = np.loadtxt(TITANIUM, delimiter=",", skiprows=1).T

    def multistart() -> Any:
        """The time for as many random starts as reach the record 99 times in 100."""
        from scipy.interpolate import BSpline
        from scipy.optimize import least_squares

        def residuals(knots: Any) -> Any:
            t = np.r_[[x[0]] * 4, np.sort(knots), [x[-1]] * 4]
            design = BSpline.design_matrix(x, t, 3).toarray()
            return design @ np.linalg.lstsq(design, y)[0] - y

        starts = np.random.default_rng(0).uniform(x[1], x[-2], (150, 5))
        descend = partial(least_squares, residuals, bounds=(x[0] + 1, x[-1] - 1), ftol=1e-5)
        seconds, sums = timed(lambda: np.array([2 * descend(start).cost for start in starts]))
        needed = np.ceil(np.log(0.01) / np.log1p(-np.mean(sums < 1.001 * RECORD)))
        return SelfTimed(seconds / len(starts) * needed, sums.min())

    peer = Peer("SciPy multistart", lambda: multistart, 10, "scipy", np.asarray)
    ours = partial(js.free_knot_spline, x, y, n_interior=5)
    return Case(ours, [peer], lambda fit: ((fit(x) - y) ** 2).sum())


def long(n: int) -> Case:
    function, lo, hi, _, *rest = KNOWN["heavisine"]
    x, _, (y, *_) = draws((function, lo, hi, n, *rest))
    return Case(partial(js.free_knot_spline, x, y))


CASES = {
    "free knots, 500 points, number chosen": chosen,
    "free knots, titanium, 5 knots": titanium,
    "free knots, 1e4 points, number chosen": partial(long, 10**4),
    "free knots, 1e5 points, number chosen": partial(long, 10**5),
}
