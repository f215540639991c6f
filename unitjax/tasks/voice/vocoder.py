"""A trained voice as a vocoder, for whole records and for live units."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from unitjax.audio.chunks import Chunk, ChunkedNetwork
from unitjax.audio.codec import Blocks, Codec
from unitjax.audio.encoder import AudioInput, read_audio
from unitjax.audio.vocoder import Channels, Prompt, Utterance, Vocoder
from unitjax.backend import runtime
from unitjax.backend.sharding import AcrossRows, local_mesh, place
from unitjax.core.errors import Unreadable, UserError
from unitjax.data.activity import levels, speaking
from unitjax.data.batching.collate import padded_batches
from unitjax.data.voice import speaker_of
from unitjax.models.parameters import Params
from unitjax.models.voice import LOOK_AHEAD
from unitjax.tasks.voice.task import VoiceTask
from unitjax.training.checkpoints import Checkpoint

_HEARD_SECONDS = 60  # of a recording, in which its speakers are looked for
_LEAST_SPEECH = 6  # frames, from which a prompt's speaker is known

Speakers = Float[np.ndarray, "channels width"]  # for each, the mean latent of some speech


class Voice(Vocoder):
    """A voice's network and its codec's decoder, which work through the units a chunk at a time."""

    def __init__(
        self,
        task: VoiceTask,
        checkpoint: Checkpoint,
        codec: Codec,
        speakers: Sequence[int] | None,
        speaker_audio: AudioInput | None,
        predict_durations: bool,
    ):
        self._stored = np.array(task.assets["speakers"], np.float32)
        super().__init__(checkpoint.origin, len(task.centroids), len(self._stored), speakers, predict_durations)
        self.rate, self.units = codec.shape.sample_rate, task.units
        self._task, self._codec, self._weights = task, codec, task.abstract_model.for_inference(checkpoint.params)
        if speaker_audio is not None:
            name, blocks = read_audio(speaker_audio, None, self.rate)
            self._stored, known = self._listen(name, blocks)
            if not known.all():
                raise UserError(f"{name} has too little speech in channel {known.argmin() + 1}, in its first minute.")
            self._speakers = range(len(known))

    def stream(self, channels: int = 1, *, first_speaker: int = 0) -> "SoundStream":
        """Starts speaking live units, with the results of `vocode`, 160 ms behind them.

        Unless speakers were chosen, the channels get the stored ones from `first_speaker` on.
        """
        return SoundStream(self._network, self._task, self._speakers_for(channels, None, first_speaker))

    @functools.cached_property
    def _network(self) -> ChunkedNetwork:
        task, (decoder, decoder_weights) = self._task, self._codec.decoder()

        def network(params: tuple[Params, Params, Array], chunk: Chunk, state: Any) -> tuple[Array, Any]:
            (weights, decoder_weights, centroids), (own, decoders) = params, state or (None, None)
            latent, own = task.bind(weights)(centroids, chunk["units"], task.standardized(chunk["speaker"]), own)
            latent = task.mean + task.config.model.output_gain * task.spread * latent
            samples, decoders = decoder.bind(decoder_weights)(latent, decoders)
            return samples.clip(-1, 1), (own, decoders)

        params = self._weights, decoder_weights, task.centroids
        return ChunkedNetwork(network, params, task.backend.codec_batch)

    @functools.cached_property
    def _predictor(self) -> AcrossRows:
        return AcrossRows(lambda x, params: self._task.bind(params).log_durations(x["runs"], x["count"]), local_mesh())

    def _durations(self, rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        examples, mesh = [{"runs": row, "count": np.int32(len(row))} for row in rows], local_mesh()
        batches = padded_batches(examples, [*map(len, rows)], runtime.inference_frames(), mesh.size, 64)  # type: ignore[arg-type]
        weights = place(self._weights, mesh)
        for row, logs in zip(rows, runtime.by_row(lambda x: self._predictor(x.arrays, weights), batches), strict=True):
            yield (
                (np.exp(logs[: len(row)].clip(max=8)) / self._task.alignment.slots_per_unit).round().clip(1).astype(int)
            )

    def _waveforms(self, utterances: Sequence[Utterance]) -> Iterator[Iterator[np.ndarray]]:
        for channels, group in itertools.groupby(utterances, lambda utterance: len(utterance.rows)):
            own = list(group)
            sequences = ((None, self._chunks(rows, self._speakers_for(channels, prompt))) for rows, prompt in own)
            sounds = (sound for _, sound, _ in self._network.run(sequences))
            yield from (self._blocks(rows, sounds) for rows, _ in own)

    def _starts(self, rows: Channels) -> range:
        """The first frame of each chunk."""
        frames = math.ceil(self._task.alignment.frames(max(map(len, rows))))
        return range(0, frames and frames + LOOK_AHEAD, self._network.frames)

    def _chunks(self, rows: Channels, speakers: Speakers) -> Iterator[Chunk]:
        """Past its end a channel holds its last unit."""
        for start in self._starts(rows):
            places = self._task.alignment.places(start, start + self._network.frames)
            yield _chunk(
                np.array([row.take(places, mode="clip") if len(row) else 0 * places for row in rows]), speakers
            )

    def _blocks(self, rows: Channels, sounds: Iterator[np.ndarray]) -> Iterator[Float[np.ndarray, "time channels"]]:
        """The waveform without the look-ahead's delay. A channel that ends early goes on as silence."""
        hop = self._codec.shape.hop
        ends = np.array([round(self._task.alignment.frames(len(row)) * hop) for row in rows])
        for start in self._starts(rows):
            sound = next(sounds).reshape(len(rows), -1).T
            times = (start - LOOK_AHEAD) * hop + np.arange(len(sound))
            yield (sound * (times[:, None] < ends))[(times >= 0) & (times < ends.max())]

    def _speakers_for(self, channels: int, prompt: Prompt | None, first: int = 0) -> Speakers:
        """Those that were chosen, or else those of the prompt as far as they speak in it, or else the first stored."""
        if self._speakers and len(self._speakers) != channels:
            raise UserError(f"There are {channels} channel(s), and {len(self._speakers)} speaker(s) were chosen.")
        speakers = self._stored.take(self._speakers or range(first, first + channels), 0, mode="wrap")
        if prompt and not self._speakers and prompt.frames != 0:
            seconds = min((prompt.frames or math.inf) / self._task.alignment.unit_rate, _HEARD_SECONDS)
            blocks = prompt.recording.blocks(self.rate, seconds=max(seconds, 1 / self._codec.shape.frame_rate))
            heard, known = self._listen(prompt.recording.name, blocks)
            speakers[np.flatnonzero(known)] = heard[known]
        return speakers

    def _listen(self, name: str, blocks: Blocks) -> tuple[Speakers, np.ndarray]:
        """The speakers at the start of some audio, and whether each said enough to be known."""
        most = math.ceil(_HEARD_SECONDS * self._codec.shape.frame_rate / self._codec.backend.codec_batch[1])
        if not (chunks := list(itertools.islice(self._codec.chunks(blocks), most))):
            raise Unreadable(f"{name} is shorter than one frame.")
        samples = np.concatenate(chunks, 1).reshape(len(chunks[0]), -1)
        latents = np.concatenate([chunk for _, chunk in self._codec.latents([(name, [samples])])], 1)
        speech = speaking([levels(samples, self._codec.shape.hop)])
        return np.array(list(map(speaker_of, latents, speech))), speech.sum(1) >= _LEAST_SPEECH


