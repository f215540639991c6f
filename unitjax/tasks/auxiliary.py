"""A speech model's auxiliary tasks: their assets, their heads and their targets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.data.formats.dictionary import EOS, Dictionary
from unitjax.data.formats.lines import Lines
from unitjax.data.formats.manifest import Manifest, split_path
from unitjax.data.formats.multitask import AuxiliaryTask, Multitask
from unitjax.data.formats.speech_config import without_folders
from unitjax.data.formats.tokenizers import Tokenizer, embedded_model
from unitjax.data.speech import DataConfig
from unitjax.interop.fairseq import FairseqCheckpoint
from unitjax.models.configs.transformer import DecoderConfig, TransformerConfig
from unitjax.models.encoder_decoder import Head
from unitjax.tasks.base import Assets, parse_dictionaries

log = logging.getLogger(__name__)

MAIN_CTC = "ctc"
_DECODER_DEFAULTS = {
    "decoder_layers": 2,
    "decoder_embed_dim": 256,
    "decoder_attention_heads": 4,
    "share_decoder_input_output_embed": True,
}


def gather_assets(multitask: Multitask | None, known: Mapping[str, str]) -> Assets:
    """Collects the tasks' settings and all dictionaries. The `known` dictionaries are not read again."""
    assets: Assets = {"dictionaries": {"target": known["target"]}, "tasks": {}}
    for name, task in multitask.tasks.items() if multitask else ():
        assert multitask
        key = f"auxiliary.{name}"
        if key not in known:
            log.info("Using %s", _dictionary_file(multitask, name))
        assets["dictionaries"][key] = known.get(key) or Dictionary.load(_dictionary_file(multitask, name)).text()
        settings = task.model_dump(exclude_defaults=True, exclude={"data", "dictionary", *(task.model_extra or ())})
        model = embedded_model(task.bpe_tokenizer, multitask.file.path.parent)
        assets["tasks"][name] = {"settings": without_folders(settings), "sentencepiece": model}
    return assets


def _dictionary_file(multitask: Multitask, name: str) -> Path:
    if not (path := multitask.dictionary_path(name)).is_file():
        raise UserError(
            f"{multitask.file.place([name, 'dict'])}: {multitask.tasks[name].dictionary} does not exist. "
            "preprocess makes it, given --task and --multitask-config-yaml."
        )
    return path


def of_fairseq(checkpoint: FairseqCheckpoint, data: Path | None) -> Multitask | None:
    """Reads a fairseq model's auxiliary tasks. Their files are seldom released, and without them they are dropped."""
    if not (name := checkpoint.settings.get("multitask_config_yaml")):
        return None
    try:
        multitask = Multitask(checkpoint.find(name, data))
        for task in multitask.tasks:
            _dictionary_file(multitask, task)
            embedded_model(multitask.tasks[task].bpe_tokenizer, multitask.file.path.parent)
    except UserError as error:
        log.warning("The auxiliary tasks are left out. %s", error)
        checkpoint.discard(*{key.partition(".")[0] + "." for key in checkpoint.weights} - {"encoder.", "decoder."})
        return None
    return multitask


class Tasks:
    """The auxiliary tasks that a model was trained with, rebuilt from its assets."""

    def __init__(self, assets: Assets, model: TransformerConfig, ctc_weight: float = 0):
        """With a `ctc_weight`, the last task is CTC on the encoder's output, with the decoder's targets."""
        self._stored, dictionaries = dict(sorted(assets["tasks"].items())), parse_dictionaries(assets)
        self.tasks = {name: AuxiliaryTask.model_validate(each["settings"]) for name, each in self._stored.items()}
        self._dictionaries = {name: dictionaries[f"auxiliary.{name}"] for name in self.tasks}
        self.heads = tuple(self._head(name, task, model) for name, task in self.tasks.items())
        if ctc_weight:
            if MAIN_CTC in self.tasks:
                raise UserError(f"With loss.ctc_weight, no auxiliary task may be named {MAIN_CTC}.")
            self.tasks[MAIN_CTC] = AuxiliaryTask(decoder_type="ctc", loss_weight=ctc_weight)
            self.heads += (Head(MAIN_CTC, len(dictionaries["target"]), False, None, None),)

    @property
    def main_ctc(self) -> str | None:
        """The name of the parameters of the CTC head on the encoder's output, if there is one."""
        return next((f"auxiliary.{index}" for index, head in enumerate(self.heads) if head.layer is None), None)

    def targets(
        self,
        data: DataConfig,
        tables: Sequence[Manifest],
        frames: Mapping[str, np.ndarray],
        place: Callable[[int], str],
        *,
        training: bool,
    ) -> dict[str, Lines]:
        """Reads each task's targets, matched to the rows of `tables` by id.

        Outside training, a task that has no manifest for the split is not scored. `frames` has the lengths of the
        encoder's and of the decoder's states.
        """
        path = data.root() / (data.multitask_config_yaml or "")
        if not self._stored or not (training or path.is_file()):
            return {}
        multitask, targets = Multitask(path), {}
        for name in self._stored:
            task = self.tasks[name]
            if name not in multitask.tasks:
                raise UserError(f"{path} has no task {name}, which the model was trained with.")
            try:
                files = [split_path(multitask.data_folder(name), table.path.stem) for table in tables if table.path]
            except UserError as error:
                if training:
                    raise
                log.info("The task %s is not scored. %s", name, str(error).partition(". ")[0])
                continue
            tokenizer = Tokenizer(task.pre_tokenizer, task.bpe_tokenizer, self._stored[name]["sentencepiece"])
            pairs = zip(tables, map(Manifest.read, files), strict=True)
            texts = [text for table, own in pairs for text in table.matched(own, "tgt_text")]
            encoded = tokenizer.encode_targets(
                texts, self._dictionaries[name], f"for its id in {files[0].parent}, the dict of {name}", place
            )
            targets[name] = Lines.of(
                encoded if task.decoder_type == "ctc" else (np.append(ids, [EOS]) for ids in encoded)
            )
            if task.decoder_type == "ctc" and (short := targets[name].ctc_frames() > frames[task.input_from]).any():
                problem = f"{place(int(short.argmax()))}: too short for its {name} target ({short.sum()} such rows)."
                if training and not task.zero_infinity:
                    raise UserError(f"{problem} With zero_infinity: true they would be left out of that loss.")
                log.warning("%s They are left out of that loss.", problem)
        return targets

    def _head(self, name: str, task: AuxiliaryTask, model: TransformerConfig) -> Head:
        on_decoder = task.input_from == "decoder"
        if task.input_layer >= (model.decoder_layers + 1 if on_decoder else model.encoder_layers):
            raise UserError(
                f"The task {name} reads {task.input_from}_layer {task.input_layer + 1}, which the model lacks."
            )
        decoder = None
        if task.decoder_type == "transformer":
            rate = task.decoder_args.get("dropout", 0.3)
            rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), rate)
            try:
                decoder = DecoderConfig(**_DECODER_DEFAULTS | rates | task.decoder_args)  # type: ignore[arg-type]
            except UserError as error:
                raise UserError(f"The decoder_args of the task {name}: {error}") from None
        return Head(name, len(self._dictionaries[name]), on_decoder, task.input_layer, decoder)
