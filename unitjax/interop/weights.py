"""A PyTorch model's named weights, and their conversion to our layers' parameters."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from unitjax.core.errors import UserError
from unitjax.interop import links

NumpyParams = dict[str, np.ndarray]  # by our parameter names


class Weights:
    """A state dict that records which weights were read. Its converters take `ours` and `theirs`, a layer's names."""

    def __init__(self, path: Path, weights: Mapping[str, np.ndarray]):
        self.path, self.weights, self._unread = path, weights, set(weights)

    def numbered(self, prefix: str) -> list[str]:
        """The members PREFIX.0, PREFIX.1 and so on of a list of modules."""
        numbers = {name[len(prefix) + 1 :].partition(".")[0] for name in self.weights if name.startswith(f"{prefix}.")}
        return [f"{prefix}.{index}" for index in range(len(numbers))]

    def shape(self, name: str, axis: int) -> int:
        if name not in self.weights or self.weights[name].ndim != 2:
            raise UserError(f"{self.path} has no matrix {name}.")
        return self.weights[name].shape[axis]

    def take(self, *names: str) -> np.ndarray:
        """The named weights, concatenated along their first axis, in float32."""
        self._unread -= set(names)
        try:
            return np.concatenate([self.weights[name] for name in names], dtype=np.float32, casting="unsafe")
        except (KeyError, ValueError):
            raise UserError(f"{self.path}: {', '.join(names)} is missing or has the wrong shape.") from None

    def discard(self, *prefixes: str) -> None:
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_taken(self, *prefixes: str) -> None:
        """Refuses a file that has unread weights, under these prefixes if any are given."""
        if left := [name for name in self._unread if name.startswith(prefixes or "")]:
            raise UserError(f"{self.path} has weights that unitjax cannot use, such as {min(left)}.")

    def read(self, table: Iterable[links.Link]) -> NumpyParams:
        params = {}
        for link in table:
            value = self.take(*link.theirs)
            for name in link.copies:
                if name in self.weights and not np.array_equal(self.take(name), value):
                    raise UserError(f"{self.path}: {name} should be tied to {link.theirs[0]}, and differs from it.")
            params[link.ours] = link.to_ours(value)
        return params

    def linear(self, ours: str, *theirs: str) -> NumpyParams:
        return self.read(links.linear(ours, *theirs))

    def filters(self, theirs: str) -> np.ndarray:
        """A convolution's weight with three axes. One that is stored as a direction and a gain is multiplied out."""
        if f"{theirs}.weight_v" not in self.weights:
            return np.atleast_3d(self.take(f"{theirs}.weight"))
        gain, direction = (np.atleast_3d(self.take(f"{theirs}.weight_{part}")) for part in "gv")
        across = tuple(axis for axis in range(3) if gain.shape[axis] == 1)
        norm = np.sqrt(np.square(direction).sum(across, keepdims=True, dtype=np.float64))
        return direction * (gain / norm).astype(np.float32)

    def convolution(self, ours: str, theirs: str) -> NumpyParams:
        """A convolution that may be weight-normalised, or have no bias."""
        weight, name = links.side_by_side(self.filters(theirs)), f"{theirs}.bias"
        bias = self.take(name) if name in self.weights else np.zeros(len(weight), np.float32)
        return {f"{ours}.weight": weight, f"{ours}.bias": bias}

    def predictor(self, ours: str, theirs: str) -> NumpyParams:
        """FastSpeech's variance predictor."""
        params = self.linear(f"{ours}.output", f"{theirs}.proj")
        for index in range(2):
            params |= self.convolution(f"{ours}.convolutions.{index}", f"{theirs}.conv{index + 1}.0")
            params |= self.norm(f"{ours}.norms.{index}", f"{theirs}.ln{index + 1}")
        return params

    def norm(self, ours: str, theirs: str) -> NumpyParams:
        return self.read(links.norm(ours, theirs))


def renamed(name: str, replacements: Mapping[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
