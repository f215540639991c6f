"""Adam and its learning-rate schedules."""

import jax.numpy as jnp
import optax
from jax import Array

from unitjax.models.parameters import Params
from unitjax.training.config import OptimizerConfig

Moments = dict[str, Params]


def learning_rate(config: OptimizerConfig, done: Array, max_update: int) -> Array:
    """The rate of the update that follows `done` updates."""
    peak, warmup = config.lr, config.warmup_updates
    remaining = max(max_update - warmup, 1)
    decay: optax.Schedule = {
        "inverse_sqrt": lambda since: peak * jnp.sqrt(max(warmup, 1) / jnp.maximum(since + warmup, 1)),
        "fixed": optax.constant_schedule(peak),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
        "polynomial_decay": optax.linear_schedule(peak, 0.0, remaining),
        "tri_stage": optax.exponential_decay(peak, remaining, 0.01),  # fairseq's, with no time at the peak
    }[config.lr_scheduler]
    rising = config.warmup_init_lr + (peak - config.warmup_init_lr) * done / max(warmup, 1)
    return jnp.where(done < warmup, rising, decay(done - warmup))


def zero_moments(params: Params) -> Moments:
    return {"first": optax.tree.zeros_like(params), "second": optax.tree.zeros_like(params)}


def apply_gradients(
    config: OptimizerConfig, params: Params, moments: Moments, gradients: Params, done: Array, rate: Array
) -> tuple[Params, Moments, Array]:
    """The new parameters and moments, and the gradient's norm before clipping."""
    norm = optax.tree.norm(gradients)
    if config.clip_norm:
        gradients = optax.tree.scale(jnp.minimum(1, config.clip_norm / norm), gradients)
    first, second = config.adam_betas
    # fairseq adds epsilon before the bias correction and Optax after it.
    adam = optax.scale_by_adam(first, second, config.adam_eps / jnp.sqrt(1 - second ** (done + 1.0)))
    directions, state = adam.update(gradients, optax.ScaleByAdamState(done, moments["first"], moments["second"]))
    params = {name: value - rate * (directions[name] + config.weight_decay * value) for name, value in params.items()}
    return params, {"first": state.mu, "second": state.nu}, norm
