"""Fit without the held-out observations, and predict them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.fitting.data import Sample
from jaxspline.polynomial.pieces import evaluate
from jaxspline.polynomial.powers import horner_by_piece
from jaxspline.polynomial.spans import coordinate
from jaxspline.solvers.local_fits import Sums
from jaxspline.solvers.on_basis import Layout
from jaxspline.solvers.penalized import System, solve
from jaxspline.support.arrays import frozen
from jaxspline.tuning.held_out import HeldOut


class Trial(NamedTuple):
    """All the work that does not depend on lam, done once."""

    # From the solver's log lam to a prediction of each held-out observation.
    predict: Callable[[Array], Array]
    # The range of log lam over which the curve changes.
    lowest: Array
    highest: Array


def trial_on_basis(
    basis: Basis, penalty: Penalty, sample: Sample, held_out: HeldOut, folds: int
) -> Trial:
    layout = Layout.of(basis, sample.x, sample.y, sample.weights, held_out.fold, folds)

    def system(sums: Sums) -> System:
        return layout.system(sums, basis, penalty)[0]

    if held_out.fold is None:
        systems = system(jax.tree.map(lambda total: total[0], layout.sums))
    else:
        systems = jax.vmap(system)(layout.sums)

    def predict(log_lam: Array) -> Array:
        if held_out.fold is None:
            return evaluate(basis._curve(solve(systems, log_lam).coef), held_out.x)
        curves = jax.vmap(lambda system: layout.live.combine(solve(system, log_lam).coef))(systems)
        piece, x = layout.data.piece, layout.data.x
        t = coordinate(layout.centres.frame, piece, x)
        own_curve = piece + curves.shape[1] * held_out.fold
        return horner_by_piece(curves.reshape(-1, curves.shape[-1]), own_curve, t)

    log_balance = frozen(jnp.mean(systems.log_balance))
    smoothest = 2 * penalty.order * math.log(basis.size)
    return Trial(predict, log_balance - 10, log_balance + smoothest + 8)
