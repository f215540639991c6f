"""A model as a flat dict of named arrays, which is what optimizers, checkpoints and compiled calls handle."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from unitjax.core.errors import UserError
from unitjax.models.layers.linear import Linear

Params = dict[str, Any]  # NumPy arrays, JAX arrays or only their shapes, by dotted name


def parameters(model: nnx.Module) -> Params:
    leaves = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): variable.get_value() for path, variable in leaves}


def in_encoder(params: Params) -> Params:
    return {name: value for name, value in params.items() if name.startswith("encoder.")}


class AbstractModel[Model: nnx.Module]:
    """A model's structure and the shapes of its parameters, with no memory behind them."""

    def __init__(self, build: Callable[[nnx.Rngs], Model]):
        self._build = build
        abstract = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
        self.shapes = parameters(abstract)
        self._rounded = {
            ".".join(map(str, (*path, "weight"))): module.backend.dtype
            for path, module in nnx.iter_graph(abstract)
            if isinstance(module, Linear)
        }
        self._graph, state = nnx.split(abstract)
        self._structure = jax.tree.structure(state)

    def initialize(self, key: jax.Array) -> Params:
        return parameters(self._build(nnx.Rngs(key)))

    def bind(self, params: Params) -> Model:
        """The model with these parameters in it."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self.shapes]))

    def for_inference(self, params: Params) -> Params:
        """Rounds each linear layer's weight to the type that the layer computes in: once, instead of at every use."""
        return params | {name: params[name].astype(dtype) for name, dtype in self._rounded.items()}

    def check(self, params: Params, origin: object) -> None:
        """Refuses parameters whose names or shapes are not the model's."""
        for name in sorted({*self.shapes, *params}):
            needed, found = (str(side[name].shape) if name in side else "absent" for side in (self.shapes, params))
            if needed != found:
                raise UserError(f"{origin} does not fit the model: {name} is {found} there and {needed} here.")
