"""The text-to-unit task: its data, network and losses."""

import logging
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from unitjax.backend.plain import Backend
from unitjax.core.errors import UserError
from unitjax.data import speech
from unitjax.data.batching.pipeline import Source
from unitjax.data.batching.plan import Order
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.manifest import Manifest, table_text
from unitjax.data.formats.speech_config import TextToUnitConfig
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model, tokenizer_differs
from unitjax.data.formats.units import Units
from unitjax.data.text_to_unit import AlignedExamples, DataConfig, Phones, Reader
from unitjax.interop import fasttext2unit
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.fastspeech import FastSpeech, Sizes, regulate
from unitjax.models.layers.dropout import DropoutRng, split
from unitjax.models.layers.linear import within
from unitjax.models.layers.speaker import Speakers
from unitjax.models.losses import Inputs, Metrics, Stats, cross_entropy
from unitjax.models.parameters import Params
from unitjax.tasks import text_to_unit
from unitjax.tasks.base import Assets, Step, Task, dictionary_assets, manifest
from unitjax.tasks.text_to_unit import Config
from unitjax.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_IN_ORDER = "in_order"  # the asset for a stated `shuffle: false`; runs of format 1 lack it, and always shuffle


class TextToUnit(Task[Config]):
    """FastSpeech 2, trained on phones that are aligned with units."""

    Config = Config
    pass_scale, writes_units = 8, True

    def __init__(self, config: text_to_unit.Config, assets: Assets, backend: Backend):
        super().__init__(config, assets, backend)
        self.settings, speakers = TextToUnitConfig.model_validate(assets["settings"]), None
        if assets["speakers"] or assets["speaker_width"]:
            speakers = Speakers(assets["speaker_width"] or config.model.speaker_embed_dim, len(assets["speakers"]))
        ranges = {name: self.settings.span(name) for name in config.model.contours}
        self._sizes = Sizes(len(self.dictionaries["phones"]), assets["outputs"], speakers, ranges)

    def build(self, rngs: nnx.Rngs) -> FastSpeech:
        return FastSpeech(self.config.model, self._sizes, self.backend, rngs)

    def nll_and_symbols(self, metrics: Metrics) -> tuple[float, int]:
        return metrics["nll"], self.assets["outputs"]

    @classmethod
    def inherit(cls, config: text_to_unit.Config, parent: Assets) -> Assets:
        """The parent's phones are kept, so the text must be split as it was for the parent."""
        path = config.data.root() / config.data.config_yaml
        if tokenizer_differs(TextToUnitConfig.load(path).bpe_tokenizer, path.parent, parent):
            raise UserError(f"{path} has another bpe_tokenizer than the model to fine-tune, whose dictionary is kept.")
        return parent | {_IN_ORDER: False}

    @classmethod
    def gather_assets(cls, config: text_to_unit.Config, inherited: Assets | None) -> Assets:
        data = config.data
        path = data.root() / data.config_yaml
        settings = TextToUnitConfig.load(path)
        if settings.random_speaker and not settings.speaker_embedding_type:
            raise UserError(f"{path}: random_speaker needs speaker_embedding_type, the folder of vectors.")
        if settings.sampling_alpha != 1 and "," in data.train_subset:
            raise UserError(f"{path}: sampling_alpha is not supported in text to units.")
        if any(settings.transforms.values()):
            log.warning("%s: transforms apply to features, so in text to units none is applied.", path)
        own = _assets(settings, path.parent)
        own["speakers"] = speech.kept_speakers(own["speakers"], inherited)
        if inherited is None or _IN_ORDER in inherited:
            own[_IN_ORDER] = "shuffle" in settings.model_fields_set and not settings.shuffle
        if inherited is None:
            names = (settings.src_vocab_filename, settings.vocab_filename)
            phones, units = (speech.named_dictionary(path.parent, name, config.task) for name in names)
            count = _unit_count(units, settings)
            inherited = dictionary_assets({"phones": phones}) | {"units": count, "outputs": count}
        assets = inherited | own
        if (kind := settings.speaker_embedding_type) and not assets["speakers"]:
            folder = (
                speech.find_root(data.manifests(data.train_subset)[0], kind, data.config_yaml, TextToUnitConfig) / kind
            )
            if (first := next(folder.glob("*.npy"), None)) is None:
                raise UserError(f"{folder} has no speaker vectors, which speaker_embedding_type asks for.")
            assets["speaker_width"] = len(speech.read_vector(first, Path()))
        return assets

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        path = checkpoint.find(str(checkpoint.settings.get("config_yaml", "config.yaml")), data)
        settings, options = TextToUnitConfig.load(path), fasttext2unit.read_config(checkpoint)
        options["data"]["config_yaml"] = path.name
        config, outputs = cls.converted(checkpoint, options), checkpoint.shape(fasttext2unit.OUTPUT, 0)
        ranges = fasttext2unit.contour_ranges(checkpoint, config.model)
        settings = settings.model_copy(update={"features": settings.features | ranges})
        phones = checkpoint.dictionary(settings.src_vocab_filename, data, fasttext2unit.EMBEDDING)
        units = _unit_count(Dictionary.load(checkpoint.find(settings.vocab_filename or "", data)), settings)
        assets = dictionary_assets({"phones": phones}) | _assets(settings, path.parent)
        assets |= {"units": min(units, outputs), "outputs": outputs}
        assets |= Units.of_fairseq(checkpoint.path, data).assets()
        if fasttext2unit.SPEAKER_TABLE in checkpoint.weights and checkpoint.speakers:
            assets["speakers"] = checkpoint.speakers
        if fasttext2unit.SPEAKER_MIX in checkpoint.weights and not assets["speakers"]:
            assets["speaker_width"] = config.model.speaker_embed_dim
        return Checkpoint(
            str(checkpoint.path), manifest(config, assets), fasttext2unit.read_params(checkpoint, config.model)
        )

    def reader(self, names: Dictionary | None = None) -> Reader:
        settings, assets = self.settings, self.assets
        tokenizer = Tokenizer(settings.pre_tokenizer, settings.bpe_tokenizer, assets["sentencepiece"])
        phones, contours = Phones(self.dictionaries["phones"], tokenizer, names), self.config.model.contours
        return Reader(
            phones, settings, self.config.data.config_yaml, contours, assets["speakers"], assets["speaker_width"]
        )

    def has_split(self, data: DataConfig, split: str) -> bool:
        return data.has(split)

    def source(self, data: DataConfig, split: str, *, training: bool) -> Source:
        model, table = self.config.model, Manifest.joined(data.manifests(split))
        for name in model.contours:
            table.column(name)
        skip = training or data.skip_invalid_size_inputs_valid_test
        limits = model.max_source_positions, model.max_target_positions
        examples = AlignedExamples(
            self.reader()(table, self.config.train.seed), self.assets["units"], limits, skip=skip
        )
        order = Order(by=examples.selection.lengths, mix_rows=False) if self.assets.get(_IN_ORDER) else Order()
        return Source(examples, examples.selection.plan(data, self.config.train.update_freq, order, training=training))

    def example_input(self, split: str) -> str:
        data = self.config.data
        table = data.manifests(split)[0]
        names = ("id", "tgt_text", "tgt_lang", "speaker")
        columns = {name: table.columns[name][:8] for name in names if name in table.columns}
        phones = self.reader().phones_of(table)
        if not phones.tokenizer.subwords:  # away from their dictionary, codes might mean other phones
            columns["tgt_text"] = [phones.dictionary.decode(np.array(phones.encode(x))) for x in columns["tgt_text"]]
        if self.assets["speaker_width"] and (kind := self.settings.speaker_embedding_type):
            folder = speech.find_root(table, kind, data.config_yaml, TextToUnitConfig).absolute() / kind
            columns["speaker_embed"] = [next(folder.glob("*.npy"))] * len(columns["id"])
        return table_text(columns)

    def counts(self, batch: Inputs) -> Stats:
        return {"frames": batch["target_lengths"], "phones": batch["source_lengths"]}

    def outputs(
        self, params: Params, batch: Inputs, rng: DropoutRng | None
    ) -> tuple[Float[Array, "B T V"], dict[str, Float[Array, "B phones"]]]:
        """The logits and the predictions for each phone, given the true durations."""
        model, (encoder_rng, decoder_rng) = self.bind(params), split(rng, 2)
        states, predicted = model.encode(batch, encoder_rng)
        frames = regulate(states, batch["duration"], batch["target"].shape[1])
        return model.decode(frames, batch["target_lengths"], decoder_rng), predicted

    def sums(self, params: Params, batch: Inputs, rng: DropoutRng | None) -> Stats:
        logits, predicted = self.outputs(params, batch, rng)
        values = cross_entropy(logits, batch["target"], self.config.loss.label_smoothing)
        by_phone = {
            "duration_mae": jnp.abs(jnp.round(jnp.expm1(predicted["duration"].clip(0, 20))) - batch["duration"])
        }
        for name, value in predicted.items():
            by_phone[f"{name}_loss"] = (value - (jnp.log1p(batch[name]) if name == "duration" else batch[name])) ** 2

        def totals(terms: dict[str, Array], lengths: Array) -> Stats:
            return {name: jnp.where(within(lengths, x.shape[1]), x, 0).sum(1) for name, x in terms.items()}

        by_frame = dict(zip(("unit_loss", "nll", "accuracy"), values, strict=True))
        return {
            "frames": totals(by_frame, batch["target_lengths"]),
            "phones": totals(by_phone, batch["source_lengths"]),
        }

    def loss(self, sums: Stats, counts: Stats, step: Step = None) -> Array:
        weights = dict.fromkeys(self.config.model.contours, 1.0) | {"duration": self.config.loss.dur_loss_weight}
        by_phone = sum(weight * sums["phones"][f"{name}_loss"] for name, weight in weights.items())
        return sums["frames"]["unit_loss"] / counts["frames"].clip(1) + by_phone / counts["phones"].clip(1)

    def metrics(self, sums: Stats, counts: Stats) -> Metrics:
        means = {name: float(total / max(counts[kind], 1)) for kind, own in sums.items() for name, total in own.items()}
        return means | {"frames": int(counts["frames"])}


def _assets(settings: TextToUnitConfig, folder: Path) -> Assets:
    return {
        "settings": settings.portable(),
        "sentencepiece": embedded_model(settings.bpe_tokenizer, folder),
        "speakers": [] if settings.speaker_embedding_type else speech.read_speakers(settings, folder),
        "speaker_width": None,
    }


def _unit_count(units: Dictionary, settings: TextToUnitConfig) -> int:
    """The number of output classes. Unit u is class u, whatever its place in the dictionary."""
    numbers = [int(symbol) for symbol, _ in units.rows if symbol.isdecimal() and len(symbol) < 7]
    if not numbers:
        raise UserError(f"{settings.vocab_filename}, the vocab_filename, must list the units as numbers.")
    return max(numbers) + 1
