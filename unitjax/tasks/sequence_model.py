"""A trained encoder-decoder, as `unitjax.load` returns it: what translation and the speech tasks share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack, overload

import numpy as np

from unitjax.analysis import scoring
from unitjax.backend import runtime
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike
from unitjax.core.options import Subwords, changed_values, refuse_set
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import Order
from unitjax.data.batching.sequences import SequenceExamples, Sources
from unitjax.data.formats.dictionary import BOS, EOS, UNK
from unitjax.data.formats.json_lines import Record
from unitjax.data.formats.tokenizers import join_subwords
from unitjax.decode.driver import Driver
from unitjax.decode.options import SearchOptions
from unitjax.decode.rules import Rules
from unitjax.decode.sequences import Limits, Output, SequenceDecoder
from unitjax.models.ensembles import SequenceEnsemble
from unitjax.models.losses import Metrics
from unitjax.tasks import keywords
from unitjax.tasks.dictionary_check import warn_if_guessing
from unitjax.tasks.sequence import SequenceTask
from unitjax.tasks.sequence_config import SequenceConfig
from unitjax.tasks.sequence_flags import SequenceEvaluation, SequenceGeneration
from unitjax.tasks.trained_model import TrainedModel, as_list
from unitjax.training.checkpoints import Checkpoint

Input = PathLike | np.ndarray | Record  # a sentence, or speech in a form that `SpeechModel` takes


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One decoded output and its scores."""

    text: str
    score: float | None  # samples have none
    token_scores: list[float] = dataclasses.field(repr=False)
    """The log-probability of each symbol, the end symbol last."""


