"""Compile the main calls for an H100, with no GPU, and count what they would ask of one.

It needs the extra `launches` and CUDA's `ptxas`. The figures are counts, and say nothing exact
about time. A loop of unknown length is taken to make five trips, and a choice its shorter branch.
"""

import argparse
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import topologies

import jaxspline as js
from benchmarks.data import uneven_knots
from benchmarks.gpu import gradient, on_basis

USUAL_TRIPS = 5
# NVIDIA's figures for the H100 SXM, in XLA's words.
LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}
# Instructions that only name a buffer, or wait for a kernel that has been counted.
BOOKKEEPING = "kParameter|kConstant|kTuple|kGetTupleElement|kBitcast|kOptimizationBarrier|.*Done"


class Row(NamedTuple):
    work: Callable[..., object]
    shapes: list[tuple[int, ...]]
    target: int


def tuning_step(x: Array, y: Array, knots: Array, lam: Array) -> object:
    def loss(knots: Array, lam: Array) -> Array:
        return js.validation_loss(x, y, js.BSplineBasis(knots), lam=lam)

    return jax.value_and_grad(loss, (0, 1))(knots, lam)


BATCH = (10_000, 200)
ROWS = {
    "smooth a batch, own x": Row(js.smoothing_spline, [BATCH, BATCH], 2000),
    "smooth a batch, shared x": Row(js.smoothing_spline, [BATCH[1:], BATCH], 2000),
    "smooth 1,000 points": Row(js.smoothing_spline, [(1000,)] * 2, 2000),
    "smooth 5,000 points": Row(js.smoothing_spline, [(5000,)] * 2, 2000),
    "smooth 1e6 points": Row(js.smoothing_spline, [(10**6,)] * 2, 4000),
    "a batch on 40 functions": Row(on_basis(40), [BATCH, BATCH], 2000),
    "a batch on 150 functions": Row(on_basis(150), [BATCH, BATCH], 2000),
    "gradient of 5,000 curves of 2,000 points": Row(gradient, [(5000, 2000)] * 2, 4000),
    "a step of tune": Row(tuning_step, [(200,), (200,), uneven_knots(10).shape, ()], 200),
}


def compile_for_h100(row: Row) -> jax.stages.Compiled:
    limits = " ".join(f"{name}: {value}" for name, value in LIMITS.items())
    card = f'platform_name: "CUDA" runtime_version {{ major: 13 }} gpu_device_info {{ {limits} }}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    arguments = [jax.ShapeDtypeStruct(own, np.float32, sharding=sharding) for own in row.shapes]
    return jax.jit(row.work).lower(*arguments).compile({"xla_gpu_autotune_level": 0})


def launches(compiled: jax.stages.Compiled) -> int:
    """The kernels that one call runs. Each computation is listed after those that it calls."""
    totals: dict[str, int] = {}
    for computation in compiled.runtime_executable().hlo_modules()[0].computations():
        totals[computation.name] = sum(
            _launches_of(own.opcode.name, own.to_string(), totals)
            for own in computation.instructions()
        )
    return totals[computation.name]


def _launches_of(kind: str, text: str, totals: dict[str, int]) -> int:
    if kind not in ("kWhile", "kConditional", "kCall"):
        return 0 if re.fullmatch(BOOKKEEPING, kind) else 1
    # A loop lists its condition, then its body.
    called = [totals[name] for name in re.findall(r"%([^\s,})]+)", text) if name in totals]
    if kind != "kWhile":
        return min(called)
    trips = re.search(r"known_trip_count\D+(\d+)", text)
    return int(trips[1]) * called[-1] if trips else USUAL_TRIPS * sum(called)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument("words", nargs="*", help="count the rows whose names contain any of these")
    words = parser.parse_args().words
    jax.config.update("jax_platforms", "cpu")
    for name, row in ROWS.items():
        if not words or any(word in name for word in words):
            compiled = compile_for_h100(row)
            count, memory = launches(compiled), compiled.memory_analysis().temp_size_in_bytes
            verdict = "met" if count <= row.target else "MISSED"
            print(f"{name}: {count} launches, target {row.target} {verdict}; {memory / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
