"""Runs sessions over recordings, and measures how the model answered."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from unitjax.analysis.events import Activity, floor_transfers, inside_ipus, talking_over
from unitjax.core.errors import Unreadable, UserError
from unitjax.core.files import JsonObject
from unitjax.core.outputs import refuse_clash, writing_file, writing_folder
from unitjax.data.activity import levels, speaking
from unitjax.data.formats.audio import writing_wav
from unitjax.data.formats.units import FRAME_RATE
from unitjax.data.recordings import Recording, find_recordings, is_audio, read_each

if TYPE_CHECKING:
    from unitjax.serve.session import Reply, Talker

log = logging.getLogger(__name__)

_BENCHMARK_FILES = {"input.wav": "output.wav", "clean_input.wav": "clean_output.wav"}  # of Full-Duplex-Bench


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where the answer to each recording goes."""

    answers: dict[Recording, Path]
    named_by_user: bool = False  # such a file is replaced; in a folder, only earlier answers are

    @classmethod
    def of(cls, source: Path, output: Path | None) -> "Plan":
        """In a Full-Duplex-Bench folder only the inputs are read, and by default each answer goes beside its own."""
        recordings = find_recordings(source)
        if output and source.is_dir() and output.resolve() != source.resolve():  # earlier answers may lie in the source
            recordings = [
                x for x in recordings if not x.paths[0].resolve().is_relative_to(output.resolve())
            ] or recordings
        examples = [each for each in recordings if each.paths[0].name in _BENCHMARK_FILES] if source.is_dir() else []
        if output is None and not examples:
            raise UserError("Give --output: a .wav file for one recording, or a folder.")
        if output and is_audio(output):
            if output.suffix.lower() != ".wav" or source.is_dir() or len(recordings) > 1:
                raise UserError(f"The output is a .wav file for one recording, or else a folder, and not {output}.")
            return cls({recordings[0]: output}, named_by_user=True)
        folder = output or source
        if examples:
            log.info("Answering the %d inputs of Full-Duplex-Bench, and no other recording.", len(examples))
            return cls({x: (folder / x.name).with_name(_BENCHMARK_FILES[x.paths[0].name]) for x in examples})
        # A manifest may name recordings outside its root.
        inside = ("/".join(part for part in x.name.split("/") if part not in ("", "..")) for x in recordings)
        return cls({x: folder / f"{name}.wav" for x, name in zip(recordings, inside, strict=True)})


def answer_recordings(talker: "Talker", plan: Plan, temperature: float, seed: int) -> JsonObject:
    """Writes the model's answer to the first channel of each recording, and returns its `responsiveness`."""

    def answer(recording: Recording) -> Activity:
        path, write = plan.answers[recording], functools.partial(_write_answer, talker, recording, temperature, seed)
        if plan.named_by_user:
            with writing_file(path, recording.paths[0]) as scratch:
                return write(scratch)
        with writing_folder(path.parent, "talk", keep_earlier=True) as staged:
            return write(staged / path.name)

    for path in () if plan.named_by_user else plan.answers.values():
        refuse_clash(path.parent, "talk", [path.name])
    recordings = tqdm(plan.answers, unit="file", delay=2, disable=None, leave=False)
    return responsiveness([activity for _, activity in read_each(recordings, answer)], FRAME_RATE)


def responsiveness(conversations: list[Activity], frame_rate: float) -> JsonObject:
    """How soon the model takes a turn after the user, and during what share of the user's speech it talks."""
    latencies, share = [], talking_over(conversations, 0, frame_rate)
    for activity in conversations:
        user, _ = inside = inside_ipus(activity, frame_rate)
        ends, offsets = floor_transfers(inside, frame_rate)
        latencies += (offsets[user[ends - 1] & ~user[ends]] / frame_rate).tolist()
    return {
        "recordings": len(conversations),
        "responses": len(latencies),
        "median_latency_seconds": round(float(np.median(latencies)), 3) if latencies else None,
        "talking_over": None if share is None else round(share, 3),
    }


def _write_answer(talker: "Talker", recording: Recording, temperature: float, seed: int, path: Path) -> Activity:
    """Returns who speaks when, by loudness."""
    session, hop = talker.session(temperature=temperature, seed=seed), round(talker.rate / FRAME_RATE)

    def replies() -> Iterator["Reply"]:
        yield from (session.push(block[0]) for block in recording.blocks(talker.rate))
        yield session.finish()

    loudness = []
    with writing_wav(path, talker.rate, 1) as write:
        for reply in replies():
            write(reply.samples)
            loudness.append(levels(np.stack([reply.heard, reply.samples]), hop))
    if not sum(part.size for part in loudness):
        raise Unreadable(f"{recording.paths[0]} is shorter than one frame.")
    return speaking(loudness)
