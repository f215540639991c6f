"""A data folder: its channels, its dictionaries, and each split as aligned streams of ids."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Int

from unitjax.core.errors import UserError
from unitjax.data.formats.dictionary import EOS, SPECIALS, UNK, Dictionary, listed, report_unknown
from unitjax.data.formats.indexed import idx_path, open_indexed
from unitjax.data.formats.text import Shard, cached_text
from unitjax.data.formats.unit_text import refuse_non_units
from unitjax.data.shapes import Frames

Format = Literal["auto", "raw", "mmap", "lazy", "cached", "fasta", "huffman"]
ChannelShards = dict[str, list[Shard]]  # by channel

UNNAMED_CHANNEL = "unit"  # of a folder that has just dict.txt and train.idx, as for fairseq's language models

_NOT_CHANNELS = {"bak", "bin", "csv", "fasta", "id", "ids", "idx", "json", "jsonl", "log", "names", "tsv", "txt"}
_SAMPLE_TOKENS = 2**18
_WIDEST_GAP = 10  # beside train.km, train.km3 is a shard, but train.km500 is another channel


def dictionary_path(folder: Path, channel: str) -> Path:
    path, unnamed = folder / f"dict.{channel}.txt", folder / "dict.txt"
    return unnamed if channel == UNNAMED_CHANNEL and unnamed.is_file() and not path.exists() else path


def dictionary_channels(folder: Path) -> list[str]:
    return sorted(path.name[len("dict.") : -len(".txt")] for path in folder.glob("dict.*.txt"))


def file_channels(folder: Path, split: str) -> list[str]:
    """A split's channels: the NAME of every file SPLIT.NAME, apart from metadata files and numbered shards."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    pattern = re.compile(rf"{re.escape(split)}\.([\w-]+)(\.idx|\.fasta)?")
    names = {match[1] for path in folder.iterdir() if (match := pattern.fullmatch(path.name))} - _NOT_CHANNELS
    numbers = range(1, len(names) + _WIDEST_GAP)
    names -= {f"{name}{number}" for name in names if not name[-1].isdigit() for number in numbers}
    return sorted(names) or [UNNAMED_CHANNEL] * idx_path(folder / split).is_file()


def no_channels(folder: Path, split: str) -> UserError:
    return UserError(f"{folder} has no files such as {split}.unitA or {split}.unitA.idx (unpack compressed ones).")


