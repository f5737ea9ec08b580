"""Fit one model of several terms, in compiled code."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.additive import search
from jaxspline.additive.fit import AdditiveFit, TermPosterior
from jaxspline.bases.lookups import Lookups, by_term
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import AdditiveBasis
from jaxspline.data.sample import Data, Sample, clean
from jaxspline.fitting.outcome import Outcome
from jaxspline.fitting.reweighting import reweight
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.objectives.objective import Found, Objective
from jaxspline.solvers.designs import Design, Grid, Moments, Scattered, consistent
from jaxspline.solvers.modes import Modes
from jaxspline.solvers.terms import Root, TermSolver, find_idle
from jaxspline.support.arrays import (
    common_precision,
    divide,
    frozen,
    frozen_unless,
    nan_unless,
    only_if,
)
from jaxspline.support.batching import map_alike
from jaxspline.support.compiling import compiled
from jaxspline.support.devices import varying_like
from jaxspline.support.groups import map_in_groups
from jaxspline.support.status import Status, first_fault

# The most times that the moments are taken again, about the fit so far.
MOST_PASSES = 3


class Plan(NamedTuple):
    penalty: Penalty
    objective: Objective | None


@partial(compiled, static_argnames="plan")
def fit_models(basis: AdditiveBasis, data: Data, smoothness: Smoothness, plan: Plan) -> AdditiveFit:
    def one(basis: AdditiveBasis, smoothness: Smoothness, *fields: Any) -> AdditiveFit:
        return _fit(basis, Data(*fields)._replace(grid=data.grid), smoothness, plan)

    basis, data, smoothness = common_precision((basis, data, smoothness))
    return map_in_groups(
        one,
        max(data.y.shape[-1], basis.size**2),
        (basis, basis.batch_shape),
        (smoothness, smoothness.shape[:-1]),
        *data.arguments(),
    )


def _fit(basis: AdditiveBasis, data: Data, smoothness: Smoothness, plan: Plan) -> AdditiveFit:
    def check(axis: Any) -> tuple[Array, Array, Any]:
        valid, safe = axis._checked()
        return valid, plan.penalty.exists(safe) if axis._takes_penalty else valid, safe

    valid, smooth, axes = zip(*map_alike(check, basis.axes), strict=True)
    pairs = zip(axes, data.columns, strict=True)
    x = [axis.origin.offsets(points, axis._cycle) for axis, points in pairs]
    sample = clean(data, x)
    fault = first_fault(
        (sample.status != 0, sample.status),
        (~jnp.stack(valid).all(), Status.BAD_KNOTS),
        (~jnp.stack(smooth).all(), Status.REPEATED_KNOTS),
        *(
            _strays(axis, own, sample.present)
            for axis, own in zip(axes, sample.columns, strict=True)
        ),
        (smoothness.lam_status() != 0, Status.BAD_LAM),
    )
    safe, x, sample, smoothness = frozen_unless(
        fault == 0, (basis._replace(axes=axes), x, sample, smoothness)
    )
    design = _grid(safe._lookups(), x) if data.grid else Scattered(safe._lookups(), sample.columns)
    modes = Modes.of(safe.axes, safe.groups, plan.penalty)
    moments = design.moments(sample.y, sample.weights.astype(sample.y.dtype))
    root = Root.of(moments.gram)
    # The first term's functions add up to one.
    totals = moments.gram[:, : basis._term_sizes()[0]].sum(axis=1)
    means = divide(totals, totals[: basis._term_sizes()[0]].sum())
    model = Model(basis, design, modes, find_idle(modes, moments.gram, root.ridge), means)
    if plan.objective is None:
        fit = model.solve(sample, moments, root, smoothness, fault)[0].fit()
    else:
        fit = reweight(model, plan.objective, sample, smoothness, fault)
    return AdditiveFit._assemble(**vars(fit))


def _strays(axis: Any, x: Array, present: Array) -> tuple[Any, Status]:
    if axis.extrapolate != "nan":
        return False, Status.OK
    fault = Status.UNKNOWN_CATEGORY if axis._only_at_knots else Status.OUTSIDE_KNOTS
    return (present & ~axis._lookup().at(x, 0)[2]).any(), fault


def _grid(lookups: Lookups, x: list[Array]) -> Grid:
    pairs = zip(lookups.axes, x, strict=True)
    return Grid(tuple(consistent(Lookups((axis,), (1,)).rows([own])[0]) for axis, own in pairs))


class Model(NamedTuple):
    """All that does not change from one round of reweighting to the next."""

    basis: AdditiveBasis
    design: Any
    modes: Modes
    idle: Array
    # Of each function, over the data.
    means: Array

    def solve(
        self,
        sample: Sample,
        moments: Moments,
        root: Root,
        smoothness: Smoothness,
        fault: Array,
    ) -> tuple[Outcome, TermSolver, Array]:
        """The fit, with its solver and the solver's log lam."""
        solver = TermSolver.of(self.modes, self.idle, moments, root, sample.n)
        log_unit = self.modes.log_units() + jnp.log(sample.units.weight_scale)
        known = smoothness.known(sample.units)
        constants = frozen((self.design, solver, sample, root, smoothness, log_unit, known))
        base, residual, choice = _search(*constants)
        solver = solver.about(base, residual, root)
        if smoothness.given:
            log_lam = smoothness.given_to_solver(log_unit)
        else:
            chosen = search.with_derivatives(smoothness.rule, choice, solver, known)
            log_lam = smoothness.unless_held(chosen, log_unit)

        coef, covariance_root, summary, mode_df = solver.solve(log_lam)
        coef *= sample.units.y_scale
        status = first_fault(
            (fault != 0, fault),
            (~jnp.isfinite(coef).all(), Status.NOT_FINITE),
            (~choice.converged, Status.NOT_CONVERGED),
        )
        sizes = self.basis._term_sizes()
        term = np.repeat(np.arange(len(sizes)), sizes)
        term_df = jnp.zeros_like(coef, shape=len(sizes)).at[term].add(mode_df).at[0].add(-1)
        # Nothing is known of a level that no observation has.
        terms = by_term(self.basis.groups, self.basis.axes)
        unknown = np.repeat([axes[0]._only_at_knots for axes in terms], sizes) & (self.means == 0)
        surface = Surface._assemble(
            basis=self.basis,
            working=nan_unless((status == 0) & ~unknown, coef),
            level=sample.units.level,
        )
        posterior = TermPosterior(*nan_unless(status == 0, (covariance_root, term_df)), self.means)
        reported = smoothness.reported(log_lam, log_unit)
        smooth = np.array([axis._takes_penalty for axis in self.basis.axes])
        reported = jnp.where(smooth, reported, jnp.inf)
        outcome = Outcome(surface, posterior, summary, solver.sizes, sample, reported, status)
        return outcome, solver, log_lam

    def regress(
        self, sample: Sample, smoothness: Smoothness, fault: Array
    ) -> tuple[Outcome, Found]:
        moments = self.design.moments(sample.y, sample.weights)
        fault = first_fault((fault != 0, fault), (sample.status != 0, sample.status))
        outcome, solver, log_lam = self.solve(
            sample, moments, Root.of(moments.gram), smoothness, fault
        )
        surface, df = outcome.curve, outcome.summary.df
        fitted = surface.level.add_to(self.design.values(jnp.nan_to_num(surface.working)))
        if smoothness.given:
            unneeded = jnp.zeros_like(log_lam)
            return outcome, Found(fitted, df, unneeded, lambda _: unneeded)

        def at(log_lam: Array) -> tuple[Array, Array]:
            solution = solver.solve(log_lam)
            return solution.coef * sample.units.y_scale, solution.summary.log_det

        posterior: Any = outcome.posterior
        pull_back = jax.vjp(at, log_lam)[1]

        def drift(bend: Array) -> Array:
            variance = self.design.variance(posterior.covariance_root)
            pull = jnp.where(sample.present, variance * bend, 0)
            on_coef = self.design.moments(pull, sample.weights, gram=False).cross
            return pull_back((on_coef, jnp.zeros_like(df)))[0]

        penalized_df = -pull_back((jnp.zeros_like(self.means), jnp.ones_like(df)))[0]
        return outcome, Found(fitted, df, penalized_df, drift)


