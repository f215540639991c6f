"""Turn-taking reports: of real dialogues, of a model's continuations beside them, and of its predictions."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from unitjax.analysis.events import Activity, talking_over
from unitjax.analysis.report import PredictionReport, Report
from unitjax.analysis.turn_prediction import score_tests
from unitjax.analysis.turns import activity, rate_of, silent_symbols, turn_taking
from unitjax.core.errors import UserError, optional, suggestion
from unitjax.core.files import JsonObject, PathLike
from unitjax.data import corpus
from unitjax.data.activity import speaking_in
from unitjax.data.channels import SideChannels, all_speakers, check_side_channels, side_channels_among
from unitjax.data.dialogue import DataConfig
from unitjax.data.formats.dictionary import SPECIALS, UNK, Dictionary
from unitjax.data.formats.json_lines import Record, read_records
from unitjax.data.formats.lines import locate
from unitjax.data.formats.units import FRAME_RATE, Units
from unitjax.data.recordings import channel_names, find_recordings, is_audio, read_each, survey
from unitjax.data.records import UnitRecord, channel_rows, speakers_of, units_of, with_folder_units
from unitjax.tasks import keywords
from unitjax.tasks.dialogue.flags import Continuations

if TYPE_CHECKING:
    from unitjax.tasks.dialogue.model import DialogueModel

log = logging.getLogger(__name__)

Silent = Sequence[int | str] | None

_PROMPT_SECONDS, _CONTINUATION_SECONDS = 10, 20
_BASELINE_FRAMES = 10**7  # of the training split, for the baselines of turn prediction


class _Split(NamedTuple):
    """A split in a model's ids, with what is needed to tell who speaks in it."""

    frames: corpus.Corpus
    speakers: list[str]
    silent: list[str]
    frame_rate: float

    @classmethod
    def open(
        cls, model: "DialogueModel", data: PathLike | None, split: str, silent: Silent, side_channels: SideChannels
    ) -> "_Split":
        frames, units = model.open_split(data, split)
        stored = units.side_channels if model.units.side_channels is None else model.units.side_channels
        speakers = _speakers(model.channels, side_channels, stored, "The model")
        symbols = _silent(silent, units, list(model.dictionaries.values()))
        return cls(frames, speakers, symbols, units.frame_rate or FRAME_RATE)

    def activity(self, record: Record) -> Activity:
        return activity([record[name].split() for name in self.speakers], self.silent, self.frames.name, ())

    def lines(self, model: "DialogueModel", most_frames: float = np.inf) -> list[Record]:
        """The first lines that are not empty, up to the one that reaches `most_frames`."""
        sizes = self.frames.sizes
        chosen = np.flatnonzero((sizes > 1) & (sizes.cumsum(dtype=np.int64) - sizes < most_frames))
        return [model.tokenizer.decode(self.frames.line(index)) for index in chosen.tolist()]

    def settings(self, model: "DialogueModel") -> JsonObject:
        """What a paper needs to say about a report's origin."""
        return {"checkpoints": model.origins, "data": self.frames.name, "silent_units": self.silent}


