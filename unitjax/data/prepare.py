"""Turns a folder of text into binaries and dictionaries that both unitjax and fairseq read."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from unitjax.data import corpus
from unitjax.data.dictionary import Dictionary
from unitjax.data.text import Shard, scan_text, write_shard
from unitjax.errors import UserError


def prepare(
    data: Path,
    destdir: Path,
    *,
    splits: Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
    srcdict: Path | None = None,
    threshold: int = 0,
    nwords: int | None = None,
    padding_factor: int = 8,
) -> list[Shard]:
    """Returns the files that it read. All channels get one dictionary, counted on the first split."""
    if srcdict and (threshold, nwords, padding_factor) != (0, None, 8):
        raise UserError("threshold, nwords and padding_factor shape a new dictionary: leave them out with srcdict.")
    dictionary = Dictionary.load(srcdict) if srcdict else None
    names = splits or ("train", "valid", "test")
    channels = sorted(set(channels)) if channels else corpus.file_channels(data, names[0])
    if not channels:
        raise corpus.no_channels(data, names[0])
    destdir.mkdir(parents=True, exist_ok=True)
    # Everything is built in the destination and moved in at the end, so a failure changes nothing.
    with tempfile.TemporaryDirectory(dir=destdir, prefix=".preprocess-") as scratch:

        def read_text(path: Path) -> Shard:
            return scan_text(path, Path(tempfile.mkdtemp(dir=scratch)))

        found = [corpus.open_split(data, name, channels, "raw", read_text) for name in names]
        for name, split in zip(names, found, strict=True):
            if not split and (splits or name == names[0]):
                raise UserError(f"{data / f'{name}.{channels[0]}'} does not exist.")
        if dictionary is None:
            counts = corpus.count_symbols(corpus.all_shards(found[:1]), corpus.all_shards(found[1:]))
            dictionary = Dictionary.from_counts(
                counts, threshold=threshold, nwords=nwords, padding_factor=padding_factor
            )
        if not dictionary.units().any():
            raise UserError(f"The dictionary for {data} would be empty.")

        staged = Path(tempfile.mkdtemp(dir=scratch))
        for channel in channels:
            existing = corpus.dictionary_path(destdir, channel)
            if existing.exists() and Dictionary.load(existing) != dictionary:
                raise UserError(
                    f"{existing} is another dictionary, which other files may depend on. "
                    f"Keep it with --srcdict={existing}, or choose another folder."
                )
            corpus.dictionary_path(staged, channel).write_text(dictionary.text(), encoding="utf-8")
            for name, split in zip(names, found, strict=True):
                shards = split.get(channel, [])
                leftover = destdir / f"{name}.{channel}{len(shards)}.idx"
                if shards and leftover.exists() and f"{channel}{len(shards)}" not in channels:
                    raise UserError(f"{leftover} would be read as one more shard. Remove it, or choose another folder.")
                for number, shard in enumerate(shards):
                    corpus.check_coverage(shard, dictionary, str(srcdict or "the new dictionary"))
                    write_shard(shard, staged / f"{name}.{channel}{number or ''}", dictionary)
        for path in sorted(staged.iterdir()):
            path.replace(destdir / path.name)
    return corpus.all_shards(found)
