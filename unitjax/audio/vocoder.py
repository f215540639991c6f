"""Units to audio, as `unitjax.load_vocoder` gives it."""

import abc
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from unitjax.analysis.turns import UnitDialogue
from unitjax.core.errors import UserError, optional
from unitjax.core.files import json_line, peek
from unitjax.core.outputs import writing_file, writing_folder, writing_lines
from unitjax.data.formats.audio import writing_wav
from unitjax.data.formats.json_lines import Record, is_record, read_records
from unitjax.data.formats.manifest import Manifest
from unitjax.data.formats.units import FRAME_RATE, Units
from unitjax.data.recordings import Recording, find_recordings, is_audio
from unitjax.data.records import as_record, channel_symbols, unit_channels, units_of

_INDEX = "units.jsonl"
_SPARE_UNITS = 4  # some vocoders have rows for padding and the like

Channels = Sequence[Int[np.ndarray, " frames"]]  # the units of one record


class Prompt(NamedTuple):
    """The recording that a record continues."""

    recording: Recording
    frames: int | None


class Utterance(NamedTuple):
    """What becomes one audio file."""

    rows: Channels  # each channel's unit at every frame
    prompt: Prompt | None = None


class UnitGenerator(Protocol):
    """A trained model that generates units, as one JSON line for each result. Each task has its own options."""

    def output_lines(self, path: Path, options: Any) -> Iterator[str]: ...


