"""A spoken conversation with a dialogue model: audio in, and audio and predictions out."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from unitjax.analysis.turn_prediction import TurnPredictions
from unitjax.audio.causal_encoder import CausalEncoder
from unitjax.audio.loading import load_encoder
from unitjax.core.errors import UserError, optional
from unitjax.core.files import PathLike
from unitjax.data.activity import QUIETEST, levels
from unitjax.data.formats.audio import as_floats
from unitjax.data.formats.audio_file import RATES
from unitjax.data.records import UnitRecord
from unitjax.serve.options import MIMI
from unitjax.tasks.dialogue.model import DialogueModel
from unitjax.tasks.voice.loading import load_vocoder
from unitjax.tasks.voice.vocoder import Voice

Samples = Float[np.ndarray, " time"]

_WARM_UP_FRAMES = 4  # enough for the voice, which looks ahead, to have run twice
_NO_SAMPLES = np.zeros(0, np.float32)


class Reply(NamedTuple):
    """What some audio gave. Replies follow one another without a gap, on the clock of the input.

    The sound is at the talker's `rate`. It is 160 ms behind the frames, because a voice looks ahead.
    """

    samples: Samples
    """The model's speech, or zeros if it has no voice."""
    heard: Samples
    """The input at the same times."""
    units: UnitRecord
    """Each channel's new frames."""
    speaking: Bool[np.ndarray, "2 frames"]
    """Whether the user's unit and the model's are speech, on each of those frames."""
    turns: TurnPredictions | None
    """Who is expected to speak next on each of them, if the model predicts turns."""


class Talker:
    """A dialogue model with Mimi's encoder and a voice, compiled and ready. Its sessions share the weights.

    The user is the model's first speaker. Without a `vocoder`, the second stays silent and only turns are predicted.
    The voice is its `speaker`, or that of `speaker_audio`, or else the second that it stored.
    """

    def __init__(
        self,
        model: DialogueModel,
        vocoder: PathLike | None = None,
        *,
        encoder: PathLike = MIMI,
        speaker: int | None = None,
        speaker_audio: PathLike | None = None,
    ):
        if len(model.speakers) != 2:
            raise UserError(f"A conversation needs a model of two speakers, and this has {', '.join(model.speakers)}.")
        self.model, self.encoder = model, _live_encoder(model, encoder)
        self.rate = self.encoder.rate
        self.silence = [model.commonest_silence(name) for name in model.speakers]
        if None in self.silence:
            raise UserError("The model has no silent unit. Train it on a folder that encode wrote, with some silence.")
        if vocoder is None and (speaker is not None or speaker_audio):
            raise UserError("A speaker has no effect without a vocoder.")
        if vocoder is None and not model.predicts_turns:
            raise UserError("This model predicts no turns, so it needs a vocoder: a run of --config=voice.")
        self.voice = None if vocoder is None else _live_voice(model, vocoder, encoder, speaker, speaker_audio)
        self.session().push(np.zeros(_WARM_UP_FRAMES * self.encoder.hop, np.float32))

    def session(self, rate: int | None = None, *, temperature: float = 1.0, seed: int = 0) -> "Session":
        """Starts a conversation whose input has `rate` samples a second, by default the talker's own 24,000."""
        return Session(self, self.rate if rate is None else rate, temperature, seed)


class Session:
    """One conversation. Its memory stays the same however long it lasts."""

    def __init__(self, talker: Talker, rate: int, temperature: float, seed: int):
        if rate not in RATES:
            raise UserError(f"The sample rate must be a whole number from {RATES[0]:,} to {RATES[-1]:,}.")
        self._talker, self._hop = talker, talker.encoder.hop
        self._resampler = (
            optional("soxr", "audio").ResampleStream(rate, talker.rate, 1) if rate != talker.rate else None
        )
        self._encoder, self._dialogue = talker.encoder.stream(), talker.model.stream(temperature=temperature, seed=seed)
        self._voice = talker.voice and talker.voice.stream(first_speaker=1)
        self._silent = list(map(str, talker.model.units.silent_units or ()))
        self._unread = self._unanswered = _NO_SAMPLES
        self._finished = False

    def set_temperature(self, temperature: float) -> None:
        self._dialogue.set_temperature(temperature)

    def push(self, samples: ArrayLike) -> Reply:
        """Takes any number of the user's samples [time], and answers the frames that they complete."""
        if (new := as_floats(samples)).ndim != 1:
            raise UserError("Pass the samples of one channel, as an array with one axis.")
        return self._answer(self._resampler.resample_chunk(new) if self._resampler else new)

    def finish(self) -> Reply:
        """Ends the conversation. With this reply, the sound is as long as the input."""
        last = self._resampler.resample_chunk(_NO_SAMPLES, True) if self._resampler else _NO_SAMPLES
        left = len(self._unanswered) + len(self._unread) + len(last)
        reply = self._answer(np.pad(last, (0, _WARM_UP_FRAMES * self._hop)))
        self._finished = True
        return reply._replace(samples=reply.samples[:left], heard=reply.heard[:left])

    def _answer(self, new: Samples) -> Reply:
        if self._finished:
            raise UserError("This session has finished. Start another.")
        unread, (user, model) = np.concatenate([self._unread, new]), self._talker.model.speakers
        frames, self._unread = np.split(unread, [len(unread) // self._hop * self._hop])
        given = {user: self._units_of(frames)}
        if not self._voice:
            given[model] = [self._talker.silence[1]] * len(given[user])
        units = self._dialogue.step(UnitRecord(given, heard=True))
        rows = [units[name].split() for name in (user, model)]
        samples = self._voice.push(np.array(rows[1], np.int32))[:, 0] if self._voice else np.zeros_like(frames)
        heard, self._unanswered = np.split(np.concatenate([self._unanswered, frames]), [len(samples)])
        return Reply(samples, heard, units, ~np.isin(rows, self._silent), self._dialogue.turns)

    def _units_of(self, frames: Samples) -> Sequence[str | None]:
        """A muted microphone can give a unit that the model never met, which it would take as a frame to fill."""
        units, quiet = self._encoder.push(frames)[0].astype(str), levels(frames[None], self._hop)[0] <= QUIETEST
        unknown_silence = quiet & ~np.isin(units, self._silent)
        return [self._talker.silence[0] if swap else unit for unit, swap in zip(units, unknown_silence, strict=True)]


def _live_encoder(model: DialogueModel, name: PathLike) -> CausalEncoder:
    retrain = f"Run encode with --encoder={MIMI}, and train the model and the voice on those units."
    if model.units.layer or not model.units.encoder_digest:
        maker = model.units.encoder or "an unknown encoder"
        raise UserError(f"The model's units are from {maker}, and live audio needs a causal encoder. {retrain}")
    if not isinstance(encoder := load_encoder(name), CausalEncoder):
        raise UserError(f"{os.fspath(name)} is not a causal encoder. Name the Mimi that made the model's units.")
    encoder.units.check(model.units, "The encoder", "the model")
    return encoder


def _live_voice(
    model: DialogueModel, path: PathLike, codec: PathLike, speaker: int | None, speaker_audio: PathLike | None
) -> Voice:
    if Path(path).expanduser().is_file():
        raise UserError(
            f"{os.fspath(path)} is a file. A HiFi-GAN cannot speak live: train a voice, with --config=voice."
        )
    speakers = None if speaker is None else [speaker]
    voice = cast(Voice, load_vocoder(path, codec, speakers=speakers, speaker_audio=speaker_audio))
    voice.check(model.units, "The model")
    return voice
