"""SpeechLM's manifests: phones with their durations, units, pitch, energy and speakers."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

from unitjax.core.errors import UserError
from unitjax.core.options import options
from unitjax.data import generated, speech
from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.examples import Selection
from unitjax.data.formats.dictionary import EOS, UNK, Dictionary, language_tag
from unitjax.data.formats.lines import Lines
from unitjax.data.formats.manifest import Column, Manifest
from unitjax.data.formats.speech_config import TextToUnitConfig
from unitjax.data.formats.tokenizers import Tokenizer
from unitjax.data.shapes import Indices


@options
class DataConfig(speech.ManifestConfig):
    def root(self) -> Path:
        return self.folder(generated.aligned_units)


def _has_codes(dictionary: Dictionary) -> bool:
    return any(symbol.isdecimal() for symbol in dictionary.symbols)


class Phones:
    """Encodes phones. Where the dictionary has names, numbers work too: n is row n, from 0, as in SpeechLM's files."""

    def __init__(
        self,
        dictionary: Dictionary,
        tokenizer: Tokenizer,
        names: Dictionary | None = None,
        coded_by: Dictionary | None = None,
    ):
        """`names` is a second dictionary in the same order."""
        if names and len(names) != len(dictionary):
            raise UserError(f"There are {len(names.rows)} phone names for the model's {len(dictionary.rows)} phones.")
        self.tokenizer, self.dictionary, self._names = tokenizer, dictionary, names
        rows = coded_by if coded_by and not _has_codes(coded_by) else dictionary
        codes = {str(row): dictionary.ids[name] for row, (name, _) in enumerate(rows.rows) if name in dictionary.ids}
        self.ids = ({} if _has_codes(dictionary) else codes) | dictionary.ids | (names.ids if names else {})

    def with_codes_of(self, path: Path) -> "Phones":
        """A copy whose numeric codes count the rows of the dictionary at `path`, which may be in another order."""
        return Phones(self.dictionary, self.tokenizer, self._names, Dictionary.load(path)) if path.is_file() else self

    def encode(self, text: str) -> list[int]:
        symbols = self.tokenizer.split(text)
        if not self.tokenizer.subwords:
            self.check(symbols, "the input")
        return [self.ids.get(symbol, UNK) for symbol in symbols]

    def check(self, symbols: Iterable[str], owner: str) -> None:
        if unknown := sorted(set(symbols) - self.ids.keys()):
            known = [symbol for symbol, _ in self.dictionary.rows]
            hint = " If they are codes, phone_names gives their dictionary of names." if known[-1].isdecimal() else ""
            raise UserError(
                f"{owner} has phones that the model lacks: {' '.join(unknown):.400}. "
                f"Its own are {' '.join(known):.400}.{hint}"
            )


@dataclasses.dataclass(frozen=True)
class PhoneRows:
    """A manifest's encoded inputs. Values for each phone have a 0 for the language tag and for the end symbol."""

    manifest: Manifest
    phones: Lines
    by_phone: dict[str, Lines]  # those of duration, pitch and energy that it has
    speakers: Shaped[np.ndarray, "N ..."] | None  # an id or a vector for each row
    speaker_pool: Float[np.ndarray, "pool D"] | None  # vectors to draw from
    seed: int
    first: int = 0  # its first row's number in the whole input

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        arrays = {"source": self.phones.take(indices, width), "source_lengths": self.phones.lengths(indices)}
        arrays |= {name: lines.take(indices, width, fill=0) for name, lines in self.by_phone.items()}
        if (pool := self.speaker_pool) is not None:
            draws = (np.random.default_rng([self.seed, epoch, self.first + index + 1]) for index in indices.tolist())
            arrays["speaker"] = pool[[random.integers(len(pool)) for random in draws]]
        elif self.speakers is not None:
            arrays["speaker"] = self.speakers[indices]
        return arrays


