"""A live conversation with a dialogue model, as `model.stream()` returns it."""

from collections.abc import Mapping, Sequence

import numpy as np

from unitjax.analysis.turn_prediction import TurnPredictions, from_log_odds
from unitjax.core.errors import UserError, suggestion
from unitjax.data.formats.dictionary import SPECIALS, UNK
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.units import RECORD_KEY
from unitjax.data.records import RecordTokenizer, UnitRecord, channel_symbols, units_of
from unitjax.decode.stream import Stream


class Duplex:
    """A full-duplex conversation: the caller gives some channels chunk by chunk, and the model fills the rest."""

    def __init__(
        self, stream: Stream, tokenizer: RecordTokenizer, channels: Sequence[str], predicted: Sequence[str] | None
    ):
        self._stream, self._tokenizer, self._channels, self._predicted = stream, tokenizer, channels, predicted
        self.frames = 0
        """The number of frames so far."""
        self.turns: TurnPredictions | None = None
        """Who is expected to speak next, on each frame of the latest step, if the model predicts turns."""

    def step(
        self, given: Record | str | int | Sequence[int | str] | np.ndarray | None = None, *, frames: int | None = None
    ) -> UnitRecord:
        """Takes the next frames of any channels, and returns those frames of all of them.

        `given` is a dict by channel, or the first channel's unit or units. The model fills the other channels,
        and each `<unk>`. With nothing given it goes on alone, for one frame or for `frames`.
        """
        record = given if isinstance(given, Mapping) else {} if given is None else {self._channels[0]: given}
        place = f"The chunk at frame {self.frames}"
        units, record = units_of(record, place), {name: x for name, x in record.items() if name != RECORD_KEY}
        if others := [str(name) for name in record if name not in self._channels]:
            raise UserError(f"{place}: the model has no channel {others[0]}. {suggestion(others[0], self._channels)}")
        if frames is not None and (record or frames not in range(10**7)):
            raise UserError("frames is a count from 0 up, for a step in which nothing is given.")
        rows = {name: channel_symbols(record, name, place) for name in record}
        size = max(map(len, rows.values()), default=1 if frames is None else frames)
        whole = UnitRecord(
            {x: rows.get(x, [SPECIALS[UNK]] * size) for x in self._channels},
            units,
            heard=getattr(given, "heard", False),
        )
        filled, turns = self._stream.push(self._tokenizer.encode(whole, place, allow_free=True))
        self.frames += size
        if self._predicted:
            self.turns = from_log_odds(turns, self._channels, self._predicted)
        return UnitRecord(self._tokenizer.decode(filled), self._tokenizer.units_after(whole))

    __call__ = step

    def set_temperature(self, temperature: float) -> None:
        """Changes the temperature of all channels, from the next frame on."""
        self._stream.set_temperature(temperature)
