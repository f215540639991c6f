"""Simulated conversations, so that training can be tried with no download. They are not speech.

Two speakers take turns. Unit 0 is silence, units 1 and 2 are a backchannel, unit 3 signals the end of a
turn, and the others spell the words of a small lexicon. A listener's backchannels answer the speaker's
pauses, and the next turn starts around the signal, so each channel helps to predict the other.
"""

from pathlib import Path

import numpy as np
from jaxtyping import Int

from unitjax.core.cache import cached_folder
from unitjax.core.outputs import replacing
from unitjax.data.formats.units import Units
from unitjax.data.shapes import Ids

CHANNELS = ("unitA", "unitB")
UNITS = 32
SILENCE, TURN_END = 0, 3
_BACKCHANNEL = np.repeat([1, 2], [5, 7])
_SPLITS = {"train": 240, "valid": 12}
_VERSION = 2  # names the cached corpus: raise it with any change here


class Simulator:
    """Draws conversations from a random lexicon, in which each word has three possible successors."""

    def __init__(self, seed: int = 0):
        self._random = np.random.default_rng(seed)
        sounds = np.arange(TURN_END + 1, UNITS)
        self._words = [self._random.choice(sounds, self._random.integers(2, 5), replace=False) for _ in range(24)]
        self._successors = self._random.integers(len(self._words), size=(len(self._words), 3))
        self._durations = self._random.integers(2, 5, size=UNITS)

    def conversation(self, frames: int) -> Int[np.ndarray, "C T"]:
        random = self._random
        units = np.full((len(CHANNELS), frames), SILENCE)

        def say(speaker: int, start: int, sound: Ids) -> int:
            place = units[speaker, start : start + len(sound)]
            place[:] = sound[: len(place)]
            return start + len(sound)

        speaker, now = int(random.integers(2)), int(random.integers(10))
        while now < frames:
            for _ in range(random.integers(3)):
                now = say(speaker, now, self._phrase())
                if random.random() < 0.7:
                    say(1 - speaker, now + int(random.integers(1, 4)), _BACKCHANNEL)
                now += int(random.integers(12, 24))
            now = say(speaker, now, np.append(self._phrase(), [TURN_END] * 8))
            now += int(random.integers(-6, 0) if random.random() < 0.3 else random.integers(2, 12))
            speaker = 1 - speaker
        return units

    def _phrase(self) -> Ids:
        word, sounds = self._random.integers(len(self._words)), []
        for _ in range(self._random.integers(2, 6)):
            sounds.append(self._words[word])
            word = self._random.choice(self._successors[word])
        units = np.concatenate(sounds)
        return np.repeat(units, self._durations[units] + (self._random.random(len(units)) < 0.2))


def simulated_corpus() -> Path:
    """A folder of plain train and valid files, written to the cache on first use."""
    return cached_folder(f"simulated-{_VERSION}", _write_corpus)


def _write_corpus(folder: Path) -> None:
    simulator = Simulator()
    Units(silent_units=(SILENCE,)).write(folder)
    for split, count in _SPLITS.items():
        conversations = [simulator.conversation(1500) for _ in range(count)]
        for index, channel in enumerate(CHANNELS):
            with replacing(folder / f"{split}.{channel}") as path:
                np.savetxt(path, [units[index] for units in conversations], fmt="%d")
