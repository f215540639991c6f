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
    ReportingExamples,
    Source,
    fingerprint,
    reading_ahead,
    steps_in,
    training_batches,
)
from unitjax.models.losses import Metrics
from unitjax.models.parameters import AbstractModel, Params
from unitjax.training.checkpoints import Saver, best_step, saved_steps
from unitjax.training.config import OptimizerConfig, TrainConfig
from unitjax.training.loss_scaling import INITIAL_SCALE
from unitjax.training.metrics import MetricsLog
from unitjax.training.optimizer import Optimizer
from unitjax.training.preemption import StopRequests
from unitjax.training.progress import Progress, check_finite
from unitjax.training.run import Run
from unitjax.training.step import Evaluator, Objective, State, abstract_state, compile_update, shardings, to_devices

log = logging.getLogger(__name__)


# The seed and the frames of an update decide the batches; the fingerprint of the data covers them.
MAY_CHANGE = {
    f"{group}.{field.name}"
    for group, options in (("train", TrainConfig), ("optimizer", OptimizerConfig))
    for field in dataclasses.fields(options)
} - {"train.seed", "optimizer.algorithm"}


@dataclasses.dataclass(frozen=True)
class Job:
    """What a task gives the trainer."""

    abstract_model: AbstractModel
    objective: Objective
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation]
    training: Sequence[Source]
    validation: Source | None
    manifest: JsonObject
    before_training: Callable[[], object]  # called on one host, once nothing can refuse the run
    initial_params: Params | None = None  # emptied once they are on the devices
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
    optimizer = Optimizer(optimizer_config, last, job.optimizer)
    abstract = abstract_state(job.abstract_model.shapes, optimizer, mesh, sharded=config.fully_sharded)
    update = compile_update(job.objective, optimizer, abstract, scale_loss=choose_backend(config.precision).scales_loss)
    evaluate, seed = Evaluator(job.objective, mesh, prefetch=job.prefetch), place(np.uint32(config.seed), mesh)
    layout = Layout(mesh.size, local_positions(mesh), config.update_freq, (pass_frames() or 0) * job.pass_scale)
    steps = range(run.step, max(last, run.step))
    step = run.step
    metrics: Metrics = {}
    compiled = set()
    stops = StopRequests(mesh)

    def validate(params: Params) -> Metrics:
        if not job.validation:
            return {}
        source = Source(ReportingExamples(job.validation.examples, stops.note_data_error), job.validation.plan)
        scores = evaluate(params, source, stops.poll)  # a preempted machine has no time to validate
        stops.settle()
        return {} if stops.data_failed() else scores

    with contextlib.ExitStack() as stack:
        stack.enter_context(stops)
        saver = stack.enter_context(Saver(run.path, config.keep_interval_updates))
        if run.saved:
            state = saver.restore(run.step, abstract, run.saved.get("loss_scale", INITIAL_SCALE))
        else:
            state = _initial_state(job, optimizer, abstract, config.seed)
        _announce(state, steps, mesh.size)
        leader = jax.process_index() == 0
        record = stack.enter_context(MetricsLog(run.path, run.step)) if leader else None
        bar = stack.enter_context(tqdm(total=steps.stop, initial=step, unit="update", disable=None if leader else True))
        if not bar.disable:
            stack.enter_context(_logs_above_bar())
        progress = Progress(job.objective, record, bar, started)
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
                metrics = validate(state.params)
                if metrics:
                    check_finite(step, metrics["loss"], "validation loss")
                    progress.validation(metrics)
                if record:
                    record.flush()
                saver.save(step, state, manifest | {"seconds": progress.seconds}, metrics.get("loss"))
                if stops.settle():
                    break
        if not steps:
            metrics = validate(state.params)
    if stops.data_failed():
        log.warning("Step %d is saved. Once the data can be read, the same command goes on from there.", step)
        stops.raise_data_error()
    stopped_by = stops.stopping_signal() if step < steps.stop else None
    return Outcome(run.path, step, metrics, best_step(saved_steps(run.path)), stopped_by)


def _initial_state(job: Job, optimizer: Optimizer, abstract: State, seed: int) -> State:
    """Built by a compiled program, so that no device ever holds more than its share."""
    if job.initial_params is not None:
        params = jax.device_put(job.initial_params, shardings(abstract.params))
        job.initial_params.clear()
        return jax.jit(State.fresh, out_shardings=shardings(abstract), donate_argnums=0, static_argnums=1)(
            params, optimizer
        )

    def initialize(seed: jax.Array) -> State:
        return State.fresh(job.abstract_model.initialize(jax.random.key(seed)), optimizer)

    return jax.jit(initialize, out_shardings=shardings(abstract))(np.uint32(seed))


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
