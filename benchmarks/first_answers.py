"""The wait for a first answer, and for the next after a change of length, basis or terms.

Each job runs in a new process with no disk cache, and imports are not timed. With `--beside COMMIT`
the same jobs run on that commit of this repository too, in turn with ours.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxspline as js

AT = np.linspace(0.05, 0.95, 100)
FIRST_TARGET, EACH_TARGET, NEXT_TARGET = 4, 2, 5


class Problem(NamedTuple):
    """A size of job: its points, its interior knots, and the terms of its additive model."""

    n: int = 300
    knots: int = 36
    terms: int = 3

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        X = random.random((self.n, self.terms))
        return X, np.sin(6 * X[:, 0]) + 0.2 * random.normal(size=self.n)

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        X, y = self.data()
        return X[:, 0].copy(), y

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        x = self.curve()[0]
        return x, np.random.default_rng(1).poisson(np.exp(1 + np.sin(6 * x))).astype(float)

    def basis(self, share: int = 1) -> js.Basis:
        return js.BSplineBasis(js.uniform_knots(0, 1, self.knots // share))


def additive(problem: Problem) -> jax.Array:
    X, y = problem.data()
    return js.additive_model(X, y).se(X[:100])


def batch(problem: Problem) -> jax.Array:
    x, y = problem.curve()
    curves = y + 0.1 * np.random.default_rng(1).normal(size=(1000, problem.n))
    return js.penalized_spline(x, curves, problem.basis())(AT)


def gradient(problem: Problem) -> jax.Array:
    (x, y), basis = problem.curve(), problem.basis()
    return jax.jit(jax.grad(lambda y: (js.penalized_spline(x, y, basis)(AT) ** 2).sum()))(y)


class Job(NamedTuple):
    run: Callable[[Problem], object]
    changes: tuple[str, ...] = ("length", "basis size")


JOBS = {
    "smoothing spline and band": Job(
        lambda own: js.smoothing_spline(*own.curve()).interval(AT), ("length",)
    ),
    "penalized spline and band": Job(
        lambda own: js.penalized_spline(*own.curve(), own.basis()).interval(AT)
    ),
    "Poisson fit": Job(
        lambda own: js.penalized_spline(*own.counts(), own.basis(), family="poisson")(AT)
    ),
    "additive model and se": Job(additive, ("length", "terms")),
    "batch on a basis": Job(batch),
    "tune": Job(lambda own: js.tune(*own.curve(), own.basis(6)).fit(AT)),
    "free knots": Job(lambda own: js.free_knot_spline(*own.curve())(AT), ("length",)),
    "jitted gradient": Job(gradient),
}
CHANGES = {"length": Problem(n=1500), "basis size": Problem(knots=24), "terms": Problem(terms=4)}

# The same jobs in R, which is timed from its start to its end.
R_DATA = (
    "set.seed(0); a <- runif(300); b <- runif(300); c <- runif(300); y <- sin(6*a) + rnorm(300)/5"
)
IN_R = {
    "smoothing spline and band": "f <- smooth.spline(a, y); predict(f, 1:100/101); f$lev",
    "penalized spline and band": "predict(mgcv::gam(y ~ s(a, bs='bs', k=40), method='REML'),"
    " se=TRUE)",
    "Poisson fit": "mgcv::gam(rpois(300, exp(1 + y)) ~ s(a, bs='bs', k=40), poisson,"
    " method='REML')",
    "additive model and se": "predict(mgcv::gam(y ~ s(a, bs='bs', k=20) + s(b, bs='bs', k=20) "
    "+ s(c, bs='bs', k=20), method='REML'), se=TRUE)",
}
# And in gamrs, from Python's start to its end.
GAMRS_DATA = (
    "import numpy as np; from gamrs import Gam; r = np.random.default_rng(0); "
    "X = r.random((300, 3)); y = np.sin(6 * X[:, 0]) + r.normal(size=300) / 5"
)
IN_GAMRS = {
    "penalized spline and band": "Gam(k_default=40).fit(X[:, :1], y).predict_ci(X[:100, :1])",
    "Poisson fit": "Gam(k_default=40, family='poisson').fit(X[:, :1], r.poisson(np.exp(1 + y)))",
    "additive model and se": "Gam(k_default=20).fit(X, y).predict_ci(X[:100])",
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def in_this_process(name: str) -> dict[str, float]:
    """The times of the first answer, of a warm one, and of the next after each change."""
    importlib.import_module("optax")
    jax.devices()
    job = JOBS[name]
    times = {"first": seconds(lambda: job.run(Problem()))}
    if job.run is not gradient:  # which makes a new function each time
        times["warm"] = min(seconds(lambda: job.run(Problem())) for _ in range(5))
    for change in job.changes:
        times[change] = seconds(lambda change=change: job.run(CHANGES[change]))
    return times


def in_new_process(name: str, folder: Path) -> dict[str, float]:
    environment = {**os.environ, "PYTHONPATH": str(folder), "JAX_ENABLE_COMPILATION_CACHE": "0"}
    command = [sys.executable, "-P", __file__, "--job", name]
    return json.loads(subprocess.check_output(command, env=environment))


def whole_time(command: list[str]) -> str:
    """Of another program from its start to its end, if it is installed."""
    try:
        taken = seconds(lambda: subprocess.run(command, capture_output=True, check=True))
    except OSError, subprocess.CalledProcessError:
        return "skipped"
    return f"{taken:.2f} s"


def report(names: list[str], folders: list[Path], repeats: int) -> None:
    first, following = [], []
    for name in names:
        runs = [[in_new_process(name, folder) for folder in folders] for _ in range(repeats)]
        print(name)
        for key in runs[0][0]:
            ours, *other = (min(run[i][key] for run in runs) for i in range(len(folders)))
            beside = "".join(f", beside {own:.3g} s: ratio {own / ours:.2g}" for own in other)
            print(f"    {key}: {ours:.3g} s{beside}", flush=True)
            if other and key != "warm":
                (first if key == "first" else following).append(other[0] / ours)
        if name in IN_R:
            print("    R:", whole_time(["Rscript", "-e", f"{R_DATA}; {IN_R[name]}"]))
        if name in IN_GAMRS:
            python = os.environ.get("GAMRS_PYTHON", sys.executable)
            print("    gamrs:", whole_time([python, "-c", f"{GAMRS_DATA}; {IN_GAMRS[name]}"]))
    if first:
        print(f"first answers: {statistics.geometric_mean(first):.2g}, target {FIRST_TARGET}")
        print(f"the least of them: {min(first):.2g}, target {EACH_TARGET}")
        print(f"next answers: {statistics.geometric_mean(following):.2g}, target {NEXT_TARGET}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_answers", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the jobs whose names contain any of these")
    parser.add_argument("--beside", metavar="COMMIT")
    parser.add_argument("--repeats", type=int, default=1, help="take the least of this many runs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(in_this_process(arguments.job)))
        return
    root = Path(__file__).parent.parent
    names = [name for name in JOBS if any(word in name for word in arguments.words or [""])]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.beside:
            archive = subprocess.check_output(["git", "archive", arguments.beside], cwd=root)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        report(names, [root, *[Path(folder)] * bool(arguments.beside)], arguments.repeats)


if __name__ == "__main__":
    main()
