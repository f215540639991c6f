"""The training loop."""

import contextlib
import dataclasses
import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import optax
from etils import epath
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from unitjax.backend.runtime import choose_backend, pass_frames, release_free_memory
from unitjax.backend.sharding import device_mesh, local_positions, place
from unitjax.core.files import JsonObject
from unitjax.data.batching.pipeline import (
    Layout,
    Source,
    fingerprint,
    reading_ahead,
    steps_in,
    training_batches,
)
from unitjax.models.losses import Metrics
from unitjax.models.parameters import AbstractModel, Params
from unitjax.training import description
from unitjax.training.checkpoints import Saver, best_step, saved_steps
from unitjax.training.config import OptimizerConfig, TrainConfig
from unitjax.training.loss_scaling import INITIAL_SCALE
from unitjax.training.metrics import Callback, MetricsLog, sending_to_wandb
from unitjax.training.optimizer import Optimizer
from unitjax.training.preemption import StopRequests
from unitjax.training.progress import Progress, check_finite
from unitjax.training.run import Run
from unitjax.training.step import Evaluator, Objective, State, abstract_state, compile_update, shardings, to_devices
from unitjax.training.validation import HeldOut, Validator

log = logging.getLogger(__name__)


# The seed and the frames of an update decide the batches; the fingerprint of the data covers them.
MAY_CHANGE = {
    f"{group}.{field.name}"
    for group, options in (("train", TrainConfig), ("optimizer", OptimizerConfig))
    for field in dataclasses.fields(options)
} - {"train.seed", "optimizer.algorithm", "train.best_checkpoint_metric", "train.maximize_best_checkpoint_metric"}


@dataclasses.dataclass(frozen=True)
class Job:
    """What a task gives the trainer."""

    abstract_model: AbstractModel
    objective: Objective
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation]
    training: Sequence[Source]
    held_out: HeldOut
    manifest: JsonObject
    before_training: Callable[[], object]  # called on one host, once nothing can refuse the run
    initial_params: Params | None = None  # all or some; emptied once they are on the devices
    callbacks: Sequence[Callback] = ()
    prefetch: int = 4
    pass_scale: int = 1  # for a model that subsamples its input, or is narrow, and so is best in longer passes


@dataclasses.dataclass(frozen=True)
class Outcome:
    workdir: epath.Path
    step: int
    validation: Metrics  # empty if the last step was not validated
    best: epath.Path | None
    stopped_by: signal.Signals | None


