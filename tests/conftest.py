import gc
import os

# Idle BLAS threads spin, and would starve the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

# The suite's time is nearly all compilation, which these settings cut to a third.
# test_default_flags.py runs each kind of fit without them.
flags = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=1",
    "--xla_llvm_enable_alias_scope_metadata=false",
    "--xla_llvm_enable_noalias_metadata=false",
    "--xla_llvm_enable_invariant_load_metadata=false",
]
os.environ.setdefault("XLA_FLAGS", " ".join(flags))
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 30, 30)

jax.config.update("jax_num_cpu_devices", 4)
# Users may run with these, so nothing in the package may rely on implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


def pytest_addoption(parser):
    parser.addoption("--fault", help="break the package in one of the ways in tests/faults.py")
    parser.addoption(
        "--own-cores", action="store_true", help="compile sooner, on Linux with nothing else to do"
    )


def pytest_sessionstart(session):
    """With `--own-cores`, a worker keeps to one core, and gives way there to XLA's threads.

    XLA builds a new MLIR context for each kernel that is queued while the last is still compiling.
    A thread that gives way queues one at a time, which takes a seventh off the time.
    """
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and session.config.getoption("own_cores"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})
        # Threads inherit the policy, so XLA's must start first.
        jax.jit(lambda x: x + os.getpid())(1.0).block_until_ready()  # not in the disk cache
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def pytest_configure(config):
    """Keep compiled programs between runs. `pytest --cache-clear` drops them."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _fault(request, monkeypatch, record_property):
    """With `--fault`, mark the tests that met it, so that those that pass can be listed."""
    calls = []
    if name := request.config.getoption("fault"):
        from tests import faults

        faults.inject(name, monkeypatch, calls)
    yield
    if calls:
        record_property("fault", name)


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats
    met = {report.nodeid for report in reports.get("", []) if report.user_properties}
    for name in sorted(met & {report.nodeid for report in reports.get("passed", [])}):
        terminalreporter.line(f"passed despite the fault: {name}")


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