@dataclasses.dataclass(frozen=True)
class Reader:
    """Encodes manifests as `PhoneRows`, with a model's phones, speakers and `contours` (pitch and energy)."""

    phones: Phones
    settings: TextToUnitConfig
    config_yaml: str
    contours: Sequence[str]
    speakers: Sequence[str]
    speaker_width: int | None

    def __call__(self, manifest: Manifest, seed: int, first: int = 0) -> PhoneRows:
        tagged, encoded, known = self.settings.prepend_tgt_lang_tag, [], self.phones_of(manifest)
        for index, text in enumerate(manifest.column("tgt_text")):
            with speech.located(manifest, index):
                tag = [language_tag(manifest.column("tgt_lang")[index])] if tagged else []
                known.check(tag, "the language tag")
                encoded.append([*map(known.ids.__getitem__, tag), *known.encode(str(text)), EOS])
        if known.tokenizer.subwords:  # a piece may be unknown, unlike a phone
            texts, name = list(map(str, manifest.column("tgt_text"))), self.settings.src_vocab_filename
            known.tokenizer.encode_targets(texts, known.dictionary, name, manifest.place)
        phones = Lines.of(encoded)

        by_phone = {}
        for name in ("duration", *self.contours):
            if name in manifest.columns:
                values = manifest.columns[name]
                rows = manifest.integers(name) if name == "duration" else self._vectors(manifest, values)
                for index in np.flatnonzero([len(row) for row in rows] != phones.sizes - 1 - tagged)[:1].tolist():
                    count = phones.sizes[index] - 1 - tagged
                    raise UserError(f"{manifest.place(index)}: {len(rows[index])} values of {name} for {count} phones.")
                by_phone[name] = Lines.of((np.pad(row, (int(tagged), 1)) for row in rows), rows[0].dtype.type)
        return PhoneRows(manifest, phones, by_phone, *self._speakers(manifest), seed, first)

    def phones_of(self, manifest: Manifest) -> Phones:
        path = manifest.path and manifest.path.parent / self.settings.src_vocab_filename
        return self.phones.with_codes_of(path) if path else self.phones

    def _vectors(self, manifest: Manifest, values: Column, width: int | None = None) -> Any:
        root = speech.find_root(manifest, values[0], self.config_yaml, TextToUnitConfig)
        return speech.read_vectors(manifest, values, root, width)

    def _speakers(
        self, manifest: Manifest
    ) -> tuple[Shaped[np.ndarray, "N ..."] | None, Float[np.ndarray, "pool D"] | None]:
        """Each row's speaker, or else a pool of speaker vectors to draw from."""
        if self.speakers:
            return manifest.indices_in(self.speakers, "speaker", "speakers"), None
        if not self.speaker_width:
            return None, None
        kind = self.settings.speaker_embedding_type or ""
        if "speaker_embed" in manifest.columns or manifest.path is None:
            return self._vectors(manifest, manifest.column("speaker_embed"), self.speaker_width), None
        if self.settings.random_speaker:
            return None, speaker_pool(speech.find_root(manifest, kind, self.config_yaml, TextToUnitConfig) / kind)
        paths = [f"{kind}/{name}.npy" for name in manifest.columns["id"]]
        return self._vectors(manifest, paths, self.speaker_width), None


@functools.lru_cache(1)
def speaker_pool(folder: Path) -> Float[np.ndarray, "pool D"]:
    vectors = [speech.read_vector(path, Path()) for path in sorted(folder.glob("*.npy"))]
    if len({len(vector) for vector in vectors}) != 1:
        raise UserError(f"{folder} must hold speaker vectors of one width, as .npy files.")
    return np.array(vectors)


class AlignedExamples:
    """Training examples: phones with their target units, whose number must be the sum of the durations."""

    def __init__(self, rows: PhoneRows, units: int, limits: tuple[int, int], *, skip: bool):
        manifest, targets = rows.manifest, rows.manifest.integers("unit")
        for index, (durations, target) in enumerate(zip(manifest.integers("duration"), targets, strict=True)):
            if durations.sum() != len(target):
                raise UserError(
                    f"{manifest.place(index)}: the durations add up to {durations.sum()}, for {len(target)} units."
                )
            if target.max(initial=0) >= units:
                raise UserError(f"{manifest.place(index)}: unit {target.max()} is beyond the model's {units} units.")
        self._rows, self._units = rows, Lines.of(targets)
        faults = {
            "there are no units": self._units.sizes < 1,
            f"the phones are over max_source_positions, {limits[0]}": rows.phones.sizes > limits[0],
            f"the units are over max_target_positions, {limits[1]}": self._units.sizes > limits[1],
        }
        self.selection = Selection(self._units.sizes, faults, manifest.place, skip=skip)
        self._phone_widths = self.selection.widths(rows.phones.sizes)

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        target = {"target": self._units.take(indices, width), "target_lengths": self._units.lengths(indices)}
        return self._rows.read(indices, self._phone_widths[width], epoch) | target
