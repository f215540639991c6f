"""dGSLM's next-unit, edge and duration losses, as sums and counts [B, C, H].

Axes: B rows, C channels, T frames, H output heads, of which head 0 predicts its own channel.
"""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from unitjax.models.configs.dialogue import LossConfig
from unitjax.models.dialogue import Outputs
from unitjax.models.losses import Inputs, Metrics, Stats

_LOSSES = {"next": "next_nll", "edge": "edge_nll", "duration": "duration_mae"}


class DialogueLoss:
    """The loss in two steps: `sums` and `counts` for each row, then `objective` and `metrics` from their totals."""

    def __init__(self, config: LossConfig, channels: Sequence[str]):
        self._config, self._channels = config, channels
        main, cross = config.main_and_cross_weights
        self.heads = len(channels) if cross else 1
        weights = np.outer(config.channel_weights or [1.0] * len(channels), [main] + [cross] * (self.heads - 1))
        self._weights = (weights / weights.size).astype(np.float32)

    def counts(self, batch: Inputs) -> Stats:
        return {target: mask.sum(2) for target, mask in self._masks(batch).items()}

    def sums(self, outputs: Outputs, batch: Inputs) -> Stats:
        nll = -self.log_probabilities(outputs, batch)
        correct = outputs.logits.argmax(-1) == self._per_head(batch["target"])
        frames = {"next_nll": nll, "next_accuracy": correct, "edge_nll": nll, "edge_accuracy": correct}
        if outputs.durations is not None:
            duration = self._per_head(batch["duration"])
            frames["duration_mae"] = jnp.abs(outputs.durations - duration)
            frames["duration_accuracy"] = jnp.round(outputs.durations) == duration
        masks = self._masks(batch)
        return {name: jnp.where(masks[_target(name)], value, 0).sum(2) for name, value in frames.items()}

    def log_probabilities(self, outputs: Outputs, batch: Inputs) -> Float[Array, "B C T H"]:
        """The log-probability of each frame's target unit."""
        wanted = self._per_head(batch["target"])[..., None] == jnp.arange(outputs.logits.shape[-1])
        return jnp.where(wanted, outputs.logits, 0).sum(-1) - jax.nn.logsumexp(outputs.logits, -1)

    def objective(self, sums: Stats, counts: Stats, step: Array | None = None) -> Float[Array, ""]:
        """The weighted mean, from sums and counts added over rows. It takes NumPy or JAX arrays."""
        terms = (
            weight * (self._weights * sums[_LOSSES[target]] / counts[target].clip(1)).sum()
            for target, weight in self._config.target_weights.items()
        )
        return cast(Array, sum(terms))

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        """Means over all channels, then for each one, from sums and counts added over rows."""

        def means(index: tuple[int | slice, int]) -> dict[str, float]:
            totals = {name: (value[index].sum(), counts[_target(name)][index].sum()) for name, value in sums.items()}
            return {name: float(total / count) for name, (total, count) in sorted(totals.items()) if count}

        names = self._channels
        report: Metrics = means(np.s_[:, 0])
        report["frames"] = int(counts["next"][0, 0])
        report["channels"] = {name: means((index, 0)) for index, name in enumerate(names)}
        if self.heads > 1:
            report["cross_channel"] = {
                f"{name}-{names[(index + head) % len(names)]}": means((index, head))
                for index, name in enumerate(names)
                for head in range(1, self.heads)
            }
        return report

    def _masks(self, batch: Inputs) -> dict[str, Array]:
        masks = {"next": batch["scored"], "edge": batch["edge"], "duration": batch["duration"] > 0}
        return {target: self._per_head(mask) for target, mask in masks.items()}

    def _per_head(self, x: Shaped[Array, "B C T"]) -> Shaped[Array, "B C T H"]:
        return jnp.stack([jnp.roll(x, -head, axis=1) for head in range(self.heads)], -1)


def _target(metric: str) -> str:
    """The frames that a sum is over: those of the target that its name starts with, or else all that are scored."""
    prefix = metric.partition("_")[0]
    return prefix if prefix in _LOSSES else "next"
