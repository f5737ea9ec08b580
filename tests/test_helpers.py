"""The comparison that most tests rest on must be able to fail."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import close

GAP = [1, np.nan]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("actual", "expected", "nan"),
    [
        (GAP, GAP, False),
        (GAP, [1, 1], False),
        ([np.nan], [np.nan], True),
        ([1, 1], GAP, True),
        ([1, 1], [1, 1], True),
        ([], [], False),
        ([1], [1, 1], False),
    ],
)
def test_close_refuses_what_a_broken_package_would_give(actual, expected, nan):
    with pytest.raises(AssertionError):
        close(actual, expected, 0.1, nan=nan)


def test_close_takes_zeros_from_the_test_but_not_from_the_package():
    close(jnp.zeros(2), [0, 0], 0.1)
    with pytest.raises(AssertionError, match="only zeros"):
        close(jnp.zeros(2), jnp.zeros(2), 0.1)
