"""The flags of the commands, by task where they differ. They are kept apart so that --help needs no JAX."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from unitjax.data.prepare_options import DialoguePreparation, ManifestPreparation, PairPreparation, SpeechPreparation
from unitjax.decode.options import DecodeOptions, SearchOptions, Temperature
from unitjax.errors import UserError
from unitjax.files import read_lines
from unitjax.options import BreakMode, Count, Natural, Positive, Rate, Window, options, refuse_set

TaskName = Literal["dialogue", "translation", "speech_to_text", "speech_to_unit", "g2p", "text_to_unit"]
Marks = tuple[Annotated[str, pydantic.Field(min_length=1)], ...]


@options
class DialogueGeneration(DecodeOptions):
    """The input has one record a line, with a string of units for each channel; <unk> marks a frame to fill."""

    nbest: Count | None = None
    """Write this many hypotheses of the beam, each with its rank and score."""
    encoder: str | None = None
    """The encoder of the model's units. The input is then an audio file, a folder of them or a wav2vec manifest."""
    layer: Count | None = None
    """The encoder's layer, if the checkpoint does not record it."""
    centroids: Path | None = None
    """The encoder's centroids, if the checkpoint does not hold them."""
    window: Window | None = None
    """Frames that the encoder reads at once, if the checkpoint does not record it."""
    speaker_files: Marks = ()
    """With an audio file for each speaker: what tells their names apart, such as _A,_B."""
    prompt_frames: Natural | None = None
    """Keep only this many frames of each prompt's start."""

    def __post_init__(self) -> None:
        DecodeOptions.__post_init__(self)
        if not self.encoder:
            refuse_set(self, ("layer", "centroids", "window", "speaker_files"), "has no effect without an encoder")
        if (self.nbest or 0) > (self.beam or 0):
            raise ValueError("nbest needs a beam at least as wide.")


@options
class DialogueEvaluation:
    context_window: Natural = 0
    """Unscored frames of context before each block. Blocks shrink if they must, to fit the model."""
    tokens_per_sample: Count | None = None
    """Frames in a block; by default as in training."""
    sample_break_mode: BreakMode | None = None
    """Where blocks are cut; by default as in training."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count blocks over the position limit, instead of refusing them."""
    max_tokens: Count | None = None
    """Frames in one pass, over all devices."""


@options
class SequenceGeneration(SearchOptions):
    """The input has one sentence a line, or is the PREFIX.idx of a binarised source."""

    nbest: Count | None = None
    """Write this many hypotheses of the beam as JSON lines, each with its rank and score."""
    prefixes: Path | None = None
    """A file with a line for each input, which its output must begin with."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        if self.nbest and (self.sampling or self.nbest > self.beam):
            raise ValueError("nbest needs a beam at least as wide.")

    def read_prefixes(self, inputs: int) -> list[str] | None:
        if self.prefixes is None:
            return None
        lines = list(read_lines(self.prefixes))
        if len(lines) != inputs:
            raise UserError(f"{self.prefixes} has {len(lines)} lines for {inputs} inputs.")
        return lines


@options
class SpeechGeneration(SequenceGeneration):
    """The input is a TSV manifest, or one audio or .npy file."""

    target_lang: str | None = None
    """The language to write, for a model with language tags; by default the manifest's tgt_lang."""


