"""Dialogues as records, with a string of units for each channel, and as arrays of ids."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path

import numpy as np
from jaxtyping import Int

from unitjax.core.errors import UserError
from unitjax.core.files import Json, peek
from unitjax.data.channels import SideChannels, all_speakers, check_side_channels, named_as_speech, side_channels_among
from unitjax.data.corpus import Corpus
from unitjax.data.formats.dictionary import SPECIALS, UNK, Dictionary
from unitjax.data.formats.json_lines import Record, is_record, read_records
from unitjax.data.formats.text import has_columns
from unitjax.data.formats.units import RECORD_KEY, Units
from unitjax.data.recordings import channel_names

FREE = -1  # a frame that the model is to fill
# What unitjax, and fairseq's scripts for vocoders, put beside the units of a record.
_LABELS = ("audio", "duration", "f0", "id", "name", "rank", "sample", "score", "speaker", "spk", "spkr", "wav")


class UnitRecord(dict[str, Json]):
    """A record that also describes its `units`. `heard` says that an audio encoder made them, and not a model."""

    def __init__(
        self, channels: Record | Iterable[tuple[str, Json]] = (), units: Units | None = None, *, heard: bool = False
    ):
        super().__init__(channels)
        self.update(units.record_entry() if units else {})
        self.heard = heard

    @property
    def units(self) -> Units:
        return units_of(self)


def units_of(dialogue: object, place: str = "The dialogue") -> Units:
    """The description of its units that a record carries, which may be empty."""
    return Units.of_record(dialogue, place)


def read_unit_lines(path: Path) -> Iterator[tuple[str, Record]]:
    """Reads a file of records, or of one channel's units in lines of UNITS or fairseq's NAME|UNITS."""
    first, lines = peek(path)
    if is_record(first):
        yield from read_records(path, lines)
        return
    for number, line in enumerate(lines, 1):
        name, bar, units = line.rpartition("|")
        if bar and not units.strip():
            raise UserError(f"{path}, line {number}: expected a name, a bar and units, but nothing follows the bar.")
        if has_columns(units):
            raise UserError(f"{path}, line {number}: a tab sets a column apart from the units. Write NAME|UNITS.")
        if line.strip():
            yield f"{path}, line {number}", {"id": name.strip() or f"line{number}", "unit": units.strip()}


def with_folder_units(records: Iterable[tuple[str, Record]], path: Path) -> Iterator[tuple[str, Record]]:
    """Adds to each record's description of its units what the units.json beside the file at `path` says."""
    beside = Units.in_folder(path.parent)
    for place, record in records:
        yield place, {**record, **units_of(record, place).completed(beside).record_entry()}


def channel_symbols(record: Record, channel: str, place: str) -> list[str]:
    """One channel of a record as a list of symbols, whether it is a string, a list or an array."""
    if channel not in record:
        hint = f" Its keys are {', '.join(map(str, record))}." if record else ""
        raise UserError(f"{place}: there is no {channel}.{hint}")
    units = record[channel]
    if hasattr(units, "tolist"):
        units = units.tolist()
    if isinstance(units, list | tuple):
        units = " ".join(map(str, units))
    elif not isinstance(units, str | numbers.Integral):
        raise UserError(f"{place}: {channel} must be a string of units, not {type(units).__name__}.")
    return str(units).split()


def unit_channels(record: Record, place: str, side_channels: SideChannels = None) -> list[str]:
    """The speakers' keys, with no model to name them: those that start with "unit", or else all that hold a sequence.

    Labels such as the id, and the side channels, by default those that the record declares, are left out.
    """
    if side_channels is None:
        side_channels = units_of(record, place).side_channels
    others = {RECORD_KEY, *_LABELS, *(side_channels or ())}
    keys = [key for key in record if key not in others]
    if not (names := named_as_speech(keys) or [key for key in keys if _is_sequence(record[key])]):
        raise UserError(f"{place}: there is no key such as unitA.")
    return names


def _is_sequence(value: object) -> bool:
    return np.iterable(value) and not isinstance(value, Mapping)


