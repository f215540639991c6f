"""Translation's dictionaries, data and scores."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from unitjax.analysis import scoring
from unitjax.core.errors import UserError
from unitjax.core.options import refuse_set
from unitjax.data import corpus, generated, pairs
from unitjax.data.batching.sequences import SequenceSplit
from unitjax.data.formats.tokenizers import join_subwords
from unitjax.data.pairs import DataConfig, Pair, Sentences
from unitjax.interop import direction, links, transformer
from unitjax.interop.fairseq import FairseqCheckpoint, Languages
from unitjax.interop.fairseq_export import FairseqExport
from unitjax.models.encoder_decoder import EncoderDecoder, TokenDecoder, TokenEncoder
from unitjax.models.losses import Metrics
from unitjax.models.parameters import Params
from unitjax.tasks import translation
from unitjax.tasks.base import Assets, dictionary_assets, manifest
from unitjax.tasks.sequence import SequenceTask
from unitjax.tasks.translation import Config, ModelConfig
from unitjax.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

_SIDES = ("source", "target")
_ORIGIN = "the model's dictionary"


class Translation(SequenceTask[Config]):
    """Translation with a Transformer, from parallel text or fairseq's binarised pairs."""

    Config = Config
    decoded_metrics = ("bleu",)
    blank_size = 1  # the end symbol

    @classmethod
    def gather_assets(cls, config: translation.Config, inherited: Assets | None) -> Assets:
        data, folder = config.data, config.data.folder(generated.language_pair)
        pair = pairs.infer_pair(folder, data.train_subset, data.source_lang, data.target_lang)
        if inherited and not (data.source_lang or data.target_lang) and list(pair[::-1]) == inherited["languages"]:
            pair = Pair(*inherited["languages"])
        log.info("Translating %s to %s (data.source_lang chooses the direction)", *pair)
        if config.train.finetune_from_model:
            refuse_set(data, ["threshold"], "shapes new dictionaries, and fine-tuning keeps its parent's")
        if inherited is None:
            paths = [path if path.is_file() else None for path in (corpus.dictionary_path(folder, x) for x in pair)]
            if data.threshold and all(paths):
                raise UserError(f"data.threshold shapes new dictionaries, but {folder} has its own.")
            sides, joined = _open(data, data.train_subset, pair), config.model.share_all_embeddings
            made = pairs.new_dictionaries(sides, paths, joined=joined, threshold=data.threshold)
            inherited = dictionary_assets(dict(zip(_SIDES, made, strict=True)))
        return inherited | {"languages": list(pair)}

    @classmethod
    def from_fairseq(cls, checkpoint: FairseqCheckpoint, data: Path | None) -> Checkpoint:
        pair, dictionaries = direction.read_pair(checkpoint, data)
        settings = transformer.read_config(checkpoint, ModelConfig)
        settings["data"] |= {"source_lang": pair.source, "target_lang": pair.target}
        settings["data"]["truncate_source"] = checkpoint.settings.get("truncate_source", False)
        config = cls.converted(checkpoint, settings)
        assets = dictionary_assets(dict(zip(_SIDES, dictionaries, strict=True))) | {"languages": list(pair)}
        params = checkpoint.read_all(transformer.table(config.model))
        return Checkpoint(str(checkpoint.path), manifest(config, assets), params)

    def to_fairseq(self, params: Params) -> FairseqExport:
        config, (source, target) = self.config, self.pair
        arguments = transformer.write_config(config.model, config.loss)
        arguments |= {"arch": "transformer", "task": "translation", "source_lang": source, "target_lang": target}
        files = {f"dict.{x}.txt": self.dictionaries[side].text() for x, side in zip(self.pair, _SIDES, strict=True)}
        arguments["truncate_source"] = config.data.truncate_source
        return FairseqExport(arguments, links.state_dict(transformer.table(config.model), params), files)

    @classmethod
    def check_direction(cls, checkpoint: Checkpoint, languages: Languages) -> None:
        pair = Pair(*checkpoint.manifest["assets"]["languages"])
        if not pair.agrees_with(*languages):
            raise UserError(
                f"{checkpoint.origin} records that it translates {pair.source} to {pair.target}. "
                "Leave out source_lang and target_lang."
            )

    def prepare(self) -> None:
        self.subwords = self.config.data.post_process

    def build(self, rngs: nnx.Rngs) -> EncoderDecoder:
        model, (sources, targets) = self.config.model, (len(self.dictionaries[side]) for side in _SIDES)
        encoder = TokenEncoder(model, sources, self.backend, rngs)
        return EncoderDecoder(
            encoder, TokenDecoder(model, targets, model.encoder_embed_dim, self.backend, rngs), (), rngs
        )

    def has_split(self, data: DataConfig, split: str) -> bool:
        return any(pairs.open_sides(data.folder(generated.language_pair), split, self.pair, data.dataset_impl))

    def open(self, data: DataConfig, split: str, *, training: bool) -> SequenceSplit:
        sources, targets = _open(data, split, self.pair)
        return pairs.paired(
            data,
            self.fitted(Sentences.of_shards(sources, self.dictionaries["source"], _ORIGIN)),
            pairs.as_lines(targets, self.dictionaries["target"], _ORIGIN),
            lambda: [join_subwords(line, data.post_process) for line in pairs.written_lines(targets)],
        )

    def fitted(self, sources: Sentences) -> Sentences:
        """With `truncate_source`, the sentences cut to the length that the model reads."""
        if not self.config.data.truncate_source:
            return sources
        return Sentences(sources.lines.truncated(self.config.model.max_source_positions), sources.place)

    def decode(self, ids: np.ndarray) -> str:
        return join_subwords(super().decode(ids), self.config.data.post_process)

    def score(self, outputs: Sequence[str], references: Sequence[str], tokenizer: str | None) -> Metrics:
        untokenized = self.config.data.post_process == "sentencepiece"
        return scoring.bleu(outputs, references, tokenizer or ("13a" if untokenized else "none"))

    def example_input(self, split: str) -> str:
        lines = pairs.written_lines(_open(self.config.data, split, self.pair)[0])
        return "".join(f"{line}\n" for line in itertools.islice(lines, 8))

    @property
    def pair(self) -> Pair:
        return Pair(*self.assets["languages"])


def _open(data: DataConfig, split: str, pair: Pair) -> tuple[list[corpus.Shard], list[corpus.Shard]]:
    """Opens both sides of a split. Only training has shards: fairseq-preprocess names a second test set test1."""
    folder = data.folder(generated.language_pair)
    sides = pairs.open_sides(folder, split, pair, data.dataset_impl, sharded=split == data.train_subset)
    for language, shards in zip(pair, sides, strict=True):
        if not any(len(shard.file.sizes) for shard in shards):
            raise UserError(
                f"{folder} has no {split}.{language} or {split}.{'-'.join(pair)}.{language}.idx with lines."
            )
    if split == data.train_subset:
        corpus.refuse_shard_gap(folder, split, pair, len(sides[0]))
    return sides
