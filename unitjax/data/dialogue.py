"""The dialogue task's data: its options, its dictionary, and blocks of frames with their targets."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from unitjax.core.errors import UserError
from unitjax.core.options import BreakMode, Count, Folder, Natural, options, refuse_set
from unitjax.data import corpus
from unitjax.data.batching.blocks import Blocks, ShortenMethod
from unitjax.data.batching.collate import Arrays
from unitjax.data.batching.examples import local_folder
from unitjax.data.batching.targets import TurnTargets, run_targets
from unitjax.data.formats.dictionary import SPECIALS, Dictionary
from unitjax.data.shapes import Indices
from unitjax.data.simulator import simulated_corpus

log = logging.getLogger(__name__)

_SCAN_FRAMES = 2**20


@options
class DataConfig:
    path: Folder = None
    """The data folder, or several with colons between them, used an epoch each. None is the simulated corpus."""
    channels: tuple[str, ...] | None = None
    """The channels to read; by default all in the folder."""
    side_channels: tuple[str, ...] | None = None
    """The channels that are no speakers, such as pitch; by default those that the folder's units.json names."""
    silent_units: tuple[Natural, ...] | None = None
    """The units that are no speech, for predicting and counting turns; by default those of the folder's units.json."""
    train_subset: str = "train"
    """The split to train on."""
    valid_subset: str | None = "valid"
    """The splits of the first folder to validate on, with commas. The first chooses the best checkpoint."""
    dataset_impl: corpus.Format = "auto"
    """Which files to read; auto takes text if it is there, and otherwise the indexed files."""
    tokens_per_sample: Count = 1024
    """Frames in a block."""
    max_tokens: Count = 4096
    """Frames in one pass, over all devices."""
    max_sentences: Count | None = None
    """Rows in one pass, over all devices."""
    sample_break_mode: BreakMode = "none"
    """Cut anywhere (none), between lines (complete), within documents too (complete_doc), or at each line (eos)."""
    shorten_method: ShortenMethod = "none"
    """How to shorten lines that are longer than a block."""
    shorten_data_split_list: tuple[str, ...] = ()
    """The splits to shorten; by default all."""
    add_bos_token: bool = False
    """Put <s> in front of every block."""
    output_dictionary_size: Annotated[int, pydantic.Field(gt=len(SPECIALS))] | None = None
    """Predict only this many of the dictionary's first symbols; the others become <unk>."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count validation blocks over the position limit, instead of refusing them."""
    data_buffer_size: Natural = 4
    """Batches to read ahead."""

    def refuse_unused(self) -> None:
        """Refuses options that would have no effect. Construction allows them, because checkpoints may record them."""
        if self.shorten_method == "none":
            refuse_set(self, ["shorten_data_split_list"], "has no effect without a shorten_method")

    def folders(self) -> list[Path]:
        if self.path is None:
            log.info("Using simulated conversations, not speech. Set data.path to use your own.")
            return [simulated_corpus()]
        return [local_folder(part) for part in re.split(":(?!//)", self.path)]

    def find_channels(self, folder: Path) -> list[str]:
        if self.channels:
            return sorted(set(self.channels))
        present, named = corpus.file_channels(folder, self.train_subset), corpus.dictionary_channels(folder)
        if named and (others := sorted(set(present) - set(named))):
            raise UserError(
                f"{folder} has dictionaries for {', '.join(named)} but not for {', '.join(others)}. "
                "Say which channels to train on with data.channels."
            )
        if not (named or present):
            raise corpus.no_channels(folder, self.train_subset)
        return named or present

    def open(self, folder: Path, split: str, channels: Sequence[str]) -> corpus.ChannelShards:
        found = corpus.open_split(folder, split, channels, self.dataset_impl)
        if not found:
            kind = "" if self.dataset_impl == "auto" else f" in the {self.dataset_impl} format"
            raise UserError(f"{folder} has no {split}.{channels[0]}{kind}.")
        return found

    def blocks(
        self, frames: corpus.Corpus, split: str, seed: int, context: int = 0, limit: int | None = None
    ) -> Blocks:
        shortened = not self.shorten_data_split_list or split in self.shorten_data_split_list
        blocks = Blocks(
            frames,
            self.tokens_per_sample,
            self.sample_break_mode,
            add_bos=self.add_bos_token,
            shorten=self.shorten_method if shortened else "none",
            output_size=self.output_dictionary_size,
            context=context,
            limit=limit,
            seed=seed,
        )
        if frames.sizes.max(initial=0) <= 1:
            raise UserError(f"{frames.name} holds no units.")
        return blocks


