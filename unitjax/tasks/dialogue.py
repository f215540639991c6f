"""dGSLM: joins the dialogue data, model and loss for training. `dialogue_model` is what users then load."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from unitjax import runtime, tasks
from unitjax.command_options import COMMANDS
from unitjax.data import corpus
from unitjax.data.blocks import Blocks
from unitjax.data.dialogue import DataConfig, DialogueExamples, check_lengths, new_dictionary
from unitjax.data.dictionary import Dictionary
from unitjax.data.pipeline import Source
from unitjax.data.plan import BatchPlan
from unitjax.data.records import Codec, opening_frames
from unitjax.data.units import Units
from unitjax.errors import UserError
from unitjax.interop import speech_dlm
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.dialogue import DialogueTransformer, ModelConfig, Sizes
from unitjax.models.dialogue_loss import DialogueLoss, LossConfig, Stats
from unitjax.models.dropout import Noise
from unitjax.models.numerics import Numerics
from unitjax.models.parameters import Blueprint, Params
from unitjax.options import options
from unitjax.tasks.base import (
    MAY_CHANGE,
    Assets,
    Task,
    check_architecture,
    check_task,
    dictionary_assets,
    manifest,
    parse_dictionaries,
    warn_no_validation,
)
from unitjax.tasks.dialogue_model import DialogueModel
from unitjax.training import loop
from unitjax.training.checkpoints import Checkpoint
from unitjax.training.loop import TrainConfig
from unitjax.training.optimizer import OptimizerConfig
from unitjax.training.run import Run, as_json

log = logging.getLogger(__name__)


@options
class Config:
    task: ClassVar[str] = "dialogue"

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)


class Dialogue(Task):
    Config = Config

    def __init__(self, config: Any, assets: Assets, numerics: Numerics):
        super().__init__(config, assets, numerics)
        self.channels, self.units = list(self.dictionaries), Units.of_assets(assets)
        weights = config.loss.channel_weights
        if weights is not None and len(weights) != len(self.channels):
            raise UserError(f"loss.channel_weights needs one weight for each of {', '.join(self.channels)}.")
        self.criterion = DialogueLoss(config.loss, self.channels)
        self.counts, self.loss, self.metrics = (self.criterion.counts, self.criterion.objective, self.criterion.metrics)

        vocabulary = len(self.dictionaries[self.channels[0]])
        self.predicted = min(config.data.output_dictionary_size or vocabulary, vocabulary)
        self.context = config.model.max_target_positions or config.data.tokens_per_sample + config.data.add_bos_token
        outputs = vocabulary if config.model.share_decoder_input_output_embed else self.predicted
        sizes = Sizes(vocabulary, outputs, self.context, self.criterion.heads, config.loss.duration_prediction)
        self.blueprint = Blueprint(lambda rngs: DialogueTransformer(config.model, sizes, numerics, rngs))

    @classmethod
    def train(cls, config: Any, workdir: str | os.PathLike[str]) -> loop.Outcome:
        return _train(config, workdir)

    @classmethod
    def load(cls, checkpoints: Sequence[Checkpoint], numerics: Numerics) -> DialogueModel:
        return DialogueModel([cls.restore(checkpoint, numerics) for checkpoint in checkpoints], checkpoints)

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        settings = speech_dlm.read_config(checkpoint)
        dictionaries = speech_dlm.read_dictionaries(checkpoint, settings["data"]["channels"], data)
        config = cls.converted(checkpoint, settings)
        params = speech_dlm.read_params(checkpoint, tied=config.model.share_decoder_input_output_embed)
        return Checkpoint(str(checkpoint.path), manifest(config, dictionary_assets(dictionaries)), params)

    def sums(self, params: Params, batch: Any, noise: Noise | None) -> Stats:
        model = self.blueprint.bind(params)
        return self.criterion.sums(model.predict(model(batch["source"], noise=noise)[0]), batch)

    def source(self, blocks: Blocks, name: str, max_tokens: int, limit: int, *, skip: bool) -> Source:
        check_lengths(blocks, limit, name, skip=skip)
        examples = DialogueExamples(
            blocks, self.config.loss.delayed_duration_target, self.config.loss.max_target_durations
        )
        return Source(examples, BatchPlan(blocks.lengths, max_tokens, max_length=limit))


def _train(config: Config, workdir: str | os.PathLike[str]) -> loop.Outcome:
    data = config.data
    numerics = runtime.choose_numerics(config.train.precision, config.train.attention_kernel)
    folders = data.folders()
    channels = data.find_channels(folders[0])
    training = [data.open(folder, data.train_subset, channels) for folder in folders]
    validation = _open_validation(data, folders[0], channels)
    log.info("Channels: %s", ", ".join(channels))

    with Run(workdir) as run:
        run.check_config(config, MAY_CHANGE)
        parent = None
        if run.saved:
            dictionaries, origin = (
                parse_dictionaries(run.saved["assets"]),
                f"the dictionary of the run in {run.path} (for a new run, change --workdir)",
            )
            if list(dictionaries) != channels:
                run.refuse(f"it was trained on the channels {', '.join(dictionaries)}")
        elif config.train.finetune_from_model:
            parent = tasks.read_checkpoint(config.train.finetune_from_model, folders[0])
            dictionaries = dict.fromkeys(channels, _inherit(parent, config))
            origin = f"the dictionary of {parent.origin}"
        else:
            dictionary, origin = new_dictionary(folders[0], channels, training, validation)
            dictionaries = dict.fromkeys(channels, dictionary)
        dialogue = Dialogue(config, dictionary_assets(dictionaries) | _units(folders, run, parent).assets(), numerics)
        if parent:
            dialogue.blueprint.check(parent.params, parent.origin)

        def source(frames: corpus.Corpus, split: str, max_tokens: int, skip: bool) -> Source:
            blocks = data.blocks(frames, split, config.train.seed, 0, dialogue.context)
            return dialogue.source(blocks, frames.name, max_tokens, dialogue.context, skip=skip)

        update_frames = data.max_tokens * config.train.update_freq
        corpora = [corpus.Corpus(split, dictionaries, origin) for split in training]
        sources = [source(frames, data.train_subset, update_frames, skip=True) for frames in corpora]
        valid_source = None
        if validation and data.valid_subset:
            corpora.insert(0, corpus.Corpus(validation, dictionaries, origin))
            budget, skip = max(data.max_tokens, dialogue.context), data.skip_invalid_size_inputs_valid_test
            valid_source = source(corpora[0], data.valid_subset, budget, skip=skip)

        def write_prompts() -> None:
            prompts = map(Codec(dictionaries).decode, opening_frames(corpora[0], min(dialogue.context // 2, 250)))
            (run.path / COMMANDS[config.task].example).write_text(
                "".join(json.dumps(prompt) + "\n" for prompt in prompts)
            )

        job = loop.Job(
            blueprint=dialogue.blueprint,
            objective=dialogue,
            training=sources,
            validation=valid_source,
            manifest=manifest(config, dialogue.assets),
            before_training=write_prompts,
            initial_params=parent.params if parent else None,
            prefetch=data.data_buffer_size,
        )
        return loop.fit(job, run, config.train, config.optimizer)


def _units(folders: Sequence[Path], run: Run, parent: Checkpoint | None) -> Units:
    """What the folders and the weights so far know of the units, which must agree."""
    known: list[tuple[object, Units]] = [(folder, Units.in_folder(folder)) for folder in folders]
    if earlier := run.saved or (parent and parent.manifest):
        known.append((parent.origin if parent else f"the run in {run.path}", Units.of_assets(earlier["assets"])))
    return Units.agreed(known)


def _open_validation(data: DataConfig, folder: Path, channels: Sequence[str]) -> corpus.Split:
    if data.valid_subset is None:
        return {}
    if data.valid_subset != DataConfig.valid_subset:
        return data.open(folder, data.valid_subset, channels)
    split = corpus.open_split(folder, data.valid_subset, channels, data.dataset_impl)
    if not split:
        warn_no_validation(folder)
    return split


def _inherit(parent: Checkpoint, config: Config) -> Dictionary:
    """The dictionary of a model to fine-tune, once the config is known to describe that model."""
    check_task(parent, config)
    theirs, ours = (
        as_json(model)
        | {"decoder_cross_layers": model.cross_layers}
        | {"decoder_input_dim": model.input_width, "decoder_output_dim": model.output_width}
        for model in (ModelConfig(**parent.manifest["config"]["model"]), config.model)
    )
    check_architecture(parent, theirs, ours)
    first, *others = parse_dictionaries(parent.manifest["assets"]).values()
    if any(other != first for other in others):
        raise UserError(
            f"The channels of {parent.origin} have different dictionaries, so one embedding means two units."
        )
    return first
