"""What a pass over the data leaves: a least-squares problem as small as the basis."""

from typing import NamedTuple, Protocol

from jax import Array

from jaxspline.data.sample import Response


class Triangle(NamedTuple):
    """The residual sum at coefficients c is `|response - factor @ c|**2 + unexplained`.

    It is a constant to derivatives.
    """

    factor: Array
    response: Array
    unexplained: Array
    # The most directions that the data can determine.
    rank: Array
    # The share of a column's square below which what it adds to other columns is rounding error.
    resolution: Array
    # Whether the data may leave some direction free. It is None if `factor` has rounding error in
    # such directions, and not rows of exact zeros.
    deficient: Array | None


class Moments(NamedTuple):
    """With X the design and W the weights: X'WX, X'Wy and y'Wy. They carry all derivatives."""

    gram: Array
    cross: Array
    square: Array


class Design(Protocol):
    """The functions of a model at its observations."""

    def reduce(self, response: Response) -> Triangle:
        """Reduce the data to a triangle."""

    def moments(self, response: Response) -> Moments:
        """Sum the products of the functions and y."""

    def values(self, coef: Array) -> Array:
        """The model with these coefficients, at each observation."""

    def variance(self, root: Array) -> Array:
        """Its variance there, if the covariance of the coefficients is `root @ root.T`."""
