"""Turn-taking reports: of real dialogues, and of a model's continuations beside them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unitjax.analysis.report import Report
from unitjax.analysis.turns import activity, turn_taking
from unitjax.command_options import Continuations
from unitjax.data import corpus
from unitjax.data.dialogue import DataConfig
from unitjax.data.dictionary import Dictionary
from unitjax.data.recordings import channel_names, find_recordings, is_audio
from unitjax.data.records import read_records, unit_channels
from unitjax.data.units import FRAME_RATE, Units
from unitjax.errors import UserError

if TYPE_CHECKING:
    from unitjax.tasks.dialogue_model import DialogueModel

Silent = Sequence[int | str] | None


def describe_turns(path: Path, split: str, silent_units: Silent, speakers: Sequence[str] = ()) -> Report:
    """Of a folder of units, a file of records, or recordings."""
    rate, active = FRAME_RATE, []
    if path.is_dir() and (channels := corpus.file_channels(path, split) or corpus.dictionary_channels(path)):
        units, shards = Units.in_folder(path), DataConfig().open(path, split, channels)
        dictionary = Dictionary.union([shard.dictionary for shard in corpus.all_shards([shards])])
        frames = corpus.Corpus(shards, dict.fromkeys(channels, dictionary), "its dictionary")
        speech = ~np.isin(dictionary.symbols, _silent(silent_units, units, [dictionary]))
        rate, active = units.frame_rate or rate, [speech[frames.line(index)] for index in range(len(frames.sizes))]
    elif path.is_file() and not is_audio(path) and path.suffix.lower() != ".tsv":
        for place, record in read_records(path):
            channels = unit_channels(record, place)
            active.append(activity(record, silent_units, place))
    else:
        if silent_units is not None:
            raise UserError(f"{path} has no {split} units, and silent_units has no effect on audio.")
        active = [activity(recording, None, "") for recording in find_recordings(path, speakers)]
        channels, speakers = channel_names(len(active[0])), ()
    if speakers:
        raise UserError("speakers has no effect on units.")
    return Report({"real": turn_taking(active, frame_rate=rate)}, {"real": active[0]}, channels, rate)


def compare_turns(
    model: "DialogueModel",
    data: str | os.PathLike[str] | None = None,
    split: str = "valid",
    *,
    silent_units: Silent = None,
    **options: Any,
) -> Report:
    """Continues excerpts of a split, by default of the data trained on. The options are those of `Continuations`.

    Only what follows the prompts is counted, in the real excerpts too, so the cuts bias all sets alike.
    """
    settings = Continuations(**options)
    frames, units = model.open_split(data, split)
    silent, rate = _silent(silent_units, units, list(model.dictionaries.values())), units.frame_rate or FRAME_RATE
    start = min(model.context // 2, 500) if settings.prompt_frames is None else settings.prompt_frames
    excerpts = list(_excerpts(frames, start, settings))
    prompts = [model.codec.decode(excerpt[:, :start]) for excerpt in excerpts]
    sets = {"real": list(map(model.codec.decode, excerpts))}
    shared = {"frames": settings.frames, "top_k": settings.top_k, "top_p": settings.top_p, "seed": settings.seed}
    for temperature in settings.temperatures:
        sets[f"T = {temperature:g}"] = model.sample(prompts, temperature=temperature, **shared)
    active = {name: [activity(dict(enumerate(x.values())), silent, name) for x in own] for name, own in sets.items()}
    turns = {name: turn_taking([x[:, start:] for x in own], frame_rate=rate) for name, own in active.items()}
    return Report(turns, {name: own[len(own) // 2] for name, own in active.items()}, model.channels, rate, start)


def _excerpts(frames: corpus.Corpus, prompt_frames: int, settings: Continuations) -> Iterator[np.ndarray]:
    """Spread evenly over the split. No frame is in two continuations."""
    counts = ((frames.sizes - 1 - prompt_frames) // settings.frames).clip(0)
    if not (total := int(counts.sum())):
        raise UserError(
            f"The longest line of {frames.name} has {frames.sizes.max(initial=1) - 1} frames, fewer than "
            f"prompt_frames and frames together ({prompt_frames} + {settings.frames}). Lower them."
        )
    ends = counts.cumsum()
    for number in np.linspace(0, total - 1, min(settings.prompts, total)).round().astype(int):
        line = int(np.searchsorted(ends, number, "right"))
        start = (number - ends[line] + counts[line]) * settings.frames
        yield frames.line(line, start, prompt_frames + settings.frames)


def _silent(given: Silent, units: Units, dictionaries: Sequence[Dictionary]) -> list[str]:
    if (silent := units.silent_units if given is None else given) is None:
        raise UserError("It is not known which units are silence. Name them, as in --silent-units=0,1.")
    if not any(str(unit) in dictionary.ids for unit in silent for dictionary in dictionaries):
        raise UserError(f"None of the silent units ({', '.join(map(str, silent))}) occurs.")
    return list(map(str, silent))
