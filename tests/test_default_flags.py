"""The rest of the suite turns the compiler's optimisations off. Users run with them on."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests import kinds
from tests.helpers import close


@pytest.fixture(scope="module")
def as_users_run():
    """A process with no flags, no cache and none of conftest's settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("XLA_FLAGS")
            assert pool.submit(os.getenv, "XLA_FLAGS").result() is None
        yield pool


@pytest.mark.timeout(600, method="thread")
@pytest.mark.parametrize("name", kinds.KINDS)
def test_each_kind_of_fit_is_right_under_the_default_flags(name, as_users_run):
    optimised, kind = as_users_run.submit(kinds.results, name).result(), kinds.KINDS[name]
    assert kind.miss(optimised[0]) < kind.error
    for actual, expected in zip(optimised, kinds.results(name), strict=True):
        close(actual, expected, 5e-3)
