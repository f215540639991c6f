"""The options of preprocess."""

from pathlib import Path
from typing import Any

from unitjax.core.options import Count, Natural, options, refuse_set


@options
class _Binarizing:
    destdir: Path
    """Where to write the binaries and dictionaries."""
    splits: tuple[str, ...] | None = None
    """By default train, and valid and test if they are there. A new dictionary counts the first."""
    threshold: Natural = 0
    """Leave out of a new dictionary the symbols that are rarer than this."""
    nwords: Count | None = None
    """Keep this many symbols in a new dictionary, the four special ones included."""
    padding_factor: Count = 8
    """Fill a new dictionary up to a multiple of this."""

    @property
    def shape(self) -> dict[str, Any]:
        """The arguments of `Dictionary.from_counts`."""
        return {"threshold": self.threshold, "nwords": self.nwords, "padding_factor": self.padding_factor}


@options
class DialoguePreparation(_Binarizing):
    """Binarises text files such as train.unitA into files that unitjax and fairseq both read."""

    channels: tuple[str, ...] | None = None
    """By default all that the first split has."""
    srcdict: Path | None = None
    """Use this dictionary for every channel, instead of making one."""

    def __post_init__(self) -> None:
        if self.srcdict:
            refuse_set(self, self.shape, "shapes a new dictionary: leave it out with srcdict")


@options
class PairPreparation(_Binarizing):
    """Binarises text files such as train.de and train.en into files that unitjax and fairseq both read."""

    source_lang: str | None = None
    """The source's file suffix; by default inferred from the file names."""
    target_lang: str | None = None
    """The target's file suffix; by default inferred from the file names."""
    srcdict: Path | None = None
    """Use this dictionary for the source, instead of making one."""
    tgtdict: Path | None = None
    """Use this dictionary for the target, instead of making one."""
    joined_dictionary: bool = False
    """Give both languages one dictionary."""

    def __post_init__(self) -> None:
        if all(self.given):
            refuse_set(self, self.shape, "shapes a new dictionary, and none is made")

    @property
    def given(self) -> tuple[Path | None, Path | None]:
        """The source's dictionary and the target's."""
        if self.joined_dictionary:
            return self.srcdict or self.tgtdict, self.tgtdict or self.srcdict
        return self.srcdict, self.tgtdict


@options
class ManifestPreparation:
    """Writes the dictionaries that the YAML files name and that are not there yet."""

    splits: tuple[str, ...] = ("train",)
    """The manifests to count."""
    config_yaml: str = "config.yaml"
    """The data configuration, in the data folder."""
    threshold: Natural = 0
    """Leave out the symbols that are rarer than this."""


@options
class SpeechPreparation(ManifestPreparation):
    """Writes the dictionaries that the YAML files name and that are not there yet, auxiliary tasks' too."""

    multitask_config_yaml: str | None = None
    """The auxiliary tasks, in the data folder."""
