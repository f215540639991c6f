"""The voice task: its data, network and losses."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from unitjax.audio.codec import Codec
from unitjax.audio.tracks import read_tracks
from unitjax.backend import runtime
from unitjax.backend.plain import Backend
from unitjax.core.errors import UserError
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import BatchPlan
from unitjax.data.formats.units import FRAME_RATE, Units
from unitjax.data.voice import SPEAKER_FRAMES, Alignment, DataConfig, VoiceExamples, speaker_of
from unitjax.models.layers.dropout import DropoutRng, split
from unitjax.models.layers.linear import within
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import Params
from unitjax.models.voice import LOOK_AHEAD, VoiceNetwork
from unitjax.tasks import voice
from unitjax.tasks.base import Assets, Step, Task
from unitjax.tasks.trained_model import TrainedModel

_STORED_SPEAKERS = 16
_MEASURED_TRACKS = 500  # for the latent's mean and spread


class VoiceTask(Task[voice.Config]):
    """Regression from units to the codec's latent, and from units without repeats to their durations."""

    Config = voice.Config
    pass_scale, writes_units = 4, True

    def __init__(self, config: voice.Config, assets: Assets, backend: Backend):
        super().__init__(config, assets, backend)
        self.units = Units.of_assets(assets)
        self.alignment = Alignment(self.units.frame_rate or FRAME_RATE, assets["codec"]["frame_rate"])
        self.mean, self.spread = np.array(assets["mean"], np.float32), assets["spread"]
        if (centroids := self.units.centroid_array()) is None:
            raise UserError(f"{config.data.path} has no centroids. A voice learns from a folder that encode wrote.")
        centered = centroids - centroids.mean(0)
        self.centroids = centered / (centered.std() or 1)

    def build(self, rngs: nnx.Rngs) -> VoiceNetwork:
        sizes = self.centroids.shape, self.alignment.per_frame, len(self.mean)
        return VoiceNetwork(self.config.model, *sizes, self.backend, rngs)

    @functools.cached_property
    def codec(self) -> Codec:
        return self.checked_codec(self.config.model.codec)

    def checked_codec(self, name: str) -> Codec:
        codec = Codec(name, self.backend)
        if codec.file.digest != self.assets["codec"]["digest"]:
            raise UserError(f"{name} is another codec than the one that the voice was trained for.")
        return codec

    def standardized(self, latents: Array) -> Array:
        return (latents - self.mean) / self.spread

    @classmethod
    def inherit(cls, config: voice.Config, parent: Assets) -> Assets:
        return {name: value for name, value in parent.items() if name != "speakers"}

    @classmethod
    def gather_assets(cls, config: voice.Config, inherited: Assets | None) -> Assets:
        """The latent's mean and spread, and the first speakers that say enough to be known."""
        if inherited and "speakers" in inherited:
            return inherited
        data, folder = config.data, config.data.root()
        codec = Codec(config.model.codec, runtime.choose_backend(config.train.precision))
        tracks = read_tracks(folder, data.train_subset, codec, data.hours)
        sample = np.concatenate([x.latents[:1000] for x in tracks[:_MEASURED_TRACKS]], dtype=np.float32)
        speakers = sorted(tracks, key=lambda track: track.speech.sum() < SPEAKER_FRAMES // 2)[:_STORED_SPEAKERS]
        return {
            "codec": {"digest": codec.file.digest, "frame_rate": codec.shape.frame_rate},
            "mean": sample.mean(0).tolist(),
            "spread": float((sample - sample.mean(0)).std()) or 1.0,
            "speakers": [speaker_of(track.latents, track.speech).tolist() for track in speakers],
        } | (inherited or {})

    def has_split(self, data: DataConfig, split: str) -> bool:
        return (data.root() / f"{split}.ids").is_file()

    def source(self, data: DataConfig, split: str, *, training: bool) -> Source:
        if not self.has_split(data, split):
            raise UserError(f"{data.root()} has no {split}.ids.")
        tracks = read_tracks(data.root(), split, self.codec, data.hours)
        examples = VoiceExamples(tracks, data.tokens_per_sample, LOOK_AHEAD)
        budget = data.max_tokens * (self.config.train.update_freq if training else 1)
        return Source(examples, BatchPlan(np.full_like(examples.lengths, data.tokens_per_sample), budget, buckets=1))

    def counts(self, batch: Inputs) -> Stats:
        return {"frames": batch["lengths"], "runs": batch["run_counts"]}

    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        network, (latent_rng, duration_rng) = self.bind(params), split(rng, 2)
        speaker = self.standardized(batch["speaker"])[:, None, None]
        predicted, _ = network(self.centroids, batch["units"][:, None], speaker, rng=latent_rng)
        errors = ((predicted[:, 0, LOOK_AHEAD:] - self.standardized(batch["latents"])) ** 2).mean(-1)
        log_durations = network.log_durations(batch["runs"], batch["run_counts"], duration_rng)
        duration_errors = (log_durations - jnp.log(batch["durations"].clip(1))) ** 2
        return {
            "frames": (errors * within(batch["lengths"], errors.shape[1])).sum(1),
            "runs": (duration_errors * within(batch["run_counts"], duration_errors.shape[1])).sum(1),
        }

    def loss(self, sums: Stats, counts: Stats, step: Step = None) -> Array:
        # The two share no weights. The small weight leaves the choice of the best checkpoint to the sound.
        return sums["frames"] / counts["frames"].clip(1) + 0.1 * sums["runs"] / counts["runs"].clip(1)

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        names = {"latent_mse": "frames", "duration_loss": "runs"}
        means = {name: float(sums[over] / max(counts[over], 1)) for name, over in names.items()}
        return means | {"frames": int(counts["frames"])}


class VoiceModel(TrainedModel):
    """A voice as `unitjax.load` returns it, to evaluate. `unitjax.load_vocoder` makes it speak."""

    def output_lines(self, path: Path, options: Any) -> Iterator[str]:
        raise UserError("This is a voice. Give it as --vocoder, to vocode or to generate with another model.")
