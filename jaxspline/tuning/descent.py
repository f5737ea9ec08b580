"""The descent on held-out loss, for one curve or for a batch that shares parameters.

The parameters are changes in log lam, and moves of the knots in multiples of their gaps, so no unit
matters. The loss is a noisy estimate of the error on new data. Normal priors on the changes in log
lam and in the log gaps keep the descent from following its noise.
With c the loss's fall by chance for each parameter, it minimises

    loss + c * sum((change / spread)**2)
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
lazy import optax

from jaxspline.bases.knots import stretch_gaps
from jaxspline.fitters.fit import Fit
from jaxspline.support.arrays import either, safe_divide
from jaxspline.support.batching import vmapped
from jaxspline.support.devices import varying_like
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.types import PyTree
from jaxspline.tuning.lbfgs import Search
from jaxspline.tuning.task import Scored

# A class reads its annotations, which without this alias would import optax at once.
type Optimizer = optax.GradientTransformation

# One step of the optimiser moves log lam this many times as far as it moves a knot, in gaps.
LAM_STRIDE = 3.0
# A gain is not worth a step if it is this share of chance, or of the loss where there is no prior.
# Ten times less gave the same errors in benchmarks/tuning, in more steps.
OF_CHANCE, OF_LOSS = 0.03, 1e-9


# The offsets of each column's knots. The smoothing spline has none to learn.
Knots = tuple[Array, ...]


class Point(NamedTuple):
    """The parameters. Those that a batch does not share have its axes first."""

    log_lam: Array
    knots: Knots


class Start(NamedTuple):
    """Where one descent begins, and how freely it moves."""

    point: Point
    # Before the first step it tries this many lam, evenly from the first logs to the second.
    probes: Array
    lowest: Array
    highest: Array
    # The priors' precisions, for log lam and for each column's log gaps.
    lam_precision: Array
    gap_precisions: tuple[Array, ...]
    # What it took to find this start, in multiples of chance.
    charge: Array
    # The most steps that it is worth.
    limit: Array
    # Whether it ends after one step if the other start has less loss.
    gives_way: Array


class State(NamedTuple):
    """A descent in progress."""

    start: Start
    # The number of steps so far, which is negative while lam is probed.
    steps: Array
    done: Array
    moves: dict[str, PyTree]
    memory: PyTree
    # The optimiser sees the cost as a multiple of this.
    unit: Array
    # The least cost so far, with the charge, and the status of the first step.
    cost: Array
    status: Array
    # The loss and the point at each step.
    losses: Array
    path: Point


# From a point to the held-out loss there.
Landscape = Callable[[Point], Scored]


class Descent(Pytree):
    """What is learned, and how."""

    learns_lam: bool = static()
    # For each column, whether its knots are learned.
    learns_knots: tuple[bool, ...] = static()
    joint_lam: bool = static()
    shared_knots: bool = static()
    optimizer: Optimizer | None = static()
    steps: int = static()
    # The objective that the user gave in place of the held-out loss.
    downstream: Callable[[Fit], Array] | None = static()

    @property
    def together(self) -> bool:
        """Whether a batch descends as one."""
        return self.joint_lam or self.shared_knots

    def begin(self, start: Start) -> State:
        log_lam, knots = start.point
        moves: dict[str, PyTree] = {"lam": jnp.zeros_like(log_lam)} if self.learns_lam else {}
        if any(self.learns_knots):
            still = [jnp.zeros_like(own) for own in knots]
            moves["knots"] = [
                own if i else None for own, i in zip(still, self.learns_knots, strict=True)
            ]
        memory = self.optimizer.init(moves) if self.optimizer else Search.at(ravel_pytree(moves)[0])
        path = jax.tree.map(lambda own: lax.broadcast(own, (self.steps,)), start.point)
        losses, far = jnp.full(self.steps, jnp.inf, float), jnp.full((), jnp.inf, float)
        done = jnp.asarray(False)
        return State(
            start, -start.probes, done, moves, memory, far, far, jnp.int32(0), losses, path
        )

    def advance(self, landscape: Landscape, states: State, until: Array, curves: int) -> State:
        """The state from each start after this many steps in all, or once it has converged.

        Args:
            curves: how many the loss is the mean of.
        """

        def from_start(rival: Array, state: State) -> tuple[Array, State]:
            state = self._advance(landscape, state, until, curves, rival)
            return state.losses[0], state

        return lax.scan(from_start, jnp.full_like(states.cost[0], jnp.inf), states, reverse=True)[1]

    def _advance(
        self, landscape: Landscape, state: State, until: Array, curves: int, rival: Array
    ) -> State:
        def step(state: State) -> State:
            start, probing = state.start, state.steps < 0
            share = (-state.steps - 1).astype(float) / jnp.maximum(start.probes - 1, 1).astype(
                float
            )
            probe = start.lowest + share * (start.highest - start.lowest)
            log_lam = jnp.where(probing, probe, start.point.log_lam)
            start = start._replace(point=start.point._replace(log_lam=log_lam))

            def cost_of(moves: dict[str, PyTree]) -> tuple[Array, tuple[Point, Scored]]:
                point, prior = _moved(start, moves, curves)
                scored = landscape(point)
                return scored.loss + scored.chance * prior, (point, scored)

            (cost, (point, scored)), slope = jax.value_and_grad(cost_of, has_aux=True)(state.moves)
            probed = state._replace(
                start=either(cost < state.unit, start, state.start), unit=jnp.fmin(cost, state.unit)
            )
            moved = self._step(
                state, cost, slope, point, scored, lambda own: cost_of(own)[0], curves
            )
            return either(probing, probed, moved)._replace(steps=state.steps + 1)

        def unfinished(state: State) -> Array:
            beaten = state.start.gives_way & (state.steps > 0) & (rival < state.losses[0])
            return ~(state.done | beaten) & (state.steps < jnp.minimum(until, state.start.limit))

        return lax.while_loop(unfinished, step, varying_like(state))

    def _step(
        self,
        state: State,
        cost: Array,
        slope: dict[str, PyTree],
        point: Point,
        scored: Scored,
        cost_of: Callable[[PyTree], Array],
        curves: int,
    ) -> State:
        """Record what was found at this point, and choose the next."""
        first = state.steps == 0
        unit = jnp.where(jnp.isfinite(cost) & (cost != 0), abs(cost), 1)
        unit = jnp.where(first, unit, state.unit)
        slope = jax.tree.map(lambda own: jnp.where(jnp.isfinite(own), own / unit, 0), slope)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes integers and floats
            if self.optimizer:
                updates, memory = optax.with_extra_args_support(self.optimizer).update(
                    slope,
                    state.memory,
                    state.moves,
                    value=cost / unit,
                    grad=slope,
                    value_fn=lambda moves: cost_of(moves) / unit,
                )
                moves = optax.apply_updates(state.moves, updates)
                accepted, done = jnp.asarray(True), state.done
            else:
                # In a mean of many curves, one curve's own parameters have the less curvature.
                scales = jax.tree.map(
                    lambda a: jnp.full_like(a, curves**0.5 if a.ndim > 1 else 1), slope
                )
                restrained = any(self.learns_knots) and not self.downstream
                tolerance = OF_CHANCE * scored.chance / curves**0.5 if restrained else 0
                tolerance = (tolerance + OF_LOSS * abs(cost)) / unit
                (slopes, unravel), scales = ravel_pytree(slope), ravel_pytree(scales)[0]
                memory, accepted = state.memory.update(cost / unit, slopes, scales, tolerance)
                moves, done = unravel(memory.point + memory.step), memory.converged

        # A step that was refused shows as a pause.
        here, row = (scored.loss, point), jnp.maximum(state.steps, 0)
        records = state.losses, state.path
        here = either(accepted | first, here, jax.tree.map(lambda a: a[row - 1], records))
        losses, path = jax.tree.map(lambda a, own: a.at[row].set(own), records, here)
        charged = cost + state.start.charge * scored.chance
        least = jnp.fmin(charged, state.cost)
        status = jnp.where(first, scored.status, state.status)
        return State(
            state.start, state.steps, done, moves, memory, unit, least, status, losses, path
        )


def _moved(start: Start, moves: dict[str, PyTree], curves: int) -> tuple[Point, Array]:
    """The point that these moves lead to, and the priors' cost for each curve."""
    (log_lam, knots), prior = start.point, jnp.zeros(())
    if "lam" in moves:
        log_lam += LAM_STRIDE * moves["lam"]
        prior += start.lam_precision * ((LAM_STRIDE * moves["lam"]) ** 2).sum()
    moved = list(knots)
    for place, own in enumerate(moves.get("knots", ())):
        if own is not None:
            rows = own.shape[:-1]
            moved[place], changes = vmapped(_shifted, (knots[place], rows), (own, rows))
            prior += (start.gap_precisions[place] * (changes**2).sum(axis=-1)).sum()
    return Point(log_lam, tuple(moved)), prior / curves


def _shifted(knots: Array, moves: Array) -> tuple[Array, Array]:
    """Knots that have each moved by a multiple of the gaps beside it, and the log gaps' changes.

    Unlike a change of one gap, such a move leaves the other knots in place, so the loss has no
    narrow valley. A gap that has been halved shrinks ever more slowly, and so stays open.
    """
    first = (knots[None, :] < knots[:, None]).sum(axis=1)
    past = jnp.minimum((knots[None, :] <= knots[:, None]).sum(axis=1), knots.size - 1)
    reach = jnp.sqrt((knots - knots[jnp.maximum(first - 1, 0)]) * (knots[past] - knots))
    growth = safe_divide(jnp.diff(reach * moves[first]), jnp.diff(knots))
    changes = jnp.log(jnp.where(growth > -0.5, 1 + growth, 0.25 / -jnp.minimum(growth, -0.5)))
    return stretch_gaps(knots, changes), changes
