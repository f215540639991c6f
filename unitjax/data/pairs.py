"""Language pairs: which two a folder holds, their files, and their dictionaries."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import read_lines
from unitjax.core.options import Count, Natural, Subwords, options
from unitjax.data import corpus
from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.examples import ExampleConfig
from unitjax.data.batching.plan import Order
from unitjax.data.batching.sequences import SequenceSplit
from unitjax.data.formats.dictionary import EOS, SPECIALS, UNK, Dictionary, listed, report_unknown
from unitjax.data.formats.lines import Lines, locate
from unitjax.data.formats.text import Shard, cached_text
from unitjax.data.shapes import Indices

log = logging.getLogger(__name__)

_TOLERATED_UNKNOWN = 10


@options
class DataConfig(ExampleConfig):
    source_lang: str | None = None
    """The source's file suffix; by default inferred from the file names."""
    target_lang: str | None = None
    """The target's file suffix; by default inferred from the file names."""
    dataset_impl: corpus.Format = "auto"
    """Which files to read; auto takes text if it is there, and otherwise the indexed files."""
    threshold: Natural = 0
    """Where the folder has no dictionary, leave out of the new one the words that are rarer than this."""
    post_process: Subwords | None = None
    """How the target's words were split, so that output and BLEU have them whole."""
    sample_without_replacement: Count | None = None
    """An epoch is this many batches, and no batch comes again before all have come."""
    truncate_source: bool = False
    """Cut sources that are over model.max_source_positions, instead of leaving them out or refusing them."""
    sort_by_source_size: bool = False
    """Train from the shortest sources to the longest, instead of in random order."""


class Pair(NamedTuple):
    source: str
    target: str

    def agrees_with(self, source: str | None, target: str | None) -> bool:
        """Whether it has each of the languages that are given."""
        return source in (None, self.source) and target in (None, self.target)


def named_pairs(folder: Path, split: str | None = None) -> set[Pair]:
    """The directions that names such as train.de-en.de.idx state, in one split or in any."""
    pairs, stem = set(), re.escape(split) if split else ".+?"
    for path in folder.glob("*"):
        if match := re.fullmatch(rf"{stem}\.([\w-]+)\.([\w-]+?)(\.idx)?", path.name):
            both, own = match[1], match[2]
            if both.startswith(f"{own}-"):
                pairs.add(Pair(own, both[len(own) + 1 :]))
            elif both.endswith(f"-{own}"):
                pairs.add(Pair(both[: -len(own) - 1], own))
    return pairs


def infer_pair(folder: Path, split: str, source: str | None = None, target: str | None = None) -> Pair:
    """The pair that file names such as train.de-en.de.idx or train.de give. A given language may reverse it."""
    if source and target:
        return Pair(source, target)
    names = corpus.file_channels(folder, split)
    if len(names) == 1:
        names = sorted({*names, *corpus.dictionary_channels(folder)})
    pairs = named_pairs(folder, split) or set(itertools.starmap(Pair, itertools.combinations(names, 2)))
    if source or target:
        both_ways = pairs | {Pair(second, first) for first, second in pairs}
        pairs = {pair for pair in both_ways if source == pair.source or target == pair.target}
    if len(pairs) != 1:
        found = " and ".join("-".join(pair) for pair in sorted(pairs)) or "no pair"
        raise UserError(
            f"The names of the {split} files in {folder} give {found}. Files are named like {split}.de and "
            f"{split}.en, or {split}.de-en.de.idx; source_lang and target_lang say which to read."
        )
    return pairs.pop()


def open_sides(
    folder: Path,
    split: str,
    pair: Pair,
    form: corpus.Format = "auto",
    read_text: Callable[[Path], Shard] = cached_text,
    *,
    sharded: bool = True,
) -> tuple[list[Shard], list[Shard]]:
    """The numbered shards of the source and of the target. Both are empty if the split is not there."""
    infixes = [f".{pair.source}-{pair.target}", f".{pair.target}-{pair.source}", "", f".{pair.source}-None"]

    def find(stem: str, language: str) -> Shard | None:
        opened = (
            corpus.open_shard(folder / f"{stem}{infix}.{language}", language, form, read_text) for infix in infixes
        )
        return next(filter(None, opened), None)

    sources: list[Shard] = []
    targets: list[Shard] = []
    for number in itertools.count() if sharded else [0]:
        source, target = (find(f"{split}{number or ''}", language) for language in pair)
        if source is None and target is None:
            break
        if source is None or (number and bool(target) != bool(targets)):
            lone = source if source and not target else target if source is None else sources[0]
            raise UserError(f"{lone and lone.origin} has no partner in the other language.")
        sources.append(source)
        if target:
            corpus.check_line_counts(source, target)
            targets.append(target)
    return sources, targets


