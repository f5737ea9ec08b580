import gc
import os

# Idle BLAS threads spin, and would starve the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

# The suite's time is nearly all compilation, which these settings cut to a third.
flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", " ".join(flags))
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 30, 30)

jax.config.update("jax_num_cpu_devices", 4)
# Users may run with these, so nothing in the package may rely on implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(params=["float64", "float32"])
def pick(request):
    """Run a test in both precisions. `pick(a, b)` is a in float64 and b in float32."""
    double = request.param == "float64"
    with jax.enable_x64(double):
        yield lambda in_double, in_single: in_double if double else in_single


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each compilation."""
    events = []

    def record(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of compiled kernels would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
