"""Even, quantile and learned knots on a test set that no method sees. Writes learned_knots.png."""

import matplotlib.pyplot as plt
import numpy as np

import jaxspline as js

KNOTS = 10
random = np.random.default_rng(0)


def draw(n):
    x = np.r_[0, 1, random.beta(1, 1.5, n - 2)]
    y = np.sin(7 * x) + 2 * np.exp(-(((x - 0.62) / 0.025) ** 2)) + 1.5 * abs(x - 0.25)
    return x, y + 0.15 * random.normal(size=n)


(x, y), held_out, test = draw(400), draw(200), draw(5000)
even = js.BSplineBasis(js.uniform_knots(0, 1, KNOTS))
tuned = js.tune(x, y, even, validation=held_out, steps=100)
fits = {
    "even knots": js.penalized_spline(x, y, even),
    "quantile knots": js.penalized_spline(x, y, js.BSplineBasis(js.quantile_knots(x, KNOTS))),
    "tuned on held-out data": tuned.fit,
    "free knots": js.free_knot_spline(x, y, n_interior=KNOTS),
}
errors = {name: np.sqrt(np.mean((fit(test[0]) - test[1]) ** 2)) for name, fit in fits.items()}
print(f"{'the noise':24}test RMSE 0.150")
for name, error in errors.items():
    print(f"{name:24}test RMSE {error:.3f}")

# Every step's fit again, as one batch, for its training loss.
history = tuned.history
steps = js.penalized_spline(x, y, js.BSplineBasis(history.knots), lam=history.lam)
training = np.mean((steps(x) - y[None]) ** 2, axis=1)

at, step = np.linspace(0, 1, 600), np.arange(1, 101)
figure, (curves, paths, losses) = plt.subplots(1, 3, figsize=(13, 3.9), layout="constrained")
curves.plot(x, y, ".", color="0.75", markersize=3)
for name, fit in fits.items():
    curves.plot(at, fit(at), linewidth=1.2, label=f"{name}: {errors[name]:.3f}")
curves.legend(title="test RMSE", fontsize="small", loc="lower left")
curves.set(title=f"{KNOTS} knots", xlabel="x", ylim=(-2, None))
paths.plot(history.knots, step, color="C2")
paths.set(title="The search's jump, then descent", xlabel="knots", ylabel="step", yscale="log")
losses.loglog(step, training, label="training")
losses.loglog(step, history.loss, label="held out")
losses.set(title="Mean squared error", xlabel="step")
losses.legend()
figure.savefig("learned_knots.png", dpi=90)
