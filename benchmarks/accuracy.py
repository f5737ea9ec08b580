"""Each library's error in the smoothing spline as n grows, against 60-digit arithmetic.

`python -m benchmarks.accuracy picture.png` also draws it.
"""

import sys
from decimal import Decimal, localcontext
from typing import Any

import jax
import numpy as np

import jaxspline as js
from benchmarks.data import interpax_p, noisy_sine
from benchmarks.harness import in_r, installed

SIZES = [100, 300, 1000, 3000, 10_000, 30_000, 100_000]


def exact_values(x: Any, y: Any, lam: float) -> Any:
    """Reinsch's equations (R + lam Q'Q) c = Q'y, and the fitted values y - lam Q c."""
    with localcontext(prec=60):
        x, y, weight = np.vectorize(Decimal)(x), np.vectorize(Decimal)(y), Decimal(lam)
        h = np.diff(x)
        left, right = 1 / h[:-1], 1 / h[1:]
        middle = -left - right
        main = (h[:-1] + h[1:]) / 3 + weight * (left**2 + middle**2 + right**2)
        near = h[1:-1] / 6 + weight * (middle[:-1] * left[1:] + right[:-1] * middle[1:])
        far, c = weight * right[:-2] * left[2:], np.diff(np.diff(y) / h)
        size = len(c)
        main, near, far, c = (np.append(part, [Decimal(0)] * 2) for part in (main, near, far, c))
        for i in range(size):
            for step, entry in ((1, near[i]), (2, far[i])):
                main[i + step] -= entry**2 / main[i]
                c[i + step] -= entry / main[i] * c[i]
            near[i + 1] -= near[i] * far[i] / main[i]
        for i in reversed(range(size)):
            c[i] = (c[i] - near[i] * c[i + 1] - far[i] * c[i + 2]) / main[i]
        jerks = np.diff(np.r_[0, c[:size], 0]) / h
        return (y - weight * np.diff(np.r_[0, jerks, 0])).astype(float)


def ours(double: bool) -> Any:
    def values(x: Any, y: Any, lam: float) -> Any:
        with jax.enable_x64(double):
            return np.asarray(js.smoothing_spline(x, y, lam=lam)(x))

    return values


def scipy(x: Any, y: Any, lam: float) -> Any:
    from scipy.interpolate import make_smoothing_spline

    return make_smoothing_spline(x, y, lam=lam)(x)


def csaps(x: Any, y: Any, lam: float) -> Any:
    from csaps import CubicSmoothingSpline

    return CubicSmoothingSpline(x, y, smooth=1 / (1 + lam))(x)


def interpax(x: Any, y: Any, lam: float) -> Any:
    from interpax import CubicSmoothingSpline

    with jax.enable_x64(True):
        return np.asarray(CubicSmoothingSpline(x, y, p=interpax_p(x, lam))(x))


def r(x: Any, y: Any, lam: float) -> Any:
    call = f"smooth.spline(x, y, all.knots=TRUE, lambda={lam / np.ptp(x) ** 3})"
    return in_r(call, "predict(fit, x)$y", x=x, y=y).values


LIBRARIES = {
    "jaxspline": (ours(True), "jax"),
    "jaxspline, float32": (ours(False), "jax"),
    "SciPy": (scipy, "scipy"),
    "csaps": (csaps, "csaps"),
    "interpax": (interpax, "interpax"),
    "R": (r, "Rscript"),
}


def main() -> None:
    errors: dict[str, list[float]] = {}
    for name, (_, needs) in LIBRARIES.items():
        if installed(needs):
            errors[name] = []
        else:
            print(f"{name}: skipped, {needs} is not installed")
    print("largest error of the smoothing spline, about 13 df, random x, float64 unless marked")
    print(f"{'n':>8}", *(f"{name:>18}" for name in errors))
    for n in SIZES:
        x, y = noisy_sine(n)
        x, first = np.unique(x.astype(np.float32).astype(float), return_index=True)
        y, lam = y[first], 1e-6 * n
        expected = exact_values(x, y, lam)
        for name, found in errors.items():
            try:
                found.append(np.abs(LIBRARIES[name][0](x, y, lam) - expected).max())
            except ValueError, RuntimeError:
                found.append(np.nan)
        print(f"{n:8}", *(f"{found[-1]:18.0e}" for found in errors.values()), flush=True)
    if sys.argv[1:]:
        draw(errors, sys.argv[1])


def draw(errors: dict[str, list[float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for name, found in errors.items():
        axes.loglog(SIZES, found, "o-" if "jaxspline" in name else ".--", label=name)
    axes.set(xlabel="number of points", ylabel="largest error (signal of size 1)")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
