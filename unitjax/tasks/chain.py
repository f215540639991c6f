"""From sentences as people write them to units: a lexicon, a G2P model for other words, and a text-to-unit model."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Unpack

import numpy as np

from unitjax.core.errors import UserError
from unitjax.core.files import PathLike, in_groups
from unitjax.core.options import changed_values
from unitjax.data.formats.lexicon import read_entries
from unitjax.data.text_to_unit import speaker_pool
from unitjax.tasks import keywords, loading
from unitjax.tasks.g2p.model import PhonemeModel
from unitjax.tasks.text_to_unit.flags import ChainOptions, Prosody
from unitjax.tasks.text_to_unit.model import UnitModel
from unitjax.tasks.trained_model import TrainedModel

log = logging.getLogger(__name__)


_SENTENCES_AT_ONCE = 1024
_SPOKEN = "#%&@"  # Unicode calls these punctuation


@keywords.with_defaults_of(ChainOptions)
def text_to_units(
    sentences: Iterable[str],
    model: UnitModel | PathLike,
    lexicon: PathLike | None = None,
    g2p: PhonemeModel | PathLike | None = None,
    **options: Unpack[keywords.TextToUnits],
) -> Iterator[str]:
    """Yields a line of units for each sentence, as they are read. The options are those of `ChainOptions`.

    `model` and `g2p` are loaded models or their checkpoints.
    """
    if isinstance(sentences, str):
        raise UserError("Pass a list of sentences, also for a single one.")
    return Chain(model, lexicon, g2p, ChainOptions(**options))(sentences, "Sentence")


class Chain:
    """Turns sentences into lines of units. A phone that the model lacks matters only once a sentence needs it."""

    def __init__(
        self,
        model: UnitModel | PathLike,
        lexicon: PathLike | None,
        g2p: PhonemeModel | PathLike | None,
        options: ChainOptions,
    ):
        if not (lexicon or g2p):
            raise UserError("Give a lexicon, a g2p model or both.")
        self._model, self._options = _loaded(model, UnitModel, "text_to_unit"), options
        self._g2p = _loaded(g2p, PhonemeModel, "g2p") if g2p else None
        self._prosody = {name: value for name, value in changed_values(options).items() if hasattr(Prosody, name)}
        entries = read_entries(Path(lexicon).expanduser()) if lexicon else []
        self._lexicon = {" ".join(_key(entry.graphemes).split()): entry for entry in reversed(entries)}
        self._longest_phrase = max((key.count(" ") + 1 for key in self._lexicon), default=1)

        reader = self._model.reader(options)
        self._known, self._hint = reader.phones, "" if options.strip_stress else " (strip_stress takes digits off)"
        self._refuse_other_phone_sets(lexicon)
        if options.sil_prob or options.surround:
            reader.phones.check([options.silence], "silence")
        if bool(reader.speakers or reader.speaker_width) != bool(options.speaker):
            raise UserError("speaker must be given if the model has speakers, and only then.")
        if reader.settings.prepend_tgt_lang_tag != bool(options.target_lang):
            raise UserError("target_lang must be given if the model has language tags, and only then.")
        self._speaker_key = "speaker" if reader.speakers else "speaker_embed"

    def __call__(self, sentences: Iterable[str], origin: str) -> Iterator[str]:
        options, skipped = self._options, 0
        for first, group in in_groups(sentences, _SENTENCES_AT_ONCE):
            words = list(map(self._words, group))
            distinct = {word for own in words for word in own}
            listed = {word: self._phones(self._lexicon[word].phonemes) for word in distinct & self._lexicon.keys()}
            found = listed | self._guess(distinct - listed.keys())
            usable = {word: phones for word, phones in found.items() if phones and self._can_say(phones)}
            rows = {}
            for number, own in enumerate(words, first + 1):
                if lacking := next((word for word in own if word not in usable), None):
                    if not options.skip_unknown:
                        self._refuse_word(lacking, found.get(lacking, ""), f"{origin} {number}")
                    skipped += 1
                elif own:
                    phones = [usable[word] for word in own]
                    rows[number] = self._row(phones, np.random.default_rng([options.seed, number]))
            spoken = dict(zip(rows, self._model.generate(list(rows.values()), **self._prosody), strict=True))
            yield from (spoken[first + n].unit if first + n in spoken else "" for n in range(1, len(group) + 1))
        if skipped:
            log.warning(
                "%d sentence(s) have a word with no pronunciation in the model's phones; their lines are empty.",
                skipped,
            )

    def _can_say(self, phones: str) -> bool:
        return all(phone in self._known.ids for phone in phones.split())

    def _refuse_other_phone_sets(self, lexicon: PathLike | None) -> None:
        """Stops early if the model can say no word of the lexicon, or lacks most of the G2P model's phones."""
        words = [entry for key, entry in self._lexicon.items() if key[:1].isalpha()]
        if not any(self._can_say(self._phones(entry.phonemes)) for entry in words):
            phones = self._phones(" ".join(entry.phonemes for entry in words))
            self._known.check(phones.split(), f"{lexicon}{self._hint}")
        if self._g2p and self._g2p.task.phonemes.kind != "sentencepiece":  # pieces are checked once they are joined
            labels = self._phones(" ".join(self._g2p.task.phonemes.labels)).split()
            if sum(map(self._can_say, labels)) < len(labels) / 2:
                self._known.check(labels, f"The g2p model{self._hint}")

    def _refuse_word(self, word: str, phones: str, place: str) -> None:
        source = self._lexicon[word].place if word in self._lexicon else "the g2p model"
        self._known.check(phones.split(), f"{place}: {word[:40]!r}, from {source}{self._hint},")
        raise UserError(
            f"{place}: there is no pronunciation for {word[:40]!r}. "
            "Spell it out, add it to the lexicon, or set skip_unknown."
        )

    def _words(self, sentence: str) -> list[str]:
        """Splits a sentence into words, without punctuation or compounds unless the lexicon has them as written."""
        words: list[str] = []
        tokens, start = _key(sentence).split(), 0
        while start < len(tokens):
            for end in range(min(start + self._longest_phrase, len(tokens)), start, -1):
                written = " ".join(tokens[start:end])
                marks = {x for x in written if unicodedata.category(x)[0] in "PC" and x not in _SPOKEN}
                bare = written.strip("".join(marks))
                if bare and (known := next((form for form in (written, bare) if form in self._lexicon), None)):
                    words.append(known)
                    break
            else:
                words += bare.translate(dict.fromkeys(map(ord, marks - {"'"}), " ")).split()
            start = end
        return words

    def _guess(self, words: set[str]) -> dict[str, str]:
        """The G2P model's pronunciations, of the words that it can spell."""
        if not self._g2p:
            return {}
        graphemes, limit = self._g2p.task.graphemes, self._g2p.config.data.max_source_len
        forms = {word: word.upper() if graphemes.unknown(word) else word for word in sorted(words)}
        spelled = {
            word: x for word, x in forms.items() if not graphemes.unknown(x) and len(graphemes.encode(x)) <= limit
        }
        separator = " " if self._g2p.task.phonemes.kind == "char" else ""
        return {
            word: self._phones(separator.join(x))
            for word, x in zip(spelled, self._g2p.generate(list(spelled.values())), strict=True)
        }

    def _phones(self, text: str) -> str:
        return re.sub(r"(?<=[^\s0-9])[0-9](?!\S)", "", text) if self._options.strip_stress else text

    def _row(self, words: list[str], random: np.random.Generator) -> dict[str, object]:
        options = self._options
        pauses = [*(random.random(len(words) - 1) < options.sil_prob), options.surround]
        phones = [f"{word} {options.silence}" if pause else word for word, pause in zip(words, pauses, strict=True)]
        row: dict[str, object] = {"tgt_text": " ".join([options.silence] * options.surround + phones)}
        if options.target_lang:
            row["tgt_lang"] = options.target_lang
        if (
            options.speaker
            and self._speaker_key == "speaker_embed"
            and (pool := Path(options.speaker).expanduser()).is_dir()
        ):
            row["speaker_embed"] = random.choice(speaker_pool(pool))
        elif options.speaker:
            row[self._speaker_key] = options.speaker
        return row


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\u2019", "'").lower()


def _loaded[M: TrainedModel](model: TrainedModel | PathLike, kind: type[M], task: str) -> M:
    loaded = loading.load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(loaded, kind):
        raise UserError(f"{model} is a {loaded.config.task} model, where a {task} model is needed.")
    return loaded
