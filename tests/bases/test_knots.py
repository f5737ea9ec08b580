import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspline as js
from tests.helpers import KNOTS, check_derivatives, close, sample


def test_host_values_give_numpy_float64():
    for knots in (js.uniform_knots(0, 1, 3), js.quantile_knots(np.float32([0, 1]), 3)):
        assert isinstance(knots, np.ndarray)
        assert knots.dtype == np.float64
        assert knots.tolist() == [0, 0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.quick
def test_quantile_knots_are_quantiles_of_what_is_present(place, pick):
    x = sample()[0].reshape(2, 30) - 0.5
    x[0, :7] = np.nan
    expected = np.nanquantile(x, np.linspace(0, 1, 7), axis=-1).T
    close(js.quantile_knots(place(x), 5), expected, pick(1e-14, 1e-6))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.sampled_from([-2.0, 0.0, 0.0, 0.0, 0.0, 1.0, 50.0]), min_size=20, max_size=20))
def test_quantile_knots_stay_distinct_on_ties(x):
    knots = js.quantile_knots(x, 9)
    assert (np.diff(knots) > 0).all()
    assert knots[0] <= min(x) <= max(x) <= knots[-1]
    close(js.quantile_knots(jnp.asarray(x), 9), knots, 1e-6)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.floats(-1e4, 1e4), min_size=6, max_size=6), st.sampled_from([0.0, 0.05]))
def test_any_logits_give_ordered_knots_with_exact_ends(logits, min_gap):
    for place in (np.asarray, jnp.asarray):
        knots = np.asarray(js.knots_from_logits(place(logits), -1.25, 3.5, min_gap=min_gap))
        assert (knots[0], knots[-1]) == (-1.25, 3.5)
        assert (np.diff(knots) >= 4.75 * min_gap * (1 - 1e-5)).all()


def test_logits_round_trip(pick):
    logits = js.knots_to_logits(jnp.asarray(KNOTS), min_gap=0.01)
    close(js.knots_from_logits(logits, 0, 1, min_gap=0.01), KNOTS, pick(1e-14, 1e-6))
    repeated = [0, 0.5, 0.5, 1]
    close(js.knots_from_logits(js.knots_to_logits(repeated), 0, 1), repeated, 1e-14)


def test_knot_helpers_are_differentiable(float64):
    check_derivatives(js.knots_from_logits, ([0.3, -1, 2], 0.5, 2), order=2)
    check_derivatives(lambda x: js.quantile_knots(x, 4), (sample()[0],))
    close(jax.jacobian(js.uniform_knots, 1)(0.0, 1.0, 1), [0, 0.5, 1], 1e-15)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: js.uniform_knots(1, 0, 3), ValueError, "lo must be less than hi"),
        (lambda: js.uniform_knots(0, 1, 2.5), TypeError, "n_interior"),
        (lambda: js.uniform_knots(0, 1, -1), ValueError, "n_interior"),
        (lambda: js.quantile_knots([np.nan], 1), ValueError, "missing"),
        (lambda: js.quantile_knots([0, np.inf], 1), ValueError, "infinite"),
        (lambda: js.knots_from_logits([0, 0], 0, 1, min_gap=0.5), ValueError, "min_gap"),
    ],
)
def test_faults(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_bad_row_leaves_shared_gradients_alone():
    logits = jnp.array([[0.0, 0.0], [jnp.nan, 0.0]])
    close(jax.grad(lambda hi: js.knots_from_logits(logits, 0, hi)[0].sum())(1.0), 1.5, 1e-6)
