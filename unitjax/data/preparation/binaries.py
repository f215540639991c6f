"""Turns a folder of text into binaries and dictionaries that both unitjax and fairseq read."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from unitjax.core.errors import UserError
from unitjax.core.outputs import writing_folder
from unitjax.data import corpus, pairs
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.text import Shard, scan_text, write_shard
from unitjax.data.formats.units import Units
from unitjax.data.preparation.options import DialoguePreparation, PairPreparation


def prepare(data: Path, destdir: Path, **options: Any) -> list[Shard]:
    """Binarises dialogue text and returns the shards read. All channels share a dictionary, from the first split."""
    settings = DialoguePreparation(destdir=destdir, **options)
    splits, srcdict = settings.splits, settings.srcdict
    dictionary = Dictionary.load(srcdict) if srcdict else None
    names = splits or ("train", "valid", "test")
    channels = sorted(set(settings.channels)) if settings.channels else corpus.file_channels(data, names[0])
    if not channels:
        raise corpus.no_channels(data, names[0])
    earlier = Units.in_folder(destdir)
    units = Units.in_folder(data).joined(earlier, data, destdir)
    with _staging(destdir) as (read_text, staged):
        found = [corpus.open_split(data, name, channels, "raw", read_text) for name in names]
        for name, split in zip(names, found, strict=True):
            if not split and (splits or name == names[0]):
                raise UserError(f"{data / f'{name}.{channels[0]}'} does not exist.")
        if dictionary is None:
            counts = corpus.count_symbols(corpus.all_shards(found[:1]), corpus.all_shards(found[1:]))
            dictionary = Dictionary.from_counts(counts, **settings.shape)
        if not dictionary.units().any():
            raise UserError(f"The dictionary for {data} would be empty.")

        if units != earlier:
            units.write(staged)
        for channel in channels:
            _stage_dictionary(dictionary, channel, staged, destdir)
            for name, split in zip(names, found, strict=True):
                shards = split.get(channel, [])
                stems = [f"{name}.{channel}{number or ''}" for number in range(len(shards) + 1)]
                if f"{channel}{len(shards)}" not in channels:
                    _refuse_leftover(destdir, stems)
                for shard, stem in zip(shards, stems, strict=False):
                    corpus.check_coverage(shard, dictionary, str(srcdict or "the new dictionary"))
                    write_shard(shard, staged / stem, dictionary)
    return corpus.all_shards(found)


def prepare_pair(data: Path, destdir: Path, **options: Any) -> list[Shard]:
    """Binarises parallel text and returns the shards read. A split may have a source alone."""
    settings = PairPreparation(destdir=destdir, **options)
    splits, (srcdict, tgtdict) = settings.splits, settings.given
    names = splits or ("train", "valid", "test")
    pair = pairs.infer_pair(data, names[0], settings.source_lang, settings.target_lang)
    with _staging(destdir) as (read_text, staged):
        found = [pairs.open_sides(data, name, pair, "raw", read_text) for name in names]
        for name, (sources, targets) in zip(names, found, strict=True):
            if (not sources and (splits or name == names[0])) or (name == names[0] and not (targets or tgtdict)):
                raise UserError(f"{data / f'{name}.{pair.target if sources else pair.source}'} does not exist.")
        corpus.refuse_shard_gap(data, names[0], pair, len(found[0][0]))
        dictionaries = pairs.new_dictionaries(
            found[0], [srcdict, tgtdict], joined=settings.joined_dictionary, **settings.shape
        )
        for side, (language, dictionary) in enumerate(zip(pair, dictionaries, strict=True)):
            _stage_dictionary(dictionary, language, staged, destdir)
            for name, sides in zip(names, found, strict=True):
                stems = [f"{name}{number or ''}.{'-'.join(pair)}.{language}" for number in range(len(sides[side]) + 1)]
                _refuse_leftover(destdir, stems)
                for shard, stem in zip(sides[side], stems, strict=False):
                    corpus.check_coverage(shard, dictionary, f"the {language} dictionary")
                    write_shard(shard, staged / stem, dictionary)
    return [shard for sides in found for side in sides for shard in side]


@contextlib.contextmanager
def _staging(destdir: Path) -> Iterator[tuple[Callable[[Path], Shard], Path]]:
    """Yields a text reader and a staging folder, whose files move into `destdir` only if the block succeeds."""
    with (
        writing_folder(destdir, "preprocess", keep_earlier=True) as staged,
        tempfile.TemporaryDirectory(dir=staged) as scratch,
    ):
        yield lambda path: scan_text(path, Path(tempfile.mkdtemp(dir=scratch))), staged


def _stage_dictionary(dictionary: Dictionary, name: str, staged: Path, destdir: Path) -> None:
    existing = corpus.dictionary_path(destdir, name)
    if not existing.exists():
        corpus.dictionary_path(staged, name).write_text(dictionary.text(), encoding="utf-8")
    elif Dictionary.load(existing) != dictionary:
        raise UserError(
            f"{existing} is another dictionary, which other files may depend on. "
            f"Keep it with --srcdict={existing} (for a target, --tgtdict), or choose another folder."
        )


def _refuse_leftover(destdir: Path, stems: Sequence[str]) -> None:
    """Refuses an old shard that would follow the new ones. Its name is the last of `stems`."""
    if len(stems) > 1 and (leftover := destdir / f"{stems[-1]}.idx").exists():
        raise UserError(f"{leftover} would be read as one more shard. Remove it, or choose another folder.")


def report(shards: Iterable[corpus.Shard], destdir: Path) -> Iterator[str]:
    """What `preprocess` prints about the binaries that it wrote."""
    for shard in shards:
        lines = len(shard.file.sizes)
        yield f"{shard.origin}: {lines:,} lines, {len(shard.file.stored) - lines:,} units"
    yield f"Wrote {destdir}"
