"""The base class of speech to text and speech to units."""

import abc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from flax import nnx

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.data import speech
from unitjax.data.batching.plan import Order
from unitjax.data.batching.sequences import SequenceSplit
from unitjax.data.formats.dictionary import BOS, EOS, Dictionary
from unitjax.data.formats.lines import Lines
from unitjax.data.formats.manifest import Manifest, table_text
from unitjax.data.formats.multitask import Multitask
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model, tokenizer_differs
from unitjax.data.formats.units import Units
from unitjax.data.formats.yaml_file import beside
from unitjax.data.frontend import OWN_RATE, Frontend, read_statistics
from unitjax.interop import links, transformer
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.interop.fairseq_export import FairseqExport
from unitjax.interop.speech_files import input_size, speech_files
from unitjax.models.encoder_decoder import EncoderDecoder, SpeechEncoder, TokenDecoder
from unitjax.models.layers.speaker import Speakers
from unitjax.models.parameters import Params
from unitjax.tasks import auxiliary
from unitjax.tasks.base import Assets, dictionary_assets, manifest, parse_dictionaries
from unitjax.tasks.config import Data
from unitjax.tasks.new_symbols import lacking, reindexed
from unitjax.tasks.sequence import SequenceTask
from unitjax.tasks.sequence_config import SpeechTaskConfig
from unitjax.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

TARGET_TABLE = "decoder.embed_tokens.weight"
_SPEAKER_MIX = f"{transformer.SPEAKER_MIX}.weight"
_SYMBOL_TABLES = ("embedding", "output_table", "weight", "bias")  # of a decoder, and of a CTC head
_INPUT_KEYS = ("sample_rate", "use_sample_rate", "input_feat_per_channel", "input_channels")


