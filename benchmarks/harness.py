"""What a benchmark is, and how one is timed."""

import importlib.util
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

Work = Callable[[], Any]
# gamrs has no build for Python 3.15, so it runs in an interpreter of its own.
GAMRS_PYTHON = os.environ.get("GAMRS_PYTHON", sys.executable)


@dataclass
class Peer:
    """Another way to do the same work.

    Attributes:
        prepare: does what is not to be timed, and returns the work.
        target: how many times faster we mean to be.
        needs: the module or program without which it is skipped.
        answer: picks from the work's result the numbers to compare with ours.
    """

    name: str
    prepare: Callable[[], Work]
    target: float | None = None
    needs: str | None = None
    answer: Callable[[Any], Any] | None = None


def installed(name: str) -> bool:
    if name == "gamrs":
        return not subprocess.run(
            [GAMRS_PYTHON, "-c", "import gamrs"], capture_output=True
        ).returncode
    return bool(shutil.which(name) if name == "Rscript" else importlib.util.find_spec(name))


@dataclass
class Case:
    ours: Work
    peers: list[Peer] = field(default_factory=list)
    answer: Callable[[Any], Any] = lambda result: result
    targets_in_float64: bool = True
    # In seconds, on an H100 in float32.
    goal: float | None = None


@dataclass
class SelfTimed:
    """The result of work that another process timed."""

    seconds: float
    values: Any


def timed(work: Work) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    if isinstance(result, SelfTimed):
        return result.seconds, result.values
    return time.perf_counter() - start, result


def median_seconds(work: Work, budget: float = 1.0) -> tuple[float, Any]:
    """The median of the calls that fit in the budget, after one to warm up unless it is slow."""
    first, result = timed(work)
    times = [first] if first > 3 * budget else []
    start = time.perf_counter()
    while not times or (time.perf_counter() - start < budget and len(times) < 200):
        times.append(timed(work)[0])
    return statistics.median(times), result


def peak_megabytes() -> float:
    """Of the device if it reports one, or else of this whole process."""
    stats = jax.devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"] / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def disagreement(ours: Any, theirs: Any) -> float:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return max(float(np.abs(np.asarray(a) - b).max() / np.abs(b).max()) for a, b in pairs)


def in_r(call: str, answer: str, repeats: int = 1, setup: str = "", **vectors: Any) -> SelfTimed:
    """Time `fit <- call` inside R, so that starting R and reading the data do not count."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [setup] if setup else []
        for name, values in vectors.items():
            np.asarray(values, np.float64).tofile(Path(folder, name))
            lines.append(f'{name} <- readBin("{name}", "double", {np.size(values)})')
        lines += [
            f"seconds <- system.time(for (i in 1:{repeats}) fit <- {call})[3] / {repeats}",
            f'writeBin(as.double(c(seconds, {answer})), "result")',
        ]
        run = subprocess.run(
            ["Rscript", "-e", "; ".join(lines)], cwd=folder, capture_output=True, text=True
        )
        if run.returncode:
            raise ValueError(" ".join(run.stderr.split()))
        seconds, *values = np.fromfile(Path(folder, "result"))
    return SelfTimed(seconds, np.array(values))


def in_gamrs(size: int, X: np.ndarray, y: np.ndarray, at: np.ndarray, repeats: int) -> SelfTimed:
    """Time an additive model with terms of this size, and give its predictions."""
    program = f"""
import timeit, numpy as np, gamrs
X, y, at = np.load("data.npz").values()
model = gamrs.Gam(k_default={size})
seconds = np.median(timeit.repeat(lambda: model.fit(X, y), number=1, repeat={repeats}))
np.save("result", np.r_[seconds, model.predict(at)])
"""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data"), X, y, at)
        subprocess.run([GAMRS_PYTHON, "-c", program], cwd=folder, check=True)
        seconds, *values = np.load(Path(folder, "result.npy"))
    return SelfTimed(seconds, np.array(values))


def measure(case: Case) -> Iterator[str]:
    """Lines of a report. Ours runs first, so the peak memory and first call are its own."""
    first, peak = timed(case.ours)[0], peak_megabytes()
    seconds, result = median_seconds(case.ours)
    yield f"ours {seconds * 1e3:.3g} ms, first call {first:.2f} s, peak {peak:.0f} MB"
    if case.goal and jax.default_backend() == "gpu":
        yield f"the goal on an H100 in float32 is {case.goal * 1e3:.3g} ms"
    for peer in case.peers:
        if peer.needs and not installed(peer.needs):
            yield f"{peer.name}: skipped, {peer.needs} is not installed"
            continue
        try:
            theirs, their_result = median_seconds(peer.prepare())
        except ValueError as error:
            yield f"{peer.name}: failed, {error}"
            continue
        line = f"{peer.name} {theirs * 1e3:.4g} ms: ratio {theirs / seconds:.3g}"
        if peer.target and jax.config.read("jax_enable_x64") == case.targets_in_float64:
            verdict = "met" if theirs / seconds >= peer.target else "MISSED"
            line += f", target {peer.target:.3g} {verdict}"
        if peer.answer:
            difference = disagreement(case.answer(result), peer.answer(their_result))
            line += f", answers differ by {difference:.0e}"
        yield line