@options
class SequenceEvaluation(SearchOptions):
    prefix_size: Natural = 0
    """Give the search this many of each reference's first symbols."""
    sacrebleu_tokenizer: Literal["none", "13a", "intl", "zh", "char"] | None = None
    """By default none for tokenised text and units, and otherwise 13a."""
    descending: bool = False
    """Compute the loss on the longest examples first, which shows at once whether they fit in memory."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count examples over the position limits, instead of refusing them."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        if self.samples:
            raise ValueError("evaluate scores one output for each example: leave out samples.")


@options
class PhonemeSearch:
    beam: Annotated[Count, pydantic.Field(le=256)] = 1
    """Prefixes to search with; 1 takes the best path."""
    max_tokens: Count | None = None
    """Input positions in one batch, over all devices."""


@options
class PhonemeGeneration(PhonemeSearch):
    """The input has one word or sentence a line, or is a JSON-lines manifest."""

    nbest: Count | None = None
    """Write this many pronunciations of the beam."""

    def __post_init__(self) -> None:
        if (self.nbest or 0) > self.beam:
            raise ValueError("nbest needs a beam at least as wide.")


@options
class Prosody:
    """The input is a TSV manifest with the phones as tgt_text."""

    speed: Annotated[float, pydantic.Field(ge=0.01, le=100)] = 1.0
    """Divides the durations."""
    pitch: float = 1.0
    """Multiplies the pitch, in a model that has one."""
    energy: float = 1.0
    """Multiplies the energy, in a model that has one."""
    seed: Natural = 0
    """Seed for what is drawn at random: speaker vectors, and silences between words."""
    phone_names: Path | None = None
    """For a model whose phones are codes: a dictionary of their names, in the same order."""
    max_tokens: Count | None = None
    """Frames in one batch, over all devices."""


@options
class ChainOptions(Prosody):
    sil_prob: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.0
    """The chance of a silence between two words."""
    surround: bool = False
    """Put a silence at both ends of each sentence."""
    silence: str = "<SIL>"
    """The model's phone for silence."""
    strip_stress: bool = False
    """Take the digit off phones such as AH0."""
    skip_unknown: bool = False
    """Write an empty line for a sentence with a word that has no pronunciation, instead of stopping."""
    speaker: str | None = None
    """For a model with speakers: a name, a .npy vector, or a folder of vectors to draw from."""
    target_lang: str | None = None
    """For a model with language tags: the language."""

    def __post_init__(self) -> None:
        if not (self.sil_prob or self.surround):
            refuse_set(self, ["silence"], "has no effect without sil_prob or surround")


@options
class UnitEvaluation:
    max_tokens: Count | None = None
    """Frames in one pass, over all devices."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count examples over the position limits, instead of refusing them."""


@options
class CorpusOptions:
    speaker_files: Marks = ()
    """With a file for each speaker: what tells their names apart, such as _A,_B or agent/,caller/."""
    valid_share: Rate | None = None
    """The share of recordings to hold out; by default as in the last run, or else 0.05. Unless 0, at least one is."""
    clusters: Annotated[Count, pydantic.Field(le=65535)] | None = None
    """How many units to fit; by default 500."""
    kmeans_frames: Count = 200_000
    """Frames to fit them on, from random places. Each takes 4 bytes times the encoder's width."""
    seed: Natural = 0
    """Seed for that sample and for k-means."""

    def __post_init__(self) -> None:
        if len(self.speaker_files) == 1:
            raise ValueError("speaker_files needs a mark for each of two or more speakers.")


@options
class Continuations:
    temperatures: Annotated[tuple[Temperature, ...], pydantic.Field(min_length=1)] = (0.8, 1.0, 1.2)
    """The model continues the same prompts at each of these."""
    prompts: Count = 32
    """The most excerpts to continue."""
    prompt_frames: Natural | None = None
    """Frames in a prompt; by default half of the model's context, up to 500."""
    frames: Count = 1000
    """Frames in a continuation."""
    top_k: Count | None = None
    """Sample among this many of the likeliest units."""
    top_p: Annotated[Positive, pydantic.Field(le=1)] | None = None
    """Sample among the fewest units that together have this probability."""
    seed: Natural = 0
    """Seed for sampling."""


class Commands(NamedTuple):
    generate: Any
    evaluate: Any
    preprocess: Any
    example: str  # the input that a run writes, to try `generate` on
    trial: tuple[str, ...]  # the other flags for that


COMMANDS = {
    "dialogue": Commands(
        DialogueGeneration,
        DialogueEvaluation,
        DialoguePreparation,
        "prompts.jsonl",
        ("--output=continuations.jsonl", "--frames=250"),
    ),
    "translation": Commands(
        SequenceGeneration, SequenceEvaluation, PairPreparation, "sentences.txt", ("--output=translations.txt",)
    ),
    "speech_to_text": Commands(
        SpeechGeneration, SequenceEvaluation, SpeechPreparation, "utterances.tsv", ("--output=texts.jsonl",)
    ),
    "speech_to_unit": Commands(
        SpeechGeneration, SequenceEvaluation, SpeechPreparation, "utterances.tsv", ("--output=units.jsonl",)
    ),
    "g2p": Commands(PhonemeGeneration, PhonemeSearch, None, "words.txt", ("--output=pronunciations.txt",)),
    "text_to_unit": Commands(Prosody, UnitEvaluation, ManifestPreparation, "phones.tsv", ("--output=units.jsonl",)),
}
