"""Dialogues as records, with a string of units for each channel, and as arrays of ids."""

import ast
import json
import numbers
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.data.corpus import Corpus
from unitjax.data.dictionary import SPECIALS, UNK, Dictionary
from unitjax.errors import UserError
from unitjax.files import read_lines

Record = Mapping[str, Any]
FREE = -1  # a frame that the model is to fill


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each line's place, for messages, and its record. Lines are JSON or Python literals."""
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            try:
                record = json.loads(line)
            except json.JSONDecodeError:
                record = json.loads(json.dumps(ast.literal_eval(line.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            record = None
        if not isinstance(record, dict):
            raise UserError(
                f'{place}: expected one record a line, such as {{"unitA": "7 7", "unitB": "0 5"}}, '
                f"found {line.strip()[:40]!r}."
            )
        yield place, record


def opening_frames(corpus: Corpus, frames: int, lines: int = 4) -> Iterator[np.ndarray]:
    """The start of a corpus's first lines, [channel, time], to try generation on."""
    start = 0
    for size in corpus.sizes[:lines].tolist():
        yield corpus.take(start + np.arange(min(size - 1, frames))[None])[0]
        start += size


class Codec:
    """Translates between records and ids [channel, time]."""

    def __init__(self, dictionaries: Mapping[str, Dictionary]):
        self._dictionaries = dictionaries
        self._ids = {
            channel: {dictionary.symbols[index]: int(index) for index in np.flatnonzero(dictionary.units())}
            for channel, dictionary in dictionaries.items()
        }

    def encode(self, record: Record, place: str, *, allow_free: bool) -> np.ndarray:
        if not isinstance(record, Mapping):
            raise UserError(f"{place}: expected a dict with the keys {', '.join(self._ids)}.")
        channels = {channel: self._encode_channel(record, channel, place, allow_free) for channel in self._ids}
        if len({len(ids) for ids in channels.values()}) > 1:
            lengths = ", ".join(f"{channel} has {len(ids)} units" for channel, ids in channels.items())
            raise UserError(f"{place}: the channels differ in length: {lengths}. <unk> marks a frame to generate.")
        return np.array(list(channels.values()), np.int32)

    def decode(self, ids: np.ndarray) -> dict[str, str]:
        pairs = zip(self._dictionaries.items(), ids, strict=True)
        return {channel: dictionary.decode(row) for (channel, dictionary), row in pairs}

    def _encode_channel(self, record: Record, channel: str, place: str, allow_free: bool) -> list[int]:
        if channel not in record:
            hint = f" Its keys are {', '.join(map(str, record))}." if record else ""
            raise UserError(f"{place}: there is no {channel}.{hint}")
        units = record[channel]
        if isinstance(units, list | tuple | np.ndarray):
            units = " ".join(map(str, units))
        elif not isinstance(units, str | numbers.Integral):
            raise UserError(f"{place}: {channel} must be a string of units, not {type(units).__name__}.")
        known, ids = self._ids[channel], []
        for frame, symbol in enumerate(str(units).split(), 1):
            if symbol in known:
                ids.append(known[symbol])
            elif symbol == SPECIALS[UNK]:
                ids.append(FREE if allow_free else UNK)
            else:
                raise UserError(f"{place}: {symbol[:40]!r}, frame {frame} of {channel}, is not a unit of this model.")
        return ids