class Vocoder(abc.ABC):
    """A model that speaks units, with a channel of audio for each channel of units."""

    rate: int
    units: Units
    output_rate: int | None = None  # of the files that it writes, if that is not `rate`

    def __init__(self, path: object, size: int, voices: int, speakers: Sequence[int] | None, predict_durations: bool):
        """It knows `size` units and has `voices` numbered speakers, of which `speakers` are chosen."""
        if speakers and not all(0 <= speaker < voices for speaker in speakers):
            raise UserError(f"{path} has {f'the speakers 0 to {voices - 1}' if voices else 'one voice'}.")
        self._path, self._size, self._voices = path, size, voices
        self._speakers, self._predict_durations = speakers, predict_durations

    def __repr__(self) -> str:
        return f"Vocoder({str(self._path)!r}, units={self._size}, speakers={self._voices})"

    @abc.abstractmethod
    def _durations(self, rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """For each row of units without repeats, how many frames each lasts."""

    @abc.abstractmethod
    def _waveforms(self, utterances: Sequence[Utterance]) -> Iterator[Iterator[Float[np.ndarray, "time channels"]]]:
        """Each utterance's waveform in blocks. One must be read to its end before the next."""

    def check(self, units: Units, origin: object) -> None:
        """Refuses other units than the vocoder's. It knows their number and rate, and any units.json beside it."""
        if units.clusters and not 0 <= self._size - units.clusters <= _SPARE_UNITS:
            raise UserError(f"{origin} has {units.clusters} units, and {self._path} is for {self._size}.")
        units.check(self.units, origin, self._path)

    def vocode(self, dialogue: UnitDialogue) -> Float[np.ndarray, "time channels"]:
        """The waveform at `rate`, from one string of units, or a dict or list with one for each channel."""
        (rows,) = self._frame_units([("The dialogue", as_record(dialogue, "The dialogue"))], None)
        return np.concatenate([np.zeros((0, len(rows)), np.float32), *next(self._waveforms([Utterance(rows)]))])

    def write(
        self,
        records: Iterable[tuple[str, Record]],
        output: Path,
        channels: Sequence[str] | None,
        source: Path,
        prompts: Mapping[str, Prompt] | None = None,
    ) -> None:
        """Writes one record from `source` to a .wav file, or any number to a folder, where units.jsonl lists them.

        `prompts` are the recordings that they continue, by the name in a record's "audio".
        """
        if output.suffix.lower() == ".wav":
            with writing_file(output, source) as scratch:
                if len(first := list(itertools.islice(records, 2))) != 1:
                    raise UserError(
                        f"{output} holds one result, and {source} gives {'more' if first else 'none'}. Name a folder."
                    )
                (utterance,) = self._utterances(first, channels, prompts or {})
                self._write(utterance.rows, next(self._waveforms([utterance])), scratch)
        elif is_audio(output) or output.suffix.lower() in (".jsonl", ".txt"):
            raise UserError(f"A vocoder writes a .wav file or a folder of them, not {output}.")
        else:
            with (
                writing_folder(output, "vocode", expected=[_INDEX]) as staged,
                writing_lines(staged / _INDEX, source) as write,
            ):
                write(self._write_each(list(records), channels, prompts or {}, staged))

    def write_outputs(self, model: UnitGenerator, source: Path, options: object, output: Path) -> None:
        """Speaks the units that a model generates from a file. Whatever does not fit is refused before that work."""
        self.check(getattr(model, "units", Units()), model)
        channels = getattr(model, "speakers", None)
        self.vocode([[]] * len(channels or ["unit"]))
        if is_audio(output) and _gives_several(source, options):
            raise UserError(f"There will be several results, so the output must be a folder, not {output}.")

        def records() -> Iterator[tuple[str, Record]]:
            for number, line in enumerate(model.output_lines(source, options), 1):
                yield f"Result {number}", json.loads(line)

        self.write(records(), output, channels, source, _prompts(source, options))

    def _write_each(
        self,
        records: list[tuple[str, Record]],
        channels: Sequence[str] | None,
        prompts: Mapping[str, Prompt],
        folder: Path,
    ) -> Iterator[str]:
        """Yields the lines of the index. All the records are checked first, since one bad record loses the folder."""
        utterances = self._utterances(records, channels, prompts)
        waveforms, bar = self._waveforms(utterances), tqdm(records, unit="file", delay=2, disable=None)
        for number, ((_, record), (rows, _)) in enumerate(zip(bar, utterances, strict=True), 1):
            label = re.sub(r"[^\w-]+", "_", str(record.get("audio", record.get("id", "")))[-60:], flags=re.ASCII)
            name = f"{number:04d}_{label}".strip("_") + ".wav"
            self._write(rows, next(waveforms), folder / name)
            yield json_line({**record, "wav": name})

    def _write(self, rows: Channels, blocks: Iterator[np.ndarray], path: Path) -> None:
        rate = self.output_rate or self.rate
        if max(map(len, rows)) * len(rows) * rate / (self.units.frame_rate or FRAME_RATE) * 2 >= 2**32:
            raise UserError("The audio would pass the 4 GB that a WAV file can hold. Split the units.")
        if rate != self.rate:
            resampler = optional("soxr", "audio").ResampleStream(self.rate, rate, len(rows))
            end = np.zeros((0, len(rows)), np.float32)
            blocks = (
                resampler.resample_chunk(np.ascontiguousarray(x), x is end) for x in itertools.chain(blocks, [end])
            )
        with writing_wav(path, rate, len(rows)) as write:
            for block in blocks:
                write(block)

    def _utterances(
        self, records: list[tuple[str, Record]], channels: Sequence[str] | None, prompts: Mapping[str, Prompt]
    ) -> list[Utterance]:
        own = (prompts.get(str(record.get("audio"))) for _, record in records)
        return list(map(Utterance, self._frame_units(records, channels), own))

    def _frame_units(self, records: Iterable[tuple[str, Record]], channels: Sequence[str] | None) -> list[Channels]:
        """For each record, each channel's unit at every frame."""
        dialogues = [self._checked_units(record, origin, channels) for origin, record in records]
        if not self._predict_durations:
            return dialogues
        durations = self._durations([row for rows in dialogues for row in rows])
        return [[row.repeat(next(durations)) for row in rows] for rows in dialogues]

    def _checked_units(self, record: Record, origin: str, channels: Sequence[str] | None) -> Channels:
        self.check(units_of(record, origin), origin)
        rows = []
        for channel in channels or unit_channels(record, origin):
            symbols = channel_symbols(record, channel, origin)
            for symbol in set(symbols):
                if not (symbol.isdecimal() and len(symbol) < 10 and int(symbol) < self._size):
                    raise UserError(
                        f"{origin}: {symbol[:40]!r} in {channel} is not among the vocoder's units, "
                        f"0 to {self._size - 1}."
                    )
            rows.append(np.array(symbols, np.int32))
        if self._speakers and len(self._speakers) != len(rows):
            raise UserError(f"{origin} has {len(rows)} channel(s), and speakers names {len(self._speakers)}.")
        if not self._predict_durations and len({len(row) for row in rows}) > 1:
            raise UserError(
                f"{origin}: the channels differ in length: {' and '.join(str(len(x)) for x in rows)} units."
            )
        return rows


def _prompts(source: Path, options: object) -> dict[str, Prompt]:
    """The recordings that `generate` continues, if its input is audio."""
    if not getattr(options, "encoder", None):
        return {}
    recordings = find_recordings(source, getattr(options, "speaker_files", ()))
    return {each.name: Prompt(each, getattr(options, "prompt_frames", None)) for each in recordings}


def _gives_several(source: Path, options: object) -> bool:
    if any((getattr(options, name, None) or 1) > 1 for name in ("samples", "nbest")):
        return True
    if prompts := _prompts(source, options):
        return len(prompts) > 1
    if not source.is_file() or is_audio(source) or source.suffix == ".npy":  # a pipe can be read only once
        return False
    first, lines = peek(source)
    return len(list(read_records(source, lines)) if is_record(first) else Manifest.read(source)) > 1


def side_by_side(channels: Sequence[np.ndarray], size: int) -> Float[np.ndarray, "size channels"]:
    return np.stack([np.pad(samples[:size], (0, max(size - len(samples), 0))) for samples in channels], 1)
