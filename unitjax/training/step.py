"""The compiled programs of training: one update, and the statistics of one validation batch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from unitjax.backend.sharding import AXIS, EVERYWHERE, local_positions, parameter_spec
from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.pipeline import Layout, Source, evaluation_batches
from unitjax.models.layers.dropout import DropoutRng
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import Params
from unitjax.training.loss_scaling import INITIAL_SCALE, scaled_gradients
from unitjax.training.optimizer import Optimizer

BATCH = PartitionSpec(None, AXIS)  # [pass, row, ...]


class Objective(Protocol):
    """A task's loss as sums and counts, so that it does not depend on how an update is split."""

    def counts(self, batch: Inputs) -> Stats:
        """For each row, the numbers that its sums are divided by."""

    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        """For each row, the sums of its losses and metrics."""

    def loss(self, sums: Stats, counts: Stats, step: Any = None) -> Any:
        """The loss from totals over rows, after `step` updates or else in validation. It must be linear in the sums."""

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        """The numbers to log, from totals over rows. "frames" is taken as the amount of work."""


class State(NamedTuple):
    """All that an update changes."""

    step: Array
    params: Params
    optimizer: optax.OptState
    loss_scale: Array  # used only in float16

    @classmethod
    def fresh(cls, params: Params, optimizer: Optimizer) -> "State":
        return cls(jnp.zeros((), jnp.int32), params, optimizer.initialize(params), jnp.float32(INITIAL_SCALE))


def abstract_state(shapes: Params, optimizer: Optimizer, mesh: Mesh | AbstractMesh, *, sharded: bool) -> State:
    """The shape and sharding of everything that training keeps."""

    def with_sharding(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = parameter_spec(leaf.shape, mesh.size) if sharded else EVERYWHERE
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(with_sharding, jax.eval_shape(lambda params: State.fresh(params, optimizer), shapes))


def shardings(abstract: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)


def compile_update(
    objective: Objective, optimizer: Optimizer, abstract: State, *, scale_loss: bool = False
) -> Callable[[State, Inputs, Array], tuple[State, Stats]]:
    """`update(state, batch, seed)` gives the next state and the update's statistics, and consumes the old state."""
    mesh = abstract.step.sharding.mesh  # type: ignore[attr-defined]

    def update(state: State, batch: Inputs, seed: Array) -> tuple[State, Stats]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        counts = _add_rows(_add_rows(jax.vmap(objective.counts)(batch)))

        def gradients_and_sums(scale: Array | float) -> tuple[Params, Stats]:
            def loss(params: Params, part: Inputs) -> tuple[Array, Stats]:
                sums = _add_rows(objective.sums(params, part, DropoutRng.for_rows(key, part["row"])))
                return scale * objective.loss(sums, counts, state.step), sums

            def accumulate(total: Params, part: Inputs) -> tuple[Params, Stats]:
                with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                    gradients, sums = jax.grad(loss, has_aux=True)(state.params, part)
                gradients = jax.lax.with_sharding_constraint(gradients, shardings(abstract.params))
                return optax.tree.add(total, gradients), sums

            return jax.lax.scan(accumulate, optax.tree.zeros_like(state.params), batch)

        if scale_loss:
            gradients, sums, scale = scaled_gradients(gradients_and_sums, state.loss_scale, state.step)
        else:
            (gradients, sums), scale = gradients_and_sums(1), state.loss_scale
        sums, rate = _add_rows(sums), optimizer.schedule(state.step)
        params, optimizer_state, norm = optimizer.apply(state.params, state.optimizer, gradients, state.step)
        total = objective.loss(sums, counts, state.step)
        stats = {"loss": total, "grad_norm": norm, "lr": rate, "sums": sums, "counts": counts}
        return State(state.step + 1, params, optimizer_state, scale), stats

    return jax.jit(update, donate_argnums=0, out_shardings=(shardings(abstract), NamedSharding(mesh, EVERYWHERE)))


class Evaluator:
    """Counts every example of a source once, on all devices."""

    def __init__(self, objective: Objective, mesh: Mesh, sums: Callable[..., Stats] | None = None, prefetch: int = 4):
        """`sums` takes the place of the objective's own, as for an ensemble."""
        self._objective, self._mesh, self._prefetch = objective, mesh, prefetch

        @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, EVERYWHERE))
        def statistics(params: PyTree, batch: Inputs) -> tuple[Stats, Stats]:
            part = {name: array[0] for name, array in batch.items()}
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return _add_rows(((sums or objective.sums)(params, part, None), objective.counts(part)))

        self.statistics = statistics

    def __call__(self, params: PyTree, source: Source, abandon: Callable[[], object] = bool) -> Metrics:
        """The loss and the metrics, or nothing if `abandon` says so before some batch."""
        results: list[tuple[Stats, Stats]] = []
        for batch in evaluation_batches(source, Layout(self._mesh.size, local_positions(self._mesh)), self._prefetch):
            if abandon():
                return {}
            results.append(self.statistics(params, to_devices(batch, self._mesh)))
            if len(results) > 1:  # one batch behind, so that the devices stay busy and memory stays flat
                results[:-1] = [add_up(results[:-1])]
        sums, counts = add_up(results)
        return {"loss": float(self._objective.loss(sums, counts)), **self._objective.metrics(sums, counts)}

    def metric_names(self, params: PyTree, source: Source) -> list[str]:
        """The names of the numbers that a call gives, found without running the model."""
        batch = next(iter(evaluation_batches(source, Layout(self._mesh.size, local_positions(self._mesh)), 0)))
        shapes = self.statistics.eval_shape(params, to_devices(batch, self._mesh))
        metrics = self._objective.metrics(*jax.tree.map(lambda x: np.ones(x.shape), shapes))
        return ["loss", *(name for name, value in metrics.items() if isinstance(value, float))]


def to_devices(batch: Arrays, mesh: Mesh) -> Inputs:
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BATCH), batch)


def add_up(statistics: Iterable[PyTree]) -> PyTree:
    """Fetches trees of statistics and adds them in double precision."""
    return jax.tree.map(lambda *values: np.sum(values, 0, np.float64), *jax.device_get(list(statistics)))


def _add_rows(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sum(0), tree)
