"""What all fairseq checkpoints share: where their settings and weights are, and the transformer layer."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from unitjax.data.dictionary import Dictionary
from unitjax.errors import UserError
from unitjax.files import in_any_case
from unitjax.interop.torch_file import TorchFile, plain

_BOOKKEEPING = ("version", "_float_tensor")

_OLD_NAMES = {
    r"^(encoder\.layers\.\d+|decoder\.layers\.\d+)\.layer_norms\.0": r"\1.self_attn_layer_norm",
    r"^(encoder\.layers\.\d+)\.layer_norms\.1": r"\1.final_layer_norm",
    r"^(decoder\.layers\.\d+)\.layer_norms\.1": r"\1.encoder_attn_layer_norm",
    r"^(decoder\.layers\.\d+)\.layer_norms\.2": r"\1.final_layer_norm",
    r"^decoder\.embed_out$": "decoder.output_projection.weight",
}


class FairseqCheckpoint:
    def __init__(self, path: Path):
        file = TorchFile(path)
        root = plain(file.root)
        state = plain(root.get("model")) if isinstance(root, dict) else None
        if not isinstance(state, dict):
            raise UserError(f"{path} is not a fairseq checkpoint: it has no 'model'.")
        self.path = path
        self.weights = {
            str(name): file.array(value) for name, value in state.items() if not str(name).endswith(_BOOKKEEPING)
        }
        self.weights = _current_names(self.weights)
        self._unread = set(self.weights)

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

    def numbered(self, prefix: str) -> list[str]:
        """The members PREFIX.0, PREFIX.1 and so on of a list of modules."""
        numbers = {name[len(prefix) + 1 :].partition(".")[0] for name in self.weights if name.startswith(f"{prefix}.")}
        return [f"{prefix}.{index}" for index in range(len(numbers))]

    def shape(self, name: str, axis: int) -> int:
        if name not in self.weights or self.weights[name].ndim != 2:
            raise UserError(f"{self.path} has no matrix {name}.")
        return self.weights[name].shape[axis]

    def take(self, *names: str) -> np.ndarray:
        """The named weights, one under another, in float32."""
        self._unread -= set(names)
        try:
            return np.concatenate([self.weights[name] for name in names], dtype=np.float32, casting="unsafe")
        except (KeyError, ValueError):
            raise UserError(f"{self.path}: {', '.join(names)} is missing or has the wrong shape.") from None

    def discard(self, *prefixes: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_taken(self) -> None:
        if self._unread:
            raise UserError(f"{self.path} has weights that unitjax cannot use, such as {min(self._unread)}.")

    def linear(self, ours: str, *theirs: str) -> dict[str, np.ndarray]:
        return {f"{ours}.{part}": self.take(*(f"{name}.{part}" for name in theirs)) for part in ("weight", "bias")}

    def convolution(self, ours: str, theirs: str) -> dict[str, np.ndarray]:
        """[out, in, kernel] becomes [out, kernel * in]."""
        weight = np.atleast_3d(self.take(f"{theirs}.weight")).swapaxes(1, 2)
        return {f"{ours}.weight": weight.reshape(len(weight), -1), f"{ours}.bias": self.take(f"{theirs}.bias")}

    def norm(self, ours: str, theirs: str) -> dict[str, np.ndarray]:
        return {f"{ours}.scale": self.take(f"{theirs}.weight"), f"{ours}.bias": self.take(f"{theirs}.bias")}

    def self_attention(self, layer: str, theirs: str) -> dict[str, np.ndarray]:
        fused = self.linear(f"{layer}.self_attention.fused", *(f"{theirs}.{part}_proj" for part in "qkv"))
        return fused | self.linear(f"{layer}.self_attention.output", f"{theirs}.out_proj")

    def layer(self, ours: str, theirs: str, cross: str | None) -> dict[str, np.ndarray]:
        """One transformer layer. `cross` is fairseq's name for its second attention, if it has one."""
        params = self.norm(f"{ours}.self_norm", f"{theirs}.self_attn_layer_norm")
        params |= self.self_attention(ours, f"{theirs}.self_attn")
        if cross:
            params |= self.norm(f"{ours}.cross_norm", f"{theirs}.{cross}_layer_norm")
            params |= self.linear(f"{ours}.cross_attention.query", f"{theirs}.{cross}.q_proj")
            params |= self.linear(f"{ours}.cross_attention.fused", *(f"{theirs}.{cross}.{part}_proj" for part in "kv"))
            params |= self.linear(f"{ours}.cross_attention.output", f"{theirs}.{cross}.out_proj")
        params |= self.norm(f"{ours}.feed_forward_norm", f"{theirs}.final_layer_norm")
        params |= self.linear(f"{ours}.feed_forward.expand", f"{theirs}.fc1")
        return params | self.linear(f"{ours}.feed_forward.contract", f"{theirs}.fc2")


def _current_names(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Models from before 2020, such as the WMT ones, number their norms and keep attention's projections as one."""
    current = {}
    for name, value in weights.items():
        for old, new in _OLD_NAMES.items():
            name = re.sub(old, new, name)
        if ".in_proj_" in name and value.ndim:
            parts = zip("qkv", np.array_split(value, 3), strict=True)
            current |= {name.replace(".in_proj_", f".{part}_proj."): piece for part, piece in parts}
        else:
            current[name] = value
    return current
