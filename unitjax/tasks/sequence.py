"""What translation and the speech tasks share: the objective, and the trained model's ways of decoding."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from unitjax import runtime
from unitjax.command_options import SequenceEvaluation
from unitjax.data.dictionary import BOS, EOS, UNK
from unitjax.data.examples import Selection
from unitjax.data.multitask import AuxiliaryTask
from unitjax.data.pairs import join_subwords
from unitjax.data.pipeline import Source
from unitjax.data.plan import Order
from unitjax.data.sequences import SequenceExamples, Sources, Split
from unitjax.decode.options import SearchOptions
from unitjax.decode.rules import Rules
from unitjax.decode.sequences import Limits, Output, SequenceDecoder
from unitjax.errors import UserError
from unitjax.files import PathLike
from unitjax.models.dropout import Noise
from unitjax.models.encoder_decoder import EncoderDecoder, Stepper
from unitjax.models.losses import Stats
from unitjax.models.numerics import Numerics
from unitjax.models.parameters import Blueprint, Params
from unitjax.models.sequence_loss import SequenceLoss
from unitjax.tasks.base import Assets, RowTask, TrainedModel, as_list
from unitjax.tasks.dictionary_check import warn_if_guessing
from unitjax.training.checkpoints import Checkpoint


class SequenceTask(RowTask):
    per_step = subsampling = 1
    max_len_a = 2.0
    writes_unknown = True
    blank_size = 0  # of a source that holds nothing
    auxiliary: Mapping[str, AuxiliaryTask] = {}

    subwords: str | None = None  # the kind that `decode` joins

    def __init__(self, config: Any, assets: Assets, numerics: Numerics):
        super().__init__(config, assets, numerics)
        self.prepare()
        criterion = self._criterion = SequenceLoss(config.loss, self.auxiliary)
        self.counts, self.loss, self.metrics = criterion.counts, criterion.objective, criterion.metrics
        self.blueprint = Blueprint(self.build)

    def prepare(self) -> None:
        """Reads the assets."""

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> EncoderDecoder: ...

    @abc.abstractmethod
    def open(self, data: Any, split: str, *, training: bool) -> Split: ...

    @abc.abstractmethod
    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> dict[str, Any]: ...

    def encode(self, text: str) -> np.ndarray:
        return self.dictionaries["target"].encode(text.split())

    def decode(self, ids: np.ndarray) -> str:
        return self.dictionaries["target"].decode(ids)

    def opening(self, sources: Any, index: int) -> list[int]:
        """The ids, such as a language tag, that every output of this source begins with."""
        return []

    def sums(self, params: Params, batch: Any, noise: Noise | None) -> Stats:
        logits, auxiliary = self.blueprint.bind(params)(batch, noise)
        return self._criterion.sums(logits, auxiliary, batch, training=noise is not None)

    def select(self, split: Split, *, skip: bool) -> Selection:
        model, steps = self.config.model, -(-split.targets.sizes // self.per_step)
        faults = {
            "the source is empty or unreadable": split.sources.sizes < 1,
            f"the source is over max_source_positions, {model.max_source_positions}": (
                split.sources.sizes > model.max_source_positions
            ),
            f"the target is over max_target_positions, {model.max_target_positions}": steps
            > model.max_target_positions,
        }
        return Selection(split.lengths, faults, split.sources.place, skip=skip)

    def source(self, data: Any, split: str, *, training: bool) -> Source:
        examples = self.open(data, split, training=training)
        selection = self.select(examples, skip=training or data.skip_invalid_size_inputs_valid_test)
        order = examples.order if training else Order(by=examples.lengths)
        if not order.mix_batches and order.by is not None:
            selection.follow(order.by)
        plan = selection.plan(data, self.config.train.update_freq, order, training=training)
        return Source(SequenceExamples(examples, selection, self.per_step), plan)


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float | None  # samples have none
    token_scores: list[float] = dataclasses.field(repr=False)
    """The log-probability of each symbol, the end symbol last."""


class SequenceModel(TrainedModel, abc.ABC):
    """Turns sources into text or units. The options of its methods are those of `SearchOptions`."""

    task: SequenceTask

    def __init__(self, task: SequenceTask, checkpoint: Checkpoint):
        super().__init__(task, checkpoint)
        model, dictionary = self.config.model, self.dictionaries["target"]
        allowed = np.tile(dictionary.units(), (task.per_step, 1))
        allowed[:, list(dictionary.languages().values())] = False
        allowed[:, [BOS, UNK]], allowed[0, EOS] = task.writes_unknown, True
        slot_bytes = 4 * model.decoder_layers * model.decoder_embed_dim * np.dtype(task.numerics.dtype).itemsize
        self.decoder = SequenceDecoder(
            lambda params, *inputs: Stepper(task.blueprint.bind(params), *inputs),
            Rules(allowed, start=EOS, end=EOS, may_end=True),
            self._mesh,
            Limits(model.max_target_positions, task.subsampling, task.max_len_a, runtime.working_bytes() // slot_bytes),
        )

    def generate(self, inputs: Sequence[Any], prefixes: Sequence[str] | None = None, **options: Any) -> list[str]:
        """The best output for each input, which begins with its prefix if there are any."""
        sources, settings = self._sources(inputs, options), SearchOptions(**options)
        if settings.samples:
            raise UserError("generate gives one output for each input. For several, use sample.")
        return [best.text for best, *_ in self._run(sources, settings, prefixes)]

    def beam_search(
        self, inputs: Sequence[Any], beam: int = 5, prefixes: Sequence[str] | None = None, **options: Any
    ) -> list[list[Hypothesis]]:
        """For each input, up to `beam` hypotheses, best first."""
        return self._run(self._sources(inputs, options), SearchOptions(beam=beam, **options), prefixes)

    def sample(self, inputs: Sequence[Any], prefixes: Sequence[str] | None = None, **options: Any) -> list[Any]:
        """For each input a string or, with `samples=N`, a list of N."""
        options["sampling"] = True
        sources, settings = self._sources(inputs, options), SearchOptions(**options)
        results = self._run(sources, settings, prefixes)
        return [[each.text for each in drawn] if settings.samples else drawn[0].text for drawn in results]

    def evaluate(self, data: PathLike | None = None, split: str = "valid", **options: Any) -> dict[str, Any]:
        """The loss and the decoded outputs' scores on a split, by default of the data that was trained on."""
        settings = SequenceEvaluation(**options)
        config = self._data(data, max_tokens=settings.max_tokens)
        examples = self.task.open(config, split, training=False)
        selection = self.task.select(examples, skip=settings.skip_invalid_size_inputs_valid_test)
        plan = selection.plan(config, 1, Order(by=examples.lengths, descending=settings.descending), training=False)
        metrics = self._evaluator(self._params, Source(SequenceExamples(examples, selection, self.task.per_step), plan))
        warn_if_guessing(self._origin, metrics["nll"], len(self.dictionaries["target"]))

        def prefix(index: int) -> np.ndarray:
            skipped = len(self.task.opening(examples.sources, index))
            return examples.targets[index][skipped:-1][: settings.prefix_size] if settings.prefix_size else np.empty(0)

        kept, references = np.flatnonzero(selection.kept), examples.references()
        outputs = [best.text for best, *_ in self._decode(examples.sources, kept, settings, prefix)]
        wanted = [join_subwords(references[index], self._joining(settings)) for index in kept.tolist()]
        tokenizer = settings.sacrebleu_tokenizer or ("13a" if settings.post_process == "sentencepiece" else None)
        scores = self.task.score(outputs, wanted, tokenizer)
        return metrics | scores | {"examples": len(kept), "skipped": len(selection.kept) - len(kept)}

    @abc.abstractmethod
    def _sources(self, inputs: Sequence[Any], options: dict[str, Any]) -> Sources:
        """From what a user passes in Python. It takes the options that concern it out of `options`."""

    def _joining(self, options: SearchOptions) -> Any:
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
        for index in np.flatnonzero((sources.sizes > limit) | (sources.sizes < 1))[:1]:
            size = sources.sizes[index]
            raise UserError(f"{sources.place(index)}: the source has {size} positions; the model reads 1 to {limit}.")

        def prefix(index: int) -> np.ndarray:
            ids = self.task.encode(prefixes[index]) if prefixes else np.empty(0)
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
        task, per_step, joining = self.task, self.task.per_step, self._joining(options)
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
        results = self.decoder(self._params, sources, indices, given, options, first_draw)

        def text(ids: np.ndarray) -> str:
            return join_subwords(task.decode(ids[ids != BOS]), joining)  # as in fairseq, <s> is never shown

        def hypotheses(index: int, outputs: Sequence[Output]) -> list[Hypothesis]:
            if sources.sizes[index] == task.blank_size and not given[index].size:  # a model would make something up
                return [Hypothesis("", None if options.sampling else 0.0, [])] * (options.samples or 1)
            return [
                Hypothesis(text(tokens[len(openings[index]) : -1]), score, [] if scores is None else scores.tolist())
                for tokens, scores, score in outputs
            ]

        return list(map(hypotheses, openings, results))


def numbered(hypotheses: Sequence[Hypothesis], options: Any, key: str) -> Iterator[dict[str, Any]]:
    """The fields of an input's output lines."""
    if options.samples:
        return ({"sample": number, key: each.text} for number, each in enumerate(hypotheses))
    if options.nbest:
        return ({"rank": n, "score": each.score, key: each.text} for n, each in enumerate(hypotheses[: options.nbest]))
    return iter([{key: hypotheses[0].text}])
