"""Lets an operation with a tuned gradient take every JAX transformation.

`jax.custom_vjp`, which the fused kernels use too, rules out `jax.jvp`. Here the tangent is a primitive of its own:
transposed, as by `jax.grad`, it is the tuned gradient, and in any other use it is the tangent of a plain formula.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Operation = Callable[..., Array]

_tangent_p = Primitive("tangent")


def with_tuned_gradient(tuned: Operation, plain: Operation, *inputs: Array, constants: Any = ()) -> Array:
    """`tuned(*inputs, *constants)`, with its own `jax.grad` and all other derivatives of `plain`, which must equal it.

    Neither function may close over arrays. Those that have no derivative, such as lengths, go in `constants`.
    """

    def tangent(inputs: Any, constants: Any, saved: Any, d_inputs: Any) -> Array:
        return jax.jvp(lambda *x: plain(*x, *constants), inputs, d_inputs)[1]

    def plain_gradient(inputs: Any, constants: Any, saved: Any, d_output: Array) -> Any:
        return jax.vjp(lambda *x: plain(*x, *constants), *inputs)[1](d_output)

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        pullback_trees = []

        @jax.custom_jvp
        def forward(inputs: Any, constants: Any) -> tuple[Array, list[Array]]:
            output, pullback = jax.vjp(lambda *x: tuned(*x, *constants), *inputs)
            saved, tree = jax.tree.flatten(pullback)
            pullback_trees.append(tree)
            return output, saved

        @forward.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            output, saved = forward(*primals)
            return (output, saved), (tangent(primals[0], primals[1], saved, tangents[0]), [*map(_zero_tangent, saved)])

        def tuned_gradient(inputs: Any, constants: Any, saved: Any, d_output: Array) -> Any:
            return jax.tree.unflatten(pullback_trees[0], saved)(d_output)

        output, saved = forward(*primals)
        leaves, tree = jax.tree.flatten((*primals, saved, tangents[0]))
        rules = {"tangent": tangent, "gradient": _derived_from(tuned_gradient, plain_gradient)}
        return output, _tangent_p.bind(*leaves, tree=tree, output=jax.typeof(output), **rules)

    operation = jax.custom_jvp(lambda inputs, constants: tuned(*inputs, *constants))
    operation.defjvp(rule)
    return operation(inputs, constants)


def _derived_from(function: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the derivatives of `plain`."""
    derived = jax.custom_jvp(function)
    derived.defjvp(lambda primals, tangents: (derived(*primals), jax.jvp(plain, primals, tangents)[1]))
    return derived


def _zero_tangent(x: Array) -> Any:
    return ad.instantiate_zeros(ad.Zero(jax.typeof(x).to_tangent_aval()))


def _evaluate(*leaves: Any, tree: Any, tangent: Callable[..., Array], **_: Any) -> Array:
    return tangent(*jax.tree.unflatten(tree, leaves))


def _transpose(d_output: Any, *leaves: Any, tree: Any, gradient: Callable[..., Any], **_: Any) -> list[Any]:
    *known, d_inputs = jax.tree.unflatten(tree, leaves)
    gradients = gradient(*known, ad.instantiate_zeros(d_output))
    wanted = [each if ad.is_undefined_primal(x) else None for x, each in zip(d_inputs, gradients, strict=True)]
    return [None] * (len(leaves) - len(wanted)) + wanted


def _batch(leaves: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
    return jax.vmap(lambda *x: _evaluate(*x, **parameters), tuple(axes))(*leaves), 0


def _differentiate(leaves: Any, tangents: Any, **parameters: Any) -> tuple[Array, Array]:
    dense = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *x: _evaluate(*x, **parameters), tuple(leaves), dense)


_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *_, output, **__: output)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _differentiate
batching.primitive_batchers[_tangent_p] = _batch