def fit(job: Job, run: Run, config: TrainConfig, optimizer_config: OptimizerConfig) -> Outcome:
    """Trains from the run's latest checkpoint, or from the start, to `max_update` or a request to stop.

    Data that cannot be read stops it like a signal does: the step is saved, and only then is the error raised.
    """
    started = time.monotonic() - (run.saved["seconds"] if run.saved else 0)
    manifest = job.manifest | {"batches": fingerprint(job.training)}
    run.check_batches(manifest)
    mesh = device_mesh()
    last = min(config.max_update, steps_in(job.training, config.max_epoch or config.max_update))
    optimizer = Optimizer(optimizer_config, last, job.optimizer, config.encoder_freezing_updates)
    abstract = abstract_state(job.abstract_model.shapes, optimizer, mesh, sharded=config.fully_sharded)
    update = compile_update(job.objective, optimizer, abstract, scale_loss=choose_backend(config.precision).scales_loss)
    validate = Validator(job.held_out, Evaluator(job.objective, mesh, prefetch=job.prefetch), config, run.saved)
    validate.check_metric(abstract.params)
    seed = place(np.uint32(config.seed), mesh)
    layout = Layout(mesh.size, local_positions(mesh), config.update_freq, (pass_frames() or 0) * job.pass_scale)
    steps = range(run.step, run.step if validate.out_of_patience else max(last, run.step))
    step = run.step
    metrics: Metrics = {}
    compiled = set()
    stops = StopRequests(mesh)

    with contextlib.ExitStack() as stack:
        stack.enter_context(stops)
        saver = stack.enter_context(Saver(run.path, config.keep_interval_updates))
        if run.saved:
            state = saver.restore(run.step, abstract, run.saved.get("loss_scale", INITIAL_SCALE))
        else:
            state = _initial_state(job, optimizer, abstract, config.seed)
        _announce(state, steps, mesh.size)
        leader = jax.process_index() == 0
        record, listeners = stack.enter_context(MetricsLog(run.path, run.step)) if leader else None, []
        if record:
            described = description.write(run.path, run.step, manifest)
            listeners += [record.write, *job.callbacks]
            if config.wandb_project:
                listeners.append(stack.enter_context(sending_to_wandb(config.wandb_project, run.path, described)))
        bar = stack.enter_context(tqdm(total=steps.stop, initial=step, unit="update", disable=None if leader else True))
        if not bar.disable:
            stack.enter_context(_logs_above_bar())
        progress = Progress(job.objective, listeners, bar, started)
        profiler = stack.enter_context(contextlib.ExitStack())
        first_traced, last_traced = config.profile_steps or (0, 0)
        if leader:
            job.before_training()

        batches = training_batches(job.training, steps, layout, config.seed, job.prefetch)
        for batch in reading_ahead(batches, stops.note_data_error):
            step += 1
            if step == max(first_traced, steps.start + 1) <= last_traced:
                profiler.enter_context(jax.profiler.trace(str(run.path / "tensorboard")))
            stops.vote()
            state, stats = update(state, to_devices(batch, mesh), seed)
            if (shape := tuple(array.shape for array in batch.values())) not in compiled:
                compiled.add(shape)
                release_free_memory()
            saving = stops.agreed() or step % config.save_interval_updates == 0 or step == steps.stop
            progress.add(step, stats, line_due=saving or step % config.log_interval == 0)
            if step == last_traced:
                jax.block_until_ready(state)
                profiler.close()
            saver.raise_if_failed()
            if saving:
                progress.catch_up()
                metrics, rank = validate(state.params, stops), None
                if metrics:
                    check_finite(step, metrics["loss"], "validation loss")
                    progress.validation(metrics)
                    rank = validate.rank(metrics)
                if record:
                    record.flush()
                notes = {"seconds": progress.seconds, "validation": metrics} | validate.manifest()
                saver.save(step, state, manifest | notes, rank)
                if stops.settle() or validate.out_of_patience:
                    break
        if validate.out_of_patience:
            log.info("The last %d validations found no better %s.", config.patience, config.best_checkpoint_metric)
        if not steps:
            metrics = validate(state.params, stops)
    if stops.data_failed():
        log.warning("Step %d is saved. Once the data can be read, the same command goes on from there.", step)
        stops.raise_data_error()
    stopped_by = stops.stopping_signal() if step < steps.stop else None
    return Outcome(run.path, step, metrics, best_step(saved_steps(run.path)), stopped_by)


def _initial_state(job: Job, optimizer: Optimizer, abstract: State, seed: int) -> State:
    """Built by a compiled program, so that no device ever holds more than its share."""
    given = job.initial_params or {}
    params = jax.device_put(given, {name: abstract.params[name].sharding for name in given})
    given.clear()

    def initialize(params: Params, seed: jax.Array) -> State:
        return State.fresh(job.abstract_model.initialize(jax.random.key(seed)) | params, optimizer)

    return jax.jit(initialize, out_shardings=shardings(abstract), donate_argnums=0)(params, np.uint32(seed))


def _announce(state: State, steps: range, devices: int) -> None:
    size = sum(value.size for value in state.params.values())
    log.info("%.3g M parameters on %d %s device(s)", size / 1e6, devices, jax.default_backend())
    if steps.start:
        log.info("Resuming from step %d" if steps else "The run is already at step %d", steps.start)


@contextlib.contextmanager
def _logs_above_bar() -> Iterator[None]:
    ours = logging.getLogger("unitjax")
    with logging_redirect_tqdm([ours] if ours.handlers else []):
        yield