def _search(
    design: Design,
    solver: TermSolver,
    sample: Sample,
    root: Root,
    smoothness: Smoothness,
    log_unit: Array,
    known: Array,
) -> tuple[Array, Moments, search.Choice]:
    """Choose lam, and a base so near the fit that the moments about it resolve the residuals."""

    def choose(solver: TermSolver, start: Array) -> search.Choice:
        if not smoothness.given:
            return search.minimise(smoothness.rule, solver, known, start)
        log_lam = smoothness.given_to_solver(log_unit)
        return search.Choice(log_lam, log_lam > 0, jnp.asarray(True), solver.expand(log_lam))

    def once(state: Any) -> Any:
        base, residual, choice, _, count = state
        near = solver.about(base, residual, root)
        choice = choose(near, choice.log_lam)
        again = near.is_blurred(choice.fit, root) & (count < MOST_PASSES)

        def about_fit() -> tuple[Array, Moments]:
            coef = near.coef(choice.fit.unknowns)
            misfit = jnp.where(sample.present, sample.y - design.values(coef), 0)
            return coef, design.moments(misfit, sample.weights.astype(coef.dtype), gram=False)

        return *only_if(again, about_fit, (base, residual)), choice, again, count + 1

    start = search.first_guess(solver)
    if smoothness.previous is not None:
        before = smoothness.previous[0] - log_unit
        start = jnp.where(jnp.isnan(before), start, before)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(choose, solver, start))
    first = (solver.base, solver.moments._replace(gram=None), empty._replace(log_lam=start))
    state = varying_like((*first, jnp.asarray(True), jnp.int32(0)), solver)
    return lax.while_loop(lambda state: state[3], once, state)[:3]
