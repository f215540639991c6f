"""The losses of next units, edges, durations and turns, as sums and counts [B, C, H].

Axes: B rows, C channels, T frames, H output heads, of which head 0 predicts its own channel.
"""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from unitjax.data.batching.targets import TURN_SPANS
from unitjax.models.configs.dialogue import LossConfig
from unitjax.models.dialogue import Outputs, per_head
from unitjax.models.losses import Inputs, Metrics, Stats

_TARGETS = ("next", "edge", "change", "duration", "turn")


class DialogueLoss:
    """The loss in two steps: `sums` and `counts` for each row, then `objective` and `metrics` from their totals."""

    def __init__(self, config: LossConfig, channels: Sequence[str]):
        self._config, self._channels = config, channels
        main, cross = config.main_and_cross_weights
        self.heads = len(channels) if cross else 1
        weights = np.outer(config.channel_weights or [1.0] * len(channels), [main] + [cross] * (self.heads - 1))
        self._weights = (weights / weights.size).astype(np.float32)

    def counts(self, batch: Inputs) -> Stats:
        counts = {target: mask.sum(2) for target, mask in self._masks(batch).items()}
        if TURN_SPANS.keys() <= batch.keys():
            counts["turn"] = self._first_head(_turn_targets(batch)[1].sum((2, 3)))
        return counts

    def sums(self, outputs: Outputs, batch: Inputs) -> Stats:
        """The metric "change_nll" is that of a run's unit, given that the run before it has ended."""
        logits = outputs.frame_logits(batch["source"])
        nll, change_nll = _unit_nlls(logits, outputs.is_unit(batch["source"]), outputs.is_unit(batch["target"]))
        correct = logits.argmax(-1) == per_head(batch["target"], self.heads)
        frames = {"next_nll": nll, "next_accuracy": correct, "edge_nll": nll, "edge_accuracy": correct}
        frames["change_nll"] = change_nll
        if outputs.durations is not None:
            duration = per_head(batch["duration"], self.heads)
            frames["duration_mae"] = jnp.abs(outputs.durations - duration)
            frames["duration_accuracy"] = jnp.round(outputs.durations) == duration
        masks = self._masks(batch)
        sums = {name: jnp.where(masks[_target(name)], value, 0).sum(2) for name, value in frames.items()}
        if outputs.turns is not None:
            shares, known = _turn_targets(batch)
            turn_nll = jnp.where(known, optax.sigmoid_binary_cross_entropy(outputs.turns, shares), 0)
            sums["turn_nll"] = self._first_head(turn_nll.sum((2, 3)))
        return sums

    def log_probabilities(self, outputs: Outputs, batch: Inputs) -> Float[Array, "B C T H"]:
        """The log-probability of each frame's target unit."""
        masks = outputs.is_unit(batch["source"]), outputs.is_unit(batch["target"])
        return -_unit_nlls(outputs.frame_logits(batch["source"]), *masks)[0]

    def objective(self, sums: Stats, counts: Stats, step: Array | None = None) -> Float[Array, ""]:
        """The weighted mean, from sums and counts added over rows. It takes NumPy or JAX arrays."""
        config, frames = self._config, counts["next"].clip(1)
        means = {"next": sums["next_nll"] / frames}
        if config.predicts_stops:  # the two add up to the NLL of a frame
            means["edge"] = sums["change_nll"] / frames
            means["duration"] = means["next"] - means["edge"]
        else:
            means["edge"] = sums["edge_nll"] / counts["edge"].clip(1)
        if config.predicts_lengths:
            means["duration"] = sums["duration_mae"] / counts["duration"].clip(1)
        total = sum(weight * (self._weights * means[target]).sum() for target, weight in config.target_weights.items())
        if "turn_nll" in sums:
            total += config.turn_loss_weight * sums["turn_nll"].sum() / counts["turn"].sum().clip(1)
        return cast(Array, total)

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
        masks["change"] = batch["scored"] & (batch["target"] != batch["source"])
        return {target: per_head(mask, self.heads) for target, mask in masks.items()}

    def _first_head(self, x: Float[Array, "B C"]) -> Float[Array, "B C H"]:
        return jnp.pad(x[..., None], ((0, 0), (0, 0), (0, self.heads - 1)))


def _unit_nlls(logits: Array, present: Array, wanted: Array) -> tuple[Array, Array]:
    """The NLL of the wanted unit among all, and among those other than the present one."""
    own, others = jnp.where(wanted, logits, 0).sum(-1), jax.nn.logsumexp(jnp.where(present, -jnp.inf, logits), -1)
    staying = jnp.where(present.any(-1), jnp.where(present, logits, 0).sum(-1), -jnp.inf)
    return jnp.logaddexp(others, staying) - own, others - own


def _turn_targets(batch: Inputs) -> tuple[Array, Array]:
    """The share of speech in each span [B, C, T, spans], and where it is known."""
    shares = jnp.stack([batch[span] for span in TURN_SPANS], -1)
    return shares, batch["scored"][..., None] & (shares >= 0)


def _target(metric: str) -> str:
    """The frames that a sum is over: those of the target that its name starts with, or else all that are scored."""
    prefix = metric.partition("_")[0]
    return prefix if prefix in _TARGETS else "next"
