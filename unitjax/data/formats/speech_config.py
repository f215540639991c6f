"""fairseq's speech data configuration, config.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import pydantic

from unitjax.core.errors import UserError
from unitjax.core.files import Json, JsonObject
from unitjax.core.options import Count, Natural, SampleRate, Weight
from unitjax.data.formats.yaml_file import Section, YamlFile, beside

Transform = Literal["utterance_cmvn", "global_cmvn", "specaugment", "delta_deltas"]
MaskCount = Annotated[Natural, pydantic.Field(le=1000)]


class PreTokenizer(Section):
    tokenizer: Literal["moses", "space"] | None = None
    source_lang: str = "en"
    target_lang: str = "en"
    moses_no_dash_splits: bool = False
    moses_no_escape: bool = False


class BpeTokenizer(Section):
    unsupported: ClassVar = ("sentencepiece_enable_sampling",)

    bpe: Literal["sentencepiece", "subword_nmt", "characters"] | None = None
    sentencepiece_model: str | None = None
    bpe_codes: str | None = None

    @property
    def model_key(self) -> str:
        """The key that names the file of this kind of subwords."""
        return "bpe_codes" if self.bpe == "subword_nmt" else "sentencepiece_model"


class UtteranceCmvn(Section):
    norm_means: bool = True
    norm_vars: bool = True


class GlobalCmvn(Section):
    stats_npz_path: str | None = None


class SpecAugment(Section):
    renamed: ClassVar = {"time_wrap_w": "time_warp_W"}  # as fairseq's own scripts write it

    time_warp_W: Natural = 0
    freq_mask_N: MaskCount = 0
    freq_mask_F: Natural = 0
    time_mask_N: MaskCount = 0
    time_mask_T: Natural = 0
    time_mask_p: Annotated[Weight, pydantic.Field(le=1)] = 0.0
    mask_value: float | None = None


class DeltaDeltas(Section):
    win_length: Annotated[int, pydantic.Field(ge=3, le=99)] = 5


class SpeechConfig(Section):
    """The keys of config.yaml for speech to text, which the other speech tasks extend."""

    renamed: ClassVar = {"feature_transforms": "transforms"}
    unsupported: ClassVar[tuple[str, ...]] = ("waveform_transforms", "dataset_transforms")

    vocab_filename: str | None = "dict.txt"
    speaker_set_filename: str | None = None
    shuffle: bool = False
    pre_tokenizer: PreTokenizer = PreTokenizer()
    bpe_tokenizer: BpeTokenizer = BpeTokenizer()
    prepend_tgt_lang_tag: bool = False
    prepend_bos_and_append_tgt_lang_tag: bool = False
    prepend_tgt_lang_tag_as_bos: bool = False
    input_feat_per_channel: Count = 80
    input_channels: Count = 1
    sample_rate: SampleRate = 16_000
    sampling_alpha: Weight = 1.0
    use_audio_input: bool = False
    standardize_audio: bool = False
    use_sample_rate: SampleRate = 16_000
    audio_root: str = ""
    transforms: dict[str, list[Transform] | None] = {}
    utterance_cmvn: UtteranceCmvn = UtteranceCmvn()
    global_cmvn: GlobalCmvn = GlobalCmvn()
    specaugment: SpecAugment = SpecAugment()
    delta_deltas: DeltaDeltas = DeltaDeltas()
    target_speaker_embed: str | None = None
    output_sample_rate: SampleRate = 22_050
    vocoder: dict[str, pydantic.JsonValue] = {"type": "griffin_lim"}
    hub: dict[str, pydantic.JsonValue] = {}

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads the file. Paths of the tokenizer, the statistics and the vocoder become absolute if they exist."""
        file = YamlFile(path)
        content = {str(key).lower(): value for key, value in file.content.items()}
        for name in ("bpe_tokenizer", "global_cmvn", "vocoder"):
            if isinstance(content.get(name), Mapping):
                content[name] = _with_found_paths(content[name], path.parent)
        if all(isinstance(content.get(name), Mapping) for name in ("transforms", "feature_transforms")):
            parts = [cls.parse(file, {"transforms": content.pop(x)}) for x in ("transforms", "feature_transforms")]
            content["transforms"] = {  # fairseq applies one list after the other
                split: [x for part in parts for x in part.feature_transforms(split, training=_is_training_split(split))]
                for split in [*parts[0].transforms, *parts[1].transforms]
            }
        return cls.parse(file, content)

    def with_defaults(self, values: Mapping[str, Json]) -> Self:
        """A copy that has `values` for those of its keys that the file leaves out."""
        return self.model_copy(update={name: x for name, x in values.items() if name not in self.model_fields_set})

    @property
    def standardizes(self) -> bool:
        return self.use_audio_input and self.standardize_audio

    @property
    def tag_styles(self) -> list[str]:
        """The names of the language tag options that are switched on."""
        styles = ("prepend_tgt_lang_tag", "prepend_bos_and_append_tgt_lang_tag", "prepend_tgt_lang_tag_as_bos")
        return [style for style in styles if getattr(self, style)]

    @property
    def input_transformed_channels(self) -> int:
        return self.input_channels * 3 ** self.feature_transforms("_train", training=True).count("delta_deltas")

    def feature_transforms(self, split: str, *, training: bool) -> list[Transform]:
        """A split's transforms by fairseq's rule: its own entry, or else _train or _eval, or else *."""
        choices = (self.transforms.get(name) for name in (split, "_train" if training else "_eval", "*"))
        return next((choice for choice in choices if choice is not None), [])

    def input_transforms(self, split: str, trained_on: str, *, training: bool) -> list[Transform]:
        """The transforms to apply. An input that no entry covers is still normalised as the training data was."""
        if self.use_audio_input:  # fairseq's scripts write transforms even then, and it applies none
            return []
        if training or any(self.transforms.get(name) is not None for name in (split, "_eval", "*")):
            return self.feature_transforms(split, training=training)
        return [name for name in self.feature_transforms(trained_on, training=True) if name != "specaugment"]

    def portable(self) -> JsonObject:
        """The settings as a checkpoint stores them: without defaults, unknown keys or local folders."""
        return without_folders(
            self.model_dump(exclude_defaults=True, exclude={"audio_root", *(self.model_extra or ())})
        )