def new_dictionaries(
    sides: Sequence[Sequence[Shard]], given: Sequence[Path | None], *, joined: bool, **shape: int | None
) -> list[Dictionary]:
    """For each side the dictionary that is given, or else one of its counts; or one dictionary for both."""

    def counted(shards: Sequence[Shard]) -> Dictionary:
        dictionary = Dictionary.from_counts(corpus.count_symbols(shards), **shape)  # type: ignore[arg-type]
        if not dictionary.units().any():
            raise UserError(f"The dictionary of {shards[0].origin} would be empty.")
        return dictionary

    if joined and not any(given):
        return [counted([*sides[0], *sides[1]])] * 2
    for path, side in zip(given, sides, strict=True):
        log.info("Using %s", path or f"a dictionary counted from {side[0].origin}")
    dictionaries = [Dictionary.load(path) if path else counted(side) for path, side in zip(given, sides, strict=True)]
    return [Dictionary.union(dictionaries)] * 2 if joined else dictionaries


def as_lines(shards: Sequence[Shard], dictionary: Dictionary, origin: str) -> Lines:
    """The shards' sentences in the ids of `dictionary`, which `origin` names in messages."""
    stream = corpus.Corpus({"": list(shards)}, {"": dictionary}, origin)
    return Lines(stream.sizes, lambda positions: stream.take(positions)[:, 0])


@dataclasses.dataclass
class Sentences:
    """Source sentences as ids, read as batches that are padded on the left."""

    lines: Lines
    place: Callable[[int], str]

    def __post_init__(self) -> None:
        self.sizes = self.lines.sizes

    @classmethod
    def encode(
        cls, texts: Sequence[str], dictionary: Dictionary, place: Callable[[int], str], *, refuse: bool = True
    ) -> "Sentences":
        """Encodes tokenised text. Unknown words are reported: they suggest another language, case or tokenisation."""
        words = [text.split() for text in texts]
        unknown = [
            (row, x) for row, own in enumerate(words) for x in own if x not in dictionary.ids and "<unk>" not in x
        ]
        if unknown:
            total, examples = sum(map(len, words)), listed(word for _, word in unknown)
            problem = f"{place(unknown[0][0])}: {len(unknown)} of {total} words are unknown, such as {examples}."
            advice = "Tokenise the text as the training data was."
            report_unknown(problem, len(unknown), total, advice, tolerated=_TOLERATED_UNKNOWN if refuse else total)
        return cls(Lines.of(np.append(dictionary.encode(own), [EOS]) for own in words), place)

    @classmethod
    def of_shards(cls, shards: Sequence[Shard], dictionary: Dictionary, origin: str) -> "Sentences":
        ends = np.cumsum([len(shard.file.sizes) for shard in shards])

        def place(index: int) -> str:
            number, line = locate(ends, index)
            return f"{shards[number].origin}, line {line + 1}"

        return cls(as_lines(shards, dictionary, origin), place)

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        return {"source": self.lines.take(indices, width, pad_left=True), "source_lengths": self.lines.lengths(indices)}


def input_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, or of one such as test.de-en.de.idx with its dictionary beside it."""
    if path.suffix != ".idx":
        return read_lines(path)
    prefix = path.with_suffix("")
    return written_lines([corpus.open_binary(prefix, prefix.suffix[1:])])


def written_lines(shards: Sequence[Shard]) -> Iterator[str]:
    """Decodes shards to text. An <unk> becomes <<unk>>, so that it matches nothing that a model writes."""
    for shard in shards:
        lines = Lines(shard.file.sizes, shard.file.ids)
        for index in range(len(lines)):
            yield shard.dictionary.decode(lines[index][:-1]).replace(SPECIALS[UNK], f"<{SPECIALS[UNK]}>")


def paired(
    data: DataConfig, sources: Sentences, targets: Lines, references: Callable[[], Sequence[str]]
) -> SequenceSplit:
    """Joins sources and targets into a split. A pair counts towards `max_tokens` with its longer side."""
    lengths = np.maximum(sources.sizes, targets.sizes)
    order = Order(epoch_batches=data.sample_without_replacement)
    if data.sort_by_source_size:
        order = dataclasses.replace(order, by=sources.sizes, mix_batches=False)
    return SequenceSplit(sources, targets, references, lengths, order)
