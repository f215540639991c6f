"""The device mesh. It has one axis, over which the rows of a batch are dealt."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "data"
ROWS = PartitionSpec(AXIS)
EVERYWHERE = PartitionSpec()


def device_mesh() -> Mesh:
    devices = jax.devices()
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:  # GPU nodes, or several TPU slices
        return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))
    return jax.make_mesh((len(devices),), (AXIS,), axis_types=(AxisType.Auto,))


def local_mesh() -> Mesh:
    """A mesh of this host's devices only, for work in which the other hosts take no part."""
    return Mesh(np.array(jax.local_devices()), (AXIS,), axis_types=(AxisType.Auto,))


def from_every_host(number: int) -> list[int]:
    """What each process passed, in order. All of them must call this."""
    if jax.process_count() == 1:
        return [number]
    return multihost_utils.process_allgather(np.uint32(number)).tolist()


def local_positions(mesh: Mesh) -> tuple[int, ...]:
    """Where this host's devices stand in the mesh."""
    return tuple(i for i, device in enumerate(mesh.devices.flat) if device.process_index == jax.process_index())


def parameter_spec(shape: tuple[int, ...], devices: int) -> PartitionSpec:
    """Splits the longest axis that the devices divide. Vectors are too small to be worth gathering."""
    divisible = [axis for axis, size in enumerate(shape) if size % devices == 0]
    if len(shape) < 2 or not divisible:
        return EVERYWHERE
    return PartitionSpec(*[None] * max(divisible, key=shape.__getitem__), AXIS)


def place(tree: Any, mesh: Mesh, spec: PartitionSpec = EVERYWHERE) -> Any:
    """Puts arrays that every host holds whole on the devices."""

    def put(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)

    return jax.tree.map(lambda leaf: put(np.asarray(leaf)), tree)


def rows_are_spread() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return AXIS in mesh.auto_axes and mesh.size > 1


def keep_rows_spread(x: jax.Array) -> jax.Array:
    """Makes the compiler gather sharded weights instead of moving activations."""
    return jax.lax.with_sharding_constraint(x, ROWS) if rows_are_spread() else x


def on_own_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has each device run `function` on its rows, for kernels and loops that the compiler cannot split."""
    return jax.shard_map(function, in_specs=ROWS, out_specs=ROWS, check_vma=False) if rows_are_spread() else function


class AcrossRows:
    """Compiles `function(batch, *shared, **static)` so that each device runs it on its own rows of the batch.

    Every host passes the whole batch, and gets the whole result back as NumPy arrays.
    """

    def __init__(self, function: Callable[..., Any], mesh: Mesh, static: tuple[str, ...] = ()):
        def spread(batch: Any, shared: tuple[Any, ...], **settings: Any) -> Any:
            def local(batch: Any, shared: tuple[Any, ...]) -> Any:
                return function(batch, *shared, **settings)

            return jax.shard_map(local, mesh=mesh, in_specs=(ROWS, EVERYWHERE), out_specs=ROWS, check_vma=False)(
                batch, shared
            )

        self._mesh = mesh
        self.compiled = jax.jit(spread, static_argnames=static, out_shardings=NamedSharding(mesh, EVERYWHERE))

    def __call__(self, batch: Any, *shared: Any, **settings: Any) -> Any:
        return jax.device_get(self.compiled(place(batch, self._mesh, ROWS), shared, **settings))


def unstack(tree: Any, rows: int) -> list[Any]:
    """The first `rows` rows of a batch of results, each as a tree of its own."""
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]) for row in range(rows)]
