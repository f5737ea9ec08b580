"""The error of `tune` on data that it never saw, over that of its rivals."""

import argparse

import jax

from benchmarks.tuning import simulated
from benchmarks.tuning.public import public


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the kinds with these names")
    parser.add_argument("--half", choices=simulated.PLAIN, default="report")
    arguments = parser.parse_args()
    for kind in (*simulated.KINDS, public):
        if not arguments.words or kind.__name__ in arguments.words:
            print(kind.__name__)
            for label, ratios in kind(arguments.half):
                cells = (f"{ratio:.3f} of {rival}" for rival, ratio in ratios.items())
                print(f"    {label:40}", ", ".join(cells), flush=True)
            jax.clear_caches()  # so many programs would exhaust the process's memory mappings


if __name__ == "__main__":
    main()
