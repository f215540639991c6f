"""Scores of whole outputs against their references."""

import unicodedata
from collections.abc import Iterable, Sequence

from rapidfuzz.distance import Levenshtein


def bleu(outputs: Sequence[str], references: Sequence[str], tokenizer: str) -> dict[str, float | str]:
    """Corpus BLEU and its signature, from SacreBLEU."""
    from sacrebleu.metrics import BLEU  # slow to import

    metric = BLEU(tokenize=tokenizer, force=True)
    return {"bleu": metric.corpus_score(outputs, [references]).score, "bleu_signature": str(metric.get_signature())}


def word_error_rate(
    outputs: Sequence[str],
    references: Sequence[str],
    tokenizer: str = "none",
    remove_punct: bool = False,
    char_level: bool = False,
    lowercase: bool = False,
) -> float:
    """The word error rate in percent, after fairseq's normalisations."""
    from sacrebleu.metrics import BLEU

    tokenize = BLEU(tokenize=tokenizer).tokenizer

    def tokens(text: str) -> Sequence[str]:
        words = tokenize(text).split()
        if remove_punct:
            words = [word for word in words if any(unicodedata.category(x)[0] != "P" for x in word)]
        return [x.lower() if lowercase else x for x in (" ".join(words) if char_level else words)]

    return error_rates(map(tokens, outputs), ([tokens(reference)] for reference in references))[0]


def error_rates(outputs: Iterable[Sequence[str]], references: Iterable[Sequence[Sequence[str]]]) -> tuple[float, float]:
    """The symbol and the sequence error rate in percent, such as PER and WER, against the closest references."""
    closest = [
        min(((Levenshtein.distance(output, one), len(one)) for one in choices), key=lambda pair: pair[0])
        for output, choices in zip(outputs, references, strict=True)
    ]
    edits, lengths = zip(*closest, strict=True)
    return 100 * sum(edits) / max(sum(lengths), 1), 100 * sum(map(bool, edits)) / len(edits)
