"""fairseq's multitask YAML file: auxiliary tasks on a speech model's inner layers."""

import logging
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pydantic

from unitjax.core.errors import UserError
from unitjax.core.options import Count, Natural, Rate, Weight
from unitjax.data.formats.speech_config import BpeTokenizer, PreTokenizer
from unitjax.data.formats.yaml_file import Section, YamlFile, beside, needed


class AuxiliaryTask(Section):
    """One task of the file: a CTC head or a small decoder, with its data and its loss weight."""

    renamed: ClassVar = {"dict": "dictionary"}
    unsupported: ClassVar = (
        "rdrop_alpha",
        "is_first_pass_decoder",
        "prepend_bos_and_append_tgt_lang_tag",
        "eos_token",
        "lang_tag_mapping",
    )

    decoder_type: Literal["transformer", "ctc"] = "transformer"
    dictionary: str | None = None
    data: str = ""
    decoder_args: dict[str, int | float | bool | str] = {}
    encoder_layer: Natural = 0
    decoder_layer: Count | None = None
    label_smoothing: Rate = 0.2
    zero_infinity: bool = True
    loss_weight: Weight = 1.0
    loss_weight_max: Weight | None = None
    loss_weight_min: Weight = 0.0001
    loss_weight_decay_steps: int | None = None
    pre_tokenizer: PreTokenizer = PreTokenizer()
    bpe_tokenizer: BpeTokenizer = BpeTokenizer()

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.loss_weight_max is not None and self.loss_weight_decay_steps is None:
            logging.getLogger(__name__).warning("loss_weight_max has no effect without loss_weight_decay_steps.")
        if self.loss_weight_schedule == "decay" and (self.loss_weight_decay_steps or 0) < 1:
            raise ValueError("loss_weight_decay_steps must be greater than 0")
        return self

    @property
    def input_from(self) -> str:
        return "encoder" if self.decoder_layer is None else "decoder"

    @property
    def input_layer(self) -> int:
        """An index into the encoder's layers, or into the decoder's embeddings and then its layers."""
        return (self.decoder_layer or self.encoder_layer) - 1

    @property
    def loss_weight_schedule(self) -> str:
        return "fixed" if None in (self.loss_weight_max, self.loss_weight_decay_steps) else "decay"

    def weight(self, updates: Any) -> Any:
        """The loss weight after `updates` updates, which is a NumPy or JAX integer."""
        if self.loss_weight_max is None or self.loss_weight_decay_steps is None:
            return self.loss_weight
        slope = (self.loss_weight_max - self.loss_weight_min) / self.loss_weight_decay_steps
        return (self.loss_weight_max - slope * updates).clip(self.loss_weight_min)


class Multitask:
    """A multitask file's auxiliary tasks by name, and the paths of their data."""

    def __init__(self, path: Path):
        self.file = YamlFile(path)
        self.tasks = {
            str(name): AuxiliaryTask.parse(self.file, content, (str(name),))
            for name, content in self.file.content.items()
        }

    def data_folder(self, name: str) -> Path:
        if not self.tasks[name].data:
            raise UserError(f"{self.file.place([name])}: the task {name} needs data, the folder of its manifests.")
        return needed(self.file.path.parent, self.tasks[name].data, f"the data of the task {name}")

    def dictionary_path(self, name: str) -> Path:
        """The path of a task's dictionary or, if that does not exist yet, the path to write it to."""
        folder, task = self.file.path.parent, self.tasks[name]
        if not task.dictionary:
            raise UserError(f"{self.file.place([name])}: the task {name} needs a dict.")
        # A bare file name could be another task's, so a path from another machine must match in its folder too.
        if path := beside(folder, task.dictionary, keep=2):
            return path
        named = Path(task.dictionary)
        if named.is_absolute() and not named.parent.is_dir() and (data := task.data and beside(folder, task.data)):
            return data / named.name
        return folder / named
