"""Which phones reach the text-to-unit model. Its stand-in returns them as they are."""

from types import SimpleNamespace as Stub
from unittest.mock import Mock

import pytest

from unitjax import UserError
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.text_to_unit import Phones
from unitjax.tasks.chain import text_to_units
from unitjax.tasks.text_to_unit.model import UnitModel

NOISES = "!SIL\tSIL\n<UNK>\tSPN\n[laughter]\tLAU\n"


def phones_of(folder, lexicon, sentences, **options):
    phones = Phones(Dictionary((phone, 1) for phone in "ABC"), tokenizer=None)
    reader = Stub(phones=phones, speakers=(), speaker_width=None, settings=Stub(prepend_tgt_lang_tag=False))
    model = Mock(UnitModel, reader=lambda _: reader, generate=lambda rows: [Stub(unit=x["tgt_text"]) for x in rows])
    (folder / "lexicon").write_text(lexicon)
    return list(text_to_units(sentences, model, folder / "lexicon", **options))


def test_entries_that_the_model_cannot_say_matter_only_when_they_are_used(tmp_path):
    lexicon = f"{NOISES}ab\tA B\nloch\tA X\n"
    assert phones_of(tmp_path, lexicon, ["Ab!"]) == ["A B"]
    assert phones_of(tmp_path, lexicon, ["ab <unk>", "ab"], skip_unknown=True) == ["", "A B"]
    with pytest.raises(UserError, match=r"Sentence 2: 'loch', from .*lexicon, line 5.* lacks: X\."):
        phones_of(tmp_path, lexicon, ["ab", "ab loch"])


def test_a_lexicon_of_other_phones_is_refused_before_any_sentence(tmp_path):
    with pytest.raises(UserError, match=r"lacks: A1\."):
        phones_of(tmp_path, f"{NOISES}ab\tA1 B\n", [])


def test_an_entry_of_several_words_is_used_where_they_stand_together(tmp_path):
    lexicon = "NEW YORK  C C\nNEW  A\nYORK  B\n"
    assert phones_of(tmp_path, lexicon, ['new "New York", york', "new. york"]) == ["A C C B", "A B"]
