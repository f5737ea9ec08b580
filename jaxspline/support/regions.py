"""Regions of a program that keep a property through every transformation.

JAX batches, differentiates and lowers a function long after any Python context around it has
closed. A region is therefore a primitive: each transformation moves inside it, and the result is
again one region. float64.py and loops.py define the kinds.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxspline.support.types import EitherArray, PyTree

# A function from arrays to a list of arrays.
Flat = Callable[..., list[Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits:
    """A 64-bit array as pairs of integers, which a program outside x64 mode passes on unrounded."""

    pairs: Array | np.ndarray
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @staticmethod
    def packed(tree: object) -> PyTree:
        def pack(leaf: EitherArray) -> object:
            if not isinstance(getattr(leaf, "dtype", None), np.dtype) or leaf.dtype.itemsize != 8:
                return leaf
            if isinstance(leaf, jax.Array):
                return Bits(lax.bitcast_convert_type(leaf, np.uint32), leaf.dtype)
            return Bits(np.ascontiguousarray(np.expand_dims(leaf, -1)).view(np.uint32), leaf.dtype)

        return jax.tree.map(pack, tree)

    @staticmethod
    def unpacked(tree: object) -> PyTree:
        def unpack(leaf: object) -> object:
            return (
                lax.bitcast_convert_type(leaf.pairs, leaf.dtype) if isinstance(leaf, Bits) else leaf
            )

        return jax.tree.map(unpack, tree, is_leaf=lambda leaf: isinstance(leaf, Bits))


class Region(NamedTuple):
    """A kind of region."""

    # Is in force whenever the region's contents are traced or lowered.
    scope: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # Given the contents and their operands, each computes the results in a way of its own.
    on_cpu: Callable[..., list[Array]] | None = None
    elsewhere: Callable[..., list[Array]] | None = None
    # Whether contents with this jaxpr can be such a region. If not, they stay plain.
    accepts: Callable[[core.Jaxpr], bool] = lambda jaxpr: True
    # Whether derivatives are computed in the same pass as values, which rules out reverse mode.
    fused: bool = False
    # Whether `vmap` adds a last axis, and only to the results that differ along it.
    lanes: bool = False
    # Whether derivatives reuse what the values left, and do not compute it again.
    residuals: bool = False

    def run[Result](
        self,
        function: Callable[..., Result],
        *arguments: object,
        whole: Callable[..., Result] | None = None,
        on_gpu: Callable[..., Result] | None = None,
    ) -> Result:
        """Compute `function(*arguments)` as a region of this kind.

        Args:
            whole: if the function uses residuals, which have no derivatives, one that gives the
                same results without them. Neither may then close over traced values.
            on_gpu: one that stands in for it off the CPU, and is not traced until it is lowered
                there. It must not close over traced values either.
        """
        structure = jax.tree.structure(arguments)

        def flat(own: Callable[..., Result], *operands: Array) -> list[Array]:
            return jax.tree.leaves(own(*jax.tree.unflatten(structure, operands[len(passed) :])))

        with self.scope():
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
            # A constant in float64 could not be an operand outside a scope that allows it.
            passed = [i for i, own in enumerate(closed.consts) if self.lanes or _is_tracer(own)]
            kept = [None if i in passed else own for i, own in enumerate(closed.consts)]

            @jax.jit
            def contents(*operands: Array) -> list[Array]:
                consts = _replaced(kept, passed, operands[: len(passed)])
                return jax.core.eval_jaxpr(jaxpr, consts, *operands[len(passed) :])

            jaxpr = closed.jaxpr
            operands = [*(closed.consts[i] for i in passed), *jax.tree.leaves(arguments)]
            contents.trace(*operands)  # now, while any `shard_map` is in force
        if self.accepts(jaxpr):
            ways = _Ways(contents, *(own and partial(flat, own) for own in (whole, on_gpu)))
            types = tuple(closed.out_avals)
            results = _region.bind(*operands, ways=ways, types=types, kind=self)
        else:
            results = contents(*operands)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Ways(NamedTuple):
    """The flat forms of the functions that were given to `Region.run`."""

    contents: Flat
    whole: Flat | None
    on_gpu: Flat | None

    def run(
        self, kind: Region, transform: Callable[[Flat], Callable[..., PyTree]], *arguments: object
    ) -> PyTree:
        """Compute a new region, in which each of them is transformed alike."""
        whole, on_gpu = (own and transform(own) for own in self[1:])
        return kind.run(transform(self.contents), *arguments, whole=whole, on_gpu=on_gpu)


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _replaced(
    items: Sequence[PyTree], places: Sequence[int], new: Sequence[PyTree]
) -> list[PyTree]:
    own = dict(zip(places, new, strict=True))
    return [own.get(place, item) for place, item in enumerate(items)]


def _evaluate(*operands: Array, ways: _Ways, kind: Region, **_: object) -> list[Array]:
    with kind.scope():
        return ways.contents(*operands)


def _lowering(cpu: bool) -> Callable[..., Sequence[ir.Value]]:
    def lower(
        context: mlir.LoweringRuleContext,
        *operands: ir.Value,
        ways: _Ways,
        kind: Region,
        **_: object,
    ) -> Sequence[ir.Value]:
        def function(*operands: Array) -> list[Array]:
            contents = ways.contents if cpu else ways.on_gpu or ways.contents
            way = kind.on_cpu if cpu else kind.elsewhere
            return way(contents, *operands) if way else contents(*operands)

        with kind.scope():
            # `jax.export` passes sizes and the platform as integers of the default width.
            width = ir.IntegerType.get_signless(8 * jax.dtypes.canonicalize_dtype(int).itemsize)
            scalar = ir.RankedTensorType.get([], width)
            sizes = [stablehlo.convert(scalar, own) for own in context.dim_var_values]
            context = context.replace(dim_var_values=sizes)
            return mlir.lower_fun(function, multiple_results=True)(context, *operands)

    return lower


def _jvp(
    operands: Sequence[Array],
    tangents: Sequence[Any],
    *,
    ways: _Ways,
    kind: Region,
    types: Sequence[jax.core.ShapedArray],
) -> tuple[list[Array], list[Array | ad.Zero]]:
    places = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    tangents, moving = [tangents[i] for i in places], list[int]()
    # The first trace finds which results have tangents at all.
    probe, probed = jax.custom_jvp(lambda results: results), False

    def note_moving(results: PyTree, changes: PyTree) -> tuple[list[Array], list[Array]]:
        if not probed:
            moving[:] = [i for i, own in enumerate(changes[0]) if not isinstance(own, SymbolicZero)]
        return results[0], changes[0]

    probe.defjvp(note_moving, symbolic_zeros=True)

    def of_moving(function: Flat, operands: Sequence[Array], *own: Array) -> list[Array]:
        results = function(*_replaced(operands, places, own))
        return results if probed else probe(results)

    def both(
        function: Flat, operands: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        primals = [operands[i] for i in places]
        values, changes = jax.jvp(partial(of_moving, function, operands), primals, list(tangents))
        return values, [changes[i] for i in moving]

    def linearize() -> tuple[list[Array], PyTree]:
        function = partial(of_moving, smooth.contents, operands)
        values, linear = jax.linearize(function, *(operands[i] for i in places))
        return values, Bits.packed(jax.tree.map(jnp.asarray, linear))

    def apply(linear: PyTree, _: object, tangents: Sequence[Array]) -> list[Array]:
        changes = Bits.unpacked(linear)(*tangents)
        return [changes[i] for i in moving]

    def changes_of(function: Flat) -> Flat:
        return lambda *given: both(function, *given[-2:])[1]

    smooth = _Ways(ways.whole or ways.contents, None, ways.on_gpu)
    if kind.fused:
        values, changes = smooth.run(kind, lambda own: partial(both, own), operands, tangents)
    elif kind.residuals:
        values, linear = kind.run(linearize)
        changes = kind.run(apply, linear, operands, tangents, whole=changes_of(smooth.contents))
    else:
        values = _region.bind(*operands, ways=ways, types=types, kind=kind)
        changes = smooth.run(kind, changes_of, operands, tangents)
    probed = True
    return values, _replaced([ad.Zero(own.to_tangent_aval()) for own in types], moving, changes)


def _transpose(
    cotangents: Sequence[Array | ad.Zero],
    *operands: Array | ad.UndefinedPrimal,
    ways: _Ways,
    kind: Region,
    **_: object,
) -> list[Array | None]:
    places = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    zeros = [ad.Zero(operands[i].aval) for i in places]
    # An unused result may have infinite derivatives, so it must not meet a cotangent of zeros.
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def pull_back(function: Flat, known: list[Array], cotangents: list[Array]) -> Sequence[Array]:
        def used_results(*linear: Array) -> list[Array]:
            results = function(*_replaced(known, places, linear))
            return [results[i] for i in used]

        return jax.linear_transpose(used_results, *map(ad.instantiate_zeros, zeros))(cotangents)

    given = _replaced(operands, places, [None] * len(places)), [cotangents[i] for i in used]
    pulled = ways.run(kind, lambda own: partial(pull_back, own), *given)
    return _replaced([None] * len(operands), places, pulled)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    ways: _Ways,
    kind: Region,
    types: Sequence[jax.core.ShapedArray],
) -> tuple[list[Array], list[int | None]]:
    if not kind.lanes:
        return ways.run(kind, partial(jax.vmap, in_axes=tuple(axes)), *operands), [0] * len(types)
    pairs = zip(operands, axes, strict=True)
    operands = [own if axis is None else jnp.moveaxis(own, axis, -1) for own, axis in pairs]
    in_axes = [None if axis is None else -1 for axis in axes]
    out_axes: list[int | None] = [None] * len(types)
    probe = jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def note_axes(
        size: int, batched: list[list[bool]], results: list[Array]
    ) -> tuple[list[Array], list[bool]]:
        out_axes[:] = [-1 if varies else None for varies in batched[0]]
        return results, batched[0]

    jax.eval_shape(jax.vmap(lambda *own: probe(ways.contents(*own)), in_axes), *operands)

    def on_gpu(*operands: Array) -> list[Array]:
        """Its results may seem to differ between lanes where those of the contents do not."""
        assert ways.on_gpu
        results = jax.vmap(ways.on_gpu, in_axes, -1)(*operands)
        return [own if axis else own[..., 0] for own, axis in zip(results, out_axes, strict=True)]

    mapped = jax.vmap(ways.contents, in_axes, out_axes)
    results = kind.run(mapped, *operands, on_gpu=ways.on_gpu and on_gpu)
    return results, [axis and own.ndim - 1 for own, axis in zip(results, out_axes, strict=True)]


_region = core.Primitive("jaxspline_region")
_region.multiple_results = True
_region.def_impl(_evaluate)
_region.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_region, _lowering(cpu=False))
mlir.register_lowering(_region, _lowering(cpu=True), platform="cpu")
ad.primitive_jvps[_region] = _jvp
ad.primitive_transposes[_region] = _transpose
batching.primitive_batchers[_region] = _batch
