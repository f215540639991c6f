"""Writes the dictionaries that a folder's YAML files name and that are not there yet."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.outputs import replacing
from unitjax.data.formats.dictionary import Dictionary, language_tag
from unitjax.data.formats.manifest import Manifest, split_path
from unitjax.data.formats.multitask import AuxiliaryTask, Multitask
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model
from unitjax.data.formats.yaml_file import beside


def prepare_manifests(
    settings_class: type[SpeechConfig],
    columns: Mapping[str, str],
    data: Path,
    splits: Sequence[str],
    config_yaml: str,
    threshold: int,
    multitask_config_yaml: str | None = None,
) -> Iterator[str]:
    """Makes the missing dictionaries and yields a report line for each. Nothing is written until all are made.

    `columns` has, for each key of the YAML file that names a dictionary, the manifest's column to count.
    """
    path = data / config_yaml
    settings, tables = settings_class.load(path), [Manifest.read(split_path(data, split)) for split in splits]
    made: dict[Path, Dictionary] = {}

    def add(destination: Path, texts: Iterable[str], source: SpeechConfig | AuxiliaryTask, tags: Iterable[str]) -> str:
        if destination.is_file() or destination in made:
            return f"Kept {destination}"
        if not destination.resolve().is_relative_to(data.resolve()):
            raise UserError(f"{destination} does not exist, and is outside {data}. Name a file inside it.")
        tokenizer = Tokenizer(
            source.pre_tokenizer, source.bpe_tokenizer, embedded_model(source.bpe_tokenizer, path.parent)
        )
        counts = Counter(symbol for text in texts for symbol in tokenizer.split(text))
        rows = Dictionary.from_counts(counts, threshold=threshold, padding_factor=1).rows
        if not rows:
            raise UserError(f"{destination} would be empty.")
        made[destination] = Dictionary([*rows, *((language_tag(language), 1) for language in sorted(set(tags)))])
        return f"Wrote {destination}: {len(made[destination].rows):,} symbols"

    reports = []
    for key, column in columns.items():
        if name := getattr(settings, key):
            texts = (text for table in tables for text in table.column(column))
            plain = column == "unit"
            tags = (
                [x for table in tables for x in table.column("tgt_lang")] if settings.tag_styles and not plain else []
            )
            reports.append(
                add(beside(path.parent, name) or path.parent / name, texts, SpeechConfig() if plain else settings, tags)
            )
    if multitask_config_yaml:
        multitask = Multitask(data / multitask_config_yaml)
        for name, own in multitask.tasks.items():
            files = (split_path(multitask.data_folder(name), split) for split in splits)
            texts = (text for file in files for text in Manifest.read(file).column("tgt_text"))
            reports.append(add(multitask.dictionary_path(name), texts, own, []))
    with contextlib.ExitStack() as stack:
        for destination, dictionary in made.items():
            stack.enter_context(replacing(destination)).write_text(dictionary.text(), encoding="utf-8")
    yield from reports or ["This task needs no dictionary: its units are numbered from 0."]
