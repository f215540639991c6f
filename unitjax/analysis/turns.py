"""Turn-taking statistics of dialogues. `events` defines what is counted."""

import dataclasses
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from unitjax.analysis.events import Activity, find_events
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.data.activity import speaking_in
from unitjax.data.channels import SideChannels
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.units import FRAME_RATE
from unitjax.data.recordings import Recording
from unitjax.data.records import as_record, channel_rows, speakers_of, units_of

EVENTS = {"ipu": "IPU", "pause": "Pause", "gap": "Gap", "overlap": "Overlap"}
FLOOR_EVENTS = {"backchannel": "Backchannel", "interruption": "Interruption", "floor_transfer": "Floor transfer"}
_RESAMPLES = 1000

Interval = tuple[float, float]
UnitDialogue = Record | str | Sequence[object] | np.ndarray  # units by channel, or those of one channel
Dialogue = UnitDialogue | PathLike | Recording  # or its audio, or its `Activity`


@dataclasses.dataclass(frozen=True)
class Events:
    """Statistics of one kind of event, with 95% bootstrap intervals over calls. One call has no intervals."""

    count: int
    frames: int
    per_minute: float
    seconds_per_minute: float
    per_minute_interval: Interval | None
    seconds_per_minute_interval: Interval | None
    durations: Float[np.ndarray, " count"] = dataclasses.field(repr=False, compare=False)
    """The length of each event, in seconds. For a floor transfer it is the offset, which is negative in overlap."""
    quartiles: tuple[float, ...] | None = None
    """The three quartiles of those lengths."""


@dataclasses.dataclass(frozen=True)
class TurnTaking:
    """The turn-taking statistics of a set of dialogues. It prints as a table."""

    ipu: Events
    pause: Events
    gap: Events
    overlap: Events
    backchannel: Events
    interruption: Events
    floor_transfer: Events
    frames: int
    dialogues: int

    @property
    def events(self) -> dict[str, Events]:
        """The four kinds of event of the dGSLM paper."""
        return {name: getattr(self, name) for name in EVENTS}

    def distances(self, other: "TurnTaking") -> dict[str, float | None]:
        """For each kind of event that both have, the Wasserstein distance between its lengths, in seconds."""
        from scipy.stats import wasserstein_distance  # slow to import

        pairs = {name: [getattr(x, name).durations for x in (self, other)] for name in EVENTS | FLOOR_EVENTS}
        return {name: float(wasserstein_distance(*x)) if all(map(len, x)) else None for name, x in pairs.items()}

    def __str__(self) -> str:
        return table({"Dialogues": self})

    _repr_markdown_ = __str__


def turn_taking(
    dialogues: Iterable[Dialogue],
    silent_units: Iterable[int | str] | None = None,
    *,
    frame_rate: float | None = None,
    side_channels: SideChannels = None,
    calls: Sequence[Hashable] | None = None,
) -> TurnTaking:
    """Counts the events of turn-taking in dialogues: audio files, dicts of units, or arrays [speaker, frame].

    The silent units, the frame rate and the side channels, which are no speakers, are by default those that each
    dialogue carries. One that states no frame rate has 50 frames a second. If the dialogues are excerpts, `calls`
    names the call of each, and the intervals resample whole calls.
    """
    if isinstance(dialogues, Mapping | str | os.PathLike):
        raise UserError("Pass a list of dialogues, also for a single one.")
    silent, lengths, rates = silent_symbols(silent_units), [], set()
    durations: dict[str, list[np.ndarray]] = {name: [] for name in EVENTS | FLOOR_EVENTS}
    any_silence = False
    for number, dialogue in enumerate(dialogues, 1):
        active = activity(dialogue, silent, f"Dialogue {number}", side_channels)
        rates.add(rate := rate_of(dialogue, frame_rate))
        any_silence |= not active.all()
        lengths.append(active.shape[1])
        for name, (_, sizes) in find_events(active, rate).items():
            durations[name].append(sizes)
    if not sum(lengths):
        raise UserError("There are no frames to count events in.")
    if silent and not any_silence:
        raise UserError(f"None of the silent units ({', '.join(silent)}) occurs.")
    if len(rates) > 1:
        raise UserError(f"The dialogues differ in frame rate: {' and '.join(f'{x:g}' for x in sorted(rates))} Hz.")
    if calls is not None and len(calls) != len(lengths):
        raise UserError(f"calls has {len(calls)} entries, for {len(lengths)} dialogues.")
    owners = np.arange(len(lengths)) if calls is None else np.unique(list(map(str, calls)), return_inverse=True)[1]
    events = {name: _summarize(sizes, np.array(lengths), owners, rate) for name, sizes in durations.items()}
    return TurnTaking(**events, frames=sum(lengths), dialogues=len(lengths))


