"""Scores of whole outputs against their references."""

from collections.abc import Iterable, Sequence

from rapidfuzz.distance import Levenshtein


def bleu(outputs: Sequence[str], references: Sequence[str], tokenizer: str) -> dict[str, float | str]:
    """Corpus BLEU and its signature, from SacreBLEU."""
    from sacrebleu.metrics import BLEU  # slow to import

    metric = BLEU(tokenize=tokenizer, force=True)
    return {"bleu": metric.corpus_score(outputs, [references]).score, "bleu_signature": str(metric.get_signature())}


def error_rates(outputs: Iterable[Sequence[str]], references: Iterable[Sequence[Sequence[str]]]) -> tuple[float, float]:
    """The symbol and the sequence error rate in percent, such as PER and WER, against the closest references."""
    closest = [
        min(((Levenshtein.distance(output, one), len(one)) for one in choices), key=lambda pair: pair[0])
        for output, choices in zip(outputs, references, strict=True)
    ]
    edits, lengths = zip(*closest, strict=True)
    return 100 * sum(edits) / max(sum(lengths), 1), 100 * sum(map(bool, edits)) / len(edits)