def open_split(
    folder: Path,
    split: str,
    channels: Sequence[str],
    form: Format = "auto",
    read_text: Callable[[Path], Shard] = cached_text,
) -> ChannelShards:
    """Every numbered shard of every channel, checked to be aligned. Empty if the split is not there."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    shards: ChannelShards = {channel: [] for channel in channels}
    for number in itertools.chain([""], itertools.count(1)):
        found = {}
        for channel in channels:
            # Shards are numbered after the split or the channel; the last is fairseq-preprocess's own name.
            names = [f"{split}{number}.{channel}", f"{split}.{channel}{number}"]
            if number and f"{channel}{number}" in channels:
                names.pop()
            names.append(f"{split}{number}.{channel}-None.{channel}")
            if channel == UNNAMED_CHANNEL and idx_path(folder / f"{split}{number}").is_file():
                names.append(f"{split}{number}")
            opened = (open_shard(folder / name, channel, form, read_text) for name in names)
            if shard := next(filter(None, opened), None):
                found[channel] = dataclasses.replace(shard, is_channel=True)
        if not found:
            if not number:
                return {}
            refuse_shard_gap(folder, split, channels, len(shards[channels[0]]))
            return shards
        for channel in channels:
            if channel not in found:
                present = next(iter(found.values())).origin
                raise UserError(f"{present} has no partner {folder / f'{split}{number}.{channel}'}.")
            _check_aligned(found[channels[0]], found[channel])
            shards[channel].append(found[channel])
    raise AssertionError("unreachable")


def refuse_shard_gap(folder: Path, split: str, channels: Sequence[str], count: int) -> None:
    """Refuses a numbered file of these channels, or languages, that is not among the split's first `count` shards.

    It may follow a shard that was lost, or be another split, so neither reading it nor leaving it out is safe.
    """
    if split[-1:].isdigit():  # test10 is no shard of test1
        return
    stem, channel = re.escape(split), f"(?:{'|'.join(map(re.escape, channels))})"
    after_split = rf"{stem}([0-9]+)(?:\.{channel}-(?:{channel}|None))?\.{channel}"
    pattern = re.compile(rf"(?:{after_split}|{stem}\.({channel}([0-9]+)))(?:\.idx)?")
    own_channels = {*channels, *file_channels(folder, split), *dictionary_channels(folder)}
    read = set(map(str, range(1, count)))
    for path in sorted(folder.iterdir()):
        match = pattern.fullmatch(path.name)
        if match and match[2] not in own_channels and (match[1] or match[3]) not in read:
            raise UserError(
                f"{path} would be left out, since there is no {split}{count}.{channels[0]}. Number the shards "
                f"{split}, {split}1, {split}2 and so on without a gap, or rename this file if it is no shard."
            )


def open_shard(prefix: Path, channel: str, form: Format, read_text: Callable[[Path], Shard]) -> Shard | None:
    """Opens the text file or the indexed file at `prefix`, as `form` allows. Returns None if there is neither."""
    if form in ("fasta", "huffman"):
        raise UserError(f"The {form} format is not supported: use raw text or mmap.")
    if form in ("auto", "raw") and prefix.is_file():
        return read_text(prefix)
    if form != "raw" and idx_path(prefix).is_file():
        shard = open_binary(prefix, channel)
        if form != "auto" and shard.file.legacy == (form == "mmap"):
            raise UserError(f"{idx_path(prefix)} is not in the {form} format that dataset_impl asks for.")
        return shard
    if (fasta := prefix.with_name(prefix.name + ".fasta")).is_file():
        raise UserError(f"{fasta} is in the fasta format, which is not supported: use raw text or mmap.")
    return None


def open_binary(prefix: Path, channel: str) -> Shard:
    file, dictionary = open_indexed(prefix), dictionary_path(prefix.parent, channel)
    if not dictionary.is_file():
        raise UserError(f"{idx_path(prefix)} cannot be read without its dictionary, {dictionary}.")
    return Shard(idx_path(prefix), file, Dictionary.load(dictionary), from_text=False)


def _check_aligned(first: Shard, second: Shard) -> None:
    ours, theirs = first.file.sizes, second.file.sizes
    shared = min(len(ours), len(theirs))
    if len(unequal := np.flatnonzero(ours[:shared] != theirs[:shared])):
        line = unequal[0]
        raise UserError(
            f"Channels differ in length on line {line + 1}: {ours[line] - 1} units in {first.origin}, "
            f"{theirs[line] - 1} in {second.origin}."
        )
    check_line_counts(first, second)


def check_line_counts(first: Shard, second: Shard) -> None:
    ours, theirs = len(first.file.sizes), len(second.file.sizes)
    if ours != theirs:
        blank = (first if ours > theirs else second).file.sizes[min(ours, theirs) :].max() <= 1
        raise UserError(
            f"Line {min(ours, theirs) + 1} is in only one file: {first.origin} has {ours} lines, "
            f"{second.origin} has {theirs}.{' The extra lines are blank, and blank lines count.' if blank else ''}"
        )


def count_symbols(training: Iterable[Shard], held_out: Iterable[Shard] = ()) -> Counter[str]:
    """Counts for a new dictionary. A unit that is only held out counts 0, so that it can still be scored."""
    counts: Counter[str] = Counter()
    for weight, shards in ((1, training), (0, held_out)):
        for shard in shards:
            refuse_non_units(shard)
            counts.update({symbol: count * weight for symbol, count in shard.dictionary.rows})
    return counts


def all_shards(splits: Iterable[ChannelShards]) -> list[Shard]:
    return [shard for split in splits for shards in split.values() for shard in shards]


def own_dictionary(folder: Path, split: ChannelShards, named: Iterable[str] = ()) -> Dictionary:
    """A dictionary of a split's symbols, to read it without a model. `named` and listed symbols count as units."""
    for channel, shards in split.items():
        path = dictionary_path(folder, channel)
        known = {*named, *(Dictionary.load(path).symbols if path.is_file() else ())}
        for shard in shards:
            refuse_non_units(shard, known)
    return Dictionary.union([shard.dictionary for shard in all_shards([split])])