def describe_turns(
    path: Path,
    split: str = "valid",
    silent_units: Silent = None,
    speakers: Sequence[str] = (),
    side_channels: SideChannels = None,
) -> Report:
    """Reports the turn-taking in a split of units, a file of records or recordings, without side channels."""
    if path.is_dir() and (channels := _channels(path, split)):
        units = Units.in_folder(path)
        channels = _speakers(channels, side_channels, units.side_channels, path)
        rate, shards = units.frame_rate or FRAME_RATE, DataConfig().open(path, split, channels)
        dictionary = corpus.own_dictionary(path, shards, silent_symbols(silent_units) or ())
        frames = corpus.Corpus(shards, dict.fromkeys(channels, dictionary), "its dictionary")
        speech = ~np.isin(dictionary.symbols, _silent(silent_units, units, [dictionary]))
        dialogues: list[Any] = [speech[frames.line(index)] for index in range(len(frames.sizes))]
        unused: dict[str, object] = {"speaker_files": speakers}
    elif path.exists() and not (path.is_dir() or is_audio(path) or path.suffix.lower() == ".tsv"):
        dialogues, channels, rate = _from_records(path, side_channels)
        unused = {"speaker_files": speakers, "split": split != "valid"}
    else:
        _, recordings = survey(find_recordings(path, speakers))
        rate, dialogues = FRAME_RATE, [active for _, active in read_each(recordings, speaking_in)]
        channels, unused = channel_names(len(dialogues[0])), {"silent_units": silent_units, "split": split != "valid"}
        unused["side_channels"] = side_channels
    if names := [name for name, given in unused.items() if given]:
        raise UserError(f"{names[0]} has no effect on what {path} holds.")
    if len(channels) == 1:
        log.warning("There is one channel, so there can be no gaps or overlaps. --speaker-files pairs audio files.")
    silent = silent_symbols(silent_units)
    turns = turn_taking(dialogues, silent, frame_rate=rate)
    return Report({"real": turns}, {"real": activity(dialogues[0], silent, "")}, channels, rate)


def _from_records(path: Path, side_channels: SideChannels) -> tuple[list[Any], list[str], float]:
    """Each record with its speakers alone, the first one's speakers, and the frame rate of all."""
    dialogues: list[Any] = []
    for place, record in with_folder_units(read_records(path), path):
        units = dataclasses.replace(units_of(record), side_channels=())
        dialogues.append(UnitRecord(channel_rows(record, speakers_of(record, place, side_channels), place), units))
        if (rate := rate_of(record, None)) != (first := rate_of(dialogues[0], None)):
            raise UserError(f"{place}: the frame rate is {rate:g} Hz, and that of the lines before it {first:g} Hz.")
    if not dialogues:
        raise UserError(f"{path} has no records.")
    return dialogues, speakers_of(dialogues[0], ""), rate


def _speakers(channels: Sequence[str], given: SideChannels, stored: SideChannels, origin: object) -> list[str]:
    side = side_channels_among(stored, channels) if given is None else check_side_channels(given, channels, origin)
    return all_speakers(channels, side, origin)


def _channels(folder: Path, split: str) -> list[str]:
    """The split's channels, or another's if it is missing, so that the error is about units and not audio."""
    found = corpus.file_channels(folder, split) or corpus.file_channels(folder, "train")
    return [name for name in found if not is_audio(Path(f"{split}.{name}"))] or corpus.dictionary_channels(folder)