class SpeechToUnitConfig(SpeechConfig):
    vocab_filename: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _no_tokenizers(cls, values: Json) -> Json:
        """Drops the tokenizer keys, which files copied from speech to text often have. Units are never tokenised."""
        return {key: value for key, value in values.items() if key not in ("pre_tokenizer", "bpe_tokenizer")}


class TextToUnitConfig(SpeechConfig):
    unsupported: ClassVar = (
        *SpeechConfig.unsupported,
        "prepend_bos_and_append_tgt_lang_tag",
        "prepend_tgt_lang_tag_as_bos",
    )

    src_vocab_filename: str = "dict.phn.txt"
    speaker_embedding_type: str | None = None
    random_speaker: bool = False
    features: dict[str, float | str] = {}

    def span(self, name: str) -> tuple[float, float]:
        """The range of pitch or of energy."""
        try:
            return float(self.features[f"{name}_min"]), float(self.features[f"{name}_max"])
        except (KeyError, ValueError):
            raise UserError(
                f"A model with {name} needs {name}_min and {name}_max under features in the YAML file."
            ) from None


def _is_training_split(split: str) -> bool:
    return split.startswith(("train", "_train"))  # as in fairseq


def without_folders(settings: Json) -> Json:
    """A copy of nested settings in which each path is cut down to its file name."""
    if isinstance(settings, Mapping):
        return {key: without_folders(value) for key, value in settings.items()}
    is_path = isinstance(settings, str) and (Path(settings).is_absolute() or Path(settings).is_file())
    return Path(settings).name if is_path else settings


def _with_found_paths(section: Mapping[str, Json], folder: Path) -> JsonObject:
    def found(key: str, value: Json) -> Json:
        if isinstance(value, Mapping):
            return _with_found_paths(value, folder)
        is_path = isinstance(value, str) and value and key not in ("bpe", "type")
        return str(path.absolute()) if is_path and (path := beside(folder, value)) else value

    return {key: found(key, value) for key, value in section.items()}
