"""Spline layers in an Equinox module: they are fields like any other."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxspline as js


class Network(eqx.Module):
    splines: js.SplineLayer
    linear: eqx.nn.Linear

    def __call__(self, x):
        return self.linear(self.splines(x))


keys = jax.random.split(jax.random.key(0), 3)
basis = js.BSplineBasis(js.uniform_knots(-1, 1, 6))
model = Network(js.SplineLayer(basis, 2, 4, key=keys[0]), eqx.nn.Linear(4, "scalar", key=keys[1]))
x = jax.random.uniform(keys[2], (256, 2), minval=-1)
y = jnp.sin(4 * x[:, 0]) + x[:, 1] ** 2
optimizer = optax.adamw(0.03)


@eqx.filter_jit
def step(model, state):
    loss, gradient = eqx.filter_value_and_grad(lambda own: jnp.mean((jax.vmap(own)(x) - y) ** 2))(
        model
    )
    updates, state = optimizer.update(gradient, state, model)
    return eqx.apply_updates(model, updates), state, loss


state = optimizer.init(eqx.filter(model, eqx.is_array))
for _ in range(300):
    model, state, loss = step(model, state)
print(f"mean squared error {loss:.1e}")