@keywords.with_defaults_of(Continuations)
def compare_turns(
    model: "DialogueModel",
    data: PathLike | None = None,
    split: str = "valid",
    *,
    silent_units: Silent = None,
    side_channels: SideChannels = None,
    **options: Unpack[keywords.CompareTurns],
) -> Report:
    """Compares the turn-taking in excerpts of a split with that in the model's continuations of them.

    The data is by default that of training, and the options are those of `Continuations`.
    Only what follows the prompts is counted, in the real excerpts too, so the cuts bias all sets alike.
    """
    settings, real = Continuations(**options), _Split.open(model, data, split, silent_units, side_channels)
    if settings.given not in (None, *real.speakers):
        raise UserError(f"given cannot be {settings.given!r}. {suggestion(str(settings.given), real.speakers)}")
    usual_start = min(model.context // 2, round(_PROMPT_SECONDS * real.frame_rate))
    start = usual_start if settings.prompt_frames is None else settings.prompt_frames
    length = settings.frames or round(_CONTINUATION_SECONDS * real.frame_rate)
    calls, excerpts = zip(*_excerpts(real.frames, start, length, settings.prompts), strict=True)
    sets: dict[str, Sequence[Record]] = {"real": list(map(model.tokenizer.decode, excerpts))}
    prompts = [_prompt(record, start, length, settings.given) for record in sets["real"]]
    shared = keywords.DialogueSample(frames=0, top_k=settings.top_k, top_p=settings.top_p, seed=settings.seed)
    used = real.settings(model) | dataclasses.asdict(settings)
    used |= {"prompts": len(prompts), "prompt_frames": start, "frames": length}
    del used["temperatures"]
    origins = {"real": used}
    for temperature in settings.temperatures:
        sets[name := f"T = {temperature:g}"] = model.sample(prompts, **shared | {"temperature": temperature})
        origins[name] = used | {"temperature": temperature}

    active, rate = {name: list(map(real.activity, own)) for name, own in sets.items()}, real.frame_rate
    continued = {name: [x[:, start:] for x in own] for name, own in active.items()}
    turns = {name: turn_taking(own, frame_rate=rate, calls=calls) for name, own in continued.items()}
    shares = {}
    if settings.given:
        shares = {
            name: talking_over(own, real.speakers.index(settings.given), rate) or 0.0 for name, own in continued.items()
        }
    examples = {name: own[len(own) // 2] for name, own in active.items()}
    return Report(turns, examples, real.speakers, rate, start, origins, shares)


def score_turn_predictions(
    model: "DialogueModel",
    data: PathLike | None = None,
    split: str = "valid",
    *,
    silent_units: Silent = None,
    side_channels: SideChannels = None,
    seed: int = 0,
) -> PredictionReport:
    """Scores the model's predictions of turns in a split, by the four tests of Voice Activity Projection.

    The baselines learn from the training split of the same folder. `seed` draws the cases of the commoner answer.
    """
    optional("sklearn", "audio")
    asked, learned = (
        _Split.open(model, data, name, silent_units, side_channels) for name in (split, model.config.data.train_subset)
    )
    if len(asked.speakers) != 2:
        raise UserError(f"The tests are for two speakers, and the model has {len(asked.speakers)}.")
    if not (records := asked.lines(model)):
        raise UserError(f"{asked.frames.name} holds no units.")
    predictions = [{name: each[name] for name in asked.speakers} for each in model.predict_turns(records)]
    active = list(map(asked.activity, records))
    training = list(map(learned.activity, learned.lines(model, _BASELINE_FRAMES)))
    tests = score_tests(active, predictions, training, asked.frame_rate, seed)
    return PredictionReport(
        tests, (active[0], predictions[0]), asked.frame_rate, asked.settings(model) | {"seed": seed}
    )


def _prompt(excerpt: Record, start: int, length: int, given: str | None) -> Record:
    """An excerpt with the frames that the model is to generate marked as such."""
    free = [SPECIALS[UNK]] * length
    return {name: x if name == given else x.split()[:start] + free for name, x in excerpt.items()}


def _excerpts(frames: corpus.Corpus, prompt_frames: int, length: int, most: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields excerpts spread evenly over the split, each after its line. No frame is in two continuations."""
    counts = ((frames.sizes - 1 - prompt_frames) // length).clip(0)
    if not (total := int(counts.sum())):
        raise UserError(
            f"The longest line of {frames.name} has {frames.sizes.max(initial=1) - 1} frames, fewer than "
            f"prompt_frames and frames together ({prompt_frames} + {length}). Lower them."
        )
    ends = counts.cumsum()
    for number in np.linspace(0, total - 1, min(most, total)).round().astype(int):
        line, excerpt = locate(ends, number)
        yield line, frames.line(line, excerpt * length, prompt_frames + length)


def _silent(given: Silent, units: Units, dictionaries: Sequence[Dictionary]) -> list[str]:
    if (silent := silent_symbols(units.silent_units if given is None else given)) is None:
        raise UserError("It is not known which units are silence. Name them with silent_units, such as 0,1.")
    if not any(unit in dictionary.ids for unit in silent for dictionary in dictionaries):
        raise UserError(f"None of the silent units ({', '.join(silent)}) occurs.")
    return silent
