"""The flags that translation and the speech tasks share."""

from pathlib import Path

from unitjax.core.errors import UserError
from unitjax.core.files import read_lines
from unitjax.core.options import Count, Natural, WordTokenizer, options
from unitjax.decode.options import SearchOptions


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
    sacrebleu_tokenizer: WordTokenizer | None = None
    """By default none for tokenised text and units, and otherwise 13a."""
    wer_tokenizer: WordTokenizer = "none"
    """sacreBLEU's tokenizer for the word error rate. With any wer option, every task reports that rate."""
    wer_remove_punct: bool = False
    """Then leave out the tokens that are only punctuation."""
    wer_char_level: bool = False
    """Count characters, spaces included, and not words."""
    wer_lowercase: bool = False
    """Ignore letter case."""
    descending: bool = False
    """Compute the loss on the longest examples first, which shows at once whether they fit in memory."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Skip and count examples over the position limits, instead of refusing them."""

    def __post_init__(self) -> None:
        SearchOptions.__post_init__(self)
        if self.samples:
            raise ValueError("evaluate scores one output for each example: leave out samples.")
