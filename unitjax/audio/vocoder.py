"""Units to audio, as `unitjax.load_vocoder` gives it."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from unitjax.analysis.turns import UnitDialogue
from unitjax.audio.batches import full_batches, groups_of_size
from unitjax.backend import runtime
from unitjax.backend.sharding import AcrossRows, device_mesh, place
from unitjax.core.errors import UserError, optional
from unitjax.core.files import PathLike, json_line, peek
from unitjax.core.outputs import writing_file, writing_folder, writing_lines
from unitjax.data.batching.collate import filled, overlapping, stack
from unitjax.data.batching.plan import Batch, round_up
from unitjax.data.formats.json_lines import Record, is_record, read_records
from unitjax.data.formats.manifest import Manifest
from unitjax.data.formats.units import Units
from unitjax.data.recordings import find_recordings, is_audio
from unitjax.data.records import as_record, channel_symbols, unit_channels, units_of
from unitjax.interop.hifigan import read_vocoder
from unitjax.models.hifigan import UnitHifiGan
from unitjax.models.parameters import AbstractModel

_INDEX = "units.jsonl"
_WINDOW, _WIDTH_UNIT = 384, 64  # frames
_FRAME_COST = 8  # a batch holds this many times fewer frames than a transformer's, as each is hundreds of samples
_SPARE_UNITS = 4  # some vocoders have rows for padding and the like
_DGSLM_SPEAKERS = (0, 4)  # those of fairseq's script, for the released vocoder

Channels = Sequence[Int[np.ndarray, " frames"]]  # the units of one record


class _Window(NamedTuple):
    units: Int[np.ndarray, " frames"]
    kept: slice  # the other frames are only context
    speaker: int

    @property
    def width(self) -> int:
        """The number of frames to which it is padded."""
        return round_up(len(self.units), _WIDTH_UNIT)


class UnitGenerator(Protocol):
    """A trained model that generates units, as one JSON line for each result. Each task has its own options."""

    def output_lines(self, path: Path, options: Any) -> Iterator[str]: ...


class Vocoder:
    """A unit HiFi-GAN. It always computes in float32, since bfloat16's rounding would be heard as noise."""

    def __init__(self, path: Path, config: Path, speakers: Sequence[int] | None, predict_durations: bool):
        shape, params = read_vocoder(path, config)
        if predict_durations and not shape.duration_predictor:
            raise UserError(f"{path} has no duration predictor.")
        if speakers and not all(0 <= speaker < shape.speakers for speaker in speakers):
            raise UserError(
                f"{path} has {f'the speakers 0 to {shape.speakers - 1}' if shape.speakers else 'one voice'}."
            )
        self.shape, self.rate, self._path, self._mesh = shape, shape.sample_rate, path, device_mesh()
        self._speakers, self._predict_durations = speakers, predict_durations
        self.units = dataclasses.replace(Units.in_folder(path.parent), frame_rate=self.rate / shape.hop)
        abstract_model = AbstractModel(lambda rngs: UnitHifiGan(shape, runtime.choose_backend("float32"), rngs))
        abstract_model.check(params, f"{path}, with {config},")
        self._params = place(params, self._mesh)
        self._synthesize = AcrossRows(
            lambda x, p: abstract_model.bind(p)(x["units"], x["speaker"], x["length"]), self._mesh
        )
        self._durations = AcrossRows(lambda x, p: abstract_model.bind(p).durations(x["units"], x["length"]), self._mesh)

    def __repr__(self) -> str:
        return f"Vocoder({str(self._path)!r}, units={self.shape.units}, speakers={self.shape.speakers})"

    def check(self, units: Units, origin: object) -> None:
        """Refuses other units than the vocoder's. It knows their number and rate, and any units.json beside it."""
        if units.clusters and not 0 <= self.shape.units - units.clusters <= _SPARE_UNITS:
            raise UserError(f"{origin} has {units.clusters} units, and {self._path} is for {self.shape.units}.")
        units.check(self.units, origin, self._path)

    def vocode(self, dialogue: UnitDialogue) -> Float[np.ndarray, "time channels"]:
        """The waveform at `rate`, from one string of units, or a dict or list with one for each channel."""
        (rows,) = self._frame_units([("The dialogue", as_record(dialogue, "The dialogue"))], None)
        return np.concatenate([np.zeros((0, len(rows)), np.float32), *self._blocks(rows, self._samples([rows]))])

    def write(
        self, records: Iterable[tuple[str, Record]], output: Path, channels: Sequence[str] | None, source: Path
    ) -> None:
        """Writes one record from `source` to a .wav file, or any number to a folder, where units.jsonl lists them."""
        if output.suffix.lower() == ".wav":
            with writing_file(output, source) as scratch:
                if len(first := list(itertools.islice(records, 2))) != 1:
                    raise UserError(
                        f"{output} holds one result, and {source} gives {'more' if first else 'none'}. Name a folder."
                    )
                (rows,) = self._frame_units(first, channels)
                self._write(rows, self._samples([rows]), scratch)
        elif is_audio(output) or output.suffix.lower() in (".jsonl", ".txt"):
            raise UserError(f"A vocoder writes a .wav file or a folder of them, not {output}.")
        else:
            with (
                writing_folder(output, "vocode", expected=[_INDEX]) as staged,
                writing_lines(staged / _INDEX, source) as write,
            ):
                write(self._write_each(records, channels, staged))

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

        self.write(records(), output, channels, source)

    def _write_each(
        self, records: Iterable[tuple[str, Record]], channels: Sequence[str] | None, folder: Path
    ) -> Iterator[str]:
        """Yields the lines of the index. All the records are checked first, since one bad record loses the folder."""
        records = list(records)
        dialogues = self._frame_units(records, channels)
        samples, bar = self._samples(dialogues), tqdm(records, unit="file", delay=2, disable=None)
        for number, ((_, record), rows) in enumerate(zip(bar, dialogues, strict=True), 1):
            label = re.sub(r"[^\w-]+", "_", str(record.get("audio", record.get("id", "")))[-60:], flags=re.ASCII)
            name = f"{number:04d}_{label}".strip("_") + ".wav"
            self._write(rows, samples, folder / name)
            yield json_line({**record, "wav": name})

    def _write(self, rows: Channels, samples: Iterator[np.ndarray], path: Path) -> None:
        soundfile = optional("soundfile", "audio")
        if max(map(len, rows)) * len(rows) * self.shape.hop * 2 >= 2**32:
            raise UserError("The audio would pass the 4 GB that a WAV file can hold. Split the units.")
        try:
            with soundfile.SoundFile(bytes(path), "w", self.rate, len(rows), "PCM_16", format="WAV") as file:
                for block in self._blocks(rows, samples):
                    file.write(block)
        except soundfile.SoundFileError as error:
            raise UserError(f"Cannot write the audio. Is the disk full? {error}") from None

    def _frame_units(self, records: Iterable[tuple[str, Record]], channels: Sequence[str] | None) -> list[Channels]:
        """For each record, each channel's unit at every frame."""
        dialogues = [self._checked_units(record, origin, channels) for origin, record in records]
        if not self._predict_durations:
            return dialogues
        every = (window for rows in dialogues for row in rows for window in self._windows(row))
        durations = self._in_batches(self._durations, every, 1)

        def repeated(row: np.ndarray) -> np.ndarray:
            return row.repeat(np.concatenate([row[:0], *(next(durations) for _ in self._windows(row))]))

        return [[*map(repeated, rows)] for rows in dialogues]

    def _checked_units(self, record: Record, origin: str, channels: Sequence[str] | None) -> Channels:
        self.check(units_of(record, origin), origin)
        rows = []
        for channel in channels or unit_channels(record, origin):
            symbols = channel_symbols(record, channel, origin)
            for symbol in set(symbols):
                if not (symbol.isdecimal() and len(symbol) < 10 and int(symbol) < self.shape.units):
                    raise UserError(
                        f"{origin}: {symbol[:40]!r} in {channel} is not among the vocoder's units, "
                        f"0 to {self.shape.units - 1}."
                    )
            rows.append(np.array(symbols, np.int32))
        if self._speakers and len(self._speakers) != len(rows):
            raise UserError(f"{origin} has {len(rows)} channel(s), and speakers names {len(self._speakers)}.")
        if not self._predict_durations and len({len(row) for row in rows}) > 1:
            raise UserError(
                f"{origin}: the channels differ in length: {' and '.join(str(len(x)) for x in rows)} units."
            )
        return rows

    def _windows(self, units: Int[np.ndarray, " frames"], speaker: int = 0) -> Iterator[_Window]:
        """Cuts one channel into windows. Margins as wide as the receptive field give the result of one pass."""
        reach = self.shape.reach + (self.shape.duration_predictor or (0, 0))[1]
        return (_Window(*window, speaker) for window in overlapping([units], max(_WINDOW, 4 * reach), reach))

    def _steps(self, rows: Channels) -> Iterator[tuple[_Window | None, ...]]:
        """The windows of all channels, side by side. A channel that has ended has None."""
        count = self.shape.speakers
        usual = _DGSLM_SPEAKERS if count > max(_DGSLM_SPEAKERS) else ()
        speakers = self._speakers or [*usual, *(x for x in range(count) if x not in usual)] or [0]
        return itertools.zip_longest(*map(self._windows, rows, itertools.cycle(speakers)))

    def _samples(self, dialogues: Iterable[Channels]) -> Iterator[np.ndarray]:
        """The samples of every window of these records, in the order in which `_blocks` takes them."""
        every = (window for rows in dialogues for step in self._steps(rows) for window in step if window)
        return self._in_batches(self._synthesize, every, self.shape.hop)

    def _blocks(self, rows: Channels, samples: Iterator[np.ndarray]) -> Iterator[Float[np.ndarray, "time channels"]]:
        """Yields the waveform in blocks. With predicted durations, a channel that ends early goes on as silence."""
        held = [np.zeros(0, np.float32)] * len(rows)
        for step in self._steps(rows):
            held = [np.concatenate([old, next(samples)]) if new else old for old, new in zip(held, step, strict=True)]
            ready = min(len(old) for old, new in zip(held, step, strict=True) if new)
            yield _side_by_side(held, ready)
            held = [old[ready:] for old in held]
        yield _side_by_side(held, max(map(len, held)))

    def _in_batches(self, compute: AcrossRows, windows: Iterable[_Window], per_frame: int) -> Iterator[np.ndarray]:
        """What `compute` gives for the kept frames of each window. It runs only a few batches ahead."""
        frames, devices = runtime.backend_type().inference_pass_frames // _FRAME_COST, self._mesh.size

        def run(group: list[_Window], batch: Batch) -> np.ndarray:
            own = [
                group[index] if index >= 0 else group[0]._replace(units=group[0].units[:0]) for index in filled(batch)
            ]
            arrays = {
                "units": stack([window.units for window in own], batch.width),
                "speaker": np.array([window.speaker for window in own], np.int32),
                "length": np.array([len(window.units) for window in own], np.int32),
            }
            return compute(arrays, self._params)

        for group in groups_of_size(windows, lambda x: x.width, 8 * max(frames // _WINDOW, 1) * _WINDOW * devices):
            batches = full_batches([window.width for window in group], frames, devices)
            for (_, kept, _), result in zip(group, runtime.by_row(functools.partial(run, group), batches), strict=True):
                yield result[kept.start * per_frame : kept.stop * per_frame]


def _gives_several(source: Path, options: object) -> bool:
    if any((getattr(options, name, None) or 1) > 1 for name in ("samples", "nbest")):
        return True
    if getattr(options, "encoder", None):
        return len(find_recordings(source, getattr(options, "speaker_files", ()))) > 1
    if not source.is_file() or is_audio(source) or source.suffix == ".npy":  # a pipe can be read only once
        return False
    first, lines = peek(source)
    return len(list(read_records(source, lines)) if is_record(first) else Manifest.read(source)) > 1


def _side_by_side(channels: Sequence[np.ndarray], size: int) -> np.ndarray:
    return np.stack([np.pad(samples[:size], (0, max(size - len(samples), 0))) for samples in channels], 1)


def load_vocoder(
    checkpoint: PathLike,
    config: PathLike | None = None,
    *,
    speakers: Sequence[int] | None = None,
    dur_prediction: bool = False,
) -> Vocoder:
    """Loads fairseq's unit HiFi-GAN. `config` is by default the config.json beside it.

    `speakers` has one for each channel. `dur_prediction` is for units whose repeats were removed.
    """
    runtime.use_compile_cache()
    path = Path(checkpoint).expanduser()
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name the vocoder's checkpoint.")
    return Vocoder(
        path, Path(config).expanduser() if config else path.with_name("config.json"), speakers, dur_prediction
    )