class SequenceModel(TrainedModel, abc.ABC):
    """Turns sources into text or units. The options of its methods are those of `SearchOptions`.

    `target_lang` chooses the output's language, in a speech model with language tags.
    """

    task: SequenceTask
    config: SequenceConfig

    def __init__(self, tasks: Sequence[SequenceTask], checkpoints: Sequence[Checkpoint]):
        super().__init__(tasks, checkpoints)
        task = self.task
        model, dictionary = self.config.model, self.dictionaries["target"]
        allowed = np.tile(dictionary.units(), (task.per_step, 1))
        allowed[:, list(dictionary.languages().values())] = False
        allowed[:, [BOS, UNK]], allowed[0, EOS] = task.writes_unknown, True
        widths = sum(each.config.model.decoder_layers * each.config.model.decoder_embed_dim for each in tasks)
        slots = runtime.working_bytes() // (4 * widths * np.dtype(task.backend.dtype).itemsize)
        driver = Driver(
            lambda params, batch, rules: SequenceEnsemble(self._networks(params), batch, rules.temperature),
            self._member_params,
            Rules(allowed, start=EOS, end=EOS, may_end=True),
            self._mesh,
        )
        self.decoder = SequenceDecoder(
            driver, Limits(model.max_target_positions, task.subsampling, task.max_len_a, slots)
        )

    @keywords.with_defaults_of(SearchOptions)
    def generate(
        self,
        inputs: Sequence[Input],
        prefixes: Sequence[str] | None = None,
        *,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceGenerate],
    ) -> list[str]:
        """Returns the best output for each input, which begins with its prefix if there are any."""
        settings = SearchOptions(**options)
        sources = self._sources(inputs, target_lang, settings)
        if settings.samples:
            raise UserError("generate gives one output for each input. For several, use sample.")
        return [best.text for best, *_ in self._run(sources, settings, prefixes)]

    @keywords.with_defaults_of(SearchOptions)
    def beam_search(
        self,
        inputs: Sequence[Input],
        beam: int = 5,
        prefixes: Sequence[str] | None = None,
        *,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceSearch],
    ) -> list[list[Hypothesis]]:
        """Returns up to `beam` hypotheses for each input, best first."""
        settings = SearchOptions(beam=beam, **options)
        return self._run(self._sources(inputs, target_lang, settings), settings, prefixes)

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
    @keywords.with_defaults_of(SearchOptions)
    def sample(
        self,
        inputs: Sequence[Input],
        prefixes: Sequence[str] | None = None,
        *,
        samples: int | None = None,
        target_lang: str | None = None,
        **options: Unpack[keywords.SequenceSample],
    ) -> list[str] | list[list[str]]:
        """Samples a string for each input or, with `samples=N`, a list of N."""
        settings = SearchOptions(samples=samples, **keywords.SequenceGenerate({**options, "sampling": True}))
        results = self._run(self._sources(inputs, target_lang, settings), settings, prefixes)
        texts = [[each.text for each in drawn] for drawn in results]
        return texts if samples else [only for (only,) in texts]

    @keywords.with_defaults_of(SequenceEvaluation)
    def evaluate(
        self, data: PathLike | None = None, split: str = "valid", **options: Unpack[keywords.SequenceEvaluate]
    ) -> Metrics:
        """The loss and the decoded outputs' scores on a split, by default of the data that was trained on."""
        settings = SequenceEvaluation(**options)
        config = self._data(data, max_tokens=settings.max_tokens)
        examples = self.task.open(config, split, training=False)
        selection = self.task.select(examples, skip=settings.skip_invalid_size_inputs_valid_test)
        plan = selection.plan(config, 1, Order(by=examples.lengths, descending=settings.descending), training=False)
        metrics = self._evaluator(
            self._member_params, Source(SequenceExamples(examples, selection, self.task.per_step), plan)
        )
        warn_if_guessing(self._origin, *self.task.nll_and_symbols(metrics))

        def prefix(index: int) -> np.ndarray:
            skipped = len(self.task.opening(examples.sources, index))
            return examples.targets[index][skipped:-1][: settings.prefix_size] if settings.prefix_size else np.empty(0)

        kept, references = np.flatnonzero(selection.kept), examples.references()
        outputs = [best.text for best, *_ in self._decode(examples.sources, kept, settings, prefix)]
        wanted = list(map(self._restoring(settings), (references[index] for index in kept.tolist())))
        untokenized = settings.tokenizer or settings.sentencepiece_model or settings.post_process == "sentencepiece"
        scores = self.task.score(outputs, wanted, settings.sacrebleu_tokenizer or ("13a" if untokenized else None))
        given = changed_values(settings).items()
        if wer_options := {name.removeprefix("wer_"): x for name, x in given if name.startswith("wer_")}:
            scores["wer"] = scoring.word_error_rate(outputs, wanted, **wer_options)
        return metrics | scores | {"examples": len(kept), "skipped": len(selection.kept) - len(kept)}

    def check_options(self, options: SearchOptions) -> None:
        self._restoring(options)

    @abc.abstractmethod
    def _sources(self, inputs: Sequence[Input], target_lang: str | None, options: SearchOptions) -> Sources:
        """Converts the inputs that a user passes in Python."""

    def _restoring(self, options: SearchOptions) -> Callable[[str], str]:
        """The function that makes the final text of what the task decodes."""
        refuse_set(options, ("tokenizer", "bpe_codes", "sentencepiece_model"), "applies only to translation")
        return functools.partial(join_subwords, kind=self._joining(options))

    def _prefix_encoder(self, options: SearchOptions) -> Callable[[str], np.ndarray]:
        return self.task.encode

    def _joining(self, options: SearchOptions) -> Subwords | None:
        """How subwords are still to be joined, after what the task does itself."""
        if options.post_process and not self.task.writes_unknown:
            raise UserError("post_process has no effect: this model writes units.")
        if self.task.subwords and options.post_process not in (None, self.task.subwords):
            raise UserError(f"Leave out post_process: this model joins its own subwords ({self.task.subwords}).")
        return None if self.task.subwords else options.post_process

    def _run(
        self, sources: Sources, options: SearchOptions, prefixes: Sequence[str] | None, first_draw: int = 0
    ) -> list[list[Hypothesis]]:
        count, limit = len(sources.sizes), self.config.model.max_source_positions
        if prefixes is not None and len(as_list(prefixes)) != count:
            raise UserError(f"There are {len(prefixes)} prefixes for {count} inputs.")
        for index in np.flatnonzero((sources.sizes > limit) | (sources.sizes < 1))[:1].tolist():
            size = sources.sizes[index]
            raise UserError(f"{sources.place(index)}: the source has {size} positions; the model reads 1 to {limit}.")

        encode = self._prefix_encoder(options)

        def prefix(index: int) -> np.ndarray:
            ids = encode(prefixes[index]) if prefixes else np.empty(0)
            if (ids == UNK).any():
                raise UserError(f"{sources.place(index)}: the prefix has a symbol that the model cannot write.")
            return ids

        return self._decode(sources, np.arange(count), options, prefix, first_draw)

    def _decode(
        self,
        sources: Sources,
        indices: np.ndarray,
        options: SearchOptions,
        prefix: Callable[[int], np.ndarray],
        first_draw: int = 0,
    ) -> list[list[Hypothesis]]:
        task, per_step, restore = self.task, self.task.per_step, self._restoring(options)
        if options.match_source_len and task.subsampling > 1:
            raise UserError("match_source_len counts words, so it applies only to translation.")
        if options.no_repeat_ngram_size and per_step > 1:
            raise UserError("no_repeat_ngram_size needs a model that writes one unit a step.")
        if options.unkpen and not task.writes_unknown:
            raise UserError("unkpen has no effect: this model never writes <unk>.")
        openings, given = {index: task.opening(sources, index) for index in indices.tolist()}, {}
        for index, opening in openings.items():
            ids = np.concatenate([opening, prefix(index)]).astype(np.int32)
            given[index] = np.append(ids, [-1] * (-len(ids) % per_step)).reshape(-1, per_step).T
        results = self.decoder(sources, indices, given, options, first_draw)

        def text(ids: np.ndarray) -> str:
            return restore(task.decode(ids[ids != BOS]))  # as in fairseq, <s> is never shown

        def hypotheses(index: int, outputs: Sequence[Output]) -> list[Hypothesis]:
            if sources.sizes[index] == task.blank_size and not given[index].size:  # a model would make something up
                return [Hypothesis("", None if options.sampling else 0.0, [])] * (options.samples or 1)
            return [
                Hypothesis(text(tokens[len(openings[index]) : -1]), score, [] if scores is None else scores.tolist())
                for tokens, scores, score in outputs
            ]

        return list(map(hypotheses, openings, results))


def numbered(hypotheses: Sequence[Hypothesis], options: SequenceGeneration, key: str) -> Iterator[dict[str, object]]:
    """The fields of each line that `generate` writes for an input: its samples, its n best, or its best output."""
    if options.samples:
        return ({"sample": number, key: each.text} for number, each in enumerate(hypotheses))
    if options.nbest:
        return ({"rank": n, "score": each.score, key: each.text} for n, each in enumerate(hypotheses[: options.nbest]))
    return iter([{key: hypotheses[0].text}])
