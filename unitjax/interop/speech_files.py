"""The config.yaml that fairseq needs beside a speech model, with the files that it names."""

import base64
import io
from collections.abc import Mapping

import numpy as np
import yaml

from unitjax.core.files import Json, JsonObject
from unitjax.data.formats.dictionary import Dictionary
from unitjax.data.formats.speech_config import SpeechConfig
from unitjax.data.frontend import OWN_RATE


def input_size(settings: SpeechConfig) -> JsonObject:
    """The keys by which fairseq sizes the model's input. It does not count the deltas under `transforms` itself."""
    copies = settings.input_transformed_channels // settings.input_channels
    return {
        "input_feat_per_channel": copies * settings.input_feat_per_channel,
        "input_channels": settings.input_channels,
    }


def speech_files(settings: SpeechConfig, assets: Mapping[str, Json], target: Dictionary) -> dict[str, str | bytes]:
    """The files' content by name, from what a checkpoint holds of them."""
    keys: JsonObject = settings.portable() | {"vocab_filename": "dict.txt"}
    keys |= input_size(settings) | {"sample_rate": settings.sample_rate}
    files: dict[str, str | bytes] = {"dict.txt": target.text()}
    if OWN_RATE in assets:
        del keys["sample_rate"]
    keys.pop("vocoder", None)  # its files are not part of the model
    if assets["sentencepiece"]:
        name = keys["bpe_tokenizer"][settings.bpe_tokenizer.model_key] = "subwords.model"
        files[name] = base64.b64decode(assets["sentencepiece"])
    if assets["statistics"]:
        np.savez(saved := io.BytesIO(), **{name: np.float32(x) for name, x in assets["statistics"].items()})
        name = keys["global_cmvn"]["stats_npz_path"] = "gcmvn.npz"
        files[name] = saved.getvalue()
    if assets["speakers"]:
        name = keys["speaker_set_filename"] = "speakers.txt"
        files[name] = "".join(f"{speaker}\n" for speaker in assets["speakers"])
    return files | {"config.yaml": yaml.safe_dump(keys)}
