# mypy: disable-error-code="misc, override, no-overload-impl, overload-overlap"
"""The return type of `unitjax.load`. Only type checkers and editors import this module."""

from collections.abc import Sequence
from typing import Any, Unpack, overload

from unitjax.analysis.timeline import Conversation
from unitjax.core.files import PathLike
from unitjax.data.formats.json_lines import Record
from unitjax.models.losses import Metrics
from unitjax.tasks import keywords
from unitjax.tasks.dialogue.model import DialogueModel, Hypothesis
from unitjax.tasks.g2p.model import PhonemeModel
from unitjax.tasks.sequence_model import Input
from unitjax.tasks.speech_model import SpeechModel
from unitjax.tasks.text_to_unit.model import UnitModel
from unitjax.tasks.translation.model import TranslationModel


class AnyModel(DialogueModel, TranslationModel, SpeechModel, PhonemeModel, UnitModel):
    """A model of whichever task its checkpoint names, so it offers the methods of every built-in one.

    Dicts as inputs are taken for dialogues, and a result is `Any` where the arguments do not tell the task.
    For exact types, name the class: `model: SpeechModel = unitjax.load(path)`.
    """

    task: Any
    config: Any
    decoder: Any

    @overload
    def sample(
        self, prompts: Sequence[Record], *, samples: None = None, **options: Unpack[keywords.DialogueSample]
    ) -> list[Conversation]: ...
    @overload
    def sample(
        self, prompts: Sequence[Record], *, samples: int, **options: Unpack[keywords.DialogueSample]
    ) -> list[list[Conversation]]: ...
    @overload
    def sample(
        self,
        inputs: Sequence[Input],
        prefixes: Sequence[str] | None = None,
        *,
        samples: None = None,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceSample],
    ) -> list[str]: ...
    @overload
    def sample(
        self,
        inputs: Sequence[Input],
        prefixes: Sequence[str] | None = None,
        *,
        samples: int,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceSample],
    ) -> list[list[str]]: ...

    @overload
    def beam_search(
        self, prompts: Sequence[Record], beam: int = 5, **options: Unpack[keywords.DialogueSearch]
    ) -> list[list[Hypothesis]]: ...
    @overload
    def beam_search(
        self,
        inputs: Sequence[Input],
        beam: int = 5,
        prefixes: Sequence[str] | None = None,
        *,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceSearch],
    ) -> list[list[Any]]: ...

    @overload
    def generate(self, inputs: Sequence[str | Record], **options: Unpack[keywords.UnitGenerate]) -> list[Any]: ...
    @overload
    def generate(
        self,
        inputs: Sequence[Input],
        prefixes: Sequence[str] | None = None,
        *,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceGenerate],
    ) -> list[str]: ...

    @overload
    def evaluate(
        self,
        data: PathLike | None = None,
        split: str = "valid",
        *,
        context_window: int = 0,
        max_tokens: int | None = None,
        **options: Unpack[keywords.DialogueEvaluate],
    ) -> Metrics: ...
    @overload
    def evaluate(
        self, data: PathLike | None = None, split: str = "valid", **options: Unpack[keywords.SequenceEvaluate]
    ) -> Metrics: ...