class SpeechTask[C: SpeechTaskConfig](SequenceTask[C]):
    """A task whose sources are speech, described by fairseq's manifests and YAML file."""

    Settings: ClassVar[type[SpeechConfig]]
    target_column: ClassVar[str]
    output_key: ClassVar[str]
    max_len_a = 1.0

    @classmethod
    def target_dictionary(cls, data: Data, settings: SpeechConfig, folder: Path) -> Dictionary:
        return speech.named_dictionary(folder, settings.vocab_filename, cls.Config.task)

    @classmethod
    def inherit(cls, config: C, parent: Assets) -> Assets:
        """Keeps each dictionary of the parent, unless the data has symbols that it lacks, as with a new tokenizer."""
        data, theirs = config.data, parse_dictionaries(parent)
        path = data.root() / data.config_yaml
        settings = cls.Settings.load(path)
        named = settings.vocab_filename and beside(path.parent, settings.vocab_filename)
        files = {"target": named or None}
        if not named and tokenizer_differs(settings.bpe_tokenizer, path.parent, parent):
            raise UserError(
                f"{path} has another bpe_tokenizer than the model to fine-tune, so it needs that tokenizer's "
                f"dictionary, {settings.vocab_filename}. preprocess makes it."
            )
        if data.multitask_config_yaml:
            tasks = Multitask(data.root() / data.multitask_config_yaml)
            files |= {f"auxiliary.{name}": tasks.dictionary_path(name) for name in tasks.tasks}
        kept = dict(parent["dictionaries"])
        for name, file in files.items():
            if name in theirs and file and file.is_file():
                own = Dictionary.load(file)
                if (lacking(theirs[name], own) & own.units()).any():
                    del kept[name]
                else:
                    log.info("Keeping the parent's dictionary, which has every symbol of %s", file)
        return parent | {"dictionaries": kept}

    def adapt(self, parent: Checkpoint) -> None:
        """Reorders the parent's embeddings and output layers to follow this model's dictionaries.

        The head of `ctc_weight` starts from zeros if the parent lacks it, and is left out if only the parent has it.
        """
        assets, ctc = parent.manifest["assets"], self.auxiliary_tasks.main_ctc
        theirs, named = parse_dictionaries(assets), enumerate(sorted(self.assets["tasks"]))
        owners = {"decoder": "target"} | {f"auxiliary.{index}": f"auxiliary.{name}" for index, name in named}
        for owner, name in (owners | ({ctc: "target"} if ctc else {})).items():
            if name in theirs and theirs[name] != self.dictionaries[name]:
                tables = [key for table in _SYMBOL_TABLES if (key := f"{owner}.{table}") in parent.params]
                seed = self.config.train.seed
                parent.params.update(reindexed(parent.params, tables, theirs[name], self.dictionaries[name], seed))
        for part in ("weight", "bias"):
            if ctc:
                name = f"{ctc}.{part}"
                parent.params.setdefault(name, np.zeros(self.abstract_model.shapes[name].shape, np.float32))
            else:
                parent.params.pop(f"auxiliary.{len(assets['tasks'])}.{part}", None)

    @classmethod
    def gather_assets(cls, config: C, inherited: Assets | None) -> Assets:
        data, earlier = config.data, inherited or {"dictionaries": {}, "settings": {}}
        path = data.root() / data.config_yaml
        stated, known = cls.Settings.load(path), dict(earlier["dictionaries"])
        settings = stated.with_defaults({name: x for name, x in earlier["settings"].items() if name in _INPUT_KEYS})
        if settings.use_audio_input and any(settings.transforms.values()):
            log.warning("%s: transforms apply to features, so with use_audio_input none is applied.", path)
        if "target" not in known:
            known["target"] = cls.target_dictionary(data, settings, path.parent).text()
        tasks = Multitask(data.root() / data.multitask_config_yaml) if data.multitask_config_yaml else None
        assets = _assets(settings, path.parent, known, tasks)
        assets["speakers"] = speech.kept_speakers(assets["speakers"], inherited)
        if earlier.get(OWN_RATE) and "sample_rate" not in stated.model_fields_set:
            assets[OWN_RATE] = True
        if settings.target_speaker_embed:
            values, root = speech.speaker_vectors(data.manifests(data.train_subset)[0], data.config_yaml)
            assets["speaker_width"] = len(speech.read_vector(values[0], root))
        return assets

    @classmethod
    @abc.abstractmethod
    def fairseq_dictionary(
        cls, checkpoint: FairseqCheckpoint, settings: SpeechConfig, data: Path | None
    ) -> Dictionary: ...

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        path = checkpoint.find(str(checkpoint.settings.get("config_yaml", "config.yaml")), data)
        settings, options = cls.Settings.load(path), transformer.read_config(checkpoint, type(cls.Config().model))
        settings = settings.model_copy(update=transformer.input_layout(checkpoint, settings, path))
        tasks = auxiliary.of_fairseq(checkpoint, data)
        options["data"] |= {"config_yaml": path.name, "multitask_config_yaml": tasks and tasks.file.path.name}
        if hasattr(cls.Config().loss, "ctc_weight") and f"{transformer.CTC}.weight" in checkpoint.weights:
            options["loss"]["ctc_weight"] = checkpoint.settings.get("ctc_weight", 0)
        config = cls.converted(checkpoint, options)
        known = dictionary_assets({"target": cls.fairseq_dictionary(checkpoint, settings, data)})["dictionaries"]
        assets = _assets(settings, path.parent, known, tasks)
        if "sample_rate" not in settings.model_fields_set:
            log.info("%s has no sample_rate, so recordings are read at their own rate, as in fairseq.", path)
            assets[OWN_RATE] = True
        if cls.writes_units:
            assets |= Units.of_fairseq(checkpoint.path, data).assets()
        if _SPEAKER_MIX in checkpoint.weights:
            assets["speaker_width"] = checkpoint.shape(_SPEAKER_MIX, 1) - checkpoint.shape(_SPEAKER_MIX, 0)
        checkpoint.discard(transformer.CTC)  # unless it has a weight in the loss
        heads = _auxiliary_tasks(config, assets).heads
        params = checkpoint.read_all(transformer.table(config.model, heads, speaker_vectors="speaker_width" in assets))
        return Checkpoint(str(checkpoint.path), manifest(config, assets), params)

    @abc.abstractmethod
    def fairseq_task(self) -> tuple[JsonObject, Dictionary]:
        """The arguments that name the task in fairseq, and the target dictionary in the order that it has there."""

    def to_fairseq(self, params: Params) -> FairseqExport:
        """The tasks of a multitask file are left out: fairseq builds them only with their data."""
        model, ctc, vectors = self.config.model, self.auxiliary_tasks.main_ctc, "speaker_width" in self.assets
        own, dictionary = self.fairseq_task()
        rows = dictionary.ids_in(self.dictionaries["target"])
        params = params | {
            name: params[name][rows] for name in params.keys() & {f"decoder.{x}" for x in _SYMBOL_TABLES}
        }
        arguments = transformer.write_config(model, self.config.loss) | input_size(self.settings) | own
        arguments |= {"config_yaml": "config.yaml", "multitask_config_yaml": None}
        if self.assets["tasks"]:
            log.info("The auxiliary tasks, which serve only in training, are left out.")
        kept = {
            name: x for name, x in params.items() if not name.startswith("auxiliary.") or name.startswith(f"{ctc}.")
        }
        table = transformer.table(model, speaker_vectors=vectors) + (links.linear(ctc, transformer.CTC) if ctc else [])
        files = speech_files(self.settings, self.assets, dictionary)
        return FairseqExport(arguments, links.state_dict(table, kept), files | Units.of_assets(self.assets).files())

    def prepare(self) -> None:
        assets, model = self.assets, self.config.model
        settings = self.settings = self.Settings.model_validate(assets["settings"])
        self.frontend = Frontend(settings, assets["statistics"], own_rate=OWN_RATE in assets)
        self.tokenizer = Tokenizer(settings.pre_tokenizer, settings.bpe_tokenizer, assets["sentencepiece"])
        self.subwords = self.tokenizer.subwords
        self.auxiliary_tasks = _auxiliary_tasks(self.config, assets)
        self.auxiliary, self.subsampling = self.auxiliary_tasks.tasks, model.subsampling
        self.pass_scale, self.per_step = model.subsampling, getattr(model, "n_frames_per_step", 1)
        self.tagged = settings.tag_styles
        if len(self.tagged) > 1:
            raise UserError(f"{' and '.join(self.tagged)} exclude each other.")
        if self.tagged and self.per_step > 1 and not settings.prepend_tgt_lang_tag_as_bos:
            raise UserError("With n_frames_per_step, a language tag must be prepend_tgt_lang_tag_as_bos.")
        if model.speaker_embed_dim and not assets["speakers"]:
            raise UserError("model.speaker_embed_dim needs a speaker_set_filename in the YAML file.")
        if model.speaker_embed_dim and "speaker_width" in assets:
            log.warning("model.speaker_embed_dim has no effect: the speakers' vectors come from files.")
        self._speakers = None
        if "speaker_width" in assets:
            self._speakers = Speakers(assets["speaker_width"], 0)
        elif model.speaker_embed_dim:
            self._speakers = Speakers(model.speaker_embed_dim, len(assets["speakers"]))

    def build(self, rngs: nnx.Rngs) -> EncoderDecoder:
        model, vocabulary = self.config.model, len(self.dictionaries["target"])
        encoder = SpeechEncoder(model, self.frontend.width, self._speakers, self.backend, rngs)
        decoder = TokenDecoder(model, vocabulary, model.encoder_embed_dim, self.backend, rngs, self.per_step)
        return EncoderDecoder(encoder, decoder, self.auxiliary_tasks.heads, rngs)

    def has_split(self, data: speech.DataConfig, split: str) -> bool:
        return data.has(split)

    def open(self, data: speech.DataConfig, split: str, *, training: bool) -> SequenceSplit:
        tables = data.manifests(split)
        texts = [text for table in tables for text in table.column(self.target_column)]
        sources = self.utterances(tables, training=training)
        if self.assets["speakers"] and training:
            for table in tables:
                table.indices_in(self.assets["speakers"], "speaker", "speakers")
        dictionary, strict = self.dictionaries["target"], not self.writes_unknown
        name = self.settings.vocab_filename or "the model's dictionary"
        encoded = self.tokenizer.encode_targets(texts, dictionary, name, sources.place, strict=strict)
        targets = Lines.of(self._target(ids, sources, index) for index, ids in enumerate(encoded))
        frames = {"encoder": -(-sources.sizes // self.subsampling), "decoder": -(-targets.sizes // self.per_step)}
        order = Order(
            by=None if self.settings.shuffle else sources.sizes,
            mix_rows=self.settings.shuffle,
            repeats=sources.repeats(self.settings.sampling_alpha),
        )
        others = self.auxiliary_tasks.targets(data, tables, frames, sources.place, training=training)
        if self.auxiliary_tasks.main_ctc:
            others[auxiliary.MAIN_CTC] = targets
        return SequenceSplit(sources, targets, lambda: texts, sources.sizes, order, others)

    def utterances(self, tables: Sequence[Manifest], *, training: bool = False) -> speech.Utterances:
        config_yaml, extras = self.config.data.config_yaml, {}
        if self.tagged:
            tags = extras["tag"] = np.concatenate(list(map(self._tags, tables)))
            if not self.settings.prepend_tgt_lang_tag:
                extras["start"] = tags
            if self.settings.prepend_bos_and_append_tgt_lang_tag:
                extras["end"] = tags
        if self._speakers:
            extras["speaker"] = np.concatenate([self._speaker_rows(table) for table in tables])
        parts = []
        for table in tables:
            split, trained_on = table.path.stem if table.path else "", self.config.data.train_subset.split(",")[0]
            transforms = self.settings.input_transforms(split, trained_on, training=training)
            parts.append(speech.Recordings(table, self.frontend, transforms, config_yaml, skip_bad=training))
        return speech.Utterances(parts, extras, self.frontend.width, self.config.train.seed)

    def opening(self, sources: speech.Utterances, index: int) -> list[int]:
        if self.settings.prepend_tgt_lang_tag:
            return [sources.extras["tag"][index]]
        return [BOS] * self.settings.prepend_bos_and_append_tgt_lang_tag

    def encode(self, text: str) -> np.ndarray:
        return self.tokenizer.encode(text, self.dictionaries["target"])

    def decode(self, ids: np.ndarray) -> str:
        return self.tokenizer.decode(ids, self.dictionaries["target"])

    def example_input(self, split: str) -> str:
        data = self.config.data
        table = data.manifests(split)[0]
        paths = {
            "audio": (
                audio := table.column("audio", "src_audio"),
                speech.find_root(table, audio[0], data.config_yaml, SpeechConfig),
            )
        }
        if "speaker_width" in self.assets:
            paths["speaker_embed"] = speech.speaker_vectors(table, data.config_yaml)
        columns = {name: table.columns[name][:8] for name in ("id", "tgt_lang", "speaker") if name in table.columns}
        return table_text(
            columns | {name: [root.absolute() / x for x in own[:8]] for name, (own, root) in paths.items()}
        )

    def _target(self, ids: np.ndarray, sources: speech.Utterances, index: int) -> np.ndarray:
        """The whole target of an example. Units that do not fill the last step are dropped, as in fairseq."""
        end = sources.extras["end"][index] if "end" in sources.extras else EOS
        return np.concatenate([self.opening(sources, index), ids[: len(ids) - len(ids) % self.per_step], [end]])

    def _tags(self, table: Manifest) -> np.ndarray:
        tags = self.dictionaries["target"].languages()
        if len(tags) == 1 and "tgt_lang" not in table.columns:
            return np.full(len(table), next(iter(tags.values())), np.int32)
        return np.array(list(tags.values()), np.int32)[table.indices_in(list(tags), "tgt_lang", "languages")]

    def _speaker_rows(self, table: Manifest) -> np.ndarray:
        assert self._speakers
        if self._speakers.names:
            return table.indices_in(self.assets["speakers"], "speaker", "speakers")
        return speech.read_vectors(
            table, *speech.speaker_vectors(table, self.config.data.config_yaml), self._speakers.width
        )


def _auxiliary_tasks(config: SpeechTaskConfig, assets: Assets) -> auxiliary.Tasks:
    return auxiliary.Tasks(assets, config.model, getattr(config.loss, "ctc_weight", 0))


def _assets(settings: SpeechConfig, folder: Path, dictionaries: dict[str, str], tasks: Multitask | None) -> Assets:
    return {
        "settings": settings.portable(),
        "statistics": read_statistics(settings, folder),
        "sentencepiece": embedded_model(settings.bpe_tokenizer, folder),
        "speakers": speech.read_speakers(settings, folder),
        **auxiliary.gather_assets(tasks, dictionaries),
    }
