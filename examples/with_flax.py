"""A spline layer in a Flax NNX module: each of its leaves becomes a parameter."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxspline as js


class Network(nnx.Module):
    def __init__(self, rngs):
        basis = js.BSplineBasis(js.uniform_knots(-1, 1, 6))
        leaves, self.structure = jax.tree.flatten(js.SplineLayer(basis, 2, 4, key=rngs.params()))
        self.leaves = nnx.List(map(nnx.Param, leaves))
        self.linear = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        splines = self.structure.unflatten(leaf[...] for leaf in self.leaves)
        return self.linear(splines(x))[:, 0]


model = Network(nnx.Rngs(0))
x = jax.random.uniform(jax.random.key(1), (256, 2), minval=-1)
y = jnp.sin(4 * x[:, 0]) + x[:, 1] ** 2
optimizer = nnx.Optimizer(model, optax.adamw(0.03), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer):
    loss, gradient = nnx.value_and_grad(lambda own: jnp.mean((own(x) - y) ** 2))(model)
    optimizer.update(model, gradient)
    return loss


for _ in range(300):
    loss = step(model, optimizer)
print(f"mean squared error {loss:.1e}")
