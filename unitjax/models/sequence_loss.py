"""The loss of an encoder-decoder and of its auxiliary tasks, as sums and counts for each row."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from unitjax.data.formats.dictionary import BOS, PAD
from unitjax.data.formats.multitask import AuxiliaryTask
from unitjax.models.configs.transformer import LossConfig
from unitjax.models.encoder_decoder import AuxiliaryOutputs
from unitjax.models.losses import Inputs, Metrics, Stats, cross_entropy, ctc, ctc_errors

_MAIN = ""  # no task has this name


class SequenceLoss:
    """Label-smoothed cross-entropy of the decoder, plus each auxiliary task's weighted cross-entropy or CTC loss."""

    def __init__(self, config: LossConfig, tasks: Mapping[str, AuxiliaryTask]):
        self._config, self._tasks = config, tasks

    def counts(self, batch: Inputs) -> Stats:
        counts = {
            name: (batch[f"{name}.target"] != PAD).sum((1, 2)) for name in self._tasks if f"{name}.target" in batch
        }
        return counts | {_MAIN: self._scored(batch).sum((1, 2))}

    def sums(
        self, logits: Float[Array, "B C T V"], auxiliary: AuxiliaryOutputs, batch: Inputs, training: bool
    ) -> Stats:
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

    def objective(self, sums: Stats, counts: Stats, step: Array | None = None) -> Float[Array, ""]:
        """The loss per target token. Validation, with no `step`, omits the auxiliary losses, whose weights decay."""
        tasks = {} if step is None else self._tasks
        others = sum(task.weight(step) * sums[name]["loss"] for name, task in tasks.items())
        return (sums[_MAIN]["loss"] + others) / counts[_MAIN].clip(1)

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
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

    def _scored(self, batch: Inputs) -> Bool[Array, "B C T"]:
        return (batch["target"] != PAD) & (jnp.arange(batch["target"].shape[-1]) >= self._config.ignore_prefix_size)


def _token_sums(
    logits: Float[Array, "B C T V"], target: Int[Array, "B C T"], scored: Bool[Array, "B C T"], smoothing: float
) -> Stats:
    values = zip(("loss", "nll", "accuracy"), cross_entropy(logits, target, smoothing), strict=True)
    return {name: jnp.where(scored, value, 0).sum((1, 2)) for name, value in values}
