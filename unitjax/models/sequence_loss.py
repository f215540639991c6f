"""The loss of an encoder-decoder and of its auxiliary tasks, as sums and counts for each row."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from unitjax.data.formats.dictionary import BOS, PAD
from unitjax.data.formats.multitask import AuxiliaryTask
from unitjax.models.configs.transformer import LossConfig
from unitjax.models.losses import Stats, cross_entropy, ctc, ctc_errors

_MAIN = ""  # no task has this name


class SequenceLoss:
    def __init__(self, config: LossConfig, tasks: Mapping[str, AuxiliaryTask]):
        self._config, self._tasks = config, tasks

    def counts(self, batch: Mapping[str, Array]) -> Stats:
        counts = {
            name: (batch[f"{name}.target"] != PAD).sum((1, 2)) for name in self._tasks if f"{name}.target" in batch
        }
        return counts | {_MAIN: self._scored(batch).sum((1, 2))}

    def sums(self, logits: Array, auxiliary: Mapping[str, Any], batch: Mapping[str, Array], training: bool) -> Stats:
        sums = {_MAIN: _token_sums(logits, batch["target"], self._scored(batch), self._config.label_smoothing)}
        for name, (own_logits, frames) in auxiliary.items():
            task, target = self._tasks[name], batch[f"{name}.target"]
            if task.decoder_type == "transformer":
                sums[name] = _token_sums(own_logits, target, target != PAD, task.label_smoothing)
                continue
            inputs = (own_logits[:, 0], frames, target[:, 0], (target != PAD).sum((1, 2)), BOS)
            loss, fits = ctc(*inputs)
            sums[name] = {"loss": loss, "unalignable": jnp.int32(~fits)}
            if not training:
                sums[name]["error_rate"] = 100 * ctc_errors(*inputs)
        return sums

    def objective(self, sums: Stats, counts: Stats, step: Any = None) -> Any:
        """Validation takes the main loss alone, which stays comparable while the other weights decay."""
        tasks = {} if step is None else self._tasks
        others = sum(task.weight(step) * sums[name]["loss"] for name, task in tasks.items())
        return (sums[_MAIN]["loss"] + others) / counts[_MAIN].clip(1)

    def metrics(self, sums: Stats, counts: Stats) -> dict[str, Any]:
        means = {
            name: {
                key: int(total) if key == "unalignable" else float(total / max(counts[name], 1))
                for key, total in own.items()
            }
            for name, own in sums.items()
        }
        main = means.pop(_MAIN)
        report = {"nll": main["nll"], "accuracy": main["accuracy"], "frames": int(counts[_MAIN])}
        return report | ({"auxiliary": means} if means else {})

    def _scored(self, batch: Mapping[str, Array]) -> Array:
        return (batch["target"] != PAD) & (jnp.arange(batch["target"].shape[-1]) >= self._config.ignore_prefix_size)


def _token_sums(logits: Array, target: Array, scored: Array, smoothing: float) -> Stats:
    values = zip(("loss", "nll", "accuracy"), cross_entropy(logits, target, smoothing), strict=True)
    return {name: jnp.where(scored, value, 0).sum((1, 2)) for name, value in values}
