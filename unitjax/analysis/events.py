"""Finds the events of turn-taking in voice activity. IPUs, pauses, gaps and overlaps are those of the dGSLM paper."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

JOINED_SECONDS = 0.2  # the longest silence inside an inter-pausal unit (IPU)
BACKCHANNEL_SECONDS = 1.0  # the longest backchannel, and the least silence of its speaker on each side

Activity = Bool[np.ndarray, "speakers frames"]  # who speaks when
Runs = tuple[Int[np.ndarray, " runs"], Int[np.ndarray, " runs"]]  # starts and lengths, in frames


def runs(mask: Bool[np.ndarray, " frames"]) -> Runs:
    """The start and the length of each stretch of True."""
    starts, ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    return starts, ends - starts


def inner_runs(mask: Bool[np.ndarray, " frames"]) -> Runs:
    """The `runs` that touch neither end."""
    starts, sizes = runs(mask)
    inner = (starts > 0) & (starts + sizes < len(mask))
    return starts[inner], sizes[inner]


def inside_ipus(active: Activity, frame_rate: float) -> Activity:
    """Voice activity with the short silences inside an IPU filled in."""
    inside = active.copy()
    for row in inside:
        for start, size in zip(*inner_runs(~row), strict=True):
            row[start : start + size] = size <= round(JOINED_SECONDS * frame_rate)
    return inside


def talking_over(dialogues: Sequence[Activity], speaker: int, frame_rate: float) -> float | None:
    """The share of a speaker's IPUs during which another talks, or None if that speaker never does."""
    inside = np.concatenate([inside_ipus(active, frame_rate) for active in dialogues], 1)
    return float((inside.sum(0) > 1)[inside[speaker]].mean()) if inside[speaker].any() else None


def backchannels(inside: Bool[np.ndarray, " frames"], frame_rate: float) -> Runs:
    """One speaker's short IPUs that stand alone."""
    (starts, sizes), limit = runs(inside), round(BACKCHANNEL_SECONDS * frame_rate)
    silences = np.append(starts, len(inside)) - np.append(0, starts + sizes)
    alone = (sizes <= limit) & (silences[:-1] >= limit) & (silences[1:] >= limit)
    return starts[alone], sizes[alone]


def floor_transfers(inside: Activity, frame_rate: float) -> Runs:
    """Where each turn ends, and how many frames later the next speaker starts, which is negative if they overlap.

    A backchannel does not take the floor, and neither does an IPU that ends before the turn that it falls in.
    """
    ipus = []
    for speaker, row in enumerate(inside):
        starts, sizes = runs(row)
        long = ~np.isin(starts, backchannels(row, frame_rate)[0])
        ipus += [(start, -size, speaker) for start, size in zip(starts[long], sizes[long], strict=True)]
    transfers, holder, turn_end = [], None, 0
    for start, minus_size, speaker in sorted(ipus):
        if start - minus_size > turn_end:
            if holder not in (None, speaker):
                transfers.append((turn_end, start - turn_end))
            holder, turn_end = speaker, start - minus_size
    ends, offsets = np.array(transfers, int).reshape(-1, 2).T
    return ends, offsets


def find_events(active: Activity, frame_rate: float) -> dict[str, Runs]:
    """The starts and lengths of each kind of event, in frames. An interruption is a floor transfer in overlap."""
    inside = inside_ipus(active, frame_rate)
    starts, sizes = inner_runs(inside.sum(0) == 0)
    same_speaker = (inside[:, starts - 1] & inside[:, starts + sizes]).any(0)
    turn_ends, offsets = floor_transfers(inside, frame_rate)
    return {
        "ipu": _joined([runs(row) for row in inside]),
        "pause": (starts[same_speaker], sizes[same_speaker]),
        "gap": (starts[~same_speaker], sizes[~same_speaker]),
        "overlap": runs(inside.sum(0) > 1),
        "backchannel": _joined([backchannels(row, frame_rate) for row in inside]),
        "interruption": ((turn_ends + offsets)[offsets < 0], -offsets[offsets < 0]),
        "floor_transfer": (turn_ends, offsets),
    }


def _joined(parts: list[Runs]) -> Runs:
    starts, sizes = np.concatenate(parts, 1)
    return starts, sizes