def as_record(dialogue: object, place: str) -> Record:
    """Converts a record, a list or array of channels, or one channel's units to a record."""
    if isinstance(dialogue, Mapping):
        return dialogue
    if not isinstance(dialogue, str | list | tuple | np.ndarray):
        raise UserError(f"{place}: expected a dict with a string of units for each channel.")
    if isinstance(dialogue, str) or not len(dialogue) or (np.ndim(dialogue[0]) == 0 and " " not in str(dialogue[0])):
        return {"unitA": dialogue}
    return dict(zip(channel_names(len(dialogue)), dialogue, strict=True))


def speakers_of(record: Record, place: str, side_channels: SideChannels = None) -> list[str]:
    """Like `unit_channels`, but raises a `UserError` if an undeclared side channel may be among them."""
    given = check_side_channels(side_channels, record, place)
    if given is None:
        given = side_channels_among(units_of(record, place).side_channels, record)
    return all_speakers(unit_channels(record, place, given), given, place)


def channel_rows(record: Record, channels: Iterable[str], place: str) -> dict[str, list[str]]:
    """The symbols of each of these channels, which must be equally long."""
    rows = {channel: channel_symbols(record, channel, place) for channel in channels}
    _check_lengths(rows, place)
    return rows


def _check_lengths(channels: Mapping[str, Sized], place: str, hint: str = "") -> None:
    if len({len(row) for row in channels.values()}) > 1:
        lengths = ", ".join(f"{channel} has {len(row)} units" for channel, row in channels.items())
        raise UserError(f"{place}: the channels differ in length: {lengths}.{hint}")


def opening_frames(corpus: Corpus, frames: int, lines: int = 4) -> Iterator[Int[np.ndarray, "C T"]]:
    """The start of a corpus's first lines, as prompts for sample generations."""
    return (corpus.line(index, 0, frames) for index in range(min(lines, len(corpus.sizes))))


class RecordTokenizer:
    """Converts between records and arrays of ids."""

    def __init__(self, dictionaries: Mapping[str, Dictionary], units: Units | None = None):
        self._dictionaries, self.units = dictionaries, units or Units()
        self._ids = {
            channel: {dictionary.symbols[index]: int(index) for index in np.flatnonzero(dictionary.units())}
            for channel, dictionary in dictionaries.items()
        }

    def encode(self, record: Record, place: str, *, allow_free: bool) -> Int[np.ndarray, "C T"]:
        """A record's ids. With `allow_free`, <unk> becomes `FREE`, a frame to generate."""
        if not isinstance(record, Mapping):
            raise UserError(f"{place}: expected a dict with the keys {', '.join(self._ids)}.")
        units_of(record, place).check(self.units, place, "the model")
        channels = {channel: self._encode_channel(record, channel, place, allow_free) for channel in self._ids}
        _check_lengths(channels, place, " <unk> marks a frame to generate.")
        return np.array(list(channels.values()), np.int32)

    def units_after(self, prompt: Record) -> Units:
        """Describes the units of a prompt's continuation: as the model does, plus what the prompt adds."""
        if RECORD_KEY not in prompt:
            return self.units
        return dataclasses.replace(self.units.completed(units_of(prompt)), side_channels=self.units.side_channels)

    def decode(self, ids: Int[np.ndarray, "C T"]) -> dict[str, str]:
        pairs = zip(self._dictionaries.items(), ids, strict=True)
        return {channel: dictionary.decode(row) for (channel, dictionary), row in pairs}

    def _encode_channel(self, record: Record, channel: str, place: str, allow_free: bool) -> list[int]:
        known, ids = self._ids[channel], []
        heard = getattr(record, "heard", False)  # an encoder can give a unit that the model never met: that is no typo
        for frame, symbol in enumerate(channel_symbols(record, channel, place), 1):
            if symbol in known:
                ids.append(known[symbol])
            elif symbol == SPECIALS[UNK] or (heard and symbol.isdecimal()):
                ids.append(FREE if allow_free else UNK)
            else:
                raise UserError(f"{place}: {symbol[:40]!r}, frame {frame} of {channel}, is not a unit of this model.")
        return ids