def new_dictionary(
    folder: Path,
    channels: Sequence[str],
    training: Sequence[corpus.ChannelShards],
    held_out: Sequence[corpus.ChannelShards],
) -> tuple[Dictionary, str]:
    """One dictionary for all channels, which share the embeddings, and where it came from."""
    paths = {channel: corpus.dictionary_path(folder, channel) for channel in channels}
    given = {channel: path for channel, path in paths.items() if path.is_file()}
    dictionaries = [Dictionary.load(path) for path in given.values()]
    log.info("Using %s", ", ".join(map(str, given.values())) or "a dictionary counted from the training data")

    def without_dictionary(splits: Sequence[corpus.ChannelShards]) -> list[corpus.Shard]:
        return [shard for split in splits for channel in split if channel not in given for shard in split[channel]]

    if len(given) < len(channels):
        counts = corpus.count_symbols(without_dictionary(training), without_dictionary(held_out))
        dictionaries.append(Dictionary.from_counts(counts))
    return Dictionary.union(dictionaries), " or ".join(map(str, given.values())) or "the dictionary"


def occurring_symbols(corpora: Sequence[corpus.Corpus], channels: int, dictionary: Dictionary) -> list[list[str]]:
    """For each channel, the units that it has in any of the corpora. This reads them whole."""
    seen = np.zeros((channels, len(dictionary)), bool)
    for frames in corpora:
        total = int(frames.sizes.sum(dtype=np.int64))
        for start in range(0, total, _SCAN_FRAMES):
            (ids,) = frames.take(np.arange(start, min(start + _SCAN_FRAMES, total))[None])
            np.put_along_axis(seen, ids, True, 1)
    return [[dictionary.symbols[index] for index in np.flatnonzero(row & dictionary.units())] for row in seen]


def check_lengths(blocks: Blocks, limit: int, name: str, *, skip: bool) -> None:
    """Refuses blocks over the position limit, or says how many will be skipped."""
    too_long = int((blocks.lengths > limit).sum())
    if not too_long:
        return
    problem = (
        f"{too_long} of the {len(blocks.lengths)} blocks of {name} are over the model's limit of {limit} positions "
        f"(the longest has {blocks.lengths.max()})."
    )
    if not skip or too_long == len(blocks.lengths):
        skipping = "" if too_long == len(blocks.lengths) else ", or set skip_invalid_size_inputs_valid_test"
        raise UserError(f"{problem} Use sample_break_mode=none with a tokens_per_sample that fits{skipping}.")
    log.warning("%s They are skipped.", problem)


@dataclasses.dataclass(frozen=True)
class DialogueExamples:
    """Reads blocks with their targets; see `run_targets` and `TurnTargets`."""

    blocks: Blocks
    delayed: bool
    cap: int | None
    turns: TurnTargets | None = None

    def read(self, indices: Indices, width: int, epoch: int) -> Arrays:
        source, target = self.blocks.read(indices, width, epoch)
        overrun = self.blocks.overrun(indices, self.cap, epoch)
        rows = run_targets(source, target, overrun, delayed=self.delayed, cap=self.cap)
        return rows | self.turns(self.blocks.read_on(indices, width + self.turns.reach, epoch)) if self.turns else rows
