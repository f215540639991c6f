"""The dialogue task: its data, network and loss. The class that users load is in `model`."""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool

from unitjax.backend.plain import Backend
from unitjax.core.errors import UserError
from unitjax.data import corpus
from unitjax.data.batching.blocks import Blocks
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import BatchPlan
from unitjax.data.batching.targets import TurnTargets
from unitjax.data.channels import check_side_channels, known_speakers, side_channels_among
from unitjax.data.dialogue import DataConfig, DialogueExamples, check_lengths, new_dictionary, occurring_symbols
from unitjax.data.formats.units import FRAME_RATE, Units
from unitjax.data.records import RecordTokenizer, opening_frames
from unitjax.interop import speech_dlm
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.fairseq_export import FairseqExport
from unitjax.models.dialogue import DialogueTransformer, Sizes
from unitjax.models.dialogue_loss import DialogueLoss
from unitjax.models.ensembles import DialogueEnsemble
from unitjax.models.layers.context import Context, States
from unitjax.models.layers.dropout import DropoutRng
from unitjax.models.losses import Inputs, Metrics, Stats
from unitjax.models.parameters import Params
from unitjax.tasks import dialogue
from unitjax.tasks.base import (
    Assets,
    Dictionaries,
    Step,
    Task,
    Training,
    dictionary_assets,
    manifest,
    parse_dictionaries,
    warn_no_validation,
)
from unitjax.tasks.config import validation_splits
from unitjax.tasks.dialogue import Config, ModelConfig
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.run import Run, as_json

log = logging.getLogger(__name__)

_SYMBOLS = "channel_symbols"  # the asset that lists what each channel had in training, if the dictionary has others too
_TURNS = "turn_prediction"  # the asset with the silent units and the frame rate that the turn head learned
_OPTIONAL_HEADS = ("duration_heads.", "stop_heads.", "turn_head.")


