"""One batch across two processes, each of which holds and fits its own curves.

Run without arguments, this starts both on the loopback interface. On a cluster, start `work` on
each machine; under Slurm or Open MPI, `jax.distributed.initialize()` needs no arguments.
"""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxspline as js

PROCESSES = 2


def work(address: str, rank: int) -> None:
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, initialization_timeout=120
    )
    mesh = jax.make_mesh((jax.device_count(),), ("curves",))
    x = np.linspace(0, 1, 100)
    mine = np.sin(6 * x) + rank + 0.1 * np.random.default_rng(rank).normal(size=(100, 100))
    y = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("curves")), mine)

    fits = js.smoothing_spline(x, y)  # no communication
    values = fits(0.25)
    own = np.concatenate([shard.data for shard in values.addressable_shards])
    overall = jax.jit(jnp.mean)(values)  # the only exchange
    print(f"process {rank}: {len(own)} curves, mean {own.mean():.1f}, overall {overall:.1f}")
    jax.distributed.shutdown()


def start_both() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, address]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(PROCESSES)]
    return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    sys.exit(work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else start_both())
