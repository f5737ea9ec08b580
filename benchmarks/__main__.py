"""Run each case in a process of its own, so that first calls and peak memory are real."""

import argparse
import os
import subprocess
import sys

import jax

from benchmarks import (
    additive,
    batches,
    defaults,
    free_knots,
    gpu,
    layers,
    losses,
    on_basis,
    smoothing,
    textbook,
)
from benchmarks.harness import measure
from benchmarks.tuning import speed

USUAL = {
    **on_basis.CASES,
    **smoothing.CASES,
    **textbook.CASES,
    **batches.CASES,
    **free_knots.CASES,
    **layers.CASES,
    **additive.CASES,
    **losses.CASES,
    **defaults.CASES,
    **speed.CASES,
}
CASES = {**USUAL, **batches.LARGE_CASES, **gpu.LARGE_CASES}


def is_wanted(name: str, words: list[str]) -> bool:
    """A large case runs only if its first word is given."""
    if name in USUAL:
        return not words or any(word in name for word in words)
    return name.replace(",", " ").split()[0] in words


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose names contain any of these")
    parser.add_argument("--precision", choices=["float64", "float32"], help="default: both")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        jax.config.update("jax_enable_x64", arguments.precision == "float64")
        device = jax.devices()[0].device_kind
        print(f"{arguments.case} [{arguments.precision}, {device}, JAX {jax.__version__}]")
        for line in measure(CASES[arguments.case]()):
            print("   ", line, flush=True)
        return
    # These settings would hold the peers' BLAS to an older processor's kernels.
    held_back = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in held_back}
    for precision in [arguments.precision] if arguments.precision else ["float64", "float32"]:
        for name in CASES:
            if is_wanted(name, arguments.words):
                options = ["--case", name, "--precision", precision]
                subprocess.run(
                    [sys.executable, "-m", "benchmarks", *options], env=environment, check=True
                )
    for name in ("accuracy", "first_answers"):
        if not arguments.words or name in arguments.words:
            command = [sys.executable, "-m", f"benchmarks.{name}"]
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
