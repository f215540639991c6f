"""What all fairseq checkpoints share: where their settings, weights and dictionaries are."""

from pathlib import Path
from typing import Any

import numpy as np

from unitjax.data.dictionary import Dictionary
from unitjax.errors import UserError
from unitjax.files import in_any_case
from unitjax.interop.inert import plain
from unitjax.interop.torch_file import TorchFile
from unitjax.interop.weights import Weights, renamed

_BOOKKEEPING = ("version", "_float_tensor")

_OLD_NAMES = {
    r"^(encoder\.layers\.\d+|decoder\.layers\.\d+)\.layer_norms\.0": r"\1.self_attn_layer_norm",
    r"^(encoder\.layers\.\d+)\.layer_norms\.1": r"\1.final_layer_norm",
    r"^(decoder\.layers\.\d+)\.layer_norms\.1": r"\1.encoder_attn_layer_norm",
    r"^(decoder\.layers\.\d+)\.layer_norms\.2": r"\1.final_layer_norm",
    r"^decoder\.embed_out$": "decoder.output_projection.weight",
}


class FairseqCheckpoint(Weights):
    def __init__(self, path: Path):
        file = TorchFile(path)
        root = plain(file.root)
        state = plain(root.get("model")) if isinstance(root, dict) else None
        if not isinstance(state, dict):
            raise UserError(f"{path} is not a fairseq checkpoint: it has no 'model'.")
        super().__init__(path, _current_names(file.arrays(state, skip=_BOOKKEEPING)))

        # Hydra's groups and older flat arguments become one table; the task has the last word on its options.
        groups = plain(root.get("cfg"))
        parts = [groups.get(name) for name in ("model", "criterion", "task")] if isinstance(groups, dict) else []
        self.settings: dict[str, Any] = {}
        for part in map(plain, [root.get("args"), *parts]):
            for name, node in part.items() if isinstance(part, dict) else ():
                value = plain(node)
                if isinstance(value, str | int | float) and not str(value).startswith(("${", "???")):
                    self.settings[name] = value
                elif name in ("encoder", "decoder") and isinstance(value, dict):
                    inner = ((f"{name}_{key}", plain(each)) for key, each in value.items())
                    self.settings |= {key: each for key, each in inner if isinstance(each, int | float)}

    def task(self) -> str:
        """Which of our tasks the weights are for. The stored names of tasks have changed over time."""
        if any("feature_extractor." in name for name in self.weights):
            raise UserError(f"{self.path} is an audio encoder. Give it as --encoder, or to unitjax.load_encoder.")
        if "encoder.pos_emb_alpha" in self.weights:
            return "text_to_unit"
        if any(name.startswith("encoder.subsample.") for name in self.weights):
            return "speech_to_unit" if self.settings.get("target_is_code") else "speech_to_text"
        return "translation" if "encoder.embed_tokens.weight" in self.weights else "dialogue"

    def find(self, name: str, data: Path | None) -> Path:
        """A file that the checkpoint was trained with. One beside it comes first, since that is surely its own."""
        folders = [self.path.parent, *([data] if data else [])]
        for path in (in_any_case(folder / each) for folder in folders for each in (name, Path(name).name)):
            if path and path.is_file():
                return path
        raise UserError(
            f"{self.path} needs its {Path(name).name}, which is not in {' or '.join(map(str, folders))}. "
            "Put it beside the checkpoint, or name its folder with --data."
        )

    def dictionary(self, name: str, data: Path | None, table: str) -> Dictionary:
        path = self.find(name, data)
        return self.check_size(Dictionary.load(path), path, table)

    def check_size(self, dictionary: Dictionary, origin: object, table: str) -> Dictionary:
        if len(dictionary) != self.shape(table, 0):
            raise UserError(
                f"{origin} has {len(dictionary)} symbols, but {self.path} was trained with "
                f"{self.shape(table, 0)}. Put its own dictionaries beside it."
            )
        return dictionary


def _current_names(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Models from before 2020, such as the WMT ones, number their norms and keep attention's projections as one."""
    current: dict[str, np.ndarray] = {}
    for name, value in weights.items():
        name = renamed(name, _OLD_NAMES)
        if ".in_proj_" in name and value.ndim:
            parts = zip("qkv", np.array_split(value, 3), strict=True)
            current |= {name.replace(".in_proj_", f".{part}_proj."): piece for part, piece in parts}
        else:
            current[name] = value
    return current