class SoundStream:
    """The sound of live units."""

    def __init__(self, network: ChunkedNetwork, task: VoiceTask, speakers: Speakers):
        self._speak, self._task, self._speakers = network.stream(), task, speakers
        self._held: Int[np.ndarray, "channels units"] = np.zeros((len(speakers), 0), np.int32)
        self._first_held = self._frames = 0

    def push(self, units: ArrayLike) -> Float[np.ndarray, "time channels"]:
        """Takes any number of units [channel, frame], and gives the samples that they complete."""
        new, size = np.atleast_2d(units), len(self._task.centroids)
        if new.shape[:-1] != (len(self._held),) or not np.isin(new, range(size)).all():
            raise UserError(f"Pass units from 0 to {size - 1}, as [channel, frame] with {len(self._held)} channel(s).")
        self._held, blocks = np.concatenate([self._held, new.astype(np.int32)], 1), []
        while (places := self._next_places()).max() < self._held.shape[1]:
            sound = self._speak(_chunk(self._held[:, places], self._speakers))
            blocks += [sound[:, 0].T] if self._frames >= LOOK_AHEAD else []
            self._held, self._first_held = self._held[:, places.max() :], self._first_held + places.max()
            self._frames += 1
        return np.concatenate([np.zeros((0, len(self._held)), np.float32), *blocks])

    def _next_places(self) -> Int[np.ndarray, "1 N"]:
        """Where the next frame's units are among those that are held."""
        return self._task.alignment.places(self._frames, self._frames + 1) - self._first_held


def _chunk(units: Int[np.ndarray, "C T N"], speakers: Speakers) -> Chunk:
    return {"units": units.astype(np.int32), "speaker": speakers[:, None].repeat(units.shape[1], 1)}
