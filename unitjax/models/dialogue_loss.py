"""The dialogue losses, as sums and counts. Each is [row, channel, head]; head 0 predicts its own channel."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from unitjax.models.configs.dialogue import LossConfig
from unitjax.models.dialogue import Outputs
from unitjax.models.losses import Stats

_LOSSES = {"next": "next_nll", "edge": "edge_nll", "duration": "duration_mae"}


class DialogueLoss:
    def __init__(self, config: LossConfig, channels: Sequence[str]):
        self._config, self._channels = config, channels
        main, cross = config.main_and_cross_weights
        self.heads = len(channels) if cross else 1
        weights = np.outer(config.channel_weights or [1.0] * len(channels), [main] + [cross] * (self.heads - 1))
        self._weights = (weights / weights.size).astype(np.float32)

    def counts(self, batch: Mapping[str, Array]) -> Stats:
        return {target: mask.sum(2) for target, mask in self._masks(batch).items()}

    def sums(self, outputs: Outputs, batch: Mapping[str, Array]) -> Stats:
        nll = -self.log_probabilities(outputs, batch)
        correct = outputs.logits.argmax(-1) == self._per_head(batch["target"])
        frames = {"next_nll": nll, "next_accuracy": correct, "edge_nll": nll, "edge_accuracy": correct}
        if outputs.durations is not None:
            duration = self._per_head(batch["duration"])
            frames["duration_mae"] = jnp.abs(outputs.durations - duration)
            frames["duration_accuracy"] = jnp.round(outputs.durations) == duration
        masks = self._masks(batch)
        return {name: jnp.where(masks[_target(name)], value, 0).sum(2) for name, value in frames.items()}

    def log_probabilities(self, outputs: Outputs, batch: Mapping[str, Array]) -> Array:
        """Of each frame's unit, [row, channel, time, head]."""
        wanted = self._per_head(batch["target"])[..., None] == jnp.arange(outputs.logits.shape[-1])
        return jnp.where(wanted, outputs.logits, 0).sum(-1) - jax.nn.logsumexp(outputs.logits, -1)

    def objective(self, sums: Stats, counts: Stats, step: Any = None) -> Any:
        """The weighted mean, from sums and counts added over rows. It takes NumPy or JAX arrays."""
        return sum(
            weight * (self._weights * sums[_LOSSES[target]] / counts[target].clip(1)).sum()
            for target, weight in self._config.target_weights.items()
        )

    def metrics(self, sums: Stats, counts: Stats) -> dict[str, Any]:
        """Means over all channels, then for each one, from sums and counts added over rows."""

        def means(index: Any) -> dict[str, float]:
            totals = {name: (value[index].sum(), counts[_target(name)][index].sum()) for name, value in sums.items()}
            return {name: float(total / count) for name, (total, count) in sorted(totals.items()) if count}

        names = self._channels
        report: dict[str, Any] = means(np.s_[:, 0])
        report["frames"] = int(counts["next"][0, 0])
        report["channels"] = {name: means((index, 0)) for index, name in enumerate(names)}
        if self.heads > 1:
            report["cross_channel"] = {
                f"{name}-{names[(index + head) % len(names)]}": means((index, head))
                for index, name in enumerate(names)
                for head in range(1, self.heads)
            }
        return report

    def _masks(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        masks = {"next": batch["scored"], "edge": batch["edge"], "duration": batch["duration"] > 0}
        return {target: self._per_head(mask) for target, mask in masks.items()}

    def _per_head(self, x: Array) -> Array:
        return jnp.stack([jnp.roll(x, -head, axis=1) for head in range(self.heads)], -1)


def _target(metric: str) -> str:
    """The frames that a sum is over: those of the target that its name starts with, or else all that are scored."""
    prefix = metric.partition("_")[0]
    return prefix if prefix in _LOSSES else "next"