def check_coverage(shard: Shard, dictionary: Dictionary, origin: str) -> None:
    """Refuses a dictionary that knows under half of a shard's tokens, and reports any that it lacks."""
    refuse_non_units(shard, dictionary.ids)
    if shard.from_text:
        counts = np.array([0] * len(SPECIALS) + [count for _, count in shard.dictionary.rows])
    else:
        spread = slice(None, None, max(1, len(shard.file.stored) // _SAMPLE_TOKENS))
        counts = np.bincount(_checked_ids(shard, spread), minlength=len(shard.dictionary))
        counts[EOS] = 0
    lost = np.where(shard.dictionary.ids_in(dictionary) == UNK, counts, 0)
    if not lost.any():
        return
    examples = listed(shard.dictionary.symbols[index] for index in np.argsort(-lost, kind="stable") if lost[index])
    share = lost.sum() / counts.sum()
    message = f"{100 * share:.3g}% of the tokens of {shard.origin} are not in {origin}, such as {examples}."
    report_unknown(message, int(lost.sum()), int(counts.sum()))


def _checked_ids(shard: Shard, positions: Int[np.ndarray, "..."] | slice) -> Int[np.ndarray, "..."]:
    ids = shard.file.ids(positions)
    if ids.size and not 0 <= ids.min() <= ids.max() < len(shard.dictionary):
        raise UserError(
            f"{shard.origin} has ids from {ids.min()} to {ids.max()}, but its dictionary has "
            f"{len(shard.dictionary)} symbols: it was binarised with another one."
        )
    return ids


class Corpus:
    """A split's channels as one stream of frames, in the ids of the model's dictionaries."""

    def __init__(self, split: ChannelShards, dictionaries: Mapping[str, Dictionary], dictionary_origin: str):
        self._channels = []
        for channel, shards in split.items():
            for shard in shards:
                check_coverage(shard, dictionaries[channel], dictionary_origin)
            self._channels.append([(shard, shard.dictionary.ids_in(dictionaries[channel])) for shard in shards])
        first = next(iter(split.values()))
        self.name = str(first[0].origin)
        self.sizes = np.concatenate([shard.file.sizes for shard in first])  # of lines, with their EOS
        self._shard_starts = np.cumsum([0] + [len(shard.file.stored) for shard in first])

    @functools.cached_property
    def _line_ends(self) -> Int[np.ndarray, " N"]:
        return self.sizes.cumsum(dtype=np.int64)

    def line(self, index: int, start: int = 0, frames: int | None = None) -> Int[np.ndarray, "C T"]:
        """The ids of up to `frames` frames of one line, without its EOS."""
        end = int(self._line_ends[index]) - 1
        first = end + 1 - int(self.sizes[index]) + start
        return self.take(np.arange(first, end if frames is None else min(first + frames, end))[None])[0]

    def take(self, positions: Int[np.ndarray, "B T"]) -> Frames:
        """The ids of every channel at these positions of the stream."""
        frames = np.empty((len(positions), len(self._channels), positions.shape[1]), np.int32)
        sharded = len(self._shard_starts) > 2
        shard_of = np.searchsorted(self._shard_starts, positions, "right") - 1 if sharded else np.zeros(1, int)
        for index in np.flatnonzero(np.bincount(shard_of.ravel())):
            inside = shard_of == index if sharded else ...
            local = positions[inside] - self._shard_starts[index]
            for channel, shards in enumerate(self._channels):
                shard, table = shards[index]
                frames[:, channel][inside] = table[_checked_ids(shard, local)]
        return frames
