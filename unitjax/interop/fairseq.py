"""What all fairseq checkpoints share: where their settings and weights are, and the transformer layer."""

from pathlib import Path
from typing import Any

import numpy as np

from unitjax.errors import UserError
from unitjax.interop.torch_file import TorchFile, plain

_BOOKKEEPING = ("version", "_float_tensor")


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

    def check_all_taken(self) -> None:
        if self._unread:
            raise UserError(f"{self.path} has weights that unitjax cannot use, such as {min(self._unread)}.")

    def linear(self, ours: str, *theirs: str) -> dict[str, np.ndarray]:
        return {f"{ours}.{part}": self.take(*(f"{name}.{part}" for name in theirs)) for part in ("weight", "bias")}

    def norm(self, ours: str, theirs: str) -> dict[str, np.ndarray]:
        return {f"{ours}.scale": self.take(f"{theirs}.weight"), f"{ours}.bias": self.take(f"{theirs}.bias")}

    def layer(self, ours: str, theirs: str, cross: str | None) -> dict[str, np.ndarray]:
        """One transformer layer. `cross` is fairseq's name for its second attention, if it has one."""
        params = self.norm(f"{ours}.self_norm", f"{theirs}.self_attn_layer_norm")
        params |= self.linear(f"{ours}.self_attention.fused", *(f"{theirs}.self_attn.{part}_proj" for part in "qkv"))
        params |= self.linear(f"{ours}.self_attention.output", f"{theirs}.self_attn.out_proj")
        if cross:
            params |= self.norm(f"{ours}.cross_norm", f"{theirs}.{cross}_layer_norm")
            params |= self.linear(f"{ours}.cross_attention.query", f"{theirs}.{cross}.q_proj")
            params |= self.linear(f"{ours}.cross_attention.fused", *(f"{theirs}.{cross}.{part}_proj" for part in "kv"))
            params |= self.linear(f"{ours}.cross_attention.output", f"{theirs}.{cross}.out_proj")
        params |= self.norm(f"{ours}.feed_forward_norm", f"{theirs}.final_layer_norm")
        params |= self.linear(f"{ours}.feed_forward.expand", f"{theirs}.fc1")
        return params | self.linear(f"{ours}.feed_forward.contract", f"{theirs}.fc2")
