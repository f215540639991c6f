"""Turn-taking events, as in the dGSLM paper: inter-pausal units (IPUs), pauses, gaps and overlaps."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.data.activity import speaking_in
from unitjax.data.channels import SideChannels
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.units import FRAME_RATE
from unitjax.data.recordings import Recording
from unitjax.data.records import as_record, channel_rows, speakers_of, units_of

EVENTS = {"ipu": "IPU", "pause": "Pause", "gap": "Gap", "overlap": "Overlap"}
JOINED_SECONDS = 0.2  # the longest silence inside an IPU
_RESAMPLES = 1000

Interval = tuple[float, float]
Activity = Bool[np.ndarray, "speakers frames"]  # who speaks when
Runs = tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]  # starts and lengths, in frames
UnitDialogue = Record | str | Sequence[object] | np.ndarray  # units by channel, or those of one channel
Dialogue = UnitDialogue | PathLike | Recording  # or its audio, or its `Activity`


@dataclasses.dataclass(frozen=True)
class Events:
    """Statistics of one kind of event, with 95% bootstrap intervals over dialogues. One dialogue has no intervals."""

    count: int
    frames: int
    per_minute: float
    seconds_per_minute: float
    per_minute_interval: Interval | None
    seconds_per_minute_interval: Interval | None
    durations: Float[np.ndarray, " count"] = dataclasses.field(repr=False, compare=False)
    """The length of each event, in seconds."""


@dataclasses.dataclass(frozen=True)
class TurnTaking:
    """The turn-taking statistics of a set of dialogues. It prints as a table."""

    ipu: Events
    pause: Events
    gap: Events
    overlap: Events
    frames: int
    dialogues: int

    @property
    def events(self) -> dict[str, Events]:
        return {name: getattr(self, name) for name in EVENTS}

    def __str__(self) -> str:
        return table({"Dialogues": self})

    _repr_markdown_ = __str__


def turn_taking(
    dialogues: Iterable[Dialogue],
    silent_units: Iterable[int | str] | None = None,
    *,
    frame_rate: float | None = None,
    side_channels: SideChannels = None,
) -> TurnTaking:
    """Counts IPUs, pauses, gaps and overlaps in dialogues: audio files, dicts of units, or arrays [speaker, frame].

    The silent units, the frame rate and the side channels, which are no speakers, are by default those that each
    dialogue carries. One that states no frame rate has 50 frames a second.
    """
    if isinstance(dialogues, Mapping | str | os.PathLike):
        raise UserError("Pass a list of dialogues, also for a single one.")
    silent, lengths, rates = silent_symbols(silent_units), [], set()
    durations: dict[str, list[np.ndarray]] = {name: [] for name in EVENTS}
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
    events = {name: _summarize(sizes, np.array(lengths), rate) for name, sizes in durations.items()}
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


def runs(mask: Bool[np.ndarray, " frames"]) -> Runs:
    """The start and the length of each stretch of True."""
    starts, ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    return starts, ends - starts


def inside_ipus(active: Activity, frame_rate: float) -> Activity:
    """Voice activity with the short silences inside an IPU filled in."""
    inside = active.copy()
    for row in inside:
        for start, size in zip(*_inner(*runs(~row), len(row)), strict=True):
            row[start : start + size] = size <= round(JOINED_SECONDS * frame_rate)
    return inside


def find_events(active: Activity, frame_rate: float) -> dict[str, Runs]:
    """The starts and lengths of each kind of event, in frames."""
    inside = inside_ipus(active, frame_rate)
    starts, sizes = _inner(*runs(inside.sum(0) == 0), inside.shape[1])
    same_speaker = (inside[:, starts - 1] & inside[:, starts + sizes]).any(0)
    ipu_starts, ipu_sizes = np.concatenate([runs(row) for row in inside], 1)
    return {
        "ipu": (ipu_starts, ipu_sizes),
        "pause": (starts[same_speaker], sizes[same_speaker]),
        "gap": (starts[~same_speaker], sizes[~same_speaker]),
        "overlap": runs(inside.sum(0) > 1),
    }


def table(results: Mapping[str, TurnTaking]) -> str:
    """The results as two Markdown tables, with the confidence intervals in brackets."""
    parts = []
    for title, field in (("Seconds a minute", "seconds_per_minute"), ("Events a minute", "per_minute")):
        rows = [[title, *EVENTS.values()], ["---"] * (1 + len(EVENTS))]
        for name, result in results.items():
            cells = ((getattr(x, field), getattr(x, f"{field}_interval")) for x in result.events.values())
            rows.append(
                [name, *(f"{x:.1f}" + (" [{:.1f}, {:.1f}]".format(*span) if span else "") for x, span in cells)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        parts.append("\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows))
    return "\n\n".join(parts)


def _inner(starts: np.ndarray, sizes: np.ndarray, total: int) -> Runs:
    inner = (starts > 0) & (starts + sizes < total)
    return starts[inner], sizes[inner]


def _summarize(sizes: Sequence[np.ndarray], lengths: np.ndarray, rate: float) -> Events:
    """The statistics of one kind of event, from the events' lengths in frames in each dialogue."""
    totals = np.array([[len(own) * rate, own.sum(), length] for own, length in zip(sizes, lengths, strict=True)])
    totals, random = totals[lengths > 0], np.random.default_rng(0)
    resampled = np.array([totals[random.integers(len(totals), size=len(totals))].sum(0) for _ in range(_RESAMPLES)])
    bounds = np.percentile(60 * resampled[:, :2] / resampled[:, 2:], [2.5, 97.5], axis=0).T.tolist()
    count_interval, time_interval = (tuple(x) if len(totals) > 1 else None for x in bounds)
    every = np.concatenate(sizes)
    per_minute, seconds = (60 * totals[:, :2].sum(0) / lengths.sum()).tolist()
    return Events(len(every), int(every.sum()), per_minute, seconds, count_interval, time_interval, every / rate)
