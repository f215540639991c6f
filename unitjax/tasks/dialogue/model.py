"""A trained dialogue model as `unitjax.load` returns it: strings of units in, strings and scores out."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack, cast, overload

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from unitjax.analysis.timeline import Conversation
from unitjax.analysis.turn_prediction import TurnPredictions, from_log_odds
from unitjax.backend import runtime
from unitjax.backend.sharding import AcrossRows
from unitjax.core.errors import UserError
from unitjax.core.files import PathLike, json_line
from unitjax.core.options import Precision
from unitjax.data.batching.collate import Window, padded_batches, windows
from unitjax.data.batching.targets import run_targets
from unitjax.data.channels import known_speakers
from unitjax.data.corpus import Corpus
from unitjax.data.dialogue import DataConfig
from unitjax.data.formats.dictionary import BOS, EOS, PAD, SPECIALS, UNK
from unitjax.data.formats.json_lines import Record, read_records
from unitjax.data.formats.units import Units
from unitjax.data.recordings import find_recordings, is_audio, read_each, survey
from unitjax.data.records import RecordTokenizer, UnitRecord, unit_channels
from unitjax.decode.continuation import ContinuationDecoder
from unitjax.decode.driver import Driver
from unitjax.decode.options import ContinuationOptions, StreamOptions
from unitjax.decode.rules import Rules
from unitjax.models.ensembles import DialogueEnsemble
from unitjax.models.layers.context import States
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import Params
from unitjax.tasks import keywords
from unitjax.tasks.dialogue import Config
from unitjax.tasks.dialogue.duplex import Duplex
from unitjax.tasks.dialogue.flags import DialogueEvaluation, DialogueGeneration
from unitjax.tasks.dialogue.task import Dialogue
from unitjax.tasks.dictionary_check import warn_if_guessing
from unitjax.tasks.trained_model import TrainedModel, as_list
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.step import add_up

log = logging.getLogger(__name__)


_WIDTH_MULTIPLE = 64  # of the batches that are scored


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One result of beam search: the prompt with its continuation, and its score."""

    units: Conversation
    score: float
    frame_scores: dict[str, list[float]] = dataclasses.field(repr=False)
    """Each frame's log-probability, and last that of the end symbol."""


class _Prompt(NamedTuple):
    ids: Int[np.ndarray, "channel time"]
    units: Units  # those of its continuations


