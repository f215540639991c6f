"""The learning-rate schedules, Adam and Muon, and how any Optax transformation is applied."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from unitjax.models.parameters import Params, in_encoder
from unitjax.training.config import OptimizerConfig

_MUON_MOMENTUM = 0.9
_ADAM_UPDATE_SIZE = 0.2  # the usual root mean square of Adam's updates (arXiv 2502.16982)


def learning_rate(config: OptimizerConfig, done: Array, max_update: int) -> Array:
    """The rate of the update that follows `done` updates."""
    peak, warmup = config.lr, config.warmup_updates
    remaining = max(max_update - warmup, 1)
    decay: optax.Schedule = {
        "inverse_sqrt": lambda since: peak * jnp.sqrt(max(warmup, 1) / jnp.maximum(since + warmup, 1)),
        "fixed": optax.constant_schedule(peak),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
        "polynomial_decay": optax.linear_schedule(peak, 0.0, remaining),
        "tri_stage": optax.exponential_decay(
            peak,
            config.decay_steps or max(remaining - config.hold_steps, 1),
            config.final_lr_scale,
            transition_begin=config.hold_steps,
            end_value=peak * config.final_lr_scale,
        ),
    }[config.lr_scheduler]
    rising = config.warmup_init_lr + (peak - config.warmup_init_lr) * done / max(warmup, 1)
    return jnp.where(done < warmup, rising, decay(done - warmup))


def adam(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    """fairseq's Adam, with decoupled weight decay. Its state is the two moments, and `update` is told the `step`."""
    first, second = config.adam_betas

    def initialize(params: optax.Params) -> dict[str, optax.Params]:
        return {"first": optax.tree.zeros_like(params), "second": optax.tree.zeros_like(params)}

    def update(gradients: optax.Updates, state: Any, params: Any = None, **extra: Any) -> tuple[optax.Updates, Any]:
        step = extra["step"]
        # fairseq adds epsilon before the bias correction and Optax after it.
        scaling = optax.scale_by_adam(first, second, config.adam_eps / jnp.sqrt(1 - second ** (step + 1.0)))
        directions, moments = scaling.update(gradients, optax.ScaleByAdamState(step, state["first"], state["second"]))
        rate = schedule(step)
        updates = jax.tree.map(lambda x, value: -rate * (x + config.weight_decay * value), directions, params)
        return updates, {"first": moments.mu, "second": moments.nu}

    return optax.GradientTransformationExtraArgs(initialize, update)


def muon(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Muon, which orthogonalises each update, for the blocks' matrices. Embeddings, heads and vectors get Adam."""

    def matrices(params: Any) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
        in_blocks = {name for name in params if "layers" in name.split(".") and name.endswith(".weight")}
        return {name: optax.contrib.MuonDimensionNumbers(1, 0) if name in in_blocks else None for name in params}

    return optax.contrib.muon(
        lambda step: config.muon_lr_scale * schedule(step),
        beta=_MUON_MOMENTUM,
        consistent_rms=_ADAM_UPDATE_SIZE,
        muon_weight_dimension_numbers=matrices,
        weight_decay=config.weight_decay,
        eps=config.adam_eps,
        adam_learning_rate=schedule,
        adam_b1=config.adam_betas[0],
        adam_b2=config.adam_betas[1],
        adam_weight_decay=config.weight_decay,
    )


def configured(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """The transformation that the config's `algorithm` names."""
    return (muon if config.algorithm == "muon" else adam)(config, schedule)


class Optimizer:
    """An Optax transformation, by default the `configured` one, behind the config's clipping and on its schedule."""

    def __init__(
        self,
        config: OptimizerConfig,
        max_update: int,
        build: Callable[[optax.Schedule], optax.GradientTransformation] | None = None,
        encoder_freezing_updates: int = 0,
    ):
        self._frozen_updates = encoder_freezing_updates
        self.schedule: optax.Schedule = lambda step: learning_rate(config, jnp.asarray(step), max_update)
        transformation = build(self.schedule) if build else configured(config, self.schedule)
        self._transformation, self._clip_norm = optax.with_extra_args_support(transformation), config.clip_norm

    def initialize(self, params: Params) -> optax.OptState:
        return self._transformation.init(params)

    def apply(
        self, params: Params, state: optax.OptState, gradients: Params, step: Array
    ) -> tuple[Any, optax.OptState, Array]:
        """The new parameters and state, and the gradient's norm before clipping."""
        gradients = self._without_frozen(gradients, step)
        norm = optax.tree.norm(gradients)
        if self._clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self._clip_norm / norm), gradients)
        updates, state = self._transformation.update(gradients, state, params, step=step)
        return optax.apply_updates(params, self._without_frozen(updates, step)), state, norm

    def _without_frozen(self, changes: Any, step: Array) -> Any:
        """Zeros for a frozen encoder. Its updates need them too, or weight decay would still shrink it."""
        frozen = in_encoder(changes) if self._frozen_updates else {}
        return changes | {name: jnp.where(step < self._frozen_updates, 0, x) for name, x in frozen.items()}
