"""The language pair of a fairseq translation model, which `fairseq-train` records only if it is given -s and -t."""

import functools
import itertools
import logging
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.data import corpus
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.pairs import Pair, named_pairs
from unitjax.interop.fairseq import FairseqCheckpoint

log = logging.getLogger(__name__)

_TABLES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def read_pair(checkpoint: FairseqCheckpoint, data: Path | None) -> tuple[Pair, list[Dictionary]]:
    """The pair, and the dictionaries of its source and its target."""
    # fairseq disregards one language without the other.
    source, target = (checkpoint.settings.get(f"{side}_lang") for side in ("source", "target"))
    pair = Pair(source, target) if source and target else _unrecorded_pair(checkpoint, data)
    log.info("%s translates %s to %s", checkpoint.path, *pair)
    names = map(_dictionary_name, pair)
    return pair, [checkpoint.dictionary(name, data, table) for name, table in zip(names, _TABLES, strict=True)]


def _unrecorded_pair(checkpoint: FairseqCheckpoint, data: Path | None) -> Pair:
    """The only pair that the user's languages and the dictionaries' sizes allow, or else the one in files' names."""
    source, target = checkpoint.given_languages
    if source and target:
        return Pair(source, target)
    folders = checkpoint.folders(data)
    languages = sorted({language for folder in folders for language in corpus.dictionary_channels(folder)})

    @functools.cache
    def size(language: str) -> int:
        return len(Dictionary.load(checkpoint.locate(_dictionary_name(language), data)))

    rows = [checkpoint.shape(table, 0) for table in _TABLES]
    possible = {
        pair
        for pair in itertools.starmap(Pair, itertools.permutations(languages, 2))
        if pair.agrees_with(source, target) and list(map(size, pair)) == rows
    }
    if not possible:
        raise UserError(
            f"{checkpoint.path} needs its dictionaries, dict.{source or 'SOURCE'}.txt of {rows[0]} symbols and "
            f"dict.{target or 'TARGET'}.txt of {rows[1]}, which are not in {' or '.join(map(str, folders))}. "
            "Put them beside the checkpoint, or name their folder with --data."
        )
    for candidates in (possible, *(possible & named_pairs(folder) for folder in folders)):
        if len(candidates) == 1:
            return candidates.pop()
    raise UserError(
        f"{checkpoint.path} does not record its direction, which may be "
        f"{' or '.join('-'.join(pair) for pair in sorted(possible)):.200}. Give source_lang and target_lang: "
        "--source-lang and --target-lang, or in training --config.data.source_lang and --config.data.target_lang."
    )


def _dictionary_name(language: str) -> str:
    return corpus.dictionary_path(Path(), language).name