class DialogueModel(TrainedModel):
    """Continues, scores and probes dialogues. A dialogue is a dict with a string of units for each channel."""

    task: Dialogue
    config: Config
    _tasks: Sequence[Dialogue]

    def __init__(self, tasks: Sequence[Dialogue], checkpoints: Sequence[Checkpoint]):
        # A member that predicts durations comes first, since the first one's loss is the ensemble's.
        order = sorted(range(len(tasks)), key=lambda index: not tasks[index].config.loss.duration_prediction)
        members = [tasks[index] for index in order]
        super().__init__(members, [checkpoints[index] for index in order])
        self.channels, self.context = self.task.channels, min(member.context for member in members)
        self.speakers = known_speakers(self.channels, self.units.side_channels) or self.channels
        self.tokenizer = RecordTokenizer(self.dictionaries, self.units)

        allowed = np.all([member.own_symbols() for member in members], 0)
        allowed[:, UNK] = ~allowed.any(1)  # a channel that output_dictionary_size left no symbol learned only this
        start = BOS if self.config.data.add_bos_token else EOS
        loss = self.config.loss
        rules = Rules(allowed, start=start, end=EOS, delayed=loss.delayed_duration_target, stops=loss.predicts_stops)
        slots = runtime.working_bytes() // sum(self._bytes_per_slot(member) for member in members)
        driver = Driver(self._decoding_model, self._member_params, rules, self._mesh)
        self.decoder = ContinuationDecoder(driver, self.context, slots)
        self._score_batch = AcrossRows(self._statistics, self._mesh)
        self._turn_batch = AcrossRows(self._turns, self._mesh)
        self._feature_batch = AcrossRows(self._states, self._mesh, static=("depth",))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._origin!r}, channels={self.channels}, context={self.context})"

    @overload
    def sample(
        self, prompts: Sequence[Record], *, samples: None = None, **options: Unpack[keywords.DialogueSample]
    ) -> list[Conversation]: ...
    @overload
    def sample(
        self, prompts: Sequence[Record], *, samples: int, **options: Unpack[keywords.DialogueSample]
    ) -> list[list[Conversation]]: ...
    @keywords.with_defaults_of(ContinuationOptions)
    def sample(
        self, prompts: Sequence[Record], *, samples: int | None = None, **options: Unpack[keywords.DialogueSample]
    ) -> list[Conversation] | list[list[Conversation]]:
        """Continues each prompt by `frames` frames, giving a dict of strings or, with `samples=N`, a list of N of them.

        What is known of the units is under the key "about_units". A `<unk>` in a prompt is a frame to fill.
        The options are those of `ContinuationOptions`.
        """
        settings = ContinuationOptions(samples=samples, **options)
        if settings.beam:
            raise UserError("beam applies only to beam_search. For several samples of a prompt, use samples.")
        results = self._sample(self._prompts(_numbered(prompts)), settings)
        return results if settings.samples else [only for (only,) in results]

    @keywords.with_defaults_of(ContinuationOptions)
    def beam_search(
        self, prompts: Sequence[Record], beam: int = 5, **options: Unpack[keywords.DialogueSearch]
    ) -> list[list[Hypothesis]]:
        """Returns up to `beam` continuations of each prompt, best first. See `ContinuationOptions`."""
        return self._search(self._prompts(_numbered(prompts)), ContinuationOptions(beam=beam, **options))

    @keywords.with_defaults_of(StreamOptions)
    def stream(self, *, context: int | None = None, **options: Unpack[keywords.DialogueStream]) -> Duplex:
        """Starts a live conversation, which remembers at most `context` frames. See `StreamOptions`."""
        settings, context = StreamOptions(**options), self.context if context is None else context
        if context not in range(1, self.context + 1):
            raise UserError(f"context must be from 1 to the model's {self.context} frames.")
        # A model that always saw <s> first would miss it once it had left the ring.
        ring = all(each.config.model.rotary_positions for each in self._tasks) and not self.config.data.add_bos_token
        stream = self.decoder.stream(context, self._checked(settings), ring=ring)
        return Duplex(stream, self.tokenizer, self.channels, self.speakers if self.predicts_turns else None)

    def commonest_silence(self, channel: str) -> str | None:
        """The silent unit that a channel had most often in training, if it is known which units are silent."""
        silent = set(map(str, self.units.silent_units or ()))
        counts = {symbol: count for symbol, count in self.dictionaries[channel].rows if symbol in silent}
        return max(counts, key=counts.__getitem__, default=None)

    @property
    def predicts_turns(self) -> bool:
        return self.task.turn_targets is not None

    def predict_turns(self, dialogues: Sequence[Record]) -> list[TurnPredictions]:
        """Returns, for each dialogue, speaker and frame, the probability of speech "now" and in the "future".

        These are the 0.6 s from that frame on and the 1.4 s after them. Only earlier frames are used.
        """
        self._need_turn_head()
        return [
            from_log_odds(np.concatenate([turns[:, new] for turns, new in pieces], 1), self.channels, self.speakers)
            for pieces in self._in_windows(dialogues, self._turn_batch)
        ]

    def output_lines(self, path: Path, options: DialogueGeneration) -> Iterator[str]:
        if options.predict_turns:
            self._need_turn_head()
        records = self._encode_audio(path, options) if options.encoder or is_audio(path) else read_records(path)
        outputs = list(self._continue(list(records), options))
        if options.predict_turns:
            heard = [UnitRecord(output, heard=True) for output in outputs]
            turns = jax.tree.map(lambda x: x.astype(float).round(3).tolist(), self.predict_turns(heard))
            outputs = [{**output, "turns": own} for output, own in zip(outputs, turns, strict=True)]
        return map(json_line, outputs)

    def _need_turn_head(self) -> None:
        if not self.predicts_turns:
            raise UserError(
                f"{self._origin} predicts no turns. Train or fine-tune it with loss.turn_loss_weight "
                "and data.silent_units."
            )

    def _encode_audio(self, path: Path, options: DialogueGeneration) -> Iterator[tuple[str, Record]]:
        from unitjax.audio.loading import load_encoder  # only audio prompts pay for importing it

        if not options.encoder:
            raise UserError(f"{path} is audio, which needs --encoder={self.units.encoder or 'NAME'}.")
        precision = cast(Precision, np.dtype(self.task.backend.dtype).name)
        encoder = load_encoder(
            options.encoder,
            options.layer or self.units.layer,
            options.centroids or self.units,
            window=options.window or self.units.window,
            precision=precision,
            attention_kernel=self.task.backend.kernel,
        )
        encoder.units.check(self.units, "the encoder", self._origin)
        _, recordings = survey(find_recordings(path, options.speaker_files), len(self.speakers), mono_too=True)
        for recording, heard in read_each(recordings, lambda x: encoder.encode(x.paths, frames=options.prompt_frames)):
            place = str(recording.paths[0])
            rows = [heard[name] for name in unit_channels(heard, place, ())]
            unheard = dict.fromkeys(self.channels, [SPECIALS[UNK]] * len(rows[0].split()))  # for the model to fill
            channels = unheard | dict(zip(self.speakers, rows, strict=False))
            yield place, UnitRecord({"audio": recording.name} | channels, heard.units, heard=True)

    def _continue(self, records: Sequence[tuple[str, Record]], options: DialogueGeneration) -> Iterator[Record]:
        prompts, nbest = self._prompts(records, options.prompt_frames), options.nbest
        if options.beam:
            for (_, record), best in zip(records, self._search(prompts, options), strict=True):
                for rank, hypothesis in enumerate(best[: nbest or 1]):
                    yield {**record, **hypothesis.units, **({"rank": rank, "score": hypothesis.score} if nbest else {})}
        else:
            for (_, record), samples in zip(records, self._sample(prompts, options), strict=True):
                for number, units in enumerate(samples):
                    yield {**record, **units, **({"sample": number} if options.samples else {})}

    def score(self, dialogues: Sequence[Record]) -> list[Metrics]:
        """Scores each dialogue: `evaluate`'s metrics, "log_probability", and "frame_log_probabilities" by channel."""
        reports = []
        for pieces in self._in_windows(dialogues, self._score_batch):
            sums, counts = add_up(result[:2] for result, _ in pieces)
            frames = np.concatenate([result[2][:, new] for result, new in pieces], -1)
            report = self.task.metrics(sums, counts)
            report["log_probability"] = float(frames.sum(dtype=np.float64))
            reports.append(report | {"frame_log_probabilities": self._by_channel(frames.tolist())})
        return reports

    def features(
        self, dialogues: Sequence[Record], layer: int | None = None
    ) -> list[dict[str, Float[np.ndarray, "time width"]]]:
        """Returns, for each dialogue and channel, the hidden state of every frame after `layer` layers.

        Layer 0 is the embeddings, and the default is the last layer, before the final norm.
        """
        layers = self.config.model.decoder_layers
        if len(self._tasks) > 1:
            raise UserError("An ensemble has no features of its own: load one model.")
        if layer is not None and layer not in range(layers + 1):
            raise UserError(f"layer must be from 0 to {layers}.")
        compute = functools.partial(self._feature_batch, depth=layer)
        return [
            self._by_channel(np.concatenate([states[:, new] for states, new in pieces], 1)[:, 1:])
            for pieces in self._in_windows(dialogues, compute, read_last=True)
        ]

    @keywords.with_defaults_of(DialogueEvaluation)
    def evaluate(
        self,
        data: PathLike | None = None,
        split: str = "valid",
        *,
        context_window: int = 0,
        max_tokens: int | None = None,
        **overrides: Unpack[keywords.DialogueEvaluate],
    ) -> Metrics:
        """Metrics over a split of a data folder, by default the one trained on. `overrides` are data options."""
        config = self._data(data, **overrides)
        if context_window:
            room = self.context - config.add_bos_token - context_window
            if room < 1 or context_window < 0:
                raise UserError(f"context_window must leave room within the model's {self.context} positions.")
            if config.shorten_method == "none":  # otherwise smaller blocks would also mean shorter lines
                config = dataclasses.replace(config, tokens_per_sample=min(config.tokens_per_sample, room))
        frames, _ = self.open_split(data, split, overrides)
        blocks = config.blocks(frames, split, self.config.train.seed, context_window, self.context)
        budget = max_tokens or max(runtime.inference_frames(), self.context * self._mesh.size)
        skip = config.skip_invalid_size_inputs_valid_test
        metrics = self._evaluator(
            self._member_params, self.task.block_source(blocks, frames.name, budget, self.context, skip=skip)
        )
        warn_if_guessing(self._origin, *self.task.nll_and_symbols(metrics))
        return metrics

    def open_split(
        self, data: PathLike | None, split: str, overrides: Mapping[str, object] | None = None
    ) -> tuple[Corpus, Units]:
        """Opens a split in the model's ids. It also returns the units' metadata, which must agree with the model's."""
        config = self._data(data, **overrides or {})
        folder, *others = config.folders()
        if data and others:
            log.warning("Only the first folder, %s, is read.", folder)
        units = Units.in_folder(folder).joined(self.units, folder, self._origin)
        shards = config.open(folder, split, self.channels)
        return Corpus(shards, self.dictionaries, f"the dictionary of {self._origin}"), units

    def _data(self, folder: PathLike | None, **overrides: object) -> DataConfig:
        config = super()._data(folder, **overrides)
        if "shorten_data_split_list" in overrides:
            config.refuse_unused()
        return config

    def _prompts(self, records: Sequence[tuple[str, Record]], frames: int | None = None) -> list[_Prompt]:
        return [
            _Prompt(
                self.tokenizer.encode(record, place, allow_free=True)[:, :frames], self.tokenizer.units_after(record)
            )
            for place, record in records
        ]

    def _conversation(self, frames: np.ndarray, prompt: _Prompt) -> Conversation:
        return Conversation(self.tokenizer.decode(frames), prompt.units, prompt.ids.shape[1])

    def _sample(self, prompts: Sequence[_Prompt], options: ContinuationOptions) -> list[list[Conversation]]:
        results = self.decoder.sample([prompt.ids for prompt in prompts], self._checked(options))
        return [
            [self._conversation(x, prompt) for x in samples] for prompt, samples in zip(prompts, results, strict=True)
        ]

    def _search(self, prompts: Sequence[_Prompt], options: ContinuationOptions) -> list[list[Hypothesis]]:
        results = self.decoder.beam_search([prompt.ids for prompt in prompts], self._checked(options))
        return [
            [
                Hypothesis(self._conversation(frames, prompt), float(score), self._by_channel(frame_scores.tolist()))
                for frames, frame_scores, score in zip(*beams, strict=True)
            ]
            for prompt, beams in zip(prompts, results, strict=True)
        ]

    def _checked[Options: StreamOptions](self, options: Options) -> Options:
        """Returns the options, after checking them against this model's channels and heads."""
        if options.duration_temperature != 1 and not self.config.loss.duration_prediction:
            log.warning("duration_temperature has no effect: this model predicts no durations.")
        temperature: Mapping[str, float] | Sequence[float] | float = options.temperature
        if isinstance(temperature, Mapping):
            temperature = (
                [temperature[name] for name in self.channels] if set(temperature) == set(self.channels) else []
            )
        if np.size(temperature) not in (1, len(self.channels)):
            raise UserError(f"temperature needs one value, or one for each of {', '.join(self.channels)}.")
        return options

    def _in_windows[T](
        self, dialogues: Sequence[Record], compute: Callable[..., T], read_last: bool = False
    ) -> list[list[tuple[T, slice]]]:
        """Runs `compute` on windows laid out as in training. Each result comes with the positions new in it."""
        loss, bos = self.config.loss, int(self.config.data.add_bos_token)
        encoded = [self.tokenizer.encode(record, place, allow_free=False) for place, record in _numbered(dialogues)]
        rows, owners = [], []
        for index, frames in enumerate(encoded):
            source = np.pad(frames, ((0, 0), (1, 0)), constant_values=EOS)
            target = np.pad(np.where(frames < self.task.predicted, frames, UNK), ((0, 0), (0, 1)), constant_values=PAD)
            targets = run_targets(
                source[None], target[None], delayed=loss.delayed_duration_target, cap=loss.max_target_durations
            )
            if turns := self.task.turn_targets:
                targets |= turns(np.pad(frames, ((0, 0), (0, 1 + turns.reach)), constant_values=EOS)[None])
            for start, new, end in windows(frames.shape[1] + read_last, self.context - bos) or [Window(0, 0, 0)]:
                row = {name: np.pad(x[0, :, new:end], ((0, 0), (bos + new - start, 0))) for name, x in targets.items()}
                rows.append(row | {"source": np.pad(source[:, start:end], ((0, 0), (bos, 0)), constant_values=BOS)})
                owners.append((index, slice(bos + new - start, bos + end - start)))

        lengths = [new.stop for _, new in owners]
        batches = padded_batches(rows, lengths, runtime.inference_frames(), self._mesh.size, _WIDTH_MULTIPLE)
        results = runtime.by_row(lambda batch: compute(batch.arrays, self._member_params), batches)
        pieces: list[list[tuple[T, slice]]] = [[] for _ in encoded]
        for result, (index, positions) in zip(results, owners, strict=True):
            pieces[index].append((result, positions))
        return pieces

    def _statistics(self, batch: Inputs, params: Sequence[Params]) -> tuple[Stats, Stats, Float[Array, "B C T"]]:
        outputs, criterion = DialogueEnsemble(self._networks(params))(batch["source"]), self.task.criterion
        return (
            criterion.sums(outputs, batch),
            criterion.counts(batch),
            criterion.log_probabilities(outputs, batch)[..., 0],
        )

    def _turns(self, batch: Inputs, params: Sequence[Params]) -> Array | None:
        return DialogueEnsemble(self._networks(params))(batch["source"]).turns

    def _decoding_model(self, params: Sequence[Params], batch: Inputs, rules: Rules) -> DialogueEnsemble:
        return DialogueEnsemble(self._networks(params), rules.temperature, rules.duration_temperature)

    def _states(self, batch: Inputs, params: Sequence[Params], depth: int | None) -> States:
        return self.task.bind(params[0])(batch["source"], depth=depth)[0]

    def _bytes_per_slot(self, member: Dialogue) -> int:
        model, channels = member.config.model, len(self.channels)
        attentions = model.decoder_layers + model.cross_layers * max(channels - 1, 1)
        cache = 2 * attentions * model.decoder_embed_dim * np.dtype(self.task.backend.dtype).itemsize
        return channels * (cache + 8 * max(model.decoder_ffn_embed_dim, member.predicted))  # and the prefill's states

    def _by_channel[T](self, values: Iterable[T]) -> dict[str, T]:
        return dict(zip(self.channels, values, strict=True))


def _numbered(records: Sequence[Record]) -> list[tuple[str, Record]]:
    return [(f"Dialogue {number}", record) for number, record in enumerate(as_list(records), 1)]