def silent_symbols(units: Iterable[int | str] | int | None) -> list[str] | None:
    """The silent units as a list of symbols, from a collection, a string such as "0,1", or one number."""
    if units is None:
        return None
    parts = units if isinstance(units, Iterable) and not isinstance(units, str) else [units]
    return " ".join(map(str, parts)).replace(",", " ").split()


def rate_of(dialogue: Dialogue, given: float | None) -> float:
    if given is not None and not given > 0:
        raise UserError("frame_rate must be positive.")
    if isinstance(dialogue, str | os.PathLike | Recording):
        return FRAME_RATE
    return given or units_of(dialogue).frame_rate or FRAME_RATE


def activity(
    dialogue: Dialogue, silent_units: Sequence[int | str] | None, place: str, side_channels: SideChannels = None
) -> Activity:
    """Each speaker's voice activity, from an audio file, a dict of units, or an array of units or of booleans."""
    if isinstance(dialogue, str | os.PathLike):
        dialogue = Recording("", (Path(dialogue).expanduser(),))
    if isinstance(dialogue, Recording) or (
        isinstance(dialogue, np.ndarray) and dialogue.dtype == bool and dialogue.ndim == 2
    ):
        if side_channels:
            raise UserError(f"{place}: side_channels has no effect on audio or on booleans.")
        return speaking_in(dialogue) if isinstance(dialogue, Recording) else dialogue
    record = as_record(dialogue, place)
    rows = channel_rows(record, speakers_of(record, place, side_channels), place)
    if silent_units is None and (silent_units := units_of(record, place).silent_units) is None:
        raise UserError("It is not known which units are silence. Name them with silent_units, such as 0,1.")
    silent = set(map(str, silent_units))
    return np.array([[symbol not in silent for symbol in row] for row in rows.values()], bool)


def table(results: Mapping[str, TurnTaking]) -> str:
    """The results as Markdown tables, with confidence intervals in brackets, and distances from the first set."""

    def rates(kinds: Iterable[str], field: str) -> dict[str, list[str]]:
        return {name: [_with_interval(getattr(x, kind), field) for kind in kinds] for name, x in results.items()}

    every, (first, *others) = EVENTS | FLOOR_EVENTS, results
    offsets = {name: numbers(x.floor_transfer.quartiles or [None] * 3) for name, x in results.items()}
    parts = [
        markdown(["Seconds a minute", *EVENTS.values()], rates(EVENTS, "seconds_per_minute")),
        markdown(["Events a minute", *every.values()], rates(every, "per_minute")),
        markdown(["Floor-transfer offset, s", "First quartile", "Median", "Third quartile"], offsets),
    ]
    if others:
        distances = {name: numbers(results[name].distances(results[first]).values()) for name in others}
        parts.append(markdown([f"Distance from {first}, s", *every.values()], distances))
    return "\n\n".join(parts)


def markdown(header: Sequence[str], cells: Mapping[str, Sequence[str]]) -> str:
    """A table with a row for each name."""
    rows = [header, ["---"] * len(header), *([name, *row] for name, row in cells.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def numbers(values: Iterable[float | None]) -> list[str]:
    return ["-" if value is None else f"{value:.2f}" for value in values]


def _with_interval(events: Events, field: str) -> str:
    interval = getattr(events, f"{field}_interval")
    return f"{getattr(events, field):.1f}" + (" [{:.1f}, {:.1f}]".format(*interval) if interval else "")


def _summarize(sizes: Sequence[np.ndarray], lengths: np.ndarray, calls: np.ndarray, rate: float) -> Events:
    """The statistics of one kind of event, from the events' lengths in frames in each dialogue."""
    columns = [len(own) * rate for own in sizes], [own.sum() for own in sizes], lengths
    totals = np.column_stack([np.bincount(calls, column) for column in columns])
    totals, random = totals[totals[:, 2] > 0], np.random.default_rng(0)
    resampled = np.array([totals[random.integers(len(totals), size=len(totals))].sum(0) for _ in range(_RESAMPLES)])
    bounds = np.percentile(60 * resampled[:, :2] / resampled[:, 2:], [2.5, 97.5], axis=0).T.tolist()
    count_interval, time_interval = ((low, high) if len(totals) > 1 else None for low, high in bounds)
    every = np.concatenate(sizes)
    per_minute, seconds = (60 * totals[:, :2].sum(0) / lengths.sum()).tolist()
    quartiles = tuple(np.percentile(every / rate, [25, 50, 75]).tolist()) if len(every) else None
    rates = per_minute, seconds, count_interval, time_interval
    return Events(len(every), int(every.sum()), *rates, every / rate, quartiles)
