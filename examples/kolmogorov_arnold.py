"""A two-layer network learns exp(sin(πa) + b²) with plain optax, refining its grid as it goes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxspline as js

inputs = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 2))
(x, x_test), (y, y_test) = inputs, np.exp(np.sin(np.pi * inputs[..., :1]) + inputs[..., 1:] ** 2)


def loss(model, x, y):
    return jnp.mean((model[1](model[0](x)) - y) ** 2)


@jax.jit
def train(model):
    optimizer, objective = optax.lbfgs(memory_size=30), lambda model: loss(model, x, y)

    def step(carry, _):
        model, state = carry
        value, gradient = optax.value_and_grad_from_state(objective)(model, state=state)
        extras = {"value": value, "grad": gradient, "value_fn": objective}
        updates, state = optimizer.update(gradient, state, model, **extras)
        return (optax.apply_updates(model, updates), state), None

    return jax.lax.scan(step, (model, optimizer.init(model)), length=400)[0][0]


basis, keys = js.BSplineBasis(js.uniform_knots(-1, 1, 3)), jax.random.split(jax.random.key(0))
model = train((js.SplineLayer(basis, 2, 1, key=keys[0]), js.SplineLayer(basis, 1, 1, key=keys[1])))
print(f" 4 spans: test RMSE {loss(model, x_test, y_test) ** 0.5:.1e}")

model = train((model[0].refine(4), model[1].adapt(model[0](x), n_interior=15)))
rmse = loss(model, x_test, y_test) ** 0.5
print(f"16 spans: test RMSE {rmse:.1e}")
