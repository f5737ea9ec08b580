"""The error and the coverage of the defaults on simulated data, beside mgcv.

Constants were set on the half called "design". The docs give the half called "report".
"""

import argparse
import shutil
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import in_r
from benchmarks.quality.scenarios import HALVES, KINDS, Scenario

# mgcv fits one curve at a time, so it gets at most this many draws of each scenario.
MGCV_DRAWS = 5
_GAM = """sapply(1:{draws}, function(i) {{
    own <- y[(i - 1) * length(x) + seq_along(x)]
    m <- gam(own / size ~ s(x, bs = 'cr', k = {k}), '{family}', weights = size, method = 'REML')
    unlist(predict(m, se = TRUE)) }})"""


class Result(NamedTuple):
    # The default's error over that of its best rival.
    ratio: float
    # The share of the true curve within 95% bands: overall, and in the worst fifth of x.
    coverage: float
    worst_fifth: float
    failed: float
    # The default's error over mgcv's on the same draws, and mgcv's coverage.
    to_mgcv: float = np.nan
    mgcv_coverage: float = np.nan


def _error(case: Scenario, curves: np.ndarray) -> float:
    return float(np.sqrt(np.nanmean(case.options.get("weights", 1) * (curves - case.truth) ** 2)))


def _fitted(case: Scenario, y: np.ndarray, **changes: Any) -> np.ndarray:
    return np.asarray(case.fitter(case.x, y, **case.options | changes)(case.x))


def run(case: Scenario, with_mgcv: bool) -> Result:
    fits = case.fitter(case.x, case.y, **case.options)
    curves, se = np.asarray(fits(case.x)), np.asarray(fits.se(case.x))
    covered = abs(curves - case.truth) <= 1.96 * se
    y = case.y if case.clean is None else case.clean
    rival = min(_error(case, _fitted(case, y, **changes)) for changes in case.rivals)
    fifths = [part.mean() for part in np.array_split(covered, 5, axis=1)]
    found = Result(_error(case, curves) / rival, covered.mean(), min(fifths), 1 - np.mean(fits.ok))
    if not (with_mgcv and case.mgcv):
        return found
    (family, k), y = case.mgcv, case.y[:MGCV_DRAWS]
    size = np.full(case.x.size, case.options.get("trials", 1))
    call = _GAM.format(draws=len(y), k=k, family=family)
    values = in_r(call, "fit", setup="library(mgcv)", x=case.x, y=y, size=size).values
    theirs, their_se = values.reshape(len(y), 2, -1).swapaxes(0, 1)
    return found._replace(
        to_mgcv=_error(case, curves[: len(y)]) / _error(case, theirs),
        mgcv_coverage=np.mean(abs(theirs - case.truth) <= 1.96 * their_se),
    )


def _line(label: str, result: Result) -> str:
    line = f"    {label:52} {result.ratio:6.3f} {result.coverage:8.1%} {result.worst_fifth:8.1%}"
    if np.isfinite(result.to_mgcv):
        line += f" {result.to_mgcv:8.2f} {result.mgcv_coverage:8.1%}"
    return line + (f"  {result.failed:.1%} failed" if result.failed else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the kinds whose names contain any of these")
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--no-mgcv", action="store_true")
    arguments = parser.parse_args()
    with_mgcv = bool(shutil.which("Rscript")) and not arguments.no_mgcv
    print(f"{'':56}  error coverage  a fifth" + "  to mgcv its cover" * with_mgcv)
    for kind in KINDS:
        if any(word in kind.__name__ for word in arguments.words or [""]):
            print(f"{kind.__name__.replace('_', ' ')}: {kind.__doc__}")
            results = []
            for case in kind(HALVES[arguments.half]):
                results.append(run(case, with_mgcv))
                print(_line(case.label, results[-1]), flush=True)
            table = np.array(results)
            worst = np.where([True, False, False, True, True, False], table.max(0), table.min(0))
            print(_line("MEAN", Result(*table.mean(axis=0))))
            print(_line("WORST", Result(*worst)))


if __name__ == "__main__":
    main()
