"""Small made-up corpora, so that every config runs as typed. All of them render one toy language."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from unitjax.core.cache import cached_folder
from unitjax.data.shapes import Features

_VERSION = 1
_SPLITS = {"train": 2000, "valid": 100, "test": 100}
_LETTERS = "aeioubdfgklmnprst"
_FEATURES = 16


class _ToyLanguage:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.words = sorted({self.word(2) for _ in range(24)})
        self.sounds = self.random.normal(size=(len(_LETTERS), _FEATURES))

    def word(self, syllables: int) -> str:
        return "".join(
            self.random.choice([*_LETTERS[5:]]) + self.random.choice([*_LETTERS[:5]]) for _ in range(syllables)
        )

    def sentence(self, longest: int) -> list[str]:
        return self.random.choice(self.words, self.random.integers(1, longest + 1), replace=False).tolist()

    def speech(self, words: list[str]) -> Features:
        frames = np.repeat(
            [_LETTERS.index(letter) for letter in "".join(words)], self.random.integers(4, 7, 4 * len(words))
        )
        return (self.sounds[frames] + 0.5 * self.random.normal(size=(len(frames), _FEATURES))).astype(np.float16)


def _phones(word: str) -> list[str]:
    """A word's pronunciation: each letter's capital, except that an s between vowels is voiced."""
    return ["Z" if letter == "s" and index else letter.upper() for index, letter in enumerate(word)]


def _write(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _cached(write: Callable[[Path, _ToyLanguage], None]) -> Callable[[], Path]:
    return lambda: cached_folder(f"{write.__name__}-{_VERSION}", lambda folder: write(folder, _ToyLanguage()))


@_cached
def language_pair(folder: Path, language: _ToyLanguage) -> None:
    """A translation corpus, whose targets have the source's words in reverse order and in capitals."""
    for split, count in _SPLITS.items():
        sentences = [language.sentence(7) for _ in range(count)]
        _write(folder / f"{split}.src", map(" ".join, sentences))
        _write(folder / f"{split}.tgt", (" ".join(words[::-1]).upper() for words in sentences))


@_cached
def speech(folder: Path, language: _ToyLanguage) -> None:
    """A corpus for both speech tasks. A letter is a noisy pattern of features, and a word is two units."""
    (folder / "features").mkdir(exist_ok=True)
    for split, count in _SPLITS.items():
        rows, letters = ["id\taudio\tn_frames\ttgt_text\ttgt_audio"], ["id\ttgt_text"]
        for name in (f"{split}{index}" for index in range(count)):
            words = language.sentence(3)
            features = language.speech(words)
            np.save(folder / f"features/{name}.npy", features)
            units = " ".join(f"{number} {24 + number % 7}" for number in map(language.words.index, words))
            rows.append(f"{name}\tfeatures/{name}.npy\t{len(features)}\t{' '.join(words)}\t{units}")
            letters.append(f"{name}\t{' '.join(''.join(words))}")
        _write(folder / f"{split}.tsv", rows)
        _write(folder / f"letters/{split}.tsv", letters)
    _write(folder / "dict.txt", (f"{word} 1" for word in language.words))
    _write(folder / "letters/dict.txt", (f"{letter} 1" for letter in _LETTERS))
    _write(folder / "config.yaml", [f"input_feat_per_channel: {_FEATURES}", "shuffle: true"])
    _write(folder / "multitask.yaml", ["letters: {decoder_type: ctc, dict: letters/dict.txt, data: letters}"])


@_cached
def lexicon(folder: Path, language: _ToyLanguage) -> None:
    for split, count in _SPLITS.items():
        words = [language.word(int(language.random.integers(2, 5))) for _ in range(count)]
        _write(folder / f"{split}.txt", (f"{word}\t{' '.join(_phones(word))}" for word in words))


@_cached
def aligned_units(folder: Path, language: _ToyLanguage) -> None:
    """A text-to-unit corpus. A phone has a fixed duration, one unit for its first frame and one for the rest."""
    phones = ["<SIL>", "Z", *_LETTERS.upper()]
    for split, count in _SPLITS.items():
        rows = ["id\tn_frames\ttgt_text\tduration\tunit"]
        for index in range(count // 4):
            words = [language.word(2) for _ in range(language.random.integers(1, 4))]
            names = ["<SIL>", *(phone for word in words for phone in _phones(word)), "<SIL>"]
            durations = [2 + phones.index(name) % 3 for name in names]
            units = [
                2 * phones.index(name) + (at > 0) for name, n in zip(names, durations, strict=True) for at in range(n)
            ]
            columns = (f"{split}{index}", len(units), *(" ".join(map(str, x)) for x in (names, durations, units)))
            rows.append("\t".join(map(str, columns)))
        _write(folder / f"{split}.tsv", rows)
    _write(folder / "dict.phn.txt", (f"{phone} 1" for phone in phones))
    _write(folder / "dict.km.txt", (f"{unit} 1" for unit in range(2 * len(phones))))
    _write(folder / "config.yaml", ["src_vocab_filename: dict.phn.txt", "vocab_filename: dict.km.txt"])