class Dialogue(Task[Config]):
    """dGSLM. To try a model of your own, subclass it and override `build`, `head_sums`, `loss` or `optimizer`."""

    Config = Config
    writes_units = True

    def __init__(self, config: dialogue.Config, assets: Assets, backend: Backend):
        super().__init__(config, assets, backend)
        self.channels, self.units = list(self.dictionaries), Units.of_assets(assets)
        self.speakers = known_speakers(self.channels, self.units.side_channels)
        weights = config.loss.channel_weights
        if weights is not None and len(weights) != len(self.channels):
            raise UserError(f"loss.channel_weights needs one weight for each of {', '.join(self.channels)}.")
        self.criterion = DialogueLoss(config.loss, self.channels)

        vocabulary = len(self.dictionaries[self.channels[0]])
        self.predicted = min(config.data.output_dictionary_size or vocabulary, vocabulary)
        self.context = config.model.max_target_positions or config.data.tokens_per_sample + config.data.add_bos_token
        outputs = vocabulary if config.model.share_decoder_input_output_embed else self.predicted
        self.turn_targets = self._turn_targets(**assets[_TURNS]) if _TURNS in assets else None
        self.sizes = Sizes(
            vocabulary,
            outputs,
            self.context,
            self.criterion.heads,
            durations=config.loss.predicts_lengths,
            stops=config.loss.predicts_stops,
            turns=self.turn_targets is not None,
        )

    def build(self, rngs: nnx.Rngs) -> DialogueTransformer:
        return DialogueTransformer(self.config.model, self.sizes, self.backend, rngs)

    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        network = self.bind(params)
        return self.head_sums(network, network(batch["source"], Context(rng))[0], batch)

    def head_sums(self, network: DialogueTransformer, states: States, batch: Inputs) -> Stats:
        """The sums [row, channel, head] of the heads on the last block's states. Each one's mean is logged."""
        return self.criterion.sums(network.predict(states), batch)

    def ensemble_sums(self, networks: Sequence[DialogueTransformer], batch: Inputs) -> Stats:
        """The sums of the averaged prediction. Those that only a subclass adds come from the first member."""
        own = self.head_sums(networks[0], networks[0](batch["source"])[0], batch)
        return own | self.criterion.sums(DialogueEnsemble(networks)(batch["source"]), batch)

    def ensemble_traits(self) -> dict[str, object]:
        loss = self.config.loss
        timing = {"delayed_duration_target": loss.delayed_duration_target} if loss.predicts_lengths else {}
        return timing | {
            "channels or dictionaries": self.dictionaries,
            "duration_distribution": loss.predicts_stops,
            "turn prediction": self.assets.get(_TURNS),
            "add_bos_token": self.config.data.add_bos_token,
            "output_dictionary_size": self.config.data.output_dictionary_size,
            "cross-channel prediction": self.criterion.heads,
        }

    def counts(self, batch: Inputs) -> Stats:
        return self.criterion.counts(batch)

    def loss(self, sums: Stats, counts: Stats, step: Step = None) -> Array:
        return self.criterion.objective(sums, counts, step)

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        return self.criterion.metrics(sums, counts)

    def nll_and_symbols(self, metrics: Metrics) -> tuple[float, int]:
        """Takes the lower of the two NLLs, since a model trained on edges alone may score other frames badly."""
        return min(metrics["next_nll"], metrics.get("edge_nll", math.inf)), self.predicted

    def adapt(self, parent: Checkpoint) -> None:
        """Starts from zeros the heads that the parent lacks, and leaves out those that only it has."""
        shapes = self.abstract_model.shapes
        for name in sorted(shapes.keys() ^ parent.params.keys()):
            if name.startswith(_OPTIONAL_HEADS):
                log.info("%s is %s.", name, "new" if name in shapes else "left out")
                if parent.params.pop(name, None) is None:
                    parent.params[name] = np.zeros(shapes[name].shape, np.float32)

    @classmethod
    def dictionary_folder(cls, data: DataConfig) -> Path | None:
        return data.folders()[0] if data.path else None

    @classmethod
    def architecture(cls, model: ModelConfig) -> dict[str, Any]:
        widths = {"decoder_input_dim": model.input_width, "decoder_output_dim": model.output_width}
        return as_json(model) | widths | {"decoder_cross_layers": model.cross_layers}

    @classmethod
    def for_training(cls, config: dialogue.Config, backend: Backend, run: Run, parent: Checkpoint | None) -> Training:
        data, folders = config.data, config.data.folders()
        channels = data.find_channels(folders[0])
        if not run.saved:  # a run that began with such options goes on with them
            data.refuse_unused()
            config.loss.refuse_unused(len(channels))
        training = [data.open(folder, data.train_subset, channels) for folder in folders]
        held_out = _open_validation(data, folders[0], channels)
        log.info("Channels: %s", ", ".join(channels))
        if list(config.loss.target_weights) == ["duration"]:
            log.warning("Only durations will be learned. For units, set loss.next_unit_prediction.")
        if run.saved or parent:
            dictionaries, origin = _inherited_dictionaries(channels, run, parent)
        else:
            dictionary, origin = new_dictionary(folders[0], channels, training, list(held_out.values()))
            dictionaries = dict.fromkeys(channels, dictionary)
        earlier = run.saved or (parent and parent.manifest)
        inherited = earlier["assets"] if earlier else {}
        units = _units(data, folders, channels, inherited, parent.origin if parent else f"the run in {run.path}")
        corpora = [corpus.Corpus(split, dictionaries, origin) for split in training]
        assets = dictionary_assets(dictionaries) | units.assets()
        if run.saved and _SYMBOLS in inherited:
            assets[_SYMBOLS] = inherited[_SYMBOLS]
        elif set(known_speakers(channels, units.side_channels)) != _sharing_dictionary(channels, folders[0], inherited):
            assets[_SYMBOLS] = _channel_symbols(corpora, dictionaries, inherited.get(_SYMBOLS, {}))
        if turns := inherited.get(_TURNS) if run.saved else _turn_settings(config, units, dictionaries):
            assets[_TURNS] = turns
        task = cls(config, assets, backend)

        sources = [task._source(data, frames, data.train_subset, training=True) for frames in corpora]
        held_corpora = {name: corpus.Corpus(split, dictionaries, origin) for name, split in held_out.items()}
        validation = {name: task._source(data, frames, name, training=False) for name, frames in held_corpora.items()}
        shown = [*held_corpora.values(), *corpora][0]
        prompts = map(RecordTokenizer(dictionaries).decode, opening_frames(shown, min(task.context // 2, 250)))
        return Training(task, sources, validation, "".join(json.dumps(prompt) + "\n" for prompt in prompts))

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        settings = speech_dlm.read_config(checkpoint)
        dictionaries = speech_dlm.read_dictionaries(checkpoint, settings["data"]["channels"], data)
        config = cls.converted(checkpoint, settings)
        params = speech_dlm.read_params(checkpoint, config.model)
        units = Units.of_fairseq(checkpoint.path, data)
        units = dataclasses.replace(units, side_channels=side_channels_among(units.side_channels, dictionaries))
        assets = dictionary_assets(dictionaries) | units.assets()
        return Checkpoint(str(checkpoint.path), manifest(config, assets), params)

    def to_fairseq(self, params: Params) -> FairseqExport:
        config = self.config
        export = speech_dlm.export(config.model, config.loss, config.data, self.dictionaries, params)
        return export._replace(files={**export.files, **self.units.files()})

    def own_symbols(self) -> Bool[np.ndarray, "channel id"]:
        """A mask of the ids that each channel may generate. The speakers' channels share theirs."""
        own = np.array([dictionary.units() for dictionary in self.dictionaries.values()])
        own[:, self.predicted :] = False
        if seen := self.assets.get(_SYMBOLS):
            for row, (channel, dictionary) in zip(own, self.dictionaries.items(), strict=True):
                sharing = self.speakers if channel in self.speakers else [channel]
                row &= np.isin(dictionary.symbols, [symbol for name in sharing for symbol in seen[name]])
        return own

    def source(self, data: DataConfig, split: str, *, training: bool) -> Source:
        shards = data.open(data.folders()[0], split, self.channels)
        return self._source(
            data, corpus.Corpus(shards, self.dictionaries, "the model's dictionary"), split, training=training
        )

    def _source(self, data: DataConfig, frames: corpus.Corpus, split: str, *, training: bool) -> Source:
        train = self.config.train
        budget = data.max_tokens * train.update_freq if training else max(data.max_tokens, self.context)
        skip = training or data.skip_invalid_size_inputs_valid_test
        blocks = data.blocks(frames, split, train.seed, 0, self.context)
        rows = data.max_sentences and data.max_sentences * (train.update_freq if training else 1)
        return self.block_source(blocks, frames.name, budget, self.context, skip=skip, max_rows=rows)

    def block_source(
        self, blocks: Blocks, name: str, max_tokens: int, limit: int, *, skip: bool, max_rows: int | None = None
    ) -> Source:
        check_lengths(blocks, limit, name, skip=skip)
        loss = self.config.loss
        examples = DialogueExamples(blocks, loss.delayed_duration_target, loss.max_target_durations, self.turn_targets)
        return Source(examples, BatchPlan(blocks.lengths, max_tokens, max_rows=max_rows, max_length=limit))

    def _turn_targets(self, silent_units: Sequence[str], frame_rate: float) -> TurnTargets:
        ids = self.dictionaries[self.channels[0]].ids
        speakers = np.isin(self.channels, self.speakers or self.channels)
        return TurnTargets(tuple(ids[unit] for unit in silent_units), speakers, frame_rate)


def _turn_settings(config: Config, units: Units, dictionaries: Dictionaries) -> Assets | None:
    """What a new run's turn head is to learn, or None if it gets none."""
    known = next(iter(dictionaries.values())).ids
    silent = [unit for unit in map(str, units.silent_units or ()) if unit in known]
    if config.data.silent_units and not silent:
        raise UserError("None of data.silent_units occurs in the data.")
    if not config.loss.turn_loss_weight:
        return None
    if not silent:
        log.warning("The model will not predict turns. For that, name the silence with data.silent_units, such as 0,1.")
        return None
    return {"silent_units": silent, "frame_rate": units.frame_rate or FRAME_RATE}


def _inherited_dictionaries(channels: list[str], run: Run, parent: Checkpoint | None) -> tuple[Dictionaries, str]:
    """The dictionaries of the resumed run or of the parent, and where they came from, for messages."""
    if parent is None:
        assert run.saved
        if list(dictionaries := parse_dictionaries(run.saved["assets"])) != channels:
            run.refuse(f"it was trained on the channels {', '.join(dictionaries)}")
        return dictionaries, f"the dictionary of the run in {run.path} (for a new run, change --workdir)"
    first, *others = parse_dictionaries(parent.manifest["assets"]).values()
    if any(other != first for other in others):
        raise UserError(
            f"The channels of {parent.origin} have different dictionaries, so one embedding means two units."
        )
    return dict.fromkeys(channels, first), f"the dictionary of {parent.origin}"


def _units(data: DataConfig, folders: Sequence[Path], channels: list[str], inherited: Assets, origin: str) -> Units:
    """The units' metadata from the folders and earlier weights, with the config's side channels and silent units."""
    if sorted(inherited.get("dictionaries", ())) != channels:  # a parent's side channels say nothing of other channels
        inherited = dataclasses.replace(Units.of_assets(inherited), side_channels=None).assets()
    units = Units.for_training(folders, inherited, origin)
    side = check_side_channels(data.side_channels, channels, folders[0])
    if side is None:
        side = side_channels_among(units.side_channels, channels)
    silent = units.silent_units if data.silent_units is None else data.silent_units
    return dataclasses.replace(units, side_channels=side, silent_units=silent)


def _sharing_dictionary(channels: list[str], folder: Path, inherited: Assets) -> set[str]:
    """The channels whose symbols may be in the dictionary: also the parent's, and the folder's that are not read."""
    return {*channels, *corpus.dictionary_channels(folder), *inherited.get(_SYMBOLS, ())}


def _channel_symbols(
    corpora: Sequence[corpus.Corpus], dictionaries: Dictionaries, parents: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    """The symbols that each channel has in the training data, or had in that of the parent."""
    found = occurring_symbols(corpora, len(dictionaries), next(iter(dictionaries.values())))
    return {name: sorted({*own, *parents.get(name, ())}) for name, own in zip(dictionaries, found, strict=True)}


def _open_validation(data: DataConfig, folder: Path, channels: Sequence[str]) -> dict[str, corpus.ChannelShards]:
    if data.valid_subset != DataConfig.valid_subset:
        return {name: data.open(folder, name, channels) for name in validation_splits(data)}
    if not (split := corpus.open_split(folder, "valid", channels, data.dataset_impl)):
        warn_no_validation(folder)
    return {"valid": split} if split else {}
